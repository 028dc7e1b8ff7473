"""The Blosc container, which the compressing codecs share."""

import os
import struct
from typing import Any, NamedTuple

import numpy as np
from numcodecs import blosc

from mmreplay.disk.codecs.base import LITTLE_ENDIAN, ChunkSpec, Codec, CorruptChunk, Encoded, with_checksum

# A container is a header, a word with the offset of each block, and the blocks, each behind a word with its size.
_HEADER = struct.Struct("<4B3I")
_PLAIN_SIZE = slice(4, 8)  # Decoding needs only these two parts of a header, and reads them directly.
_STORED_SIZE = slice(12, 16)
_WORD = struct.Struct("<I")
_COPIED = 0x02  # the flag of a container whose header is followed by the plain bytes alone
_UNSPLIT = 0x10  # the flag of one whose blocks are each compressed whole
_UNSPLIT_TYPE_SIZES = range(17, 256)  # Blosc splits the blocks of smaller types, and the header has a byte for this.
_OVERRIDES = [f"BLOSC_{name}" for name in ("CLEVEL", "SHUFFLE", "TYPESIZE", "COMPRESSOR", "BLOCKSIZE", "SPLITMODE")]


class _Header(NamedTuple):
    version: int
    codec_version: int
    flags: int
    type_size: int
    plain_size: int
    block_size: int
    stored_size: int  # of the whole container

    @classmethod
    def of(cls, container: bytes) -> "_Header":
        return cls._make(_HEADER.unpack_from(container))

    def for_one_block(self, size: int, stored_size: int, more_flags: int = 0) -> bytes:
        """The header of a container like this one, but with a single block of ``size`` plain bytes."""
        return _HEADER.pack(self.version, self.codec_version, self.flags | more_flags, 1, size, size, stored_size)


class Blosc(Codec):
    compressor: str
    level: int

    def shuffle(self, spec: ChunkSpec) -> int:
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
        type_size = next((divisor for divisor in _UNSPLIT_TYPE_SIZES if size % divisor == 0), None)
        if type_size is None:
            return None
        whole = self._pack(chunks, type_size, block_size=size)
        header = _Header.of(whole)
        copy_header = header.for_one_block(size, _HEADER.size + size, _COPIED)
        if header.flags & _COPIED:
            return [copy_header + whole[at : at + size] for at in range(_HEADER.size, len(whole), size)]
        if header.block_size != size or not header.flags & _UNSPLIT:
            return None
        offsets = struct.unpack_from(f"<{count}I", whole, _HEADER.size)
        new_offset = _HEADER.size + _WORD.size  # of the only block in a container
        containers = []
        for chunk, offset in zip(chunks, offsets, strict=True):
            (compressed_size,) = _WORD.unpack_from(whole, offset)
            block = whole[offset : offset + _WORD.size + compressed_size]
            if _WORD.size + len(block) < size:
                own_header = header.for_one_block(size, new_offset + len(block))
                containers.append(own_header + _WORD.pack(new_offset) + block)
            else:
                containers.append(copy_header + chunk.tobytes())
        return containers

    def compress(self, spec: ChunkSpec, chunks: np.ndarray) -> Encoded:
        shuffle = self.shuffle(spec)
        if shuffle == blosc.NOSHUFFLE:
            together = self._pack_together(chunks)
            if together:
                return Encoded.of(map(with_checksum, together))
        item_size = 1 if shuffle == blosc.NOSHUFFLE else spec.dtype.itemsize
        return Encoded.of(with_checksum(self._pack(chunk, item_size, shuffle=shuffle)) for chunk in chunks)

    def decompress(self, spec: ChunkSpec, data: bytes, out: np.ndarray | None) -> bytes:
        if len(data) < _HEADER.size or int.from_bytes(data[_STORED_SIZE], "little") != len(data):
            raise CorruptChunk("has a header with the wrong sizes")
        try:
            return blosc.decompress(data)
        except RuntimeError:
            raise CorruptChunk("does not decompress") from None

    def plain_size(self, data: bytes) -> int:
        return int.from_bytes(data[_PLAIN_SIZE], "little")

    def zarr_codecs(self, spec: ChunkSpec) -> list[dict[str, Any]]:
        """A reader goes by each chunk's own header, so these settings need only be typical."""
        settings = {"cname": self.compressor, "clevel": self.level, "shuffle": "noshuffle", "typesize": 1}
        return [LITTLE_ENDIAN, {"name": "blosc", "configuration": {**settings, "blocksize": 0}}]


class Shuffled(Blosc):
    """Fast LZ4 over transposed bytes, which suits columns of numbers."""

    name = "shuffled"
    label = "lz4"
    compressor = "lz4"
    level = 5
    is_resident = True

    def shuffle(self, spec: ChunkSpec) -> int:
        return blosc.SHUFFLE

    def zarr_codecs(self, spec: ChunkSpec) -> list[dict[str, Any]]:
        endianness, compression = super().zarr_codecs(spec)
        compression["configuration"] |= {"shuffle": "shuffle", "typesize": spec.dtype.itemsize}
        return [endianness, compression]
