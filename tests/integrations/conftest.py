import weakref

import numpy as np
import pytest

from mmreplay.store import finalizers


@pytest.fixture(autouse=True)
def close_stores(monkeypatch):
    """Models and TorchRL's buffers refer to themselves, so their stores would stay open into later tests."""
    stores, close_with = weakref.WeakSet(), finalizers.close_with
    monkeypatch.setattr(finalizers, "close_with", lambda owner, store: (stores.add(store), close_with(owner, store)))
    yield
    for store in list(stores):
        store.close()


@pytest.fixture(autouse=True)
def sb3_logs(monkeypatch, tmp_path_factory):
    """Or each model that learns would leave a folder among the system's temporary files."""
    monkeypatch.setenv("SB3_LOGDIR", str(tmp_path_factory.getbasetemp() / "sb3"))


class Tree:
    """TorchRL's segment trees, as a flat array."""

    def __init__(self, reduce, identity, size):
        self.reduce, self.values = reduce, np.full(size, identity, np.float32)

    def __getitem__(self, index):
        return self.values[np.asarray(index)]

    def __setitem__(self, index, value):
        self.values[np.asarray(index)] = np.asarray(value)

    def query(self, start, stop):
        return float(self.reduce(self.values[start:stop]))

    def scan_lower_bound(self, mass):
        return np.searchsorted(np.cumsum(self.values), np.asarray(mass))


@pytest.fixture
def segment_trees(monkeypatch):
    """TorchRL's compiled trees load only beside the PyTorch release that they were built for. Stand in for them."""
    from torchrl.data.replay_buffers.samplers import prioritized

    if prioritized.SumSegmentTreeFp32 is None:
        for bits in (32, 64):
            monkeypatch.setattr(prioritized, f"SumSegmentTreeFp{bits}", lambda size: Tree(np.sum, 0, size))
            monkeypatch.setattr(prioritized, f"MinSegmentTreeFp{bits}", lambda size: Tree(np.min, np.inf, size))
