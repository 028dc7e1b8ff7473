"""The priority of each live step, and the sum trees that draw by it."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from mmreplay.disk import Checkpoint, Output, Rewriter
from mmreplay.errors import ArgumentError
from mmreplay.fields import changing_arrays
from mmreplay.fields.base import ApplySteps, Arrays, ArraySchema, CommitDelta, Holder, StoreContext
from mmreplay.fields.changing_arrays import Edits
from mmreplay.index.sumtree import SumTree
from mmreplay.kernel.interface import ROOM, T
from mmreplay.runtime import limits
from mmreplay.runtime.interruptions import repeat_if_interrupted
from mmreplay.runtime.memory import grown
from mmreplay.values import bfloat16, casting
from mmreplay.values.arrays import least, most

# The name is its key in Manifest.arrays: on disk, each version has a name of its own.
PRIORITY_ARRAY = ArraySchema("priorities", np.dtype("f8"), per_step=False, most=limits.PRIORITY)
_MOST_TREES, _IDLE_USES = 32, 4096  # A tree goes when it has not been among this many uses of any.
_FIRST_SLOTS = 1 << 22  # Past this, memory is set aside as the store fills.

Search = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # from fractions of a mass to ids, and their masses


def checked(priorities: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Priorities as a flat float64 array: one for all of ``shape``, or one each."""
    values = casting.as_array(priorities.float() if bfloat16.is_tensor(priorities) else priorities, "priorities")
    if values.shape != shape:
        if values.ndim and casting.squeezed(values.shape) != casting.squeezed(shape):
            raise ArgumentError(f"priorities: got shape {values.shape}, expected {shape}, or one number")
        values = values.reshape(shape) if values.ndim else np.full(shape, values)
    if values.dtype.kind == "c":
        raise ArgumentError(f"priorities: got {values.dtype}, expected real numbers")
    values = values.astype(np.float64, copy=False).ravel()
    if len(values) and not (least(values) >= 0 and most(values) <= limits.PRIORITY):
        bad = values[~((values >= 0) & (values <= limits.PRIORITY))][0]
        raise ArgumentError(f"priorities: got {bad}, expected numbers from 0 to {limits.PRIORITY:g}. None was changed")
    return values


