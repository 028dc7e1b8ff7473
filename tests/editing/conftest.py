import pytest

import mmreplay
from tests.model import KINDS, ListBuffer, World, play


@pytest.fixture(autouse=True)
def _quick(no_fsync):
    """The tests of crashes are in tests/durability."""


@pytest.fixture
def filled(path, tiny_chunks, both_paths):
    """A prioritized ring that has wrapped, from three environments, and its list."""
    with mmreplay.ReplayBuffer(path, 120, **KINDS["dict"].settings, alpha=1.0, seed=0, commit_interval=None) as buffer:
        play(buffer, model := ListBuffer(120), World(KINDS["dict"], wide=True, text=True), 150, envs=3)
        yield buffer, model
