"""Recording the steps of a Gymnasium environment."""

# ruff: noqa: E402
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from mmreplay.buffer import ReplayBuffer
from mmreplay.errors import ArgumentError, FieldError, StateError
from mmreplay.runtime import limits
from mmreplay.values import checks, trees
from mmreplay.values.casting import as_array
from mmreplay.values.schema import STANDARD
from mmreplay.view import store_of

checks.require("gymnasium", "gymnasium")

import gymnasium as gym
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from mmreplay.integrations._spaces import Field

__all__ = ["record"]

_NOT_RESET = "step was called before reset. Reset the environment that record returned, so that it sees the first obs"


def record(env: Any, buffer: ReplayBuffer, *, first_env: int = 0) -> Any:
    """Wrap ``env``, an ``Env`` or a ``VectorEnv``, so that each of its transitions is added to ``buffer``.

    Observations and actions are stored in their spaces' dtypes, and the parts of a Tuple under "0", "1" and so on.
    The environments are numbered from ``first_env``: give wrappers that share a buffer numbers of their own.
    Closing the environment leaves the buffer open.

    Raises ArgumentError for a space that is not made of arrays, and FieldError if the store has other fields.
    """
    if not isinstance(env, gym.Env | VectorEnv):
        raise ArgumentError(f"env: got {type(env).__name__}, expected a gymnasium Env or VectorEnv")
    if not isinstance(buffer, ReplayBuffer):
        raise ArgumentError(f"buffer: got {type(buffer).__name__}, expected an mmreplay.ReplayBuffer")
    store_of(buffer).check_writable()
    count = env.num_envs if isinstance(env, VectorEnv) else 1
    first_env = checks.whole("first_env", first_env, 0, limits.ENVS - count)
    if isinstance(env, VectorEnv):
        return _VectorRecorder(env, buffer, first_env)
    return _Recorder(env, buffer, first_env)


def _fields(buffer: ReplayBuffer, observation_space: Any, action_space: Any) -> tuple[Field, Field]:
    """Those of the observations and the actions. Refuses a store that does not take the steps that are recorded."""
    fields = Field("obs", observation_space), Field("action", action_space)
    schema = store_of(buffer).schema
    if schema is None:
        return fields
    for field in fields:
        field.check_stored(buffer.path, schema)
    without_default = {leaf.path[0] for leaf in schema.leaves if leaf.default is None}
    if not without_default <= set(STANDARD) <= set(schema.fields):
        raise FieldError(f"record adds {', '.join(STANDARD)}, but {buffer.path} has {', '.join(schema.fields)}")
    return fields


def _resets_itself(env: Any) -> bool:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.Autoreset):
            return True
        env = env.env
    return False


class _Recorder(gym.Wrapper):
    def __init__(self, env: gym.Env, buffer: ReplayBuffer, number: int) -> None:
        super().__init__(env)
        self._obs_field, self._action_field = _fields(buffer, env.observation_space, env.action_space)
        self._buffer = buffer
        self._number = number
        self._autoresets = _resets_itself(env)
        self._obs: Any = None  # of the next step
        self._first = True  # whether the next step starts an episode
        self._ended = False  # whether the last step ended one

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        seen, info = self.env.reset(seed=seed, options=options)
        self._obs = self._obs_field.arrays(seen)
        self._first = True
        self._ended = False
        return seen, info

    def step(self, action: Any) -> Any:
        if self._obs is None:
            raise StateError(_NOT_RESET)
        is_reset = self._ended and self._autoresets
        taken = None if is_reset else self._action_field.arrays(action)  # An environment may clip it in place.
        result = self.env.step(action)
        seen, reward, terminated, truncated, _ = result
        obs = self._obs
        first = self._first
        self._obs = self._obs_field.arrays(seen)
        self._ended = bool(terminated or truncated)
        self._first = True  # Stays so if this step is not stored.
        if not is_reset:
            stored_reward = np.asarray(reward, np.float64)
            self._buffer.add(obs, taken, stored_reward, self._obs, terminated, truncated, env=self._number, first=first)
            self._first = self._ended
        return result


def _autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # The attribute comes first: some vector environments write their mode into metadata that their class shares.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise ArgumentError(
            f"env.metadata['autoreset_mode']: got {mode!r}, expected a gymnasium.vector.AutoresetMode. "
            "Without it, a reset cannot be told from a step"
        ) from None


def _set_row(row: Any, array: np.ndarray, value: np.ndarray) -> None:
    array[row] = value


class _VectorRecorder(VectorWrapper):
    def __init__(self, env: VectorEnv, buffer: ReplayBuffer, first_env: int) -> None:
        super().__init__(env)
        self._obs_field, self._action_field = _fields(buffer, env.single_observation_space, env.single_action_space)
        self._buffer = buffer
        self._mode = _autoreset_mode(env)
        self._numbers = np.arange(env.num_envs) + first_env if first_env else None
        self._obs: Any = None
        self._first = np.ones(env.num_envs, bool)
        self._ended = np.zeros(env.num_envs, bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        mask = (options or {}).get("reset_mask", slice(None))  # The environment pops it.
        seen, info = self.env.reset(seed=seed, options=options)
        obs = self._obs_field.arrays(seen, self.num_envs)
        if self._obs is None:
            self._obs = obs
        else:  # A wrapper that normalizes may report another value for an environment that was left alone.
            trees.apply(lambda old, new: _set_row(mask, old, new[mask]), self._obs, obs)
        self._first[mask] = True
        self._ended[mask] = False
        return seen, info

    def _true_next_obs(self, obs: Any, info: dict[str, Any] | list[dict[str, Any]]) -> Any:
        if self._mode != AutoresetMode.SAME_STEP or not self._ended.any():
            return obs
        next_obs = trees.apply(np.copy, obs)
        for row in np.flatnonzero(self._ended):
            found = info[row] if isinstance(info, list) else info  # DictInfoToList gives one for each environment.
            if "final_obs" not in found:
                raise FieldError("next_obs: an episode ended in SAME_STEP mode, but info has no 'final_obs'")
            final = found["final_obs"] if isinstance(info, list) else trees.apply(itemgetter(row), found["final_obs"])
            trees.apply(partial(_set_row, row), next_obs, self._obs_field.arrays(final))
        return next_obs

    def step(self, actions: Any) -> Any:
        if self._obs is None:
            raise StateError(_NOT_RESET)
        taken = self._action_field.arrays(actions, self.num_envs)
        result = self.env.step(actions)
        seen, rewards, terminated, truncated, info = result
        is_reset = self._ended & (self._mode == AutoresetMode.NEXT_STEP)
        obs = self._obs
        first = self._first
        self._obs = self._obs_field.arrays(seen, self.num_envs)
        self._ended = np.logical_or(as_array(terminated, "terminated"), as_array(truncated, "truncated"))
        self._first = np.ones(self.num_envs, bool)  # Stays so if these steps are not stored.
        rewards = as_array(rewards, "reward").astype(np.float64)
        next_obs = self._true_next_obs(self._obs, info)
        self._buffer.add_batch(
            obs, taken, rewards, next_obs, terminated, truncated, envs=self._numbers, where=~is_reset, first=first
        )
        self._first = self._ended | is_reset
        return result
