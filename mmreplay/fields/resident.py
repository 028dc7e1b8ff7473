"""The files of the arrays that live whole in RAM: reading any of them, and appending to a ring's."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from mmreplay.disk import ArrayFiles, Checkpoint, Group, Output, ShardWriter, layout, mapping
from mmreplay.errors import DamageError
from mmreplay.fields.base import Arrays, ArraySchema, Loading, Moves
from mmreplay.index.ring import Ring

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


def _column(rows: np.ndarray, name: str) -> np.ndarray:
    """A column as opaque values, which NumPy copies a row at a time, and not a number at a time."""
    if rows.dtype.fields is None:
        return rows
    dtype, offset = rows.dtype.fields[name][:2]
    return rows.getfield(f"V{dtype.itemsize}", offset) if dtype.shape else rows[name]


def _append(writers: list[ShardWriter], start: int, rows: np.ndarray, floor: int) -> None:
    for writer in writers:
        writer.append(start, _column(rows, writer.spec.name))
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
        """Read the rows from ``start`` on. The first array must not be an edited one."""
        ring, name = self._ring, self._arrays[0].name
        stored, used = loading.after[name], loading.before[name].stop if loading.before else 0
        columns = {
            a.name: read_chunks(self._group, a, loading, start, self._lost_value) for a in self._appended(loading.after)
        }

        def move() -> None:
            ring.reserve(layout.round_down(stored.start, stored.spec.chunk_rows), used, stored.stop)
            for column, chunks in columns.items():
                for first, values in chunks:
                    ring.write(first, values, column if ring.data.dtype.fields else None)

        return [move]

    def start_writing(self, output: Output, arrays: Arrays) -> None:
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
            rows = self._ring.read(self.queued, stop)
            self._worker.submit(partial(_append, self._writers, self.queued, rows, floor), rows.nbytes)
            self.queued = stop

    def checkpoint(self, start: int, stop: int, whole: bool) -> list[Checkpoint]:
        tail = self._ring.read(self.queued, stop)
        return [w.checkpoint(_column(tail, w.spec.name), start, stop, start, whole) for w in self._writers]
