"""The files of the arrays that live whole in RAM: reading any of them, and appending to a ring's."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from mmreplay import kernel, parallel
from mmreplay.disk import ArrayFiles, Checkpoint, Group, Output, ShardWriter, layout, mapping
from mmreplay.disk.shard import ShardFile
from mmreplay.errors import DamageError
from mmreplay.fields.base import Arrays, ArraySchema, Loading, Moves
from mmreplay.index.ring import Ring, column_of
from mmreplay.kernel.interface import address
from mmreplay.memory import Recycler

Chunks = Iterable[tuple[int, np.ndarray]]  # the first row and the values of each


def read_chunks(group: Group, array: ArraySchema, loading: Loading, start: int, lost_value: float) -> Chunks:
    """An array's chunks, from the one with the row ``start`` on. Rows that are lost to damage get ``lost_value``.

    The files are mapped at once, so a writer that deletes them meanwhile does no harm. For a store that is being
    opened, they are decoded only as they are used, which bounds the memory.
    """
    stored = loading.after[array.name]
    spec, start, stop = stored.spec, max(start, stored.start), stored.stop
    files, early = ArrayFiles(group, stored), not (loading.on_damage or mapping.crowded())
    shards = {n: files.shard(n) if early else None for n in spec.shards(start, stop)}

    def lose(error: DamageError, first: int, rows: int) -> tuple[int, np.ndarray]:
        if loading.on_damage is None:
            raise error
        low, high = max(first, start), min(first + rows, stop)
        loading.on_damage(error, array, low, high)
        return low, np.full((high - low, *spec.shape), lost_value, spec.dtype)

    def chunks() -> Iterator[tuple[int, np.ndarray]]:
        for number, shard in shards.items():
            try:
                shard = (shard or files.shard(number)).checked()
            except DamageError as error:
                yield lose(error, number * spec.shard_rows, spec.shard_rows)
                continue
            for index in range(max(0, start - shard.first_row) // spec.chunk_rows, shard.chunks):
                first = shard.first_row + index * spec.chunk_rows
                try:
                    values = shard.decode(index).view(spec.dtype).reshape(-1, *spec.shape)[: stop - first]
                    if not array.allows(values):
                        raise shard.chunk_damage(index, "holds a value that is out of range")
                except DamageError as error:
                    first, values = lose(error, first, spec.chunk_rows)
                yield first, values

    return list(chunks()) if loading.before else chunks()


def _append(writers: list[ShardWriter], start: int, rows: np.ndarray, floor: int) -> None:
    for writer in writers:
        writer.append(start, column_of(rows, writer.spec.name))
        writer.delete_before(floor)


class RingArrays:
    """The files of a ring: an array for each of its columns, or one for a ring of plain numbers.

    The rows below ``queued`` have been handed to the worker.
    """

    def __init__(self, ring: Ring, arrays: list[ArraySchema], group: Group, lost_value: int = 0) -> None:
        self._ring, self._arrays, self._group, self._lost_value = ring, arrays, group, lost_value

    def _appended(self, arrays: Arrays) -> list[ArraySchema]:
        """The arrays that have only ever been appended to."""
        return [array for array in self._arrays if arrays[array.name].spec.name == array.name]

    def load(self, loading: Loading, start: int) -> Moves:
        """Read the rows from ``start`` on. The first array must not be an edited one.

        The ring of a store that is being opened is in nobody's use, and may be filled at once.
        """
        ring, name = self._ring, self._arrays[0].name
        stored, used = loading.after[name], loading.before[name].stop if loading.before else 0
        if not loading.before and loading.on_damage is None and kernel.active.fill_ring and not mapping.crowded():
            start = max(start, self._fill(loading.after))
        columns = {
            a.name: read_chunks(self._group, a, loading, start, self._lost_value) for a in self._appended(loading.after)
        }

        def move() -> None:
            ring.reserve(layout.round_down(stored.start, stored.spec.chunk_rows), used, stored.stop)
            for column, chunks in columns.items():
                for first, values in chunks:
                    ring.write(first, values, column if ring.data.dtype.fields else None)

        return [move]

    def _fill(self, arrays: Arrays) -> int:
        """Have the kernel read the first whole chunks, as far as no patch touches them. Returns where it stopped.

        It stops at the start if it meets anything amiss, so that it is ``read_chunks`` that says what.
        """
        stored, first = {array: arrays[array.name] for array in self._appended(arrays)}, arrays[self._arrays[0].name]
        rows, fields = first.spec.chunk_rows, self._ring.data.dtype.fields
        start = layout.round_down(first.start, rows)
        ends = (row for array in stored.values() for row in (array.filed, *(patch.start for patch in array.patches)))
        if (stop := layout.round_down(min(ends), rows)) <= start:
            return start
        shards = {a: [ShardFile(self._group, s, n) for n in s.spec.shards(start, stop)] for a, s in stored.items()}
        tables, columns = [], []
        for array, files in shards.items():
            for shard in files:
                shard.checked().files[0].expect(0, shard.files[0].size)
            skipped = (start - files[0].first_row) // rows
            tables.append(np.concatenate([shard.table.entries for shard in files])[skipped:])
            most = -1 if array.most is None else min(array.most, 2**63 - 1)
            columns.append((address(tables[-1]), fields[array.name][1] if fields else 0, array.row_bytes, most))
        self._ring.reserve(start, 0, first.stop)  # only now that the files bear the manifest out
        done = kernel.active.fill_ring(
            self._ring.data, start, stop, np.array(columns, np.int64), rows, parallel.threads
        )
        return stop if done else start

    def start_writing(self, output: Output, arrays: Arrays) -> None:
        self._memory = Recycler(4, 16 << 20)
        self._worker, self.chunk_rows = output.worker, arrays[self._arrays[0].name].spec.chunk_rows
        stored = (arrays[array.name] for array in self._appended(arrays))
        self._writers = [ShardWriter(self._group, output, array, self.chunk_rows) for array in stored]
        self.queued = self._writers[0].final

    def leave_out(self, name: str) -> None:
        """Stop appending to one of the arrays."""
        self._writers = [writer for writer in self._writers if writer.spec.name != name]

    def flush(self, floor: int, final: int) -> None:
        """Hand over the whole chunks below ``final``. The rows below ``floor`` are evicted."""
        while (stop := self.queued + self.chunk_rows) <= final:
            rows = self._ring.copy(self.queued, self._memory.empty((self.chunk_rows,), self._ring.data.dtype))
            self._worker.submit(partial(_append, self._writers, self.queued, rows, floor), rows.nbytes)
            self.queued = stop

    def checkpoint(self, start: int, stop: int, whole: bool) -> list[Checkpoint]:
        tail = self._ring.read(self.queued, stop)
        return [w.checkpoint(column_of(tail, w.spec.name), start, stop, start, whole) for w in self._writers]
