"""What every codec does. A stored chunk is its encoded bytes, followed by their crc32c."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import google_crc32c
import numpy as np

from mmreplay.kernel.interface import OPAQUE

if TYPE_CHECKING:
    from mmreplay.disk.layout import Spec

CHECKSUM_BYTES = 4
LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}


class CorruptChunk(Exception):
    """The caller, who knows the file, turns this into a DamageError."""


class Encoded(NamedTuple):
    """Consecutive stored chunks: chunk i is ``data[bounds[i] : bounds[i + 1]]``."""

    data: np.ndarray
    bounds: np.ndarray

    @classmethod
    def of(cls, chunks: Iterable[bytes]) -> Encoded:
        listed = list(chunks)
        return cls(np.frombuffer(b"".join(listed), np.uint8), np.array([0, *accumulate(map(len, listed))]))


def with_checksum(data: bytes) -> bytes:
    return data + google_crc32c.value(data).to_bytes(CHECKSUM_BYTES, "little")


def checked(stored: bytes) -> bytes:
    """``stored`` without its checksum, which must match."""
    data = stored[:-CHECKSUM_BYTES]
    if google_crc32c.value(data).to_bytes(CHECKSUM_BYTES, "little") != stored[-CHECKSUM_BYTES:]:
        raise CorruptChunk("does not match its checksum")
    return data


class Codec(ABC):
    name: str  # in the manifest
    label: str  # for users
    chunk_bytes: int  # the size to aim for, before encoding
    shard_bytes = 64 << 20  # likewise. A commit rewrites the last shard.
    kernel_kind = OPAQUE  # unless the C kernel decodes these chunks itself
    shares_rows = True  # whether similar rows in one chunk make it smaller
    for_resident_arrays = False  # those that are read whole into RAM. Every other codec is for mapped arrays.

    @abstractmethod
    def compress(self, spec: Spec, chunks: np.ndarray) -> Encoded:
        """The stored form of chunks that are given as bytes, shaped (chunks, bytes of a chunk)."""

    @abstractmethod
    def decompress(self, spec: Spec, data: bytes) -> Any:
        """A buffer with the bytes of one chunk. Raises CorruptChunk."""

    @abstractmethod
    def plain_size(self, data: bytes) -> int:
        """How many bytes a chunk says that it decodes to, found without decoding it."""

    @abstractmethod
    def zarr_codecs(self, spec: Spec) -> list[dict[str, Any]]:
        """The chain of Zarr codecs that reads a chunk, up to its checksum."""

    def encode(self, spec: Spec, rows: np.ndarray) -> Encoded:
        """The last chunk is padded with zeros."""
        data = np.ascontiguousarray(rows).reshape(-1).view(np.uint8)
        if padding := -len(data) % spec.chunk_bytes:
            data = np.concatenate([data, np.zeros(padding, np.uint8)])
        return self.compress(spec, data.reshape(-1, spec.chunk_bytes))

    def decode(self, spec: Spec, stored: bytes) -> np.ndarray:
        """One chunk as bytes, shaped (rows, bytes of a row). The checksum comes first: decoders can crash on noise."""
        data = checked(stored)
        if (size := self.plain_size(data)) != spec.chunk_bytes:
            raise CorruptChunk(f"holds {size:,} bytes, not {spec.chunk_bytes:,}")
        return np.frombuffer(self.decompress(spec, data), np.uint8).reshape(spec.chunk_rows, spec.row_bytes)
