"""One read of mapped rows, in two halves: planned under the store's lock, and decoded without it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from mmreplay import kernel
from mmreplay.errors import DamageError, MMReplayError
from mmreplay.kernel.interface import OUTER, Decode, Targets
from mmreplay.runtime.memory import Recycler

if TYPE_CHECKING:
    from mmreplay.disk.heap import Heap


class Reading:
    """Arrays that are given to ``fill`` are complete only after ``pin``, under the lock, and then ``decode``."""

    __slots__ = ("_explain", "_jobs", "_steps", "empty")

    def __init__(self, outputs: Recycler, explain: Callable[[DamageError], MMReplayError]) -> None:
        self.empty, self._explain = outputs.empty, explain
        self._jobs: dict[tuple[Heap, int, int, int], Targets] = {}
        self._steps: list[Decode] = []

    def fill(self, heap: Heap, refs: np.ndarray, out: np.ndarray, history: int = 1, outer: int = 0) -> np.ndarray:
        """Have ``out`` filled with the stacks of ``refs``, as the kernel's ``plan_read`` describes. Returns it.

        Reads of one heap are done together, so that an observation and its successor share their decoded chunks.
        """
        if len(refs):
            self._jobs.setdefault((heap, history, outer or heap.numbers[OUTER], len(refs)), []).append((refs, out))
        return out

    def afterwards(self, action: Decode) -> None:
        self._steps.append(action)

    def pin(self) -> None:
        """Find the rows, and hold on to their memory, so that it no longer matters what the store evicts."""
        try:
            for (heap, history, outer, _), targets in self._jobs.items():
                self._steps.insert(0, kernel.active.plan_read(heap, targets, history, outer))
        except DamageError as error:
            raise self._explain(error) from None

    def decode(self) -> None:
        """Runs no user code, so any thread may call it, one at a time. It goes on where an earlier call stopped."""
        try:
            while self._steps:
                self._steps[0]()
                del self._steps[0]
        except DamageError as error:
            raise self._explain(error) from None
