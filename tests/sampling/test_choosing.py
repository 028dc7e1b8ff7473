"""``view(ids=)``, ``recent=``, ``complete=`` and ``epoch(length=)``, and keys such as "obs/top"."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmreplay
from mmreplay.index.sumtree import SumTree
from tests.model import assert_same, both
from tests.sampling.histories import assert_frequencies, histories, lived
from tests.sampling.test_sequences import window


def is_complete(model, ids, cross):
    last = model.steps[newest := max(ids)]
    ended = last.fields["terminated"] or last.fields["truncated"]
    followed = any(step.env == last.env for step in model.steps[newest + 1 :])
    return ids[-1] >= 0 or followed or (ended and not cross)


@settings(max_examples=15)
@given(histories, st.sampled_from([None, 1, 5, 12, 999]), st.sampled_from(["all", "ids", "dropped"]), st.data())
def test_draws_match_the_list(life, recent, scope, data):
    length, before, stride = (data.draw(st.integers(*ends)) for ends in ((1, 5), (0, 2), (1, 2)))
    cross, complete = data.draw(st.booleans()), data.draw(st.booleans())
    with lived(**life | {"kind": "vector"}) as (buffer, model):
        if scope == "dropped" and len(model.episodes()) > 1:
            both(buffer, model, "drop", [model.ids[len(model.ids) // 2]])
        members = [i for i in model.ids if i % 3] if scope == "ids" else list(model.ids)
        view = (
            buffer.view(ids=[-1, *members[::-1], *members, *range(model.start)], seed=0) if scope == "ids" else buffer
        )
        mass = {i: (1 + i % 4) ** (2 * (life["alpha"] or 0)) for i in members[-(recent or 999) :]}
        if life["alpha"]:
            buffer.update_priorities(model.ids, [(1 + i % 4) ** 2 if i in mass else 1e60 for i in model.ids])
        assert list(view.ids) == members
        assert_frequencies(view.sample(2000, recent=recent, fields=[]).ids, mass)
        assert sorted(view.sample(len(mass), recent=recent, replace=False).ids) == list(mass)
        assert_same(*(source.get(members, n_step=3, gamma=0.5) for source in (view, buffer)))

        windows = {i: window(model, i, length, before, cross) for i in mass if model.steps[i].t % stride == 0}
        anchors = {i: mass[i] for i, ids in windows.items() if not complete or is_complete(model, ids, cross)}
        options = {"before": before, "stride": stride, "cross_episodes": cross, "complete": complete, "recent": recent}
        passed = [row for batch in view.epoch(4, length=length, **options) for row in batch.ids.tolist()]
        assert sorted(passed, key=lambda row: row[before]) == [windows[i] for i in anchors]
        if anchors:
            assert_frequencies(view.sample_sequences(2000, length, fields=[], **options).anchors, anchors)
        else:
            with pytest.raises(mmreplay.EmptyError):
                view.sample_sequences(1, length, **options)


@given(st.integers(1, 700), st.data())
@settings(max_examples=30)
def test_a_tree_finds_within_a_range(size, data):
    low = data.draw(st.integers(0, size - 1))
    high, tree = data.draw(st.integers(low + 1, size)), SumTree(size)
    tree.set(np.arange(size), np.ones(size))
    found = tree.find_under(tree.cover([(low, high)]), (np.arange(high - low) + 0.5) / (high - low))
    assert sorted(found) == list(range(low, high))


@pytest.fixture
def counting(path):
    with mmreplay.ReplayBuffer(path, 30, alpha=1.0) as buffer:
        buffer.extend(np.arange(25), reward=np.ones(25), terminated=np.arange(25) % 10 == 9)
        yield buffer


def test_a_complete_window_never_changes(counting):
    first = counting.sample_sequences(500, 4, complete=True)
    running = counting.view(counting.episodes()[-1:])
    counting.extend(np.arange(5), reward=np.ones(5), terminated=False)
    assert set(first.anchors) == set(range(22)) and (counting.get_sequences(first.anchors, 4).ids == first.ids).all()
    assert set(running.sample_sequences(99, 4, complete=True).anchors) == {20, 21}


def test_views_of_steps_compose(counting, tmp_path):
    view = counting.view(ids=[1, 2, 8, 12])
    assert view.view(view.episodes()[:1]).ids.tolist() == [1, 2, 8]
    within = pickle.loads(pickle.dumps(counting.view([0], ids=[8])))
    assert within.sample_sequences(1, 4, cross_episodes=True).ids.tolist() == [[8, 9, -1, -1]]
    assert view.get_sequences(8, 4, cross_episodes=True).ids.tolist() == [8, 9, 10, 11]
    assert mmreplay.export(view, tmp_path / "out.npz").episodes == 3
    assert set(mmreplay.mix([view, counting.view(ids=[20, 21, 22])]).sample(99, recent=2).obs) == {8, 12, 21, 22}
    assert set(next(view.prefetch(50, length=2, complete=True, recent=1)).anchors) == {12}
    counting.extend(np.arange(8), reward=np.ones(8), terminated=False)
    assert set(view.sample(99).ids) == {8, 12}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b: b.view(ids=[25]), mmreplay.IdError, "names no step"),
        (lambda b: b.view(ids=np.ones(25, bool)), mmreplay.ArgumentError, "expected integers"),
        (lambda b: b.view([0]).view(ids=[12]), mmreplay.IdError, "not in this view"),
        (lambda b: b.view(ids=[]).sample(1), mmreplay.EmptyError, "no steps"),
        (lambda b: b.sample(1, recent=0), mmreplay.ArgumentError, "recent"),
        (lambda b: b.epoch(1, stride=2), mmreplay.ArgumentError, "without length"),
        (lambda b: b.epoch(1, length=2, history=mmreplay.History(2)), mmreplay.ArgumentError, "with length"),
    ],
)
def test_refusals(counting, call, error, message):
    with pytest.raises(error, match=message):
        call(counting)


def test_to_dict(counting):
    batch = counting.sample_sequences(2, 3)
    found = batch.to_dict()
    assert type(found) is dict
    facts = {name: getattr(batch, name) for name in ("ids", "weights", "valid", "is_first", "anchors")}
    assert_same(found, {**batch, **facts})
    counting.add_field("ids", 7)
    assert counting.get(3, gamma=0.5).to_dict().items() >= {"ids": 7, "discounts": 0.5, "weights": 1}.items()


def test_keys_with_slashes(path):
    settings = {"dtypes": {"obs/arm/q": "float16", "obs": "float32", "a/b": "int8"}, "frame_stack": {"arm/q": 2}}
    step = {"obs": {"top": 0.1, "arm": {"q": [0.1, 0.1]}}, "extras": {"a/b": 1, "a": {"b": 2}}}
    for _ in range(2):
        with mmreplay.ReplayBuffer(path, 9, **settings) as buffer:
            batch = buffer.get(buffer.add(**step), fields=["obs/arm", "a/b"])
            assert_same(batch, {"obs": {"arm": {"q": np.float16([0.1, 0.1])}}, "a/b": np.int8(1)})
            assert batch["obs/arm/q"] is batch.obs["arm"]["q"] and batch["a/b"] == 1
            assert buffer.sample_sequences(1, 3, fields={"obs/top": slice(1)})["obs/top"].shape == (1, 1)
            assert buffer.get(0).obs["top"].dtype == np.float32 and buffer.get(0)["a"]["b"].dtype == np.int64
    with pytest.raises(mmreplay.ArgumentError, match="obs/nope"):
        mmreplay.ReplayBuffer(path, 9, dtypes={"obs/nope": "int8"}, frame_stack={"arm/q": 2})
