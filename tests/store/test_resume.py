"""Closing a store and opening it again."""

import gc

import numpy as np
import pytest

import mmreplay
from tests.model import ATARI, ListBuffer, World, assert_same, play

pytestmark = pytest.mark.usefixtures("both_paths", "no_fsync", "tiny_chunks")


@pytest.mark.parametrize("reset", [True, False])
def test_nothing_spans_a_restart(path, reset):
    world = World(ATARI)
    for _ in range(2):
        with mmreplay.ReplayBuffer(path, 100, frame_stack=4) as buffer:
            for _ in range(5):
                buffer.add(**world.step())
        if reset:
            world.reset(0)
    buffer = mmreplay.open(path)
    assert [episode.ids.tolist() for episode in buffer.episodes()] == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]
    assert buffer.get_sequences(3, 4, cross_episodes=True).ids.tolist() == [3, 4, -1, -1]
    assert buffer.get(3, n_step=4, gamma=0.5).discounts == 0.25


def test_first_false_continues_an_episode_across_a_restart(path):
    world = World(ATARI)
    for _ in range(3):
        with mmreplay.ReplayBuffer(path, 100, frame_stack=4) as buffer:
            buffer.add(**world.step(), first=False)
            buffer.add(**world.step())
    assert [len(episode) for episode in mmreplay.open(path).episodes()] == [6]


@pytest.mark.parametrize("capacity", [1, 7, 33, 500])
def test_resuming_with_other_numbers_of_environments(path, capacity):
    model = ListBuffer(capacity)
    for seed, (envs, steps) in enumerate([(1, 20), (4, 0), (4, 31), (2, 1), (7, 50)]):
        with mmreplay.ReplayBuffer(path, capacity, frame_stack=4) as buffer:
            model.check(buffer)
            play(buffer, model, World(ATARI, wide=True), steps, envs=envs, seed=seed)
        model.restart()
    model.check(mmreplay.open(path))


@pytest.mark.parametrize("alpha", [None, 0.5])
def test_a_larger_capacity_keeps_everything(path, alpha):
    model, world = ListBuffer(20), World(ATARI)
    with mmreplay.ReplayBuffer(path, 20, frame_stack=4, alpha=alpha) as buffer:
        play(buffer, model, world, 50)
        if alpha:
            buffer.update_priorities(range(30, 50), range(20))
    model.restart()
    model.capacity = 45
    with mmreplay.ReplayBuffer(path, 45, frame_stack=4, alpha=alpha) as buffer:
        play(buffer, model, world, 25)
        assert buffer.ids == range(30, 75)
        if alpha:
            assert buffer.priorities(buffer.ids).tolist() == [*range(20), *[19] * 25]
    model.check(mmreplay.open(path))


@pytest.mark.parametrize("alpha", [None, 0.7])
def test_the_generator_goes_on_as_without_the_restart(tmp_path, alpha):
    def run(path, restart):
        buffer = mmreplay.ReplayBuffer(path, 50, alpha=alpha, seed=3)
        play(buffer, ListBuffer(50), World(), 80)
        for size in (3, 8, 5):
            batch = buffer.sample(size)
            if alpha:
                buffer.update_priorities(batch.ids, batch.reward * 7)
            if restart:
                buffer.close()
                buffer = mmreplay.ReplayBuffer(path, 50, alpha=alpha, seed=99)
        with buffer:
            batch = buffer.sample(40)
            return {**batch, "ids": batch.ids, "weights": batch.weights}

    assert_same(run(tmp_path / "restarted", True), run(tmp_path / "unbroken", False))


def test_meta_stays_until_it_is_replaced(path):
    with mmreplay.ReplayBuffer(path, 10) as buffer:
        assert (buffer.meta, buffer.meta_id) == ({}, None)
        buffer.add(0)
        buffer.commit({"step": np.int64(7), "rng": 2**100, "shape": (1, 2), "é": {"x": None}})
        buffer.meta["step"] = 8
        buffer.add(1)
    reader = mmreplay.open(path)
    assert reader.meta == {"step": 7, "rng": 2**100, "shape": [1, 2], "é": {"x": None}}
    assert (reader.meta_id, reader.ids.stop) == (1, 2)


def test_an_empty_store_remembers_its_settings(path):
    mmreplay.ReplayBuffer(path, 10, frame_stack=4, dtypes={"reward": "float16"}).close()
    with mmreplay.open(path, "r+") as buffer:
        assert buffer.get(buffer.add(**World(ATARI).step())).reward.dtype == np.float16
    with pytest.raises(mmreplay.ArgumentError, match="frame_stack=4"):
        mmreplay.ReplayBuffer(path, 10)


def test_a_dropped_buffer_commits_once_its_views_are_gone(path):
    buffer = mmreplay.ReplayBuffer(path, 10)
    buffer.add(5)
    view = buffer.view()
    del buffer
    gc.collect()
    assert view.sample(1).obs.tolist() == [5]
    del view
    with mmreplay.ReplayBuffer(path, 10) as buffer:
        assert len(buffer) == 1


def test_a_relative_path_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mmreplay.ReplayBuffer("runs/a", 10) as buffer:
        monkeypatch.chdir("/")
        buffer.add(5)
    assert len(mmreplay.open(tmp_path / "runs" / "a")) == 1
