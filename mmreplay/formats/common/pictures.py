"""Images: decoding a column of their files, and resizing them."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay.errors import ArgumentError, FieldError
from mmreplay.formats.common.columns import Lazy
from mmreplay.formats.common.source import Piece
from mmreplay.runtime import parallel
from mmreplay.values import checks, trees
from mmreplay.values.wording import listed

Files = Callable[[int, int], list[bytes]]  # from a range of rows to their files
_SMALLEST_SIDE = 8


@dataclass(frozen=True)
class Pictures(Lazy):
    files: Files
    is_jpeg: bool


def is_jpeg(data: bytes) -> bool:
    return data.startswith(b"\xff\xd8\xff") and data.rstrip(b"\0").endswith(b"\xff\xd9")


def is_picture(data: bytes) -> bool:
    return is_jpeg(data) or data.startswith((b"\x89PNG", b"II*\0", b"MM\0*"))  # PNG, and TIFF in each byte order


def _pillow() -> Any:
    return checks.require("PIL.Image", "images")


def _decode(data: bytes) -> np.ndarray:
    image = _pillow().open(io.BytesIO(data), formats=["JPEG", "PNG", "TIFF"])
    return np.asarray(image.convert("RGB") if image.mode in ("P", "CMYK") else image)


def png(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    _pillow().fromarray(pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()


def decoded(rows: int, files: Files, name: str, first_file: bytes) -> Pictures:
    """A column of images, which must all be like the first."""
    first = _decode(first_file)
    # Only these are kept, so that the column does not hold on to the image.
    shape = first.shape
    dtype = first.dtype
    frame_bytes = first.nbytes

    def decode(numbered: tuple[int, bytes]) -> np.ndarray:
        row, file = numbered
        try:
            pixels = _decode(file)
        except (OSError, ValueError, SyntaxError) as error:
            raise ArgumentError(f"cannot read {name}: row {row:,} is not a whole image ({error})") from error
        if pixels.shape != shape or pixels.dtype != dtype:
            raise FieldError(f"{name}: row {row:,} is an image of shape {pixels.shape}, but the first is {shape}")
        return pixels

    def read(start: int, stop: int) -> np.ndarray:
        numbered = list(enumerate(files(start, stop), start))
        return np.stack(parallel.apply(decode, numbered, frame_bytes))

    return Pictures((rows, *shape), dtype, read, files, is_jpeg(first_file))


def _sides_at(values: np.ndarray) -> int | None:
    """The axis of the height, in rows of images or of stacks of them. The width's is the next."""
    has_channels_last = values.ndim > 3 and values.shape[-1] < _SMALLEST_SIDE
    at = values.ndim - 3 if has_channels_last else values.ndim - 2
    if values.dtype == np.uint8 and at >= 1 and min(values.shape[at : at + 2]) >= _SMALLEST_SIDE:
        return at
    return None


def _resized(values: np.ndarray, at: int, size: tuple[int, int]) -> np.ndarray:
    pillow = _pillow()
    height, width = size

    def resize(image: np.ndarray) -> np.ndarray:
        if image.shape[2:] not in ((), (3,)):  # Pillow would take a second or a fourth channel for transparency.
            return np.stack([resize(plane) for plane in np.moveaxis(image, 2, 0)], axis=2)
        return np.asarray(pillow.fromarray(image).resize((width, height), pillow.Resampling.BILINEAR))

    images = list(values.reshape(-1, *values.shape[at:]))
    resized = np.stack(parallel.apply(resize, images, images[0].nbytes))
    channels = values.shape[at + 2 :]
    return resized.reshape(*values.shape[:at], height, width, *channels)


def _image_axes(piece: Piece) -> dict[trees.Path, int]:
    """The axis of the height, for each image among the observations."""
    axes = {}
    for path, values in piece.values.items():
        at = _sides_at(values)
        if path[0] in ("obs", "next_obs") and at is not None:
            axes[path] = at
    if not axes:
        raise ArgumentError("--resize: the observations have no uint8 image to resize")
    return axes


def resizing(pieces: Iterator[Piece], size: tuple[int, int], notes: list[str]) -> Iterator[Piece]:
    """The same steps, with every 8-bit image among the observations at this height and width."""
    height, width = size
    axes: dict[trees.Path, int] = {}
    for piece in pieces:
        if not axes:
            axes = _image_axes(piece)
            names = ["/".join(path) for path in axes if path[0] == "obs"]
            notes.append(f"Resized {listed(names)} to {height}×{width}")
        resized = {}
        for path, at in axes.items():
            if piece.values[path].shape[at : at + 2] != size:
                resized[path] = _resized(piece.values[path], at, size)
        files = {path: originals for path, originals in piece.files.items() if path not in resized}
        yield piece._replace(values=piece.values | resized, files=files)
