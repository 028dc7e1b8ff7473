"""A store as the ring of numbered slots that Stable-Baselines3 and TorchRL expect."""

import numpy as np

from mmreplay.buffer import ReplayBuffer
from mmreplay.errors import StateError
from mmreplay.store import StoreReader
from mmreplay.view import store_of

_ORIGIN = "slot_origin"


class Slots:
    """Step ``origin`` was put in slot 0, and each later one in the next. Earlier steps are hidden.

    The origin is 0 until the ring is emptied, or grows after it has wrapped. It is then kept in the store's notes, so
    that a snapshot has the same numbering.
    """

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer
        if self._store.is_writer:  # Both libraries reset environments, or change between them, with no flag.
            self._store.writer().adder.mute("resets")
        self._origin = self._store.manifest.notes.get(_ORIGIN, 0)
        if self._origin < self._range().start and len(buffer) < self.capacity:
            self._move_origin(self._range().start)

    @property
    def _store(self) -> StoreReader:
        """Not an attribute, since only the buffer can be pickled."""
        return store_of(self.buffer)

    def _range(self) -> range:
        ids = self.buffer.ids
        if not isinstance(ids, range):
            path = self.buffer.path
            raise StateError(f"{path} has dropped episodes, and a ring has no gaps. Run: mmreplay compact {path}")
        return ids

    def _move_origin(self, origin: int) -> None:
        if self._store.is_writer:
            self._store.writer().note({_ORIGIN: origin})
            self.buffer.commit()
        self._origin = origin

    @property
    def capacity(self) -> int:
        return self._store.manifest.capacity

    @property
    def written(self) -> int:
        return max(0, self._range().stop - self._origin)

    @property
    def cursor(self) -> int:
        """The slot of the next step."""
        return self.written % self.capacity

    def _shown(self) -> range:
        """The ids of the steps that are in a slot."""
        ids = self._range()
        return range(max(ids.start, self._origin), ids.stop)

    def __len__(self) -> int:
        return len(self._shown())

    def ids(self, slots: np.ndarray) -> np.ndarray:
        """The ids of the steps in these slots, each of which is below ``len``."""
        shown = self._shown()
        return shown.start + (slots + (self._origin - shown.start)) % len(shown)

    def empty(self) -> None:
        """Hide every step. They stay in the store until new ones evict them."""
        self._store.check_writable()
        self._move_origin(self._range().stop)
