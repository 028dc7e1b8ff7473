"""Appending steps in NumPy: where episodes begin, and how each frame is stored once. append.c does the same.

Nothing is assumed about the observations; every saving comes from comparing bytes. An ``obs`` that equals its
environment's last stack is only referred to. A stack that is the last one shifted by a frame adds that frame. Any other
is stored whole, except that a repeated first frame is stored once and links to itself.
"""

from typing import Any, NamedTuple

import numpy as np

from mmreplay.kernel import interface as shared
from mmreplay.kernel.interface import HEAD, OUTER, RESERVATION, STACK, Destination, OpenHeap, frames_of
from mmreplay.runtime.interruptions import repeat_if_interrupted


class _Stack(NamedTuple):
    frames: np.ndarray
    row: int  # of its newest frame, or -1 if it is not stored


class _Written(NamedTuple):
    """What was found while a step's values were written."""

    stacks: dict[int, _Stack]  # the step's newest stack in each heap, by the heap's number
    follows: bool  # Its obs repeats the environment's last next_obs, or the store has no next_obs to tell by.
    ended: bool  # One of its flags is set.
    unshifted: bool  # A stack that should be the one before it, shifted by a frame, is not.


def append(to: Destination, values: list[Any], count: int, envs: Any, firsts: Any, begin: int, ids: Any) -> int:
    """Append the steps from ``begin`` on, until room runs out. Returns how many are in by then, or NEEDS_CAST.

    Each value has a leading axis of ``count`` steps, as have ``envs`` (-1 skips a step), ``firsts`` (-1 leaves it to
    the observations) and ``ids``, which is filled in. A ``count`` of -1 stands for one step, with no such axis.
    """
    axis = () if count < 0 else (count,)
    for value, slot in zip(values, to.slots, strict=True):
        if type(value) is not np.ndarray or not value.flags.c_contiguous:
            return shared.NEEDS_CAST
        if value.dtype != slot.dtype or value.shape != axis + slot.shape:
            return shared.NEEDS_CAST
    if count < 0:
        values = [value[None] for value in values]
        count = 1
        envs = [envs]
        firsts = [firsts]
        ids = [0]
    for index in range(begin, count):
        env = int(envs[index])
        if env < 0:
            ids[index] = -1
            continue
        if not _has_room(to, env):
            return index
        step_values = [value[index, ...] for value in values]
        ids[index] = _add_step(to, step_values, env, int(firsts[index]))
    return count


def _has_room(to: Destination, env: int) -> bool:
    if to.counters[shared.STOP] >= to.counters[shared.ROOM] or env >= len(to.envs):
        return False
    return all(rows_needed(heap.numbers) <= heap.staged.stop for heap in to.heaps)


def rows_needed(numbers: Any) -> int:
    """The row up to which a heap must be staged before one more step can be added."""
    return numbers[HEAD] + 2 * numbers[STACK] + numbers[RESERVATION]


def _write(heap: OpenHeap, row: int, frame: np.ndarray) -> None:
    number, offset = divmod(row, heap.staged.block_rows)
    heap.staged.blocks[number][offset] = frame


def _put(heap: OpenHeap, env: int, frame: np.ndarray, before: int) -> int:
    """Store a frame in the environment's next free row, linked to the row ``before``, or to itself if that is -1."""
    numbers = heap.numbers
    row = int(heap.positions[env, shared.FREE_ROW])
    if row % numbers[RESERVATION] == 0:  # The rows that the environment reserved are used up.
        row = numbers[HEAD]
    _write(heap, row, frame)  # First, because a commit from a signal handler may encode every row below the head.
    if row == numbers[HEAD]:
        numbers[HEAD] += numbers[RESERVATION]
    heap.positions[env, shared.FREE_ROW] = row + 1
    if numbers[STACK] > 1:
        heap.links[row % len(heap.links)] = 0 if before < 0 else row - before
    return row


def _is_shift(frames: np.ndarray, last: _Stack) -> bool:
    """Whether all frames but the newest are stored already, as the end of the last stack."""
    if len(frames) == 1:
        return True
    return last.row >= 0 and frames[:-1].tobytes() == last.frames[1:].tobytes()


