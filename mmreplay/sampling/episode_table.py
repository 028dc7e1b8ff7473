"""The facts of every episode, as columns. Finding them takes little more memory than they do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mmreplay.index.steps import Steps
from mmreplay.kernel.interface import ENV, EPISODE, T
from mmreplay.store.contents import Contents
from mmreplay.values import bfloat16
from mmreplay.values.schema import Leaf, Schema

_PART = 1 << 18


class EpisodeTable(NamedTuple):
    """A row for each episode, in the order that they began."""

    id: np.ndarray
    length: np.ndarray
    total: np.ndarray  # of the rewards. Zeros unless ``has_totals``.
    env: np.ndarray
    offset: np.ndarray  # how many of its first steps are not stored
    terminated: np.ndarray
    truncated: np.ndarray
    has_totals: bool  # whether the reward is one real number a step

    @property
    def flagged(self) -> bool:
        return bool(self.terminated.any() or self.truncated.any())

    @property
    def complete(self) -> np.ndarray:
        """An episode that lacks its start or its end would bias statistics. Without flags, ends cannot be told."""
        return (self.offset == 0) & (self.terminated | self.truncated | (not self.flagged))

    @property
    def returns(self) -> np.ndarray:
        """The finite totals of the complete episodes."""
        return self.total[self.complete & np.isfinite(self.total) & self.has_totals]


def reward_of(schema: Schema | None) -> Leaf | None:
    """The reward's leaf, if that is one real number a step."""
    reward = schema.by_path.get(("reward",)) if schema else None
    if reward is None or reward.nbytes != reward.dtype.itemsize or reward.dtype.kind == "c":
        return None
    return reward


class _Runs(NamedTuple):
    """A row for each run of an episode's steps."""

    episode: np.ndarray
    length: np.ndarray
    total: np.ndarray
    first: np.ndarray  # the ids of its first and last steps
    last: np.ndarray

    def joined(self) -> _Runs:
        """With neighbouring runs of one episode as one."""
        if not len(self.episode):
            return self
        starts = np.flatnonzero(np.concatenate([[True], self.episode[1:] != self.episode[:-1]]))
        ends = np.append(starts[1:], len(self.episode)) - 1
        with np.errstate(all="ignore"):
            total = np.add.reduceat(self.total, starts)
        length = np.add.reduceat(self.length, starts)
        return _Runs(self.episode[starts], length, total, self.first[starts], self.last[ends])


_NO_RUNS = _Runs(*[np.empty(0, np.int64)] * len(_Runs._fields))


def _parts_of(steps: Steps, members: np.ndarray | None) -> Iterator[tuple[slice, np.ndarray]]:
    """Places among the steps, and the ids there."""
    size = steps.count() if members is None else len(members)
    for start in range(0, size, _PART):
        places = slice(start, min(start + _PART, size))
        yield places, steps.at(np.arange(places.start, places.stop)) if members is None else members[places]


def _grouped(steps: Steps, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ids with those of an episode together, and their episodes. Sorting by environment takes linear time."""
    episodes = steps.column(EPISODE, ids)
    if (episodes[1:] >= episodes[:-1]).all():
        return ids, episodes
    order = np.argsort(steps.column(ENV, ids).astype(np.uint16), kind="stable")
    return ids[order], episodes[order]


def _reorder(listed: np.ndarray, lengths: np.ndarray, order: np.ndarray) -> None:
    """Put runs of these lengths into another order."""
    if (order[1:] < order[:-1]).any():
        shifts = np.cumsum(lengths)[order] - np.cumsum(lengths[order])
        places = np.repeat(shifts, lengths[order])
        places += np.arange(len(places))
        listed[:] = listed[places]


def _as_floats(rewards: np.ndarray) -> np.ndarray:
    return bfloat16.widened(rewards).ravel().astype(float)


def plan_episode_table(
    contents: Contents, members: np.ndarray | None = None, listed: np.ndarray | None = None
) -> Callable[[], EpisodeTable]:
    """Of the live steps, or of these among them. Needs the lock, and the function returned needs none.

    ``listed`` is filled with the ids of the steps, one episode after another.
    """
    steps = contents.steps
    reward = reward_of(contents.schema)
    parts = [_NO_RUNS]
    undecoded = []  # rewards for which wider fields left no room in the step table, each part with its episodes
    for places, part in _parts_of(steps, members):
        ids, episodes = _grouped(steps, part)
        if listed is not None:
            listed[places] = ids
        rewards = np.zeros(len(ids))
        if reward is not None and contents.fields[reward.name].heap is None:
            rewards = _as_floats(contents.read(contents.reading(), (reward,), ids)[0])
        elif reward is not None:
            undecoded.append((episodes, contents.plan_scan((reward,), ids)))
        parts.append(_Runs(episodes, np.ones_like(ids), rewards, ids, ids).joined())

    runs = _Runs(*map(np.concatenate, zip(*parts, strict=True)))
    order = np.argsort(runs.episode, kind="stable")
    if listed is not None:
        _reorder(listed, runs.length, order)
    runs = _Runs(*(column[order] for column in runs)).joined()
    table = EpisodeTable(
        id=runs.episode,
        length=runs.length,
        total=runs.total,
        env=steps.column(ENV, runs.first),
        offset=steps.column(T, runs.first),
        terminated=contents.flag("terminated", runs.last),
        truncated=contents.flag("truncated", runs.last),
        has_totals=reward is not None,
    )

    def finish() -> EpisodeTable:
        with np.errstate(all="ignore"):
            for episodes, decode in undecoded:
                np.add.at(table.total, table.id.searchsorted(episodes), _as_floats(decode()[0]))
        return table

    return finish
