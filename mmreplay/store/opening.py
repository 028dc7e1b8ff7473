"""Getting from a path to loaded contents: for a reader, for the writer of an existing store, or for a new one."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmreplay.disk import WriterLock, fs
from mmreplay.errors import ArgumentError, DamageError, NoMemoryError, StoreExistsError
from mmreplay.fields import choices
from mmreplay.store import folder, manifest
from mmreplay.store.contents import Contents
from mmreplay.store.manifest import Manifest

StrPath = str | os.PathLike[str]
_TRIES = 200


def as_root(path: Any) -> Path:
    """An absolute path, so that a later change of directory does not matter."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ArgumentError(f"path: got {path!r}, expected the path of a folder")
    if "://" in text:
        raise ArgumentError(f"path: got the URL {text!r}, expected a folder on a mounted file system")
    with fs.reporting("find", Path(text)):
        root = Path(os.path.realpath(os.path.expanduser(text)))
        root.exists()  # Raises for a name that is too long, or a folder that may not be entered.
    return root


@contextmanager
def within_memory(root: Path, commit: Manifest) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise NoMemoryError(
            f"there is not enough memory for the index of {root}: {commit.stop - commit.start:,} steps, "
            f"with a capacity of {commit.capacity:,}"
        ) from None


def load(root: Path, commit: Manifest) -> Contents:
    with within_memory(root, commit):
        (contents := Contents(root, commit)).plan_load({}, commit)()
    for holder in contents.holders:
        holder.check_files()
    return contents


def plan_latest(root: Path, held: Contents | None = None) -> tuple[Contents, Callable[[], None] | None]:
    """Contents for the newest commit: the ``held`` ones where that can be done, with what is left to do under the lock.

    If a writer deletes the commit's files meanwhile, this starts again with the next.
    """
    commit, tries = manifest.read(root), 0
    while True:
        try:
            if held is None or not held.leads_to(commit):
                return load(root, commit), None
            with within_memory(root, commit):
                return held, None if commit.commit == held.commit.commit else held.plan_load(held.commit.arrays, commit)
        except DamageError:
            tried, commit, tries = commit, manifest.read(root), tries + 1
            if (tried.group, tried.commit) == (commit.group, commit.commit) or tries == _TRIES:
                raise


def latest(root: Path) -> Contents:
    return plan_latest(root)[0]


def _reconciled(root: Path, stored: Manifest, asked: Manifest) -> Manifest:
    """The stored commit with the caller's settings, unless they contradict it."""
    if stored.schema is None:
        settings = replace(asked.settings, codecs=asked.settings.codecs or stored.settings.codecs)
        return replace(stored, capacity=asked.capacity, unlimited=asked.unlimited, settings=settings, alpha=asked.alpha)
    if asked.capacity < stored.capacity:
        has = "None" if stored.unlimited else f"{stored.capacity:,}"
        raise ArgumentError(
            f"capacity: got {asked.capacity:,}, but the store has {has}, and opening never drops steps. "
            f"To keep only the newest, run: mmreplay compact {root} --capacity {asked.capacity}"
        )
    if asked.alpha is None and stored.alpha is not None:
        raise ArgumentError(f"alpha: got None, but the store is prioritized. Pass alpha={stored.alpha}")
    schema = asked.settings.reconcile(stored.schema)
    choices.check_resumed(schema, stored.arrays, asked.settings.codecs)
    settings = replace(stored.settings, codecs=choices.combined(stored.settings.codecs, asked.settings.codecs))
    resumed = replace(stored, schema=schema, settings=settings)
    return replace(resumed, capacity=asked.capacity, unlimited=asked.unlimited, alpha=asked.alpha)


def _stored(root: Path, resume: bool) -> Manifest:
    if not resume:
        raise StoreExistsError(f"{root} already holds a store, and resume=False. Choose another path, or remove it")
    return manifest.read(root)


def open_locked(root: Path, asked: Manifest | None, *, resume: bool = True) -> tuple[WriterLock, Contents]:
    """Lock a store and recover it. With ``asked``, check its settings, or create it if there is none."""
    for thread in threading.enumerate():  # A buffer that was just dropped may still be letting go of this store.
        if thread.name == "mmreplay closer" and thread.is_alive() and thread is not threading.current_thread():
            thread.join()
    if asked is not None:
        manifest.check_description(asked)
        choices.require(asked.settings.codecs)
    if asked is not None and not manifest.is_store(root):
        folder.check_vacant(root)
        fs.make_path(root)
    else:
        _stored(root, resume)  # Refuse what cannot be opened before leaving a lock file in it.
    lock = WriterLock(root)
    try:
        folder.clear_scratch(root)
        if asked is not None and not manifest.is_store(root):
            contents = load(root, asked)
            folder.prepare_scratch(root)
            folder.switch(root, asked)
            return lock, contents
        stored = _stored(root, resume)
        # Loading comes first: recovery deletes, so it must not run on a manifest that does not fit the files.
        contents = load(root, stored if asked is None else _reconciled(root, stored, asked))
        folder.recover(root, stored)
        return lock, contents
    except BaseException:
        lock.release()
        raise
