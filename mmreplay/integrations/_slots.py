"""A store as the ring of numbered slots that Stable-Baselines3 and TorchRL expect."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmreplay import trees
from mmreplay.buffer import ReplayBuffer

_ORIGIN = "slot_origin"


class Slots:
    """Step ``origin`` was put in slot 0, and each later one in the next. Earlier steps are hidden.

    The origin is 0 until the ring is emptied, or grows after it has wrapped. It is then kept in the store's meta, so
    that a snapshot has the same numbering.
    """

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer
        self._origin = buffer.meta.get(_ORIGIN, 0)
        if self._origin < buffer.ids.start and len(buffer) < buffer.capacity:
            self._move_origin(buffer.ids.start)

    def _move_origin(self, origin: int) -> None:
        if self.buffer._store.writer is not None:
            self.buffer.commit({**self.buffer.meta, _ORIGIN: origin})
        self._origin = origin

    @property
    def written(self) -> int:
        return max(0, self.buffer.ids.stop - self._origin)

    @property
    def cursor(self) -> int:
        """The slot of the next step."""
        return self.written % self.buffer.capacity

    def __len__(self) -> int:
        return min(self.written, len(self.buffer))

    def ids(self, slots: np.ndarray) -> np.ndarray:
        """The ids of the steps in these slots, each of which is below ``len``."""
        oldest = self.buffer.ids.stop - len(self)
        return oldest + (slots + (self._origin - oldest)) % len(self)

    def empty(self) -> None:
        """Hide every step. They stay in the store until new ones evict them."""
        self.buffer._store.writable()
        self._move_origin(self.buffer.ids.stop)


def differing(one: Any, other: Any) -> np.ndarray:
    """Which rows differ in their bytes, for two arrays, or dicts of arrays, of the same shapes and dtypes."""

    def compare(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        left, right = (np.ascontiguousarray(array).view(np.uint8) for array in (left[..., None], right[..., None]))
        return (left != right).any(axis=tuple(range(1, left.ndim)))

    return np.logical_or.reduce([rows for _, rows in trees.walk({"obs": trees.apply(compare, one, other)})])
