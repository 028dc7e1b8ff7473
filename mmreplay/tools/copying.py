"""Copying steps into a new store, through the same path that adds them, so that frames are shared and grouped anew."""

from __future__ import annotations

import errno
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmreplay.disk import fs, layout
from mmreplay.disk.codecs import Codec
from mmreplay.disk.lock import WriterLock
from mmreplay.errors import ArgumentError, StorageError, StoreExistsError
from mmreplay.interruptions import repeat_if_interrupted
from mmreplay.kernel.interface import ENV, EPISODE, PREV, T
from mmreplay.schema import Schema
from mmreplay.store import folder, manifest, snapshots, store
from mmreplay.store.contents import Contents
from mmreplay.store.manifest import Manifest

_PIECE_BYTES = 16 << 20
_PIECE_STEPS = 1 << 14
_RESIDENT_BYTES = 64 << 20


def pieces(schema: Schema, start: int, stop: int) -> Iterator[np.ndarray]:
    """The ids [start, stop), in arrays whose steps take a bounded amount of memory."""
    size = int(np.clip(_PIECE_BYTES // max(1, schema.step_bytes), 1, _PIECE_STEPS))
    return (np.arange(at, min(at + size, stop)) for at in range(start, stop, size))


class Sweep:
    """One pass over a store. The pages that its values were read from leave the process's resident set."""

    def __init__(self) -> None:
        self._bytes = 0

    def passed(self, contents: Contents, values: list[np.ndarray]) -> list[np.ndarray]:
        self._bytes += sum(value.nbytes for value in values)
        if self._bytes >= _RESIDENT_BYTES:
            self._bytes = 0
            for holder in contents.holders:
                holder.drop_pages()
        return values


class Renumbering:
    """Gives consecutive new ids to a store's steps, which come in order. One whose predecessor did not come starts an
    episode."""

    def __init__(self, contents: Contents, first_id: int, env_shift: int = 0) -> None:
        self._steps, self._next_id, self._env_shift = contents.steps, first_id, env_shift
        self._last: dict[int, tuple[int, int, int, int]] = {}  # by environment: old id; new id, episode and t

    def __call__(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        rows = []
        columns = (self._steps.column(name, ids).tolist() for name in (ENV, T, PREV))
        for old, env, old_t, back in zip(ids.tolist(), *columns, strict=True):
            before, new_before, episode, t = self._last.get(env, (-1, 0, 0, 0))
            linked = back > 0 and before == old - back
            episode, t = (episode, t + 1) if linked and old_t else (self._next_id, 0)
            rows.append((env + self._env_shift, episode, t, (self._next_id - new_before) * linked))
            self._last[env] = old, self._next_id, episode, t
            self._next_id += 1
        return dict(zip((ENV, EPISODE, T, PREV), np.array(rows).T, strict=True))


class Copier:
    """Appends steps of other stores to an empty store, with the episodes and links that the caller gives them."""

    def __init__(self, target: store.Store, schema: Schema | None, first_id: int, codec: Codec | None) -> None:
        self._target, self._schema, self._first_id, self._codec = target, schema, first_id, codec
        self._sweep = Sweep()

    def read(self, contents: Contents, ids: np.ndarray) -> list[np.ndarray]:
        assert self._schema is not None and contents.schema is not None
        leaves = tuple(contents.schema.by_path[leaf.path] for leaf in self._schema.leaves)
        return self._sweep.passed(contents, contents.plan_read(leaves, ids)())

    def write(
        self, contents: Contents, ids: np.ndarray, values: list[np.ndarray], links: dict[str, np.ndarray]
    ) -> None:
        """``links`` has the ENV, EPISODE, T and PREV columns of the steps, in terms of the target's ids."""
        target = self._target
        if target.appender is None and self._schema is not None:
            target.define(self._schema, [v[-1, ...] for v in values], first_id=self._first_id, codec=self._codec)
        assert target.appender is not None
        mine, theirs = target.contents.priorities, contents.priorities
        with mine.given(theirs.get(ids)) if mine and theirs else nullcontext():
            target.appender.append_linked(values, links)

    def copy(self, contents: Contents, ids: np.ndarray) -> None:
        """Copy steps that keep their ids."""
        links = {name: contents.steps.column(name, ids) for name in (ENV, EPISODE, T, PREV)}
        self.write(contents, ids, self.read(contents, ids), links)

    def raise_top_priority(self, top: float | None) -> None:
        priorities = self._target.contents.priorities
        if priorities is not None and top is not None:
            priorities.catch_up()
            priorities.top = max(priorities.top or 0.0, top)


@contextmanager
def new_store(
    root: Path, like: Manifest, *, first_id: int = 0, codec: Codec | None = None, keeps_ids: bool = False
) -> Iterator[Copier]:
    """A store with the identity, settings, fields, generator and meta of ``like``, committed when the block ends."""
    empty = replace(like, group=manifest.new_group(), start=0, stop=0, schema=None, arrays={}, meta_id=None)
    target = store.writer(root, empty, None, resume=False)
    try:
        if keeps_ids:
            target.writable().lineage = like.lineage
        yield Copier(target, like.schema, first_id, codec)
        if like.meta_id is not None:
            target.state = replace(target.state, meta_id=min(like.meta_id, target.contents.steps.stop))
        target.commit()
    finally:  # No caller has this store, to finish an interrupted close and free its lock.
        repeat_if_interrupted(lambda: target.close(commit=False))


def check_apart(target: Path, source: Path) -> None:
    """Refuse an output that is its own source, or that holds it or lies in it."""
    if target == source or (target.exists() and source.exists() and target.samefile(source)):
        raise ArgumentError(f"{target} is both the source and the output. Choose another path")
    if target.is_relative_to(source):
        raise ArgumentError(f"{target} is inside the source {source}. Choose a path outside it")
    if source.is_relative_to(target):
        raise ArgumentError(f"{target} holds the source {source}. Choose another path")


@contextmanager
def _reported_as(target: Path, partial: Path) -> Iterator[None]:
    """A writer's error speaks of the folder that it was building in, which is about to be removed."""
    try:
        yield
    except StorageError as error:
        if not error.errno or os.fspath(partial) not in (error.strerror or ""):
            raise
        reason = "the disk is full" if error.errno == errno.ENOSPC else os.strerror(error.errno)
        raise StorageError(error.errno, f"cannot write {target}: {reason}. Nothing was changed") from error


@contextmanager
def replacing(root: Path, current: Manifest | None) -> Iterator[Path]:
    """A folder to build a store in, which atomically takes the place of the one at ``root``. Needs its lock."""
    folder.clear_scratch(root)
    partial = root / layout.SCRATCH / f"{fs.TEMPORARY}{secrets.token_hex(4)}"
    with folder.removed_on_error(partial):
        with _reported_as(root, partial):
            yield partial
        snapshots.install(partial, manifest.read(partial), root, current)


@contextmanager
def destination(target: Path, sources: Iterable[Path], force: bool) -> Iterator[Path]:
    """A folder to build a store in, which becomes ``target`` if the block succeeds.

    ``force`` lets it replace a store, and nothing else. Files in that folder which are not the store's stay.
    """
    for source in sources:
        check_apart(target, source)
    if not manifest.is_store(target):
        with folder.building(target) as partial, _reported_as(target, partial):
            yield partial
    elif force:
        with WriterLock(target), replacing(target, manifest.read_any(target)) as partial:
            yield partial
    else:
        raise StoreExistsError(f"{target} already holds a store. Choose another path, or replace it with --force")
