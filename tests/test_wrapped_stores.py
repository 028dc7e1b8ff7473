"""Whole-store jobs on stores of a real size, whose first id lies blocks deep in a shard."""

import numpy as np
import pytest

import mmreplay

pytestmark = pytest.mark.usefixtures("no_fsync")
CAPACITY, STEPS = 2048, 2248
JOBS = {
    "compact": lambda path, out: mmreplay.compact(path),
    "compact elsewhere": lambda path, out: mmreplay.compact(path, out),
    "repair": lambda path, out: mmreplay.repair(path, out),
    "a far larger capacity": lambda path, out: mmreplay.ReplayBuffer(path, 1_000_000).close(),
    "no capacity": lambda path, out: mmreplay.ReplayBuffer(path, None).close(),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_wide_field_of_a_wrapped_store_is_copied(job, path, tmp_path):
    latents = np.arange(STEPS, dtype=np.float32)[:, None] + np.zeros(4096, np.float32)
    with mmreplay.ReplayBuffer(path, CAPACITY) as buffer:
        buffer.extend(np.arange(STEPS), extras={"latent": latents})
    JOBS[job](path, tmp_path / "out")
    result = tmp_path / "out" if (tmp_path / "out").exists() else path
    with mmreplay.open(result) as reader:
        assert reader.ids == range(STEPS - CAPACITY, STEPS)
        np.testing.assert_array_equal(reader.get(reader.ids)["latent"], latents[-CAPACITY:])
    assert mmreplay.verify(result) == []


def test_a_wide_field_is_copied_after_a_drop(path):
    latents = np.arange(1000, dtype=np.float32)[:, None] + np.zeros(4096, np.float32)
    with mmreplay.ReplayBuffer(path, 100_000) as buffer:
        buffer.extend(np.arange(1000), terminated=np.arange(1000) == 299, extras={"latent": latents})
        buffer.drop(0)
    mmreplay.compact(path)
    with mmreplay.open(path) as reader:
        np.testing.assert_array_equal(reader.get(range(300, 1000))["latent"], latents[300:])
