import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, her
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import mmreplay
from mmreplay.integrations.sb3 import HerReplayBuffer, ReplayBuffer
from tests.integrations.test_sb3 import feed

pytestmark = pytest.mark.usefixtures("no_fsync")


def bits(envs=1, size=4, **options):
    return DummyVecEnv([lambda: BitFlippingEnv(size, max_steps=size, **options)] * envs)


def agent(algorithm, env, path, kind=HerReplayBuffer, **options):
    torch.set_num_threads(1)
    buffer = {"replay_buffer_class": kind, "replay_buffer_kwargs": {"path": path, **options.pop("buffer", {})}}
    return algorithm(
        "MultiInputPolicy", env, **{"seed": 0, "device": "cpu", "learning_starts": 20, **buffer, **options}
    )


def frequencies(samples):
    parts = [*samples.observations.values(), samples.actions, *samples.next_observations.values(), *samples[3:5]]
    rows, counts = np.unique(torch.cat([part.double() for part in parts], 1), axis=0, return_counts=True)
    return {row.tobytes(): count / counts.sum() for row, count in zip(rows, counts, strict=True)}


@pytest.mark.parametrize("strategy", ["future", "FINAL", her.GoalSelectionStrategy.EPISODE])
def test_it_draws_as_sb3s_does(path, strategy):
    (env := bits(2)).seed(0)
    arguments = 100, env.observation_space, env.action_space, env, "cpu", 2
    options = {"n_sampled_goal": 3, "goal_selection_strategy": strategy}
    both = HerReplayBuffer(*arguments, **options, path=path), her.HerReplayBuffer(*arguments, **options)
    feed(env, both, 10)
    np.random.seed(0)
    ours, theirs = (buffer.sample(10_000) for buffer in both)
    assert ours.rewards.dtype == theirs.rewards.dtype and ours.actions.dtype == theirs.actions.dtype
    ours, theirs = frequencies(ours), frequencies(theirs)
    assert ours.keys() == theirs.keys() and max(abs(ours[key] - theirs[key]) for key in ours) < 0.015


@pytest.mark.parametrize(("size", "steps"), [(3, 500), pytest.param(10, 15_000, marks=pytest.mark.soak)])
@pytest.mark.soak_part("training")
def test_it_learns_bit_flipping(path, size, steps):
    options = {"train_freq": 2, "target_update_interval": 50, "learning_rate": 1e-2 if size == 3 else 1e-3}
    trained = agent(DQN, bits(size=size), path, exploration_fraction=0.5, batch_size=64, **options).learn(steps)
    ends = []
    env = DummyVecEnv([lambda: Monitor(BitFlippingEnv(size, max_steps=size))])
    env.seed(1)
    evaluate_policy(trained, env, 40, callback=lambda at, _: at["done"] and ends.append(at["info"]["is_success"]))
    assert np.mean(ends) >= 0.8  # Random flips reach about 0.35 with 3 bits, and 0.01 with 10.


def test_saving_loading_and_codecs(path, tmp_path):
    def make():
        return VecNormalize(bits(continuous=True, image_obs_space=True), norm_obs=False)

    first = agent(SAC, make(), path, batch_size=4, buffer={"codecs": "zstd", "snapshots": True}).learn(22)
    first.save(tmp_path / "model")
    first.save_replay_buffer(tmp_path / "buffer")
    first.learn(2)
    second = SAC.load(tmp_path / "model", make())
    second.load_replay_buffer(tmp_path / "buffer")
    assert second.learn(2, reset_num_timesteps=False).replay_buffer.size() == 24
    assert mmreplay.inspect(path)["codec"] == "zstd"


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (HerReplayBuffer, {"copy_info_dict": True}, "infos are not stored"),
        (HerReplayBuffer, {"n_steps": 3, "gamma": 0.9}, "no n-step"),
        (HerReplayBuffer, {"goal_selection_strategy": "random"}, "expected one of"),
        (HerReplayBuffer, {"online_sampling": True}, "online_sampling"),
        (ReplayBuffer, {"n_sampled_goal": 4}, "use HerReplayBuffer"),
    ],
)
def test_what_is_not_supported_is_refused(path, kind, options, message):
    with pytest.raises(mmreplay.ArgumentError, match=message):
        agent(DQN, bits(), path, kind, buffer=options)


def test_it_needs_goals_and_an_ended_episode(path):
    with pytest.raises(mmreplay.ArgumentError, match="needs a Dict"):
        HerReplayBuffer(10, spaces.Discrete(2), spaces.Discrete(2), None, path=path)
    with pytest.raises(mmreplay.EmptyError, match="learning_starts"):
        agent(DQN, bits(size=20), path, learning_starts=0).learn(8)
