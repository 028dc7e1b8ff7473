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
    return is_jpeg(data) or data.startswith((b"\x89PNG", b"II*\0", b"MM\0*"))


def _pillow() -> Any:
    return checks.require("PIL.Image", "images")


def _decode(data: bytes) -> np.ndarray:
    image = _pillow().open(io.BytesIO(data), formats=["JPEG", "PNG", "TIFF"])
    return np.asarray(image.convert("RGB") if image.mode in ("P", "CMYK") else image)


def png(pixels: np.ndarray) -> bytes:
    _pillow().fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def decoded(rows: int, files: Files, name: str, file: bytes) -> Pictures:
    """``file`` is the first."""
    shape, dtype, frame_bytes = (first := _decode(file)).shape, first.dtype, first.nbytes

    def decode(item: tuple[int, bytes]) -> np.ndarray:
        try:
            pixels = _decode(item[1])
        except (OSError, ValueError, SyntaxError) as error:
            raise ArgumentError(f"cannot read {name}: row {item[0]:,} is not a whole image ({error})") from error
        if (pixels.shape, pixels.dtype) != (shape, dtype):
            raise FieldError(f"{name}: row {item[0]:,} is an image of shape {pixels.shape}, but the first is {shape}")
        return pixels

    def read(start: int, stop: int) -> np.ndarray:
        return np.stack(parallel.apply(decode, list(enumerate(files(start, stop), start)), frame_bytes))

    return Pictures((rows, *shape), dtype, read, files, is_jpeg(file))


def _sides_at(values: np.ndarray) -> int | None:
    """The axis of the height, in rows of images or of stacks of them. The width's is the next."""
    at = values.ndim - 2 - (values.ndim > 3 and values.shape[-1] < _SMALLEST_SIDE)
    return at if values.dtype == np.uint8 and at >= 1 and min(values.shape[at : at + 2]) >= _SMALLEST_SIDE else None


def _resized(values: np.ndarray, at: int, size: tuple[int, int]) -> np.ndarray:
    pillow, (height, width), channels = _pillow(), values.shape[at : at + 2], values.shape[at + 2 :]

    def resize(image: np.ndarray) -> np.ndarray:
        if image.shape[2:] not in ((), (3,)):  # Pillow would take a second or a fourth channel for transparency.
            return np.stack([resize(plane) for plane in np.moveaxis(image, 2, 0)], axis=2)
        return np.asarray(pillow.fromarray(image).resize(size[::-1], pillow.Resampling.BILINEAR))

    images = list(values.reshape(-1, height, width, *channels))
    return np.stack(parallel.apply(resize, images, images[0].nbytes)).reshape(*values.shape[:at], *size, *channels)


def resizing(pieces: Iterator[Piece], size: tuple[int, int], notes: list[str]) -> Iterator[Piece]:
    """The same steps, with every 8-bit image among the observations at this height and width."""
    axes: dict[trees.Path, int] = {}
    for piece in pieces:
        if not axes:
            observed = {path: values for path, values in piece.values.items() if path[0] in ("obs", "next_obs")}
            axes = {path: at for path, values in observed.items() if (at := _sides_at(values))}
            if not axes:
                raise ArgumentError("--resize: the observations have no uint8 image to resize")
            notes.append(f"Resized {listed('/'.join(p) for p in axes if p[0] == 'obs')} to {size[0]}×{size[1]}")
        new = {
            p: _resized(piece.values[p], at, size) for p, at in axes.items() if piece.values[p].shape[at:][:2] != size
        }
        yield piece._replace(values=piece.values | new, files={p: f for p, f in piece.files.items() if p not in new})
