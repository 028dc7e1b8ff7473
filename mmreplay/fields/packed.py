"""Narrow fields, packed into the rows of the step table, so that a sample costs one cache miss for all of them."""

from collections.abc import Sequence

import numpy as np

from mmreplay import limits
from mmreplay.disk import Checkpoint, Output
from mmreplay.fields.base import Arrays, ArraySchema, Field, Holder, Loading, Moves, Site
from mmreplay.fields.resident import RingArrays
from mmreplay.kernel.interface import COLUMN, ENV, EPISODE, FLAG, LINK_COLUMNS, PREV, ROOM, START, STOP, Slot, T
from mmreplay.schema import FLAGS, Leaf

_VALUE_BYTES = 64  # A wider value is read from the map, not held in RAM,
_STEP_BYTES = 192  # and so is any that would take a step's values in RAM past this.

LINK_ARRAYS = [
    ArraySchema(name, np.dtype(LINK_COLUMNS[name]), most=most)
    for name, most in {EPISODE: limits.ID, T: limits.ID, ENV: limits.ENVS - 1, PREV: limits.CAPACITY}.items()
]


class Packed(Field):
    """Its rows are one column of the step table, which ``Columns`` loads and writes."""

    place = "column"

    @classmethod
    def takes(cls, leaf: Leaf, others: Sequence[Leaf]) -> bool:
        if leaf.path[0] == "obs" or not 0 < leaf.nbytes <= _VALUE_BYTES:
            return False
        used = sum(other.nbytes for other in others if other.place == cls.place)
        return leaf.path[0] in FLAGS or used + leaf.nbytes <= _STEP_BYTES

    @classmethod
    def arrays(cls, leaf: Leaf) -> list[ArraySchema]:
        return [ArraySchema(f"field_{leaf.name}", leaf.dtype, leaf.shape)]

    def slot(self, leaf: Leaf) -> Slot:
        role = FLAG if leaf.path[0] in FLAGS else COLUMN
        return Slot(role, leaf.dtype, leaf.shape, leaf.rounds, f"field_{leaf.name}")


class Columns(Holder):
    """The step table: the links between steps, the packed fields, and the references to frames."""

    def __init__(self, columns: list[ArraySchema], site: Site) -> None:
        self.steps, self._arrays = site.steps, RingArrays(site.steps.ring, columns, site.group)

    def load(self, loading: Loading) -> Moves:
        steps, stored = self.steps, loading.after[EPISODE]
        known = max(loading.before[EPISODE].stop if loading.before else 0, stored.start)

        def move() -> None:
            steps.counters[START], steps.counters[STOP] = stored.start, stored.stop
            steps.link_forward(known)

        return [*self._arrays.load(loading, known), move]

    def start_writing(self, output: Output, arrays: Arrays) -> None:
        self._arrays.start_writing(output, arrays)
        if self.steps.start == self.steps.stop:  # In a first shard, the rows below the first id are zeros.
            self.steps.ring.reserve(self._arrays.queued, self._arrays.queued, self.steps.stop)

    def flush(self) -> None:
        self._arrays.flush(self.steps.start, self.steps.stop)

    def make_room(self, envs: int) -> None:
        steps, queued = self.steps, self._arrays.queued
        room = queued + self._arrays.chunk_rows
        steps.ring.reserve(min(steps.start, queued), steps.stop, room)
        steps.counters[ROOM] = room

    def checkpoint(self) -> list[Checkpoint]:
        return self._arrays.checkpoint(self.steps.start, self.steps.stop)
