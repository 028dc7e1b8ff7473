"""How a saved model or buffer finds its store again, even if the run's folder has been copied or moved.

SB3 tells a buffer nothing about the file that it is saved to, or about its model. Both are read off the call stack.
"""

from __future__ import annotations

import os
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from stable_baselines3.common import save_util
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

import mmreplay
from mmreplay.disk import fs
from mmreplay.store import as_root, manifest

_ATTRIBUTE = "_mmreplay_store"  # of a model


def _local(function: Callable[..., Any], name: str) -> Any:
    """A variable of the innermost call of this function that is under way, or None."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get(name)


def _file(function: Callable[..., Any], name: str) -> Path | None:
    """The path that such a variable holds, or that of the open file in it."""
    found = _local(function, name)
    path = found if isinstance(found, str | os.PathLike) else getattr(found, "name", None)
    return Path(os.path.realpath(path)) if isinstance(path, str | os.PathLike) else None


def file_being_saved() -> Path | None:
    return _file(save_util.save_to_pkl, "file") or _file(save_util.save_to_zip_file, "file")


def file_being_loaded() -> Path | None:
    return _file(save_util.load_from_pkl, "file") or _file(save_util.load_from_zip_file, "file")


def stored_at(root: Path) -> manifest.Manifest | None:
    return manifest.read(root) if manifest.is_store(root) else None


class Whereabouts(NamedTuple):
    """Where a store was when a file that refers to it was saved. It is pickled as a plain tuple."""

    root: str
    store_id: str | None
    folder: str | None  # of that file

    @classmethod
    def of(cls, root: Path) -> Whereabouts:
        stored = stored_at(root)
        file = file_being_saved()
        store_id = None if stored is None else stored.store_id
        folder = None if file is None else os.fspath(file.parent)
        return cls(os.fspath(root), store_id, folder)

    def now(self) -> Path:
        """Where to look for the store, given the file that is being loaded."""
        root = Path(self.root)
        file = file_being_loaded()
        if file is None or self.folder is None:
            return root
        old = Path(self.folder)
        new = file.parent
        beside = as_root(os.path.normpath(new / os.path.relpath(root, old)))
        with suppress(mmreplay.MMReplayError):
            if self.store_id is not None and manifest.read(beside).store_id == self.store_id:
                return beside
        while old.name and old.name == new.name:  # up to the folder that was moved
            old, new = old.parent, new.parent
        was_inside = root.is_relative_to(old) and not new.is_relative_to(old)
        return new / root.relative_to(old) if was_inside else root


class Bookmark:
    """Kept on a model, and so saved with it: ``model.save`` leaves the buffer out. Saved files name this class."""

    def __init__(self, asked: str, root: Path) -> None:
        self.asked = asked  # the ``path`` that the model has
        self.root = root  # the store that this has come to mean
        self.had_store = False  # whether there was one when the model was saved
        self.moved = False  # whether the model's folder has been copied or moved since

    def __getstate__(self) -> tuple[Any, ...]:
        return self.asked, *Whereabouts.of(self.root)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.asked, *whereabouts = state
        saved = Whereabouts(*whereabouts)
        self.root = saved.now()
        self.had_store = saved.store_id is not None
        self.moved = self.root != Path(saved.root)


def bookmark_for(path: Any) -> Bookmark:
    """That of the model which is building a buffer at ``path``. A loaded model has one, unless given another path."""
    root = as_root(path)
    model = _local(OffPolicyAlgorithm._setup_model, "self")
    bookmark = getattr(model, _ATTRIBUTE, None)
    if not isinstance(bookmark, Bookmark) or bookmark.asked != os.fspath(path):
        bookmark = Bookmark(os.fspath(path), root)
    elif not bookmark.moved and not manifest.is_store(bookmark.root):  # A relative path may lead to it from here.
        bookmark.root = root
    if model is not None:
        setattr(model, _ATTRIBUTE, bookmark)
    return bookmark


def follow(root: Path) -> None:
    """Have the model that is loading a buffer refer to this store from now on."""
    bookmark = getattr(_local(OffPolicyAlgorithm.load_replay_buffer, "self"), _ATTRIBUTE, None)
    if isinstance(bookmark, Bookmark):
        bookmark.root = root


def snapshot_of(file: Path) -> Path:
    return file.with_name(f"{file.name.removesuffix('.pkl')}.snapshot")


def take_snapshot(buffer: mmreplay.ReplayBuffer, target: Path) -> None:
    """One that is there already belonged to the file that SB3 is overwriting."""
    if target == buffer.path:  # The buffer was loaded from this file, and has not been added to.
        return
    if manifest.is_store(target):
        old = target.with_name(f".{target.name[:48]}.{fs.TEMPORARY}{secrets.token_hex(4)}")
        fs.rename(target, old)  # So that a kill leaves no half of a store under its name.
        fs.remove(old)
    buffer.snapshot(target)
