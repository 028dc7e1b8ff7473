"""Shard files: a header that says where the file belongs, the chunks, and Zarr's index of them.

Zarr readers find chunks through the index alone, so they pass over the header.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from mmreplay.disk.codecs.base import CHECKSUM_BYTES, CorruptChunk, Encoded, checked, with_checksum
from mmreplay.disk.layout import Spec
from mmreplay.disk.mapping import MappedFile
from mmreplay.errors import DamageError, MissingExtraError
from mmreplay.kernel.interface import ChunkTable

FULL = 2**53 - 1  # the serial of a full shard: the largest integer that every JSON reader holds
_MAGIC = b"mmreplay"
_HEADER = struct.Struct("<8s8sIQ8sQ8sQ")  # magic, store, crc32c of the array's name, shard, stamp, base stamp
_HEADER_BYTES = _HEADER.size + CHECKSUM_BYTES
_ABSENT = -1
OTHER_VERSION = "the file is not the version that the manifest names (an unfinished copy?)"


class Stamp(NamedTuple):
    """A version of a shard. Within one opening of a store for writing, a later serial only adds rows."""

    opening: str
    serial: int

    def covers(self, other: Stamp) -> bool:
        return self.opening == other.opening and self.serial >= other.serial


NO_STAMP = Stamp("0" * 16, 0)


@dataclass(frozen=True)
class StoredArray:
    """An array as one commit has it: the live rows, and the stamp of each shard that holds them."""

    spec: Spec
    start: int = 0
    stop: int = 0
    stamps: dict[int, Stamp] = field(default_factory=dict)


class Group(NamedTuple):
    """Where a store's arrays are, and whose they are."""

    path: Path
    store_id: str

    def file(self, spec: Spec, shard: int) -> Path:
        return self.path / spec.name / spec.file(shard)

    def identity(self, spec: Spec, shard: int) -> tuple[bytes, bytes, int, int]:
        return _MAGIC, bytes.fromhex(self.store_id), google_crc32c.value(spec.name.encode()), shard


def pack(group: Group, spec: Spec, shard: int, stamp: Stamp, base: Stamp, pieces: Sequence[Encoded]) -> list[Any]:
    """The buffers that make up a shard file. ``base`` is the committed version whose rows it starts with."""
    stamps = bytes.fromhex(stamp.opening), stamp.serial, bytes.fromhex(base.opening), base.serial
    sizes = np.concatenate([np.diff(piece.bounds) for piece in pieces])
    index = np.full((spec.shard_chunks, 2), _ABSENT, "<i8")
    index[: len(sizes), 0] = _HEADER_BYTES + np.cumsum(sizes) - sizes
    index[: len(sizes), 1] = sizes
    header = with_checksum(_HEADER.pack(*group.identity(spec, shard), *stamps))
    return [header, *(piece.data for piece in pieces), with_checksum(index.tobytes())]


class Shard:
    """A mapped shard file, as one commit has it. Nothing of it is read until it is ``checked``."""

    def __init__(self, group: Group, stored: StoredArray, number: int) -> None:
        self.file = MappedFile(group.file(spec := stored.spec, number))
        self.spec, self.first_row, self._stamp = spec, number * spec.shard_rows, stored.stamps[number]
        self._chunks = min(spec.shard_chunks, -(-(stored.stop - self.first_row) // spec.chunk_rows))
        self._identity = group.identity(spec, number)
        self._index_at = self.file.size - 16 * spec.shard_chunks - CHECKSUM_BYTES

    def damage(self, problem: str) -> DamageError:
        return DamageError(self.file.path, problem)

    def chunk_damage(self, index: int, problem: object) -> DamageError:
        first = self.first_row + index * self.spec.chunk_rows
        return self.damage(f"the chunk of rows {first} to {first + self.spec.chunk_rows - 1} {problem}")

    def _read_checked(self, what: str, start: int, stop: int) -> bytes:
        self.file.expect(max(start, 0), stop)
        try:
            return checked(self.file.read(start, stop))
        except CorruptChunk as error:
            raise self.damage(f"the shard's {what} {error}: the file is corrupt or cut short") from None

    def checked(self) -> Shard:
        """Check that the file is the right one, and make the ``table`` of its chunks."""
        self.file.check_size()
        *identity, opening, serial, base, base_serial = _HEADER.unpack(self._read_checked("header", 0, _HEADER_BYTES))
        if tuple(identity) != self._identity:
            raise self.damage("the file belongs to another store, array or shard")
        if not (Stamp(opening.hex(), serial).covers(self._stamp) or Stamp(base.hex(), base_serial).covers(self._stamp)):
            raise self.damage(OTHER_VERSION)
        index = np.frombuffer(self._read_checked("index", self._index_at, self.file.size), "<i8").reshape(-1, 2)
        offsets, sizes = index[: self._chunks].T
        most = self.spec.codec.most_bytes(self.spec)
        if not ((offsets >= _HEADER_BYTES) & (sizes > 4) & (sizes <= most) & (offsets <= self._index_at - sizes)).all():
            raise self.damage("the shard's index lacks a chunk, or points outside the file")
        self.table = ChunkTable(self.file.address + offsets, sizes, self.spec.codec.kernel_kind)
        return self

    def stored(self, index: int) -> bytes:
        """A copy of the chunk at this position, checksum and all."""
        address, size, _ = self.table.entries[index].item()
        self.file.expect(offset := address - self.file.address, offset + size)
        return self.file.read(offset, offset + size)

    def check_sizes(self) -> None:
        """Check that the first chunk is as large as the manifest says, before memory is set aside on its word."""
        try:
            holds = self.spec.codec.plain_size(self.stored(0)[:-CHECKSUM_BYTES])
        except MissingExtraError:  # The other fields can be read without it.
            return
        except CorruptChunk as error:
            raise self.chunk_damage(0, error) from None
        if holds != self.spec.chunk_bytes:
            raise self.damage(f"its first chunk holds {holds:,} bytes, and the manifest says {self.spec.chunk_bytes:,}")

    def decode(self, index: int, out: np.ndarray | None = None, *, checksum_only: bool = False) -> Any:
        """The rows of the chunk at this position, as ``Codec.decode`` gives them."""
        try:
            stored = self.stored(index)
            return checked(stored) if checksum_only else self.spec.codec.decode(self.spec, stored, out)
        except CorruptChunk as error:
            raise self.chunk_damage(index, error) from None
