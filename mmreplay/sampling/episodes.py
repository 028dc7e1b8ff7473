"""The stored steps, grouped into episodes."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.batch import Batch
from mmreplay.errors import ArgumentError
from mmreplay.kernel.interface import ENV, EPISODE, T
from mmreplay.schema import FLAGS
from mmreplay.store import Contents, Lineage


@dataclass(frozen=True, eq=False)
class Episode:
    """An episode as it was stored when it was listed. ``len`` is its number of stored steps."""

    id: int  # that of its first step, even if that is evicted
    env: int
    offset: int  # how many of its first steps are evicted
    total_reward: float | None  # of the stored steps; None unless the reward is one real number a step
    terminated: bool
    truncated: bool
    ids: np.ndarray = field(repr=False)
    _get: Callable[..., Batch] = field(repr=False)
    _origin: tuple[Path, Lineage] | None = field(default=None, repr=False)
    _labels: dict[str, Any] | None = field(default=None, repr=False)

    @property
    def labels(self) -> dict[str, Any]:
        """A copy of the labels that ``label`` had given it."""
        return copy.deepcopy(self._labels or {})

    def __len__(self) -> int:
        return len(self.ids)

    def read(self, start: int | None = None, stop: int | None = None, *, fields: Any = None) -> Batch:
        """Read some or all of the episode's steps, shaped (T, ...), and nothing else.

        Args:
            start, stop: The steps ``ids[start:stop]``.
            fields: Read only these, as for ``sample``.
        """
        try:
            ids = self.ids[start:stop]
        except TypeError:
            raise ArgumentError(f"start and stop: got {start!r} and {stop!r}, expected whole numbers or None") from None
        return self._get(ids, fields=fields)


def lineage_of(episode: Episode, root: Path) -> Lineage | None:
    """What its ids meant when it was listed, if that was from the store at ``root``."""
    return episode._origin[1] if episode._origin and episode._origin[0] == root else None


def plan_list(contents: Contents, members: np.ndarray | None) -> Callable[..., list[Episode]]:
    """Group the steps, under the lock. The function returned, given each episode's private fields, needs none."""
    steps, schema = contents.steps, contents.schema
    if members is None and steps.dropped is not None:
        members = steps.at(np.arange(steps.count()))
    numbers = steps.ring.read(steps.start, steps.stop, EPISODE) if members is None else steps.column(EPISODE, members)
    if schema is None or not len(numbers):
        return lambda *private: []
    order = np.argsort(numbers, kind="stable")
    ids = order + steps.start if members is None else members[order]
    ids.flags.writeable = False
    starts = np.flatnonzero(np.diff(numbers[order], prepend=-1))
    stops = np.append(starts[1:], len(ids))
    reward, rewards = schema.by_path.get(("reward",)), None
    if reward is not None and reward.nbytes == reward.dtype.itemsize and reward.dtype.kind != "c":
        rewards = contents.plan_read((reward,), ids)
    facts = [steps.column(column, ids[starts]).tolist() for column in (EPISODE, ENV, T)]
    labels = list(map(contents.labels.table.values.get, facts[0]))
    flags = [contents.flag(name, ids[stops - 1]).tolist() for name in FLAGS]

    def finish(get: Callable[..., Batch], origin: tuple[Path, Lineage]) -> list[Episode]:
        with np.errstate(all="ignore"):
            totals = rewards and np.add.reduceat(rewards()[0].ravel(), starts, dtype=np.float64).tolist()
        parts = (ids[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True))
        private = repeat(get), repeat(origin), labels
        return list(map(Episode, *facts, totals or repeat(None), *flags, parts, *private))

    return finish
