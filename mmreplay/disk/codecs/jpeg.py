"""JPEG through libjpeg-turbo, for camera frames. A chunk is one whole JPEG file, as Zarr's vlen-bytes frames it."""

from __future__ import annotations

import struct
import sys
from typing import Any

import numpy as np

from mmreplay.disk.codecs.base import Codec, CorruptChunk, Encoded, with_checksum
from mmreplay.disk.layout import Spec
from mmreplay.values import checks

_FRAMING = struct.Struct("<II")  # the number of items, which is 1, and the size of that one
_SIDES = range(8, 65_501)


def _picture(shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """The height, width and channels of a frame that JPEG can hold."""
    shape = (*shape, 1) if len(shape) == 2 else (*shape[1:], shape[0]) if shape[:1] in ((1,), (3,)) else shape
    fits = len(shape) == 3 and shape[0] in _SIDES and shape[1] in _SIDES and shape[2] in (1, 3)
    return (shape[0], shape[1], shape[2]) if fits else None


def _is_planar(spec: Spec) -> bool:
    return spec.shape[0] == 3


class Jpeg(Codec):
    name = label = feature = "jpeg"
    takes = "uint8 frames of at least 8×8 pixels, with one or three channels, first or last"
    chunk_bytes, shrinks, shares_rows, lossy = 0, 8, False, True

    def __init__(self, quality: int = 90) -> None:
        self._quality = quality
        self.label = "jpeg" if quality == 90 else f"jpeg:{quality}"

    def with_option(self, option: str) -> Jpeg | None:
        is_number = option.isascii() and option.isdecimal() and len(option) <= 3
        return Jpeg(int(option)) if is_number and 1 <= int(option) <= 100 else None

    def library(self) -> Any:
        return sys.modules.get("simplejpeg") or checks.require("simplejpeg", "jpeg")

    def fits(self, dtype: np.dtype, shape: tuple[int, ...]) -> bool:
        return dtype == np.uint8 and _picture(shape) is not None

    def most_bytes(self, spec: Spec) -> int:
        return min(16 * spec.chunk_bytes + 4096, 2**32 - 1)  # Noise grows, and so does the padding of a small frame.

    def _file(self, spec: Spec, frame: np.ndarray) -> bytes:
        pixels = np.dstack(list(frame.reshape(spec.shape))) if _is_planar(spec) else frame.reshape(_picture(spec.shape))
        colours = ("RGB", "420") if pixels.shape[2] == 3 else ("GRAY", "Gray")
        return self.library().encode_jpeg(pixels, self._quality, *colours, fastdct=False)

    def compress(self, spec: Spec, chunks: np.ndarray) -> Encoded:
        files = (self._file(spec, frame) for frame in chunks)
        return Encoded.of(with_checksum(_FRAMING.pack(1, len(file)) + file) for file in files)

    def adopt(self, spec: Spec, file: bytes) -> bytes | None:
        try:
            self.decompress(spec, data := _FRAMING.pack(1, len(file)) + file, None)
        except CorruptChunk:
            return None
        return with_checksum(data) if len(data) + 4 <= self.most_bytes(spec) else None

    def _described(self, data: bytes) -> tuple[int, int, int]:
        if data[: _FRAMING.size] != _FRAMING.pack(1, max(0, len(data) - _FRAMING.size)):
            raise CorruptChunk("has a header with the wrong sizes")
        try:
            height, width, colours, _ = self.library().decode_jpeg_header(memoryview(data)[_FRAMING.size :])
        except (ValueError, LookupError) as error:
            raise CorruptChunk(f"is not a JPEG file ({error})") from None
        return height, width, 1 if colours == "Gray" else 3

    def plain_size(self, data: bytes) -> int:
        height, width, channels = self._described(data)
        return height * width * channels

    def decompress(self, spec: Spec, data: bytes, out: np.ndarray | None) -> np.ndarray:
        if (picture := self._described(data)) != _picture(spec.shape):
            raise CorruptChunk(f"is a JPEG file of {picture[0]}×{picture[1]} pixels, which does not fit {spec.shape}")
        out = np.empty(spec.chunk_bytes, np.uint8) if out is None else out
        options = {"colorspace": "RGB" if picture[2] == 3 else "GRAY", "buffer": None if _is_planar(spec) else out}
        try:
            pixels = self.library().decode_jpeg(memoryview(data)[_FRAMING.size :], **options)
        except ValueError as error:
            raise CorruptChunk(f"is a damaged JPEG file ({error})") from None
        if _is_planar(spec):
            out.reshape(spec.shape)[:] = pixels.transpose(2, 0, 1)
        return out

    def zarr_type(self, spec: Spec) -> tuple[str, tuple[int, ...], Any]:
        return "variable_length_bytes", (), ""

    def zarr_codecs(self, spec: Spec) -> list[dict[str, Any]]:
        return [{"name": "vlen-bytes", "configuration": {}}]
