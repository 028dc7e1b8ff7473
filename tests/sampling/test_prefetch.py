import threading
from itertools import count

import numpy as np
import pytest

import mmreplay
from mmreplay.disk.reading import Reading
from mmreplay.sampling import prefetch
from tests.model import ATARI, ListBuffer, World, assert_same, play


def train(path):
    """Every batch is evicted while it waits, and must still be exact."""
    model, world, drawn = ListBuffer(16), World(ATARI, wide=True), []
    with mmreplay.ReplayBuffer(path, 16, frame_stack=4, alpha=0.6, seed=4) as buffer:
        play(buffer, model, world, 10)
        with buffer.prefetch(6, depth=3) as batches:
            for seed, batch in zip(range(20), batches, strict=False):
                assert_same(batch, model.get(batch.ids))
                buffer.update_priorities(batch.ids, batch.reward)
                play(buffer, model, world, 19, seed=seed)
                drawn.append(batch.ids.tolist())
    return drawn


def test_batches_are_exact_and_do_not_depend_on_timing(tmp_path, monkeypatch):
    with_thread = train(tmp_path / "a")
    monkeypatch.setattr(prefetch, "_decode", lambda queue: None)  # A thread that never gets to run.
    assert train(tmp_path / "b") == with_thread


@pytest.fixture
def buffer(path):
    with mmreplay.ReplayBuffer(path, 50, frame_stack=4, alpha=1) as buffer:
        play(buffer, ListBuffer(50), World(ATARI), 50)
        yield buffer


@pytest.mark.parametrize("options", [{"n_step": 3, "gamma": 0.9, "history": 2}, {"length": 4, "before": 1}])
def test_the_same_batches_as_sample(buffer, options):
    plain = buffer.view(seed=2)
    draw = plain.sample_sequences if "length" in options else plain.sample
    with buffer.view(seed=2).prefetch(5, **options) as batches:
        for _ in range(6):
            assert_same(next(batches), draw(5, **options))
    assert next(batches, None) is None


def test_frames_are_decoded_on_another_thread(buffer, monkeypatch):
    elsewhere, decode = threading.Event(), Reading.decode

    def watched(reading):
        if threading.current_thread() is not threading.main_thread():
            elsewhere.set()
        decode(reading)

    monkeypatch.setattr(Reading, "decode", watched)
    with buffer.prefetch(5) as batches:
        next(batches)
        assert elsewhere.wait(60)


def test_beta_can_anneal(buffer):
    buffer.update_priorities(buffer.ids, np.arange(50) % 2 * 3 + 1)
    calls = count()
    with buffer.prefetch(200, beta=lambda: min(1, next(calls) / 2)) as batches:
        assert [next(batches).weights.min() for _ in range(3)] == [1, 0.5, 0.25]


def test_errors_reach_the_caller(path):
    with mmreplay.ReplayBuffer(path, 64, frame_stack=4) as buffer, buffer.prefetch(500) as batches:
        with pytest.raises(mmreplay.EmptyError):
            next(batches)
        play(buffer, ListBuffer(64), World(ATARI), 60)
        assert len(next(batches).ids) == 500
    reader = mmreplay.open(path)
    (shard,) = path.glob("data_*/frames_obs/c.2.*")
    shard.write_bytes(bytes(shard.stat().st_size))
    with reader.prefetch(500) as batches, pytest.raises(mmreplay.DamageError, match=shard.name):
        next(batches)
