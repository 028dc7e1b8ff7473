"""An open store: its lock, and the calls that change what it holds."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from mmreplay.disk import Task, WriterLock
from mmreplay.errors import MMReplayError, StateError
from mmreplay.fields import choices, sizing
from mmreplay.fields.labels_and_drops import DROPS
from mmreplay.kernel.interface import RUNNING, UNSEEN
from mmreplay.runtime import interruptions
from mmreplay.runtime.interruptions import is_held, repeat_if_interrupted
from mmreplay.store import folder, manifest, opening
from mmreplay.store.advice import Adviser
from mmreplay.store.appender import Appender
from mmreplay.store.cleaner import Cleaner, clear_backlogs
from mmreplay.store.committer import Committer, Then
from mmreplay.store.contents import Contents, Fills
from mmreplay.store.lineage import Lineage
from mmreplay.store.manifest import Manifest
from mmreplay.store.recent import RecentEdits
from mmreplay.values import checks
from mmreplay.values.schema import Schema

_WAITED_FOR = ("mmreplay writer", "mmreplay helper")  # A commit waits for these threads.


class Store:
    """``lock`` guards every attribute. The worker thread never takes it, so its holder may wait for the worker."""

    def __init__(self, contents: Contents, claim: WriterLock | None = None, interval: float | None = None) -> None:
        self.root, self.contents = contents.root, contents
        self.state = contents.commit  # the settings and meta for the next commit
        self.lock = interruptions.new_lock()
        self.timer_lock = threading.RLock()  # Its holder keeps timed commits away. It is taken before ``lock``.
        self.rng = checks.generator(0)
        self.rng.bit_generator.state = self._saved_generator = self.state.generator
        self.adviser = Adviser(contents.steps.stop)
        self.committer: Committer | None = None
        self.appender: Appender | None = None
        self._claim, self.closed, self._inherited = claim, "", False  # ``closed`` says why
        self.cleaner, self.recent_edits = Cleaner(), RecentEdits()
        self._unfinished: Callable[[], None] | None = None  # see ``change``
        self._converting: list[int] = []
        self._stop_timer: SimpleQueue[None] = SimpleQueue()  # An interrupt can break an Event.
        interruptions.watch(self, Store.after_fork)
        if claim is not None:
            self._start_writing(interval)

    def _start_writing(self, interval: float | None) -> None:
        try:
            with opening.within_memory(self.root, self.state):
                self.committer = Committer(self.contents)
                self.appender = Appender(self.contents, self.committer) if self.contents.schema else None
                self.committer.start_from(self.contents)
            if interval is not None:
                threading.Thread(target=self._tick, args=[interval], name="mmreplay timer", daemon=True).start()
        except BaseException:
            self._stop_writing()
            raise

    @property
    def lineage(self) -> Lineage:
        return self.committer.lineage if self.committer else self.state.lineage

    def readable(self) -> Contents:
        if self.closed:
            raise StateError(f"{self.root} {self.closed}. Open it again")
        return self.contents

    def writable(self) -> Committer:
        self.readable()
        if (committer := self.committer) is None:
            how = "A forked process can only read" if self._inherited else 'Open it with mode="r+" to change it'
            raise StateError(f"{self.root} is open for reading. {how}")
        committer.check()
        return committer

    def refuse_nested(self) -> None:
        """For calls that would move the store under the one that a signal handler has broken into."""
        if self.lock._is_owned():  # as ``is_held``, without the call that every add would pay for
            raise StateError(f"a signal handler broke into a call on {self.root}, and can only read, commit or close")

    @contextmanager
    def converting(self) -> Iterator[None]:
        """Marks the part of an add that runs the caller's code, and so holds no lock, for ``close`` to see."""
        self._converting.append(thread := threading.get_ident())
        try:
            yield
        finally:
            self._converting.remove(thread)

    def define(self, schema: Schema, first_id: int = 0, chosen: choices.Choices | None = None, added: Any = ()) -> None:
        """Give a store its fields, unless it has them, or has had others ``added`` meanwhile.

        The codecs are those of its settings unless ``chosen``.
        """
        chosen = choices.resolve(schema, self.state.settings.codecs) if chosen is None else chosen
        choices.require(chosen)
        arrays = sizing.new_arrays(schema, self.state.capacity, first_id, chosen)
        commit = replace(self.state, group=manifest.new_group(), schema=schema, arrays=arrays)
        manifest.check_description(commit)
        self.refuse_nested()
        with self.lock, opening.within_memory(self.root, commit):
            committer = self.writable()
            if self.appender is None and self.state.added == added:
                (contents := Contents(self.root, commit)).plan_load({}, commit)()
                scratch = committer.output.scratch
                committer.worker.submit(partial(folder.make_group, self.root, commit.group, list(arrays), scratch))
                self.contents, self.appender = contents, Appender(contents, committer)

    def append(self, schema: Schema, values: list[Any], count: int, envs: Any, firsts: Any, priorities: Any) -> Any:
        """As ``Appender.append``, or None if the values are for an earlier ``schema`` than the store's.

        Steps get their ``priorities`` even if the call is interrupted.
        """
        self.refuse_nested()
        with self.lock:
            appender, committer = self.appender, self.committer
            if appender is None or committer is None or committer.worker.error is not None:
                self.writable()
            if appender is None or appender.schema is not schema:
                return None
            if priorities is None:
                return appender.append(values, count, envs, firsts)
            with self.contents.priorities.given(priorities):  # type: ignore[union-attr]
                return appender.append(values, count, envs, firsts)

    def change(self, edit: Callable[[], None], ids: np.ndarray | None) -> None:
        """Under the lock, make an edit that can be repeated, to these steps or to any.

        A signal handler's commit finishes it first, so every commit has all of it or none.
        """

        def make() -> None:
            self._unfinished = edit
            self.recent_edits.note(ids)
            edit()
            self._unfinished = None

        repeat_if_interrupted(make)

    def reshape(self, schema: Schema, new: Fills) -> None:
        """Under the lock, go over to a schema with the ``new`` fields."""
        change, appender = self.contents.plan_reshape(schema, new), self.appender
        assert appender is not None

        def edit() -> None:
            change()
            appender.follow_schema()

        self.change(edit, None)

    def running_episodes(self, *, since_opening: bool = False) -> np.ndarray:
        """Those that a later step may continue. With ``since_opening``, only those that it continues by default."""
        envs = self.appender.envs if self.appender else np.empty((0, 4), np.int64)
        return envs[envs[:, 3] == RUNNING if since_opening else envs[:, 3] != UNSEEN, 1]

    def _current(self) -> Manifest:
        self._saved_generator = dict(self.rng.bit_generator.state)
        return replace(self.state, generator=self._saved_generator)

    def _queue_commit(self, committer: Committer, then: Then, *, nested: bool, whole: bool) -> Task:
        def capture() -> Task:
            if self._unfinished is not None:
                self._unfinished()
            if self.appender is not None and not nested:  # so that the commit frees all that it can
                clear_backlogs(self)
                self.appender.flush()
                for holder in self.contents.holders if whole else ():
                    holder.prune(self.running_episodes())
            return committer.commit(self._current, self.contents, then, nested=nested, whole=whole)

        return committer.worker.reserve.run(capture)

    def _prepare_commit(self) -> None:
        with suppress(MMReplayError, MemoryError):  # The commit meets the same error.
            clear_backlogs(self)

    def commit(self, meta: dict[str, Any] | None = None, then: Then = None, *, whole: bool = False) -> None:
        """A ``whole`` commit leaves no patches, as that of ``close`` does."""
        nested = is_held(self.lock)
        if threading.current_thread().name in _WAITED_FOR:
            raise StateError("a finalizer that runs on a writer's own thread cannot wait for a commit")
        if not nested:
            self._prepare_commit()
        with self.lock:
            committer = self.writable()
            if meta is not None:
                self.state = replace(self.state, meta=meta, meta_id=self.contents.steps.stop)
            task = self._queue_commit(committer, then, nested=nested, whole=whole)
        task.wait()
        committer.check()

    def note(self, notes: Mapping[str, Any]) -> None:
        """Have the next commit keep some of an integration's own state: see ``manifest.NOTES``."""
        with self.lock:
            self.state = replace(self.state, notes={**self.state.notes, **notes})

    def _queue_unasked_commit(self, wanted: Callable[[Committer], bool], *, whole: bool) -> Task | None:
        """For a commit that nobody asked for, whose failure the next call reports."""
        committer = self.committer
        if committer is None or self.closed or committer.worker.error is not None:
            return None
        try:
            return self._queue_commit(committer, None, nested=False, whole=whole) if wanted(committer) else None
        except Exception as error:
            committer.fail(error)
            return None

    def _has_changes(self, committer: Committer) -> bool:
        return committer.has_changes(self.contents) or self.rng.bit_generator.state != self._saved_generator

    def _tick(self, interval: float) -> None:
        while True:
            with suppress(Empty):
                return self._stop_timer.get(timeout=interval)
            self._prepare_commit()
            with self.timer_lock, self.lock:
                task = self._queue_unasked_commit(self._has_changes, whole=False)
            if task is not None:
                task.wait()

    def refresh(self) -> None:
        """The new commit is read with no lock held. If another thread moves the store meanwhile, it starts again."""
        self.refuse_nested()
        while self.readable() and self.committer is None:
            contents, now = self.contents, self.contents.commit
            newest, move = opening.plan_latest(self.root, contents)
            with self.lock:
                if self.readable() is contents and contents.commit is now:
                    return repeat_if_interrupted(partial(self._move, newest, move))

    def _move(self, contents: Contents, move: Callable[[], None] | None) -> None:
        """New rows overwrite evicted ones, so once this has begun, the only way is forward."""
        if move is not None:
            move()
        if contents is not self.contents:
            self.contents.plans.clear()  # They refer back to the old contents, whose maps should go at once.
        if contents.commit is not self.state and {manifest.EDITS, DROPS} & contents.commit.features():
            self.recent_edits.note(None)
        self.contents, self.state = contents, contents.commit

    def _stop_writing(self) -> None:
        self._stop_timer.put(None)
        self.cleaner.stop()
        if self.committer is not None:
            self.committer.stop()
        if self._claim is not None:
            self._claim.release()
        self.committer = self.appender = None

    def close(self, *, commit: bool = True) -> None:
        """If this is interrupted, calling it again finishes the job."""
        if self.committer is not None and self.committer.is_inherited():
            self.after_fork()
        if threading.current_thread().name in (*_WAITED_FOR, "mmreplay timer", "mmreplay cleaner"):
            return close_elsewhere(partial(self.close, commit=commit))  # The collector brought us here.
        if is_held(self.lock) or threading.get_ident() in self._converting:
            # The call that was broken into may go on, so the rest is left to the exit.
            return self.commit() if commit and self.committer and not self.closed else None
        with self.lock:
            committer = self.committer
            if (task := self._queue_unasked_commit(lambda _: commit, whole=True)) is not None:
                task.wait()
            self.closed, self.appender = self.closed or "is closed", None
            self._stop_writing()
            self.contents.release()
            if committer is not None and not committer.failure_reported:
                committer.check()

    def after_fork(self) -> None:
        """A child is a reader of what the parent held, uncommitted steps included."""
        if not self.lock.acquire(blocking=False):
            self.closed = "was in use by another thread when this process was forked"
        self.lock = interruptions.new_lock()
        if self.committer is not None:
            self.state = replace(self.state, lineage=self.lineage)
            self._inherited = self.contents.is_private = True
            self.cleaner = Cleaner()
            self._stop_timer, self._claim, self.committer, self.appender = SimpleQueue(), None, None, None


def close_elsewhere(close: Callable[[], None]) -> None:
    threading.Thread(target=close, name="mmreplay closer", daemon=False).start()


def writer(root: Path, asked: Manifest | None, commit_interval: float | None, *, resume: bool = True) -> Store:
    claim, contents = opening.open_locked(root, asked, resume=resume)
    try:
        return Store(contents, claim, commit_interval)
    except BaseException:
        claim.release()
        raise
