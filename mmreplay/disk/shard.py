"""Shard files: a header that says where the file belongs, the chunks, and Zarr's index of them.

Zarr readers find chunks through the index alone, so they pass over the header.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mmreplay.disk.codecs.base import CHECKSUM_BYTES, CorruptChunk, Encoded, checked, with_checksum
from mmreplay.disk.layout import Spec
from mmreplay.disk.memory_maps import MappedFile
from mmreplay.disk.stored import HEADER_BYTES, OTHER_VERSION, Group, Stamp, StoredArray, read_checked
from mmreplay.errors import DamageError, MissingExtraError
from mmreplay.kernel.interface import ChunkTable

if TYPE_CHECKING:
    from typing_extensions import Self

_ABSENT = -1


def pack(group: Group, spec: Spec, shard: int, stamp: Stamp, base: Stamp, pieces: Sequence[Encoded]) -> list[Any]:
    """The buffers that make up a shard file."""
    sizes = np.concatenate([np.diff(piece.bounds) for piece in pieces])
    index = np.full((spec.shard_chunks, 2), _ABSENT, "<i8")
    index[: len(sizes), 0] = HEADER_BYTES + np.cumsum(sizes) - sizes
    index[: len(sizes), 1] = sizes
    return [group.header(spec, shard, stamp, base), *(piece.data for piece in pieces), with_checksum(index.tobytes())]


class Shard:
    """A shard's chunks as one commit has them. Its files are mapped at once, and not read until it is ``checked``."""

    files: list[MappedFile]
    table: ChunkTable

    def __init__(self, spec: Spec, number: int, stop: int) -> None:
        self.spec, self.first_row = spec, number * spec.shard_rows
        self.chunks = min(spec.shard_chunks, -(-(stop - self.first_row) // spec.chunk_rows))

    def checked(self) -> Self:
        """Check that the files are the right ones, and make the ``table`` of its chunks."""
        raise NotImplementedError

    def own_file(self) -> Shard:
        """The shard without its patches. It must have a file."""
        return self

    def file_of(self, index: int) -> MappedFile:
        """The file with the chunk at this position."""
        return self.files[0]

    def chunk_damage(self, index: int, problem: object) -> DamageError:
        first, file = self.first_row + index * self.spec.chunk_rows, self.file_of(index)
        return DamageError(file.path, f"the chunk of rows {first} to {first + self.spec.chunk_rows - 1} {problem}")

    def stored(self, index: int) -> bytes:
        """A copy of the chunk at this position, checksum and all."""
        (address, size, _), file = self.table.entries[index].item(), self.file_of(index)
        file.expect(offset := address - file.address, offset + size)
        return file.read(offset, offset + size)

    def check_sizes(self) -> None:
        """Check that the first chunk is as large as the manifest says, before memory is set aside on its word."""
        try:
            holds = self.spec.codec.plain_size(self.stored(0)[:-CHECKSUM_BYTES])
        except MissingExtraError:  # The other fields can be read without it.
            return
        except CorruptChunk as error:
            raise self.chunk_damage(0, error) from None
        if holds != self.spec.chunk_bytes:
            problem = f"its first chunk holds {holds:,} bytes, and the manifest says {self.spec.chunk_bytes:,}"
            raise DamageError(self.file_of(0).path, problem)

    def decode(self, index: int, out: np.ndarray | None = None, *, checksum_only: bool = False) -> Any:
        """The rows of the chunk at this position, as ``Codec.decode`` gives them."""
        try:
            stored = self.stored(index)
            return checked(stored) if checksum_only else self.spec.codec.decode(self.spec, stored, out)
        except CorruptChunk as error:
            raise self.chunk_damage(index, error) from None


class ShardFile(Shard):
    """The chunks that are in the shard's own file."""

    def __init__(self, group: Group, stored: StoredArray, number: int) -> None:
        super().__init__(stored.spec, number, stored.filed)
        self.files = [MappedFile(group.file(stored.spec, number))]
        self._group, self._number, self._stamp = group, number, stored.stamps[number]

    def checked(self) -> Self:
        file, spec = self.files[0], self.spec
        if not any(stamp.covers(self._stamp) for stamp in self._group.check_header(file, spec, self._number)):
            raise DamageError(file.path, OTHER_VERSION)
        index_at, most = file.size - 16 * spec.shard_chunks - CHECKSUM_BYTES, spec.codec.most_bytes(spec)
        index = np.frombuffer(read_checked(file, "index", index_at, file.size), "<i8").reshape(-1, 2)
        offsets, sizes = index[: self.chunks].T
        if not ((offsets >= HEADER_BYTES) & (sizes > 4) & (sizes <= most) & (offsets <= index_at - sizes)).all():
            raise DamageError(file.path, "the shard's index lacks a chunk, or points outside the file")
        self.table = ChunkTable(file.address + offsets, sizes, spec.codec.kernel_kind)
        return self
