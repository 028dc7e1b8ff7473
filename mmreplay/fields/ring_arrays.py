"""Loading a ring in RAM from arrays that are only appended to, and appending to those."""

from functools import partial

import numpy as np

from mmreplay import kernel
from mmreplay.disk import layout
from mmreplay.disk.output import Checkpoint, Output
from mmreplay.disk.row_writer import RowWriter
from mmreplay.disk.stored import Arrays, Group
from mmreplay.fields.holder import ApplySteps, ArraySchema, CommitDelta
from mmreplay.fields.resident import Chunks, ResidentFiles
from mmreplay.index.ring import Ring, column_of
from mmreplay.kernel.interface import address
from mmreplay.runtime import parallel
from mmreplay.runtime.memory import Recycler

_UNBOUNDED = _NOT_STEPS = -1  # for the kernel's ``fill_ring``
_LARGEST_INT64 = 2**63 - 1


def _append(writers: list[RowWriter], start: int, rows: np.ndarray, floor: int) -> None:
    for writer in writers:
        writer.append(start, column_of(rows, writer.spec.name))
        writer.delete_before(floor)


class RingArrays:
    """The files of a ring: an array for each of its columns, or one for a ring of plain numbers.

    The rows below ``queued`` have been handed to the worker. After a load, those below ``filled`` were either there
    already or read by the kernel, which also links steps forward.
    """

    def __init__(self, ring: Ring, arrays: list[ArraySchema], group: Group, lost_value: int = 0) -> None:
        self._ring = ring
        self._arrays = arrays
        self._group = group
        self._lost_value = lost_value

    def _appended(self, arrays: Arrays) -> list[ArraySchema]:
        """The arrays that have only ever been appended to."""
        return [array for array in self._arrays if arrays[array.name].spec.name == array.name]

    def load(self, delta: CommitDelta, start: int) -> ApplySteps:
        """Read the rows from ``start`` on. The first array must not be an edited one.

        For a store that is being opened, nothing is decoded until the steps are applied, when all its files are open.
        """
        name = self._arrays[0].name
        stored = delta.after[name]
        first_kept = layout.round_down(stored.start, stored.spec.chunk_rows)
        columns = [ResidentFiles(self._group, array, delta, start) for array in self._appended(delta.after)]

        def fill_from_nothing() -> None:
            self._ring.reserve(first_kept, 0, stored.stop)
            self.filled = max(start, self._fill_in_kernel(columns))
            for column in columns:
                self._write(column.array, column.chunks(self.filled, self._lost_value))

        if not delta.before:
            return [fill_from_nothing]
        added = [(column.array, column.chunks(start, self._lost_value)) for column in columns]

        def move_on() -> None:
            self._ring.reserve(first_kept, delta.before[name].stop, stored.stop)
            self.filled = start
            for array, chunks in added:
                self._write(array, chunks)

        return [move_on]

    def _write(self, array: ArraySchema, chunks: Chunks) -> None:
        column = array.name if self._ring.data.dtype.fields else None
        for first, values in chunks:
            self._ring.write(first, values, column)

    def _fill_in_kernel(self, columns: list[ResidentFiles]) -> int:
        """Have the kernel read the first whole chunks, as far as no patch touches them. Returns where it stopped.

        That is 0 if it meets anything amiss, so that it is ``chunks`` that says what. Each thread takes a shard's rows
        at a time: one checks files while another decodes, and two seldom fault in the same huge page.
        """
        stored = columns[0].stored
        spec = stored.spec
        start = layout.round_down(stored.start, spec.chunk_rows)
        stop = layout.round_down(min(column.unpatched for column in columns), spec.chunk_rows)
        if stop <= start or kernel.active.fill_ring is None or not all(column.are_open for column in columns):
            return 0
        data = self._ring.data
        linked_from = stored.start if data.dtype.fields else _NOT_STEPS

        def describe(array: ArraySchema, table: np.ndarray) -> tuple[float, ...]:
            """As Column in kernel/core.h."""
            offset = data.dtype.fields[array.name][1] if data.dtype.fields else 0
            most = _UNBOUNDED if array.most is None else min(array.most, _LARGEST_INT64)
            return address(table), offset, array.row_bytes, most

        def fill(number: int) -> bool:
            low = max(start, number * spec.shard_rows)
            high = min(stop, (number + 1) * spec.shard_rows)
            tables = [(column.array, column.fetch_table(low, high)) for column in columns]
            described = np.array([describe(array, table) for array, table in tables], np.int64)
            return kernel.active.fill_ring(data, low, high, described, spec.chunk_rows, linked_from)

        were_filled = parallel.apply(fill, spec.shards(start, stop), spec.shard_rows * data.itemsize)
        return stop if all(were_filled) else 0

    def start_writing(self, output: Output, arrays: Arrays) -> None:
        self._memory = Recycler(4, 16 << 20)
        self._worker = output.worker
        self._writers = [RowWriter(self._group, output, arrays[array.name]) for array in self._appended(arrays)]
        self.chunk_rows = self._writers[0].spec.chunk_rows
        self.queued = self._writers[0].final

    def leave_out(self, name: str) -> None:
        """Stop appending to one of the arrays."""
        self._writers = [writer for writer in self._writers if writer.spec.name != name]

    def flush(self, floor: int, final: int) -> None:
        """Hand over the whole chunks below ``final``. The rows below ``floor`` are evicted."""
        while self.queued + self.chunk_rows <= final:
            start = self.queued
            rows = self._ring.copy(start, self._memory.empty((self.chunk_rows,), self._ring.data.dtype))
            self._worker.submit(partial(_append, self._writers, start, rows, floor), rows.nbytes)
            self.queued = start + self.chunk_rows

    def checkpoint(self, start: int, stop: int, whole: bool) -> list[Checkpoint]:
        tail = self._ring.read(self.queued, stop)
        checkpoints = []
        for writer in self._writers:
            write = partial(writer.publish, column_of(tail, writer.spec.name), start, stop, whole)
            checkpoints.append(Checkpoint(writer.spec.name, write, partial(writer.clean_up, start)))
        return checkpoints
