"""Saving what can still be read from a damaged store."""

import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmreplay.errors import DamageError
from mmreplay.fields.base import ArraySchema
from mmreplay.store import Contents, Manifest, Progress, StrPath, folder, manifest, opening
from mmreplay.tools import copying
from mmreplay.tools.verification import Damage


@dataclass(frozen=True)
class Repair:
    """What ``repair`` did. ``dropped`` has the ids, in the damaged store, of the steps that could not be read."""

    kept: int
    dropped: list[range]
    damage: list[Damage]


class _Salvage:
    """Keeps account of the damage that is met, and of the steps that are lost to it."""

    def __init__(self, commit: Manifest) -> None:
        self._start, self.lost = commit.start, np.zeros(commit.stop - commit.start, bool)
        self.damage: dict[str, str] = {}

    def on_damage(self, error: DamageError, array: ArraySchema, start: int, stop: int) -> None:
        self.damage.setdefault(error.file, error.problem)
        if array.is_column:
            self.lost[start - self._start : stop - self._start] = True

    def readable(self, ids: np.ndarray, read: Callable[..., Any]) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """The steps among ``ids`` that can be read, with their values, found by halving."""
        if not len(ids := ids[~self.lost[ids - self._start]]):
            return
        try:
            yield ids, read(ids)
        except DamageError as error:
            self.damage.setdefault(error.file, error.problem)
            self.lost[ids - self._start] = len(ids) == 1
            for half in np.array_split(ids, 2):
                yield from self.readable(half, read)


def repair(path: StrPath, out: StrPath, *, progress: Progress | None = None) -> Repair:
    """Write every step of a store that can still be read exactly to the new store ``out``. The original is not changed.

    Steps are numbered anew from the original's first id, and an episode is split where steps are missing. Priorities
    that cannot be read become the highest so far. Labels that cannot be read are lost, and if the list of dropped
    episodes is, those come back.

    Args:
        path: The damaged store.
        out: A new or empty folder.
        progress: Called now and then with the work done, and all that there is.
    """
    root, target = opening.as_root(path), opening.as_root(out)
    folder.check_outside(target, root)
    folder.check_vacant(target)
    found = []
    try:
        commit = manifest.read(root)
    except DamageError as error:
        found.append(Damage(error.file, f"{error.problem}; its spare copy was used"))
        if (spare := manifest.read_any(root)) is None:
            problem = f"{error.problem}, and there is no spare copy"
            raise DamageError(error.file, problem, "Restore a snapshot") from None
        commit = spare
    with opening.within_memory(root, commit), folder.building(target) as partial:
        contents, salvage = Contents(root, commit), _Salvage(commit)
        contents.plan_load({}, commit, salvage.on_damage)()
        like, renumbering = replace(commit, store_id=secrets.token_hex(8)), copying.Renumbering(commit.start)
        copying.write_copy(partial, like, [contents], progress, renumbering=renumbering, reader=salvage.readable)
    salvage.lost &= ~contents.steps.are_dropped(np.arange(commit.start, commit.stop))
    edges = (commit.start + np.flatnonzero(np.diff(salvage.lost, prepend=False, append=False))).tolist()
    dropped = [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
    return Repair(
        contents.steps.count() - int(salvage.lost.sum()),
        dropped,
        found + [Damage(*item) for item in salvage.damage.items()],
    )
