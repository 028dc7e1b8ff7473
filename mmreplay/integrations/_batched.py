"""Recording environments that step many copies at once: Gymnasium's vector ones, and simulators such as Isaac Lab."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from mmreplay.buffer import ReplayBuffer
from mmreplay.errors import ArgumentError, StateError
from mmreplay.integrations._spaces import NOT_RESET, recorded_fields, rows_of, set_rows
from mmreplay.values import trees
from mmreplay.values.casting import as_array
from mmreplay.view import store_of

_DESCRIPTION = ("num_envs", "single_observation_space", "single_action_space")
_FINAL_KEYS = ("final_obs", "final_observation")  # The second is ManiSkill's, and that of Gymnasium before 1.0.


def is_pool(env: Any) -> bool:
    """Whether this is an EnvPool, with no wrapper around it."""
    return hasattr(type(env), "all_env_ids") and hasattr(type(env), "recv")


def is_simulator(env: gym.Env) -> bool:
    """Whether this ``Env`` steps a batch, as Isaac Lab's do."""
    if not all(env.has_wrapper_attr(name) for name in _DESCRIPTION):
        return False
    # A batch of one shows only in the spaces, since a wrapper may have taken its axis off.
    return env.get_wrapper_attr("num_envs") > 1 or env.action_space != env.get_wrapper_attr("single_action_space")


