"""Narrow fields, packed into the rows of the step table, so that a sample costs one cache miss for all of them."""

from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np

from mmreplay.disk import Checkpoint, Output, Rewriter
from mmreplay.fields import changing_arrays
from mmreplay.fields.base import ApplySteps, Arrays, ArraySchema, CommitDelta, Field, Holder, StoreContext
from mmreplay.fields.changing_arrays import Edits
from mmreplay.fields.resident import RingArrays
from mmreplay.kernel.interface import COLUMN, ENV, EPISODE, FLAG, LINK_COLUMNS, PREV, ROOM, START, STOP, Slot, T
from mmreplay.runtime import limits
from mmreplay.values.casting import TEXT
from mmreplay.values.schema import FLAGS, Leaf

_VALUE_BYTES = 64  # A wider value is read from the map, not held in RAM,
_STEP_BYTES = 192  # and so is any that would take a step's values in RAM past this.

LINK_ARRAYS = [
    ArraySchema(name, np.dtype(LINK_COLUMNS[name]), most=most)
    for name, most in {EPISODE: limits.ID, T: limits.ID, ENV: limits.ENVS - 1, PREV: limits.CAPACITY}.items()
]


class PackedField(Field):
    """Its rows are one column of the step table, which ``Columns`` loads and writes."""

    kind = "column"

    @classmethod
    def takes(cls, leaf: Leaf, others: Sequence[Leaf]) -> bool:
        if leaf.path[0] == "obs" or leaf.dtype == TEXT or not 0 < leaf.nbytes <= _VALUE_BYTES:
            return False
        used = sum(other.nbytes for other in others if other.kind == cls.kind)
        return leaf.path[0] in FLAGS or used + leaf.nbytes <= _STEP_BYTES

    @classmethod
    def arrays(cls, leaf: Leaf) -> list[ArraySchema]:
        return [ArraySchema(f"field_{leaf.name}", leaf.storage_dtype, leaf.shape)]

    def slot(self, leaf: Leaf) -> Slot:
        role = FLAG if leaf.path[0] in FLAGS else COLUMN
        return Slot(role, leaf.storage_dtype, leaf.shape, leaf.rounds, f"field_{leaf.name}")


class Columns(Holder):
    """The step table: the links between steps, the packed fields, and the references to frames, rows and texts.

    A column is only appended to until its first edit, and from then on is saved through its ``Edits``.
    """

    def __init__(self, columns: list[ArraySchema], context: StoreContext) -> None:
        self.steps, self._context, self._arrays = (
            context.steps,
            context,
            RingArrays(context.steps.ring, columns, context.group),
        )
        self._columns = {array.name: array for array in columns}
        self._edits: dict[str, Edits] = {}

    def _edited(self, arrays: Arrays) -> list[ArraySchema]:
        return [array for name, array in self._columns.items() if changing_arrays.is_editable(array, arrays[name])]

    def load(self, delta: CommitDelta) -> ApplySteps:
        steps, stored = self.steps, delta.after[EPISODE]
        known = max(delta.before[EPISODE].stop if delta.before else 0, stored.start)
        edited = {
            array.name: changing_arrays.load(self._context, array, delta, 0) for array in self._edited(delta.after)
        }

        def move() -> None:
            for name, parts in edited.items():
                for ids, values in parts:
                    steps.ring.put(ids, values, name)
            steps.counters[START], steps.counters[STOP] = stored.start, stored.stop
            steps.link_forward(self._arrays.filled)

        return [*self._arrays.load(delta, known), move]

    def start_writing(self, output: Output, arrays: Arrays) -> None:
        self._arrays.start_writing(output, arrays)
        self._output, self._opened = output, arrays
        for array in self._edited(arrays):
            self.follow_edits(array)
        if self.steps.start == self.steps.stop:  # In a first shard, the rows below the first id are zeros.
            self.steps.ring.reserve(self._arrays.queued, self._arrays.queued, self.steps.stop)

    def follow_edits(self, array: ArraySchema) -> None:
        """From now on, save a column in such a way that its rows can change. It may be new to the table."""
        if (name := array.name) not in self._edits:
            rewriter = Rewriter(self._context.group, self._output, "edited", self._opened.get(name))
            span, take = partial(self.steps.ring.read, column=name), partial(self.steps.column, name)
            self._columns[name], self._edits[name] = array, Edits(self._context, array, rewriter, span, take)
        self._arrays.leave_out(name)

    def edit(self, ids: np.ndarray, values: dict[str, np.ndarray]) -> None:
        """Change some columns of these live steps, each of which is named once. It can be repeated."""
        for name, column in values.items():
            self.follow_edits(self._columns[name])
            self.steps.ring.put(ids, column, name)
            self._edits[name].note(ids)

    def edited_bytes(self) -> int:
        """For one step."""
        return sum(self._columns[name].row_bytes for name in self._edits)

    def version(self) -> Hashable:
        return self.steps.stop, *(edits.version() for edits in self._edits.values())

    def flush(self) -> None:
        self._arrays.flush(self.steps.start, self.steps.stop)

    def make_room(self, envs: int) -> None:
        steps, queued = self.steps, self._arrays.queued
        room = queued + self._arrays.chunk_rows
        steps.ring.reserve(min(steps.start, queued), steps.stop, room)
        steps.counters[ROOM] = room

    def checkpoint(self, whole: bool) -> list[Checkpoint]:
        edited = [part for edits in list(self._edits.values()) for part in edits.checkpoint(whole)]
        return [*self._arrays.checkpoint(self.steps.start, self.steps.stop, whole), *edited]
