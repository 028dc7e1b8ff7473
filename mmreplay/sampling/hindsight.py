"""Hindsight experience replay (Andrychowicz et al., 2017): replacing a step's goal by one that was reached."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from mmreplay import casting, checks, limits
from mmreplay.errors import ArgumentError
from mmreplay.fields.reading import Reading
from mmreplay.index.steps import Steps
from mmreplay.kernel.interface import T
from mmreplay.sampling.history import History, repeat
from mmreplay.schema import Leaf, Schema
from mmreplay.store.contents import Contents

GoalFunction = Callable[[np.ndarray, np.ndarray], Any]


@dataclass(frozen=True)
class Hindsight:
    """Relabel a share ``ratio`` of each batch with a goal that its episode achieved.

    Args:
        reward: A function of (achieved, desired), two arrays with a row for each step, that returns their rewards.
        strategy: Take the goal from this step or a later one (``"future"``), the last (``"final"``) or any
            (``"episode"``).
        ratio: The share of steps to relabel, from 0 to 1.
        achieved, desired: The keys of the two goals in the dict observation.
        terminated: A function like ``reward`` that replaces that flag too, for where reaching the goal ends an episode.
    """

    reward: GoalFunction
    strategy: str = "future"
    _: KW_ONLY
    ratio: float = 0.8
    achieved: str = "achieved_goal"
    desired: str = "desired_goal"
    terminated: GoalFunction | None = None

    def __post_init__(self) -> None:
        if not callable(self.reward) or not (self.terminated is None or callable(self.terminated)):
            raise ArgumentError("hindsight: reward and terminated must be functions of (achieved, desired)")
        checks.one_of("strategy", self.strategy, "future", "final", "episode")
        checks.real("ratio", self.ratio, 0, 1)
        if not isinstance(self.achieved, str) or not isinstance(self.desired, str):
            raise ArgumentError(f"achieved and desired: got {self.achieved!r} and {self.desired!r}, expected keys")


class Goals(NamedTuple):
    """For some rows of a batch, the steps whose outcomes become their goals."""

    hindsight: Hindsight
    rows: np.ndarray
    sources: np.ndarray

    def plan(self, contents: Contents, reading: Reading, window: np.ndarray) -> Callable[..., np.ndarray]:
        """Find the goals under the lock. Once they are decoded, the function returned relabels: it is given the
        rewards and the terminated flags of the steps in ``window``, rewrites them, and returns the new goals."""
        assert contents.schema is not None
        hindsight, (achieved, desired) = self.hindsight, _goal_leaves(contents.schema, self.hindsight)
        which, places = np.nonzero(window[self.rows] >= 0)
        rows = self.rows[which]
        (goals,), (reached,) = (
            contents.read(reading, (achieved,), ids) for ids in (self.sources, window[rows, places])
        )

        def relabel(rewards: np.ndarray, terminated: np.ndarray) -> np.ndarray:
            new = goals.astype(desired.dtype, copy=False)
            if not len(which):
                return new
            result = _call("reward", hindsight.reward, reached, new[which], rewards.shape[2:])
            rewards[rows, places], lost = casting.cast(result, rewards.dtype, rounds=True)
            if lost is not None:
                raise ArgumentError(
                    f"hindsight: reward returned {lost[0]}, which the store's {rewards.dtype} cannot hold"
                )
            if hindsight.terminated is not None:
                terminated[rows, places] = _call("terminated", hindsight.terminated, reached, new[which], ())
            return new

        return relabel

    def put(self, goals: np.ndarray, values: dict[Leaf, np.ndarray], history: History | None) -> None:
        """Write the new goals into a batch's observations."""
        for leaf, value in values.items():
            if leaf.path in (("obs", self.hindsight.desired), ("next_obs", self.hindsight.desired)):
                value[self.rows] = goals if history is None else repeat(history, leaf, goals)


def _goal_leaves(schema: Schema, hindsight: Hindsight) -> tuple[Leaf, Leaf]:
    paths = [("next_obs", hindsight.achieved), ("obs", hindsight.desired), ("reward",)]
    paths += [("terminated",)] if hindsight.terminated else []
    for path in paths:
        if path not in schema.by_path:
            have = ", ".join(leaf.label for leaf in schema.leaves)
            raise ArgumentError(f"hindsight needs {path[0]}{list(path[1:]) or ''}, but the store has {have}")
    achieved, desired = (schema.by_path[path] for path in paths[:2])
    if achieved.shape != desired.shape or not np.can_cast(achieved.dtype, desired.dtype, "same_kind"):
        raise ArgumentError(
            f"hindsight: {achieved.label} is {achieved.dtype} {achieved.shape}, "
            f"which cannot stand for {desired.label}, {desired.dtype} {desired.shape}"
        )
    return achieved, desired


def check(schema: Schema, hindsight: Any) -> None:
    if not isinstance(hindsight, Hindsight):
        raise ArgumentError(f"hindsight: got {type(hindsight).__name__}, expected mmreplay.Hindsight(reward)")
    _goal_leaves(schema, hindsight)


def choose(rng: np.random.Generator, steps: Steps, ids: np.ndarray, hindsight: Hindsight) -> Goals:
    rows = np.flatnonzero(rng.random(len(ids)) < hindsight.ratio)
    origins, far = ids[rows], np.full(len(rows), limits.ID)
    sources = steps.advance(origins, far)
    if hindsight.strategy != "final":
        origins = origins if hindsight.strategy == "future" else steps.advance(origins, -far)
        sources = steps.advance(origins, rng.integers(0, steps.column(T, sources) - steps.column(T, origins) + 1))
    return Goals(hindsight, rows, sources)


def _call(
    name: str, function: GoalFunction, achieved: np.ndarray, desired: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    result = casting.as_array(function(achieved, desired), f"the result of hindsight's {name}")
    if result.shape not in ((len(achieved), *shape), (len(achieved),) if shape == (1,) else None):
        raise ArgumentError(
            f"hindsight: {name} returned shape {result.shape} for {len(achieved)} goals, expected "
            f"{(len(achieved), *shape)}. It is called with a whole batch at once"
        )
    return result.reshape(len(achieved), *shape)
