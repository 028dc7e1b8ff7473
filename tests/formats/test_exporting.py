"""Exports as their own readers see them, the choice of steps, and what may be replaced."""

import sys

import h5py
import numpy as np
import pytest
import zarr
from PIL import Image, ImageSequence

import mmreplay
from mmreplay import ArgumentError, StoreExistsError
from mmreplay.formats import catalog
from tests.formats.samples import LENGTHS, files, flat
from tests.model import ATARI, KINDS, Stacking, assert_same, frame

STEPS = flat(ATARI, ends=("terminated", None, "truncated", None))
FIRST = np.isin(np.arange(19), [0, 5, 8, 15])


def build(path, kind=ATARI, steps=STEPS):
    with mmreplay.ReplayBuffer(path, 100, **kind.settings) as buffer:
        buffer.extend(**steps)
    return path


@pytest.fixture
def store(path):
    return build(path)


def test_npz_and_zarr(store, tmp_path):
    assert mmreplay.export(store, tmp_path / "a.NPZ").notes == []
    assert_same(dict(np.load(tmp_path / "a.NPZ")), {**STEPS, "is_first": FIRST})
    mmreplay.export(store, tmp_path / "a.zarr")
    assert_same({key: a[:] for key, a in zarr.open_group(tmp_path / "a.zarr").arrays()}, {**STEPS, "is_first": FIRST})


def test_d4rl_ends_every_episode_with_a_flag(store, tmp_path):
    assert "1 unfinished episode" in mmreplay.export(store, tmp_path / "a.hdf5").notes[0]
    with h5py.File(tmp_path / "a.hdf5") as file:
        assert np.flatnonzero(file["terminals"][:]).tolist() == [4]
        assert np.flatnonzero(file["timeouts"][:]).tolist() == [7, 14]
        names = {"obs": "observations", "next_obs": "next_observations", "action": "actions", "reward": "rewards"}
        assert_same({field: file[key][:] for field, key in names.items()}, {field: STEPS[field] for field in names})


def test_npy_dir(store, tmp_path):
    mmreplay.export(store, tmp_path / "a", format="npy-dir")
    arrays = {file.stem: np.load(file) for file in (tmp_path / "a").glob("*.npy")}
    assert_same({"": arrays["scaller"]}, {"": np.array([19, 0, 19, 1], np.uint32)})
    assert (arrays["dead"] == STEPS["terminated"][:, None]).all() and arrays["reward"].shape == (19, 1)
    assert (arrays["state"] == STEPS["obs"]).all() and (arrays["next_state"] == STEPS["next_obs"]).all()


def test_episode_npz(store, tmp_path):
    mmreplay.export(store, tmp_path / "a", format="episode-npz")
    names = sorted((tmp_path / "a").glob("*.npz"))
    assert [tuple(map(int, name.stem.split("_")[1:])) for name in names] == list(enumerate(LENGTHS))
    episode = np.load(names[0])
    assert episode["discount"].tolist() == [[1]] * 5 + [[0]]
    assert episode["reward"][:, 0].tolist() == [0, *STEPS["reward"][:5]]
    assert (episode["observation"][1:] == STEPS["next_obs"][:5]).all()


def test_dreamerv2(path, tmp_path):
    build(path, KINDS["dict"], steps := flat(KINDS["dict"]))
    mmreplay.export(path, tmp_path / "a", format="dreamerv2")
    names = sorted((tmp_path / "a").glob("*.npz"))
    assert tuple(int(name.stem.split("-")[-1]) for name in names) == LENGTHS
    episode = np.load(names[0])
    assert episode["reward"].tolist() == [0, *steps["reward"][:5]]
    assert [episode[key].nonzero()[0].tolist() for key in ("is_first", "is_last", "is_terminal")] == [[0], [5], [5]]
    assert all((episode[key][1:] == value[:5]).all() for key, value in steps["next_obs"].items())


def test_diffusion_policy_has_flat_keys(path, tmp_path):
    steps = flat(KINDS["dict"])
    build(path, KINDS["dict"], steps)
    mmreplay.export(path, tmp_path / "a.zarr", format="diffusion-policy", fields=["obs", "action"])
    group = zarr.open_group(tmp_path / "a.zarr")
    assert (tmp_path / "a.zarr/.zgroup").exists()
    assert group["meta/episode_ends"][:].tolist() == [5, 8, 15, 19]
    assert_same({key: a[:] for key, a in group["data"].arrays()}, {**steps["obs"], "action": steps["action"]})


@pytest.mark.parametrize(
    ("choice", "ids", "starts"),
    [
        ({"episodes": [15, 5]}, [5, 6, 7, 15, 16, 17, 18], [5, 15]),
        ({"steps": range(3, 7)}, [3, 4, 5, 6], [3, 5]),
        ({"steps": [12, 8, 9, 9]}, [8, 9, 12], [8, 12]),
        ({"episodes": [0], "steps": range(3, 7)}, [3, 4], [3]),
    ],
)
def test_choosing(store, tmp_path, choice, ids, starts):
    result = mmreplay.export(store, tmp_path / "a.npz", fields=["action"], **choice)
    assert_same(dict(np.load(tmp_path / "a.npz")), {"action": STEPS["action"][ids], "is_first": np.isin(ids, starts)})
    assert (result.steps, result.episodes) == (len(ids), len(starts))


