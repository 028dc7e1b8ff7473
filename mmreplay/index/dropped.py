"""The ids of the dropped steps, kept so that a drop costs about what it drops, and a draw only a few searches."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmreplay.values.arrays import contains

_GROWTH = 8  # Each level has at least this many times the ids of the next.
_FEW_IDS = 1 << 15  # A level with fewer is quicker to join than to search apart.
_MOST_REMEMBERED = 64  # drops


class _Level(NamedTuple):
    ids: np.ndarray  # sorted
    # For each, the rank that it has among the ids that neither this level nor an earlier one holds.
    ranks: np.ndarray


class DroppedIds(NamedTuple):
    """It never changes: ``with_more`` makes another. An id's *rank* is the number of undropped ids below it.

    The ids are in sorted levels, older and larger ones first. Some may have been evicted since.
    """

    levels: tuple[_Level, ...] = ()
    recent: tuple[np.ndarray, ...] = ()  # the ids of the latest drops, oldest first

    def has(self, ids: np.ndarray) -> np.ndarray:
        found = np.zeros(ids.shape, bool)
        for level in self.levels:
            found |= contains(level.ids, ids)
        return found

    def rank(self, step: int) -> int:
        return step - sum(int(level.ids.searchsorted(step)) for level in self.levels)

    def at_ranks(self, ranks: np.ndarray) -> np.ndarray:
        """The undropped ids that have these ranks."""
        for level in reversed(self.levels):
            ranks = ranks + level.ranks.searchsorted(ranks, side="right")
        return ranks

    def with_more(self, ids: np.ndarray, start: int) -> DroppedIds:
        """``ids`` are sorted, and not yet among these. Those below ``start``, which are evicted, may be forgotten."""
        levels = list(self.levels)
        joined = ids
        while levels and len(levels[-1].ids) < max(_FEW_IDS, _GROWTH * len(joined)):
            earlier = levels.pop().ids
            joined = np.concatenate([earlier[earlier.searchsorted(start) :], joined])
            joined.sort(kind="stable")  # which merges the two runs
        ranks = joined - np.arange(len(joined))
        for level in levels:
            ranks -= level.ids.searchsorted(joined)
        recent = (*self.recent, ids)[-_MOST_REMEMBERED:]
        return DroppedIds((*levels, _Level(joined, ranks)), recent)

    def since(self, earlier: DroppedIds | None) -> np.ndarray | None:
        """The ids that were dropped after an earlier state, in any order. None if that is too old, or not its own."""
        if earlier is None:
            later = self.recent if len(self.recent) < _MOST_REMEMBERED else None
        else:
            place = next((place for place, ids in enumerate(self.recent) if ids is earlier.recent[-1]), None)
            later = None if place is None else self.recent[place + 1 :]
        return None if later is None else np.concatenate([np.empty(0, np.int64), *later])
