"""The priority of each live step, and the sum trees that draw by it."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmreplay import casting, limits
from mmreplay.errors import ArgumentError
from mmreplay.index.steps import Steps, T
from mmreplay.index.sumtree import SumTree

_MOST_TREES = 4


def checked(priorities: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Priorities as a flat float64 array: one for all of ``shape``, or one each."""
    values = casting.as_array(priorities, "priorities")
    if values.shape != shape:
        if values.ndim and np.squeeze(values).shape != tuple(size for size in shape if size != 1):
            raise ArgumentError(f"priorities: got shape {values.shape}, expected {shape}, or one number")
        values = values.reshape(shape) if values.ndim else np.full(shape, values)
    if values.dtype.kind == "c":
        raise ArgumentError(f"priorities: got {values.dtype}, expected real numbers")
    values = values.astype(np.float64, copy=False).ravel()
    if len(values) and not (values.min() >= 0 and values.max() <= limits.PRIORITY):
        bad = values[~((values >= 0) & (values <= limits.PRIORITY))][0]
        raise ArgumentError(f"priorities: got {bad}, expected numbers from 0 to {limits.PRIORITY:g}. None was changed")
    return values


class Priorities:
    """A step's slot is its id modulo the capacity, so a new step takes the place of the one that it evicts.

    Adding a step does not touch this: new steps get the top priority when it is next used, before that can change.
    """

    def __init__(self, steps: Steps, capacity: int, alpha: float, native: Any) -> None:
        self._steps, self._capacity, self._alpha, self._native = steps, capacity, alpha, native
        self._raw = np.zeros(capacity)
        self._trees: dict[int, SumTree] = {}  # by stride: only the steps at multiples of it in an episode have mass
        self._known = steps.start
        self.top: float | None = None
        self.changes = 0

    def _mass(self, ids: np.ndarray, values: np.ndarray, stride: int) -> np.ndarray:
        mass = values**self._alpha
        return mass if stride == 1 else mass * (self._steps.column(T, ids) % stride == 0)

    def _write(self, ids: np.ndarray, values: np.ndarray) -> None:
        try:
            self._write_slots(ids, values)
        except BaseException:  # An interrupt must not leave the trees out of step with the raw values.
            self._write_slots(ids, values)
            raise

    def _write_slots(self, ids: np.ndarray, values: np.ndarray) -> None:
        slots = ids % self._capacity
        self.changes += 1
        self._raw[slots] = values
        for stride, tree in self._trees.items():
            tree.set(slots, self._mass(ids, values, stride))
        self.top = max(self.top or 0.0, float(values.max()))

    def catch_up(self) -> None:
        if self._known < self._steps.stop:
            for start, stop in self._steps.spans(max(self._known, self._steps.start)):
                self._write(np.arange(start, stop), np.full(stop - start, self.top or 1.0))
            self._known = self._steps.stop

    def load(self, start: int, values: np.ndarray) -> None:
        self._raw[np.arange(start, start + len(values)) % self._capacity] = values
        self._known = start + len(values)

    def set_new(self, ids: np.ndarray, values: np.ndarray) -> None:
        """Give their own priorities to all the steps added since ``catch_up``."""
        before = self.changes
        self._set(ids, values)
        self._known = self._steps.stop
        if self.changes > before + 1:  # A signal handler's commit caught up in between.
            self._set(ids, values)

    def update(self, ids: np.ndarray, values: np.ndarray) -> None:
        self.catch_up()
        self._set(ids, values)

    def _set(self, ids: np.ndarray, values: np.ndarray) -> None:
        if len(ids) and ids.min() < self._steps.start:
            live = ids >= self._steps.start
            ids, values = ids[live], values[live]
        if len(ids):
            self._write(ids, values)

    def get(self, ids: np.ndarray) -> np.ndarray:
        self.catch_up()
        return self._raw[ids % self._capacity]

    def in_order(self) -> np.ndarray:
        """A copy of the priorities of the live steps, oldest first."""
        self.catch_up()
        first, count = self._steps.start % self._capacity, self._steps.stop - self._steps.start
        newer = self._raw[: max(0, first + count - self._capacity)]
        return np.concatenate([self._raw[first : first + count], newer])

    def _tree(self, stride: int) -> SumTree:
        self.catch_up()
        if stride not in self._trees:
            tree = SumTree(self._capacity, self._native)
            for start, stop in self._steps.spans(self._steps.start):
                ids = np.arange(start, stop)
                tree.set(ids % self._capacity, self._mass(ids, self.get(ids), stride))
            if len(self._trees) == _MOST_TREES:
                del self._trees[next(iter(self._trees))]
            self._trees[stride] = tree
        return self._trees[stride]

    def total(self, stride: int) -> float:
        return self._tree(stride).total

    def mass(self, ids: np.ndarray, stride: int) -> np.ndarray:
        return self._tree(stride).get(ids % self._capacity)

    def find(self, fractions: np.ndarray, stride: int) -> np.ndarray:
        """The ids at these fractions of the total mass."""
        start = self._steps.start
        return (self._tree(stride).find(fractions) - start) % self._capacity + start
