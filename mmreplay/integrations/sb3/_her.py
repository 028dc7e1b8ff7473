"""Hindsight experience replay, with the arguments of SB3's class."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import her

from mmreplay.errors import ArgumentError, EmptyError, StateError
from mmreplay.integrations.sb3._buffer import ReplayBuffer
from mmreplay.runtime import limits
from mmreplay.sampling.step_reader import StepReader
from mmreplay.values import casting, checks
from mmreplay.values.schema import STANDARD
from mmreplay.view import store_of

_GOALS = ("achieved_goal", "desired_goal")


class HerReplayBuffer(ReplayBuffer, her.HerReplayBuffer):
    """Stands in for SB3's ``HerReplayBuffer``. As that does, it draws from the episodes that have ended.

    Args:
        buffer_size, observation_space, action_space, device, n_envs: As for ``ReplayBuffer``.
        optimize_memory_usage, handle_timeout_termination: Likewise.
        env: The model's, whose ``compute_reward`` scores the new goals. SB3 passes it on.
        n_sampled_goal: How many steps of a batch get a new goal, for each that keeps its own.
        goal_selection_strategy: ``"future"``, ``"final"`` or ``"episode"``.
        copy_info_dict: Must be False: infos are not stored.
        options: Those of ``ReplayBuffer``, such as ``path``, ``codecs`` and ``snapshots``, but for n-step returns.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space,
        env: Any,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: Any = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        if not isinstance(observation_space, spaces.Dict) or not set(_GOALS) <= set(observation_space):
            raise ArgumentError(f"got the space {observation_space!r:.80}, but HER needs a Dict with {_GOALS}")
        if copy_info_dict:
            raise ArgumentError("copy_info_dict: infos are not stored. Put what compute_reward needs into the goals")
        for name in ("gamma", "n_steps"):
            if name in options:
                raise ArgumentError(f"{name}: HerReplayBuffer has no n-step returns, as SB3's has none")
        strategy = getattr(goal_selection_strategy, "name", goal_selection_strategy)
        if isinstance(strategy, str):
            strategy = strategy.lower()
        checks.one_of("goal_selection_strategy", strategy, "future", "final", "episode")
        self.goal_selection_strategy = her.GoalSelectionStrategy[strategy.upper()]
        self.n_sampled_goal = checks.whole("n_sampled_goal", n_sampled_goal, 0, limits.CAPACITY)
        self.her_ratio = 1 - 1 / (self.n_sampled_goal + 1)
        self.env = env
        self.copy_info_dict = False
        common = device, n_envs, optimize_memory_usage, handle_timeout_termination
        super().__init__(buffer_size, observation_space, action_space, *common, **options)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw ``batch_size`` steps, the last with new goals, normalized by the VecNormalize ``env`` if given."""
        count = checks.whole("batch_size", batch_size, 1)
        slots = self._stocked()
        if self.env is None:
            raise StateError("a loaded HerReplayBuffer needs its environment, for compute_reward. Call set_env")
        seed = np.random.randint(2**31 - 1)  # From the global generator, which the model seeds.
        reader = StepReader(store_of(slots.buffer), np.random.default_rng(seed))
        kept = count - int(self.her_ratio * count)  # The first steps of the batch keep their own goals.
        strategy = self.goal_selection_strategy.name.lower()
        try:
            ids, sources = reader.draw_with_goals(count, count - kept, strategy, len(slots))
        except EmptyError:
            raise EmptyError("no episode has ended yet. Make learning_starts longer than an episode") from None
        batch = slots.buffer.get(ids, fields=STANDARD)
        rewards = batch.reward.astype(np.float32)
        if len(sources):
            goals = slots.buffer.get(sources, fields="next_obs/achieved_goal").next_obs["achieved_goal"]
            batch.obs["desired_goal"][kept:] = goals
            batch.next_obs["desired_goal"][kept:] = goals
            shapes: Any = self.obs_shape
            achieved, desired = (batch.next_obs[key][kept:].reshape(-1, *shapes[key]) for key in _GOALS)
            infos: list[dict[str, Any]] = [{} for _ in sources]
            (answer,) = self.env.env_method("compute_reward", achieved, desired, infos, indices=[0])
            scores = casting.as_array(answer, "compute_reward")
            if scores.size != len(sources):
                raise ArgumentError(f"compute_reward gave {scores.size} rewards for {len(sources)} goals. Vectorize it")
            rewards[kept:] = scores.reshape(-1)
        return self._samples(batch, batch, self._normalize_reward(rewards.reshape(-1, 1), env), None, env)

    def truncate_last_trajectory(self) -> None:
        """Does nothing: a loaded buffer always starts new episodes."""

    def _unopened_state(self) -> dict[str, Any]:
        return {**super()._unopened_state(), "env": None}
