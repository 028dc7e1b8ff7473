"""Rewriting stores whole: compacting one, or merging several."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from mmreplay import checks, limits
from mmreplay.errors import ArgumentError
from mmreplay.index.steps import ENV
from mmreplay.sampling.mixing import check_alike
from mmreplay.storage import layout
from mmreplay.storage.audit import Progress
from mmreplay.store import opening
from mmreplay.store.table import Table
from mmreplay.tools import copying

StrPath = str | os.PathLike[str]


def is_archive(table: Table) -> bool:
    return any(heap.spec.codec == layout.ZSTD for heap in table.heaps.values())


def _rewrite(table: Table, root: Path, capacity: int, archive: bool, progress: Progress | None) -> None:
    commit = table.commit
    start = max(commit.start, commit.stop - capacity)
    with copying.new_store(root, replace(commit, capacity=capacity), first_id=start, archive=archive) as copier:
        for ids in copying.pieces(table.schema, start, commit.stop) if table.schema else ():
            copier.copy(table, ids)
            if progress is not None:
                progress(int(ids[-1]) + 1 - start, commit.stop - start)
        copier.raise_top_priority(commit.top_priority)


def compact(
    path: StrPath,
    out: StrPath | None = None,
    *,
    capacity: int | None = None,
    codec: str | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> None:
    """Rewrite a store without its evicted rows, in place or as the new store ``out``. Atomic; needs the writer's lock.

    ``capacity`` keeps the newest steps that fit. ``codec`` is ``"zstd"`` for an archive, which is smaller and slower to
    sample, or ``"lz4"`` for training. Ids, episodes, priorities, the generator and meta are kept. ``force`` lets
    ``out`` replace a store.
    """
    root = opening.as_root(path)
    checks.one_of("codec", codec, "lz4", "zstd", None)
    capacity = None if capacity is None else checks.whole("capacity", capacity, 1)
    target = None if out is None else opening.as_root(out)
    lock, table = opening.claim(root, None)
    archive = is_archive(table) if codec is None else codec == "zstd"
    place = copying.replacing(root, table.commit) if target is None else copying.destination(target, [root], force)
    with lock, place as partial:
        _rewrite(table, partial, capacity or table.commit.capacity, archive, progress)


def merge(
    paths: Iterable[StrPath],
    out: StrPath,
    *,
    capacity: int | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> None:
    """Join the last commits of stores with the same fields, one after another, as the new store ``out``.

    Steps and environments are numbered anew; episodes and priorities are kept. The capacity is the sum of theirs unless
    given. The settings, generator and meta are those of the first store that has steps. ``force`` lets ``out``
    replace a store.
    """
    if isinstance(paths, str | os.PathLike) or not (roots := [opening.as_root(path) for path in paths]):
        raise ArgumentError(f"paths: got {paths!r}, expected a list of stores")
    target = opening.as_root(out)
    everything = [opening.latest(root) for root in roots]
    tables = [table for table in everything if table.schema]
    check_alike([(os.fspath(table.root), table.schema) for table in tables if table.schema])
    total = sum(table.commit.stop - table.commit.start for table in tables)
    summed = min(limits.CAPACITY, sum(table.commit.capacity for table in everything))
    capacity = checks.whole("capacity", summed if capacity is None else capacity, max(1, total))
    envs = [max(int(t.steps.ring.read(a, b, ENV).max()) for a, b in t.steps.spans(t.steps.start)) + 1 for t in tables]
    if sum(envs) > limits.ENVS:
        raise ArgumentError(f"the stores have {sum(envs):,} environments together, over the limit of {limits.ENVS:,}")
    first = (tables or everything)[0].commit
    alpha = next((table.commit.alpha for table in tables if table.commit.alpha is not None), None)
    like = replace(first, store_id=secrets.token_hex(8), commit=0, capacity=capacity, alpha=alpha, meta_id=None)
    with (
        copying.destination(target, roots, force) as partial,
        copying.new_store(partial, like, archive=all(map(is_archive, tables))) as copier,
    ):
        done = 0
        for number, table in enumerate(tables):
            assert table.schema is not None
            renumber = copying.Renumbering(table, done, sum(envs[:number]))
            for ids in copying.pieces(table.schema, table.steps.start, table.steps.stop):
                copier.write(table, ids, copier.read(table, ids), renumber(ids))
                done += len(ids)
                if progress is not None:
                    progress(done, total)
            copier.raise_top_priority(table.commit.top_priority)
