"""The files of the arrays that live whole in RAM: reading any of them, and appending to a ring's."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from mmreplay import kernel
from mmreplay.disk import ArrayFiles, Checkpoint, Group, Output, ShardWriter, layout, memory_maps
from mmreplay.errors import DamageError
from mmreplay.fields.base import ApplySteps, Arrays, ArraySchema, CommitDelta
from mmreplay.index.ring import Ring, column_of
from mmreplay.kernel.interface import address
from mmreplay.runtime import parallel
from mmreplay.runtime.memory import Recycler

Chunks = Iterable[tuple[int, np.ndarray]]  # the first row and the values of each


class ResidentFiles:
    """An array's files, from that with the row ``start`` on.

    They are mapped at once, so a writer that deletes them while they are being read does no harm.
    """

    def __init__(self, group: Group, array: ArraySchema, delta: CommitDelta, start: int) -> None:
        self.array, self.stored, self._delta = array, delta.after[array.name], delta
        self._files, self.are_mapped = ArrayFiles(group, self.stored), not (delta.on_damage or memory_maps.crowded())
        numbers = self.stored.spec.shards(max(start, self.stored.start), self.stored.stop)
        self._shards = {number: self._files.shard(number) for number in numbers if self.are_mapped}

    def chunks(self, start: int, lost_value: float) -> Chunks:
        """From the one with the row ``start`` on. Rows that are lost to damage get ``lost_value``.

        For a store that is being opened, they are decoded only as they are used, which bounds the memory.
        """
        chunks = self._chunks(max(start, self.stored.start), lost_value)
        return list(chunks) if self._delta.before else chunks

    def _chunks(self, start: int, lost_value: float) -> Iterator[tuple[int, np.ndarray]]:
        spec, stop, on_damage = self.stored.spec, self.stored.stop, self._delta.on_damage

        def lose(error: DamageError, first: int, rows: int) -> tuple[int, np.ndarray]:
            if on_damage is None:
                raise error
            low, high = max(first, start), min(first + rows, stop)
            on_damage(error, self.array, low, high)
            return low, np.full((high - low, *spec.shape), lost_value, spec.dtype)

        for number in spec.shards(start, stop):
            try:
                shard = (self._shards.get(number) or self._files.shard(number)).checked()
            except DamageError as error:
                yield lose(error, number * spec.shard_rows, spec.shard_rows)
                continue
            for index in range(max(0, start - shard.first_row) // spec.chunk_rows, shard.chunks):
                first = shard.first_row + index * spec.chunk_rows
                try:
                    values = shard.decode(index).view(spec.dtype).reshape(-1, *spec.shape)[: stop - first]
                    if not self.array.allows(values):
                        raise shard.chunk_damage(index, "holds a value that is out of range")
                except DamageError as error:
                    first, values = lose(error, first, spec.chunk_rows)
                yield first, values

    @property
    def unpatched(self) -> int:
        """The shard files have the last word on the rows below this."""
        return min([self.stored.filed, *(patch.start for patch in self.stored.patches)])

    def table(self, start: int, stop: int) -> np.ndarray:
        """Where the chunks of some unpatched rows are mapped. The disk is asked for them."""
        spec = self.stored.spec
        shards = [self._shards[number].own_file().checked() for number in spec.shards(start, stop)]
        for shard in shards:
            shard.files[0].expect(0, shard.files[0].size)
        entries = np.concatenate([shard.table.entries for shard in shards]) if shards[1:] else shards[0].table.entries
        return entries[(start - shards[0].first_row) // spec.chunk_rows :]


def read_chunks(group: Group, array: ArraySchema, delta: CommitDelta, start: int, lost_value: float) -> Chunks:
    return ResidentFiles(group, array, delta, start).chunks(start, lost_value)


def _most(array: ArraySchema) -> float:
    return -1 if array.most is None else min(array.most, 2**63 - 1)


def _append(writers: list[ShardWriter], start: int, rows: np.ndarray, floor: int) -> None:
    for writer in writers:
        writer.append(start, column_of(rows, writer.spec.name))
        writer.delete_before(floor)


class RingArrays:
    """The files of a ring: an array for each of its columns, or one for a ring of plain numbers.

    The rows below ``queued`` have been handed to the worker. After a load, those below ``filled`` were either there
    already or read by the kernel, which also links steps forward.
    """

    def __init__(self, ring: Ring, arrays: list[ArraySchema], group: Group, lost_value: int = 0) -> None:
        self._ring, self._arrays, self._group, self._lost_value = ring, arrays, group, lost_value

    def _appended(self, arrays: Arrays) -> list[ArraySchema]:
        """The arrays that have only ever been appended to."""
        return [array for array in self._arrays if arrays[array.name].spec.name == array.name]

    def load(self, delta: CommitDelta, start: int) -> ApplySteps:
        """Read the rows from ``start`` on. The first array must not be an edited one.

        For a store that is being opened, nothing is decoded until the move, when all of its files have been mapped.
        """
        ring, name = self._ring, self._arrays[0].name
        stored, used = delta.after[name], delta.before[name].stop if delta.before else 0
        columns = [ResidentFiles(self._group, array, delta, start) for array in self._appended(delta.after)]
        added = [column.chunks(start, self._lost_value) for column in columns] if delta.before else None

        def move() -> None:
            ring.reserve(layout.round_down(stored.start, stored.spec.chunk_rows), used, stored.stop)
            self.filled = start if added else max(start, self._fill(columns))
            rest = added or [column.chunks(self.filled, self._lost_value) for column in columns]
            for column, chunks in zip(columns, rest, strict=True):
                for first, values in chunks:
                    ring.write(first, values, column.array.name if ring.data.dtype.fields else None)

        return [move]

    def _fill(self, columns: list[ResidentFiles]) -> int:
        """Have the kernel read the first whole chunks, as far as no patch touches them. Returns where it stopped.

        That is 0 if it meets anything amiss, so that it is ``chunks`` that says what. Each thread takes a shard's rows
        at a time: one checks files while another decodes, and two seldom fault in the same huge page.
        """
        stored, data, fields = columns[0].stored, self._ring.data, self._ring.data.dtype.fields
        rows, span = stored.spec.chunk_rows, stored.spec.shard_rows
        start, stop = (layout.round_down(row, rows) for row in (stored.start, min(c.unpatched for c in columns)))
        if stop <= start or kernel.active.fill_ring is None or not all(column.are_mapped for column in columns):
            return 0
        places = [(fields[c.array.name][1] if fields else 0, c.array.row_bytes, _most(c.array)) for c in columns]

        def fill(number: int) -> bool:
            low, high = max(start, number * span), min(stop, (number + 1) * span)
            tables = [column.table(low, high) for column in columns]
            described = np.array([(address(t), *place) for t, place in zip(tables, places, strict=True)], np.int64)
            return kernel.active.fill_ring(data, low, high, described, rows, stored.start if fields else -1)

        return stop if all(parallel.apply(fill, stored.spec.shards(start, stop), span * data.itemsize)) else 0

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
