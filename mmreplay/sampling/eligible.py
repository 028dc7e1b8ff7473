"""The steps that pass a pool's test, kept up to date for the draws in which too few do to be found by trying."""

from typing import NamedTuple

import numpy as np

from mmreplay.index.dropped import DroppedIds
from mmreplay.index.steps import Steps
from mmreplay.sampling.samplers import Pool
from mmreplay.values.arrays import contains, sorted_set

_FEW = 1 << 12
_SLICE = 1 << 14
_WINDOW_CELLS = 1 << 20


class _Found(NamedTuple):
    """The steps that passed, and the store as it was then."""

    ids: np.ndarray
    first_needed: np.ndarray  # for each: the oldest step that its verdict depends on
    steps: Steps
    stop: int
    dropped: DroppedIds | None
    newest: np.ndarray  # each environment's last step


def _walks(steps: Steps, ids: np.ndarray, count: int, *, backward: bool) -> list[np.ndarray]:
    """In parts: each step, and so many of its environment's before it, or after it."""
    parts = np.array_split(ids, 1 + len(ids) * count // _WINDOW_CELLS)
    return [steps.walk(part, count + 1, backward=backward, cross_episodes=True) for part in parts]


class Eligible:
    """A step's verdict depends on its environment's steps, from ``before`` places back to ``after`` places on.

    So once every step has been tested, only those near new, evicted and dropped steps are tested again. The result is
    always that of testing all, so draws do not depend on which were made earlier.
    """

    def __init__(self, before: int, after: int) -> None:
        self._before = before
        self._after = after
        self._found: _Found | None = None

    def is_cheap(self, steps: Steps) -> bool:
        """Whether the list is short, and has little to catch up on."""
        found = self._found
        if found is None or found.steps is not steps or found.dropped is not steps.dropped:
            return False
        return len(found.ids) + steps.stop - found.stop <= _FEW

    def _in_doubt(self, found: _Found, steps: Steps, newest: np.ndarray, dropped: np.ndarray) -> np.ndarray:
        """The steps whose verdicts may have changed, in order. Not all are live."""
        has_grown = (found.newest != newest[: len(found.newest)]) & (found.newest >= steps.start)
        parts = [
            found.ids[found.first_needed < steps.start],
            np.arange(max(found.stop, steps.start), steps.stop),
            *_walks(steps, np.concatenate([found.newest[has_grown], dropped]), self._after, backward=True),
            *_walks(steps, dropped, self._before, backward=False),
        ]
        return sorted_set(np.concatenate([part.ravel() for part in parts]))

    def ids(self, pool: Pool) -> np.ndarray:
        """Needs the lock. The pool must have the same test and members each time, but for evicted and dropped ones."""
        steps, found = pool.steps, self._found
        newest = steps.newest()
        dropped = steps.dropped_since(found.dropped) if found is not None and found.steps is steps else None
        if found is None or dropped is None or len(dropped) * (self._before + self._after) > pool.size():
            passed = pool.passing()
            ids = first_needed = passed[:0]
        else:
            in_doubt = self._in_doubt(found, steps, newest, dropped)
            is_kept = ~contains(in_doubt, found.ids)
            ids, first_needed = found.ids[is_kept], found.first_needed[is_kept]
            in_doubt = in_doubt[steps.are_live(in_doubt)]
            if pool.members is not None:
                in_doubt = in_doubt[contains(pool.members, in_doubt)]
            parts = np.array_split(in_doubt, 1 + len(in_doubt) // _SLICE)
            passed = np.concatenate([pool.keep(part) for part in parts])
        if len(passed):
            walks = _walks(steps, passed, self._before, backward=True)
            needed = np.concatenate([np.where(paths < 0, steps.stop, paths).min(axis=1) for paths in walks])
            places = ids.searchsorted(passed)
            ids, first_needed = np.insert(ids, places, passed), np.insert(first_needed, places, needed)
        self._found = _Found(ids, first_needed, steps, steps.stop, steps.dropped, newest)
        return ids
