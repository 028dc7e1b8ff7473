"""The cache of a heap's mapped shards."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from mmreplay.disk import mapping
from mmreplay.disk.layout import Spec
from mmreplay.disk.shard import Group, Shard, Stamp
from mmreplay.fields.segments import ChunkTable, Segments

Files = Mapping[int, tuple[Stamp, Shard | None]]


class _ReadyShard:
    """A shard whose header and index have been checked."""

    def __init__(self, shard: Shard, stop: int) -> None:
        self.shard = shard
        offsets, sizes = shard.index(stop).T
        self.table = ChunkTable(shard.file.address + offsets, sizes, shard.spec.codec.kernel_kind)

    def decode(self, index: int) -> np.ndarray:
        shard, (address, size, _) = self.shard, self.table.entries[index].item()
        return shard.decode(shard.number * shard.spec.shard_chunks + index, address - shard.file.address, size)


class Maps:
    """A shard is mapped as soon as it is known, so that it outlives its file, and is ``ready`` once a read needs it.

    In a process with too many maps, shards are mapped only for a read, and are let go of at the next.
    """

    def __init__(self, group: Group, spec: Spec) -> None:
        self._group, self._spec = group, spec
        self._files: Files = {}
        self.ready = Segments(spec.shard_rows)

    def open(self, stamps: Mapping[int, Stamp], *, lazily: bool = False) -> Files:
        """Map these versions of shards, for ``use``. Changes nothing."""
        return {
            number: (stamp, None if lazily or mapping.crowded() else Shard(self._group, self._spec, number, stamp))
            for number, stamp in stamps.items()
        }

    def use(self, files: Files, floor: int) -> None:
        """Serve these shards from now on, and none below the row ``floor``."""
        first = floor // self._spec.shard_rows
        self._files = {number: file for number, file in {**self._files, **files}.items() if number >= first}
        self.ready = self.ready.changed(dict.fromkeys(files), floor)

    def shard(self, number: int) -> Shard:
        stamp, shard = self._files[number]
        return shard or Shard(self._group, self._spec, number, stamp)

    def make_ready(self, numbers: Iterable[int], stop: int) -> None:
        """Make these shards ready, as far as the row ``stop``."""
        wanted = {number: self.ready.members.get(number) for number in numbers}
        if all(wanted.values()):
            return
        if mapping.crowded():
            self._files = {number: (stamp, None) for number, (stamp, _) in self._files.items()}
            self.ready = Segments(self._spec.shard_rows)
        self.ready = self.ready.changed({n: ready or _ReadyShard(self.shard(n), stop) for n, ready in wanted.items()})

    def drop_pages(self) -> None:
        for ready in self.ready.members.values():
            assert isinstance(ready, _ReadyShard)
            ready.shard.file.drop_pages()
