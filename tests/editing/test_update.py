"""``update`` and ``add_field``, with each way of reading."""

import threading

import numpy as np
import pytest

import mmreplay
from mmreplay.fields.updatable import garbage
from mmreplay.store import manifest
from tests.model import ADDED, EDITABLE, ListBuffer, World, assert_same, both, new_values, play
from tests.store.test_jpeg import film, through_a_file


def edit(buffer, model, ids, seed=1):
    both(buffer, model, "update", ids, new_values(model, ids, EDITABLE, seed))


def disk(path, name, shards=np.inf):
    files = (
        file for file in path.glob(f"*/{name}/[cp].*") if file.name[0] == "p" or int(file.name.split(".")[1]) < shards
    )
    return sum(file.stat().st_size for file in files)


def test_skipped_and_repeated_ids(filled):
    buffer, _ = filled
    buffer.update([[40, -1], [3, 40]], {"reward": [[7, 8], [9, 10]], "task": [["a", "b"], ["c", "d"]]})
    buffer.update(41, {"reward": 11, "task": "e"})
    buffer.update([], {"reward": []})
    batch = buffer.get([40, 41])
    assert (batch.reward.tolist(), batch["task"].tolist()) == ([10, 11], ["d", "e"])


def test_every_read_sees_it_at_once(filled):
    buffer, model = filled
    view, ahead = buffer.view(buffer.episodes()[::2]), buffer.prefetch(64, depth=3, n_step=2, gamma=1.0)
    next(ahead), buffer.sample(4), buffer.sample_sequences(4, 5)
    edit(buffer, model, list(model.ids[::2]))

    def returns(ids, n):
        return [sum(model.steps[j].fields["reward"] for j in model.chain(i, n, model.following)) for i in ids]

    for batch in (buffer.sample(64), view.sample(64), next(buffer.epoch(64)), mmreplay.mix([buffer]).sample(64)):
        assert_same(batch, model.get(batch.ids))
    for n, batch in {3: buffer.sample(64, n_step=3, gamma=1.0), 2: next(ahead)}.items():
        assert batch.reward.tolist() == returns(batch.ids, n)
    assert [e.total_reward for e in buffer.episodes()] == returns([ids[0] for ids in model.episodes().values()], 999)
    windows = buffer.sample_sequences(16, 9, before=2)
    assert_same(
        {name: windows[name][windows.valid] for name in ("latent", "task")},
        {name: model.get(windows.ids[windows.valid])[name] for name in ("latent", "task")},
    )
    assert not windows["latent"][~windows.valid].any() and set(windows["task"][~windows.valid]) == {""}


def test_a_prefetcher_keeps_the_batches_that_an_update_did_not_touch(path):
    buffer = mmreplay.ReplayBuffer(path, 10_000)
    buffer.extend(np.arange(10_000), reward=np.zeros(10_000))
    plain, edited = (buffer.view(seed=1).prefetch(2, depth=3) for _ in range(2))
    expected = [next(plain).ids.tolist() for _ in range(4)]
    assert next(edited).ids.tolist() == expected[0]
    buffer.update(expected[2], {"reward": [1.0, 1.0]})
    assert [next(edited).ids.tolist() for _ in range(2)] == [expected[1], expected[3]]


def test_readers_and_snapshots_keep_their_values(filled, path, tmp_path):
    buffer, model = filled
    buffer.snapshot(tmp_path / "before")
    reader, before = mmreplay.open(path), model.copy()
    ahead = reader.prefetch(64)
    for seed in range(1, 30):
        edit(buffer, model, list(model.ids[seed % 5 :: 50 if seed % 7 else 2]), seed)
        if seed == 1:
            buffer.commit()
            before.check(reader)
        buffer.commit()
        next(ahead)
        reader.refresh()
        model.check(reader)
        assert_same(batch := next(ahead), model.get(batch.ids))
    reader.snapshot(tmp_path / "after")
    assert manifest.read(path).has_patches() and not manifest.read(tmp_path / "after").has_patches()
    model.check(mmreplay.open(tmp_path / "after"))
    buffer.close()
    mmreplay.restore(tmp_path / "before", path)
    before.check(mmreplay.open(path))


def test_a_mix_changes_every_store_or_none(tmp_path):
    stores = [mmreplay.ReplayBuffer(tmp_path / name, 9) for name in "ab"]
    for number, store in enumerate(stores):
        store.extend(np.arange(4.0) + 10 * number, reward=np.zeros(4))
    batch = (mix := mmreplay.mix(stores, [1, 1], seed=0)).sample_sequences(40, 2)
    stores[1].commit()
    with pytest.raises(mmreplay.StateError, match="reading"):
        mmreplay.mix([stores[0], tmp_path / "b"]).update(batch.ids, {"reward": batch.obs})
    assert not stores[0].get(range(4)).reward.any()
    mix.update(batch.ids, {"reward": batch.obs})
    assert [store.get(range(4)).reward.tolist() for store in stores] == [[0, 1, 2, 3], [10, 11, 12, 13]]


