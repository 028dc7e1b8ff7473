"""Stores of format version 1 open for ever. The expected values come from formulas, not from the library."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import mmreplay
from mmreplay.fields import KINDS
from mmreplay.store import manifest
from tests.data import make_stores as made
from tests.durability import stock
from tests.model import assert_same, stack

LIVE = range(made.STEPS - made.CAPACITY, made.STEPS)


@pytest.fixture(params=["format1", "format1-zstd"])
def store(request, path, no_fsync):
    return shutil.copytree(Path(made.__file__).parent / request.param, path)


def expected(ids):
    steps = stack([made.step(i) for i in ids])
    extras = steps.pop("extras")
    return steps | extras


def check(buffer, ids):
    assert (buffer.ids, buffer.capacity, buffer.meta, buffer.meta_id) == (ids, made.CAPACITY, made.META, made.META_ID)
    assert_same(buffer.get(ids), expected(ids))
    assert buffer.priorities(ids).tolist() == [made.priority(i) for i in ids]
    episodes = {}
    for i in ids:
        episodes.setdefault(i - made.ENVS * made.place(i)[2], []).append(i)
    assert {episode.id: episode.ids.tolist() for episode in buffer.episodes()} == episodes


def test_it_reads_exactly(store, both_paths):
    with mmreplay.open(store) as reader:
        check(reader, LIVE)
    assert manifest.read(store).generator == np.random.PCG64(made.SEED).state
    assert mmreplay.verify(store) == []


def test_it_takes_more_steps(store, both_paths):
    with mmreplay.ReplayBuffer(store, made.CAPACITY, **made.SETTINGS, alpha=0.6) as buffer:
        for i in range(LIVE.stop, LIVE.stop + 20):
            buffer.add(**made.step(i), env=made.place(i)[0], first=made.place(i)[2] == 0, priority=made.priority(i))
    with mmreplay.open(store) as reader:
        check(reader, range(LIVE.start + 20, LIVE.stop + 20))
    assert mmreplay.verify(store) == []


def test_stock_zarr_reads_it(store):
    fields, priorities, _ = stock.read(store)
    assert_same(fields, expected(LIVE))
    assert priorities.tolist() == [made.priority(i) for i in LIVE]


def test_the_stores_have_every_kind_of_array():
    fast, archive = (manifest.read(Path(made.__file__).parent / name) for name in ("format1", "format1-zstd"))
    values = {leaf: array for leaf in fast.schema.stored for array in KINDS[leaf.kind].arrays(leaf)[:1]}
    kinds = {(leaf.kind, fast.arrays[array.name].spec.codec.name) for leaf, array in values.items()}
    assert kinds == {
        ("column", "shuffled"),
        *((place, codec) for place in ("rows", "frames") for codec in ("raw", "lz4hc")),
    }
    assert fast.arrays["frames_obs_pixels"].start > 0
    assert {array.spec.codec.name for array in archive.arrays.values()} == {"zstd", "shuffled"}
