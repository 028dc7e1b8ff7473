"""A draw's work follows the batch, not the store. Work is counted here, and timed in the benchmarks."""

import copy

import numpy as np
import pytest

import mmreplay
from mmreplay.fields import priorities
from mmreplay.index.steps import Steps
from mmreplay.sampling import samplers
from mmreplay.store.core import core_of
from mmreplay.view import reader_of, store_of
from tests.model import ListBuffer, World, play
from tests.sampling.histories import assert_frequencies

STEPS = 40_000


@pytest.fixture
def tiny_chunks():
    """These stores are too large for them."""


def counting(monkeypatch, owner, name, size):
    """Returns a list that gets ``size`` of the result of each call."""
    seen, function = [], getattr(owner, name)

    def counted(*arguments, **options):
        seen.append(size(result := function(*arguments, **options)))
        return result

    monkeypatch.setattr(owner, name, counted)
    return seen


@pytest.fixture
def looked_at(monkeypatch):
    """How many steps a pool has listed or tried."""
    return counting(monkeypatch, samplers.Pool, "at", np.size)


def add_episodes(buffer, *lengths):
    terminated = np.isin(np.arange(1, sum(lengths) + 1), np.cumsum(lengths))
    return buffer.extend(np.zeros(sum(lengths), np.float32), terminated=terminated)


def test_a_view_of_many_episodes_is_one_pass_and_of_a_few_none(path, monkeypatch):
    with mmreplay.ReplayBuffer(path, STEPS) as buffer:
        add_episodes(buffer, *[20] * (STEPS // 20))
        passes = counting(monkeypatch, Steps, "spans", len)
        assert buffer.view([40, 4000]).ids.tolist() == [*range(40, 60), *range(4000, 4020)] and not passes
        most = buffer.view([first for first in range(0, STEPS, 20) if first % 200])
        assert most.ids.tolist() == [i for i in range(STEPS) if i % 200 >= 20] and len(passes) == 1


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("skipped", [0, 0.1, 0.6])
def test_jumps_along_an_episode_land_where_single_steps_do(path, envs, skipped):
    rng, model, world = np.random.default_rng(0), ListBuffer(700), World()
    with mmreplay.ReplayBuffer(path, 700) as buffer:
        for env in (env for _ in range(1200 // envs) for env in range(envs) if rng.random() >= skipped):
            model.add(step := world.step(env, "truncated" if rng.random() < 0.005 else None), env)
            buffer.add(**step, env=env)
        ids, by = rng.choice(model.ids, 400), rng.integers(-300, 300, 400) // rng.choice([1, 50], 400)
        moves = [model.following if n > 0 else model.preceding for n in by]
        expected = [model.chain(i, abs(n) + 1, move)[-1] for i, n, move in zip(ids, by, moves, strict=True)]
        assert core_of(store_of(buffer)).contents.steps.advance(ids, by).tolist() == expected


@pytest.mark.parametrize("alpha", [None, 0.6])
def test_rare_anchors_are_looked_for_once(path, monkeypatch, alpha):
    with mmreplay.ReplayBuffer(path, STEPS, alpha=alpha) as buffer:
        add_episodes(buffer, *[10] * (STEPS // 10))
        passes = counting(monkeypatch, samplers.Pool, "passing", len)
        for _ in range(2):
            with pytest.raises(mmreplay.EmptyError):
                buffer.sample_sequences(8, 30, pad=None)
        anchors = set()
        for _ in range(3):
            anchors |= set(add_episodes(buffer, 31, 10)[:2].tolist())
            assert set(buffer.sample_sequences(64, 30, pad=None).anchors.tolist()) == anchors
        assert passes == [0]


@pytest.mark.parametrize("alpha", [None, 0.6])
def test_known_anchors_are_not_tested_again_and_a_seed_holds(path, monkeypatch, alpha):
    with mmreplay.ReplayBuffer(path, STEPS, alpha=alpha) as buffer:
        add_episodes(buffer, *[10] * 1000)
        knowing, tested = buffer.view(seed=0), counting(monkeypatch, Steps, "advance", len)
        with pytest.raises(mmreplay.EmptyError):
            knowing.sample_sequences(1, 30, pad=None)
        for size in (1, 64, 1):
            add_episodes(buffer, 35)
            fresh = buffer.view()
            reader_of(fresh).rng = copy.deepcopy(reader_of(knowing).rng)
            expected = fresh.sample_sequences(size, 30, pad=None).anchors
            assert sum(tested) > 200
            tested.clear()
            assert knowing.sample_sequences(size, 30, pad=None).anchors.tolist() == expected.tolist()
            assert sum(tested) < 200
            tested.clear()


@pytest.mark.parametrize(
    "options",
    [
        {"length": 9, "pad": None},
        {"length": 4, "before": 5, "pad": None, "stride": 2},
        {"length": 6, "before": 3, "pad": None, "cross_episodes": True},
        {"length": 6, "complete": True},
        {"history": 4},
    ],
)
def test_the_kept_list_of_anchors_equals_a_new_one(path, monkeypatch, options):
    monkeypatch.setattr(samplers, "_SURVEY", 0)
    monkeypatch.setattr(samplers, "_by_rejection", lambda *arguments: None)
    rng, model, world = np.random.default_rng(1), ListBuffer(150), World()
    with mmreplay.ReplayBuffer(path, 150) as buffer:
        play(buffer, model, world, 120, envs=3)
        kept = counting(monkeypatch, samplers.Pool, "everything", list)
        for turn in range(30):
            play(buffer, model, world, int(rng.choice([1, 3, 25, 170], p=[0.4, 0.3, 0.25, 0.05])), envs=3, seed=turn)
            if turn % 10 == 4:
                for owner in (buffer, model):
                    owner.drop([model.ids[len(model.ids) // 2]])
            (buffer.sample_sequences if "length" in options else buffer.sample)(1, **options)
            buffer.epoch(1, **options)  # It tests every step.
            assert kept[-2] == kept[-1]
        assert len(kept) == 60


def test_dominant_priorities_without_replacement(path, looked_at):
    with mmreplay.ReplayBuffer(path, STEPS, alpha=1, seed=0) as buffer:
        buffer.extend(np.zeros(STEPS), priority=np.where(np.arange(STEPS) % 400, 1, 1e12))
        ids = buffer.sample(256, replace=False).ids
        assert len(set(ids)) == 256 and set(ids) >= set(range(0, STEPS, 400)) and not looked_at
        assert_frequencies(buffer.sample(5000).ids, dict.fromkeys(range(0, STEPS, 400), 1))


def test_strides_in_turn_each_build_their_tree_once(path, monkeypatch):
    with mmreplay.ReplayBuffer(path, 1000, alpha=1) as buffer:
        built = counting(monkeypatch, priorities, "SumTree", id)
        for stride in [2, 3, 5, 8, 13] * 3:
            add_episodes(buffer, 100)
            assert not (buffer.sample_sequences(16, 4, stride=stride).anchors % 100 % stride).any()
        assert len(built) == 5


def test_an_epoch_lists_no_steps(path, looked_at):
    with mmreplay.ReplayBuffer(path, STEPS) as buffer:
        add_episodes(buffer, STEPS)
        assert len(next(buffer.epoch(8)).ids) == 8 and not looked_at
