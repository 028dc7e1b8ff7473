import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

import mmreplay
from mmreplay.store import manifest
from tests.model import assert_same

pytestmark = pytest.mark.usefixtures("no_fsync", "both_paths")
EVERY = np.arange(2**16, dtype=np.uint16).view(bfloat16).reshape(64, 1024)  # each bit pattern, NaNs too


def same_bits(batch, expected):
    assert {name: (v.dtype, v.shape, v.tobytes()) for name, v in batch.items()} == {
        name: (v.dtype, v.shape, v.tobytes()) for name, v in expected.items()
    }


def test_every_value_comes_back_from_every_kind_of_field(path, tmp_path):
    steps = {"obs": EVERY, "action": EVERY[:, 5], "next_obs": EVERY[::-1], "wide": EVERY, "added": EVERY[:, :99]}
    with mmreplay.ReplayBuffer(path, 64) as buffer:
        buffer.add(EVERY[0], EVERY[0, 0], next_obs=EVERY[0], extras={"wide": EVERY[0]})
        buffer.extend(EVERY, EVERY[:, 9], next_obs=EVERY[::-1], extras={"wide": EVERY[::-1]}, first=[1] * 64)
        buffer.add_field("added", EVERY[3, :99])
        assert buffer.get(7)["added"].tobytes() == EVERY[3, :99].tobytes()
        buffer.update(buffer.ids, {name: steps[name] for name in ("action", "wide", "added")})
        same_bits(buffer.get(buffer.ids), steps)
    mmreplay.compact(path, tmp_path / "copy")
    for store in map(mmreplay.open, (path, tmp_path / "copy")):
        same_bits(store.get(store.ids), steps)
        assert store.sample_sequences(2, 3).action.dtype == store.sample(2, history=2).obs.dtype == bfloat16
    assert "bfloat16" in manifest.read(path).features() and mmreplay.verify(path) == []


def test_casts_rewards_and_priorities(path, tmp_path):
    with mmreplay.ReplayBuffer(path, 9, alpha=1.0, dtypes={"action": "bfloat16"}) as buffer:
        for _ in range(2):
            buffer.add(np.float32(1), 0.1, bfloat16(1.5), priority=bfloat16(3))
        buffer.add(bfloat16(2.5), 4, 2)
        for reward in (0.1, 257, np.uint16(0x3F81)):
            with pytest.raises(mmreplay.FieldError, match="bfloat16 cannot hold"):
                buffer.add(1.0, 0, reward)
        with pytest.raises(mmreplay.FieldError, match="bfloat16 cannot hold"):
            buffer.add(1.0, 3.4e38, 0)
        batch = buffer.get([0, 2], n_step=3, gamma=0.5)
        assert batch.reward.dtype == bfloat16 and batch.reward.tolist() == [2.75, 2]
        assert batch.obs.tolist() == [1, 2.5] and batch.action.tolist() == [float(bfloat16(0.1)), 4]
        assert buffer.priorities([0]) == 3 and buffer.episodes()[0].total_reward == 5
        assert "from bfloat16 to float32" in mmreplay.export(buffer, tmp_path / "out.npz").notes[0]
    assert_same({"": np.load(tmp_path / "out.npz")["reward"]}, {"": np.float32([1.5, 1.5, 2])})


def test_tensors(path):
    torch = pytest.importorskip("torch")
    values = torch.linspace(-3, 3, 12, dtype=torch.bfloat16, requires_grad=True).reshape(4, 3).T
    with mmreplay.ReplayBuffer(path, 9, alpha=1.0) as buffer:
        buffer.extend(values, priority=values[:, 3])
        back = buffer.get(buffer.ids).to_torch().obs
        assert back.dtype == torch.bfloat16 and torch.equal(back, values)
        assert buffer.priorities(buffer.ids).tolist() == values[:, 3].tolist()


def test_a_store_names_the_library_that_it_needs(path, monkeypatch):
    with mmreplay.ReplayBuffer(path, 9) as buffer:
        buffer.add(EVERY[0])
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(mmreplay.MissingExtraError, match=r"\[bfloat16\]"):
        mmreplay.open(path)
