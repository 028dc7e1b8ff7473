from functools import partial

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import mmreplay
from mmreplay.integrations.gymnasium import record
from tests.integrations.envs import SPACES, TORQUE, VECTOR, Counting
from tests.model import assert_same, stack

pytestmark = pytest.mark.usefixtures("no_fsync")


@pytest.fixture
def buffer(path):
    with mmreplay.ReplayBuffer(path, 1000) as buffer:
        yield buffer


def check(buffer, number, transitions, lengths):
    """The buffer has exactly the transitions and episodes that this environment went through."""
    episodes = [episode for episode in buffer.episodes() if episode.env == number]
    assert [len(episode) for episode in episodes] == lengths
    assert_same(buffer.get(np.concatenate([episode.ids for episode in episodes])), stack(transitions))


def play(env, steps, resets=True):
    env.action_space.seed(0)
    env.reset(seed=0)
    for _ in range(steps):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if resets and np.any(ended := terminated | truncated):
            env.reset(options={"reset_mask": ended} if np.ndim(ended) else None)


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("autoreset", [False, True])
def test_single(buffer, space, autoreset):
    inner = Counting(0, SPACES[space], TORQUE)
    env = record(gym.wrappers.Autoreset(inner) if autoreset else inner, buffer)
    for _ in range(20):  # Each of these resets in mid-episode.
        play(env, 6, resets=not autoreset)
    check(buffer, 0, inner.transitions, inner.lengths)


@pytest.mark.parametrize("space", ["vector", "discrete", "dict"])
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, partial(SyncVectorEnv, copy=False), AsyncVectorEnv])
def test_vector(buffer, space, mode, kind):
    inner = kind([partial(Counting, number, SPACES[space]) for number in range(3)], autoreset_mode=mode)
    env = record(inner, buffer, first_env=5)
    for steps in (30, 1, 2, 3):
        play(env, steps, resets=mode == AutoresetMode.DISABLED)
    for number, truth in enumerate(zip(inner.get_attr("transitions"), inner.get_attr("lengths"), strict=True)):
        check(buffer, 5 + number, *truth)
    env.close()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_partial_resets_in_any_mode(buffer, mode):
    inner = SyncVectorEnv([partial(Counting, number) for number in range(3)], autoreset_mode=mode)
    env, rng = record(inner, buffer), np.random.default_rng(0)
    env.reset()
    for _ in range(80):
        _, _, terminated, truncated, _ = env.step(rng.integers(3, size=3))
        mask = (rng.random(3) < 0.2) | ((terminated | truncated) & (mode == AutoresetMode.DISABLED))
        if mask.any():
            env.reset(options={"reset_mask": mask})
    for number, one in enumerate(inner.envs):
        check(buffer, number, one.transitions, one.lengths)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_ale_vector_env(path, mode):
    inner = ale_py.AtariVectorEnv("pong", 2, num_threads=1, autoreset_mode=mode, max_num_frames_per_episode=100)
    with mmreplay.ReplayBuffer(path, 1000, frame_stack=4) as buffer:
        play(record(inner, buffer), 60, resets=False)
        episodes = buffer.episodes()
        assert sum(episode.truncated for episode in episodes) >= 4
        for steps in (episode.read() for episode in episodes):  # A reset's observation would not be a shifted stack.
            np.testing.assert_array_equal(steps.obs[:, 1:], steps.next_obs[:, :-1])
            np.testing.assert_array_equal(steps.obs[1:], steps.next_obs[:-1])


def test_infos_as_a_list(buffer):
    inner = SyncVectorEnv([partial(Counting, number) for number in range(3)], autoreset_mode=AutoresetMode.SAME_STEP)
    play(record(gym.wrappers.vector.DictInfoToList(inner), buffer), 30, resets=False)
    for number, one in enumerate(inner.envs):
        check(buffer, number, one.transitions, one.lengths)


def test_native_vector_env(buffer):
    play(record(gym.make_vec("CartPole-v1", 4), buffer), 100, resets=False)
    batch = buffer.get(buffer.ids)
    assert batch.terminated.any() and (batch.reward == 1).all()  # A reset has a reward of 0.


def test_tuples_become_dicts(buffer):
    inner = Counting(0, spaces.Tuple([VECTOR, spaces.Discrete(50)]))
    play(record(inner, buffer), 5)
    assert_same(buffer.get(buffer.ids).obs, stack([dict(zip("01", t["obs"], strict=True)) for t in inner.transitions]))


def test_action_is_stored_as_given_in_the_dtype_of_its_space(buffer):
    class Clipping(Counting):
        def step(self, action):
            return super().step(np.clip(action, -1, 1, out=action))

    env = record(Clipping(action_space=TORQUE), buffer)
    env.reset()
    env.step(np.array([0.1, 3], np.float32))
    env.step(np.array([0.1, 3], np.float64))
    assert_same({"action": buffer.get([0, 1]).action}, {"action": np.float32([[0.1, 3]] * 2)})


@pytest.mark.parametrize(("action", "message"), [(0.5, "0.5"), ([1, 2], "shape"), ("left", "dtype")])
def test_a_refused_action_is_not_taken(buffer, action, message):
    inner = Counting()
    env = record(inner, buffer)
    env.reset()
    env.step(0)
    with pytest.raises(mmreplay.FieldError, match=f"action: .*{message}"):
        env.step(action)
    env.step(1)
    check(buffer, 0, inner.transitions, [2])


def test_refusals(buffer, path):
    with pytest.raises(mmreplay.ArgumentError, match=r"obs\['mission'\]: got the space Text"):
        record(Counting(0, spaces.Dict(mission=spaces.Text(5))), buffer)
    with pytest.raises(mmreplay.ArgumentError, match="env: got str"):
        record("CartPole-v1", buffer)
    with pytest.raises(mmreplay.ArgumentError, match="buffer: got"):
        record(Counting(), path)
    with pytest.raises(mmreplay.StateError, match="open for reading"):
        record(Counting(), mmreplay.open(path))
    with pytest.raises(mmreplay.StateError, match="before reset"):
        record(Counting(), buffer).step(0)
    unknown = gym.make_vec("CartPole-v1", 2)
    unknown.metadata = {}
    with pytest.raises(mmreplay.ArgumentError, match="autoreset_mode"):
        record(unknown, buffer)
    play(record(Counting(), buffer), 3)
    with pytest.raises(mmreplay.FieldError, match=r"obs: .* has float32 \(4,\), but .* has float32 \(3,\)"):
        record(gym.make("CartPole-v1"), buffer)


def test_a_store_with_further_fields_is_refused(buffer):
    buffer.add(np.zeros(3, np.float32), 0, extras={"mu": 1.0})
    with pytest.raises(mmreplay.FieldError, match="has obs, action, mu"):
        record(Counting(), buffer)