def _put_whole(heap: OpenHeap, env: int, frames: np.ndarray) -> int:
    """Store a stack that shares no frame with the last one. Returns the row of its newest frame."""
    oldest = frames[0].tobytes()
    start = 0
    while start + 1 < len(frames) and frames[start + 1].tobytes() == oldest:
        start += 1
    row = -1
    for frame in frames[start:]:
        row = _put(heap, env, frame, row)
    return row


def _write_values(to: Destination, values: list[np.ndarray], env: int, step: int, has_next: bool) -> _Written:
    """Put a step's values in its row of the ring, and in the heaps. No reader can see them yet."""
    row = to.ring[step % len(to.ring)]
    stacks: dict[int, _Stack] = {}
    follows = True
    ended = False
    unshifted = False
    for slot, value in zip(to.slots, values, strict=True):
        if slot.role in (shared.COLUMN, shared.FLAG):
            row[slot.column] = value
            if slot.role == shared.FLAG and value:
                ended = True
        elif slot.role == shared.ROW:
            heap = to.heaps[slot.heap]
            _write(heap, step, frames_of(value, stack=1, outer=1)[0])
            heap.numbers[HEAD] = step + 1
        elif slot.role in (shared.OBS, shared.NEXT_OBS):
            heap = to.heaps[slot.heap]
            frames = frames_of(value, heap.numbers[STACK], heap.numbers[OUTER])
            last = stacks.get(slot.heap)  # For next_obs, that is this step's obs.
            if last is None:
                last = _Stack(heap.last[env], int(heap.positions[env, shared.LAST_ROW]))
            should_repeat = slot.role == shared.OBS and has_next
            repeats = should_repeat and frames.tobytes() == last.frames.tobytes()
            if should_repeat and not repeats:
                follows = False
            if repeats and last.row >= 0:
                newest = last.row
            elif _is_shift(frames, last):
                newest = _put(heap, env, frames[-1], last.row)
            else:
                newest = _put_whole(heap, env, frames)
                if not should_repeat:
                    unshifted = True
            stacks[slot.heap] = _Stack(frames, newest)
            row[slot.column] = newest
    return _Written(stacks, follows, ended, unshifted)


def _add_step(to: Destination, values: list[np.ndarray], env: int, first: int) -> int:
    """``first`` is 1 or 0 if the caller said whether an episode begins here, and -1 if not. Returns the step's id."""
    counters = to.counters
    ring = to.ring
    step = counters[shared.STOP]
    has_next = any(slot.role == shared.NEXT_OBS for slot in to.slots)
    written = _write_values(to, values, env, step, has_next)

    before, episode, t, state = to.envs[env].tolist()  # of the environment's last step
    if first < 0:
        continues = state == shared.RUNNING and written.follows
        silently_reset = state == shared.RUNNING and not written.follows
    else:
        continues = not first and state != shared.UNSEEN
        silently_reset = False
    if continues:
        t += 1
    else:
        episode = step
        t = 0

    start = max(counters[shared.START], step + 1 - counters[shared.CAPACITY])
    before_is_live = state != shared.UNSEEN and before >= start
    linked = before_is_live and (continues or state != shared.RESTARTED)
    row = ring[step % len(ring)]
    row[shared.EPISODE] = episode
    row[shared.T] = t
    row[shared.ENV] = env
    row[shared.PREV] = step - before if linked else 0
    row[shared.NEXT] = 0

    new_counts = {}  # worked out here, so that publishing twice counts once
    if silently_reset:
        new_counts[shared.RESETS] = counters[shared.RESETS] + 1
    if written.unshifted and (has_next or continues):
        new_counts[shared.UNSHIFTED] = counters[shared.UNSHIFTED] + 1
    new_state = shared.ENDED if written.ended else shared.RUNNING

    def publish() -> None:
        for number, stack in written.stacks.items():
            heap = to.heaps[number]
            heap.last[env], heap.positions[env, shared.LAST_ROW] = stack  # One statement keeps the two in step.
        if linked:
            ring[shared.NEXT][before % len(ring)] = step - before
        to.envs[env] = step, episode, t, new_state
        for counter, value in new_counts.items():
            counters[counter] = value
            counters[shared.ALARM] = 1
        # In one statement, so that no signal handler finds the oldest step evicted and the new one not yet in.
        counters[shared.START], counters[shared.STOP] = start, step + 1

    repeat_if_interrupted(publish)  # No reader can see what came before this, so the step is wholly in or wholly out.
    return step
