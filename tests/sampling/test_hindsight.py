import numpy as np
import pytest

import mmreplay
from mmreplay import Hindsight
from tests.sampling.histories import assert_frequencies


def observe(env, episode, t):
    """The achieved goal says where it was reached. No stored goal is ever achieved."""
    return {"achieved_goal": np.float32([env, episode, t]), "desired_goal": np.float32([-1, -1, -1]), "state": t}


def reached(achieved, desired):
    return (achieved == desired).all(axis=1)


def reward(achieved, desired):
    return reached(achieved, desired) - 1.0


@pytest.fixture(params=[1, 3])
def played(request, path):
    """A wrapped buffer, and for each episode the times of its stored steps."""
    rng, places, log = np.random.default_rng(0), {}, []
    with mmreplay.ReplayBuffer(path, 150, seed=0) as buffer:
        for _ in range(200):
            env = int(rng.integers(request.param))
            episode, t = places.get(env, (0, 0))
            buffer.add(
                observe(env, episode, t), [env, episode, t], -1, observe(env, episode, t + 1), False, t == 36, env=env
            )
            places[env] = (episode + 1, 0) if t == 36 else (episode, t + 1)
            log.append((env, episode, t))
        times = {}
        for env, episode, t in log[50:]:
            times.setdefault((env, episode), []).append(t)
        yield buffer, times


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_goals_come_evenly_from_the_right_steps(played, strategy):
    buffer, times = played
    batch = buffer.sample(60_000, hindsight=Hindsight(reward, strategy, ratio=1))
    goals = batch.obs["desired_goal"]
    np.testing.assert_array_equal(goals, batch.next_obs["desired_goal"])
    np.testing.assert_array_equal(goals[:, :2], batch.action[:, :2])
    np.testing.assert_array_equal(batch.obs["achieved_goal"], batch.action)
    np.testing.assert_array_equal(batch.reward, reward(batch.next_obs["achieved_goal"], goals))
    for step in buffer.ids:
        env, episode, t = buffer.get(step).action.tolist()
        stored = times[env, episode]
        sources = {"future": stored[stored.index(t) :], "final": stored[-1:], "episode": stored}[strategy]
        assert_frequencies(goals[batch.ids == step, 2] - 1, dict.fromkeys(sources, 1))


def test_the_other_steps_and_the_store_keep_their_goals(played):
    buffer, _ = played
    batch = buffer.sample(5000, hindsight=Hindsight(reward))
    kept = batch.obs["desired_goal"][:, 0] == -1
    assert_frequencies(kept, {True: 0.2, False: 0.8})
    assert (batch.reward[kept] == -1).all()
    assert (buffer.get(buffer.ids).obs["desired_goal"] == -1).all()


@pytest.mark.parametrize("ends", [False, True])
def test_with_n_step_and_history(played, ends):
    buffer, times = played
    hindsight = Hindsight(reward, ratio=1, terminated=reached if ends else None)
    batch = buffer.sample(400, n_step=3, gamma=0.5, history=2, hindsight=hindsight)
    assert (batch.obs["desired_goal"] == batch.next_obs["desired_goal"][:, :1]).all()
    for i, (env, episode, t) in enumerate(batch.action.tolist()):
        goal = int(batch.obs["desired_goal"][i, 0, 2])
        outcomes = [u for u in range(t + 1, t + 4) if u - 1 in times[env, episode] and not (ends and u > goal)]
        terminated = ends and outcomes[-1] == goal
        assert batch.reward[i] == sum(0.5**k * -(u != goal) for k, u in enumerate(outcomes))
        assert (batch.terminated[i], batch.discounts[i]) == (terminated, 0 if terminated else 0.5 ** len(outcomes))
        assert batch.next_obs["state"][i].tolist() == [outcomes[-1] - 1, outcomes[-1]]


def test_a_reward_function_that_is_not_vectorised(played):
    with pytest.raises(mmreplay.ArgumentError, match=r"reward returned shape \(\) for 8 goals"):
        played[0].sample(8, hindsight=Hindsight(lambda a, d: -np.linalg.norm(a - d), ratio=1))


@pytest.mark.parametrize("options", [{"strategy": "random"}, {"ratio": 4}, {"terminated": True}])
def test_bad_options(options):
    with pytest.raises(mmreplay.ArgumentError, match=next(iter(options))):
        Hindsight(reward, **options)
