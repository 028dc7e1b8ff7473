"""Observations: each frame is stored once, and the steps refer to it. kernel/reference_append.py has the method."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from mmreplay.disk import Checkpoint, Output
from mmreplay.disk.layout import round_down
from mmreplay.disk.reading import Reading
from mmreplay.fields.base import ApplySteps, Arrays, ArraySchema, CommitDelta, StoreContext
from mmreplay.fields.resident import RingArrays
from mmreplay.fields.wide import WideField
from mmreplay.kernel.interface import NEXT_OBS, OBS, RESERVATION, OpenHeap, Slot
from mmreplay.kernel.reference_append import rows_needed
from mmreplay.runtime.memory import grown
from mmreplay.values.arrays import sorted_set
from mmreplay.values.casting import TEXT
from mmreplay.values.schema import Leaf


def _column(leaf: Leaf) -> str:
    return f"ref_{leaf.name}" if leaf.path[0] == "obs" else f"next_{leaf.name}"


def arrange(leaf: Leaf, axis: int, count: int, values: np.ndarray, out: np.ndarray) -> None:
    """Copy observations shaped (n, count or 1, ...) into ``out``, which has ``count`` of them at their ``axis``."""
    out.reshape(len(out), *leaf.shape[:axis], count, *leaf.shape[axis:])[...] = np.moveaxis(values, 1, 1 + axis)


class FramesField(WideField):
    """Each environment reserves a chunk of the heap at a time, because neighbours in time are what compresses."""

    kind = "frames"

    def __init__(self, leaf: Leaf, context: StoreContext) -> None:
        super().__init__(leaf, context)
        links = self.arrays(leaf)[2:]  # A link of -1 leads below row 0, and so fails every stack that uses it.
        self._links = RingArrays(self.heap.links, links, context.group, lost_value=-1) if links else None
        self._columns = [name for name in (f"ref_{leaf.name}", f"next_{leaf.name}") if name in context.arrays]

    @classmethod
    def takes(cls, leaf: Leaf, others: Sequence[Leaf]) -> bool:
        return leaf.path[0] == "obs" and leaf.nbytes > 0 and leaf.dtype != TEXT

    @classmethod
    def arrays(cls, leaf: Leaf) -> list[ArraySchema]:
        name, column = f"frames_{leaf.name}", ArraySchema(_column(leaf), np.dtype("i8"), most=math.inf)
        frames = ArraySchema(
            name, leaf.storage_dtype, leaf.frame_shape, resident=False, per_step=False, stack=leaf.stack
        )
        links = ArraySchema(f"links_{leaf.name}", np.dtype("i4"), per_step=False, follows=name, most=math.inf)
        return [frames, column, *([links] if leaf.stack > 1 else [])] if leaf.path[0] == "obs" else [column]

    def slot(self, leaf: Leaf) -> Slot:
        return Slot(
            OBS if leaf.path[0] == "obs" else NEXT_OBS, leaf.storage_dtype, leaf.shape, leaf.rounds, _column(leaf)
        )

    def open_heap(self) -> OpenHeap:
        return super().open_heap()._replace(positions=self._positions, last=self._last, spare=self._spare)

    def read(self, reading: Reading, leaf: Leaf, ids: np.ndarray, column: Any) -> np.ndarray:
        refs = np.where(ids < 0, -1, column) if ids.ndim > 1 else column  # Only windows are padded.
        return reading.fill(self.heap, refs, reading.empty(ids.shape + leaf.shape, leaf.dtype))

    def read_history(self, reading: Reading, leaf: Leaf, paths: np.ndarray, axis: int, out: np.ndarray) -> None:
        refs, count = np.ascontiguousarray(self.steps.column(self._columns[0], paths)), paths.shape[1]
        if leaf.path[0] == "next_obs":
            refs = np.concatenate([refs[:, 1:], self.steps.column(_column(leaf), paths[:, -1:])], axis=1)
        outer = math.prod(leaf.shape[:axis])
        if leaf.stack == 1 or outer == leaf.outer == 1:
            reading.fill(self.heap, refs, out, count, outer)
        else:  # The kernel interleaves frames along one axis only.
            whole = reading.fill(self.heap, refs, reading.empty(refs.shape + leaf.shape, leaf.dtype))
            reading.afterwards(partial(arrange, leaf, axis, count, whole, out))

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        return self.heap.rows(np.stack([self.steps.column(column, ids) for column in self._columns]))

    def verify(self, ids: np.ndarray) -> None:
        self.rows_of(ids)

    def load(self, delta: CommitDelta) -> ApplySteps:
        if self._links is None:
            return self.heap.load(delta)
        # Reserved rows get their links later, so every shard that was rewritten is read again.
        stored = delta.after[name := f"links_{self.leaf.name}"]
        start = min((number * stored.spec.shard_rows for number in delta.new_shards(name)), default=stored.stop)
        return self._links.load(delta, start) + self.heap.load(delta)

    def start_writing(self, output: Output, arrays: Arrays) -> None:
        super().start_writing(output, arrays)
        heap, spec = self.heap, self.heap.spec
        heap.numbers[RESERVATION] = spec.chunk_rows if spec.codec.shares_rows else 1
        self._positions = np.zeros((0, 2), np.int64)
        self._last = np.zeros((0, heap.stack, spec.row_bytes), np.uint8)
        self._spare = np.empty(self.leaf.nbytes if self.leaf.outer > 1 else 0, np.uint8)
        self._marks = self._recall_marks()  # (step, row): no step from that one on has a frame below that row
        if self._links is not None:
            self._links.start_writing(output, arrays)
            self._make_room_for_links(heap.head, heap.staging.stop)

    def _recall_marks(self) -> list[tuple[int, int]]:
        steps, heap, rows = self.steps, self.heap, self.heap.spec.shard_rows

        def within(start: int, stop: int) -> list[tuple[int, int]]:
            oldest = heap.rows(steps.ring.read(start, stop, self._columns[0]))[:, 0]
            if oldest.min() >= round_down(int(oldest[-1]), rows):  # No later step of these has a higher floor.
                return [(start, round_down(int(oldest[-1]), rows))]
            lowest = np.minimum.accumulate(oldest[::-1])[::-1].copy()
            floors = np.arange(round_down(int(lowest[0]), rows), lowest[-1] + 1, rows)
            places = sorted_set(lowest.searchsorted(floors)).tolist()
            return [(start + at, round_down(int(lowest[at]), rows)) for at in places]

        marks = [(steps.stop, round_down(heap.head, rows))]
        for step, floor in reversed([mark for found in steps.scan(within, steps.start) for mark in found]):
            marks.append((step, min(floor, marks[-1][1])))
        return marks[::-1]

    def _live_start(self) -> int:
        return self._marks[bisect_right(self._marks, self.steps.start, lo=1, key=itemgetter(0)) - 1][1]

    def _pass_idle_envs(self) -> int:
        """Returns the lowest row that may still be written.

        An environment that has fallen far behind gives up the rest of its reservation, so that its block can be
        encoded, and then its last stack, so that its frames can be evicted.
        """
        heap, reserved, block_rows = self.heap, self.heap.numbers[RESERVATION], self.heap.staging.block_rows
        cursors, newest = self._positions.T
        active = np.flatnonzero(newest >= 0)
        cursors[cursors < heap.head - max(block_rows, 2 * len(active) * reserved)] = 0
        unwritten = int(cursors[cursors % reserved > 0].min(initial=heap.head))
        oldest = newest[active] if heap.stack == 1 else heap.rows(newest[active])[:, 0]
        idle = oldest < heap.head - max(block_rows, 2 * len(active) * (2 * reserved + heap.stack))
        newest[active[idle]] = -1
        floor = round_down(int(oldest[~idle].min(initial=unwritten)), heap.spec.shard_rows)
        if floor > self._marks[-1][1]:
            self._marks.append((self.steps.stop, floor))
        return unwritten

    def flush(self) -> None:
        self.heap.flush(self._pass_idle_envs(), self._live_start())
        self._marks = [mark for mark in self._marks if mark[1] >= self.heap.floor]
        if self._links is not None:
            self._links.flush(self.heap.floor, self.heap.staging.queued)

    def _make_room_for_links(self, used: int, stop: int) -> None:
        if self._links is not None:
            self.heap.links.reserve(min(self.heap.floor, self._links.queued), used, stop)
            self.heap.links.clear(used, stop)

    def make_room(self, envs: int) -> None:
        heap, staging = self.heap, self.heap.staging
        self._last, self._positions = grown(self._last, envs), grown(self._positions, envs, (0, -1))
        while staging.stop < rows_needed(heap.numbers) + staging.spare_rows:
            self._make_room_for_links(staging.stop, staging.stop + staging.block_rows)
            staging.add_block(blank=heap.numbers[RESERVATION] > 1)

    def checkpoint(self, whole: bool) -> list[Checkpoint]:
        rows = self._live_start(), self.heap.head, whole
        return [self.heap.checkpoint(*rows), *(self._links.checkpoint(*rows) if self._links else [])]
