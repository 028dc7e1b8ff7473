"""A sum tree with eight children a node, so that each level of a search reads one cache line."""

from collections.abc import Sequence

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
        slots = np.zeros(len(fractions), np.int64)
        kernel.active.tree_find(self._nodes, self._levels, slots, fractions * self.total)
        return slots

    def cover(self, spans: Sequence[tuple[int, int]]) -> np.ndarray:
        """The few nodes above zero that together have just these ranges of slots under them.

        Their sums are exact however small they are beside the total, as a difference of running sums would not be.
        """
        nodes = []
        for low, high in spans:
            for start in self._levels.tolist():
                inner = min(-(-low // FAN) * FAN, high), high // FAN * FAN
                nodes += [*range(start + low, start + inner[0]), *range(start + max(inner), start + high)]
                if (low := inner[0] // FAN) >= (high := inner[1] // FAN):
                    break
        found = np.array(nodes, np.int64)
        return found[self._nodes[found] > 0]

    def find_under(self, nodes: np.ndarray, fractions: np.ndarray) -> np.ndarray:
        """As ``find``, among the slots under these nodes."""
        sums = np.concatenate([[0], self._nodes[nodes].cumsum()])
        chosen = np.minimum(sums.searchsorted(targets := fractions * sums[-1], side="right"), len(nodes)) - 1
        depths = self._levels.searchsorted(nodes, side="right")[chosen]
        slots, targets = nodes[chosen] - self._levels[depths - 1], targets - sums[chosen]
        for depth in np.unique(depths).tolist():
            part = slots[mine := depths == depth]
            kernel.active.tree_find(self._nodes, self._levels[:depth], part, targets[mine])
            slots[mine] = part
        return slots
