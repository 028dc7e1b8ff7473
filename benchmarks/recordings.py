"""Random play in real environments, recorded once and replayed to every buffer under test."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numcodecs import Zstd

CACHE = Path(__file__).parent / ".cache"

# name: (steps recorded, side of the rendered image)
_CHEETAH = {"cheetah-64": (20_000, 64), "cheetah-84": (20_000, 84), "cheetah-state": (200_000, 0)}
_ATARI = {"MsPacman": 1_000_000, "Pong": 100_000}


class Episode(NamedTuple):
    """T steps and their T + 1 single frames."""

    frames: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool


def _make_env(name: str) -> Any:
    import gymnasium as gym

    if name in _ATARI:
        import ale_py

        gym.register_envs(ale_py)
        return gym.wrappers.AtariPreprocessing(gym.make(f"ALE/{name}-v5", frameskip=1))
    side = _CHEETAH[name][1]
    if not side:
        return gym.wrappers.DtypeObservation(gym.make("HalfCheetah-v5"), np.float32)
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "osmesa")
    env = gym.make("HalfCheetah-v5", render_mode="rgb_array", width=side, height=side)
    # Software rendering spends nearly all its time on the shadow map.
    env.unwrapped.model.vis.quality.shadowsize = 256  # type: ignore[attr-defined]
    return gym.wrappers.AddRenderObservation(env, render_only=True)


def _record(name: str, folder: Path) -> None:
    steps = _ATARI.get(name) or _CHEETAH[name][0]
    print(f"Recording {steps:,} steps of {name} (once)", file=sys.stderr)
    partial = folder.with_suffix(".partial")
    partial.mkdir(parents=True, exist_ok=True)
    env = _make_env(name)
    env.action_space.seed(0)
    number = 0
    while steps > 0:
        frames, actions, rewards = [env.reset(seed=number)[0]], [], []
        terminated = truncated = False
        while not (terminated or truncated):
            actions.append(env.action_space.sample())
            frame, reward, terminated, truncated, _ = env.step(actions[-1])
            frames.append(frame)
            rewards.append(reward)
        np.savez(
            partial / f"{number:06}.npz",
            frames=np.frombuffer(Zstd(3).encode(np.stack(frames)), np.uint8),
            first=frames[0],
            actions=np.array(actions),
            rewards=np.array(rewards, np.float32),
            terminated=terminated,
        )
        steps -= len(actions)
        number += 1
    env.close()
    partial.rename(folder)


def episodes(name: str) -> Iterator[Episode]:
    """The episodes of a recording, starting over when they run out."""
    folder = CACHE / name
    if not folder.exists():
        _record(name, folder)
    while True:
        for file in sorted(folder.iterdir()):
            with np.load(file) as saved:
                first = saved["first"]
                frames = np.frombuffer(Zstd().decode(saved["frames"]), first.dtype)
                yield Episode(
                    frames.reshape(-1, *first.shape), saved["actions"], saved["rewards"], bool(saved["terminated"])
                )


if __name__ == "__main__":
    for recording in sys.argv[1:] or [*_ATARI, *_CHEETAH]:
        next(episodes(recording))
