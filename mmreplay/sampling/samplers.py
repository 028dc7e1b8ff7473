"""Choosing ids: uniformly or by priority, from all the steps or from those that pass a test."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from mmreplay import kernel
from mmreplay.batch import Weights
from mmreplay.errors import EmptyError
from mmreplay.fields.priorities import Priorities
from mmreplay.index.steps import Steps
from mmreplay.kernel.interface import START, STOP, T
from mmreplay.store import Contents
from mmreplay.values import checks
from mmreplay.values.arrays import contains, least, sorted_set

Test = Callable[[np.ndarray], np.ndarray]
Drawn = tuple[np.ndarray, Weights | None]

_ROUNDS = 5
_SLICE = 1 << 14
_SURVEY = 1 << 12  # steps, to judge the mean priority of a pool by
_GOLDEN = (math.sqrt(5) - 1) / 2  # Its multiples spread evenly, and fall in step with no stride.


class Pool(NamedTuple):
    """The ids that may be drawn: live, among ``members`` if given, on the stride, and passing ``test``."""

    steps: Steps
    members: np.ndarray | None
    stride: int = 1
    test: Test | None = None
    what: str = "steps"
    bounds: np.ndarray | None = None  # the steps that windows keep to
    skipped: int = 0  # without members: how many of the oldest live steps are left out
    first: int = 0  # No id is below this.
    eligible: Callable[[], np.ndarray] | None = None  # a quicker way to all that pass, with those below ``first``

    def newest(self, count: int | None) -> Pool:
        if count is None or count >= self.size():
            return self
        if self.members is not None:
            return self._replace(members=self.members[-count:], first=int(self.members[-count]))
        skipped = self.steps.count() - count
        return self._replace(skipped=skipped, first=int(self.steps.at(np.array(skipped))))

    def size(self) -> int:
        """Before the stride and the test."""
        return self.steps.count() - self.skipped if self.members is None else len(self.members)

    def at(self, places: np.ndarray) -> np.ndarray:
        if self.members is not None:
            return self.members[places]
        return self.steps.at(places + self.skipped if self.skipped else places)

    def evenly(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Random ids, before the stride and the test. This is faster than ``rng.integers``."""
        counters, are_ids = self.steps.counters, self.members is None and self.steps.dropped is None
        start, stop = (counters[START] + self.skipped, counters[STOP]) if are_ids else (0, self.size())
        if start == stop:
            self.check(0, count, True)
        kernel.active.scale(rng.random(count), start, stop, found := np.empty(count, np.int64))
        return found if are_ids else self.at(found)

    def keep(self, ids: np.ndarray) -> np.ndarray:
        if self.stride > 1:
            ids = ids[self.steps.column(T, ids) % self.stride == 0]
        return ids if self.test is None or not len(ids) else ids[self.test(ids)]

    def everything(self) -> np.ndarray:
        if self.eligible is None or self.size() <= _SURVEY:
            return self.passing()
        return (ids := self.eligible())[ids.searchsorted(self.first) :]

    def frozen(self) -> tuple[int, Callable[[np.ndarray], np.ndarray]]:
        """How many ids there are, and a function from places to them that outlasts any change to the store."""
        listed = self.members if self.test is None and self.stride == 1 else self.everything()
        if listed is not None:
            return len(listed), listed.__getitem__
        at, skipped = self.steps.numbering(), self.skipped
        return self.size(), lambda places: at(places + skipped)

    def passing(self) -> np.ndarray:
        """Tests every step."""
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


def _distinct(ids: np.ndarray) -> np.ndarray:
    return ids[np.sort(np.unique(ids, return_index=True)[1])]


def _by_rejection(
    pool: Pool, draw: Callable[[int], np.ndarray], count: int, replace: bool, tries: int
) -> np.ndarray | None:
    """None if too few draws pass, in which case listing every eligible id is the cheaper way."""
    found = np.empty(0, np.int64)
    for _ in range(_ROUNDS):
        found = np.concatenate([found, pool.keep(draw(tries))])
        if len(found := found if replace else _distinct(found)) >= count:
            return found[:count]
        if tries > pool.size():
            break
        tries *= 4
    return None


class Sampler(Protocol):
    def draw(self, rng: np.random.Generator, pool: Pool, count: int, replace: bool) -> Drawn:
        """Ids from the pool, and their importance weights unless those are all 1. Raises EmptyError."""