def _autoreset_mode(env: Any) -> AutoresetMode:
    inner = env.unwrapped
    if is_pool(inner):
        return AutoresetMode.NEXT_STEP
    # The attribute comes first: some vector environments write their mode into metadata that their class shares.
    mode = getattr(inner, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None and not isinstance(env, VectorEnv) and getattr(inner, "is_vector_env", False):
        return AutoresetMode.SAME_STEP  # Isaac Lab's mark, from before it named its mode.
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise ArgumentError(
            f"env.metadata['autoreset_mode']: got {mode!r}, expected a gymnasium.vector.AutoresetMode: SAME_STEP if "
            "the step that ends an episode returns the next one's first observation, NEXT_STEP if the step after it "
            "does, or DISABLED if only reset does. Without it, a reset cannot be told from a step"
        ) from None


def _final_in(info: Mapping[str, Any]) -> Any:
    for key in _FINAL_KEYS:
        if key in info:
            return info[key]
    return None


def _is_one_for_each(finals: Any) -> bool:
    """Whether these are separate observations, as Gymnasium lists them, and not one batch of arrays or tensors."""
    return isinstance(finals, list) or (isinstance(finals, np.ndarray) and finals.dtype.hasobject)


@dataclass
class _Steps:
    """The arguments of one ``add_batch``."""

    obs: Any
    action: Any
    reward: np.ndarray
    next_obs: Any
    terminated: np.ndarray
    truncated: np.ndarray
    where: np.ndarray
    first: np.ndarray


class _BatchRecording:
    """The methods of a wrapper that records a batch of environments.

    An environment that resets in the step that ends an episode may not say what it saw last. A terminal step then keeps
    its own obs as next_obs, which no target reads. A step that timed out is left out, and the one before it is marked
    as truncated. A stored flag cannot change, so while that can happen, each step is held back until the next.
    """

    env: Any
    num_envs: int
    single_observation_space: gym.Space
    single_action_space: gym.Space

    def _begin(self, buffer: ReplayBuffer, first_env: int) -> None:
        spaces = self.single_observation_space, self.single_action_space
        self._obs_field, self._action_field = recorded_fields(buffer, *spaces)
        self._buffer = buffer
        self._mode = _autoreset_mode(self.env)
        self._numbers = np.arange(self.num_envs) + first_env if first_env else None
        self._obs: Any = None  # of the next step
        self._first = np.ones(self.num_envs, bool)  # where the next step starts an episode
        self._ended = np.zeros(self.num_envs, bool)  # where the last step ended one
        self._held: _Steps | None = None
        # A VectorEnv is bound to give final observations. After an episode has ended, what it did then decides.
        self._holds_back = self._mode == AutoresetMode.SAME_STEP and not isinstance(self.env, VectorEnv)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        self._add_held()
        mask = (options or {}).get("reset_mask")  # The environment pops it.
        rows = slice(None) if mask is None else as_array(mask, "reset_mask")
        seen, info = self.env.reset(seed=seed, options=options)
        obs = self._obs_field.arrays(seen, self.num_envs)
        if self._obs is None:
            self._obs = obs
        else:  # A wrapper that normalizes may report another value for an environment that was left alone.
            set_rows(self._obs, rows, rows_of(obs, rows))
        self._first[rows] = True
        self._ended[rows] = False
        return seen, info

    def step(self, actions: Any) -> Any:
        if self._obs is None:
            raise StateError(NOT_RESET)
        taken = self._action_field.arrays(actions, self.num_envs)
        result = self.env.step(actions)
        seen, rewards, terminated, truncated, info = result
        is_reset = self._ended & (self._mode == AutoresetMode.NEXT_STEP)
        steps = _Steps(  # All are copies, since a simulator writes each step into the same tensors.
            obs=self._obs,
            action=taken,
            reward=as_array(rewards, "reward").astype(np.float64),
            next_obs=self._obs_field.arrays(seen, self.num_envs),
            terminated=as_array(terminated, "terminated").astype(bool),
            truncated=as_array(truncated, "truncated").astype(bool),
            where=~is_reset,
            first=self._first,
        )
        self._obs = steps.next_obs
        self._ended = steps.terminated | steps.truncated
        self._first = np.ones(self.num_envs, bool)  # Stays so if these steps are not stored.
        if self._mode == AutoresetMode.SAME_STEP and self._ended.any():
            self._end_episodes(steps, info)
        self._add_held()
        if self._holds_back:
            self._held = steps
        else:
            self._add(steps)
        self._first = self._ended | is_reset
        return result

    def _end_episodes(self, steps: _Steps, info: Any) -> None:
        """Take the observations of the new episodes out of ``steps``, which end the old ones."""
        steps.next_obs = trees.apply(np.copy, steps.next_obs)
        missing = self._ended & ~self._fill_in_finals(steps.next_obs, info)
        self._holds_back = bool(missing.any())
        set_rows(steps.next_obs, missing, rows_of(steps.obs, missing))
        timed_out = missing & ~steps.terminated
        steps.where &= ~timed_out
        if self._held is not None:
            self._held.truncated |= timed_out & ~steps.first

    def _fill_in_finals(self, next_obs: Any, info: Any) -> np.ndarray:
        """Put the final observations of ``info`` into ``next_obs``, and return where there was one."""
        if isinstance(info, list):  # DictInfoToList gives one for each environment.
            finals = [_final_in(one) for one in info]
        else:
            finals = _final_in(info)
        found = np.zeros(self.num_envs, bool)
        if finals is None:
            return found
        if not _is_one_for_each(finals):
            batch = self._obs_field.arrays(finals, self.num_envs)
            set_rows(next_obs, self._ended, rows_of(batch, self._ended))
            return self._ended
        for row in np.flatnonzero(self._ended):
            if finals[row] is not None:
                set_rows(next_obs, row, self._obs_field.arrays(finals[row]))
                found[row] = True
        return found

    def _add(self, steps: _Steps) -> None:
        self._buffer.add_batch(**vars(steps), envs=self._numbers)

    def _add_held(self) -> None:
        held = self._held
        if held is not None:
            self._held = None
            self._add(held)

    def close(self, **options: Any) -> Any:
        try:
            if not store_of(self._buffer).is_closed:
                self._add_held()
        finally:
            closed = self.env.close(**options)
        return closed


class VectorRecorder(_BatchRecording, VectorWrapper):
    def __init__(self, env: VectorEnv, buffer: ReplayBuffer, first_env: int) -> None:
        VectorWrapper.__init__(self, env)
        self._begin(buffer, first_env)


class SimulatorRecorder(_BatchRecording, gym.Wrapper):
    def __init__(self, env: gym.Env, buffer: ReplayBuffer, first_env: int) -> None:
        gym.Wrapper.__init__(self, env)
        for name in _DESCRIPTION:
            setattr(self, name, env.get_wrapper_attr(name))
        self._begin(buffer, first_env)
