"""Rows to chunks and back. A stored chunk is its encoded bytes followed by their crc32c."""

from __future__ import annotations

import struct
from itertools import accumulate
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from numcodecs import blosc

from mmreplay.storage import kernel
from mmreplay.storage.layout import BLOSC, RAW, SHUFFLED, Spec

CHECKSUM_BYTES = 4
_HEADER = struct.Struct("<4B3I")  # version, codec version, flags, type size; size, block size, stored size
_WORD = struct.Struct("<I")
_COPIED, _UNSPLIT = 0x02, 0x10


class CorruptChunk(Exception):
    """The caller, who knows the file, turns this into a DamageError."""


class Encoded(NamedTuple):
    """Consecutive stored chunks: chunk i is ``data[bounds[i] : bounds[i + 1]]``."""

    data: np.ndarray
    bounds: np.ndarray

    @classmethod
    def of(cls, chunks: list[bytes]) -> Encoded:
        return cls(np.frombuffer(b"".join(chunks), np.uint8), np.array([0, *accumulate(map(len, chunks))]))


def with_checksum(data: bytes) -> bytes:
    return data + _WORD.pack(google_crc32c.value(data))


def checked(stored: bytes) -> bytes:
    """``stored`` without its checksum, which must match."""
    data = stored[:-CHECKSUM_BYTES]
    if _WORD.pack(google_crc32c.value(data)) != stored[-CHECKSUM_BYTES:]:
        raise CorruptChunk("does not match its checksum")
    return data


def compress(codec: str, data: Any, item_size: int = 1, block_size: int = 0) -> bytes:
    name, level = BLOSC[codec]
    shuffle = blosc.SHUFFLE if codec == SHUFFLED else blosc.NOSHUFFLE
    return blosc.compress(data, name.encode(), level, shuffle, block_size, typesize=item_size)


def _compress_together(spec: Spec, data: np.ndarray) -> list[bytes] | None:
    """Compress many chunks in one call, as the blocks of one container, then give each block its own header.

    A background thread waits up to 5 ms for the GIL after every call, so a call for each chunk would starve it.
    Blosc honours a block size only when it does not split blocks, which takes a type size above 16 that divides it.
    """
    size, count = spec.chunk_bytes, len(data) // spec.chunk_bytes
    divisor = next((d for d in range(17, 256) if size % d == 0), None)
    if divisor is None:
        return None
    whole = compress(spec.codec, data, divisor, size)
    version, codec_version, flags, _, _, block_size, _ = _HEADER.unpack_from(whole)
    if not flags & _COPIED and (block_size != size or not flags & _UNSPLIT):
        return None
    copied = _HEADER.pack(version, codec_version, flags | _COPIED, 1, size, size, _HEADER.size + size)
    if flags & _COPIED:
        return [copied + whole[at : at + size] for at in range(_HEADER.size, len(whole), size)]
    chunks = []
    for index, at in enumerate(struct.unpack_from(f"<{count}I", whole, _HEADER.size)):
        stored = _WORD.size + _WORD.unpack_from(whole, at)[0]
        if stored + _WORD.size >= size:
            chunks.append(copied + data[index * size : (index + 1) * size].tobytes())
        else:
            start = _HEADER.size + _WORD.size
            header = _HEADER.pack(version, codec_version, flags, 1, size, size, start + stored)
            chunks.append(header + _WORD.pack(start) + whole[at : at + stored])
    return chunks


def encode(spec: Spec, rows: np.ndarray) -> Encoded:
    """Encode rows. The last chunk is padded with zeros."""
    data, size = np.ascontiguousarray(rows).reshape(-1).view(np.uint8), spec.chunk_bytes
    if len(data) % size:
        data = np.concatenate([data, np.zeros(-len(data) % size, np.uint8)])
    count = len(data) // size
    if spec.codec == RAW and kernel.native is not None:
        sealed = np.empty(count * (size + CHECKSUM_BYTES), np.uint8)
        kernel.native.seal(data, size, sealed)
        return Encoded(sealed, np.arange(count + 1) * (size + CHECKSUM_BYTES))
    pieces = data.reshape(count, size)
    if spec.codec == RAW:
        chunks = [piece.tobytes() for piece in pieces]
    elif spec.codec == SHUFFLED:
        chunks = [compress(SHUFFLED, piece, spec.dtype.itemsize) for piece in pieces]
    else:
        chunks = _compress_together(spec, data) or [compress(spec.codec, piece) for piece in pieces]
    return Encoded.of([with_checksum(chunk) for chunk in chunks])


def decode(spec: Spec, stored: bytes) -> np.ndarray:
    """One chunk as bytes shaped (rows, bytes a row). The checksum comes first: Blosc can crash on corrupt input."""
    data = checked(stored)
    if spec.codec != RAW:
        if len(data) < _HEADER.size or _HEADER.unpack_from(data)[4::2] != (spec.chunk_bytes, len(data)):
            raise CorruptChunk("has a header with the wrong sizes")
        try:
            data = blosc.decompress(data)
        except RuntimeError:
            raise CorruptChunk("does not decompress") from None
    if len(data) != spec.chunk_bytes:
        raise CorruptChunk(f"holds {len(data):,} bytes, not {spec.chunk_bytes:,}")
    return np.frombuffer(data, np.uint8).reshape(spec.chunk_rows, spec.row_bytes)
