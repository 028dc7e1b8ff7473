"""The life of an open store: its lock, its timed commits, closing, and what a fork does to it."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from mmreplay import checks, limits
from mmreplay.errors import StateError
from mmreplay.index.steps import START, STOP
from mmreplay.schema import Schema
from mmreplay.storage import folder, geometry, manifest
from mmreplay.storage.heap import HEAD
from mmreplay.storage.lock import WriterLock
from mmreplay.storage.manifest import Manifest
from mmreplay.storage.shard import StoredArray
from mmreplay.storage.worker import Task
from mmreplay.store import opening
from mmreplay.store.advice import Adviser
from mmreplay.store.table import Table
from mmreplay.store.writer import Intake, Writer


class Store:
    """``lock`` guards every attribute. The worker thread never takes it, so its holder may wait for the worker."""

    def __init__(self, table: Table, claim: WriterLock | None = None, commit_interval: float | None = None) -> None:
        self.root, self.table = table.root, table
        self.state = table.commit  # the settings and meta for the next commit
        self.lock = threading.RLock()
        self.rng = checks.generator(0)
        self.rng.bit_generator.state = self.state.generator
        self.closed = False
        self.writer: Writer | None = None
        self.intake: Intake | None = None
        self.adviser = Adviser(table.steps.stop)
        self._claim, self._inherited = claim, False
        self._timer: threading.Thread | None = None
        self._stop_timer: SimpleQueue[None] = SimpleQueue()  # An interrupt can break an Event.
        self._committed: tuple[Any, ...] = ()
        if claim is not None:
            self._start_writing(commit_interval)
        _stores.add(self)

    def _start_writing(self, commit_interval: float | None) -> None:
        try:
            self.writer = Writer(self.root, self.state)
            if self.table.schema is not None:
                with opening.within_memory(self.root, self.state):
                    self.intake = Intake(self.table, self.writer)
            if commit_interval is not None:
                self._timer = threading.Thread(
                    target=self._tick, args=[commit_interval], name="mmreplay timer", daemon=True
                )
                self._timer.start()
            _close_at_process_exit(self)
        except BaseException:
            self._stop_writing()
            raise

    def readable(self) -> Table:
        if self.closed:
            raise StateError(f"{self.root} is closed. Open it again")
        return self.table

    def writable(self) -> Writer:
        self.readable()
        if self.writer is None:
            how = "A forked process can only read" if self._inherited else 'Open it with mode="r+" to change it'
            raise StateError(f"{self.root} is open for reading. {how}")
        self.writer.check()
        return self.writer

    def define(
        self, schema: Schema, frames: Mapping[str, np.ndarray], *, first_id: int = 0, archive: bool = False
    ) -> None:
        """Give an empty store its fields. ``frames`` has a typical row of each mapped array."""
        writer, per_step = self.writable(), {array.name for array in geometry.arrays(schema) if array.per_step}
        arrays = {}
        for spec in geometry.plan(schema, self.state.capacity, frames, archive=archive):
            first_row = first_id if spec.name in per_step else 0
            arrays[spec.name] = StoredArray(spec, first_row, first_row)
        commit = replace(self.state, group=manifest.new_group(), schema=schema, arrays=arrays)
        manifest.check_description(commit)
        with opening.within_memory(self.root, commit):
            table = Table(self.root, commit)
        table.steps.counters[START] = table.steps.counters[STOP] = first_id
        for name, heap in table.heaps.items():
            heap.evict(arrays[name].start)
            heap.numbers[HEAD] = arrays[name].stop
        writer.worker.submit(partial(folder.make_group, self.root, commit.group, list(arrays), writer.scratch))
        self.table, self.intake = table, Intake(table, writer)

    def _progress(self) -> tuple[Any, ...]:
        priorities = self.table.priorities
        if priorities is not None:
            priorities.catch_up()
        return self.table.steps.stop, priorities and priorities.changes, self.rng.bit_generator.state

    def _queue_commit(
        self, writer: Writer, then: Callable[[Manifest], None] | None = None, *, nested: bool = False
    ) -> Task:
        if self.intake is not None and not nested and self.table.steps.stop < limits.ID:
            self.intake.make_room()  # so that the commit frees all that it can
        state = replace(self.state, generator=dict(self.rng.bit_generator.state))
        task = writer.commit(state, self.table, self.intake, then)
        self._committed = () if nested else self._progress()
        if nested:
            writer.doubt_priorities()
        return task

    def _is_nested(self) -> bool:
        """Whether a signal handler has broken into another call on this store, whose state must not move under it."""
        return self.lock._is_owned()  # type: ignore[attr-defined]

    def commit(self, meta: dict[str, Any] | None = None, then: Callable[[Manifest], None] | None = None) -> None:
        nested = self._is_nested()
        with self.lock:
            writer = self.writable()
            if meta is not None:
                self.state = replace(self.state, meta=meta, meta_id=self.table.steps.stop)
            task = self._queue_commit(writer, then, nested=nested)
        task.wait()
        writer.check()

    def _tick(self, interval: float) -> None:
        while True:
            with suppress(Empty):
                return self._stop_timer.get(timeout=interval)
            with self.lock:
                writer = self.writer
                if self.closed or writer is None or writer.worker.error is not None:
                    return
                try:
                    task = self._queue_commit(writer) if self._progress() != self._committed else None
                except Exception as error:
                    writer.worker.error = writer.worker.error or error
                    writer.failure_reported = False
                    return
            if task is not None:
                task.wait()

    def refresh(self) -> None:
        with self.lock:
            table = self.readable()
            if self.writer is None:
                table.settle()
                self.table = opening.latest(self.root, table)
                self.state = self.table.commit

    def _stop_writing(self) -> None:
        self._stop_timer.put(None)
        if self.writer is not None:
            self.writer.stop()
        if self._claim is not None:
            self._claim.release()
        self.writer = self.intake = None

    def close(self, *, commit: bool = True) -> None:
        """If this is interrupted, calling it again finishes the job."""
        if self._is_nested():  # The call that was broken into may go on, so the rest is left to the exit.
            if self.writer is not None and commit and not self.closed:
                self.commit()
            return
        with self.lock:
            writer = self.writer
            if writer is not None and writer.worker.error is None and commit and not self.closed:
                try:
                    self._queue_commit(writer).wait()
                except Exception as error:
                    writer.worker.error = writer.worker.error or error
                    writer.failure_reported = False
            self.table.settle()
            self.closed, self.intake = True, None
            self._stop_writing()
            for heap in self.table.heaps.values():
                heap.release()
            self.table.outputs.clear()
            if writer is not None and not writer.failure_reported:
                writer.check()

    def abandon(self) -> None:
        """Close a store that nothing refers to. The collector can call this on the store's own threads."""
        own = (self._timer, self.writer.worker.thread if self.writer else None)
        if threading.current_thread() in own:
            threading.Thread(target=self.close, name="mmreplay closer").start()
        else:
            self.close()

    def _become_child(self) -> None:
        if self.writer is not None:
            self.writer = self.intake = self._claim = self._timer = None
            self._inherited = self.table.is_private = True
            self._stop_timer = SimpleQueue()


