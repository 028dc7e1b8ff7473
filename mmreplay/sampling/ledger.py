"""The facts of every episode, as columns. Finding them takes little more memory than they do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mmreplay import bfloat16
from mmreplay.fields.packed import Packed
from mmreplay.kernel.interface import ENV, EPISODE, T
from mmreplay.schema import FLAGS, Leaf
from mmreplay.store import Contents

_PART = 1 << 18


class Ledger(NamedTuple):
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


def _joined(episodes: np.ndarray, *columns: np.ndarray) -> tuple[np.ndarray, ...]:
    """One row for each episode, from rows in the order of their steps. ``columns`` are as in Ledger."""
    if (episodes[1:] < episodes[:-1]).any():
        order = np.argsort(episodes, kind="stable")
        episodes, columns = episodes[order], tuple(column[order] for column in columns)
    starts, (length, total, first, last) = np.flatnonzero(np.diff(episodes, prepend=-1)), columns
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(length, starts), np.add.reduceat(total, starts)
    return episodes[starts], *sums, first[starts], last[np.append(starts[1:], len(last)) - 1]


def parts_of(contents: Contents, members: np.ndarray | None) -> Iterator[np.ndarray]:
    size = contents.steps.count() if members is None else len(members)
    for start in range(0, size, _PART):
        places = np.arange(start, min(start + _PART, size))
        yield contents.steps.at(places) if members is None else members[places]


def plan_ledger(contents: Contents, members: np.ndarray | None = None) -> Callable[[], Ledger]:
    """Of the live steps, or of these among them. Needs the lock, and the function returned needs none."""
    steps, reward, parts, undecoded = contents.steps, reward_of(contents), [], []
    for ids in parts_of(contents, members):
        owners, rewards = steps.column(EPISODE, ids), np.zeros(len(ids))
        if reward and reward.place == Packed.place:
            rewards = _numbers(contents.read(contents.reading(), (reward,), ids))
        elif reward:  # Wider fields left it no room in the step table.
            undecoded.append((owners, contents.plan_read((reward,), ids)))
        parts.append(_joined(owners, np.ones_like(ids), rewards, ids, ids))
    columns = _joined(*map(np.concatenate, zip(*parts, strict=True))) if parts else (np.empty(0, np.int64),) * 5
    episodes, length, total, first, last = columns
    terminated, truncated = (contents.flag(name, last) for name in FLAGS)
    env, offset = steps.column(ENV, first), steps.column(T, first)

    def finish() -> Ledger:
        with np.errstate(all="ignore"):
            for owners, decode in undecoded:
                np.add.at(total, episodes.searchsorted(owners), _numbers(decode()))
        return Ledger(episodes, length, total, first, last, env, offset, terminated, truncated, reward is not None)

    return finish


def _numbers(values: list[np.ndarray]) -> np.ndarray:
    return bfloat16.widened(values[0]).ravel().astype(float)