class Uniform:
    def draw(self, rng: np.random.Generator, pool: Pool, count: int, replace: bool) -> Drawn:
        if replace and pool.test is None and pool.stride == 1:
            return pool.evenly(rng, count), None
        if (size := pool.size()) < count:
            pool.check(size, count, replace)
        if pool.test is None and pool.stride == 1:
            return pool.at(rng.choice(size, count, replace=False)), None
        tries = min((count + count // 4 + 4) * pool.stride, size + count)
        ids = _by_rejection(pool, partial(pool.evenly, rng), count, replace, tries)
        if ids is None:
            eligible = pool.everything()
            pool.check(len(eligible), count, replace)
            ids = rng.choice(eligible, count, replace=replace)
        return ids, None


_UNIFORM = Uniform()


class Prioritized(NamedTuple):
    """Draws in proportion to priority ** alpha, or uniformly if that is zero for every eligible step."""

    priorities: Priorities
    beta: float
    in_mix: bool

    def draw(self, rng: np.random.Generator, pool: Pool, count: int, replace: bool) -> Drawn:
        total, search = self.priorities.since(pool.first, pool.stride)
        if total and replace and pool.test is None and pool.members is None:
            ids, mass = search(rng.random(count))
        elif total and (chosen := self._choose(rng, pool, count, replace)) is not None:
            ids, mass = chosen, self.priorities.mass(chosen, pool.stride)
        else:
            return _UNIFORM.draw(rng, pool, count, replace)
        lightest = least(mass)
        log_largest = self.beta * (self._log_mean_mass(pool, total, mass) - math.log(lightest))
        return ids, Weights(((lightest / mass) ** self.beta).astype(np.float32), log_largest)

    def _choose(self, rng: np.random.Generator, pool: Pool, count: int, replace: bool) -> np.ndarray | None:
        with self.priorities.hiding(pool.stride) as hide:
            if (ids := self._by_rejection(rng, pool, count, replace, hide)) is not None:
                return ids
        eligible = pool.everything()
        mass = self.priorities.mass(eligible, pool.stride)
        if not mass.any():
            return None
        eligible, mass = eligible[mass > 0], mass[mass > 0]
        pool._replace(what=f"{pool.what} with a priority above zero").check(len(eligible), count, replace)
        if replace:
            return rng.choice(eligible, count, p=mass / mass.sum())
        # The Gumbel trick, which holds up over any range of priorities.
        return eligible[np.argsort(-np.log(mass) - rng.gumbel(size=len(mass)))[:count]]

    def _by_rejection(
        self, rng: np.random.Generator, pool: Pool, count: int, replace: bool, hide: Callable[[np.ndarray], None]
    ) -> np.ndarray | None:
        """Where a few steps hold most of the mass, those that cannot be taken (again) are hidden from later tries."""
        found, tries, rounds = np.empty(0, np.int64), count + count // 4 + 4, 0
        for _ in range(_ROUNDS + count):
            total, search = self.priorities.since(pool.first, pool.stride)
            if not total or rounds == _ROUNDS:
                break
            drawn = search(rng.random(tries))[0]
            passed = pool.keep(drawn if pool.members is None else drawn[contains(pool.members, drawn)])
            found = np.concatenate([found, passed])
            if len(found := found if replace else _distinct(found)) >= count:
                return found[:count]
            useless = np.setdiff1d(seen := sorted_set(drawn), passed if replace else passed[:0], True)
            if 2 * len(seen) <= tries and len(useless):
                hide(useless)
            else:
                tries, rounds = 4 * tries, _ROUNDS if tries > pool.size() else rounds + 1
        return None

    def _log_mean_mass(self, pool: Pool, total: float, drawn: np.ndarray) -> float:
        """A step with the mean mass of its pool has a weight of 1, which puts the stores of a mix on one scale.

        That of a large view is judged by steps that are spread evenly over it.
        """
        size = pool.size()
        if not self.in_mix or (pool.members is None and (size > _SURVEY or (pool.stride, pool.test) == (1, None))):
            return math.log(total) - math.log(size / pool.stride)
        places = np.arange(size) if size <= _SURVEY else (np.arange(_SURVEY) * _GOLDEN % 1 * size).astype(np.int64)
        mass = self.priorities.mass(pool.keep(pool.at(places)), pool.stride)
        return math.log(mass.sum()) - math.log(len(mass)) if mass.any() else math.log(drawn.max())


def sampler_for(contents: Contents, beta: Any, in_mix: bool) -> Sampler:
    beta = checks.real("beta", beta, 0, 1)
    return _UNIFORM if contents.priorities is None else Prioritized(contents.priorities, beta, in_mix)
