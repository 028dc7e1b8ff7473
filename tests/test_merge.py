"""Merging joins stores, and keeps each one's steps, episodes and priorities apart."""

import numpy as np
import pytest

import mmreplay
from mmreplay.values import trees
from tests.model import ATARI, KINDS, VECTOR, ListBuffer, World, assert_same, play

pytestmark = [pytest.mark.usefixtures("no_fsync"), pytest.mark.filterwarnings("ignore:Left out the meta")]


def build(path, kind=VECTOR, capacity=30, steps=70, envs=3, alpha=None, settings=None):
    with mmreplay.ReplayBuffer(
        path, capacity, alpha=alpha, **(kind.settings if settings is None else settings)
    ) as buffer:
        play(buffer, ListBuffer(capacity), World(kind, wide=True), steps, envs=envs, seed=steps)
        if alpha:
            buffer.update_priorities(buffer.ids, np.array(buffer.ids) + 0.5)
        buffer.commit({"name": path.name})
    return path


def assert_joined(out, paths):
    assert mmreplay.verify(out) == []
    episodes, steps, returns, envs, shift = [], [], [], [], 0
    for number, path in enumerate(paths):
        with mmreplay.open(path) as buffer:
            episodes += [(episode.ids - buffer.ids.start + shift).tolist() for episode in buffer.episodes()]
            envs += [(number, episode.env) for episode in buffer.episodes()]
            steps.append(dict(buffer.get(buffer.ids)))
            returns.append(dict(buffer.get(buffer.ids, n_step=3, gamma=0.5)))
            shift += len(buffer)
    with mmreplay.open(out) as merged:
        assert merged.ids == range(shift)
        assert_same(merged.get(merged.ids), trees.apply(lambda *parts: np.concatenate(parts), *steps))
        assert_same(merged.get(merged.ids, n_step=3, gamma=0.5), trees.apply(lambda *p: np.concatenate(p), *returns))
        found = {tuple(episode.ids.tolist()): episode.env for episode in merged.episodes()}
    assert sorted(map(list, found)) == sorted(episodes)
    pairs = {(env, found[tuple(ids)]) for env, ids in zip(envs, episodes, strict=True)}
    assert len(pairs) == len(set(envs)) == len(set(found.values()))


@pytest.mark.parametrize("kind", ["vector", "channel-last", "rgb-first", "stacked-vector", "dict"])
def test_wrapped_and_unwrapped_stores(tmp_path, path, kind, both_paths, tiny_chunks):
    sizes = {"a": (30, 70, 3), "b": (50, 11, 1), "c": (3, 5, 2)}
    paths = [build(tmp_path / name, KINDS[kind], *size) for name, size in sizes.items()]
    mmreplay.merge(paths, path)
    assert_joined(path, paths)
    summary = mmreplay.inspect(path)
    assert (summary["capacity"], summary["meta"]) == (83, {"name": "a"})
    with mmreplay.ReplayBuffer(path, 83, **KINDS[kind].settings) as buffer:
        assert buffer.add(**World(KINDS[kind], wide=True).step()) == 44


def test_priorities_are_kept_and_a_plain_store_gets_the_highest(tmp_path, path):
    paths = [build(tmp_path / "a", alpha=0.5), build(tmp_path / "b"), build(tmp_path / "c", steps=9, alpha=1.0)]
    mmreplay.merge(paths, path)
    with mmreplay.open(path) as merged:
        assert merged.priorities(merged.ids).tolist() == [*np.arange(40.5, 70), *[69.5] * 30, *np.arange(0.5, 9)]


def test_other_stacking_other_codecs_and_one_store_twice(tmp_path, path):
    a, b = build(tmp_path / "a", ATARI), build(tmp_path / "b", ATARI, steps=10, settings={})
    mmreplay.compact(a, codec="zstd")
    mmreplay.merge([a, b, a], path)
    assert_joined(path, [a, b, a])
    assert mmreplay.inspect(path)["codec"] == "lz4"


def test_fields_in_another_order(tmp_path, path):
    for name, obs in (("a", {"x": 1, "y": 2}), ("b", {"y": 4, "x": 3})):
        with mmreplay.ReplayBuffer(tmp_path / name, 1) as buffer:
            buffer.add(obs)
    mmreplay.merge([tmp_path / "a", tmp_path / "b"], path)
    with mmreplay.open(path) as merged:
        assert_same(merged.get(merged.ids).obs, {"x": [1, 3], "y": [2, 4]})


def test_empty_stores(tmp_path, path):
    empty, full = build(tmp_path / "empty", steps=0), build(tmp_path / "full")
    mmreplay.merge([empty, full, empty], path)
    assert_joined(path, [full])
    mmreplay.merge([empty, empty], tmp_path / "nothing")
    assert mmreplay.inspect(tmp_path / "nothing")["steps"] == 0


def test_a_store_that_is_being_written_gives_its_last_commit(tmp_path, path):
    a = build(tmp_path / "a")
    with mmreplay.open(a, "r+") as writer:
        writer.add(**World(wide=True).step())
        mmreplay.merge([a, a], path)
        assert_joined(path, [a, a])


def test_refusals_leave_nothing(tmp_path, path):
    a, b, images = build(tmp_path / "a"), build(tmp_path / "b"), build(tmp_path / "images", ATARI)
    with pytest.raises(mmreplay.FieldError, match=r"obs: .*images has uint8 \(4, 24, 24\), but .*a has float32"):
        mmreplay.merge([a, images], path)
    with pytest.raises(mmreplay.ArgumentError, match="capacity: got 59"):
        mmreplay.merge([a, b], path, capacity=59)
    with pytest.raises(mmreplay.StoreNotFoundError):
        mmreplay.merge([a, tmp_path / "typo"], path)
    with pytest.raises(mmreplay.ArgumentError, match="both the source and the output"):
        mmreplay.merge([a, b], b, force=True)
    with pytest.raises(mmreplay.StoreExistsError, match="--force"):
        mmreplay.merge([a, b], images)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["a", "b", "images"]
    mmreplay.merge([a, b], images, force=True)
    assert_joined(images, [a, b])


def test_meta_that_is_left_out_gets_a_warning(tmp_path, path):
    for name in "ab":
        with mmreplay.ReplayBuffer(tmp_path / name, 5) as buffer:
            buffer.add(1)
            buffer.commit({"name": name, "shared": 1})
    with pytest.warns(mmreplay.MMReplayWarning, match="Left out the meta 'name' of .*b: "):
        mmreplay.merge([tmp_path / "a", tmp_path / "b"], path)
    assert mmreplay.open(path).meta == {"name": "a", "shared": 1}
