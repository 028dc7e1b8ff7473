"""Appending steps in NumPy: where episodes begin, and how each frame is stored once. append.c does the same.

Nothing is assumed about the observations; every saving comes from comparing bytes. An ``obs`` that equals its
environment's last stack is only referred to. A stack that is the last one shifted by a frame adds that frame. Any other
is stored whole, except that a repeated first frame is stored once and links to itself.
"""

from typing import Any

import numpy as np

from mmreplay.kernel import interface as shared
from mmreplay.kernel.interface import HEAD, OUTER, RESERVATION, STACK, Destination, OpenHeap, frames_of
from mmreplay.runtime.interruptions import repeat_if_interrupted


def append(to: Destination, values: list[Any], count: int, envs: Any, firsts: Any, begin: int, ids: Any) -> int:
    """Append the steps from ``begin`` on, until room runs out. Returns how many are in by then, or NEEDS_CAST.

    Each value has a leading axis of ``count`` steps, as have ``envs`` (-1 skips a step), ``firsts`` (-1 leaves it to
    the observations) and ``ids``, which is filled in. A ``count`` of -1 stands for one step, with no such axis.
    """
    axis = () if count < 0 else (count,)
    for value, slot in zip(values, to.slots, strict=True):
        fits = type(value) is np.ndarray and (value.dtype, value.shape) == (slot.dtype, axis + slot.shape)
        if not fits or not value.flags.c_contiguous:
            return shared.NEEDS_CAST
    if count < 0:
        values, count, envs, firsts, ids = [value[None] for value in values], 1, [envs], [firsts], [0]
    for index in range(begin, count):
        env = int(envs[index])
        if env >= 0 and not _has_room(to, env):
            return index
        ids[index] = -1 if env < 0 else _add_step(to, [value[index, ...] for value in values], env, int(firsts[index]))
    return count


def _has_room(to: Destination, env: int) -> bool:
    staged = all(rows_needed(heap.numbers) <= heap.staged.stop for heap in to.heaps)
    return staged and to.counters[shared.STOP] < to.counters[shared.ROOM] and env < len(to.envs)


def rows_needed(numbers: Any) -> int:
    """The row up to which a heap must be staged before one more step can be added."""
    return numbers[HEAD] + 2 * numbers[STACK] + numbers[RESERVATION]


def _write(heap: OpenHeap, row: int, frame: np.ndarray) -> None:
    heap.staged.at(row).data[row % heap.staged.rows] = frame


def _put(heap: OpenHeap, env: int, frame: np.ndarray, before: int) -> int:
    """Store a frame in the environment's next free row, linked to the row ``before``, or to itself if that is -1."""
    numbers, row = heap.numbers, int(heap.positions[env, 0])
    row = row if row % numbers[RESERVATION] else numbers[HEAD]
    _write(heap, row, frame)  # First, because a commit from a signal handler may encode every row below the head.
    if row == numbers[HEAD]:
        numbers[HEAD] += numbers[RESERVATION]
    heap.positions[env, 0] = row + 1
    if numbers[STACK] > 1:
        heap.links[row % len(heap.links)] = 0 if before < 0 else row - before
    return row


def _push(heap: OpenHeap, env: int, frames: np.ndarray, last: np.ndarray, newest: int) -> tuple[int, bool]:
    """Store the stack after ``last``, which ends at the row ``newest``. Returns its row, and whether it is a shift."""
    start = len(frames) - 1
    shifted = not start or (newest >= 0 and frames[:-1].tobytes() == last[1:].tobytes())
    if not shifted:
        newest, start, first = -1, 0, frames[0].tobytes()
        while start + 1 < len(frames) and frames[start + 1].tobytes() == first:
            start += 1
    for frame in frames[start:]:
        newest = _put(heap, env, frame, newest)
    return newest, shifted


def _add_step(to: Destination, values: list[np.ndarray], env: int, first: int) -> int:
    counters, ring, step = to.counters, to.ring, to.counters[shared.STOP]
    row, has_next = ring[step % len(ring)], any(slot.role == shared.NEXT_OBS for slot in to.slots)
    stacks: dict[int, tuple[np.ndarray, int]] = {}  # by heap: the newest stack of this step, and its row
    same, ended, unshifted = True, False, False
    for slot, value in zip(to.slots, values, strict=True):
        if slot.role in (shared.COLUMN, shared.FLAG):
            row[slot.column] = value
            ended |= slot.role == shared.FLAG and bool(value)
        elif slot.role == shared.ROW:
            _write(to.heaps[slot.heap], step, frames_of(value, 1, 1)[0])
            to.heaps[slot.heap].numbers[HEAD] = step + 1
        elif slot.role != shared.IGNORED:
            heap = to.heaps[slot.heap]
            frames = frames_of(value, heap.numbers[STACK], heap.numbers[OUTER])
            last, newest = stacks.get(slot.heap) or (heap.last[env], int(heap.positions[env, 1]))
            expected = slot.role == shared.OBS and has_next  # to repeat the last next_obs
            repeats = expected and frames.tobytes() == last.tobytes()
            same &= repeats or not expected
            if not repeats or newest < 0:
                newest, shifted = _push(heap, env, frames, last, newest)
                unshifted |= not shifted and not expected
            stacks[slot.heap] = frames, newest
            row[slot.column] = newest

    before, episode, t, state = to.envs[env].tolist()
    continues = state == shared.RUNNING and same if first < 0 else not first and state != shared.UNSEEN
    start = max(counters[shared.START], step + 1 - counters[shared.CAPACITY])
    linked = state != shared.UNSEEN and before >= start and (continues or state != shared.RESTARTED)
    episode, t = (episode, t + 1) if continues else (step, 0)
    for column, link in zip(shared.LINK_COLUMNS, (episode, t, env, (step - before) * linked, 0), strict=True):
        row[column] = link
    reset, unshifted = first < 0 and state == shared.RUNNING and not same, unshifted and (has_next or continues)
    counts = {n: counters[n] + 1 for n, seen in ((shared.RESETS, reset), (shared.UNSHIFTED, unshifted)) if seen}

    def publish() -> None:
        for number, stack in stacks.items():
            to.heaps[number].last[env], to.heaps[number].positions[env, 1] = stack
        if linked:
            ring[shared.NEXT][before % len(ring)] = step - before
        to.envs[env] = step, episode, t, shared.ENDED if ended else shared.RUNNING
        for counter, value in counts.items():
            counters[counter], counters[shared.ALARM] = value, 1
        counters[shared.START], counters[shared.STOP] = start, step + 1

    repeat_if_interrupted(publish)  # No reader can see what came before this, so the step is wholly in or wholly out.
    return step
