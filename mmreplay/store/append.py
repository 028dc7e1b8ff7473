"""Appends steps to a table: finds episode boundaries, and stores each frame once.

Nothing is assumed about the observations; every saving comes from comparing bytes. An ``obs`` that equals its
environment's last stack is only referred to. A stack that is the last one shifted by a frame adds that frame. Any other
is stored whole, except that a repeated first frame is stored once and links to itself.

kernel/append.c does the same, on the same arrays, in one call. This is the path without it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mmreplay import limits
from mmreplay.index.steps import ALARM, CAPACITY, ENV, EPISODE, NEXT, PREV, RESETS, ROOM, START, STOP, UNSHIFTED, T
from mmreplay.schema import COLUMN, FLAGS, FRAMES, ROWS, Leaf, Schema
from mmreplay.storage import kernel
from mmreplay.storage.heap import HEAD, RUN, STAGED, Heap
from mmreplay.store.table import Table

# What a value is to the kernel, and the state of an environment: see kernel/append.c.
_IGNORED, _COLUMN, _FLAG, _ROW, _OBS, _NEXT_OBS = range(6)
_UNSEEN, _RUNNING, _ENDED, _RESTARTED = range(4)
NEEDS_CAST = -1


def _grown(array: np.ndarray, rows: int, fill: Any) -> np.ndarray:
    if len(array) >= rows:
        return array
    grown = np.zeros((rows, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    if fill is not None:
        grown[len(array) :] = fill
    return grown


class Lane:
    """Where each environment stands in one heap.

    An environment reserves a run of rows (a chunk, if the heap is compressed) and fills it with its own frames.
    ``positions`` has its next free row, a multiple of the run if it has none, and its last stack's row, or -1.
    """

    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        stack = (heap.depth, heap.spec.row_bytes)
        self.positions = np.zeros((0, 2), np.int64)
        self.last = np.zeros((0, *stack), np.uint8)
        self.spare = np.empty(stack if heap.outer > 1 else 0, np.uint8)

    def grow(self, envs: int) -> None:
        self.last = _grown(self.last, envs, None)
        self.positions = _grown(self.positions, envs, (0, -1))

    @property
    def rows_wanted(self) -> int:
        """The rows that must be staged before one more step can be added."""
        return self.heap.head + 2 * self.heap.depth + self.heap.numbers[RUN]

    def write(self, row: int, frame: np.ndarray) -> None:
        offset = row % self.heap.block_rows
        self.heap.blocks[row - offset].data[offset] = frame

    def _put(self, env: int, frame: np.ndarray, before: int) -> int:
        heap, row = self.heap, int(self.positions[env, 0])
        if row % heap.numbers[RUN] == 0:
            row = heap.head
            heap.numbers[HEAD] += heap.numbers[RUN]
        self.positions[env, 0] = row + 1
        self.write(row, frame)
        if heap.depth > 1:
            heap.links.data[row % len(heap.links.data)] = 0 if before < 0 else row - before
        return row

    def push(self, env: int, frames: np.ndarray, last: np.ndarray, newest: int) -> tuple[int, bool]:
        """Store a stack that comes after ``last``, which is at ``newest``. Returns its row, and whether it followed."""
        start = len(frames) - 1
        shifted = not start or (newest >= 0 and frames[:-1].tobytes() == last[1:].tobytes())
        if not shifted:
            newest, start, first = -1, 0, frames[0].tobytes()
            while start + 1 < len(frames) and frames[start + 1].tobytes() == first:
                start += 1
        for frame in frames[start:]:
            newest = self._put(env, frame, newest)
        return newest, shifted


def _role(leaf: Leaf) -> int:
    if leaf.place == FRAMES:
        return _OBS if leaf.path[0] == "obs" else _NEXT_OBS
    return _FLAG if leaf.path[0] in FLAGS else {COLUMN: _COLUMN, ROWS: _ROW}.get(leaf.place, _IGNORED)


class Appender:
    """``make_room`` is called whenever the table cannot take one more step."""

    def __init__(self, table: Table, schema: Schema, lanes: dict[str, Lane], make_room: Callable[[], None]) -> None:
        self.schema, self._steps, self._make_room = schema, table.steps, make_room
        self.ring, self.counters = table.steps.ring, table.steps.counters
        self._lanes, self._lane_list = lanes, list(lanes.values())
        self.envs = np.zeros((0, 4), np.int64)  # the id, episode and t of each one's last step, and its state
        self._roles = [_role(leaf) for leaf in schema.leaves]
        self.layout = np.zeros((len(schema.leaves), 8 + limits.DIMENSIONS), np.int64)
        for entry, leaf, role in zip(self.layout, schema.leaves, self._roles, strict=True):
            offset = table.steps.offset(leaf.column) if leaf.place in (COLUMN, FRAMES) else 0
            lane = list(lanes).index(leaf.heap) if leaf.heap in lanes else 0
            kind = ord(leaf.dtype.kind), leaf.dtype.itemsize, leaf.rounds
            entry[: 8 + len(leaf.shape)] = *kind, role, offset, lane, leaf.nbytes, len(leaf.shape), *leaf.shape
        self._recall_envs()

    def _recall_envs(self) -> None:
        """Note each environment's last step from before this opening, for a caller who continues its episode."""
        steps = self._steps
        for start, stop in steps.spans(steps.start):
            ids = start + np.flatnonzero(steps.ring.read(start, stop, NEXT) == 0)[::-1]
            envs, latest = np.unique(steps.column(ENV, ids), return_index=True)
            if len(envs):
                ids = ids[latest]
                self.envs = _grown(self.envs, int(envs[-1]) + 1, None)
                self.envs[envs, :3] = np.stack([ids, steps.column(EPISODE, ids), steps.column(T, ids)], axis=1)
                self.envs[envs, 3] = _RESTARTED

    def _prepare(self, env: int) -> None:
        envs = min(limits.ENVS, 1 << env.bit_length())
        self.envs = _grown(self.envs, envs, None)
        for lane in self._lane_list:
            lane.grow(envs)
        self._make_room()

    def add(self, values: list[Any], env: int, first: int) -> int:
        """Append one step, with ``first`` as -1 for "decide". Returns its id, or NEEDS_CAST if a value must be
        conformed first. Without the kernel, every value must have been."""
        if kernel.native is None:
            return self._add_step(values, env, first)
        while not (done := kernel.native.append(self, self._lane_list, values, -1, env, first, 0, None)):
            self._prepare(env)
        return done if done == NEEDS_CAST else self.counters[STOP] - 1

    def add_many(self, values: list[Any], envs: np.ndarray, firsts: np.ndarray) -> np.ndarray | None:
        """Append a step for each env that is not -1. Returns the ids, or None if a value must be conformed first."""
        count, done = len(envs), 0
        ids = np.empty(count, np.int64)
        if kernel.native is None:
            for i, (env, first) in enumerate(zip(envs.tolist(), firsts.tolist(), strict=True)):
                ids[i] = -1 if env < 0 else self._add_step([value[i, ...] for value in values], env, first)
            return ids
        while (done := kernel.native.append(self, self._lane_list, values, count, envs, firsts, done, ids)) < count:
            if done == NEEDS_CAST:
                return None
            self._prepare(int(envs.max()))
        return ids

    def _has_room(self, env: int) -> bool:
        lanes_ready = all(
            env < len(ln.positions) and ln.rows_wanted <= ln.heap.numbers[STAGED] for ln in self._lane_list
        )
        return lanes_ready and self.counters[STOP] < self.counters[ROOM] and env < len(self.envs)

    def _add_step(self, values: list[np.ndarray], env: int, first: int) -> int:
        while not self._has_room(env):
            self._prepare(env)
        counters, data, has_next = self.counters, self.ring.data, self.schema.has_next
        step = counters[STOP]
        row = data[step % len(data)]
        stacks: dict[Lane, tuple[np.ndarray, int]] = {}
        same, ended, unshifted = True, False, False
        for leaf, role, value in zip(self.schema.leaves, self._roles, values, strict=True):
            if role in (_COLUMN, _FLAG):
                row[leaf.column] = value
                ended |= role == _FLAG and bool(value)
            elif role == _ROW:
                self._lanes[leaf.heap].write(step, leaf.frames(value)[0])
            elif role != _IGNORED:
                lane, frames = self._lanes[leaf.heap], leaf.frames(value)
                last, newest = stacks.get(lane) or (lane.last[env], int(lane.positions[env, 1]))
                expected = role == _OBS and has_next
                repeats = expected and frames.tobytes() == last.tobytes()
                same &= repeats or not expected
                if not repeats or newest < 0:
                    newest, shifted = lane.push(env, frames, last, newest)
                    unshifted |= not shifted and not expected
                stacks[lane] = frames, newest
                row[leaf.column] = newest

        before, episode, t, state = self.envs[env].tolist()
        continues = state == _RUNNING and same if first < 0 else not first and state != _UNSEEN
        resets = counters[RESETS] + (first < 0 and state == _RUNNING and not same)
        unshifted_steps = counters[UNSHIFTED] + (unshifted and (has_next or continues))
        start = max(counters[START], step + 1 - counters[CAPACITY])
        linked = state != _UNSEEN and before >= start and (continues or state != _RESTARTED)
        episode, t = (episode, t + 1) if continues else (step, 0)
        row[EPISODE], row[T], row[ENV], row[PREV], row[NEXT] = episode, t, env, (step - before) * linked, 0

        def publish() -> None:
            for lane in self._lane_list:
                if lane in stacks:
                    lane.last[env], lane.positions[env, 1] = stacks[lane]
                else:
                    lane.heap.numbers[HEAD] = step + 1
            if linked:
                data[NEXT][before % len(data)] = step - before
            self.envs[env] = step, episode, t, _ENDED if ended else _RUNNING
            counters[ALARM] |= resets > counters[RESETS] or unshifted_steps > counters[UNSHIFTED]
            counters[RESETS], counters[UNSHIFTED], counters[START], counters[STOP] = (
                resets,
                unshifted_steps,
                start,
                step + 1,
            )

        # Nothing above can be seen. Publishing can be repeated, so an interrupt leaves the step wholly in or out.
        try:
            publish()
        except BaseException:
            publish()
            raise
        return step
