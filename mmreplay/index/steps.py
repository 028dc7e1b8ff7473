"""The step table: one packed row for each live step, so that a sample costs one cache miss."""

from array import array
from collections.abc import Mapping

import numpy as np

from mmreplay import kernel
from mmreplay.index.ring import Ring
from mmreplay.kernel.interface import EPISODE, LINK_COLUMNS, NEXT, PREV, START, STOP, T

_SCAN = 1 << 18  # rows at a time, to bound the memory of a pass over the table


class Steps:
    """The steps with ids in [start, stop). In every array of ids here, -1 stands for no step."""

    def __init__(self, columns: Mapping[str, np.dtype], capacity: int, slack: int) -> None:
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

    def walk(self, ids: np.ndarray, length: int, *, backward: bool = False, cross_episodes: bool = False) -> np.ndarray:
        """(n, length): each id and the steps that follow it (or precede it), then -1 once there are no more."""
        paths = np.full((len(ids), length), -1, np.int64)
        paths[:, 0] = ids
        kernel.active.walk(self.ring.data, self.start, paths, backward, cross_episodes)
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
