"""The files of a resident array in which any row can change: a whole version of it, and patches on that."""

import secrets
from dataclasses import replace

import numpy as np

from mmreplay.disk import fs
from mmreplay.disk.codecs import RESIDENT
from mmreplay.disk.layout import Spec, power_of_two
from mmreplay.disk.output import ArrayFolder, Output
from mmreplay.disk.patch_file import Entries
from mmreplay.disk.shard_writer import ShardWriter
from mmreplay.disk.stored import Group, StoredArray

_CHUNK_BYTES, _SHARD_BYTES = 1 << 20, 8 << 20


class Rewriter:
    """Each version has a folder of its own, named by ``prefix``. It belongs to the worker's thread.

    It starts from the ``stored`` array, which may be one that was only appended to until now.
    """

    def __init__(self, group: Group, output: Output, prefix: str, stored: StoredArray | None) -> None:
        self._group, self._output, self._prefix, self.stored = group, output, prefix, stored
        self._folder = ArrayFolder(group, output, stored) if stored else None
        self._older: list[str] = []

    def rewrite(self, values: np.ndarray) -> StoredArray | None:
        """Write a new version, in which ``values`` are the rows from 0 on. With no values, there is no array."""
        new = self._write(values) if len(values) else None
        self._older += [self.stored.spec.name] if self.stored else []
        self.stored, self._folder = new, ArrayFolder(self._group, self._output, new) if new else None
        return new

    def _write(self, values: np.ndarray) -> StoredArray:
        name, row_bytes = f"{self._prefix}_{secrets.token_hex(4)}", values[:1].nbytes
        rows = min(power_of_two(2 * len(values) - 1), power_of_two(_SHARD_BYTES // row_bytes))
        chunk_rows = min(rows, power_of_two(_CHUNK_BYTES // row_bytes))
        spec = Spec(name, values.dtype, values.shape[1:], RESIDENT, chunk_rows, rows)
        fs.make_dir(self._group.path / name)
        self._older.append(name)  # in case it is never finished
        stored = ShardWriter(self._group, self._output, StoredArray(spec), 1).publish(values, 0, len(values), True)
        self._output.unsynced.folders[self._group.path] = None
        self._older.remove(name)
        return stored

    def patch(self, rows: np.ndarray, values: np.ndarray, start: int, stop: int) -> StoredArray:
        """Change or add these rows of the current version, whose live rows are then [start, stop)."""
        assert self.stored is not None and self._folder is not None
        stored = replace(self.stored, start=start, stop=stop, unfiled=stop - self.stored.filed)
        plain = np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(-1, stored.spec.row_bytes)
        patches = self._folder.patch(Entries(rows, plain).latest(), start)
        self._folder.describe(stop)
        self.stored = replace(stored, patches=patches, stamps={n: stored.stamps[n] for n in stored.filed_shards})
        return self.stored

    def clean_up(self) -> None:
        while self._older:
            fs.remove(self._group.path / self._older[-1])
            self._older.pop()
        if self._folder is not None:
            self._folder.delete_old_patches()
