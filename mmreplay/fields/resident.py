"""Loading and saving the arrays that live whole in RAM: the step table's columns, frame links and priorities."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from mmreplay.disk import Checkpoint, Group, Output, Shard, ShardWriter, layout, mapping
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
    early = not (loading.on_damage or mapping.crowded())
    shards = {n: Shard(group, stored, n) if early else None for n in spec.shards(start, stop)}

    def lose(error: DamageError, first: int, rows: int) -> tuple[int, np.ndarray]:
        if loading.on_damage is None:
            raise error
        low, high = max(first, start), min(first + rows, stop)
        loading.on_damage(error, array, low, high)
        return low, np.full((high - low, *spec.shape), lost_value, spec.dtype)

    def chunks() -> Iterator[tuple[int, np.ndarray]]:
        for number, shard in shards.items():
            try:
                shard = (shard or Shard(group, stored, number)).checked()
            except DamageError as error:
                yield lose(error, number * spec.shard_rows, spec.shard_rows)
                continue
            for index in range(max(0, start - shard.first_row) // spec.chunk_rows, len(shard.table.entries)):
                first = shard.first_row + index * spec.chunk_rows
                try:
                    values = shard.decode(index).view(spec.dtype).reshape(-1, *spec.shape)[: stop - first]
                    if array.most is not None and not (values.min() >= 0 and values.max() <= array.most):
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


class RingArrays:
    """The files of a ring: an array for each of its columns, or one for a ring of plain numbers.

    The rows below ``queued`` have been handed to the worker.
    """

    def __init__(self, ring: Ring, arrays: list[ArraySchema], group: Group, lost_value: int = 0) -> None:
        self._ring, self._arrays, self._group, self._lost_value = ring, arrays, group, lost_value

    def load(self, loading: Loading, start: int) -> Moves:
        """Read the rows from ``start`` on."""
        ring, name = self._ring, self._arrays[0].name
        stored, used = loading.after[name], loading.before[name].stop if loading.before else 0
        columns = {a.name: read_chunks(self._group, a, loading, start, self._lost_value) for a in self._arrays}

        def move() -> None:
            ring.reserve(layout.round_down(stored.start, stored.spec.chunk_rows), used, stored.stop)
            for column, chunks in columns.items():
                for first, values in chunks:
                    ring.write(first, values, column if ring.data.dtype.fields else None)

        return [move]

    def start_writing(self, output: Output, arrays: Arrays) -> None:
        self._worker, self.chunk_rows = output.worker, arrays[self._arrays[0].name].spec.chunk_rows
        self._writers = [ShardWriter(self._group, output, arrays[a.name], self.chunk_rows) for a in self._arrays]
        self.queued = self._writers[0].final

    def _append(self, start: int, rows: np.ndarray, floor: int) -> None:
        for writer in self._writers:
            writer.append(start, _column(rows, writer.spec.name))
            writer.delete_before(floor)

    def flush(self, floor: int, final: int) -> None:
        """Hand over the whole chunks below ``final``. The rows below ``floor`` are evicted."""
        while (stop := self.queued + self.chunk_rows) <= final:
            rows = self._ring.read(self.queued, stop)
            self._worker.submit(partial(self._append, self.queued, rows, floor), rows.nbytes)
            self.queued = stop

    def checkpoint(self, start: int, stop: int) -> list[Checkpoint]:
        tail = self._ring.read(self.queued, stop)
        return [writer.checkpoint(_column(tail, writer.spec.name), start, stop, start) for writer in self._writers]
