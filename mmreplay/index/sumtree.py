"""A sum tree with eight children a node, so that each level of a search reads one cache line."""

from __future__ import annotations

from typing import Any

import numpy as np

_FAN = 8


class SumTree:
    """Every node is recomputed from its children, in order, so sums never drift and depend on the leaves alone."""

    def __init__(self, size: int, native: Any) -> None:
        widths = [-(-size // _FAN) * _FAN]
        while widths[-1] > _FAN:
            widths.append(-(-widths[-1] // _FAN**2) * _FAN)
        self._levels = np.cumsum([0, *widths])
        memory = np.zeros(self._levels[-1] + _FAN)
        self._nodes = memory[-memory.__array_interface__["data"][0] % 64 // 8 :][: self._levels[-1] + 1]
        self._native = native

    @property
    def total(self) -> float:
        return float(self._nodes[-1])

    def get(self, slots: np.ndarray) -> np.ndarray:
        return self._nodes.take(slots)

    def _children(self, level: int, parents: np.ndarray) -> np.ndarray:
        return self._nodes[self._levels[level] : self._levels[level + 1]].reshape(-1, _FAN)[parents]

    def set(self, slots: np.ndarray, values: np.ndarray) -> None:
        """Of two values for one slot, the later wins."""
        if self._native is not None:
            self._native.tree_set(self._nodes, self._levels, slots, values)
            return
        slots, latest = np.unique(slots[::-1], return_index=True)
        self._nodes[slots] = values[::-1][latest]
        for level, start in enumerate(self._levels[1:]):
            slots = np.unique(slots // _FAN)
            self._nodes[start + slots] = self._children(level, slots).cumsum(axis=1)[:, -1]

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The slots at these fractions of the total, which must be above zero. Never one whose value is zero."""
        targets = fractions * self.total
        slots = np.zeros(len(targets), np.int64)
        if self._native is not None:
            self._native.tree_find(self._nodes, self._levels, slots, targets)
            return slots
        rows = np.arange(len(targets))
        for level in range(len(self._levels) - 2, -1, -1):
            children = self._children(level, slots)
            sums = children.cumsum(axis=1)
            last_with_mass = _FAN - 1 - (children[:, ::-1] > 0).argmax(axis=1)
            chosen = np.minimum((sums <= targets[:, None]).sum(axis=1), last_with_mass)
            targets -= np.where(chosen > 0, sums[rows, chosen - 1], 0.0)
            slots = slots * _FAN + chosen
        return slots
