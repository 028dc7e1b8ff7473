"""The step table: one packed row for each live step, so that a sample costs one cache miss."""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmreplay.index.ring import Ring

EPISODE = "step_episode"  # the id of the episode's first step, which may be evicted
T = "step_t"  # the step's place in its episode
ENV = "step_env"
PREV = "step_prev"  # how many ids back the environment's step before this one is, or 0
NEXT = "step_next"  # the same, forward. Rebuilt from PREV when a store is opened.

# Every row begins with these, in this order: the kernel relies on it.
LINK_COLUMNS = {EPISODE: "i8", T: "i8", ENV: "i4", PREV: "i4", NEXT: "i4"}

# Indices into Steps.counters, which the kernel updates in place.
START, STOP, ROOM, RESETS, UNSHIFTED, ALARM, ROW_SIZE, CAPACITY = range(8)

_SCAN = 1 << 18  # rows at a time, to bound the memory of a pass over the table


class Steps:
    """The steps with ids in [start, stop). In every array of ids here, -1 stands for no step."""

    def __init__(self, columns: Mapping[str, np.dtype], capacity: int, slack: int, native: Any) -> None:
        self._native = native
        # Narrow values go first, where they fill the gap behind the links.
        by_width = sorted(columns.items(), key=lambda item: item[1].alignment)
        self.dtype = np.dtype([*LINK_COLUMNS.items(), *by_width], align=True)
        self.ring = Ring(self.dtype, capacity + slack)
        self.counters = array("q", [0, 0, 0, 0, 0, 0, self.dtype.itemsize, capacity])

    @property
    def start(self) -> int:
        return self.counters[START]

    @property
    def stop(self) -> int:
        return self.counters[STOP]

    def offset(self, column: str) -> int:
        return self.dtype.fields[column][1]  # type: ignore[index]

    def column(self, name: str, ids: np.ndarray) -> np.ndarray:
        """A column's values. Those for -1 are arbitrary."""
        return self.ring.take(ids, name)

    def spans(self, start: int) -> list[tuple[int, int]]:
        """The ids from ``start`` on, in ranges small enough to work on at once."""
        return [(at, min(at + _SCAN, self.stop)) for at in range(start, self.stop, _SCAN)]

    def link_forward(self, start: int) -> None:
        """Rebuild NEXT for the steps from ``start`` on, and for the steps that they follow."""
        data = self.ring.data
        for at, stop in self.spans(start):
            self.ring.write(at, np.zeros(stop - at, np.int32), NEXT)
            back = self.ring.read(at, stop, PREV)
            before = np.arange(at, stop) - back
            linked = (back > 0) & (before >= self.start)
            data[NEXT][before[linked] % len(data)] = back[linked]

    def following(self, ids: np.ndarray, *, cross_episodes: bool = False) -> np.ndarray:
        """The next step of the same environment."""
        ahead = self.column(NEXT, ids)
        found = ids + ahead
        exists = (ids >= 0) & (ahead > 0)
        return np.where(exists if cross_episodes else exists & (self.column(T, found) > 0), found, -1)

    def preceding(self, ids: np.ndarray, *, cross_episodes: bool = False) -> np.ndarray:
        """The step before, if it is still stored."""
        back = self.column(PREV, ids)
        exists = (back > 0) & (ids - back >= self.start)
        return np.where(exists if cross_episodes else exists & (self.column(T, ids) > 0), ids - back, -1)

    def walk(self, ids: np.ndarray, length: int, *, backward: bool = False, cross_episodes: bool = False) -> np.ndarray:
        """(n, length): each id and the steps that follow it (or precede it), then -1 once there are no more."""
        step = self.preceding if backward else self.following
        paths = np.full((len(ids), length), -1, np.int64)
        paths[:, 0] = ids
        if self._native is not None:
            self._native.walk(self.ring.data, self.dtype.itemsize, self.start, paths, length, backward, cross_episodes)
            return paths
        rows, known, reach = np.arange(len(ids)), np.zeros(len(ids), np.int64), 256
        while length > 1 and len(rows):
            # Environments mostly take turns, so guess that the next gap repeats, and keep what the links confirm.
            here = paths[rows, known]
            span = min(length - 1 - int(known.min()), reach)
            gap = self.column(PREV if backward else NEXT, here).astype(np.int64) * (-1 if backward else 1)
            guess = here[:, None] + gap[:, None] * np.arange(span)
            actual = step(guess, cross_episodes=cross_episodes)
            usable = np.ones(guess.shape, bool)
            usable[:, 1:] = np.logical_and.accumulate((actual[:, :-1] == guess[:, 1:]) & (actual[:, :-1] >= 0), axis=1)
            places = known[:, None] + np.arange(1, span + 1)
            usable &= places < length
            paths.reshape(-1)[(rows[:, None] * length + places)[usable]] = actual[usable]
            progress = usable.sum(axis=1)
            known, reach = known + progress, 2 * int(progress.sum()) // len(rows)
            unfinished = (known < length - 1) & (paths[rows, known] >= 0)
            rows, known = rows[unfinished], known[unfinished]
        return paths

    def advance(self, ids: np.ndarray, by: np.ndarray) -> np.ndarray:
        """The steps ``by`` places later (earlier, if negative) in their episodes, or as far as those are stored."""
        here, left = ids.copy(), np.abs(by)
        sign, jump = np.where(by < 0, -1, 1), np.minimum(left, 16)
        rows = np.flatnonzero(left)
        while len(rows):
            # A long jump assumes that the next gap repeats. It is checked, and shortened when that is wrong.
            at, direction, places = here[rows], sign[rows], jump[rows]
            gap = np.where(direction < 0, self.column(PREV, at), self.column(NEXT, at))
            guess = at + direction * gap * places
            right = (guess >= self.start) & (guess < self.stop)
            right &= self.column(EPISODE, guess) == self.column(EPISODE, at)
            right &= self.column(T, guess) == self.column(T, at) + direction * places
            here[rows] = np.where(right, guess, at)
            left[rows] -= places * right
            jump[rows] = np.minimum(np.where(right, places * 2, places // 2), left[rows])
            rows = rows[jump[rows] > 0]
        return here
