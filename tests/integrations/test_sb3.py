import pickle
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import mmreplay
from mmreplay.integrations.gymnasium import record
from mmreplay.integrations.sb3 import ReplayBuffer
from mmreplay.store.core import core_of
from tests.integrations.envs import IMAGE, SPACES, TORQUE, VECTOR, Counting
from tests.model import assert_same

pytestmark = pytest.mark.usefixtures("no_fsync")


def vec_env(envs=1, space=VECTOR, actions=None):
    return DummyVecEnv([partial(Counting, number, space, actions) for number in range(envs)])


def feed(env, targets, steps):
    """Add as SB3's collect_rollouts does."""
    env.action_space.seed(0)
    obs = env.reset()
    for _ in range(steps):
        action = np.array([env.action_space.sample() for _ in range(env.num_envs)])
        new_obs, reward, done, infos = env.step(action)
        next_obs = pickle.loads(pickle.dumps(new_obs))
        for i in np.flatnonzero(done):
            last = infos[i]["terminal_observation"]
            for array, value in (
                [(next_obs[key], last[key]) for key in last] if isinstance(last, dict) else [(next_obs, last)]
            ):
                array[i] = value
        for target in targets:
            target.add(*pickle.loads(pickle.dumps((obs, next_obs, action, reward, done, infos))))
        obs = new_obs


def assert_same_samples(ours, theirs, env=None):
    samples = []
    for buffer in (ours, theirs):
        np.random.seed(1)
        samples.append(buffer.sample(64, env))
    assert type(samples[0]) is type(samples[1])
    assert_same(*({name: value for name, value in s._asdict().items() if value is not None} for s in samples))
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)


def pair(path, env, size, kind=buffers.ReplayBuffer, resume=None, **options):
    arguments = size, env.observation_space, env.action_space, "cpu", env.num_envs
    return ReplayBuffer(*arguments, path=path, resume=resume, **options), kind(*arguments, **options)


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize(("envs", "size"), [(1, 1), (1, 7), (3, 50), (3, 1000)])
def test_same_samples_as_sb3(path, space, envs, size):
    env = vec_env(envs, SPACES[space])
    both = pair(path, env, size, buffers.DictReplayBuffer if space == "dict" else buffers.ReplayBuffer)
    for steps in (1, 40):
        feed(env, both, steps)
        assert_same_samples(*both)


def test_steps_after_the_first_are_converted_and_checked_too(path):
    env = vec_env(3, actions=TORQUE)
    both = pair(path, env, 60)
    feed(env, both, 5)
    obs, action, done = env.reset(), np.ones((3, *TORQUE.shape)), np.array([0.0, 1.0, 0.0])
    for buffer in both:
        buffer.add(obs, obs + 1, action, [1, 2, 3], done, [{}, {}, {}])
        buffer.add(obs, obs + 2, action, np.ones(3, np.float32), done > 0, ({}, {"TimeLimit.truncated": True}, {}))
    with pytest.raises(mmreplay.FieldError, match="obs"):
        both[0].add(obs[:2], obs[:2], action, np.ones(3, np.float32), done > 0, [{}, {}, {}])
    assert_same_samples(*both)
    both[0].close()
    feed(env, both, 5)
    assert_same_samples(*both)


@pytest.mark.parametrize(
    "actions", [TORQUE, spaces.Box(-1, 1, (2, 2), np.float64), spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(3)]
)
@pytest.mark.parametrize("timeouts", [True, False])
def test_action_spaces_and_timeouts(path, actions, timeouts):
    env = vec_env(2, VECTOR, actions)
    both = pair(path, env, 30, handle_timeout_termination=timeouts)
    feed(env, both, 40)
    assert_same_samples(*both)


@pytest.mark.parametrize("n_steps", [1, 3, 5])
@pytest.mark.parametrize("size", [21, 1000])
@pytest.mark.usefixtures("both_paths")
def test_n_steps_with_clipped_normalization(path, n_steps, size):
    env = vec_env(3)
    both = pair(path, env, size, buffers.NStepReplayBuffer, n_steps=n_steps, gamma=0.9)
    feed(env, both, 40)
    normalizer = VecNormalize(env, clip_reward=0.7)
    feed(normalizer, [], 20)
    assert_same_samples(*both)
    assert_same_samples(*both, normalizer)


