"""Moves rows from the table to the background writer as they become final.

An interrupt can stop any method here at any line, so each leaves a state from which calling it again is right: work is
queued before it is marked as queued, and an ArrayWriter passes over rows that it has had.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from functools import partial
from operator import itemgetter

import numpy as np

from mmreplay.index.ring import Ring
from mmreplay.memory import Recycler
from mmreplay.schema import FRAMES, Leaf
from mmreplay.storage import layout, mapping
from mmreplay.storage.array_writer import ArrayWriter
from mmreplay.storage.heap import RUN, STAGED, Block
from mmreplay.storage.shard import Shard
from mmreplay.storage.worker import Task, Worker
from mmreplay.store.append import Lane
from mmreplay.store.table import Table

# What a commit needs of one array: its writer, its rows from ``final`` on, and its live range.
Tail = tuple[ArrayWriter, np.ndarray, int, int]
NewWriter = Callable[[str, int], ArrayWriter]  # from an array's name, and the size of the pieces that it is given


def _column(rows: np.ndarray, name: str) -> np.ndarray:
    """A column as opaque values, which NumPy copies a row at a time, and not a number at a time."""
    if rows.dtype.fields is None:
        return rows
    dtype, offset = rows.dtype.fields[name][:2]
    return rows.getfield(f"V{dtype.itemsize}", offset) if dtype.shape else rows[name]


class ColumnFeed:
    """Feeds the columns of a ring, a chunk at a time."""

    def __init__(self, ring: Ring, writers: list[ArrayWriter], worker: Worker) -> None:
        self._ring, self._writers, self._worker = ring, writers, worker
        self.chunk_rows = writers[0].spec.chunk_rows
        self.queued = writers[0].final

    def _append(self, start: int, rows: np.ndarray, live_start: int) -> None:
        for writer in self._writers:
            writer.append(start, _column(rows, writer.spec.name))
            writer.delete_before(live_start)

    def flush(self, live_start: int, final: int) -> None:
        while (stop := self.queued + self.chunk_rows) <= final:
            rows = self._ring.read(self.queued, stop)
            self._worker.submit(partial(self._append, self.queued, rows, live_start), rows.nbytes)
            self.queued = stop

    def tails(self, start: int, stop: int) -> list[Tail]:
        rows = self._ring.read(self.queued, stop)
        return [(writer, _column(rows, writer.spec.name), start, stop) for writer in self._writers]


class HeapFeed:
    """Stages blocks of rows ahead of the appender, has the finished ones encoded, and lets go of the evicted."""

    def __init__(self, table: Table, leaf: Leaf, new_writer: NewWriter, worker: Worker) -> None:
        self._table, self._worker, self._per_step = table, worker, leaf.place != FRAMES
        self.heap = heap = table.heaps[leaf.heap]
        self.lane = Lane(heap)
        self._writer = new_writer(leaf.heap, heap.block_rows)
        self._links = None
        if leaf.stack > 1:
            writer = new_writer(leaf.links, table.commit.arrays[leaf.links].spec.chunk_rows)
            self._links = ColumnFeed(heap.links, [writer], worker)
        self._queued = self._writer.final
        self._encoding: deque[tuple[int, Task]] = deque()
        self._memory = Recycler(4, 64 << 20)
        heap.numbers[RUN] = 1 if self._per_step or heap.spec.codec == layout.RAW else heap.spec.chunk_rows
        heap.numbers[STAGED] = self._queued
        if heap.stamps and heap.head > self._queued:
            self._stage(heap.decode(self._queued, heap.head))
        # (step, row): no step from that one on has a frame below that row.
        self._marks = [] if self._per_step else self._recall_marks(leaf)

    def _recall_marks(self, leaf: Leaf) -> list[tuple[int, int]]:
        steps, heap = self._table.steps, self.heap
        marks = [(steps.stop, layout.round_down(heap.head, heap.spec.shard_rows))]
        for start, stop in reversed(steps.spans(steps.start)):
            oldest = heap.rows(steps.ring.read(start, stop, leaf.column))[:, 0]
            floors = np.minimum.accumulate(oldest[::-1])[::-1] // heap.spec.shard_rows * heap.spec.shard_rows
            for at in np.flatnonzero(np.diff(floors, prepend=-1))[::-1].tolist():
                marks.append((start + at, min(int(floors[at]), marks[-1][1])))
        return marks[::-1]

    def _stage(self, rows: np.ndarray | None = None) -> None:
        heap, start = self.heap, self.heap.numbers[STAGED]
        data = self._memory.empty((heap.block_rows, heap.spec.row_bytes), np.dtype(np.uint8))
        if heap.numbers[RUN] > 1 or start < heap.head:  # Rows that are never written must not hold stale memory.
            data[:] = 0
        if rows is not None:
            data[: len(rows)] = rows
        if self._links is not None:
            used = max(start, heap.head)
            heap.links.reserve(min(heap.floor, self._links.queued), used, start + heap.block_rows)
            heap.links.clear(used, start + heap.block_rows)
        heap.place(start, Block(data))
        heap.numbers[STAGED] = start + heap.block_rows

    def _collect_encoded(self) -> None:
        heap = self.heap
        while self._encoding and self._encoding[0][1].finished and self._worker.error is None:
            start, task = self._encoding[0]
            if start >= self._queued:
                break
            number, remaining = divmod(start + heap.block_rows, heap.spec.shard_rows)
            if start >= heap.floor and not remaining:
                stamp = self._writer.sealed
                heap.use_file(
                    number - 1, stamp, None if mapping.crowded() else Shard(heap.home, heap.spec, number - 1, stamp)
                )
            elif start >= heap.floor and task.result is not None:
                heap.place(start, Block(*task.result))
            self._encoding.popleft()

    def _pass_idle_envs(self) -> int:
        """Returns the lowest row that may still be written.

        An environment that has fallen far behind gives up the rest of its run, so that its block can be encoded, and
        then its last stack, so that its frames can be evicted.
        """
        heap, run = self.heap, self.heap.numbers[RUN]
        cursors, newest = self.lane.positions.T
        active = np.flatnonzero(newest >= 0)
        cursors[cursors < heap.head - max(heap.block_rows, 2 * len(active) * run)] = 0
        unwritten = int(cursors[cursors % run > 0].min(initial=heap.head))
        oldest = heap.rows(newest[active])[:, 0]
        idle = oldest < heap.head - max(heap.block_rows, 2 * len(active) * (2 * run + heap.depth))
        newest[active[idle]] = -1
        floor = layout.round_down(int(oldest[~idle].min(initial=unwritten)), heap.spec.shard_rows)
        if floor > self._marks[-1][1]:
            self._marks.append((self._table.steps.stop, floor))
        return unwritten

    def _live_start(self) -> int:
        start = self._table.steps.start
        if self._per_step:
            return start
        return self._marks[bisect_right(self._marks, start, lo=1, key=itemgetter(0)) - 1][1]

    def tend(self) -> None:
        heap = self.heap
        self._collect_encoded()
        while heap.numbers[STAGED] < self.lane.rows_wanted:
            self._stage()
        final = heap.head if self._per_step else self._pass_idle_envs()
        while (stop := self._queued + heap.block_rows) <= final:
            data = heap.blocks[self._queued].data
            task = self._worker.submit(partial(self._writer.append, self._queued, data), data.nbytes)
            self._encoding.append((self._queued, task))
            self._queued = stop
        if self._links is not None:
            self._links.flush(heap.floor, self._queued)
        if (start := self._live_start()) >= heap.floor + heap.spec.shard_rows:
            self._table.settle()
            heap.evict(start)
            self._worker.submit(partial(self._writer.delete_before, start))
            self._marks = [mark for mark in self._marks if mark[1] >= start]

    def tails(self) -> list[Tail]:
        """Changes nothing, so a signal handler can commit in the middle of an add."""
        heap, start = self.heap, self._live_start()
        staged = [heap.blocks[row].data[: heap.head - row] for row in range(self._queued, heap.head, heap.block_rows)]
        rows = np.concatenate([np.empty((0, heap.spec.row_bytes), np.uint8), *staged])
        return [(self._writer, rows, start, heap.head), *(self._links.tails(start, heap.head) if self._links else [])]
