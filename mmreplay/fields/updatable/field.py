"""Wide fields whose values change. A new value is a new row at the head of the heap, and the step refers to that.

So an update costs what it writes, and no row ever changes under a reader. The space of the old values is won back from
the other end: the few rows near the floor that are still in use are moved to the head, and the floor rises. Only the
rows of its ``UncommittedRows`` are overwritten, and a read copies those at once.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mmreplay import kernel
from mmreplay.disk import Checkpoint, Output
from mmreplay.disk.heap import Heap
from mmreplay.disk.reading import Reading
from mmreplay.errors import DamageError
from mmreplay.fields.base import ApplySteps, Arrays, ArraySchema, CommitDelta, StoreContext
from mmreplay.fields.updatable.uncommitted import UncommittedRows
from mmreplay.fields.wide import WideField
from mmreplay.kernel.interface import COLUMN, Slot
from mmreplay.values.arrays import least
from mmreplay.values.casting import TEXT
from mmreplay.values.schema import Leaf

_REFERENCE = np.dtype(np.int64)


class Update(NamedTuple):
    ids: np.ndarray  # of the steps that got new rows
    refs: np.ndarray
    is_possible: Callable[[], bool]  # A signal handler's commit can make it not so.
    overwrite: Callable[[], None]


class UpdatableField(WideField):
    """A reference is 1 more than the row, and 0 stands for the field's default, which takes no room."""

    kind, feature = "revised", "edits"

    def __init__(self, leaf: Leaf, context: StoreContext, heap: Heap | None = None) -> None:
        """``heap`` is that of the WideField field which this one takes over from."""
        super().__init__(leaf, context, heap)
        self.column, self._folder = f"ref_{leaf.name}", context.group.path
        self._oldest = 0 if heap is None else context.steps.start  # No live step refers to a row below this.
        self._settled = self.heap.head  # The rows from here on may still be given to ``keep_encoded``.
        self.backlog = UncommittedRows(self.heap)
        # The steps that referred to rows below ``_bound`` when last looked for, in the order of those rows.
        self._queue, self._bound = np.empty(0, np.int64), 0

    @classmethod
    def takes(cls, leaf: Leaf, others: Sequence[Leaf]) -> bool:
        return leaf.path[0] != "obs" and leaf.nbytes > 0 and leaf.dtype != TEXT

    @classmethod
    def arrays(cls, leaf: Leaf) -> list[ArraySchema]:
        values = ArraySchema(f"field_{leaf.name}", leaf.storage_dtype, leaf.shape, resident=False, per_step=False)
        return [values, ArraySchema(f"ref_{leaf.name}", _REFERENCE, most=np.inf)]

    def slot(self, leaf: Leaf) -> Slot:
        return Slot(COLUMN, _REFERENCE, (), column=self.column)

    def open_heap(self) -> None:  # type: ignore[override]
        return None

    def _bytes(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1).view(np.uint8).reshape(-1, self.leaf.nbytes)

    def convert(self, values: np.ndarray, batched: bool) -> np.ndarray:
        rows, default = self._bytes(values), self.leaf.default
        refs, new = np.zeros(len(rows), _REFERENCE), np.ones(len(rows), bool)
        if default is not None:
            usual = default.reshape(-1).view(np.uint8)
            alike = np.flatnonzero((rows[:, :16] == usual[:16]).all(axis=1))
            new[alike] = (rows[alike] != usual).any(axis=1)
        refs[new] = self._push(rows if new.all() else rows[new]) + 1
        return refs if batched else refs.reshape(())

    def plan_update(self, ids: np.ndarray, values: np.ndarray, places: np.ndarray) -> Update:
        """Step ``ids[i]`` is to get ``values[places[i]]``. Those whose rows cannot be overwritten are appended now."""
        backlog, first, refs = self.backlog, self.backlog.first, self.steps.column(self.column, ids)
        plain, rows, fresh, new = self._bytes(values), refs - 1, ids[:0], ids[:0]
        if least(refs) <= first:
            fresh = ids[~(held := refs > first)]
            new = self.convert(plain if len(fresh) == len(plain) else plain[places[~held]], True)
            rows, places = rows[held], places[held]

        def is_possible() -> bool:
            return not len(rows) or (backlog.first == first and backlog.has_room(rows))

        return Update(fresh, new, is_possible, partial(backlog.overwrite, rows, plain, places))

    def _push(self, rows: np.ndarray) -> np.ndarray:
        self.settle()
        return self.heap.push(rows)

    def settle(self) -> None:
        """Have the rows so far written, and let go of those that are no longer needed."""
        self._settled = self.heap.head
        self.flush()

    def read(self, reading: Reading, leaf: Leaf, ids: np.ndarray, column: Any) -> np.ndarray:
        rows, out = np.asarray(column - 1), reading.empty(ids.shape + leaf.shape, leaf.dtype)
        if (held := rows >= self.backlog.first).any():
            copy = reading.empty((int(held.sum()), *leaf.shape), leaf.dtype)
            kernel.active.plan_read(self.heap, [(rows[held], copy)], 1, 1)()
            reading.afterwards(partial(out.__setitem__, held, copy))
            rows = np.where(held, -1, rows)
        reading.fill(self.heap, rows, out)
        if leaf.default is not None and (unset := (column == 0) & (ids >= 0)).any():
            reading.afterwards(lambda: out.__setitem__(unset, leaf.default))
        return out

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        return self.steps.column(self.column, ids) - 1

    def verify(self, ids: np.ndarray) -> None:
        self.heap.rows(rows := self.rows_of(ids))
        if self.leaf.default is None and (rows < 0).any():
            raise DamageError(self._folder / self.heap.spec.name, f"step {ids[rows < 0][0]} refers to no row")

    def load(self, delta: CommitDelta) -> ApplySteps:
        start = delta.after[self.heap.spec.name].start
        return [*super().load(delta), lambda: setattr(self, "_oldest", start)]

    def start_writing(self, output: Output, arrays: Arrays) -> None:
        super().start_writing(output, arrays)
        if not self.heap.head:  # An array has at least one row.
            self.heap.push(np.zeros((1, self.leaf.nbytes), np.uint8))

    def flush(self) -> None:
        self.heap.flush(max(self.backlog.advance(self._settled), self._oldest), self._oldest)

    def make_room(self, envs: int) -> None:
        pass

    def version(self) -> Hashable:
        return self._oldest, self.heap.head

    def checkpoint(self, whole: bool) -> list[Checkpoint]:
        self.backlog.captured = head = self.heap.head
        return [self.heap.checkpoint(self._oldest, head, whole, self.backlog.spilled)]

    def space_amplification(self) -> float:
        """The rows that are held, over those of one value for each step. Anything up to a block counts as nothing."""
        held = self.heap.head - self._oldest - self.heap.staging.block_rows
        return held / max(1, self.steps.stop - self.steps.start)

    def _still_below(self, ids: np.ndarray, bound: int) -> np.ndarray:
        rows = self.rows_of(ids)
        return (ids >= self.steps.start) & (rows >= 0) & (rows < bound)

    def next_to_move(self) -> np.ndarray:
        """Some of the steps with the oldest rows. It raises the floor to those, and so may return none."""
        steps, block = self.steps, self.heap.staging.block_rows
        if self._bound <= self._oldest:
            bound = min(self._oldest + max(block, (steps.stop - steps.start) // 4), self.heap.head - 1)
            spans = (np.arange(start, stop) for start, stop in steps.spans(steps.start))
            ids = np.concatenate([self._queue[:0], *(ids[self._still_below(ids, bound)] for ids in spans)])
            self._queue, self._bound = ids[np.argsort(self.rows_of(ids))], bound
        while len(self._queue) and not (left := self._still_below(self._queue[:block], self._bound)).any():
            self._queue = self._queue[block:]
        ids = self._queue[:block][left] if len(self._queue) else self._queue
        self._oldest = int(self.rows_of(ids[:1])[0]) if len(ids) else self._bound
        self.backlog.fix(int(self.rows_of(ids).max(initial=self._oldest - 1)) + 1)  # They are read without the lock.
        self.settle()
        return ids

    def moved(self, ids: np.ndarray, rows: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Append ``values``, which were read from ``rows``. Returns the steps that still had those, and their refs."""
        same = (ids >= self.steps.start) & (self.rows_of(ids) == rows)
        plain = self._bytes(values)
        new = self._push(plain if same.all() else plain[same])
        if self.heap.spec.codec.lossy:
            self.heap.keep_encoded(new, self.heap, rows[same])
        return ids[same], new + 1
