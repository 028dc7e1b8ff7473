"""Uniform draws, n-step returns and history."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmreplay
from mmreplay import History
from mmreplay.values import trees
from tests.model import ListBuffer, Stacking, World, assert_same, play, stack
from tests.sampling.histories import assert_frequencies, histories, lived


def expected_past(model, i, history, key):
    ids = model.chain(i, history.k, model.preceding)[::-1]
    observations = [model.steps[j].fields["obs"] for j in [ids[0]] * (history.k - len(ids)) + ids]
    if key == "next_obs":
        observations = [*observations[1:], model.steps[i].fields["next_obs"]]
    return trees.apply(
        lambda *parts: (np.concatenate if history.concat else np.stack)(parts, history.axis), *observations
    )


def expected_transition(model, i, n_step, gamma, history):
    window = model.chain(i, n_step, model.following)
    last = model.steps[window[-1]].fields
    fields = {**model.steps[i].fields, **{key: last[key] for key in ("next_obs", "terminated", "truncated")}}
    fields["reward"] = sum(gamma**k * model.steps[j].fields["reward"] for k, j in enumerate(window))
    if history:
        fields["obs"] = expected_past(model, i, history, "obs")
        fields["next_obs"] = expected_past(model, window[-1], history, "next_obs")
    return {**fields, "discounts": np.float32(0 if last["terminated"] else gamma ** len(window))}


@settings(max_examples=20)
@given(
    histories,
    st.integers(1, 6),
    st.sampled_from([0.0, 0.5, 1.0]),
    st.none() | st.builds(History, st.integers(1, 4), st.sampled_from([0, -1]), st.booleans()),
)
def test_every_transition_matches_the_list(life, n_step, gamma, history):
    with lived(**life) as (buffer, model):
        k = history.k if history else 1
        ids = [i for i in model.ids if len(model.chain(i, k, model.preceding)) == min(k, model.steps[i].t + 1)]
        options = {"n_step": n_step, "gamma": gamma, "history": history or 1}
        if not ids:
            with pytest.raises(mmreplay.EmptyError):
                buffer.sample(1, **options)
            return
        batches = [buffer.get(ids, **options), buffer.sample(len(ids), replace=False, **options)]
        assert sorted(batches[1].ids) == ids
        for batch in [*batches, buffer.sample(30, **options)]:
            assert set(batch.ids) <= set(ids)
            expected = stack([expected_transition(model, i, n_step, gamma, history) for i in batch.ids])
            assert_same({**batch, "discounts": batch.discounts}, expected)


@pytest.mark.parametrize(("end", "discount"), [("terminated", 0), ("truncated", 0.125), (None, 0.125)])
def test_n_step_stops_at_an_end_or_at_the_newest_step(path, end, discount):
    with mmreplay.ReplayBuffer(path, 10) as buffer:
        for t, reward in enumerate([1, 2, 4]):
            buffer.add(t, t, reward, t + 1, t == 2 and end == "terminated", t == 2 and end == "truncated")
        if end:
            buffer.add(3, 9, np.inf, 4, False, False)
        batch = buffer.get(0, n_step=5, gamma=0.5)
    assert batch.unpack("obs", "action", "reward", "next_obs", "discounts") == (0, 0, 3.0, 3, discount)
    assert (batch.terminated, batch.truncated) == (end == "terminated", end == "truncated")


def test_n_step_stops_at_a_flag_inside_a_continued_episode(path):
    """As when a lost life is terminal, but the frames go on."""
    with mmreplay.ReplayBuffer(path, 10) as buffer:
        for t in range(4):
            buffer.add(t, 0, 1, t + 1, t == 1, False, first=t == 0)
        batch = buffer.get(range(4), n_step=3, gamma=1, history=2)
    assert batch.reward.tolist() == [2, 1, 2, 1]
    assert batch.obs.tolist() == [[0, 0], [0, 1], [1, 2], [2, 3]]


def test_n_step_sums_vector_wide_and_integer_rewards(path):
    rewards = {"few": np.arange(6, dtype=np.int8).reshape(3, 2), "many": np.ones((3, 50), np.float32)}
    with mmreplay.ReplayBuffer(path, 10, dtypes={"reward": {"few": "int8"}}) as buffer:
        buffer.extend(np.arange(3), reward=rewards)
        summed = buffer.get([0, 2], n_step=2, gamma=0.5).reward
    assert_same(summed, {"few": np.array([[1, 2.5], [4, 5]]), "many": np.repeat(np.float32([[1.5], [1]]), 50, axis=1)})


@pytest.mark.parametrize(("history", "axis"), [(4, 0), (History(4, axis=-1), -1)])
def test_history_equals_a_frame_stack_wrapper(path, history, axis):
    singles, stacks = World(Stacking()), World(Stacking(4, axis))
    ends = [None] * 5 + ["truncated", None, "terminated", None]
    with mmreplay.ReplayBuffer(path, 10) as buffer:
        buffer.extend(**stack([singles.step(end=end) for end in ends]))
        assert_same(buffer.get(range(9), history=history), stack([stacks.step(end=end) for end in ends]))


@pytest.mark.parametrize("replace", [True, False])
def test_draws_are_uniform_over_the_live_steps(path, replace):
    with mmreplay.ReplayBuffer(path, 23, seed=0) as buffer:
        play(buffer, ListBuffer(23), World(), 60, envs=3)
        ids = np.array([buffer.sample(10, replace=replace, fields=[]).ids for _ in range(1000)])
        assert_frequencies(ids, dict.fromkeys(range(37, 60), 1))
        assert replace != all(len(set(row)) == 10 for row in ids)


def test_fields_choose_what_is_read(path):
    with mmreplay.ReplayBuffer(path, 10) as buffer:
        buffer.extend({"a": [1, 2], "b": [3, 4]}, [5, 6], [1, 1], {"a": [2, 7], "b": [4, 8]})
        assert_same(buffer.get(1, fields=[("obs", "b"), "action"]), {"obs": {"b": 4}, "action": 6})
        assert_same(buffer.get(0, fields="next_obs", n_step=2, gamma=1), {"next_obs": {"a": 7, "b": 8}})
        assert buffer.get([]).obs["a"].shape == buffer.get([], n_step=2, gamma=1).reward.shape == (0,)
