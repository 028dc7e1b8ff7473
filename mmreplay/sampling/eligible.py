"""The steps that pass a pool's test, kept up to date for the draws in which too few do to be found by trying."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from mmreplay.index.steps import Steps
from mmreplay.values.arrays import contains, sorted_set

if TYPE_CHECKING:
    from mmreplay.sampling.samplers import Pool

_FEW, _SLICE = 1 << 12, 1 << 14
_WINDOW_CELLS = 1 << 20


class Eligible:
    """A step's verdict depends on its environment's steps, from ``before`` places back to ``after`` places on.

    So once every step has been tested, only those near new steps and evicted ones are tested again. The result is
    always that of testing all, so draws do not depend on which were made earlier.
    """

    def __init__(self, before: int, after: int) -> None:
        self._before, self._after, empty = before, after, np.empty(0, np.int64)
        self._state: tuple[Any, ...] = None, None, 0, empty, empty, empty

    def _earlier(self, steps: Steps, ids: np.ndarray, count: int) -> list[np.ndarray]:
        """In parts: each step, and those before it."""
        parts = np.array_split(ids, 1 + len(ids) * count // _WINDOW_CELLS)
        return [steps.walk(part, count + 1, backward=True, cross_episodes=True) for part in parts]

    def is_cheap(self, steps: Steps) -> bool:
        """Whether the list is short, and has little to catch up on."""
        table, dropped, stop, _, ids, _ = self._state
        return table is steps and dropped is steps.dropped and len(ids) + steps.stop - stop <= _FEW

    def ids(self, pool: Pool) -> np.ndarray:
        """Needs the lock. The pool must have the same test and members each time, but for evicted and dropped ones."""
        steps, newest = pool.steps, pool.steps.newest()
        table, dropped, stop, last, ids, oldest = self._state  # ``oldest`` has the first step that each one needs.
        if table is not steps or dropped is not steps.dropped:
            ids, oldest, again = ids[:0], ids[:0], pool.passing()
        else:
            extended = last[(last != newest[: len(last)]) & (last >= steps.start)]
            near = (part.ravel() for part in self._earlier(steps, extended, self._after))
            new = np.arange(max(stop, steps.start), steps.stop)
            again = sorted_set(np.concatenate([ids[oldest < steps.start], *near, new]))
            ids, oldest = ids[kept := ~contains(again, ids)], oldest[kept]
            again = again[steps.are_live(again)]
            again = again if pool.members is None else again[contains(pool.members, again)]
            again = np.concatenate([pool.keep(part) for part in np.array_split(again, 1 + len(again) // _SLICE)])
        if len(again):
            paths = self._earlier(steps, again, self._before)
            needed = np.concatenate([np.where(part < 0, steps.stop, part).min(axis=1) for part in paths])
            ids, oldest = np.insert(ids, at := ids.searchsorted(again), again), np.insert(oldest, at, needed)
        self._state = steps, steps.dropped, steps.stop, newest, ids, oldest
        return ids
