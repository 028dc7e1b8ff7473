"""Many runs with the same arguments, and the libraries that are built on SB3."""

import copy
import shutil

import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

import mmreplay
from mmreplay.integrations.sb3 import ReplayBuffer
from tests.integrations.test_sb3 import feed, model, vec_env
from tests.integrations.test_sb3_resuming import agent_at, steps_in

pytestmark = pytest.mark.usefixtures("no_fsync")  # A warning of ours that a test does not expect is an error.


def finish(agent, steps):
    agent.learn(steps).replay_buffer.close()
    return agent


def bare_buffer(path, **options):
    """As a CleanRL script makes it."""
    env = vec_env()
    return ReplayBuffer(1000, env.observation_space, env.action_space, "cpu", path=path, **options)


def test_a_new_model_warns_once_of_another_runs_steps(path):
    first, second = agent_at(path), agent_at(path)
    finish(first, 7)
    with pytest.warns(mmreplay.MMReplayWarning, match="already has 7 steps.*resume=True.*per_run=True") as caught:
        finish(second, 5).replay_buffer.sample(1)
    assert len(caught) == 1 and steps_in(path) == 12
    finish(first, 1)
    assert finish(agent_at(path, resume=True), 2).replay_buffer.size() == 15


@pytest.mark.parametrize("use", [lambda buffer: buffer.sample(1), lambda buffer: feed(vec_env(), [buffer], 1)])
def test_so_does_a_buffer_with_no_model(path, use):
    finish(agent_at(path), 7)
    with pytest.warns(mmreplay.MMReplayWarning, match="already has 7 steps"):
        use(bare_buffer(path))
    use(bare_buffer(path, resume=True))


def test_steps_that_are_hidden_or_loaded_are_no_cause_to_warn(path, tmp_path):
    finish(agent_at(path), 7).save_replay_buffer(tmp_path / "buffer")
    agent = agent_at(path)
    agent.load_replay_buffer(tmp_path / "buffer")
    assert finish(agent, 2).replay_buffer.size() == 9
    agent = agent_at(path)
    agent.replay_buffer.reset()
    assert finish(agent, 2).replay_buffer.size() == 2


def test_a_loaded_model_warns_only_at_a_store_that_is_not_its_own(path, tmp_path):
    def go_on(store=None):
        options = {"replay_buffer_kwargs": {"path": store}} if store else {}
        return finish(DQN.load(tmp_path / "model", vec_env(), **options), 1).replay_buffer.size()

    finish(agent_at(path), 7).save(tmp_path / "model")
    assert [go_on(), go_on()] == [8, 9]
    assert go_on(shutil.move(path, tmp_path / "moved")) == 10
    assert go_on(tmp_path / "tuning") == 1
    with pytest.warns(mmreplay.MMReplayWarning, match="already has 1 steps"):
        go_on(tmp_path / "tuning")


def test_a_model_of_the_first_release_does_not_warn(path, tmp_path):
    finish(agent_at(path), 7).save(tmp_path / "model", exclude=["_mmreplay_store"])
    assert finish(DQN.load(tmp_path / "model", vec_env()), 1).replay_buffer.size() == 8


def test_each_run_gets_a_store_of_its_own_and_keeps_it(tmp_path):
    agents = [agent_at(tmp_path / "a/replay", per_run=True) for _ in range(3)]
    assert not (tmp_path / "a").exists()
    agents[2].save(tmp_path / "untrained")
    for steps, agent in zip((3, 5), agents, strict=False):
        finish(agent, steps).save(tmp_path / f"a/model-{steps}")
    finish(DQN.load(tmp_path / "untrained", vec_env()), 1)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    finish(DQN.load(tmp_path / "b/model-3", vec_env()), 4)
    assert sorted(map(steps_in, (tmp_path / "a/replay").iterdir())) == [1, 3, 5]
    assert sorted(map(steps_in, (tmp_path / "b/replay").iterdir())) == [1, 5, 7]
    with pytest.raises(mmreplay.ArgumentError, match=r"per_run: .* is a store"):
        bare_buffer(agents[0].replay_buffer.buffer.path, per_run=True)


class OwnSetup(OffPolicyAlgorithm):
    """As SBX's base class, it builds the buffer itself, and does not call SB3's method."""

    def _setup_model(self):
        self._setup_lr_schedule()
        spaces = self.observation_space, self.action_space
        self.replay_buffer = self.replay_buffer_class(self.buffer_size, *spaces, **self.replay_buffer_kwargs)
        self.policy = self.policy_class(*spaces, self.lr_schedule, **self.policy_kwargs)
        self._convert_train_freq()


class LikeSbx(DQN, OwnSetup):
    pass


class WithDemonstrations(DQN):
    def _setup_model(self):
        super()._setup_model()
        bare_buffer(f"{self.replay_buffer_kwargs['path']}-demonstrations")


@pytest.mark.parametrize("algorithm", [LikeSbx, WithDemonstrations])
@pytest.mark.parametrize("how", [shutil.copytree, shutil.move])
def test_a_model_that_sets_itself_up_uses_the_store_that_came_with_it(tmp_path, algorithm, how):
    finish(model(algorithm, vec_env(), tmp_path / "a/replay", learning_starts=100), 8).save(tmp_path / "a/model")
    how(tmp_path / "a", tmp_path / "b")
    finish(algorithm.load(tmp_path / "b/model", vec_env()), 4)
    assert steps_in(tmp_path / "b/replay") == 12
    assert steps_in(tmp_path / "a/replay") == 8 if how is shutil.copytree else not (tmp_path / "a").exists()


@pytest.mark.parametrize("snapshots", [False, True])
def test_a_deep_copy_reads_the_steps_so_far(path, snapshots):
    """rl-zoo's ParallelTrainCallback trains on one in a thread, while the model collects more."""
    agent = agent_at(path, snapshots=snapshots)
    assert copy.deepcopy(agent.replay_buffer).size() == 0
    twin = copy.deepcopy(agent.learn(6).replay_buffer)
    agent.learn(4).replay_buffer.buffer.commit()
    assert (twin.size(), agent.replay_buffer.size()) == (6, 10)
    assert len(twin.sample(200).observations.unique(dim=0)) == 6
    assert [entry.name for entry in path.parent.iterdir()] == [path.name]
