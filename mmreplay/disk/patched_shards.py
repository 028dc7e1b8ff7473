"""Shards that lie partly or wholly in patches. To those who read them, they are like any other."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from mmreplay.disk.memory_maps import MappedFile
from mmreplay.disk.patch_file import Patch, has_rows
from mmreplay.disk.shard import Shard, ShardFile
from mmreplay.disk.stored import Group, Stamp, StoredArray
from mmreplay.errors import DamageError
from mmreplay.kernel.interface import ChunkTable

if TYPE_CHECKING:
    from typing_extensions import Self


class ArrayFiles:
    """Opens the shards of one array. A patch that lies over several is mapped and decoded once."""

    def __init__(self, group: Group, stored: StoredArray) -> None:
        self._group, self._stored = group, stored
        self._patches: dict[Stamp, Patch] = {}

    def shard(self, number: int) -> Shard:
        group, stored = self._group, self._stored
        if not stored.unfiled and not stored.patches:
            return ShardFile(group, stored, number)
        listed = stored.patches_of(number)
        self._patches |= {p.stamp: Patch(group, stored.spec, p) for p in listed if p.stamp not in self._patches}
        kind = _PatchedRows if has_rows(stored.spec) else _PatchedChunks
        return kind(group, stored, number, [self._patches[patch.stamp] for patch in listed])


class _Patched(Shard):
    def __init__(self, group: Group, stored: StoredArray, number: int, patches: list[Patch]) -> None:
        super().__init__(stored.spec, number, stored.stop)
        self._own = ShardFile(group, stored, number) if number in stored.stamps else None
        self._patches, self._stored, self._folder = patches, stored, group.path / stored.spec.name
        self.files = [*(self._own.files if self._own else ()), *(patch.file for patch in patches)]

    def own_file(self) -> Shard:
        assert self._own is not None
        return self._own

    def _gap(self, row: int) -> DamageError:
        return DamageError(self._folder, f"no file has the row {row}")


class _PatchedChunks(_Patched):
    """Of a mapped array. Its table points into each of the files."""

    def checked(self) -> Self:
        spec = self.spec
        table = ChunkTable(np.zeros(self.chunks), 0, spec.codec.kernel_kind)
        entries, owners = table.entries, np.zeros(self.chunks, np.int64)
        if self._own is not None:
            entries[: self._own.chunks] = self._own.checked().table.entries
        for patch in self._patches:
            rows, offsets, sizes = patch.chunks(self.first_row, self.first_row + self.chunks * spec.chunk_rows)
            places = (rows - self.first_row) // spec.chunk_rows
            entries["address"][places], entries["size"][places] = patch.file.address + offsets, sizes
            owners[places] = self.files.index(patch.file)
        if not entries["size"].all():
            raise self._gap(self.first_row + int(entries["size"].argmin()) * spec.chunk_rows)
        self.table, self._owners = table, owners
        return self

    def file_of(self, index: int) -> MappedFile:
        return self.files[self._owners[index]]


class _PatchedRows(_Patched):
    """Of a resident array. A chunk is put together when it is asked for, so there is no table."""

    def checked(self) -> Self:
        if self._own is not None:
            self._own.checked()
        return self

    def file_of(self, index: int) -> MappedFile:
        return self.files[-1]

    def stored(self, index: int) -> bytes:
        return self.spec.codec.encode(self.spec, self.decode(index)).data.tobytes()

    def decode(self, index: int, out: np.ndarray | None = None, *, checksum_only: bool = False) -> Any:
        spec, stored = self.spec, self._stored
        first = self.first_row + index * spec.chunk_rows
        values, rows = np.zeros((spec.chunk_rows, spec.row_bytes), np.uint8), np.arange(first, first + spec.chunk_rows)
        if self._own is not None and index < self._own.chunks:
            values[:] = self._own.decode(index)
        missing = (rows >= max(stored.filed, stored.start)) & (rows < stored.stop)
        for patch in self._patches:
            if patch.stored.start <= rows[-1] and patch.stored.stop > first:
                entries = patch.entries(first, first + spec.chunk_rows)
                values[entries.rows - first], missing[entries.rows - first] = entries.values, False
        if missing.any():
            raise self._gap(int(rows[missing][0]))
        return values
