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
    shuffles = False  # whether the bytes of each number are transposed first

    def pack(self, data: Any, item_size: int = 1, block_size: int = 0) -> bytes:
        """One container."""
        if any(name in os.environ for name in _OVERRIDES):
            blosc.use_threads = False  # With threads, numcodecs calls Blosc so that these variables override ours.
        shuffle = blosc.SHUFFLE if self.shuffles else blosc.NOSHUFFLE
        return blosc.compress(data, self.compressor.encode(), self.level, shuffle, block_size, typesize=item_size)

    def _pack_together(self, chunks: np.ndarray) -> list[bytes] | None:
        """Compress many chunks in one call, as the blocks of one container, then give each block its own header.

        A background thread waits up to 5 ms for the GIL after every call, so a call for each chunk would starve it.
        Blosc honours a block size only when it does not split blocks, which takes a type size above 16 that divides it.
        """
        count, size = chunks.shape
        divisor = next((d for d in range(17, 256) if size % d == 0), None)
        if divisor is None:
            return None
        whole = self.pack(chunks, divisor, size)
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

    def _item_size(self, spec: Spec) -> int:
        return spec.dtype.itemsize if self.shuffles else 1

    def compress(self, spec: Spec, chunks: np.ndarray) -> Encoded:
        together = None if self.shuffles else self._pack_together(chunks)
        return Encoded.of(map(with_checksum, together or (self.pack(c, self._item_size(spec)) for c in chunks)))

    def decompress(self, spec: Spec, data: bytes) -> bytes:
        if len(data) < _HEADER.size or _HEADER.unpack_from(data)[6] != len(data):
            raise CorruptChunk("has a header with the wrong sizes")
        try:
            return blosc.decompress(data)
        except RuntimeError:
            raise CorruptChunk("does not decompress") from None

    def plain_size(self, data: bytes) -> int:
        return int.from_bytes(data[4:8], "little")

    def zarr_codecs(self, spec: Spec) -> list[dict[str, Any]]:
        shuffle = "shuffle" if self.shuffles else "noshuffle"
        settings = {"cname": self.compressor, "clevel": self.level, "shuffle": shuffle}
        sizes = {"typesize": self._item_size(spec), "blocksize": 0}
        return [LITTLE_ENDIAN, {"name": "blosc", "configuration": settings | sizes}]


class Shuffled(Blosc):
    """Fast LZ4 over transposed bytes, which suits columns of numbers."""

    name, label = "shuffled", "lz4"
    compressor, level, shuffles = "lz4", 5, True
    for_resident_arrays = True
