"""The cache of a heap's mapped shards."""

from collections.abc import Iterable

from mmreplay.disk import ArrayFiles, Group, Shard, StoredArray, memory_maps
from mmreplay.disk.segments import Segments

Files = dict[int, tuple[StoredArray, Shard | None]]  # by number: the version of a shard, and its map if it has one


class ShardCache:
    """A shard is mapped as soon as it is known, so that it outlives its file, and is ``ready`` once a read needs it.

    In a process with too many maps, shards are mapped only for a read, and are let go of at the next. Patched shards
    are the exception, since any commit may delete their files.
    """

    def __init__(self, group: Group, shard_rows: int) -> None:
        self._group, self.ready = group, Segments(shard_rows)
        self._files: Files = {}

    def open(self, stored: StoredArray, numbers: Iterable[int], *, lazily: bool = False) -> Files:
        """Map some shards, for ``use``. Changes nothing."""
        files, late = ArrayFiles(self._group, stored), memory_maps.crowded
        return {
            n: (stored, None if lazily or (late() and not stored.patches_of(n)) else files.shard(n)) for n in numbers
        }

    def use(self, files: Files, floor: int) -> None:
        """Serve these shards from now on, and none below the row ``floor``."""
        self._files = {n: file for n, file in (self._files | files).items() if n >= floor // self.ready.rows}
        self.ready = self.ready.changed(dict.fromkeys(files), floor)

    def shard(self, number: int) -> Shard:
        stored, shard = self._files[number]
        return shard or ArrayFiles(self._group, stored).shard(number)

    def make_ready(self, numbers: Iterable[int]) -> None:
        wanted = {number: self.ready.members.get(number) for number in numbers}
        if all(wanted.values()):
            return
        if memory_maps.crowded():
            kept = {n: (stored, shard if stored.patches_of(n) else None) for n, (stored, shard) in self._files.items()}
            self._files, self.ready = kept, Segments(self.ready.rows)
        self.ready = self.ready.changed({n: ready or self.shard(n).checked() for n, ready in wanted.items()})
