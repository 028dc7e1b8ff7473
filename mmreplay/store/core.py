"""The inside of an open store: its contents, and the lock that guards them. Only ``store`` and ``sampling`` see it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from mmreplay.errors import ArgumentError, StateError
from mmreplay.fields.labels_and_drops import DROPS
from mmreplay.fields.priorities import Priorities
from mmreplay.runtime import interruptions
from mmreplay.store import loading, manifest
from mmreplay.store.appender import Appender
from mmreplay.store.committer import Committer
from mmreplay.store.contents import Contents
from mmreplay.store.lineage import Lineage
from mmreplay.store.recent import RecentEdits
from mmreplay.values import checks

NO_IDS = np.empty(0, np.int64)


class StoreCore:
    """``lock`` guards every attribute. The worker thread never takes it, so its holder may wait for the worker."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.location = contents.storage.location
        self.state = contents.commit  # the settings and meta for the next commit
        self.lock = interruptions.new_lock()
        self.rng = checks.generator(0)
        self.rng.bit_generator.state = self.state.generator
        self.recent_edits = RecentEdits()
        self.closed = ""  # It says why.
        self.committer: Committer | None = None  # while it has a writer
        self.appender: Appender | None = None  # while it has a writer, and fields
        self._is_inherited = False
        self._unfinished: Callable[[], None] | None = None  # see ``change``
        self._converting: list[int] = []  # threads
        interruptions.watch(self, StoreCore.after_fork)

    @property
    def lineage(self) -> Lineage:
        return self.committer.lineage if self.committer else self.state.lineage

    def settled(self) -> Contents:
        """The contents, with all of a change or none, even for a signal handler that has broken into one."""
        unfinished = self._unfinished
        if unfinished is not None and interruptions.is_held(self.lock):
            unfinished()
        return self.contents

    def readable(self) -> Contents:
        if self.closed:
            raise StateError(f"{self.location} {self.closed}. Open it again")
        return self.contents if self._unfinished is None else self.settled()

    def writable(self) -> Committer:
        self.readable()
        committer = self.committer
        if committer is None:
            how = "A forked process can only read" if self._is_inherited else 'Open it with mode="r+" to change it'
            raise StateError(f"{self.location} is open for reading. {how}")
        committer.check()
        return committer

    def priorities(self) -> Priorities:
        priorities = self.readable().priorities
        if priorities is None:
            raise ArgumentError(f"{self.location} is not prioritized. Open it with ReplayBuffer(..., alpha=0.6)")
        return priorities

    def running_episodes(self, *, since_opening: bool = False) -> np.ndarray:
        """As the appender has them. A reader has none."""
        return NO_IDS if self.appender is None else self.appender.running_episodes(since_opening=since_opening)

    def refuse_nested(self) -> None:
        """For calls that would move the store under the one that a signal handler has broken into."""
        if interruptions.is_held(self.lock):
            raise StateError(
                f"a signal handler broke into a call on {self.location}, and can only read, commit or close"
            )

    @contextmanager
    def converting(self) -> Iterator[None]:
        """Marks the part of an add that runs the caller's code, and so holds no lock, for ``is_in_a_call``."""
        thread = threading.get_ident()
        self._converting.append(thread)
        try:
            yield
        finally:
            self._converting.remove(thread)

    def is_in_a_call(self) -> bool:
        """Whether this thread is, as it is for a signal handler that has broken into one."""
        return interruptions.is_held(self.lock) or threading.get_ident() in self._converting

    def change(self, edit: Callable[[], None], ids: np.ndarray | None) -> None:
        """Under the lock, make a change that can be repeated, to these steps or, for None, to any.

        A signal handler's read or commit finishes it first, and so has all of it or none.
        """

        def make() -> None:
            self._unfinished = edit
            self.recent_edits.note(ids)
            if self.committer is None:
                edit()
            else:
                self.committer.worker.reserve.run(edit)  # Once it has begun, no commit can do without it.
            self._unfinished = None

        try:
            interruptions.repeat_if_interrupted(make)
        finally:
            if self._unfinished is not None:  # It failed twice, so the next read or commit makes it.
                self._unfinished = make

    def refresh(self) -> None:
        """The new commit is read with no lock held. If another thread moves the store meanwhile, it starts again."""
        self.refuse_nested()
        while True:
            contents = self.readable()
            if self.committer is not None:
                return
            commit = contents.commit
            latest = loading.plan_latest(contents.storage, contents)
            with self.lock:
                if self.readable() is contents and contents.commit is commit:
                    return self.change(partial(self._move_to, latest), NO_IDS)

    def _move_to(self, latest: loading.Latest) -> None:
        """New rows overwrite evicted ones, so once this has begun, the only way is forward."""
        contents = latest.contents
        if latest.move_on is not None:
            latest.move_on()
        if contents is not self.contents:
            self.contents.plans.clear()  # They refer back to the old contents, whose maps should go at once.
        if contents.commit is not self.state and {manifest.EDITS, DROPS} & contents.commit.features():
            self.recent_edits.note(None)
        self.contents = contents
        self.state = contents.commit

    def refuse_further_calls(self) -> None:
        self.closed = self.closed or "is closed"
        self.appender = None

    def after_fork(self) -> None:
        """A child is a reader of what the parent held, uncommitted steps included."""
        if not self.lock.acquire(blocking=False):
            self.closed = "was in use by another thread when this process was forked"
            self._unfinished = None
        self.lock = interruptions.new_lock()
        if self.committer is not None:
            self.state = replace(self.state, lineage=self.lineage)
            self._is_inherited = self.contents.is_private = True
            self.appender = None
            self.committer = None


class _Facade(Protocol):
    _core: StoreCore


def core_of(store: _Facade) -> StoreCore:
    """Of a ``StoreReader``."""
    return store._core  # noqa: SLF001