def model(algorithm, env, path=None, **options):
    torch.set_num_threads(1)
    if path is not None:
        n_step = {"n_steps": options.pop("n_steps"), "gamma": 0.99} if "n_steps" in options else {}
        options.update(replay_buffer_class=ReplayBuffer, replay_buffer_kwargs={"path": path, **n_step})
    space = env.observation_space
    policy = (
        "MultiInputPolicy" if isinstance(space, spaces.Dict) else "CnnPolicy" if len(space.shape) > 2 else "MlpPolicy"
    )
    small = {"buffer_size": 50, "learning_starts": 10, "batch_size": 8, "policy_kwargs": {"net_arch": [8]}}
    return algorithm(policy, env, **{"seed": 0, "device": "cpu", **small, **options})


@pytest.mark.parametrize(
    ("algorithm", "make_env", "options", "stacks"),
    [
        (DQN, vec_env, {}, [1]),
        (DQN, lambda: vec_env(3), {"n_steps": 3}, [1]),
        (DQN, lambda: VecFrameStack(vec_env(2, IMAGE), 4), {}, [4]),
        (DQN, lambda: VecFrameStack(vec_env(2, spaces.Dict(pixels=IMAGE, state=VECTOR)), 3), {}, [3, 1]),
        (SAC, lambda: VecNormalize(vec_env(2, VECTOR, TORQUE)), {"n_steps": 2}, [1]),
        (SAC, lambda: VecNormalize(vec_env(2, spaces.Dict(a=VECTOR, b=VECTOR), TORQUE)), {}, [1, 1]),
        (TD3, lambda: vec_env(2, VECTOR, TORQUE), {}, [1]),
    ],
)
def test_training_gives_the_same_weights_as_on_sb3s_buffer(path, algorithm, make_env, options, stacks):
    theirs = model(algorithm, make_env(), **options).learn(90)
    ours = model(algorithm, make_env(), path, **options).learn(90)
    assert ours._n_updates > 0
    assert_same(ours.policy.state_dict(), theirs.policy.state_dict())
    assert [leaf.stack for leaf in core_of(ours.replay_buffer.buffer._store).contents.schema.under("obs")] == stacks


@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_repeated_learn_starts_new_episodes_quietly(path):
    agent = model(DQN, vec_env(), path, train_freq=1, buffer_size=1000, optimize_memory_usage=True)
    for _ in range(40):
        agent.learn(2)
    assert [len(e) for e in agent.replay_buffer.buffer.episodes()] == agent.env.envs[0].lengths


def test_save_and_load(path, tmp_path):
    agent = model(DQN, vec_env(), path, buffer_size=1000)
    assert not path.exists()
    agent.learn(20).save(tmp_path / "model")
    agent.save_replay_buffer(tmp_path / "buffer")

    loaded = DQN.load(tmp_path / "model", vec_env())  # as for evaluation, while the first still trains
    assert loaded.replay_buffer.size() == 20
    agent.learn(20)
    with pytest.raises(mmreplay.LockedError, match="this process"):
        loaded.learn(4)

    agent.replay_buffer.buffer.commit()
    with pytest.warns(mmreplay.MMReplayWarning, match="saved after 20 steps, .* has had 40"):
        loaded.load_replay_buffer(tmp_path / "buffer")
    loaded.learn(20)
    assert loaded.replay_buffer.size() == 60
    with pytest.raises(mmreplay.LockedError):
        agent.learn(4)

    loaded.cycle = loaded
    del loaded
    assert DQN.load(tmp_path / "model", vec_env()).learn(20).replay_buffer.size() == 80


def test_loading_needs_the_store(path, tmp_path):
    ours, _ = pair(path, vec_env(), 100)
    feed(vec_env(), [ours], 5)
    ours.buffer.snapshot(tmp_path / "early")
    feed(vec_env(), [ours], 5)
    saved = pickle.dumps(ours)
    ours.close()
    mmreplay.restore(tmp_path / "early", path)
    with pytest.raises(mmreplay.StateError, match=r"saved after 10 steps, .* only 5"):
        pickle.loads(saved)
    shutil.rmtree(path)
    with pytest.raises(mmreplay.StoreNotFoundError):
        pickle.loads(saved)


def test_resume_and_reset_match_a_buffer_that_stayed_in_ram(path):
    env = vec_env(2)
    _, theirs = pair(path, env, 20)
    for steps, reset in [(7, False), (9, False), (3, True), (2, False), (11, False)]:
        ours, _ = pair(path, env, 20, resume=True)
        if reset:
            ours.reset()
            theirs.reset()
        feed(env, [ours, theirs], steps)
        ours.buffer.commit(meta={"steps": steps})  # The caller's meta does not bring hidden steps back.
        ours.close()
        assert_same_samples(ours, theirs)
        assert ours.buffer.meta == {"steps": steps}


