import pickle

import numpy as np
import pytest

import mmreplay
from tests.model import KINDS, ListBuffer, World, assert_same, play


@pytest.fixture
def filled(path):
    model = ListBuffer(100)
    with mmreplay.ReplayBuffer(path, 100, **KINDS["dict"].settings) as buffer:
        play(buffer, model, World(KINDS["dict"], wide=True), 100)
        yield buffer, model


def test_keys_are_the_fields_and_facts_are_attributes(path):
    with mmreplay.ReplayBuffer(path, 4) as buffer:
        buffer.add(1.5, extras={"ids": 7, "keys": 8})
        batch = buffer.sample(2)
    assert {name: value.tolist() for name, value in batch.items()} == {
        "obs": [1.5] * 2,
        "ids": [7] * 2,
        "keys": [8] * 2,
    }
    assert (batch.ids.tolist(), batch.weights.tolist()) == ([0, 0], [1, 1])
    assert [value[0] for value in batch.unpack("keys", "obs", "weights")] == [8, 1.5, 1]
    assert not hasattr(batch, "valid")


def test_a_batch_owns_its_memory_for_as_long_as_any_part_is_held(filled):
    torch = pytest.importorskip("torch")
    buffer, model = filled
    holders = [lambda obs: obs, lambda obs: obs[::-1][::-1], torch.from_numpy, memoryview]
    held = []
    for hold in holders * 10:
        batch = buffer.sample(100)
        held.append((batch.ids, hold(batch.obs["pixels"])))
        buffer.sample(100).obs["pixels"][:] = 255
    buffer.close()
    for ids, pixels in held:
        assert np.asarray(pixels).tobytes() == model.get(ids)["obs"]["pixels"].tobytes()


def test_the_memory_of_a_dropped_batch_is_reused(filled):
    first = filled[0].sample(100, fields=["obs"]).obs["pixels"]
    address = first.ctypes.data
    del first
    _ = np.empty(100 * 4 * 24 * 24 + 64, np.uint8)  # would take the place of a block that had been freed
    assert filled[0].sample(100, fields=["obs"]).obs["pixels"].ctypes.data == address


def test_to_torch(filled):
    torch = pytest.importorskip("torch")
    batch = filled[0].sample(4, gamma=0.9)
    tensors = batch.to_torch()
    assert tensors.obs["pixels"].data_ptr() == batch.obs["pixels"].ctypes.data
    assert [t.dtype for t in tensors.unpack("reward", "terminated", "ids", "weights", "discounts")] == [
        *(torch.float32, torch.bool, torch.int64, torch.float32, torch.float32)
    ]
    assert batch.to_torch(float64=True).reward.dtype == torch.float64
    cast = batch.to_torch("meta", dtypes={"obs": {"pixels": torch.float16}})
    assert (cast.next_obs["pixels"].dtype, cast.obs["state"].dtype) == (torch.float16, torch.float32)
    assert cast.weights.device.type == cast.obs["pixels"].device.type == "meta"
    assert filled[0].get(3).to_torch().reward.shape == ()
    with pytest.raises(mmreplay.ArgumentError, match="'image'"):
        batch.to_torch(dtypes={"obs": {"image": torch.float16}})


def test_tensors_go_in(path):
    torch = pytest.importorskip("torch")
    with mmreplay.ReplayBuffer(path, 4, alpha=1) as buffer:
        buffer.add(torch.ones(2, 3, requires_grad=True).T * 2, torch.tensor(4))
        buffer.update_priorities(torch.tensor([0]), torch.ones(1, 1, requires_grad=True) * 3)
        assert_same(buffer.get(torch.tensor(0)), {"obs": np.full((3, 2), 2, np.float32), "action": 4})
        assert buffer.priorities(0) == 3


def test_a_batch_pickles(filled):
    batch = filled[0].sample_sequences(2, 3)
    copy = pickle.loads(pickle.dumps(batch))
    assert_same({**copy, "valid": copy.valid}, {**batch, "valid": batch.valid})
