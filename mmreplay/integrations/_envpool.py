"""Recording an EnvPool, whose calls may each be about any few of its environments, in any order."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorWrapper

from mmreplay.buffer import ReplayBuffer
from mmreplay.errors import ArgumentError, StateError
from mmreplay.integrations._spaces import NOT_RESET, recorded_fields, rows_of, set_rows
from mmreplay.values.casting import as_array


class _PoolRecording:
    """The methods of a wrapper that records a pool. ``info["env_id"]`` says whose each row of a result is."""

    env: Any

    def _begin(self, buffer: ReplayBuffer, first_env: int) -> None:
        pool = self.env
        players = pool.config["max_num_players"]
        if players > 1:
            raise ArgumentError(f"env: got a pool of games for {players} players, expected one player in each")
        # A pool's spaces are those of one environment.
        self._obs_field, self._action_field = recorded_fields(buffer, pool.observation_space, pool.action_space)
        self._buffer = buffer
        self._first_env = first_env
        count = len(pool.all_env_ids)
        self._obs = self._obs_field.zeros(count)  # what each environment showed last
        self._actions = self._action_field.zeros(count)  # and what it was sent since
        self._has_obs = np.zeros(count, bool)
        self._first = np.ones(count, bool)  # where the next step starts an episode
        self._resetting = np.ones(count, bool)  # where the next result is a reset, and not a step

    def reset(self, *args: Any, **options: Any) -> Any:
        seen, info = self.env.reset(*args, **options)
        envs = as_array(info["env_id"], "env_id")
        self._show(envs, self._obs_field.arrays(seen, len(envs)))
        self._resetting[envs] = False
        return seen, info

    def _show(self, envs: np.ndarray, obs: Any) -> None:
        """The next steps of these environments are from ``obs``. Until told otherwise, they start episodes."""
        set_rows(self._obs, envs, obs)
        self._has_obs[envs] = True
        self._first[envs] = True

    def async_reset(self) -> None:
        self.env.async_reset()
        self._resetting[:] = True

    def send(self, action: Any, env_id: Any = None) -> None:
        envs = as_array(self.env.all_env_ids if env_id is None else env_id, "env_id")
        if not self._has_obs[envs].all():
            raise StateError(NOT_RESET)
        taken = self._action_field.arrays(action, len(envs))
        self.env.send(action, env_id)
        set_rows(self._actions, envs, taken)

    def recv(self) -> Any:
        result = self.env.recv()
        seen, rewards, terminated, truncated, info = result
        envs = as_array(info["env_id"], "env_id")
        # info["elapsed_step"] would not tell, since it runs on over the reset that follows a lost life in Atari.
        is_step = ~self._resetting[envs]
        self._resetting[envs] = is_step & (terminated | truncated)
        obs = rows_of(self._obs, envs)
        first = self._first[envs]
        next_obs = self._obs_field.arrays(seen, len(envs))
        self._show(envs, next_obs)
        self._buffer.add_batch(
            obs,
            rows_of(self._actions, envs),
            as_array(rewards, "reward").astype(np.float64),
            next_obs,
            terminated,
            truncated,
            envs=envs + self._first_env,
            where=is_step,
            first=first,
        )
        self._first[envs] = ~is_step
        return result

    def step(self, action: Any, env_id: Any = None) -> Any:
        self.send(action, env_id)
        return self.recv()


class PoolRecorder(_PoolRecording, VectorWrapper):
    def __init__(self, env: Any, buffer: ReplayBuffer, first_env: int) -> None:
        VectorWrapper.__init__(self, env)
        self._begin(buffer, first_env)


class EarlyPoolRecorder(_PoolRecording, gym.Wrapper):
    """For the releases of EnvPool whose pools are an ``Env``, and not a ``VectorEnv``."""

    def __init__(self, env: Any, buffer: ReplayBuffer, first_env: int) -> None:
        gym.Wrapper.__init__(self, env)
        self._begin(buffer, first_env)
