"""Choosing ids: uniformly or by priority, from all the steps or from those that pass a test."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mmreplay.errors import EmptyError
from mmreplay.index.priorities import Priorities
from mmreplay.index.steps import Steps, T

Test = Callable[[np.ndarray], np.ndarray]

_ROUNDS = 5
_SLICE = 1 << 14


def contains(members: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Which of ``ids`` are in the sorted array ``members``."""
    return (
        members.take(np.searchsorted(members, ids), mode="clip") == ids if len(members) else np.zeros(ids.shape, bool)
    )


class Pool(NamedTuple):
    """The ids that may be drawn: live, among ``members`` if given, on the stride, and passing ``test``."""

    steps: Steps
    members: np.ndarray | None
    stride: int = 1
    test: Test | None = None
    what: str = "steps"

    def size(self) -> int:
        """Before the stride and the test."""
        return self.steps.stop - self.steps.start if self.members is None else len(self.members)

    def at(self, places: np.ndarray) -> np.ndarray:
        return places + self.steps.start if self.members is None else self.members[places]

    def keep(self, ids: np.ndarray) -> np.ndarray:
        if self.stride > 1:
            ids = ids[self.steps.column(T, ids) % self.stride == 0]
        return ids if self.test is None or not len(ids) else ids[self.test(ids)]

    def everything(self) -> np.ndarray:
        size = self.size()
        parts = (self.keep(self.at(np.arange(at, min(at + _SLICE, size)))) for at in range(0, size, _SLICE))
        return np.concatenate([np.empty(0, np.int64), *parts])

    def check(self, available: int, count: int, replace: bool) -> None:
        if not available:
            raise EmptyError(f"there are no {self.what} to draw. Add more steps first")
        if available < count and not replace:
            raise EmptyError(
                f"batch_size: got {count:,} with replace=False, but there are only {available:,} {self.what}. "
                "Add more steps, or draw fewer"
            )


def _by_rejection(
    pool: Pool, draw: Callable[[int], np.ndarray], count: int, replace: bool, tries: int
) -> np.ndarray | None:
    """None if too few draws pass, in which case listing every eligible id is the cheaper way."""
    found = np.empty(0, np.int64)
    for _ in range(_ROUNDS):
        found = np.concatenate([found, pool.keep(draw(tries))])
        if not replace:
            found = found[np.sort(np.unique(found, return_index=True)[1])]
        if len(found) >= count:
            return found[:count]
        if tries > pool.size():
            break
        tries *= 4
    return None


def _places(rng: np.random.Generator, size: int, count: int) -> np.ndarray:
    """Faster than ``rng.integers``. With 53 random bits, the product stays below ``size``, and is as good as even."""
    return (rng.random(count) * size).astype(np.int64)


def uniform(rng: np.random.Generator, pool: Pool, count: int, replace: bool) -> np.ndarray:
    size = pool.size()
    if size < count:
        pool.check(size, count, replace)
    if pool.test is None and pool.stride == 1:
        return pool.at(_places(rng, size, count) if replace else rng.choice(size, count, replace=False))
    tries = min((count + count // 4 + 4) * pool.stride, size + count)
    ids = _by_rejection(pool, lambda n: pool.at(_places(rng, size, n)), count, replace, tries)
    if ids is None:
        eligible = pool.everything()
        pool.check(len(eligible), count, replace)
        ids = rng.choice(eligible, count, replace=replace)
    return ids


class Weights(NamedTuple):
    scaled: np.ndarray  # so that the largest is 1
    log_largest: float


def prioritized(
    rng: np.random.Generator, pool: Pool, priorities: Priorities, count: int, replace: bool, beta: float
) -> tuple[np.ndarray, Weights | None]:
    """Draws with probability proportional to priority ** alpha; uniformly if that is zero for every eligible step."""
    members, stride, total = pool.members, pool.stride, priorities.total(pool.stride)

    def draw(tries: int) -> np.ndarray:
        ids = priorities.find(rng.random(tries), stride)
        return ids if members is None else ids[contains(members, ids)]

    if not total:
        return uniform(rng, pool, count, replace), None
    if replace and pool.test is None and members is None:
        ids: np.ndarray | None = draw(count)
    else:
        ids = _by_rejection(pool, draw, count, replace, count + count // 4 + 4)
    if ids is None:
        eligible = pool.everything()
        mass = priorities.mass(eligible, stride)
        if not mass.any():
            return uniform(rng, pool, count, replace), None
        eligible, mass = eligible[mass > 0], mass[mass > 0]
        pool._replace(what=f"{pool.what} with a priority above zero").check(len(eligible), count, replace)
        if replace:
            ids = rng.choice(eligible, count, p=mass / mass.sum())
        else:  # The Gumbel trick, which holds up over any range of priorities.
            ids = eligible[np.argsort(-np.log(mass) - rng.gumbel(size=len(mass)))[:count]]
    mass = priorities.mass(ids, stride)
    least = float(mass.min())
    log_largest = beta * (math.log(total) - math.log(least) - math.log((pool.steps.stop - pool.steps.start) / stride))
    return ids, Weights(((least / mass) ** beta).astype(np.float32), log_largest)
