"""The stored steps, grouped into episodes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmreplay.batch import Batch
from mmreplay.index.steps import ENV, EPISODE, Steps, T
from mmreplay.sampling.reading import read_now
from mmreplay.schema import FLAGS
from mmreplay.store.table import Table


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

    def __len__(self) -> int:
        return len(self.ids)

    def read(self, start: int | None = None, stop: int | None = None, *, fields: Any = None) -> Batch:
        """The steps ``ids[start:stop]``, shaped (T, ...). Nothing else is read."""
        return self._get(self.ids[start:stop], fields=fields)


def steps_of(steps: Steps, episodes: np.ndarray) -> np.ndarray:
    """The ids of the live steps of these episodes, in order."""
    spans = steps.spans(steps.start)
    found = (start + np.flatnonzero(np.isin(steps.ring.read(start, stop, EPISODE), episodes)) for start, stop in spans)
    return np.concatenate([np.empty(0, np.int64), *found])


def listed(table: Table, members: np.ndarray | None, get: Callable[..., Batch]) -> list[Episode]:
    steps, schema = table.steps, table.schema
    numbers = steps.ring.read(steps.start, steps.stop, EPISODE) if members is None else steps.column(EPISODE, members)
    if schema is None or not len(numbers):
        return []
    order = np.argsort(numbers, kind="stable")
    ids = order + steps.start if members is None else members[order]
    ids.flags.writeable = False
    starts = np.flatnonzero(np.diff(numbers[order], prepend=-1))
    stops = np.append(starts[1:], len(ids))
    reward, totals = schema.by_path.get(("reward",)), [None] * len(starts)
    if reward is not None and reward.nbytes == reward.dtype.itemsize and reward.dtype.kind != "c":
        with np.errstate(all="ignore"):
            totals = np.add.reduceat(read_now(table, (reward,), ids)[0].ravel(), starts, dtype=np.float64).tolist()
    flags = [
        steps.column(schema.by_path[(name,)].column, ids[stops - 1]).tolist()
        if name in schema.fields
        else [False] * len(starts)
        for name in FLAGS
    ]
    facts = [steps.column(column, ids[starts]).tolist() for column in (EPISODE, ENV, T)]
    parts = (ids[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True))
    return [Episode(*row, _get=get) for row in zip(*facts, totals, *flags, parts, strict=True)]  # type: ignore[misc]
