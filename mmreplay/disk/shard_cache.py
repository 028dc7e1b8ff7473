"""The open shards of a heap."""

from collections.abc import Iterable
from typing import NamedTuple

from mmreplay.disk import memory_maps
from mmreplay.disk.patched_shards import ArrayFiles
from mmreplay.disk.segments import Segments
from mmreplay.disk.shard import Shard
from mmreplay.disk.stored import Group, StoredArray


class Version(NamedTuple):
    """A shard as one commit has it."""

    stored: StoredArray
    shard: Shard | None  # None until it is opened


class ShardCache:
    """A shard is opened as soon as it is known, so that it outlives its file. Nothing here reads one.

    It becomes ``ready`` after a read has checked it, which that does with no lock held.

    In a process that is short of maps or of address space, shards are opened only for a read, and are let go of when
    another needs the room. Patched shards are the exception, since any commit may delete their files.
    """

    def __init__(self, group: Group, shard_rows: int) -> None:
        self._group = group
        self._versions: dict[int, Version] = {}
        self._being_checked: dict[int, Shard] = {}
        self.ready = Segments(shard_rows)

    def open(self, stored: StoredArray, numbers: Iterable[int], *, lazily: bool = False) -> dict[int, Version]:
        """Open some shards, for ``use``. Changes nothing."""
        files = ArrayFiles(self._group, stored)

        def opened(number: int) -> Shard | None:
            if stored.patches_of(number):
                return files.shard(number)
            try:
                return None if memory_maps.crowded() else files.shard(number)
            except MemoryError:
                return None

        return {number: Version(stored, None if lazily else opened(number)) for number in numbers}

    def use(self, versions: dict[int, Version], floor: int) -> None:
        """Serve these shards from now on, and none below the row ``floor``."""
        first = floor // self.ready.rows
        self._versions = {number: version for number, version in (self._versions | versions).items() if number >= first}
        self._note_checked()
        self.ready = self.ready.changed(dict.fromkeys(versions)).above(floor)

    def _note_checked(self) -> None:
        """Make ready the shards that reads have checked, unless they have been replaced since."""
        checked = {}
        for number, shard in list(self._being_checked.items()):
            is_current = number in self._versions and self._versions[number].shard is shard
            if is_current and shard.is_checked:
                checked[number] = shard
            if not is_current or shard.is_checked:
                self._being_checked.pop(number, None)
        if checked:
            self.ready = self.ready.changed(checked)

    def _close_others(self, needed: list[int]) -> None:
        kept = set(needed)
        for number, version in list(self._versions.items()):
            if version.shard is not None and number not in kept and not version.stored.patches_of(number):
                self._versions[number] = Version(version.stored, None)
        self._being_checked = {}
        self.ready = Segments(self.ready.rows)

    def shard(self, number: int) -> Shard:
        """If it has to be opened for this, it is not kept."""
        stored, shard = self._versions[number]
        return shard or ArrayFiles(self._group, stored).shard(number)

    def _open_now(self, number: int) -> Shard:
        shard = self.shard(number)
        self._versions[number] = self._versions[number]._replace(shard=shard)
        return shard

    def hold(self, numbers: list[int]) -> dict[int, Shard]:
        """These shards, for a read that will check them."""
        self._note_checked()
        if memory_maps.crowded() and any(self._versions[number].shard is None for number in numbers):
            self._close_others(numbers)
        try:
            shards = {number: self._open_now(number) for number in numbers}
        except MemoryError:
            self._close_others(numbers)
            shards = {number: self._open_now(number) for number in numbers}
        self._being_checked |= {number: shard for number, shard in shards.items() if number not in self.ready.members}
        return shards

    def drop_pages(self) -> None:
        """Needs no lock."""
        for shard in [*self.ready.members.values(), *self._being_checked.copy().values()]:
            for file in shard.files:
                file.drop_pages()