def test_parts_of_a_dict(path):
    torch = pytest.importorskip("torch")
    with mmreplay.ReplayBuffer(path, 9) as buffer:
        buffer.extend(np.arange(2), extras={"state": {"deter": np.zeros(2), "stoch": np.zeros(2), "a/b": np.zeros(2)}})
        buffer.update([0], {"state": {"deter": torch.ones(1, requires_grad=True)}})
        buffer.update([1], {"state/stoch": [2], ("state", "a/b"): [3]})
        with pytest.raises(mmreplay.FieldError, match="expected a dict"):
            buffer.update([1], {"state": [2]})
        state = buffer.get([0, 1])["state"]
        assert {key: value.tolist() for key, value in state.items()} == {
            "deter": [1, 0],
            "stoch": [0, 2],
            "a/b": [0, 3],
        }


@pytest.mark.parametrize(
    ("ids", "values", "error", "cause"),
    [
        ([40, 41], {"latent": np.zeros((2, 39), "f4")}, mmreplay.FieldError, r"\(2, 39\), expected float32 \(2, 40\)"),
        ([40, 41], {"mu": np.zeros(3, "f4")}, mmreplay.FieldError, "a value for each step"),
        ([40, 41], {"mu": [0.5, 0.1]}, mmreplay.FieldError, "0.1, which float32 cannot hold"),
        ([40, 41], {"action": np.full((2, 3), 0.5)}, mmreplay.FieldError, "int64 cannot hold"),
        ([40, 41], {"task": [1, 2]}, mmreplay.FieldError, "expected text"),
        ([40, 41], {"mu": ["a", "b"]}, mmreplay.FieldError, "expected bool, integers"),
        ([40, 41], {"obs/state": np.zeros((2, 5), "f4")}, mmreplay.FieldError, "obs, which cannot change"),
        ([40, 41], {"next_obs": {}}, mmreplay.FieldError, "next_obs, which cannot change"),
        ([40, 41], {"terminated": [True, True]}, mmreplay.FieldError, "terminated, which cannot change"),
        ([40, 41], {"rewards": [1, 2]}, mmreplay.FieldError, "'rewards', which is not a field.*add_field"),
        ([40, 41], {3: [1, 2]}, mmreplay.FieldError, "not a field"),
        ([40, 150], {}, mmreplay.IdError, "150"),
        ([40, -2], {}, mmreplay.IdError, "-2"),
        ([40, 41.5], {}, mmreplay.ArgumentError, "integers"),
    ],
)
def test_a_refused_update_changes_nothing(filled, path, ids, values, error, cause):
    buffer, model = filled
    with pytest.raises(error, match=cause):
        buffer.update(ids, {"reward": [7.0, 7.0], **values})
    model.check(buffer)
    buffer.close()
    assert manifest.read(path).features() == {"text"}


def test_a_reader_cannot_edit(filled, path):
    filled[0].commit()
    reader = mmreplay.open(path)
    calls = {"update": ([40], {"reward": [1]}), "add_field": ("x", 0), "label": (40, {}), "drop": ([40],)}
    for call, arguments in calls.items():
        with pytest.raises(mmreplay.StateError, match=r'mode="r\+"'):
            getattr(reader, call)(*arguments)


@pytest.mark.parametrize("when", [0, 50])
def test_added_fields_have_their_default_until_they_are_given(path, when, tiny_chunks, both_paths):
    model, world = ListBuffer(40), World()
    for opening in range(3):
        with mmreplay.ReplayBuffer(path, 40) as buffer:
            play(buffer, model, world, when)
            for name, default in ADDED.items():  # From the second opening on, they are there already.
                both(buffer, model, "add_field", name, default)
            if opening:
                play(buffer, model, world, 7)
                step = {**world.step(), "extras": {"value": np.float32(3), "memory": np.ones(24), "note": "given"}}
                assert buffer.add(**step) == model.add(step)
                step = world.step()
                assert buffer.extend(**mmreplay.values.trees.apply(lambda v: np.array([v]), step)) == [model.add(step)]
            model.check(buffer)
        model.restart()
    mmreplay.compact(path)
    with mmreplay.open(path, "r+") as buffer:
        play(buffer, model, world, 3)
        model.check(buffer)


