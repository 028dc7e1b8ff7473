"""``record`` on environments that step a batch without keeping to Gymnasium's rules for one."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import mmreplay
from mmreplay.integrations.gymnasium import record
from tests.integrations.envs import Counting
from tests.integrations.simulators import EarlyPool, Lab, Pool
from tests.integrations.test_gymnasium import check, play

pytestmark = pytest.mark.usefixtures("no_fsync")


@pytest.fixture
def buffer(path):
    with mmreplay.ReplayBuffer(path, 1000) as buffer:
        yield buffer


def drive(env, steps):
    generator = torch.Generator().manual_seed(steps)
    env.reset()
    for _ in range(steps):
        env.step(torch.rand(env.num_envs, 2, generator=generator))


def without_final_observations(env):
    """The steps, and the lengths of the episodes, that can be known of an environment that hides how each ended."""
    steps, lengths, start = [], [], 0
    for length in env.lengths:
        *episode, last = env.transitions[start : start + length]
        start += length
        if last["terminated"]:
            episode.append({**last, "next_obs": last["obs"]})
        elif not last["truncated"]:
            episode.append(last)
        elif episode:
            episode[-1] = {**episode[-1], "truncated": True}
        steps += episode
        lengths += [len(episode)] if episode else []
    return steps, lengths


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("wrap", [lambda env: env, gym.wrappers.OrderEnforcing])
def test_a_simulator_that_gives_no_final_observations(buffer, count, wrap):
    lab = Lab(count)
    env = record(wrap(lab), buffer, first_env=2)
    for steps in (70, 1, 2, 3, 4):
        drive(env, steps)
    env.close()
    assert lab.closed and env.unwrapped is lab
    for number, one in enumerate(lab.envs):
        check(buffer, 2 + number, *without_final_observations(one))


@pytest.mark.parametrize("key", ["final_obs", "final_observation"])
def test_a_simulator_that_gives_them(buffer, key):
    lab = Lab(3, key)
    lab.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
    drive(record(lab, buffer), 40)
    for number, one in enumerate(lab.envs):
        check(buffer, number, one.transitions, one.lengths)


def test_the_step_that_is_held_back_is_lost_if_the_buffer_closes_first(path):
    lab = Lab(1)
    with mmreplay.ReplayBuffer(path, 10) as buffer:
        env = record(lab, buffer)
        drive(env, 3)
    env.close()
    assert lab.closed and len(mmreplay.open(path)) == 2


def test_a_vector_env_that_gives_no_final_observations(buffer):
    class Silent(VectorWrapper):
        def step(self, actions):
            return *self.env.step(actions)[:4], {}

    inner = SyncVectorEnv([partial(Counting, number) for number in range(3)], autoreset_mode=AutoresetMode.SAME_STEP)
    env = record(Silent(inner), buffer)
    play(env, 40, resets=False)
    env.close()
    for number, one in enumerate(inner.envs):
        steps, lengths = without_final_observations(one)
        if number == 0:  # Its timeout was the first sign, and the step before that had been stored.
            steps[lengths[0] - 1]["truncated"] = False
        check(buffer, number, steps, lengths)


def test_a_batch_of_one_whose_axis_a_wrapper_took_off_is_a_single_env(buffer):
    inner = Counting()
    inner.num_envs = 1
    inner.single_observation_space, inner.single_action_space = inner.observation_space, inner.action_space
    play(record(inner, buffer), 9)
    check(buffer, 0, inner.transitions, inner.lengths)


def test_a_simulator_must_say_how_it_resets_and_that_it_is_a_batch(buffer):
    lab = Lab(2)
    lab.is_vector_env = False
    with pytest.raises(mmreplay.ArgumentError, match="SAME_STEP if the step that ends"):
        record(lab, buffer)
    lab.observation_space = gym.vector.utils.batch_space(lab.single_observation_space, 2)
    del lab.single_observation_space
    env = record(lab, buffer)
    env.reset()
    with pytest.raises(mmreplay.ArgumentError, match="many flags, expected one"):
        env.step(torch.zeros(2, 2))
    assert len(buffer) == 0


@pytest.mark.parametrize("kind", [Pool, EarlyPool])
def test_a_pool_that_steps_and_resets_any_of_its_envs(buffer, kind):
    pool = kind(4)
    env, rng = record(pool, buffer, first_env=1), np.random.default_rng(0)
    with pytest.raises(mmreplay.StateError, match="before reset"):
        env.step(np.zeros(4, int))
    env.reset()
    for turn in range(60):
        some = rng.permutation(4)[: rng.integers(1, 5)]
        env.step(rng.integers(3, size=4))
        env.step(rng.integers(3, size=len(some)), some)
        if turn % 5 == 0:
            env.reset(some)
    for number, one in enumerate(pool.envs):
        check(buffer, 1 + number, one.transitions, one.lengths)


@pytest.mark.parametrize("kind", [Pool, EarlyPool])
def test_an_asynchronous_pool(buffer, kind):
    pool = kind(4, batch_size=2)
    env, rng = record(pool, buffer), np.random.default_rng(0)
    env.async_reset()
    for _ in range(100):
        *_, info = env.recv()
        env.send(rng.integers(3, size=2), info["env_id"])
    while pool.waiting:
        env.recv()
    for number, one in enumerate(pool.envs):
        check(buffer, number, one.transitions, one.lengths)


def test_a_pool_of_games_for_two_is_refused(buffer):
    with pytest.raises(mmreplay.ArgumentError, match="2 players"):
        record(Pool(2, players=2), buffer)
