"""The write side of an open store: the feeds from its table to the disk, and the commit."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from mmreplay import limits
from mmreplay.errors import ArgumentError, StorageError
from mmreplay.index.steps import ALARM, ROOM
from mmreplay.storage import folder, fs, geometry, layout
from mmreplay.storage.array_writer import ArrayWriter
from mmreplay.storage.manifest import Manifest
from mmreplay.storage.shard import StoredArray
from mmreplay.storage.worker import Task, Worker
from mmreplay.store.append import Appender
from mmreplay.store.feeds import ColumnFeed, HeapFeed, Tail
from mmreplay.store.table import Table


class Intake:
    """Everything that adding steps to one table takes."""

    def __init__(self, table: Table, writer: Writer) -> None:
        assert table.schema is not None
        self._table, self._writer = table, writer
        self._per_step = {array.name for array in geometry.arrays(table.schema) if array.per_step}
        rows = table.commit.arrays[table.column_names[0]].spec.chunk_rows
        columns = [self._array_writer(name, rows) for name in table.column_names]
        self._columns = ColumnFeed(table.steps.ring, columns, writer.worker)
        mapped = [leaf for leaf in table.schema.stored if leaf.heap in table.heaps]
        self._feeds = {leaf.heap: HeapFeed(table, leaf, self._array_writer, writer.worker) for leaf in mapped}
        lanes = {name: feed.lane for name, feed in self._feeds.items()}
        self.appender = Appender(table, table.schema, lanes, self.make_room)

    def _array_writer(self, name: str, piece_rows: int) -> ArrayWriter:
        """A stored array goes on from its last whole piece. A new one starts with a shard, whatever its first row."""
        stored = self._table.commit.arrays[name]
        final = layout.round_down(stored.stop, piece_rows if stored.stamps else stored.spec.shard_rows)
        return ArrayWriter(self._table.home, self._writer.scratch, self._writer.opening, stored, final)

    def make_room(self) -> None:
        steps, columns = self._table.steps, self._columns
        self._writer.check()
        if steps.stop >= limits.ID:
            raise ArgumentError(f"the store has issued the limit of {limits.ID:,} ids")
        if columns.queued < steps.start == steps.stop:  # A first id above zero: the rows before it are zeros.
            steps.ring.reserve(columns.queued, columns.queued, steps.stop)
        columns.flush(steps.start, steps.stop)
        room = columns.queued + columns.chunk_rows
        steps.ring.reserve(min(steps.start, columns.queued), steps.stop, room)
        steps.counters[ROOM], steps.counters[ALARM] = room, 1
        for feed in self._feeds.values():
            feed.tend()

    def tails(self) -> list[Tail]:
        """Changes nothing, and is right at any point of an add: a signal handler may be the caller."""
        steps = self._table.steps
        tails = self._columns.tails(steps.start, steps.stop)
        for writer, rows, start, stop in (tail for feed in self._feeds.values() for tail in feed.tails()):
            ahead = stop - steps.stop if writer.spec.name in self._per_step else 0  # a row whose step is not yet in
            tails.append((writer, rows[: len(rows) - ahead], start, stop - ahead))
        return tails


class Writer:
    """Commits are captured on the caller's thread, under the store's lock, and written on the worker's."""

    def __init__(self, root: Path, commit: Manifest) -> None:
        self.root, self.opening = root, secrets.token_hex(8)
        self.scratch = root / layout.SCRATCH / f"{fs.TEMPORARY}{self.opening}"  # The next writer removes it.
        fs.make_dir(self.scratch)
        self.durable = commit  # belongs to the worker
        self.failure_reported = self._cleared = False
        self._queued_stop = commit.stop
        self._queued_priorities = 0 if commit.priorities else -1
        self.worker = Worker("mmreplay writer")

    def check(self) -> None:
        """Raise the error that stopped the worker, if one did."""
        error = self.worker.error
        if error is not None:
            self.failure_reported = True
            reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            number, state = getattr(error, "errno", None), "is whole at its last commit"
            if not (self._cleared or os.path.isdir(self.scratch)):
                state = "was moved, removed or taken over while it was open"
            message = f"{reason}. This writer accepts nothing more; {self.root} {state}"
            raise (StorageError(number, message) if number else StorageError(message)) from error

    def stop(self) -> None:
        self.worker.stop()
        self._cleared = self._cleared or os.path.isdir(self.scratch)
        with suppress(StorageError):  # Nothing depends on it, and the next writer tries again.
            fs.remove(self.scratch)

    def commit(
        self, state: Manifest, table: Table, intake: Intake | None, then: Callable[[Manifest], None] | None
    ) -> Task:
        """Queue a commit of the table, with the settings, generator and meta of ``state``. ``then`` runs after it,
        before anything else is written."""
        steps, priorities = table.steps, table.priorities
        tails, values, changes = None, None, self._queued_priorities
        if intake is not None and steps.stop > steps.start:
            state = replace(state, group=table.commit.group, schema=table.schema, start=steps.start, stop=steps.stop)
            if steps.stop != self._queued_stop:
                tails = intake.tails()
            if priorities is not None:
                priorities.catch_up()
                state, changes = replace(state, top_priority=priorities.top), priorities.changes
                if changes != self._queued_priorities:
                    values = priorities.in_order()
        size = sum(tail[1].nbytes for tail in tails or ()) + (0 if values is None else values.nbytes)
        task = self.worker.submit(partial(self._write, state, tails, values, then), size)
        self._queued_stop, self._queued_priorities = state.stop, changes
        return task

    def doubt_priorities(self) -> None:
        """Have the next commit save them: the last may have caught them in the middle of a change."""
        self._queued_priorities = -1

    def _write(
        self,
        state: Manifest,
        tails: list[Tail] | None,
        values: np.ndarray | None,
        then: Callable[[Manifest], None] | None,
    ) -> None:
        before, arrays = self.durable, dict(self.durable.arrays)
        for writer, rows, start, stop in tails or ():
            writer.write_tail(rows[len(rows) - (stop - writer.final) :])  # It may have had the first of them.
            arrays[writer.spec.name] = writer.publish(start, stop)
        priorities = before.priorities if values is None else self._write_priorities(state, values)
        commit = replace(state, commit=before.commit + 1, arrays=arrays, priorities=priorities)
        folder.switch(self.root, commit, self.scratch)
        self.durable = commit
        for writer, _, start, _ in tails or ():
            writer.delete_before(start)
        if before.priorities is not None and values is not None:
            fs.remove(self.root / before.group / before.priorities.spec.name)
        if then is not None:
            then(commit)

    def _write_priorities(self, state: Manifest, values: np.ndarray) -> StoredArray:
        home, spec = state.home(self.root), geometry.priorities_spec(f"priorities_{secrets.token_hex(4)}", len(values))
        fs.make_dir(home.group / spec.name)
        writer = ArrayWriter(home, self.scratch, self.opening, StoredArray(spec), 0)
        writer.write_tail(values)
        stored = writer.publish(0, len(values))
        fs.sync_dir(home.group)
        return stored
