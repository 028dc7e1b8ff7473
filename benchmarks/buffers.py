"""mmreplay and its peers behind one interface, each set up as its own documentation advises.

``prepare`` puts steps into the form that a buffer takes, outside any timing, so ``add`` is the library's own call.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cpprb
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers as sb3
from tensordict import TensorDict
from torchrl import data as rl

import mmreplay
from benchmarks.workloads import Steps, Workload

logging.getLogger("torchrl").setLevel(logging.WARNING)


class Buffer:
    name: str
    sample: Callable[[int], Any]
    exact_at_ends = True  # whether next_obs is right at an episode's last step

    def extend(self, episode: Steps) -> None:
        raise NotImplementedError

    def prepare(self, steps: Steps, *, batched: bool) -> Callable[[], Any]:
        """A call that adds one step, or one step of each of many environments."""
        raise NotImplementedError

    def get(self, ids: np.ndarray) -> list[Any]:
        """obs, action, reward and next_obs, in the order that they were added."""
        raise NotImplementedError

    def finish(self) -> None:
        """Complete any work that adds have left to the background."""


class MMReplay(Buffer):
    name = "mmreplay"

    def __init__(self, workload: Workload, capacity: int, path: Path, **options: Any) -> None:
        self.buffer = mmreplay.ReplayBuffer(path, capacity, frame_stack=workload.stack, **options)
        self.sample = self.buffer.sample

    def extend(self, episode: Steps) -> None:
        self.buffer.extend(*episode)

    def prepare(self, steps: Steps, *, batched: bool) -> Callable[[], Any]:
        return partial(self.buffer.add_batch if batched else self.buffer.add, *steps)

    def get(self, ids: np.ndarray) -> list[Any]:
        return list(self.buffer.get(ids).unpack("obs", "action", "reward", "next_obs"))

    def finish(self) -> None:
        self.buffer.commit()


class SB3(Buffer):
    def __init__(
        self,
        example: Steps,
        capacity: int,
        *,
        optimized: bool = False,
        envs: int = 1,
        kind: Any = sb3.ReplayBuffer,
        **options: Any,
    ) -> None:
        self.name, self.exact_at_ends = "SB3 optimized" if optimized else "SB3", not optimized
        obs = spaces.Box(0, 255, example.obs.shape, example.obs.dtype)
        action = spaces.Box(-1, 1, example.action.shape) if example.action.ndim else spaces.Discrete(18)
        memory = {"optimize_memory_usage": optimized, "handle_timeout_termination": not optimized}
        self.buffer = kind(capacity, obs, action, "cpu", n_envs=envs, **memory, **options)
        self.sample = self.buffer.sample

    def extend(self, episode: Steps) -> None:
        for i in range(len(episode.obs)):
            self.prepare(episode.rows(i), batched=False)()

    def prepare(self, steps: Steps, *, batched: bool) -> Callable[[], Any]:
        obs, action, reward, next_obs, terminated, truncated = steps if batched else steps.rows(None)
        infos = [{"TimeLimit.truncated": flag} for flag in truncated.tolist()]
        return partial(self.buffer.add, obs, next_obs, action, reward, terminated | truncated, infos)

    def get(self, ids: np.ndarray) -> list[Any]:
        batch = self.buffer._get_samples(ids)
        return [batch.observations, batch.actions, batch.rewards, batch.next_observations]


class Cpprb(Buffer):
    """``compressed`` stores each frame once, which cpprb can do only for frames on the last axis."""

    def __init__(
        self,
        example: Steps,
        capacity: int,
        *,
        compressed: bool = False,
        stack: int = 1,
        kind: Any = cpprb.ReplayBuffer,
        **options: Any,
    ) -> None:
        self.name = "cpprb compressed" if compressed else "cpprb"
        self._stack, self._compressed = stack if compressed else 1, compressed
        obs = {"shape": self._to_layout(example.obs[None]).shape[1:], "dtype": example.obs.dtype}
        fields = {
            "obs": obs,
            "act": {"shape": example.action.shape or 1, "dtype": example.action.dtype},
            "rew": {},
            "done": {},
        }
        if compressed:
            options.update(next_of="obs", stack_compress="obs" if stack > 1 else None)
        self.buffer = kind(capacity, fields if compressed else {**fields, "next_obs": obs}, **options)
        self.sample = self.buffer.sample

    def _to_layout(self, obs: np.ndarray) -> np.ndarray:
        if self._stack == 1:
            return obs
        return np.ascontiguousarray(np.moveaxis(obs.reshape(len(obs), self._stack, -1), 1, -1))

    def extend(self, episode: Steps) -> None:
        self.prepare(episode, batched=True)()
        self.buffer.on_episode_end()

    def prepare(self, steps: Steps, *, batched: bool) -> Callable[[], Any]:
        obs, next_obs = (
            self._to_layout(a) if batched else self._to_layout(a[None])[0] for a in (steps.obs, steps.next_obs)
        )
        add = partial(
            self.buffer.add, obs=obs, act=steps.action, rew=steps.reward, next_obs=next_obs, done=steps.terminated
        )
        if self._compressed and not batched and (steps.terminated or steps.truncated):
            return lambda: (add(), self.buffer.on_episode_end())
        return add

    def get(self, ids: np.ndarray) -> list[Any]:
        batch = self.buffer._encode_sample(ids)
        obs, next_obs = (
            np.moveaxis(batch[key], -1, 1) if self._stack > 1 else batch[key] for key in ("obs", "next_obs")
        )
        return [obs, batch["act"], batch["rew"], next_obs]


class TorchRL(Buffer):
    def __init__(self, storage: str, capacity: int, scratch: Path, **options: Any) -> None:
        self.name = f"TorchRL {storage}"
        make = {
            "tensor": rl.LazyTensorStorage,
            "memmap": partial(rl.LazyMemmapStorage, scratch_dir=scratch / "torchrl", existsok=True),
            "compressed": rl.CompressedListStorage,
        }[storage]
        self.buffer = rl.ReplayBuffer(storage=make(capacity), **options)
        self.sample = self.buffer.sample

    def extend(self, episode: Steps) -> None:
        self.prepare(episode, batched=True)()

    def prepare(self, steps: Steps, *, batched: bool) -> Callable[[], Any]:
        obs, action, reward, next_obs, terminated, truncated = (torch.tensor(array) for array in steps)
        outcome = {"observation": next_obs, "reward": reward, "terminated": terminated, "done": terminated | truncated}
        step = TensorDict({"observation": obs, "action": action, "next": outcome}, [len(obs)] if batched else [])
        return partial(self.buffer.extend if batched else self.buffer.add, step)

    def get(self, ids: np.ndarray) -> list[Any]:
        batch = self.buffer[torch.from_numpy(ids)]
        return [batch["observation"], batch["action"], batch["next", "reward"], batch["next", "observation"]]


class BareRing(Buffer):
    """A floor: one preallocated array for each field, and no checks."""

    name = "floor: bare NumPy ring"

    def __init__(self, example: Steps, capacity: int) -> None:
        self._arrays = [np.zeros((capacity, *value.shape), value.dtype) for value in example]
        self._capacity, self._count, self._rng = capacity, 0, np.random.default_rng(0)

    def sample(self, size: int) -> list[Any]:  # type: ignore[override]
        ids = self._rng.integers(0, min(self._count, self._capacity), size)
        return [array.take(ids, axis=0) for array in self._arrays]

    def _add(self, steps: Steps, count: int | None) -> None:
        at = self._count % self._capacity
        place = at if count is None else slice(at, at + count)
        for array, value in zip(self._arrays, steps, strict=False):
            array[place] = value
        self._count += count or 1

    def extend(self, episode: Steps) -> None:
        self._add(episode, len(episode.obs))

    def prepare(self, steps: Steps, *, batched: bool) -> Callable[[], Any]:
        return partial(self._add, steps, len(steps.obs) if batched else None)

    def get(self, ids: np.ndarray) -> list[Any]:
        return [array[ids] for array in self._arrays[:4]]


def peers(workload: Workload, capacity: int, scratch: Path, *, envs: int = 1) -> list[Buffer]:
    example = workload.joined(1).rows(0)
    found: list[Buffer] = [
        SB3(example, capacity, envs=envs),
        SB3(example, capacity, envs=envs, optimized=True),
        Cpprb(example, capacity),
    ]
    if envs == 1:  # cpprb shares memory between consecutive rows, so it cannot for interleaved environments.
        found.append(Cpprb(example, capacity, compressed=True, stack=workload.stack))
    storages = ["tensor", "memmap", *(["compressed"] if example.obs.ndim > 1 else [])]  # The last is for images.
    return found + [TorchRL(storage, capacity, scratch) for storage in storages]


def fill(workload: Workload, count: int, buffers: list[Buffer]) -> None:
    for episode in workload.episodes(count):
        for buffer in buffers:
            buffer.extend(episode)
    for buffer in buffers:
        buffer.finish()


def check_equal(workload: Workload, count: int, buffers: list[Buffer]) -> None:
    """Every buffer returns the recording's own steps for the same indices."""
    rng, start = np.random.default_rng(1), 0
    for episode in workload.episodes(count):
        length = len(episode.obs)
        places = np.unique([0, length - 1, *rng.integers(0, length, 4)])
        for buffer in buffers:
            # SB3's optimized mode overwrites each episode's last observation, and the first row once it is full.
            kept = places if buffer.exact_at_ends else places[(places < length - 1) & (start + places > 0)]
            for got, expected in (
                zip(buffer.get(start + kept), episode.rows(kept)[:4], strict=True) if len(kept) else ()
            ):
                np.testing.assert_array_equal(np.asarray(got).reshape(expected.shape), expected, err_msg=buffer.name)
        start += length
