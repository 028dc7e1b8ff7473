"""A store with every feature of format version 1 opens for ever. The expected values come from formulas."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import mmreplay
from tests.data import make_edited_store as made
from tests.model import assert_same, stack


@pytest.fixture
def store(path, no_fsync):
    return shutil.copytree(Path(made.__file__).parent / "format1-edited", path)


def expected(i):
    step = made.added(i)
    extras = step.pop("extras")
    return step | extras | {"latent": np.ones(40, np.float32)} | (made.edit(i) if i in made.EDITED else {})


def check(path, stop):
    ids = [i for i in range(stop - made.CAPACITY, stop) if i not in made.DROPPED]
    with mmreplay.open(path) as reader:
        assert list(reader.ids) == ids
        assert_same(reader.get(ids), stack([expected(i) for i in ids]))
        assert reader.priorities(ids).tolist() == [i if i in made.EDITED else 1 for i in ids]
        firsts = ids[:: made.EPISODE_STEPS]
        assert {e.id: e.labels for e in reader.episodes()} == {i: made.labels(i // made.EPISODE_STEPS) for i in firsts}
    assert mmreplay.verify(path) == []


def test_it_reads_exactly(store, both_paths):
    check(store, made.STEPS)


def test_it_takes_more_steps(store, both_paths):
    with mmreplay.ReplayBuffer(store, made.CAPACITY, **made.SETTINGS) as buffer:
        for i in range(made.STEPS, stop := made.STEPS + made.EPISODE_STEPS):
            buffer.add(**made.added(i), priority=1.0)
        buffer.label(i, made.labels(i // made.EPISODE_STEPS))
    check(store, stop)


def test_it_has_every_feature(store):
    features = json.loads((store / "zarr.json").read_text())["attributes"]["mmreplay"]["required_features"]
    assert set(features) == {"jpeg", "edits", "text", "labels", "drops", "bfloat16", "patches"}