@pytest.mark.parametrize(("envs", "size"), [(3, 20), (4, 20), (1, 50)])
def test_resume_with_other_envs_or_size_draws_every_step(path, envs, size):
    first, _ = pair(path, vec_env(2), 20)
    feed(vec_env(2), [first], 13)
    first.close()
    second, _ = pair(path, vec_env(envs), size, resume=True)
    feed(DummyVecEnv([partial(Counting, 9 + number) for number in range(envs)]), [second], 1)
    np.random.seed(0)
    stored = second.buffer.get(second.buffer.ids).obs
    assert len(stored) == min(size, 20 + envs)
    np.testing.assert_array_equal(np.unique(second.sample(2000).observations, axis=0), np.unique(stored, axis=0))


def test_trains_on_a_recorded_store(path):
    with mmreplay.ReplayBuffer(path, 50, alpha=0.5) as buffer:
        env = record(Counting(), buffer)
        env.reset()
        env.step(1)
    kwargs = {"path": path, "resume": True}
    agent = model(DQN, vec_env(), replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=kwargs)
    assert agent.replay_buffer.sample(2).rewards.tolist() == [[np.float32(1.1)]] * 2
    assert agent.learn(20).replay_buffer.size() == 21


def test_cleanrl_calls(path):
    envs = SyncVectorEnv([partial(Counting, n) for n in range(2)], autoreset_mode=AutoresetMode.SAME_STEP)
    arguments = 100, envs.single_observation_space, envs.single_action_space, torch.device("cpu")
    options = {"n_envs": 2, "handle_timeout_termination": False}
    both = ReplayBuffer(*arguments, **options, path=path), buffers.ReplayBuffer(*arguments, **options)
    obs, _ = envs.reset()
    for step in range(150):
        actions = np.array([step % 3, 1])
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)
        real_next_obs = next_obs.copy()
        for i in np.flatnonzero(truncations):
            real_next_obs[i] = infos["final_obs"][i]
        for buffer in both:
            buffer.add(obs, real_next_obs, actions, rewards, terminations, infos)
        obs = next_obs
    assert_same_samples(*both)
    with pytest.raises(mmreplay.ArgumentError, match="handle_timeout_termination=False"):
        ReplayBuffer(*arguments, n_envs=2, path=path).add(obs, obs, actions, rewards, terminations, infos)


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (VECTOR, {"path": None}, "replay_buffer_kwargs"),
        (VECTOR, {"n_steps": 3}, "without gamma"),
        (VECTOR, {"stack_axis": -1}, "without frame_stack"),
        (VECTOR, {"commit_interval": -1}, "commit_interval"),
        (spaces.Text(4), {}, "obs: got the space Text"),
        (spaces.Tuple([VECTOR]), {}, "flat Dict"),
        (spaces.Dict(a=spaces.Dict(b=VECTOR)), {}, "flat Dict"),
    ],
)
def test_bad_arguments(path, space, options, message):
    with pytest.raises(mmreplay.ArgumentError, match=message):
        ReplayBuffer(10, space, TORQUE, **{"path": path, **options})


def test_refusals_lose_nothing(path):
    env = vec_env()
    ours, theirs = pair(path, env, 10)
    with pytest.raises(mmreplay.EmptyError):
        ours.sample(1)
    feed(env, [ours, theirs], 4)
    with pytest.raises(mmreplay.FieldError, match=r"obs: got shape \(2, 3\)"):
        feed(vec_env(2), [ours], 1)
    with pytest.raises(mmreplay.StateError, match="cannot be set"):
        ours.pos = 0
    ours.close()
    with pytest.raises(mmreplay.FieldError, match=r"action: .* float32 \(2,\), but .* int64 \(\)"):
        ReplayBuffer(10, VECTOR, TORQUE, path=path)
    with pytest.raises(mmreplay.StoreExistsError):
        feed(env, [ReplayBuffer(10, VECTOR, env.action_space, path=path, resume=False)], 1)
    with pytest.raises(mmreplay.ArgumentError, match="compact"):
        feed(env, [ReplayBuffer(5, VECTOR, env.action_space, path=path)], 1)
    assert_same_samples(ours, theirs)
