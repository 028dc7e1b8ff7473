"""A sum tree with eight children a node, so that each level of a search reads one cache line."""

import numpy as np

from mmreplay import kernel
from mmreplay.kernel.reference import FAN


class SumTree:
    """Every node is recomputed from its children, in order, so sums never drift and depend on the leaves alone."""

    def __init__(self, size: int) -> None:
        widths = [-(-size // FAN) * FAN]
        while widths[-1] > FAN:
            widths.append(-(-widths[-1] // FAN**2) * FAN)
        self._levels = np.cumsum([0, *widths])
        memory = np.zeros(self._levels[-1] + FAN)
        self._nodes = memory[-memory.__array_interface__["data"][0] % 64 // 8 :][: self._levels[-1] + 1]

    @property
    def total(self) -> float:
        return float(self._nodes[-1])

    def get(self, slots: np.ndarray) -> np.ndarray:
        return self._nodes.take(slots)

    def set(self, slots: np.ndarray, values: np.ndarray) -> None:
        """Of two values for one slot, the later wins."""
        kernel.active.tree_set(self._nodes, self._levels, slots, values)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The slots at these fractions of the total, which must be above zero. Never one whose value is zero."""
        slots = np.empty(len(fractions), np.int64)
        kernel.active.tree_find(self._nodes, self._levels, slots, fractions * self.total)
        return slots
