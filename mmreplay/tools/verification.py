"""Checking a store: every checksum, and every invariant of its index."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmreplay.errors import DamageError
from mmreplay.index.steps import ENV, EPISODE, NEXT, PREV, T
from mmreplay.schema import FRAMES
from mmreplay.storage import audit, folder, layout, manifest
from mmreplay.storage.audit import Progress
from mmreplay.storage.manifest import Manifest
from mmreplay.store import opening
from mmreplay.store.table import Table


@dataclass(frozen=True)
class Damage:
    """One thing that is wrong with a store."""

    file: str
    problem: str


def broken_invariants(table: Table) -> Iterator[DamageError]:
    """What is inconsistent in a loaded table. Checksums cannot see these."""
    steps = table.steps
    for start, stop in steps.spans(steps.start):
        ids = np.arange(start, stop)
        episode, t, back = (steps.column(name, ids) for name in (EPISODE, T, PREV))
        before = ids - back
        linked = (back > 0) & (before >= steps.start)
        continues = (steps.column(EPISODE, before) == episode) & (steps.column(T, before) == t - 1)
        faults = [
            (EPISODE, "does not fit its episode's id", ((t == 0) != (episode == ids)) | (episode > ids - t)),
            (T, "does not continue the step before it", linked & (t > 0) & ~continues),
            (
                ENV,
                "follows a step of another environment",
                linked & (steps.column(ENV, before) != steps.column(ENV, ids)),
            ),
            (PREV, "follows a step that another follows too", linked & (steps.column(NEXT, before) != back)),
            (PREV, "lacks the link to its episode's step before", ~linked & (t > 0) & (episode >= steps.start)),
        ]
        for column, problem, found in faults:
            if found.any():
                yield DamageError(table.home.group / column, f"step {ids[found][0]} {problem}")
        for leaf in table.schema.leaves if table.schema else ():
            try:
                if leaf.place == FRAMES:
                    table.heaps[leaf.heap].rows(steps.column(leaf.column, ids))
            except DamageError as error:
                yield error


def _problems(root: Path, commit: Manifest, progress: Progress | None) -> Iterator[DamageError]:
    table, failure = None, None
    try:
        table = opening.latest(root)
    except DamageError as error:
        failure = error
    shards = list(audit.damaged_shards(root, commit, decode=True, progress=progress))
    yield from shards
    if table is not None:
        yield from broken_invariants(table)
    elif failure is not None and all(failure.file != error.file for error in shards):
        yield failure
    specs = {root / commit.group / stored.spec.name / layout.METADATA: stored for stored in commit.all_arrays()}
    for file in folder.metadata_files(root, commit):
        if not folder.describes(file, specs.get(file)):
            yield DamageError(file, "the Zarr metadata does not match the manifest; opening for writing rewrites it")


def verify(path: str | os.PathLike[str], *, progress: Progress | None = None) -> list[Damage]:
    """Read every chunk of a store's last commit, and check its index. An empty list means that it is sound.

    A writer may be at work meanwhile: files that it lets go of are passed over.
    """
    root = opening.as_root(path)
    try:
        commit = manifest.read(root)
        errors = list(_problems(root, commit, progress))
        latest = manifest.read(root)
    except DamageError as error:
        return [Damage(error.file, error.problem)]
    return [Damage(error.file, error.problem) for error in errors if not audit.superseded(error, root, commit, latest)]
