"""JPEG frames through each integration. Ray's are in test_ray.py, with its cluster."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict import TensorDict
from torch.utils.data import DataLoader
from torchrl.data import TensorDictReplayBuffer

import mmreplay
from mmreplay.integrations import sb3
from mmreplay.integrations.gymnasium import record
from mmreplay.integrations.torch import ReplayDataset
from mmreplay.integrations.torchrl import Storage
from tests.integrations.envs import Counting
from tests.integrations.test_gymnasium import play
from tests.integrations.test_sb3 import feed
from tests.store.test_jpeg import film, through_a_file

pytestmark = [pytest.mark.usefixtures("no_fsync"), pytest.mark.filterwarnings("ignore:This DataLoader will create")]
CAMERA = spaces.Box(0, 255, (24, 32, 3), np.uint8)


def seen(env, name):
    return through_a_file(np.stack([step[name] for step in env.transitions]))


def test_gymnasium(path):
    with mmreplay.ReplayBuffer(path, None, codecs="jpeg") as buffer:
        play(record(env := Counting(0, CAMERA), buffer), 20)
        batch = buffer.get(buffer.ids)
        assert [len(episode) for episode in buffer.episodes()] == env.lengths
    assert np.array_equal(batch.obs, seen(env, "obs")) and np.array_equal(batch.next_obs, seen(env, "next_obs"))


def test_stable_baselines(path):
    envs = DummyVecEnv([lambda: Counting(0, CAMERA)])
    replay = sb3.ReplayBuffer(50, CAMERA, envs.action_space, "cpu", path=path, codecs="jpeg")
    feed(envs, [replay], 20)
    samples = replay._get_samples(np.arange(20))
    assert np.array_equal(samples.observations, seen(envs.envs[0], "obs"))
    assert np.array_equal(samples.next_observations, seen(envs.envs[0], "next_obs"))


def test_torchrl(path):
    frames = film(21)
    replay = TensorDictReplayBuffer(storage=Storage(path, 50, codecs="jpeg"))
    replay.extend(TensorDict({"pixels": frames[:-1], "next": {"pixels": frames[1:]}}, [20]))
    assert np.array_equal(replay[torch.arange(20)]["next", "pixels"], through_a_file(frames[1:]))


def test_forked_workers_decode_on_threads_of_their_own(path):
    frames = film(30, (120, 160, 3))
    with mmreplay.ReplayBuffer(path, None, codecs="jpeg") as buffer:
        buffer.extend(frames)
        buffer.sample(16)
        dataset, expected = ReplayDataset(buffer, 16, batches=4), through_a_file(frames)
        batches = list(DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="fork"))
    assert len(batches) == 4 and all(np.array_equal(batch.obs, expected[batch.ids]) for batch in batches)
