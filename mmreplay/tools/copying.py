"""Copying steps into a new store, through the same path that adds them, so that frames are shared and grouped anew."""

from __future__ import annotations

import errno
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmreplay.errors import ArgumentError, StorageError, StoreExistsError
from mmreplay.index.steps import ENV, EPISODE, PREV, ROOM, T
from mmreplay.sampling.reading import read_now
from mmreplay.schema import FRAMES, ROWS, Leaf, Schema
from mmreplay.storage import folder, fs, layout, manifest
from mmreplay.storage.lock import WriterLock
from mmreplay.storage.manifest import Manifest
from mmreplay.store import snapshots, store
from mmreplay.store.table import Table

_PIECE_BYTES = 16 << 20
_PIECE_STEPS = 1 << 14
_RESIDENT_BYTES = 64 << 20


def pieces(schema: Schema, start: int, stop: int) -> Iterator[np.ndarray]:
    """The ids [start, stop), in arrays whose steps take a bounded amount of memory."""
    size = int(np.clip(_PIECE_BYTES // max(1, sum(leaf.nbytes for leaf in schema.leaves)), 1, _PIECE_STEPS))
    return (np.arange(at, min(at + size, stop)) for at in range(start, stop, size))


class Sweep:
    """Reads for one pass over a store. The pages that it has been through leave the process's resident set."""

    def __init__(self) -> None:
        self._bytes = 0

    def read(self, table: Table, leaves: tuple[Leaf, ...], ids: np.ndarray) -> list[np.ndarray]:
        values = read_now(table, leaves, ids)
        self._bytes += sum(value.nbytes for value in values)
        if self._bytes >= _RESIDENT_BYTES:
            self._bytes = 0
            for heap in table.heaps.values():
                with heap.lock:
                    for shard in heap.shards.values():
                        shard.file.drop_pages()
        return values


class Renumbering:
    """Gives consecutive new ids to a table's steps, which come in order. One whose predecessor did not come starts an
    episode."""

    def __init__(self, table: Table, first_id: int, env_shift: int = 0) -> None:
        self._steps, self._next_id, self._env_shift = table.steps, first_id, env_shift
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
    """Appends steps of other tables to an empty store, with the episodes and links that the caller gives them."""

    def __init__(self, target: store.Store, schema: Schema | None, first_id: int, archive: bool) -> None:
        self._target, self._schema, self._first_id, self._archive = target, schema, first_id, archive
        self._sweep = Sweep()

    def read(self, table: Table, ids: np.ndarray) -> list[np.ndarray]:
        assert self._schema is not None and table.schema is not None
        return self._sweep.read(table, tuple(table.schema.by_path[leaf.path] for leaf in self._schema.leaves), ids)

    def write(self, table: Table, ids: np.ndarray, values: list[np.ndarray], links: dict[str, np.ndarray]) -> None:
        """``links`` has the ENV, EPISODE, T and PREV columns of the steps, in terms of the target's ids."""
        target, schema, count = self._target, self._schema, len(ids)
        assert schema is not None
        if target.intake is None:
            pairs = zip(schema.leaves, values, strict=True)
            frames = {leaf.heap: leaf.frames(v[-1, ...])[-1] for leaf, v in pairs if leaf.place in (FRAMES, ROWS)}
            target.define(schema, frames, first_id=self._first_id, archive=self._archive)
        assert target.intake is not None
        steps, done = target.table.steps, 0
        while done < count:
            # Columns leave for the disk when the room runs out, so each part stays within it until it is relinked.
            target.intake.make_room()
            if target.table.priorities is not None:
                target.table.priorities.catch_up()
            start = steps.stop
            part = slice(done, min(count, done + steps.counters[ROOM] - start))
            envs = links[ENV][part].astype(np.int64)
            target.intake.appender.add_many([value[part] for value in values], envs, np.ones_like(envs))
            for name in (EPISODE, T, PREV):
                steps.ring.write(start, links[name][part], name)
            if target.table.priorities is not None and table.priorities is not None:
                target.table.priorities.set_new(np.arange(start, steps.stop), table.priorities.get(ids[part]))
            done = part.stop

    def copy(self, table: Table, ids: np.ndarray) -> None:
        """Copy steps that keep their ids."""
        links = {name: table.steps.column(name, ids) for name in (ENV, EPISODE, T, PREV)}
        self.write(table, ids, self.read(table, ids), links)

    def raise_top_priority(self, top: float | None) -> None:
        priorities = self._target.table.priorities
        if priorities is not None and top is not None:
            priorities.catch_up()
            priorities.top = max(priorities.top or 0.0, top)


@contextmanager
def new_store(root: Path, like: Manifest, *, first_id: int = 0, archive: bool = False) -> Iterator[Copier]:
    """A store with the identity, settings, fields, generator and meta of ``like``, committed when the block ends."""
    empty = replace(
        like, group=manifest.new_group(), start=0, stop=0, schema=None, arrays={}, priorities=None, meta_id=None
    )
    target = store.writer(root, empty, None, resume=False)
    try:
        yield Copier(target, like.schema, first_id, archive)
        if like.meta_id is not None:
            target.state = replace(target.state, meta_id=min(like.meta_id, target.table.steps.stop))
        target.commit()
    finally:
        try:
            target.close(commit=False)
        except BaseException:  # No caller has this store, to finish an interrupted close and free its lock.
            target.close(commit=False)
            raise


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
