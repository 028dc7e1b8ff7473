"""The order of an epoch over more steps than are worth listing."""

import numpy as np
import pytest

import mmreplay
from mmreplay.sampling import shuffling
from tests.sampling.histories import assert_frequencies


@pytest.fixture(autouse=True)
def small_stores_on_both_paths():
    """The order does not depend on the kernel."""


def order(count, seed=0):
    return np.concatenate(list(shuffling.shuffled(np.random.default_rng(seed), count, 1000)))


@pytest.mark.parametrize("count", [1, 2**16, 2**16 + 1, 2**17, 2**17 + 1, 300_001])
@pytest.mark.parametrize("size", [7, 8192, 50_000, 10**6])
def test_every_number_comes_once_in_full_batches(count, size):
    batches = list(shuffling.shuffled(np.random.default_rng(0), count, size))
    np.testing.assert_array_equal(np.sort(np.concatenate(batches)), np.arange(count))
    assert {len(batch) for batch in batches[:-1]} <= {size} and 0 < len(batches[-1]) <= size


def test_the_seed_decides_the_order_at_the_start():
    rng = np.random.default_rng(0)
    batches = shuffling.shuffled(rng, 70_000, 1000)
    rng.random(5)
    np.testing.assert_array_equal(np.concatenate(list(batches)), order(70_000))
    assert np.count_nonzero(order(70_000) == order(70_000, seed=1)) < 10


@pytest.mark.parametrize("count", [70_000, 2**18])
def test_the_order_has_no_pattern(count):
    numbers, cells = order(count), dict.fromkeys(range(256), 1)
    for parts in (lambda n: n * 16 // count, lambda n: n % 16):
        assert_frequencies(parts(np.arange(count)) * 16 + parts(numbers), cells)
        for gap in (1, 2, 256, 512):
            assert_frequencies(parts(numbers[:-gap]) * 16 + parts(numbers[gap:]), cells)
    firsts = [next(shuffling.shuffled(np.random.default_rng(seed), count, 1))[0] for seed in range(300)]
    assert_frequencies(np.array(firsts) * 10 // count, dict.fromkeys(range(10), 1))


@pytest.mark.parametrize("recent", [None, 70_000])
def test_a_long_epoch_keeps_to_its_steps_while_the_store_changes(path, no_fsync, recent):
    with mmreplay.ReplayBuffer(path, 80_000, seed=0) as buffer:

        def add(count):
            buffer.extend(np.zeros(count, np.float32), terminated=np.arange(count) % 100 == 99)

        add(90_000)
        buffer.drop([10_000, 50_000])
        stored, epoch = set(buffer.ids[-(recent or 0) :].tolist()), buffer.epoch(4096, recent=recent)
        first = set(next(epoch).ids.tolist())
        add(15_000)
        buffer.drop([60_000])
        rest = np.sort(np.concatenate([batch.ids for batch in epoch]))
        assert len(first) == 4096 and first <= stored
        assert rest.tolist() == sorted(stored.intersection(buffer.ids.tolist()) - first)
