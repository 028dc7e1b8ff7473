"""One writer a store, held by a lock that dies with its process."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path

from mmreplay.disk import fs, layout
from mmreplay.errors import LockedError
from mmreplay.runtime import interruptions

_NOTE_BYTES = 320  # Every note is this long, so that a new one covers the last.
_held: set[WriterLock] = set()  # Keeps each alive, and so watched, for as long as its descriptor is open.


def _holder(file: Path, own_note: bytes) -> str:
    """Who holds a lock, in words."""
    note = fs.read(file, 1 << 20)[:_NOTE_BYTES].strip()
    if note == own_note:
        return f"this process ({os.getpid()})"
    return "".join(filter(str.isprintable, note.decode(errors="replace"))) or "a process that is starting"


class WriterLock:
    def __init__(self, root: Path) -> None:
        file = root / layout.SCRATCH / "lock"
        self._file = file
        fs.make_dir(file.parent)
        note = f"process {os.getpid()} on {os.uname().nodename}".encode(errors="replace")
        self._descriptor: int | None = None
        with interruptions.opening_lock:
            interruptions.watch(self, partial(WriterLock.release, inherited=True))
            self._descriptor = fs.lock(file, note.ljust(_NOTE_BYTES)[:_NOTE_BYTES])
        if self._descriptor is None:
            name = _holder(file, note)
            raise LockedError(f"{root} is held by another writer: {name}. Close it, or read with mmreplay.open(path)")
        _held.add(self)

    def release(self, *, inherited: bool = False) -> None:
        """An inherited descriptor shares its lock with the parent, so it is only closed."""
        if self._descriptor is None:
            return
        with fs.reporting("unlock", self._file):
            if not inherited:
                fs.unlock(self._descriptor)  # First, because it can be repeated after an interrupt.
            descriptor, self._descriptor = self._descriptor, None
            _held.discard(self)
            fs.close(descriptor)

    def __enter__(self) -> WriterLock:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
