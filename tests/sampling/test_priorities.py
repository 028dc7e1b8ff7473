import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmreplay
from mmreplay.index.sumtree import SumTree
from tests.model import ListBuffer, World, play
from tests.sampling.histories import assert_frequencies


@pytest.fixture
def buffer(path):
    """Ids 5 to 14."""
    with mmreplay.ReplayBuffer(path, 10, alpha=1, seed=0) as buffer:
        buffer.extend(np.arange(15))
        yield buffer


@pytest.mark.parametrize("capacity", [1, 7, 8, 9, 65])
@pytest.mark.parametrize("alpha", [0, 0.6, 2])
def test_frequencies_and_weights_follow_the_paper(path, capacity, alpha):
    with mmreplay.ReplayBuffer(path, capacity, alpha=alpha, seed=0) as buffer:
        buffer.extend(np.arange(capacity + 30))
        priorities = 1.0 + np.array(buffer.ids) % 5
        buffer.update_priorities(buffer.ids, priorities)
        batch = buffer.sample(30_000, beta=0.7)
        assert_frequencies(batch.ids, dict(zip(buffer.ids, priorities**alpha, strict=True)))
    weights = (capacity * priorities**alpha / (priorities**alpha).sum())[batch.ids - 30] ** -0.7
    assert batch.weights.dtype == np.float32
    np.testing.assert_allclose(batch.weights, weights / weights.max(), rtol=1e-6)


def test_the_frequency_test_can_fail(buffer):
    buffer.update_priorities(5, 1.2)
    with pytest.raises(AssertionError):
        assert_frequencies(buffer.sample(30_000).ids, dict.fromkeys(buffer.ids, 1))


@pytest.mark.parametrize("others", [1, 1e9])
def test_priorities_compose_with_strides_history_and_views(path, others):
    """With ``others`` high, nearly all the mass is on steps that may not be drawn."""
    model = ListBuffer(60)
    with mmreplay.ReplayBuffer(path, 60, alpha=1, seed=0) as buffer:
        play(buffer, model, World(), 50, envs=2)
        buffer.sample_sequences(1, 2, stride=3)  # The tree for this stride must follow later adds and updates.
        play(buffer, model, World(), 30, envs=2, seed=1)
        view = buffer.view(buffer.episodes()[1:4], seed=0)
        cases = [
            (lambda: buffer.sample_sequences(9000, 2, stride=3).anchors, lambda i: model.steps[i].t % 3 == 0),
            (lambda: buffer.sample_sequences(9000, 2, pad=None).anchors, lambda i: model.following(i) is not None),
            (lambda: buffer.sample(9000, history=2).ids, lambda i: not model.steps[i].t or model.preceding(i)),
            (lambda: view.sample(9000, n_step=2, gamma=1).ids, lambda i: i in view.ids),
        ]
        for draw, eligible in cases:
            buffer.update_priorities(model.ids, [1 + i % 4 if eligible(i) else others for i in model.ids])
            assert_frequencies(draw(), {i: 1 + i % 4 for i in model.ids if eligible(i)})


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from(["add", "own", "update", "reopen"]), st.integers(0, 40)), max_size=30))
def test_any_history_of_priorities_matches_a_list(tmp_path_factory, calls):
    path, expected, top = tmp_path_factory.mktemp("priorities"), [1.0], 1.0
    buffer = mmreplay.ReplayBuffer(path, 7, alpha=1)
    buffer.add(0)
    for call, number in calls:
        if call == "add":
            expected += [top] * len(buffer.extend(np.zeros(number % 9, int)))
        elif call == "own":
            buffer.add_batch([0, 0, 0], where=[True, False, True], priority=[number, 99, 0.5])
            expected, top = [*expected, number, 0.5], max(top, number)
        elif call == "update":
            buffer.update_priorities(step := number % len(expected), number)
            if step in buffer.ids:
                expected[step], top = number, max(top, number)
        else:
            buffer.close()
            buffer = mmreplay.open(path, "r+")
    with buffer:
        assert buffer.priorities(buffer.ids).tolist() == expected[-7:]
        assert_frequencies(buffer.sample(3000).ids, dict(zip(buffer.ids, expected[-7:], strict=True)))