def test_adding_a_field_rewrites_no_frame_and_stores_no_default(path):
    with mmreplay.ReplayBuffer(path, None) as buffer:
        buffer.extend(np.zeros((5000, 8, 8), np.uint8))
    frames = {file: file.stat().st_ino for file in path.glob("*/frames_obs/c.*")}
    with mmreplay.open(path, "r+") as buffer:
        buffer.add_field("latent", {"deter": np.ones(4096, np.float32), "stoch": np.ones((32, 32), np.float16)})
        buffer.add_field("reward", 0.0)
        buffer.update([7], {"reward": [2.0]})
        assert buffer.get(6, n_step=2, gamma=0.5).reward == 1 and (buffer.get(6)["latent"]["stoch"] == 1).all()
    assert frames == {file: file.stat().st_ino for file in path.glob("*/frames_obs/c.*")}
    assert disk(path, "field_*") < 200_000


@pytest.mark.parametrize(
    ("name", "default", "cause"),
    [
        ("mu", np.float32(0), "has mu already"),
        ("value", np.float32(2), "has value already"),
        (("mu", "x"), 0, "has mu already"),
        ("obs", 0, "first step"),
        ("truncated", False, "first step"),
        (7, 0, "expected text"),
        ("x", None, "expected bool, integers"),
        ("x", {}, "empty dict"),
        ("x", {"a": 1, "b": b"bytes"}, "expected bool, integers"),
        ("x", np.random.default_rng(0).random(1 << 20), "plainer defaults"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_refused_field_is_not_added(filled, name, default, cause):
    buffer, model = filled
    both(buffer, model, "add_field", "value", np.float32(1))
    with pytest.raises((mmreplay.FieldError, mmreplay.ArgumentError), match=cause):
        buffer.add_field(name, default)
    buffer.commit()
    model.check(buffer)


def test_fields_can_be_added_while_others_add_and_sample(path):
    buffer, done = mmreplay.ReplayBuffer(path, 500), threading.Event()
    buffer.add(0, reward=0.0)

    def work():
        while not done.is_set():
            buffer.add(buffer.ids.stop, reward=float(buffer.ids.stop))
            assert ((batch := buffer.sample(8)).obs == batch.reward).all()

    (thread := threading.Thread(target=work)).start()
    for number in range(40):
        buffer.add_field(f"f{number}", np.full(number % 12 + 1, number))
        assert (buffer.sample(8)[f"f{number}"] == number).all()
    alive = thread.is_alive()
    done.set()
    thread.join()
    buffer.close()
    assert alive and mmreplay.verify(path) == []


@pytest.mark.parametrize("thread", [False, True])
def test_a_field_that_is_updated_without_end_stays_small(path, thread, both_paths, monkeypatch):
    monkeypatch.setattr(garbage, "_LARGE_BYTES", 0 if thread else 1 << 40)
    monkeypatch.setattr("mmreplay.disk.staging._BLOCK_BYTES", 32 << 10)
    rng, values = np.random.default_rng(0), np.zeros((4096, 128), np.float32)
    with mmreplay.ReplayBuffer(path, 4096, commit_interval=None) as buffer:
        buffer.extend(np.arange(4096), reward=values[:, 0], extras={"latent": values})
        for turn in range(200):
            ids = rng.choice(4096 if turn < 100 else 512, 256, replace=False)  # At first anywhere, then in one part.
            values[ids] = rng.random((256, 128))
            buffer.update(ids, {"latent": values[ids], "reward": values[ids, 0]})
            if turn % 10 == 9:
                buffer.commit()
                # The thread may already have written later shards, which stand beside the commit's until the next.
                shards = manifest.read(path).arrays["field_latent"].filed_shards.stop if thread else np.inf
                assert disk(path, "field_latent", shards) < 1.8 * values.nbytes
                assert disk(path, "edited_*") < 1.5 * 4096 * (4 + 8)
        assert np.array_equal(buffer.get(range(4096))["latent"], values)
    assert np.array_equal(mmreplay.open(path).get(range(4096))["latent"], values) and mmreplay.verify(path) == []
    mmreplay.compact(path)
    assert manifest.read(path).features() == set() and disk(path, "field_latent") < 1.01 * values.nbytes


def test_an_updated_jpeg_is_encoded_once(path, tiny_chunks):
    frames, rng = film(60), np.random.default_rng(0)
    with mmreplay.ReplayBuffer(path, 20, codecs="jpeg") as buffer:
        buffer.extend(np.arange(20), extras={"goal": frames[:20]})
        chosen = np.arange(20)
        for _ in range(60):
            chosen[i := rng.integers(20)] = rng.integers(60)
            buffer.update(i, {"goal": frames[chosen[i]]})
        assert np.array_equal(buffer.get(range(20))["goal"], through_a_file(frames[chosen]))
    mmreplay.compact(path)
    assert np.array_equal(mmreplay.open(path).get(range(20))["goal"], through_a_file(frames[chosen]))
