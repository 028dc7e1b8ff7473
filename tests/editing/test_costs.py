"""An edit or a commit costs what it changes. Work is counted here, and timed in the benchmarks."""

import numpy as np
import pytest

import mmreplay
from mmreplay.disk.blocks import PlainBlock
from mmreplay.fields import priorities
from mmreplay.index import dropped
from mmreplay.index.steps import Steps
from mmreplay.sampling import samplers
from mmreplay.store.contents import Contents
from tests.sampling.test_costs import add_episodes, counting


def test_a_commit_encodes_only_the_chunks_of_the_environments_that_stepped(path, monkeypatch):
    frames = np.zeros((1024, 16, 16, 3), np.uint8)
    with mmreplay.ReplayBuffer(path, 1_000_000, commit_interval=None) as buffer:
        buffer.add_batch(frames)
        encoded = counting(monkeypatch, PlainBlock, "encode_chunks", lambda piece: piece.chunk_count)
        buffer.commit()
        assert sum(encoded) >= 1024
        for env in (0, 500, 1023):
            encoded.clear()
            step = buffer.add(frames[0] + env % 7 + 1, env=env)
            buffer.commit()
            assert 1 <= sum(encoded) <= 2
            assert (mmreplay.open(path).get(step).obs == env % 7 + 1).all()


def test_the_first_update_of_many_wide_fields_is_one_reshape(path, monkeypatch):
    values = {f"field{number}": np.full((1, 20), number, np.float32) for number in range(30)}
    with mmreplay.ReplayBuffer(path, 100) as buffer:
        buffer.extend(np.zeros(1), extras=values)
        reshapes = counting(monkeypatch, Contents, "plan_reshape", id)
        buffer.update([0], {name: -rows for name, rows in values.items()})
        assert len(reshapes) == 1 and (buffer.get(0)["field29"] == -29).all()


def test_after_a_drop_a_reader_keeps_its_sum_tree_and_its_anchors(path, monkeypatch):
    with mmreplay.ReplayBuffer(path, 40_000, alpha=1, commit_interval=None) as buffer:
        add_episodes(buffer, *[10] * 3000, 31, 31, *[10] * 100)
        buffer.drop([10])
        buffer.commit()
        with mmreplay.open(path) as reader:
            assert set(reader.sample_sequences(99, 31, pad=None).anchors) == {30_000, 30_031}
            trees = counting(monkeypatch, priorities, "SumTree", id)
            surveys = counting(monkeypatch, samplers.Pool, "passing", len)
            buffer.drop([30_000])
            buffer.commit()
            reader.refresh()
            assert set(reader.sample_sequences(99, 31, pad=None).anchors) == {30_031}
            assert not np.isin(reader.sample(20_000).ids, range(30_000, 30_031)).any()
            assert not trees and not surveys


def test_a_drop_passes_over_neither_the_steps_nor_the_earlier_drops(path, monkeypatch):
    monkeypatch.setattr(dropped, "_FEW_IDS", 64)
    with mmreplay.ReplayBuffer(path, 40_000, commit_interval=None) as buffer:
        add_episodes(buffer, *[10] * 4000)
        buffer.drop(range(0, 30_000, 10))
        buffer.drop([30_000])
        passes = counting(monkeypatch, Steps, "spans", len)
        sorted_ids = counting(monkeypatch, dropped.DroppedIds, "with_more", lambda ids: len(ids.levels[-1].ids))
        for first in range(30_010, 30_200, 10):
            buffer.drop([first])
        assert not passes and len(sorted_ids) == 19 and max(sorted_ids) <= 200
        assert len(buffer) == 9800


@pytest.mark.parametrize("seed", range(5))
def test_dropped_ids_in_levels_equal_a_set(seed, monkeypatch):
    monkeypatch.setattr(dropped, "_FEW_IDS", 2)
    monkeypatch.setattr(dropped, "_GROWTH", 2)
    rng, every = np.random.default_rng(seed), np.arange(3000)
    is_dropped, ids, start, most_levels = np.zeros(3000, bool), dropped.DroppedIds(), 0, 0
    for _ in range(80):
        start += int(rng.integers(20))
        new = np.sort(rng.choice(every[start:][~is_dropped[start:]], rng.choice([1, 4, 50]), replace=False))
        earlier, ids = ids, ids.with_more(new, start)
        is_dropped[new] = True
        live = every[start:][~is_dropped[start:]]
        assert np.array_equal(ids.has(every[start:]), is_dropped[start:])
        assert np.array_equal(ids.at_ranks(ids.rank(start) + np.arange(len(live))), live)
        assert ids.rank(3000) - ids.rank(start) == len(live)
        assert np.array_equal(ids.since(earlier if earlier.recent else None), new)
        most_levels = max(most_levels, len(ids.levels))
    assert most_levels > 2
