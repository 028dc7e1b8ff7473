"""A sum tree with eight children a node, so that each level of a search reads one cache line."""

from collections.abc import Sequence

import numpy as np

from mmreplay import kernel
from mmreplay.kernel.reference import FAN

_CACHE_LINE = 64  # bytes


def _round_up(count: int) -> int:
    """To a whole number of groups of siblings."""
    return -(-count // FAN) * FAN


def _aligned_zeros(count: int) -> np.ndarray:
    """Floats that begin at the start of a cache line."""
    memory = np.zeros(count + FAN - 1)
    skipped = -memory.ctypes.data % _CACHE_LINE // memory.itemsize
    return memory[skipped : skipped + count]


class SumTree:
    """Every node is recomputed from its children, in order, so sums never drift and depend on the leaves alone.

    The nodes are in one array, a level after another: first the leaves, by slot, and last the root alone.
    """

    def __init__(self, size: int) -> None:
        widths = [_round_up(size)]
        while widths[-1] > FAN:
            widths.append(_round_up(widths[-1] // FAN))
        self._levels = np.cumsum([0, *widths])  # where each level starts
        self._nodes = _aligned_zeros(int(self._levels[-1]) + 1)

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
        nodes: list[int] = []
        for low, high in spans:
            for start in self._levels.tolist():
                # Whole groups of siblings are left to their parents, one level up. The nodes at either end are taken.
                whole_low = min(_round_up(low), high)
                whole_high = max(high - high % FAN, whole_low)
                nodes += range(start + low, start + whole_low)
                nodes += range(start + whole_high, start + high)
                low, high = whole_low // FAN, whole_high // FAN
                if low >= high:
                    break
        found = np.array(nodes, np.int64)
        return found[self._nodes[found] > 0]

    def find_under(self, nodes: np.ndarray, fractions: np.ndarray) -> np.ndarray:
        """As ``find``, among the slots under these nodes."""
        sums = np.concatenate([[0], self._nodes[nodes].cumsum()])
        targets = fractions * sums[-1]
        chosen = np.minimum(sums.searchsorted(targets, side="right"), len(nodes)) - 1  # a place in ``nodes`` for each
        targets -= sums[chosen]
        heights = self._levels.searchsorted(nodes, side="right")[chosen]  # A leaf has a height of 1.
        slots = nodes[chosen] - self._levels[heights - 1]  # at first, each node's place in its own level
        for height in np.unique(heights).tolist():  # The kernel descends from one level at a time.
            at_height = heights == height
            part = slots[at_height]
            kernel.active.tree_find(self._nodes, self._levels[:height], part, targets[at_height])
            slots[at_height] = part
        return slots
