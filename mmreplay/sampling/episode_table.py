"""The facts of every episode, as columns. Finding them takes little more memory than they do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mmreplay.fields.packed import PackedField
from mmreplay.index.steps import Steps
from mmreplay.kernel.interface import ENV, EPISODE, T
from mmreplay.store import Contents
from mmreplay.values import bfloat16
from mmreplay.values.schema import FLAGS, Leaf

_PART = 1 << 18


class EpisodeTable(NamedTuple):
    """A row for each episode, in the order that they began."""

    id: np.ndarray
    length: np.ndarray
    total: np.ndarray  # of the rewards. Zeros unless ``has_totals``.
    first: np.ndarray  # the ids of its first and last stored steps
    last: np.ndarray
    env: np.ndarray
    offset: np.ndarray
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


def reward_of(contents: Contents) -> Leaf | None:
    """The reward's leaf, if that is one real number a step."""
    reward = contents.schema.by_path.get(("reward",)) if contents.schema else None
    return reward if reward and reward.nbytes == reward.dtype.itemsize and reward.dtype.kind != "c" else None


def _runs(episodes: np.ndarray) -> np.ndarray:
    """Where each run of equal ids starts."""
    return np.flatnonzero(np.concatenate([[True], episodes[1:] != episodes[:-1]]))


def _joined(episodes: np.ndarray, *columns: np.ndarray) -> tuple[np.ndarray, ...]:
    """One row for each run of rows of an episode. ``columns`` are as in EpisodeTable."""
    starts, (length, total, first, last) = _runs(episodes), columns
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(length, starts), np.add.reduceat(total, starts)
    return episodes[starts], *sums, first[starts], last[np.append(starts[1:], len(last)) - 1]


def parts_of(contents: Contents, members: np.ndarray | None) -> Iterator[np.ndarray]:
    size = contents.steps.count() if members is None else len(members)
    for start in range(0, size, _PART):
        places = np.arange(start, min(start + _PART, size))
        yield contents.steps.at(places) if members is None else members[places]


def _in_runs(steps: Steps, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ids with those of an episode together, and their episodes. Sorting by environment takes linear time."""
    owners = steps.column(EPISODE, ids)
    if (owners[1:] >= owners[:-1]).all():
        return ids, owners
    order = np.argsort(steps.column(ENV, ids).astype(np.uint16), kind="stable")
    return ids[order], owners[order]


def _reorder(listed: np.ndarray, lengths: np.ndarray, order: np.ndarray) -> None:
    """Put runs of these lengths into another order."""
    if (order[1:] < order[:-1]).any():
        shifts = np.cumsum(lengths)[order] - np.cumsum(lengths[order])
        places = np.repeat(shifts, lengths[order])
        places += np.arange(len(places))
        listed[:] = listed[places]


def plan_episode_table(
    contents: Contents, members: np.ndarray | None = None, listed: np.ndarray | None = None
) -> Callable[[], EpisodeTable]:
    """Of the live steps, or of these among them. Needs the lock, and the function returned needs none.

    ``listed`` is filled with the ids of the steps, one episode after another.
    """
    steps, reward, parts, undecoded = contents.steps, reward_of(contents), [], []
    for number, part in enumerate(parts_of(contents, members)):
        (ids, owners), rewards = _in_runs(steps, part), np.zeros(len(part))
        if listed is not None:
            listed[number * _PART :][:_PART] = ids
        if reward and reward.kind == PackedField.kind:
            rewards = _numbers(contents.read(contents.reading(), (reward,), ids))
        elif reward:  # Wider fields left it no room in the step table.
            undecoded.append((owners, contents.plan_read((reward,), ids)))
        parts.append(_joined(owners, np.ones_like(ids), rewards, ids, ids))
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)] or [np.empty(0, np.int64)] * 5
    order = np.argsort(columns[0], kind="stable")
    if listed is not None:
        _reorder(listed, columns[1], order)
    episodes, length, total, first, last = _joined(*(column[order] for column in columns)) if parts else columns
    terminated, truncated = (contents.flag(name, last) for name in FLAGS)
    env, offset = steps.column(ENV, first), steps.column(T, first)

    def finish() -> EpisodeTable:
        with np.errstate(all="ignore"):
            for owners, decode in undecoded:
                np.add.at(total, episodes.searchsorted(owners), _numbers(decode()))
        return EpisodeTable(
            episodes, length, total, first, last, env, offset, terminated, truncated, reward is not None
        )

    return finish


def _numbers(values: list[np.ndarray]) -> np.ndarray:
    return bfloat16.widened(values[0]).ravel().astype(float)
