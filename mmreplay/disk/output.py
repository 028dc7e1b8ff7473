"""What the writers of arrays have in common: the folder that each fills, and its part in a commit."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from mmreplay.disk import fs, layout, patch_file
from mmreplay.disk.patch_file import Entries, Patch
from mmreplay.disk.stored import Group, Stamp, StoredArray, StoredPatch
from mmreplay.disk.worker import Worker

_AHEAD = 64  # shards. Replacing a file takes a sync of its own, which the disk cannot work on with the others.


class Output(NamedTuple):
    """What the arrays of one writer share."""

    opening: str  # a random token, which stamps every file that this writer makes
    scratch: Path
    worker: Worker
    unsynced: fs.Unsynced


class Checkpoint(NamedTuple):
    """One array's part of a commit. It is captured under the store's lock, and its functions run on the worker."""

    key: str  # in Manifest.arrays
    size: int  # the bytes that count towards the worker's queue
    write: Callable[[], StoredArray | None]  # None takes the array out of the manifest
    clean_up: Callable[[], None]  # for when the manifest is durable


class ArrayFolder:
    """Writes one array's files, and keeps its patches. It belongs to the worker's thread."""

    def __init__(self, group: Group, output: Output, stored: StoredArray) -> None:
        self._group, self._output, self._spec, self._path = group, output, stored.spec, group.path / stored.spec.name
        self._length = layout.round_up(stored.stop, self._spec.shard_rows) if stored.shards else None  # for Zarr
        self._serial = 0
        self._listed, self._written = stored.patches, {stored_patch.stamp for stored_patch in stored.patches}

    def new_stamp(self) -> Stamp:
        self._serial += 1
        return Stamp(self._output.opening, self._serial)

    def put(self, file: Path, parts: list[Any], *, is_new: bool) -> None:
        """A file that may take the place of one that a commit has must be durable first."""
        self._output.unsynced.folders[self._path] = None
        if is_new:
            self._output.unsynced.add(file, parts, self._output.scratch)
        else:
            fs.replace(file, parts, self._output.scratch)

    def patch(self, entries: Entries | None, floor: int) -> tuple[StoredPatch, ...]:
        """The patches, with these sorted entries added, and without what lies below the row ``floor``.

        A new patch takes in the earlier ones that are not much larger. So there are only a few, and an entry is written
        a few times at most.
        """
        listed = [old._replace(start=max(old.start, floor)) for old in self._listed if old.stop > floor]
        if entries is not None and len(entries.rows):
            while listed and listed[-1].entries < 2 * len(entries.rows):
                entries = Patch(self._group, self._spec, listed.pop()).entries().then(entries)
            self._written.add(stamp := self.new_stamp())
            parts = patch_file.pack(self._group, self._spec, stamp, entries)
            self.put(self._group.patch_file(self._spec, stamp), parts, is_new=True)
            listed.append(StoredPatch(stamp, len(entries.rows), int(entries.rows[0]), int(entries.rows[-1]) + 1))
        self._listed = tuple(listed)
        return self._listed

    def describe(self, stop: int) -> None:
        """Have Zarr's metadata cover this many rows. While there are patches, it also covers some still to come."""
        length = layout.round_up(stop, self._spec.shard_rows)
        if self._listed:
            length = self._length if self._length and stop <= self._length else length + _AHEAD * self._spec.shard_rows
        if length != self._length:
            self.put(self._path / layout.METADATA, [self._spec.metadata(length)], is_new=self._length is None)
            self._length = length

    def delete_old_patches(self) -> None:
        for stamp in self._written - {listed.stamp for listed in self._listed}:
            fs.remove(self._group.patch_file(self._spec, stamp))
            self._written.remove(stamp)
