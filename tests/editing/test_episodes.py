"""Labels and drops, and how they and text follow their episodes."""

import numpy as np
import pytest

import mmreplay
from mmreplay.store import manifest
from mmreplay.store.core import core_of
from mmreplay.view import store_of
from tests.editing.test_text import AWKWARD
from tests.formats.test_round_trips import each_format
from tests.model import ListBuffer, World, assert_same, both, play


def test_labels_merge_and_can_be_given_while_an_episode_runs(path):
    with mmreplay.ReplayBuffer(path, 4) as buffer:
        first = buffer.add(0, terminated=False)
        buffer.label(first, given := {"seed": np.int64(3), "tags": ("a",), "success": None})
        given["seed"] = 4
        for t in range(1, 9):  # The first step is evicted, and its id still names the episode.
            last = buffer.add(t, terminated=t == 8)
        buffer.label(first, {"success": np.True_})
        buffer.label(buffer.episodes()[0], {"by": "é"})
        buffer.label(last, {"tags": []})
        buffer.episodes()[0].labels["tags"].append("a copy")
    assert mmreplay.open(path).episodes()[0].labels == {"seed": 3, "tags": [], "success": True, "by": "é"}


def test_labels_and_drops_go_when_their_episodes_are_evicted(path):
    with mmreplay.ReplayBuffer(path, 10) as buffer:
        for t in range(5000):
            buffer.label(buffer.add(t, terminated=True), {"t": t})
            if t % 2:
                buffer.drop(t)
            assert len(core_of(store_of(buffer)).contents.labels.table.values) < 2000
        assert [episode.labels["t"] for episode in buffer.episodes()] == list(range(4990, 5000, 2))
        buffer.extend(np.arange(10), terminated=np.ones(10, bool))
        assert buffer.ids == range(5000, 5010)
    assert manifest.read(path).features() == set()


def test_refused_labels_and_drops_change_nothing(filled, tmp_path):
    buffer, model = filled
    both(buffer, model, "label", 149, {"a": "x" * 40_000})
    gone = next(i for i in range(30) if model.steps[i].episode not in model.episodes())
    both(buffer, model, "drop", [60])
    other = mmreplay.ReplayBuffer(tmp_path / "other", 9)
    other.add(0)
    for call, error, cause in [
        (lambda: buffer.label(150, {}), mmreplay.IdError, "150"),
        (lambda: buffer.label(-1, {}), mmreplay.IdError, "-1"),
        (lambda: buffer.label(gone, {}), mmreplay.EvictedError, "evicted"),
        (lambda: buffer.label(60, {}), mmreplay.IdError, "dropped"),
        (lambda: buffer.label([148, 149], {}), mmreplay.ArgumentError, "an Episode"),
        (lambda: buffer.label(other.episodes()[0], {}), mmreplay.ArgumentError, "not listed from"),
        (lambda: buffer.label(149, "good"), mmreplay.ArgumentError, "labels: got str"),
        (lambda: buffer.label(149, {"c": 1, "b": float("nan")}), mmreplay.ArgumentError, r"labels\['b'\]"),
        (lambda: buffer.label(149, {"b": "x" * 40_000}), mmreplay.ArgumentError, "65,536 bytes"),
        (lambda: buffer.drop([149, 150]), mmreplay.IdError, "150"),
        (lambda: buffer.drop([149, "last"]), mmreplay.ArgumentError, "integers"),
        (lambda: buffer.drop([True, False]), mmreplay.ArgumentError, "integers"),
        (lambda: buffer.drop(None), mmreplay.ArgumentError, "integers"),
    ]:
        with pytest.raises(error, match=cause):
            call()
    buffer.drop([gone, 60])
    buffer.drop([])
    model.check(buffer)


def test_dropped_episodes_are_never_seen_again(filled, path):
    buffer, model = filled
    buffer.commit()
    reader, listed = mmreplay.open(path), buffer.episodes()
    view, ahead, epoch = buffer.view(listed[:9]), buffer.prefetch(32), buffer.epoch(7)
    next(ahead), reader.sample(4), buffer.sample_sequences(4, 3, stride=2)
    first = next(epoch).ids.tolist()
    buffer.drop(listed[1::2])
    model.drop([episode.ids[0] for episode in listed[1::2]])
    buffer.update_priorities(listed[1].ids, 1e9)
    buffer.commit()
    reader.refresh()
    live = set(model.ids)
    assert sorted(i for batch in epoch for i in batch.ids) == sorted(live - set(first))
    assert set(next(ahead).ids) <= live and len(view) == len(live & {i for e in listed[:9] for i in e.ids})
    for source in (buffer, reader, mmreplay.open(path), mmreplay.mix([buffer])):
        assert set(source.sample(3000).ids) == set(source.sample(len(live), replace=False).ids) == live
        assert set(source.sample_sequences(300, 20, before=5, stride=2, cross_episodes=True).ids.flat) <= live | {-1}
    assert set(view.sample(300).ids) <= live
    model.check(reader)
    for call in (buffer.get, buffer.priorities, view.get, lambda ids: buffer.get_sequences(ids, 2)):
        with pytest.raises(mmreplay.IdError, match="dropped"):
            call(listed[3].ids)
    with pytest.raises(mmreplay.IdError):
        listed[3].read()
    assert (found := mmreplay.inspect(path))["steps"] == len(live) == 120 - found["dropped_steps"]


