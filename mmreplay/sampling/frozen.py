"""The steps that an epoch would visit, listed once, so that they can be read later and in other processes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmreplay.errors import StateError
from mmreplay.index.dropped import DroppedIds
from mmreplay.index.steps import Steps
from mmreplay.kernel.interface import PREV, T
from mmreplay.sampling.samplers import Pool
from mmreplay.store import Lineage
from mmreplay.values.arrays import contains

_SLICE = 1 << 12  # steps that are tested at once


class Frozen(NamedTuple):
    """Some of a store's ids, in order, and as much of the store's state then as tells what has changed since."""

    size: int
    first: int
    offsets: np.ndarray | None  # of each id from ``first``, or None if the ids are consecutive
    stored: range  # the store's ids
    dropped: DroppedIds | None  # only for windows that cross episodes: no others reach a dropped step
    lineage: Lineage

    def ids_at(self, places: np.ndarray) -> np.ndarray:
        if self.offsets is None:
            return places + self.first
        return self.offsets[places].astype(np.int64) + self.first

    def check_same_store(self, location: str, steps: Steps, lineage: Lineage) -> None:
        if steps.stop < self.stored.stop or not lineage.keeps(self.lineage, self.stored.stop - 1):
            raise StateError(
                f"{location} was restored or replaced since this dataset was made, and its ids no longer name the "
                "same steps. Make the dataset again"
            )

    def check_windows(self, pool: Pool, windows: np.ndarray, cross_episodes: bool) -> None:
        """Raises IdError, or EvictedError, if a window is padded where it had a step."""
        beyond = _just_beyond(pool.steps, windows, cross_episodes)
        were_inside = (beyond >= self.stored.start) & (beyond < self.stored.stop)
        if self.dropped is not None:
            were_inside &= ~self.dropped.has(beyond)
        if pool.bounds is not None:
            were_inside &= contains(pool.bounds, beyond)
        pool.steps.check_live(beyond[were_inside])


def _just_beyond(steps: Steps, windows: np.ndarray, cross_episodes: bool) -> np.ndarray:
    """The steps that would come next at the padded ends of these windows, be they live or not. Some may be -1."""
    padded_in_front = windows[windows[:, 0] < 0]
    firsts = np.where(padded_in_front < 0, steps.stop, padded_in_front).min(axis=1)
    distances = steps.column(PREV, firsts).astype(np.int64)
    has_earlier = distances > 0
    if not cross_episodes:
        has_earlier &= steps.column(T, firsts) > 0
    earlier = (firsts - distances)[has_earlier]

    lasts = windows[windows[:, -1] < 0].max(axis=1)
    later = steps.walk(lasts, 2, cross_episodes=cross_episodes)[:, 1]
    return np.concatenate([earlier, later])


def freeze(pool: Pool, lineage: Lineage, cross_episodes: bool) -> Frozen:
    """Needs the lock."""
    steps = pool.steps
    stored = range(steps.start, steps.stop)
    dropped = steps.dropped if cross_episodes else None
    size = pool.size()
    if not size:
        return Frozen(0, steps.start, None, stored, dropped, lineage)
    first, last = pool.at(np.array([0, size - 1])).tolist()
    if pool.test is None and pool.stride == 1 and last - first + 1 == size:
        return Frozen(size, first, None, stored, dropped, lineage)

    offsets = np.empty(size, np.min_scalar_type(last - first))
    count = 0
    for start in range(0, size, _SLICE):
        ids = pool.keep(pool.at(np.arange(start, min(start + _SLICE, size))))
        offsets[count : count + len(ids)] = ids - first
        count += len(ids)
    offsets.resize(count, refcheck=False)  # in place: a copy would take as much memory again
    return Frozen(count, first, offsets, stored, dropped, lineage)
