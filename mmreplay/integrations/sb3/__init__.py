"""Replay buffer classes for Stable-Baselines3's off-policy algorithms, and for CleanRL scripts."""

# ruff: noqa: E402
from mmreplay.values import checks

checks.require("stable_baselines3", "sb3")

from mmreplay.integrations.sb3._buffer import ReplayBuffer
from mmreplay.integrations.sb3._her import HerReplayBuffer

__all__ = ["HerReplayBuffer", "ReplayBuffer"]

ReplayBuffer.__module__ = HerReplayBuffer.__module__ = __name__  # Saved models and buffers name their class by this.