def test_uniform_draws_stay_even(path):
    buffer = mmreplay.ReplayBuffer(path, 90, seed=0)
    buffer.extend(np.arange(100), terminated=np.arange(100) % 5 == 4)
    buffer.drop([10, 15, 50, 99])
    buffer.extend(np.arange(100, 103), terminated=np.zeros(3, bool))
    counts = np.bincount(buffer.sample(73_000).ids, minlength=103)
    assert np.flatnonzero(counts).tolist() == buffer.ids.tolist() == [*range(20, 50), *range(55, 95), 100, 101, 102]
    assert abs(counts[buffer.ids] - 1000).max() < 130
    buffer.drop(buffer.episodes())
    with pytest.raises(mmreplay.EmptyError):
        buffer.sample(1)


def test_compact_frees_dropped_episodes_and_old_ids_are_refused(path):
    with mmreplay.ReplayBuffer(path, None) as buffer:
        buffer.extend(np.random.default_rng(0).random((1000, 100)), terminated=np.arange(1000) % 100 == 99)
        listed = buffer.episodes()
        buffer.drop(listed[1:9])
    before = mmreplay.inspect(path)["disk_bytes"]
    mmreplay.compact(path)
    assert mmreplay.inspect(path)["disk_bytes"] < before / 4 and manifest.read(path).features() == set()
    with mmreplay.open(path, "r+") as buffer:
        assert buffer.ids == range(800, 1000)
        with pytest.raises(mmreplay.StateError, match="other steps"):
            buffer.drop(listed[8])


def curated(path, capacity=60):
    """Returns the fields and labels of each episode that is left."""
    with mmreplay.ReplayBuffer(path, capacity) as buffer:
        play(buffer, ListBuffer(capacity), World(wide=True, text=True), 80, envs=3, end_rate=0.2)
        for number, episode in enumerate(buffer.episodes()):
            buffer.update(episode.ids, {"task": AWKWARD[number % len(AWKWARD)]})
            if number % 4:
                buffer.label(episode, {"number": number, "note": AWKWARD[-number % len(AWKWARD)]})
        buffer.drop(buffer.episodes()[2::3])
    return described(path)


def described(path):
    with mmreplay.open(path) as reader:
        return sorted(((e.read(), e.labels) for e in reader.episodes()), key=lambda pair: pair[0].action[0].tolist())


def assert_alike(found, expected):
    assert [labels for _, labels in found] == [labels for _, labels in expected]
    for (batch, _), (wanted, _) in zip(found, expected, strict=True):
        assert_same(batch, wanted)


def test_they_follow_through_compact_repair_and_merge(path, tmp_path):
    expected = curated(path)
    mmreplay.compact(path, tmp_path / "compacted")
    assert mmreplay.repair(path, tmp_path / "repaired").dropped == []
    mmreplay.merge([path, tmp_path / "compacted"], tmp_path / "merged")
    for name, copies in {"compacted": 1, "repaired": 1, "merged": 2}.items():
        assert_alike(described(tmp_path / name), [pair for pair in expected for _ in range(copies)])
        assert mmreplay.verify(tmp_path / name) == []
    offsets = [[e.offset for e in mmreplay.open(store).episodes()] for store in (path, tmp_path / "compacted")]
    assert offsets[0] == offsets[1] and any(offsets[0])


@each_format
def test_they_follow_through_export_and_import(path, tmp_path, format):
    expected = curated(path)
    mmreplay.export(path, tmp_path / "out", format=format, steps=range(20, 80))
    for copies in (1, 2):
        mmreplay.import_from(tmp_path / "out", tmp_path / "back", append=True)
        assert_alike(described(tmp_path / "back"), [pair for pair in expected for _ in range(copies)])


@each_format
def test_text_observations_are_exported(path, tmp_path, format):
    with mmreplay.ReplayBuffer(path, 9) as buffer:
        buffer.extend(
            {"room": AWKWARD[:9], "x": range(9)}, AWKWARD[1:], next_obs={"room": AWKWARD[1:], "x": range(1, 10)}
        )
        expected = buffer.get(range(9))
    mmreplay.export(path, tmp_path / "out", format=format)
    mmreplay.import_from(tmp_path / "out", tmp_path / "back")
    assert_same(mmreplay.open(tmp_path / "back").get(range(9)), expected)


def test_an_npz_holds_any_number_of_labels_and_no_pickle(path, tmp_path):
    with mmreplay.ReplayBuffer(path, None) as buffer:
        for t in range(300):
            buffer.label(buffer.add(t, terminated=True, extras={"task": "go"}), {"note": str(t) * 200})
    for force in (False, True):
        mmreplay.export(path, tmp_path / "out.npz", force=force)
    assert np.load(tmp_path / "out.npz")["task"].tolist() == ["go"] * 300
    mmreplay.import_from(tmp_path / "out.npz", tmp_path / "back", capacity=100)
    labels = [episode.labels["note"] for episode in mmreplay.open(tmp_path / "back").episodes()]
    assert labels == [str(t) * 200 for t in range(200, 300)]


def test_a_store_without_text_still_takes_a_file_with_some(path, tmp_path):
    np.savez(tmp_path / "log.npz", obs=np.arange(3), note=["a", "b", "c"])
    mmreplay.import_from(tmp_path / "log.npz", path, rename={"note": None})
    assert "Left out 'note'" in mmreplay.import_from(tmp_path / "log.npz", path, append=True).notes[-1]
    assert len(mmreplay.open(path)) == 6