def test_an_update_for_an_evicted_step_is_skipped(buffer):
    buffer.update_priorities([4, -1, 6], [50, 60, 3])  # Step 14 has the slot of step 4.
    assert buffer.priorities([14, 6, buffer.add(0)]).tolist() == [1, 3, 3]


@pytest.mark.parametrize("bad", [[2, np.nan], [2, np.inf], [2, -1e-9], [2, 1e300], [2, 3, 4], [2, 1j]])
def test_a_bad_priority_changes_nothing(buffer, bad):
    for call in (lambda: buffer.update_priorities([5, 6], bad), lambda: buffer.extend([0, 0], priority=bad)):
        with pytest.raises(mmreplay.ArgumentError, match="priorities"):
            call()
    with pytest.raises(mmreplay.IdError):
        buffer.update_priorities([5, 15], [2, 2])
    assert buffer.priorities(range(5, 15)).tolist() == [1] * 10


def test_zeros(buffer):
    buffer.update_priorities(buffer.ids, 0)
    batch = buffer.sample(2000)
    assert_frequencies(batch.ids, dict.fromkeys(buffer.ids, 1))
    assert (batch.weights == 1).all()
    buffer.update_priorities([7, 9], [1e-300, 1])
    assert sorted(buffer.sample(2, replace=False).ids) == [7, 9]
    with pytest.raises(mmreplay.EmptyError, match="only 2 steps with a priority above zero"):
        buffer.sample(3, replace=False)


def test_the_last_of_two_values_wins(buffer):
    buffer.update_priorities(buffer.ids, 0)
    buffer.update_priorities([7, 8, 7, 8], [[0], [5], [2], [0]])
    assert buffer.priorities([7, 8]).tolist() == [2, 0]
    assert set(buffer.sample(100).ids) == {7}


def test_a_uniform_store_can_become_prioritized(path):
    with mmreplay.ReplayBuffer(path, 10) as buffer:
        buffer.extend(np.arange(15))
    mmreplay.ReplayBuffer(path, 10, alpha=0.5).close()
    assert mmreplay.open(path).priorities(range(5, 15)).tolist() == [1] * 10


def test_no_drift_after_very_many_updates(path, both_paths):
    """10^8 updates through the kernel, and 10^6 through NumPy, over 12 orders of magnitude."""
    rng = np.random.default_rng(0)
    ids, values = rng.integers(0, 700, 200_000), 10 ** rng.uniform(-6, 6, 200_000)
    with mmreplay.ReplayBuffer(path, 1000, alpha=1, seed=0) as buffer:
        buffer.extend(np.arange(700))
        for i in range(1000 if both_paths == "kernel" else 10):
            buffer.update_priorities(ids[i : i + 100_000], values[-100_000 - i :][:100_000])
            batch = buffer.sample(64, beta=1)
            assert batch.ids.max() < 700 and np.isfinite(batch.weights).all() and batch.weights.min() > 0
        buffer.update_priorities(range(700), [1e-6, 3e-6] + [0] * 698)
        assert_frequencies(buffer.sample(5000).ids, {0: 1, 1: 3})


@pytest.mark.parametrize("size", [1, 8, 9, 64, 65, 513])
def test_the_tree_never_finds_an_empty_slot(size):
    rng, tree = np.random.default_rng(size), SumTree(size)
    for _ in range(30):
        values = 10 ** rng.uniform(-20, 20, size) * (rng.random(size) < 0.3)
        values[rng.integers(size)] = 0.1
        tree.set(np.arange(size), values)
        assert values[tree.find(np.array([0, 0.5, np.nextafter(1, 0), 1]))].all()
