"""Checks an installed wheel: it has the kernel, stores steps, and keeps Python's reference counts. Needs no pytest."""

import sys
import tempfile

import numpy as np

import mmreplay

with tempfile.TemporaryDirectory() as folder, mmreplay.ReplayBuffer(folder, 1000, frame_stack=2, alpha=1.0) as buffer:
    frames = np.arange(101, dtype=np.uint8)[:, None, None] + np.eye(32, dtype=np.uint8)
    buffer.extend(stacks := np.stack([frames[:-1], frames[1:]], 1), reward=np.ones(100))
    buffer.commit()
    assert mmreplay.inspect(folder)["read_path"] == "kernel"
    before = sys.getrefcount(None)
    for _ in range(3000):  # A kernel that loses a reference to None at each call aborts Python 3.11 in this loop.
        batch = buffer.sample(4, n_step=2, gamma=1.0)
        buffer.update_priorities(batch.ids, 1.0)
    assert np.array_equal(batch.obs, stacks[batch.ids]) and sys.getrefcount(None) > before - 1000
