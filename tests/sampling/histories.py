"""Hypothesis strategies for stores that have wrapped, been resumed, and mixed environments."""

import tempfile
from contextlib import contextmanager

import numpy as np
from hypothesis import strategies as st

import mmreplay
from tests.model import KINDS, ListBuffer, World, play, stack

histories = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(sorted(KINDS)),
        "capacity": st.sampled_from([7, 16, 33, 200]),
        "seed": st.integers(0, 1000),
        "lock_step": st.booleans(),
        "alpha": st.sampled_from([None, 0.5]),
    }
)


@contextmanager
def lived(kind, capacity, seed, lock_step, alpha):
    model, world, rng = ListBuffer(capacity), World(KINDS[kind], wide=True), np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as folder:
        with mmreplay.ReplayBuffer(folder, capacity, **world.kind.settings, alpha=alpha, seed=seed) as buffer:
            play(buffer, model, world, 30, envs=2, seed=seed)
        model.restart()
        with mmreplay.open(folder, "r+") as buffer:
            for _ in range(seed % 25):
                where = rng.random(3) < (0.95 if lock_step else 0.5)
                ends = rng.choice(np.array([None, "terminated", "truncated"]), 3, p=[0.88, 0.06, 0.06])
                steps = [world.step(env if where[env] else 50, ends[env]) for env in range(3)]
                buffer.add_batch(**stack(steps), where=where)
                for env in np.flatnonzero(where).tolist():
                    model.add(steps[env], env)
            yield buffer, model


def assert_frequencies(ids, expected):
    """A chi-squared test, at about one false alarm in a million. ``expected`` maps ids to unnormalised weights."""
    assert set(np.unique(ids).tolist()) <= {i for i, weight in expected.items() if weight}
    weights = np.array([weight for weight in expected.values() if weight])
    counts = np.array([np.count_nonzero(ids == i) for i, weight in expected.items() if weight])
    means, freedom = weights / weights.sum() * ids.size, max(1, len(weights) - 1)
    assert ((counts - means) ** 2 / means).sum() < freedom * (
        1 - 2 / (9 * freedom) + 4.75 * (2 / (9 * freedom)) ** 0.5
    ) ** 3
