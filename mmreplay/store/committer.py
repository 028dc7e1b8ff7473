"""Commits: each is captured on the caller's thread, under the store's lock, and written on the worker's."""

import os
import secrets
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count

from mmreplay.disk import Checkpoint, Output, Task, Worker, fs, layout
from mmreplay.errors import StateError, StorageError
from mmreplay.fields.base import Holder
from mmreplay.store import folder
from mmreplay.store.contents import Contents
from mmreplay.store.manifest import Manifest

Then = Callable[[Manifest], None] | None  # runs on the worker after a commit, before anything else is written


class Committer:
    def __init__(self, contents: Contents) -> None:
        self._root, self._process, opening = contents.root, os.getpid(), secrets.token_hex(8)
        self._scratch = self._root / layout.SCRATCH / f"{fs.TEMPORARY}{opening}"  # The next writer removes it.
        fs.make_dir(self._scratch)
        self._durable, self._durable_turn = contents.commit, -1  # These two belong to the worker.
        self.lineage = contents.commit.lineage.continued(contents.steps.stop, opening)
        self._turns, self._first_id = count(), contents.steps.stop
        self._versions: dict[Holder, Hashable] = {}
        self._patchers: set[Holder] = set()  # those whose arrays may have patches
        self._last: Task | None = None
        self.failure_reported = self._cleared = False
        self.worker = Worker()
        self.output = Output(opening, self._scratch, self.worker, fs.Unsynced())

    def start_from(self, contents: Contents) -> None:
        """The holders are as the last commit has them."""
        saved = (h for h in contents.holders if h is not contents.priorities or "priorities" in contents.commit.arrays)
        self._versions = {holder: holder.version() for holder in saved}
        self._patchers = set(contents.holders if contents.commit.has_patches() else ())

    def is_inherited(self) -> bool:
        """Whether this is a forked child, which has no worker."""
        return os.getpid() != self._process

    def folder_was_removed(self) -> bool:
        return not (self._cleared or os.path.isdir(self._scratch))

    def fail(self, error: Exception) -> None:
        """Stop, because a commit that nobody waits for could not be captured. The next ``check`` raises it."""
        self.worker.error, self.failure_reported = self.worker.error or error, False

    def check(self) -> None:
        """Raise the error that stopped the worker, if one did."""
        if self.is_inherited():
            raise StateError(f"{self._root} is open for reading. A forked process can only read")
        if (error := self.worker.error) is not None:
            self.failure_reported = True
            reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            gone = "was moved, removed or taken over while it was open"
            state = gone if self.folder_was_removed() else "is whole at its last commit"
            message = f"{reason}. This writer accepts nothing more; {self._root} {state}"
            number = getattr(error, "errno", None)
            raise (StorageError(number, message) if number else StorageError(message)) from error

    def keep_reserve(self, contents: Contents) -> None:
        """A commit may copy the priorities and the edited columns, and then encode them."""
        step_bytes = 8 * bool(contents.priorities) + contents.columns.edited_bytes()
        self.worker.reserve.keep(2 * step_bytes * (contents.steps.stop - contents.steps.start))

    def stop(self) -> None:
        self.worker.stop()
        self.output.unsynced.abandon()
        self._cleared = not self.folder_was_removed()
        with suppress(StorageError):  # Nothing depends on it, and the next writer tries again.
            fs.remove(self._scratch)

    def has_changes(self, contents: Contents) -> bool:
        return any(self._versions.get(holder, ()) != holder.version() for holder in contents.holders)

    def commit(
        self, current: Callable[[], Manifest], contents: Contents, then: Then, *, nested: bool, whole: bool
    ) -> Task:
        """Queue a commit of the contents, with the settings, generator and meta that ``current`` gives.

        A ``nested`` commit may catch a holder in the middle of a change, so the next one saves everything again.
        A ``whole`` one leaves no patches.
        """
        turn, state, steps, versions = next(self._turns), current(), contents.steps, {}
        if steps.stop > steps.start:
            versions = {holder: holder.version() for holder in contents.holders}
            top = contents.priorities.top if contents.priorities else None
            state = replace(state, group=contents.commit.group, schema=contents.schema)
            state = replace(state, start=steps.start, stop=steps.stop, top_priority=top)
        if steps.stop > self._first_id:
            state = replace(state, lineage=self.lineage)
        busy = self._last is not None and not self._last.finished
        folded = self._patchers if whole and (busy or self._durable.has_patches()) else ()
        changed = [h for h in versions if nested or h in folded or self._versions.get(h, ()) != versions[h]]
        self._patchers.update(changed)
        parts = [part for holder in changed for part in holder.checkpoint(whole)]
        task = self.worker.submit(partial(self._write, turn, state, parts, then), sum(part.size for part in parts))
        self._last = task
        self._versions = {} if nested else versions
        return task

    def _write(self, turn: int, state: Manifest, parts: list[Checkpoint], then: Then) -> None:
        if turn > self._durable_turn:  # Otherwise a signal handler's commit overtook this one, and has all that it has.
            written = {**self._durable.arrays, **{part.key: part.write() for part in parts}}
            arrays = {key: stored for key, stored in written.items() if stored is not None}
            commit = replace(state, commit=self._durable.commit + 1, arrays=arrays)
            self.output.unsynced.sync()
            folder.switch(self._root, commit, self._scratch)
            self._durable, self._durable_turn = commit, turn
            for part in parts:
                part.clean_up()
        if then is not None:
            then(self._durable)
