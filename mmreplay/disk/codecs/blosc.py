"""The Blosc container, which the compressing codecs share."""

import os
import struct
from typing import Any

import numpy as np
from numcodecs import blosc

from mmreplay.disk.codecs.base import LITTLE_ENDIAN, Codec, CorruptChunk, Encoded, with_checksum
from mmreplay.disk.layout import Spec

_HEADER = struct.Struct("<4B3I")  # version, codec version, flags, type size; size, block size, stored size
_WORD = struct.Struct("<I")
_COPIED, _UNSPLIT = 0x02, 0x10
_OVERRIDES = [f"BLOSC_{name}" for name in ("CLEVEL", "SHUFFLE", "TYPESIZE", "COMPRESSOR", "BLOCKSIZE", "SPLITMODE")]


class Blosc(Codec):
    compressor: str
    level: int

    def shuffle(self, spec: Spec) -> int:
        """Whether the bytes, or the bits, of the numbers are transposed first."""
        return blosc.NOSHUFFLE

    def _pack(self, data: np.ndarray, item_size: int, block_size: int = 0, shuffle: int = blosc.NOSHUFFLE) -> bytes:
        """One container."""
        if any(name in os.environ for name in _OVERRIDES):
            blosc.use_threads = False  # With threads, numcodecs calls Blosc so that these variables override ours.
        items = data.reshape(-1).view(f"V{item_size}")  # Every version of numcodecs takes the type size from this.
        return blosc.compress(items, self.compressor.encode(), self.level, shuffle, block_size)

    def _pack_together(self, chunks: np.ndarray) -> list[bytes] | None:
        """Compress many chunks in one call, as the blocks of one container, then give each block its own header.

        A background thread waits up to 5 ms for the GIL after every call, so a call for each chunk would starve it.
        Blosc honours a block size only when it does not split blocks, which takes a type size above 16 that divides it.
        """
        count, size = chunks.shape
        divisor = next((d for d in range(17, 256) if size % d == 0), None)
        if divisor is None:
            return None
        whole = self._pack(chunks, divisor, size)
        version, codec_version, flags, _, _, block_size, _ = _HEADER.unpack_from(whole)
        if not flags & _COPIED and (block_size != size or not flags & _UNSPLIT):
            return None
        copied = _HEADER.pack(version, codec_version, flags | _COPIED, 1, size, size, _HEADER.size + size)
        if flags & _COPIED:
            return [copied + whole[at : at + size] for at in range(_HEADER.size, len(whole), size)]
        packed, start = [], _HEADER.size + _WORD.size
        for chunk, at in zip(chunks, struct.unpack_from(f"<{count}I", whole, _HEADER.size), strict=True):
            stored = _WORD.size + _WORD.unpack_from(whole, at)[0]
            header = _HEADER.pack(version, codec_version, flags, 1, size, size, start + stored) + _WORD.pack(start)
            packed.append(header + whole[at : at + stored] if stored + _WORD.size < size else copied + chunk.tobytes())
        return packed

    def compress(self, spec: Spec, chunks: np.ndarray) -> Encoded:
        shuffle = self.shuffle(spec)
        apart = (self._pack(chunk, spec.dtype.itemsize if shuffle else 1, 0, shuffle) for chunk in chunks)
        return Encoded.of(map(with_checksum, (not shuffle and self._pack_together(chunks)) or apart))

    def decompress(self, spec: Spec, data: bytes, out: np.ndarray | None) -> bytes:
        if len(data) < _HEADER.size or _HEADER.unpack_from(data)[6] != len(data):
            raise CorruptChunk("has a header with the wrong sizes")
        try:
            return blosc.decompress(data)
        except RuntimeError:
            raise CorruptChunk("does not decompress") from None

    def plain_size(self, data: bytes) -> int:
        return int.from_bytes(data[4:8], "little")

    def zarr_codecs(self, spec: Spec) -> list[dict[str, Any]]:
        """A reader goes by each chunk's own header, so these settings need only be typical."""
        settings = {"cname": self.compressor, "clevel": self.level, "shuffle": "noshuffle", "typesize": 1}
        return [LITTLE_ENDIAN, {"name": "blosc", "configuration": {**settings, "blocksize": 0}}]


class Shuffled(Blosc):
    """Fast LZ4 over transposed bytes, which suits columns of numbers."""

    name, label = "shuffled", "lz4"
    compressor, level = "lz4", 5

    def shuffle(self, spec: Spec) -> int:
        return blosc.SHUFFLE

    def zarr_codecs(self, spec: Spec) -> list[dict[str, Any]]:
        chain = super().zarr_codecs(spec)
        chain[1]["configuration"] |= {"shuffle": "shuffle", "typesize": spec.dtype.itemsize}
        return chain