def test_a_view_of_an_open_writer(path, tmp_path):
    with mmreplay.ReplayBuffer(path, 100, frame_stack=4) as buffer:
        buffer.extend(**STEPS)
        mmreplay.export(buffer.view(buffer.episodes()[-1:]), tmp_path / "a.npz")
    assert (np.load(tmp_path / "a.npz")["obs"] == STEPS["obs"][15:]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": [19]}, "names no step"),
        ({"steps": []}, "no steps are chosen"),
        ({"episodes": [1]}, "not the id"),
        ({"fields": ["mu"]}, "expected some of"),
        ({"fields": []}, "at least one"),
        ({"format": "sb3"}, "expected one of"),
        ({"format": None}, "does not tell the format"),
        ({"format": "gif"}, "4 episodes are chosen"),
        ({"format": "gif", "fields": ["reward"]}, "needs images"),
        ({"format": "minari", "fields": ["reward"]}, "needs observations"),
    ],
)
def test_refusals_leave_nothing(store, tmp_path, options, message):
    with pytest.raises(mmreplay.MMReplayError, match=message):
        mmreplay.export(store, tmp_path / "out", **{"format": "npz", **options})
    assert list(tmp_path.iterdir()) == [store]


@pytest.mark.parametrize("format", catalog.WRITERS)
def test_force_replaces_an_export_only_once_the_new_one_is_whole(store, tmp_path, format):
    def interrupt(done, total):
        raise KeyboardInterrupt

    out = tmp_path / "out"
    mmreplay.export(store, out, format=format, episodes=[0])
    before = files(tmp_path)
    with pytest.raises(StoreExistsError, match="replace it with --force"):
        mmreplay.export(store, out, format=format)
    with pytest.raises(KeyboardInterrupt):
        mmreplay.export(store, out, format=format, episodes=[5], force=True, progress=interrupt)
    assert files(tmp_path) == before
    if out.is_dir():
        (out / "notes.txt").write_text("mine")
        with pytest.raises(StoreExistsError, match="even --force"):
            mmreplay.export(store, out, format=format, force=True)
        (out / "notes.txt").unlink()
    mmreplay.export(store, out, format="npz", force=True)
    assert len(np.load(out)["obs"]) == 19 and sorted(tmp_path.iterdir()) == [out, store]


def test_force_replaces_nothing_else(store, tmp_path):
    np.savez(tmp_path / "theirs.npz", **STEPS)
    zarr.open_group(tmp_path / "theirs.zarr")
    (tmp_path / "notes.npz").write_text("mine")
    build(tmp_path / "other")
    before = files(tmp_path)
    for name in ("theirs.npz", "theirs.zarr", "notes.npz", "other", "store", "store/zarr.json", "store/new", "."):
        with pytest.raises((StoreExistsError, ArgumentError)):
            mmreplay.export(store, tmp_path / name, format="npz", force=True)
    assert files(tmp_path) == before


@pytest.mark.parametrize(("name", "module", "extra"), [("a.hdf5", "h5py", "hdf5"), ("a.gif", "PIL.Image", "images")])
def test_a_missing_extra(store, tmp_path, monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(mmreplay.MissingExtraError, match=rf"pip install .*\[{extra}\]"):
        mmreplay.export(store, tmp_path / name, episodes=[0])
    assert list(tmp_path.iterdir()) == [store]


def pictures(file, mode):
    with Image.open(file) as image:
        return [np.asarray(picture.convert(mode)) for picture in ImageSequence.Iterator(image)]


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("kind", ["image", "channel-first", "channel-last", "time-first", "rgb-first", "rgb-last"])
@pytest.mark.filterwarnings("ignore::mmreplay.MMReplayWarning")
def test_a_gif_of_an_episode_and_of_a_stack(path, tmp_path, kind, declared):
    kind = KINDS[kind]
    build(path, kind if declared else Stacking(), flat(kind))
    frames = [frame(0, 1, t, kind.shape) for t in range(6)]
    frames = [np.moveaxis(f, 0, -1) if f.shape[0] == 3 else f for f in frames]
    mode = "L" if frames[0].ndim == 2 else "RGB"
    mmreplay.export(path, tmp_path / "episode.gif", episodes=[0])
    np.testing.assert_equal(pictures(tmp_path / "episode.gif", mode), frames)
    mmreplay.export(path, tmp_path / "step.gif", steps=[4])
    np.testing.assert_equal(pictures(tmp_path / "step.gif", mode), frames[5 - kind.k : 5])


def test_a_gif_of_floats_is_scaled_and_keeps_repeated_frames(path, tmp_path):
    with mmreplay.ReplayBuffer(path, 9) as buffer:
        buffer.extend({"state": np.zeros((4, 3)), "depth": np.array([0, 2, 2, 0.4])[:, None, None] * np.ones((8, 8))})
    assert "from 0 to 2" in mmreplay.export(path, tmp_path / "a.gif").notes[0]
    assert [picture.max() for picture in pictures(tmp_path / "a.gif", "L")] == [0, 255, 255, 51]