class Priorities(Holder):
    """A step's slot is its id modulo the capacity, so a new step takes the place of the one that it evicts.

    Adding a step does not touch this: new steps get the top priority when it is next used, before that can change.
    """

    def __init__(self, alpha: float, context: StoreContext) -> None:
        self._context, self.steps, self._capacity, self._alpha = context, context.steps, context.capacity, alpha
        self._raw = np.zeros(min(context.capacity, _FIRST_SLOTS))
        self._trees: dict[int, SumTree] = {}  # by stride: only the steps at multiples of it in an episode have mass
        self._uses, self._last_used = 0, dict[int, int]()
        self._known = 0  # the steps below ``_known`` have a priority
        self.top: float | None = None

    def _mass(self, ids: np.ndarray, values: np.ndarray, stride: int) -> np.ndarray:
        mass = values**self._alpha
        if self.steps.dropped is not None:
            mass *= ~self.steps.are_dropped(ids)
        return mass if stride == 1 else mass * (self.steps.column(T, ids) % stride == 0)

    def _write(self, ids: np.ndarray, values: np.ndarray) -> None:
        slots = ids % self._capacity
        self._raw[slots] = values
        for stride, tree in self._trees.items():
            tree.set(slots, self._mass(ids, values, stride))
        self.top = max(self.top or 0.0, most(values))

    def catch_up(self) -> None:
        if self._known < self.steps.stop:
            for start, stop in self.steps.spans(max(self._known, self.steps.start)):
                self._set(np.arange(start, stop), np.full(stop - start, self.top or 1.0))
            self._known = self.steps.stop

    @contextmanager
    def given(self, values: np.ndarray) -> Iterator[None]:
        """Give these priorities to the steps that the block adds, however many it gets in."""
        self.catch_up()
        first = self.steps.stop

        def give() -> None:
            self._set(ids := np.arange(first, self.steps.stop), values[: len(ids)])
            self._known = self.steps.stop
            if self._edits.captured > first:  # A signal handler's commit caught up in between.
                self.update(ids, values[: len(ids)])

        try:
            yield
            give()
        except BaseException:
            give()
            raise

    def update(self, ids: np.ndarray, values: np.ndarray) -> None:
        def change() -> None:
            self._set(ids, values)
            self._edits.note(ids)

        self.catch_up()
        repeat_if_interrupted(change)

    def rebalance(self, ids: np.ndarray) -> None:
        """These steps have been dropped."""
        self._set(ids, self.get(ids))

    def _set(self, ids: np.ndarray, values: np.ndarray) -> None:
        if len(ids) and least(ids) < self.steps.start:
            live = ids >= self.steps.start
            ids, values = ids[live], values[live]
        if len(ids):
            repeat_if_interrupted(partial(self._write, ids, values))

    def get(self, ids: np.ndarray) -> np.ndarray:
        self.catch_up()
        return self._raw[ids % self._capacity]

    def _tree(self, stride: int) -> SumTree:
        self.catch_up()
        self._last_used[stride] = self._uses = self._uses + 1
        if len(self._trees) > 1:
            oldest = min(self._trees, key=self._last_used.__getitem__)
            if len(self._trees) > _MOST_TREES or self._uses - self._last_used[oldest] > _IDLE_USES:
                del self._trees[oldest], self._last_used[oldest]
        if stride not in self._trees:
            tree = SumTree(len(self._raw))
            for start, stop in self.steps.spans(self.steps.start):
                ids = np.arange(start, stop)
                tree.set(ids % self._capacity, self._mass(ids, self.get(ids), stride))
            self._trees[stride] = tree
        return self._trees[stride]

    @contextmanager
    def hiding(self, stride: int) -> Iterator[Callable[[np.ndarray], None]]:
        """A function that takes steps out of the draws until the block ends. The sums are then exactly as before."""
        tree, hidden = self._tree(stride), []

        def hide(ids: np.ndarray) -> None:
            hidden.append(ids)
            tree.set(ids % self._capacity, np.zeros(len(ids)))

        def restore() -> None:
            for ids in hidden:
                tree.set(ids % self._capacity, self._mass(ids, self.get(ids), stride))

        try:
            yield hide
            restore()
        except BaseException:
            restore()
            raise

    def mass(self, ids: np.ndarray, stride: int) -> np.ndarray:
        return self._tree(stride).get(ids % self._capacity)

    def since(self, first: int, stride: int) -> tuple[float, Search]:
        """The mass of the steps from the id ``first`` on, and a way to search it."""
        tree, start, capacity = self._tree(stride), self.steps.start, self._capacity
        total, find = tree.total, tree.find
        if first > start:
            low, high = first % capacity, first % capacity + self.steps.stop - first
            nodes = tree.cover([(low, min(high, capacity)), (0, max(0, high - capacity))])
            total, find = float(tree.get(nodes).sum()), partial(tree.find_under, nodes)

        def search(fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            slots = find(fractions)
            return (slots - start) % capacity + start, tree.get(slots)

        return total, search

    def _make_slots(self, stop: int) -> None:
        """For the ids below ``stop``. Empty slots change no sum, so the draws do not depend on how many there are."""
        if len(self._raw) < min(stop, self._capacity):
            self._trees, self._raw = {}, grown(self._raw, min(2 * stop, self._capacity))

    def make_room(self, envs: int) -> None:
        self._make_slots(self.steps.counters[ROOM])

    def load(self, delta: CommitDelta) -> ApplySteps:
        top, is_stored = delta.top_priority, PRIORITY_ARRAY.name in delta.after
        parts = changing_arrays.load(self._context, PRIORITY_ARRAY, delta, top or 1.0) if is_stored else ()
        dropped = self.steps.dropped

        def move() -> None:
            self._make_slots(self.steps.stop)
            if not is_stored or self.steps.dropped is not dropped:
                self._trees = {}
            for ids, values in parts:
                self._set(ids, values)
            self.top, self._known = top, self.steps.stop if is_stored else self.steps.start

        return [move]

    def start_writing(self, output: Output, arrays: Arrays) -> None:
        rewriter = Rewriter(self._context.group, output, PRIORITY_ARRAY.name, arrays.get(PRIORITY_ARRAY.name))
        self._edits = Edits(self._context, PRIORITY_ARRAY, rewriter, self._span, self.get)

    def _span(self, start: int, stop: int) -> np.ndarray:
        first, count = start % self._capacity, stop - start
        return np.concatenate([self._raw[first : first + count], self._raw[: max(0, first + count - self._capacity)]])

    def version(self) -> Hashable:
        self.catch_up()
        return self._edits.version()

    def checkpoint(self, whole: bool) -> list[Checkpoint]:
        self.catch_up()
        return self._edits.checkpoint(whole)
