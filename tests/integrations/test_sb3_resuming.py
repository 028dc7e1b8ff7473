"""Runs that are copied, moved, killed and resumed."""

import io
import pickle
import shutil

import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import CheckpointCallback

import mmreplay
from mmreplay.integrations.sb3 import ReplayBuffer
from tests.integrations.test_sb3 import feed, model, pair, vec_env
from tests.model import assert_same

pytestmark = pytest.mark.usefixtures("no_fsync")


def agent_at(store, **kwargs):
    buffer = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"path": str(store), **kwargs}}
    return model(DQN, vec_env(), buffer_size=1000, train_freq=1, learning_starts=10**6, **buffer)


def steps_in(store):
    return mmreplay.inspect(store)["steps"]


@pytest.fixture
def saved(tmp_path):
    """A run in the folder a, with its files in a folder of their own."""
    agent = agent_at(tmp_path / "a/replay").learn(20)
    (tmp_path / "a/files").mkdir()
    agent.save(tmp_path / "a/files/model")
    agent.save_replay_buffer(tmp_path / "a/files/buffer")
    agent.replay_buffer.close()
    return tmp_path / "a"


def go_on(folder, with_buffer, **options):
    agent = DQN.load(folder / "model", vec_env(), **options)
    if with_buffer:
        agent.load_replay_buffer(folder / "buffer")
    agent.learn(5).replay_buffer.close()
    return agent


@pytest.mark.parametrize("with_buffer", [False, True])
@pytest.mark.parametrize("how", [shutil.copytree, shutil.move])
def test_a_run_uses_the_store_that_came_with_it(saved, tmp_path, how, with_buffer):
    (tmp_path / "far").mkdir()
    how(saved, new := tmp_path / "far/b")
    go_on(new / "files", with_buffer).save(new / "files/model")
    assert steps_in(new / "replay") == 25 and (steps_in(saved / "replay") == 20 if how is shutil.copytree else True)
    assert saved.exists() == (how is shutil.copytree)
    shutil.move(new, tmp_path / "c")
    assert go_on(tmp_path / "c/files", False).replay_buffer.size() == 30


@pytest.mark.parametrize("with_buffer", [False, True])
def test_a_copy_without_its_store_is_an_error(saved, tmp_path, with_buffer):
    shutil.copytree(saved / "files", new := tmp_path / "b/files")
    DQN.load(new / "model").predict(vec_env().reset())
    with pytest.raises(mmreplay.StoreNotFoundError, match="b/replay"):
        go_on(new, with_buffer)
    assert steps_in(saved / "replay") == 20 and not (tmp_path / "b/replay").exists()
    go_on(new, False, replay_buffer_kwargs={"path": tmp_path / "other"})
    assert steps_in(tmp_path / "other") == 5


@pytest.mark.parametrize("target", ["a/best", "a/files/old", "elsewhere/deep"])
def test_files_that_are_moved_alone_keep_their_store(saved, tmp_path, target):
    shutil.copytree(saved / "files", tmp_path / "copy")
    shutil.copytree(tmp_path / "copy", tmp_path / target)
    go_on(tmp_path / target, True)
    assert steps_in(saved / "replay") == 25


def test_a_model_whose_store_was_removed_warns(saved):
    shutil.rmtree(saved / "replay")
    with pytest.warns(mmreplay.MMReplayWarning, match="starts an empty one"):
        assert go_on(saved / "files", False).replay_buffer.size() == 5


@pytest.mark.parametrize("keeps_store", [True, False])
def test_checkpoints_match_model_and_buffer(tmp_path, keeps_store):
    agent = agent_at(tmp_path / "a/replay", snapshots=True)
    agent.learn(38, CheckpointCallback(10, tmp_path / "a/checkpoints", "at", save_replay_buffer=True))
    expected = agent.replay_buffer.buffer.get(range(19))  # The callback comes before its step is added.
    agent.replay_buffer.close()
    shutil.move(tmp_path / "a", run := tmp_path / "b")
    if not keeps_store:
        shutil.rmtree(run / "replay")

    agent = DQN.load(run / "checkpoints/at_20_steps", vec_env())
    agent.load_replay_buffer(run / "checkpoints/at_replay_buffer_20_steps")
    assert (agent.num_timesteps, agent.replay_buffer.size()) == (20, 19)
    assert not keeps_store or steps_in(run / "replay") == 38, "loading alone changes nothing"
    agent.save_replay_buffer(run / "checkpoints/at_replay_buffer_20_steps")
    checkpoints = CheckpointCallback(10, run / "checkpoints", "at", save_replay_buffer=True)
    agent.learn(12, checkpoints, reset_num_timesteps=False).replay_buffer.close()
    assert steps_in(run / "replay") == 31 and steps_in(run / "checkpoints/at_replay_buffer_30_steps.snapshot") == 28
    assert_same(mmreplay.open(run / "replay").get(range(19)), expected)


def test_a_snapshot_from_before_the_first_step(path, tmp_path):
    agent = agent_at(path, snapshots=True)
    agent.save_replay_buffer(tmp_path / "start")
    agent.learn(9).load_replay_buffer(tmp_path / "start")
    assert agent.replay_buffer.size() == 0 and agent.learn(4).replay_buffer.size() == 4


def test_snapshots_need_their_files(path, tmp_path):
    agent = agent_at(path, snapshots=True).learn(5)
    with pytest.raises(mmreplay.ArgumentError, match="with a path"):
        agent.save_replay_buffer(io.BytesIO())
    agent.save_replay_buffer(tmp_path / "one")
    agent.learn(5).save_replay_buffer(tmp_path / "two")
    shutil.rmtree(tmp_path / "one.snapshot")
    with pytest.raises(mmreplay.StoreNotFoundError, match=r"one\.snapshot"):
        agent.load_replay_buffer(tmp_path / "one")
    shutil.move(tmp_path / "two.snapshot", tmp_path / "one.snapshot")
    with pytest.raises(mmreplay.StateError, match="after 5 steps"):
        agent.load_replay_buffer(tmp_path / "one")
    assert agent.learn(1).replay_buffer.size() == 11


def test_a_file_of_the_first_release_loads(path):
    ours, _ = pair(path, vec_env(), 100)
    feed(vec_env(), [ours], 5)
    later = ("at", "_codecs", "_snapshots", "_bookmark", "_expects_no_steps")
    state = {key: value for key, value in ours.__getstate__().items() if key not in later}
    (loaded := object.__new__(ReplayBuffer)).__setstate__(state)
    feed(vec_env(), [loaded], 5)
    assert loaded.size() == 10 and b"sb3._buffer" not in pickle.dumps(loaded)
