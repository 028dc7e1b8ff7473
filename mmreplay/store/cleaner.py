"""Lends the store to the holders that have garbage to collect, or a commit to prepare, and a thread to do it on."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from queue import SimpleQueue

import numpy as np

from mmreplay.errors import MMReplayError
from mmreplay.runtime import threads
from mmreplay.store.core import NO_IDS, StoreCore
from mmreplay.values.schema import Leaf


class Cleaner:
    """It is the ``Host`` of fields/holder.py, which explains those methods."""

    def __init__(self, core: StoreCore) -> None:
        self._core = core
        self.forget_thread()

    def forget_thread(self) -> None:
        """For a forked child, which has none."""
        self._waiting: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._has_thread = False

    def collect_garbage_if_due(self) -> None:
        """Call it before a change, with no lock held."""
        for holder in self._core.contents.holders:
            holder.collect_garbage_if_due(self)

    def prepare_commit(self) -> None:
        for holder in self._core.contents.holders:
            holder.prepare_commit(self)

    @property
    def lock(self) -> AbstractContextManager[object]:
        return self._core.lock

    def check_writable(self) -> None:
        self._core.writable()

    def running_episodes(self) -> np.ndarray:
        return self._core.running_episodes()

    def plan_read(self, leaf: Leaf, ids: np.ndarray) -> Callable[[], np.ndarray]:
        decode = self._core.contents.plan_scan((leaf,), ids)
        return lambda: decode()[0]

    def set_column(self, name: str, ids: np.ndarray, values: np.ndarray) -> None:
        self._core.change(partial(self._core.contents.columns.edit, ids, {name: values}), NO_IDS)

    def in_background(self, work: Callable[[], None]) -> None:
        if not self._waiting.empty():
            return
        if not self._has_thread:
            self._has_thread = threads.start_if_possible(threads.Role.CLEANER, self._run)
        if self._has_thread:  # Otherwise the caller does the work once it is urgent.
            self._waiting.put(work)

    def _run(self) -> None:
        while (work := self._waiting.get()) is not None:
            with suppress(MMReplayError, MemoryError):  # The caller meets the same error once it has to do the work.
                work()
        self._waiting.put(None)  # for a second thread, if an interrupt left one

    def stop(self) -> None:
        self._waiting.put(None)
