"""Checking a store: every checksum, and every invariant of its index."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmreplay.errors import DamageError
from mmreplay.kernel.interface import ENV, EPISODE, NEXT, PREV, T
from mmreplay.store import Contents, Manifest, Progress, audit, folder, manifest, opening


@dataclass(frozen=True)
class Damage:
    """One thing that is wrong with a store: the path of a ``file`` or folder, and its ``problem`` in words."""

    file: str
    problem: str


def broken_invariants(contents: Contents) -> Iterator[DamageError]:
    """What is inconsistent in loaded contents. Checksums cannot see these."""
    steps = contents.steps
    for start, stop in steps.spans(steps.start):
        ids = np.arange(start, stop)
        episode, t, env, back = (steps.column(name, ids) for name in (EPISODE, T, ENV, PREV))
        before = ids - back
        linked = (back > 0) & (before >= steps.start)
        continues = (steps.column(EPISODE, before) == episode) & (steps.column(T, before) == t - 1)
        faults = [
            (EPISODE, "does not fit its episode's id", ((t == 0) != (episode == ids)) | (episode > ids - t)),
            (T, "does not continue the step before it", linked & (t > 0) & ~continues),
            (ENV, "follows a step of another environment", linked & (steps.column(ENV, before) != env)),
            (PREV, "follows a step that another follows too", linked & (steps.column(NEXT, before) != back)),
            (PREV, "lacks the link to its episode's step before", ~linked & (t > 0) & (episode >= steps.start)),
        ]
        for column, problem, found in faults:
            if found.any():
                yield DamageError(contents.group.path / column, f"step {ids[found][0]} {problem}")
        for field in contents.fields.values():
            try:
                field.verify(ids)
            except DamageError as error:
                yield error


def _problems(root: Path, commit: Manifest, progress: Progress | None) -> Iterator[DamageError]:
    contents, failure = None, None
    try:
        contents = opening.latest(root)
    except DamageError as error:
        failure = error
    shards = list(audit.damaged_shards(root, commit, decode=True, progress=progress))
    yield from shards
    if contents is not None:
        yield from broken_invariants(contents)
    elif failure is not None and all(failure.file != error.file for error in shards):
        yield failure
    for file, stored in folder.metadata_files(root, commit).items():
        if not folder.describes(file, stored):
            yield DamageError(file, "the Zarr metadata does not match the manifest; opening for writing rewrites it")


def verify(path: str | os.PathLike[str], *, progress: Progress | None = None) -> list[Damage]:
    """Read every chunk of a store's last commit, and check its index. An empty list means that it is sound.

    A writer may be at work meanwhile: files that it lets go of are passed over.

    Args:
        path: The store.
        progress: Called now and then with the work done, and all that there is.
    """
    root = opening.as_root(path)
    try:
        commit = manifest.read(root)
        errors = list(_problems(root, commit, progress))
        latest = manifest.read(root)
    except DamageError as error:
        return [Damage(error.file, error.problem)]
    return [Damage(error.file, error.problem) for error in errors if not audit.superseded(error, root, commit, latest)]
