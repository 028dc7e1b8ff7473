"""Copying steps into a new store, through the same path that adds them, so that frames are shared and grouped anew."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmreplay.index.steps import ENV, EPISODE, PREV, ROOM, T
from mmreplay.sampling.reading import read_now
from mmreplay.schema import FRAMES, ROWS, Schema
from mmreplay.storage import manifest
from mmreplay.storage.manifest import Manifest
from mmreplay.store import store
from mmreplay.store.table import Table

_PIECE_BYTES = 16 << 20
_PIECE_STEPS = 1 << 14


def pieces(schema: Schema, start: int, stop: int) -> Iterator[np.ndarray]:
    """The ids [start, stop), in arrays whose steps take a bounded amount of memory."""
    size = int(np.clip(_PIECE_BYTES // max(1, sum(leaf.nbytes for leaf in schema.leaves)), 1, _PIECE_STEPS))
    return (np.arange(at, min(at + size, stop)) for at in range(start, stop, size))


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

    def read(self, table: Table, ids: np.ndarray) -> list[np.ndarray]:
        assert self._schema is not None and table.schema is not None
        return read_now(table, tuple(table.schema.by_path[leaf.path] for leaf in self._schema.leaves), ids)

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
        target.close(commit=False)
