"""Saving what can still be read from a damaged store."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mmreplay.errors import DamageError
from mmreplay.fields.base import ArraySchema
from mmreplay.store import folder, manifest, opening
from mmreplay.store.audit import Progress
from mmreplay.store.contents import Contents
from mmreplay.tools import copying
from mmreplay.tools.compaction import StrPath, archive_codec
from mmreplay.tools.verification import Damage


@dataclass(frozen=True)
class Repair:
    """What ``repair`` did. ``dropped`` has the ids, in the damaged store, of the steps that could not be read."""

    kept: int
    dropped: list[range]
    damage: list[Damage]


class _Salvage:
    """Contents loaded past their damage, and which steps are lost."""

    def __init__(self, contents: Contents) -> None:
        self.contents, commit = contents, contents.commit
        self.lost = np.zeros(commit.stop - commit.start, bool)
        self.damage: dict[str, str] = {}
        contents.load(self._on_damage)

    def _on_damage(self, error: DamageError, array: ArraySchema, start: int, stop: int) -> None:
        self.damage.setdefault(error.file, error.problem)
        if array.is_column:
            self.lost[start - self.contents.commit.start : stop - self.contents.commit.start] = True

    def readable(self, copier: copying.Copier, ids: np.ndarray) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """The steps among ``ids`` that can be read, with their values, found by halving."""
        try:
            values = copier.read(self.contents, ids)
        except DamageError as error:
            self.damage.setdefault(error.file, error.problem)
            if len(ids) == 1:
                self.lost[ids - self.contents.commit.start] = True
                return
            for half in np.array_split(ids, 2):
                yield from self.readable(copier, half)
        else:
            yield ids, values


def repair(path: StrPath, out: StrPath, *, progress: Progress | None = None) -> Repair:
    """Write every step of a store that can still be read exactly to the new store ``out``. The original is not changed.

    Steps are numbered anew from the original's first id, and an episode is split where steps are missing. Priorities
    that cannot be read become the highest so far.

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
            raise DamageError(
                error.file, f"{error.problem}, and there is no spare copy", "Restore a snapshot"
            ) from None
        commit = spare
    with opening.within_memory(root, commit):
        salvage = _Salvage(Contents(root, commit))
    contents = salvage.contents
    like, renumber = replace(commit, store_id=secrets.token_hex(8)), copying.Renumbering(contents, commit.start)
    with opening.within_memory(root, commit), folder.building(target) as partial:
        with copying.new_store(partial, like, first_id=commit.start, codec=archive_codec(contents)) as copier:
            for piece in copying.pieces(contents.schema, commit.start, commit.stop) if contents.schema else ():
                intact = piece[~salvage.lost[piece - commit.start]]
                for ids, values in salvage.readable(copier, intact) if len(intact) else ():
                    copier.write(contents, ids, values, renumber(ids))
                if progress is not None:
                    progress(int(piece[-1]) + 1 - commit.start, commit.stop - commit.start)
            copier.raise_top_priority(commit.top_priority)
        if commit.meta_id and (gone := int(salvage.lost[: max(0, commit.meta_id - commit.start)].sum())):
            saved = manifest.read(partial)  # ``meta_id`` is renumbered with the steps.
            folder.switch(partial, replace(saved, meta_id=min(commit.meta_id - gone, saved.stop)))
    edges = (commit.start + np.flatnonzero(np.diff(salvage.lost, prepend=False, append=False))).tolist()
    dropped = [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
    return Repair(int((~salvage.lost).sum()), dropped, found + [Damage(*item) for item in salvage.damage.items()])
