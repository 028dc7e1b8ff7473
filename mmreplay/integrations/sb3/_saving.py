"""How a saved model or buffer finds its store again, even if the run's folder has been copied or moved.

SB3 tells a buffer nothing about the file that it is saved to, or about its model. Both are read off the call stack.
"""

from __future__ import annotations

import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from stable_baselines3.common import save_util
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

import mmreplay
from mmreplay.disk import fs
from mmreplay.errors import ArgumentError
from mmreplay.store import as_root, manifest

_ATTRIBUTE = "_mmreplay_store"  # of a model


def _calls() -> Iterator[FrameType]:
    """Those that are under way, the innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _local(function: Callable[..., Any], name: str) -> Any:
    """A variable of the innermost call of this function that is under way, or None."""
    for frame in _calls():
        if frame.f_code is function.__code__:
            return frame.f_locals.get(name)
    return None


def _model_in(method: str) -> OffPolicyAlgorithm | None:
    """The model whose method of this name is under way. It goes by name, since SBX and others override SB3's."""
    for frame in _calls():
        if frame.f_code.co_name == method:
            model = frame.f_locals.get("self")
            if isinstance(model, OffPolicyAlgorithm):
                return model
    return None


def _model_building(path: Any) -> OffPolicyAlgorithm | None:
    """The model that is building its ``replay_buffer`` at ``path``, and not a second one, as for demonstrations."""
    model = _local(OffPolicyAlgorithm._setup_model, "self")
    if model is not None:
        return model
    model = _model_in("_setup_model")
    if model is not None and model.replay_buffer_kwargs.get("path", path) == path:
        return model
    return None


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
        self.saved_id: str | None = None  # of that store when the model was saved, if there was one
        self.moved = False  # whether the model's folder has been copied or moved since

    def __getstate__(self) -> tuple[Any, ...]:
        return self.asked, *Whereabouts.of(self.root)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.asked, *whereabouts = state
        saved = Whereabouts(*whereabouts)
        self.root = saved.now()
        self.saved_id = saved.store_id
        self.moved = self.root != Path(saved.root)


def _new_root(path: Any, per_run: bool) -> Path:
    root = as_root(path)
    if not per_run:
        return root
    if manifest.is_store(root):
        raise ArgumentError(f"per_run: {root} is a store, expected a folder to put stores in. Choose another path")
    return root / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"


def bookmark_for(path: Any, per_run: bool) -> tuple[Bookmark, bool]:
    """That of the model which is building a buffer at ``path``, and whether that model has used the store before.

    A loaded model has a bookmark already, and keeps it unless it is given another path.
    """
    asked = as_root(path)
    model = _model_building(path)
    earlier = getattr(model, _ATTRIBUTE, None)
    if isinstance(earlier, Bookmark) and earlier.asked == os.fspath(path):
        if not earlier.moved and not manifest.is_store(earlier.root):  # A relative path may lead to it from here.
            earlier.root = asked / earlier.root.name if per_run else asked
        return earlier, True
    bookmark = Bookmark(os.fspath(path), _new_root(path, per_run))
    if model is None:
        return bookmark, False
    setattr(model, _ATTRIBUTE, bookmark)
    if not isinstance(earlier, Bookmark):
        return bookmark, model.num_timesteps > 0  # Version 1.0 saved models with no bookmark.
    stored = stored_at(bookmark.root)
    return bookmark, stored is not None and stored.store_id == earlier.saved_id  # The store itself has been moved.


def follow(root: Path) -> None:
    """Have the model that is loading a buffer refer to this store from now on."""
    bookmark = getattr(_model_in("load_replay_buffer"), _ATTRIBUTE, None)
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
