import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmreplay
from mmreplay.values import trees
from tests.model import ListBuffer, World, assert_same, play, stack
from tests.sampling.histories import assert_frequencies, histories, lived


def window(model, anchor, length, before, cross):
    past = model.chain(anchor, before + 1, model.preceding, cross)[:0:-1]
    ahead = model.chain(anchor, length, model.following, cross)
    return [-1] * (before - len(past)) + past + ahead + [-1] * (length - len(ahead))


def expected_sequence(model, ids, pad):
    real = [i for i in ids if i >= 0]
    nearest = [i if i >= 0 else real[0] if place < ids.index(real[0]) else real[-1] for place, i in enumerate(ids)]
    fields = model.get(nearest)
    if pad == "zero":
        trees.apply(lambda array: array.__setitem__(np.array(ids) < 0, 0), fields)
    is_first = [i >= 0 and model.steps[i].t == 0 for i in ids]
    return {**fields, "ids": np.array(ids), "valid": np.array(ids) >= 0, "is_first": np.array(is_first)}


@settings(max_examples=20)
@given(
    histories,
    st.integers(1, 5),
    st.integers(0, 2),
    st.integers(1, 3),
    st.sampled_from(["zero", "edge", None]),
    st.booleans(),
)
def test_every_sequence_matches_the_list(life, length, before, stride, pad, cross):
    with lived(**life) as (buffer, model):
        options = {"before": before, "pad": pad, "cross_episodes": cross}
        windows = {i: window(model, i, length, before, cross) for i in model.ids}
        anchors = [i for i in model.ids if model.steps[i].t % stride == 0 and (pad or min(windows[i]) >= 0)]
        if not anchors:
            with pytest.raises(mmreplay.EmptyError):
                buffer.sample_sequences(1, length, stride=stride, **options)
            return
        drawn = buffer.sample_sequences(3000, length, stride=stride, fields=[], **options).anchors
        assert_frequencies(drawn, dict.fromkeys(anchors, 1))
        for batch in (
            buffer.get_sequences(anchors, length, **options),
            buffer.sample_sequences(5, length, stride=stride, **options),
        ):
            expected = stack([expected_sequence(model, windows[i], pad) for i in batch.anchors])
            assert_same({**batch, "ids": batch.ids, "valid": batch.valid, "is_first": batch.is_first}, expected)


@pytest.mark.parametrize("envs", [1, 3])
def test_long_windows(path, envs):
    model = ListBuffer(2000)
    with mmreplay.ReplayBuffer(path, 2000) as buffer:
        play(buffer, model, World(), 2100, envs=envs, end_rate=0.002)
        for cross in (False, True):
            batch = buffer.sample_sequences(6, 600, before=300, cross_episodes=cross, fields=[])
            assert batch.ids.tolist() == [window(model, i, 600, 300, cross) for i in batch.anchors.tolist()]


def test_a_rare_full_window_is_found(path):
    with mmreplay.ReplayBuffer(path, 3000) as buffer:
        buffer.extend(np.arange(3000), terminated=np.arange(3000) != 1500)
        assert buffer.sample_sequences(64, 2, pad=None).obs.tolist() == [[1500, 1501]] * 64


def test_each_field_can_take_its_own_slice_of_time(path):
    with mmreplay.ReplayBuffer(path, 20) as buffer:
        buffer.extend(np.arange(6), np.arange(6) * 10, next_obs=np.arange(1, 7))
        fields = {"obs": slice(0, 2), "action": None, "next_obs": slice(-1, None)}
        batch = buffer.get_sequences([0, 4], 3, before=1, pad="edge", fields=fields)
    assert batch.obs.tolist() == [[0, 0], [3, 4]]
    assert batch.action.tolist() == [[0, 0, 10, 20], [30, 40, 50, 50]]
    assert batch.next_obs.tolist() == [[3], [6]]