def _close_if_alive(reference: weakref.ref[Store]) -> None:
    if (store := reference()) is not None:
        store.close()


def _close_at_process_exit(store: Store) -> None:
    """A process that ``multiprocessing`` forked ends without running ``atexit``, but it runs that module's hooks."""
    if "multiprocessing.util" in sys.modules and sys.modules["multiprocessing"].parent_process() is not None:
        sys.modules["multiprocessing.util"].Finalize(store, _close_if_alive, [weakref.ref(store)], exitpriority=-200)


def reader(root: Path) -> Store:
    return Store(opening.latest(root))


def writer(root: Path, asked: Manifest | None, commit_interval: float | None, *, resume: bool = True) -> Store:
    claim, table = opening.claim(root, asked, resume=resume)
    try:
        return Store(table, claim, commit_interval)
    except BaseException:
        claim.release()
        raise


_stores: weakref.WeakSet[Store] = weakref.WeakSet()
_fork_lock = threading.Lock()
_forking: list[Store] = []


def _before_fork() -> None:
    """A child must not inherit a store in the middle of a call."""
    _fork_lock.acquire()
    for store in list(_stores):
        store.lock.acquire()
        _forking.append(store)
        store.table.settle()


def _after_fork(*, child: bool) -> None:
    while _forking:
        store = _forking.pop()
        if child:
            store._become_child()
        store.lock.release()
    _fork_lock.release()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=partial(_after_fork, child=False),
    after_in_child=partial(_after_fork, child=True),
)
