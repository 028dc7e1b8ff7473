"""Winning back the room that edits and evictions leave: the old values of wide fields, and unused texts and labels."""

from __future__ import annotations

import threading
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING

import numpy as np

from mmreplay.errors import MMReplayError
from mmreplay.fields.updatable.field import UpdatableField

if TYPE_CHECKING:
    from mmreplay.store.store import Store

# A field's amplification past which the thread moves rows, and past which the caller must. The last commit's files
# stay until the next, so the disk holds up to twice that.
_EARLY, _MOST = 1.1, 1.15
_LARGE_BYTES = 32 << 20  # A smaller field is not worth a thread, or a backlog.
_MOST_HELD_BYTES = 8 << 30  # The backlog of a larger one would take too many maps.


def _move_rows(store: Store, field: UpdatableField, space_amplification: float) -> None:
    while True:
        with store.lock:
            store.writable()
            if field.space_amplification() <= space_amplification:
                return
            if not len(ids := field.next_to_move()):
                continue
            rows, decode = field.rows_of(ids), store.contents.plan_read((field.leaf,), ids)
        (values,) = store.contents.note_scanned_bytes(decode())
        with store.lock:
            store.writable()
            ids, refs = field.moved(ids, rows, values)
            store.change(partial(store.contents.columns.edit, ids, {field.column: refs}), np.empty(0, np.int64))


def clear_backlogs(store: Store) -> None:
    """Before a commit: have the rows that were held back written, a few at a time, so that other calls can go on."""
    for field in (field for field in store.contents.fields.values() if isinstance(field, UpdatableField)):
        with store.lock:
            field.backlog.stop()
        while field.backlog.lag:
            with store.lock:
                worker = store.writable().worker
                field.flush()
                written = worker.submit(lambda: None)
            written.wait()


class Cleaner:
    def __init__(self) -> None:
        self._wanted: SimpleQueue[UpdatableField | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def make_way(self, store: Store) -> None:
        """Call it before a change, with no lock held."""
        contents = store.contents
        for holder in contents.holders:
            if holder.is_overgrown():
                with store.lock:
                    store.writable()
                    holder.prune(store.running_episodes())
            elif isinstance(holder, UpdatableField) and (space_amplification := holder.space_amplification()) > _EARLY:
                size = holder.leaf.nbytes * (contents.steps.stop - contents.steps.start)
                if size >= _LARGE_BYTES and self._wanted.empty():
                    self._ask(store, holder)
                if space_amplification > _MOST:
                    if _LARGE_BYTES <= size <= _MOST_HELD_BYTES:
                        with store.lock:
                            holder.backlog.hold()
                    _move_rows(store, holder, _MOST)

    def _ask(self, store: Store, field: UpdatableField) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, args=[store], name="mmreplay cleaner", daemon=True)
            self._thread.start()
        self._wanted.put(field)

    def _run(self, store: Store) -> None:
        while (field := self._wanted.get()) is not None:
            with suppress(MMReplayError, MemoryError):  # The caller meets the same error once it has to move rows.
                _move_rows(store, field, _EARLY)

    def stop(self) -> None:
        self._wanted.put(None)
