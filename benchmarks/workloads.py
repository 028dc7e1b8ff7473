"""Recordings, shaped into the transitions that an agent would add."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from benchmarks import recordings


class Steps(NamedTuple):
    """Arrays with a row for each step, in the order of the arguments of ``add``."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray

    def rows(self, index: object) -> Steps:
        return Steps(*(array[index] for array in self))  # type: ignore[call-overload]


@dataclass(frozen=True)
class Workload:
    title: str
    recording: str
    stack: int = 1
    noise: bool = False  # replace every frame by random bytes

    def episodes(self, count: int) -> Iterator[Steps]:
        """Exactly ``count`` steps, an episode at a time. Stacks are channel-first."""
        rng = np.random.default_rng(0)
        for frames, actions, rewards, terminated in recordings.episodes(self.recording):
            length = min(count, len(actions))
            if self.noise:
                frames = rng.integers(0, 256, frames.shape, np.uint8)
            if self.stack > 1:
                frames = np.moveaxis(frames, -1, 1) if frames.ndim == 4 else frames
                stacks = frames[np.maximum(np.arange(length + 1)[:, None] + np.arange(1 - self.stack, 1), 0)]
                frames = np.ascontiguousarray(stacks.reshape(length + 1, -1, *frames.shape[-2:]))
            last = np.arange(length) == length - 1
            flags = last & terminated, last & (not terminated)
            yield Steps(frames[:length], actions[:length], rewards[:length], frames[1 : length + 1], *flags)
            if not (count := count - length):
                return

    def joined(self, count: int) -> Steps:
        return Steps(*map(np.concatenate, zip(*self.episodes(count), strict=True)))

    def in_lock_step(self, envs: int, count: int) -> Iterator[Steps]:
        """Batches with one step from each of ``envs`` environments, which play different episodes."""
        source = self.episodes(2 * count + 2000 * envs)

        def environment() -> Iterator[Steps]:
            for episode in iter(lambda: next(source), None):
                yield from map(episode.rows, range(len(episode.obs)))

        players = [environment() for _ in range(envs)]
        for _ in range(count // envs):
            yield Steps(*map(np.array, zip(*map(next, players), strict=True)))


MS_PACMAN = Workload("MsPacman", "MsPacman", 4)
PONG = Workload("Pong", "Pong", 4)
NOISE = Workload("Incompressible 4×84×84", "MsPacman", 4, noise=True)
RGB = Workload("Rendered 64×64×3", "cheetah-64")
RGB_STACKS = Workload("Rendered 3×84×84, stacks of 3", "cheetah-84", 3)
VECTOR = Workload("Vector", "cheetah-state")
