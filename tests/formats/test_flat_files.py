"""npz, npy-dir, d4rl and Zarr files as people write them."""

import h5py
import numpy as np
import pytest
import zarr

import mmreplay
from mmreplay import ArgumentError, FieldError
from mmreplay.formats.common import columns
from mmreplay.values import trees
from tests.formats.samples import LENGTHS, assert_holds, contents, flat
from tests.model import ATARI, KINDS

CLEAN = {**flat(), "action": np.arange(sum(LENGTHS)) % 3}
D4RL = ["observations", "actions", "rewards", "next_observations", "terminals", "timeouts"]
ORDER = ["obs", "action", "reward", "next_obs", "terminated", "truncated"]


def named(names, arrays=CLEAN):
    return {name: arrays[field] for name, field in zip(names, ORDER, strict=False)}


def save_hdf5(file, arrays):
    with h5py.File(file, "w") as root:
        root.update(arrays)


def save_npz(file, arrays, save=np.savez):
    with file.open("wb") as opened:
        save(opened, **arrays)


def save_folder(folder, arrays):
    folder.mkdir()
    for key, array in arrays.items():
        np.save(folder / key, array)


def save_zarr(folder, arrays):
    group = zarr.open_group(folder)
    for key, array in arrays.items():
        zarr.array(array, store=group.store, path=key)


SAVERS = {
    "npz": save_npz,
    "compressed": lambda file, arrays: save_npz(file, arrays, np.savez_compressed),
    "npy-dir": save_folder,
    "d4rl": save_hdf5,
    "zarr": save_zarr,
}
VARIATIONS = {
    "clean": CLEAN,
    "plural": named(D4RL),
    "upper case": named([name.upper() for name in D4RL]),
    "letters": named(["s", "a", "r", "s_", "dead", "timeout"]),
    "buffers": named(["obs_buf", "act_buf", "rew_buf", "obs2_buf", "Terminal", "Truncations"]),
    "columns": {key: value.reshape(len(value), -1) for key, value in CLEAN.items()},
    "float flags": {key: value.astype(np.float32) if value.dtype == bool else value for key, value in CLEAN.items()},
    "big endian": {key: value.astype(value.dtype.newbyteorder(">")) for key, value in CLEAN.items()},
    "fortran": {key: np.asfortranarray(value) for key, value in CLEAN.items()},
    "dones": {**named(ORDER[:4]), "dones": CLEAN["terminated"] | CLEAN["truncated"], "timeouts": CLEAN["truncated"]},
    "dones and terminals": {**named(D4RL[:5]), "dones": CLEAN["terminated"] | CLEAN["truncated"]},
    "not done": {**named(ORDER[:4]), "not_done": 1.0 - CLEAN["terminated"], "truncated": CLEAN["truncated"]},
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(columns, "PIECE_BYTES", 200)
    monkeypatch.setattr(columns, "_BLOCK_BYTES", 50)
    monkeypatch.setattr(columns, "_LARGEST_BLOCK_BYTES", 5000)


@pytest.fixture
def load(tmp_path, path):
    def load(arrays, save=save_npz, **options):
        save(tmp_path / "source", arrays)
        return mmreplay.import_from(tmp_path / "source", path, **options)

    return load


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("variation", VARIATIONS)
def test_ordinary_variations(load, path, saver, variation):
    assert load(VARIATIONS[variation], SAVERS[saver]).notes == []
    assert_holds(path, CLEAN)


@pytest.mark.parametrize("saver", ["npz", "compressed", "npy-dir"])
def test_images_in_fortran_order(load, path, saver):
    steps = flat(ATARI)
    load({key: np.asfortranarray(value) for key, value in steps.items()}, SAVERS[saver])
    assert_holds(path, steps)


@pytest.mark.parametrize("has_next", [True, False])
@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"middle-axis", "cameras"}))
def test_stacks_are_recognised(load, path, kind, has_next):
    steps = {key: value for key, value in flat(KINDS[kind]).items() if has_next or key != "next_obs"}
    load({"/".join(keys): value for keys, value in trees.walk(steps)})
    assert_holds(path, steps)
    mmreplay.ReplayBuffer(path, 100, **KINDS[kind].settings).close()  # Other settings than the store's are refused.


def test_stacks_are_recognised_after_a_still_start(load, path):
    frames = np.concatenate([np.zeros((60, 8, 8)), np.arange(40)[:, None, None] * np.ones((8, 8))]).astype(np.uint8)
    stacks = np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0)
    assert "frame_stack=4, stack_axis=-1" in load({"obs": stacks[:-1], "next_obs": stacks[1:]}).notes[0]


def test_a_given_stack_is_used(load, path):
    load(flat(KINDS["middle-axis"]), frame_stack=2, stack_axis=1)
    assert mmreplay.inspect(path)["fields"][0]["frame_stack"] == 2


def ring(size, added):
    """The first steps, as they lie in a ring whose unused rows hold rubbish; and the steps that it then has."""
    arrays = {key: np.full((size, *value.shape[1:]), 7, np.float64) for key, value in CLEAN.items()}
    arrays = {key: value.astype(CLEAN[key].dtype if key not in ORDER[4:] else float) for key, value in arrays.items()}
    for step in range(added):
        for key in arrays:
            arrays[key][step % size] = CLEAN[key][step]
    expected = {key: value[max(0, added - size) : added].copy() for key, value in CLEAN.items()}
    expected["truncated"][-1] = False  # Only the next step would show it.
    return named(["state", "action", "reward", "next_state", "dead"], arrays), expected


RINGS = [(30, 19, LENGTHS), (19, 19, LENGTHS), (12, 19, (1, 7, 4)), (6, 18, (3, 3)), (1, 2, (1,))]


@pytest.mark.parametrize(("size", "added", "lengths"), RINGS)
def test_a_folder_saved_from_a_ring(load, path, size, added, lengths):
    arrays, expected = ring(size, added)
    load({**arrays, "scaller": np.array([size, added % size, min(size, added), 1], np.uint32)}, save_folder)
    assert_holds(path, expected, lengths)
    assert mmreplay.inspect(path)["capacity"] == size


@pytest.mark.parametrize("counter", ["size", "full"])
@pytest.mark.parametrize(("size", "added", "lengths"), RINGS)
def test_an_npz_saved_from_a_ring(load, path, size, added, lengths, counter):
    arrays, expected = ring(size, added)
    load({**arrays, "ptr": added % size, counter: min(size, added) if counter == "size" else added >= size})
    assert_holds(path, expected, lengths)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"state": CLEAN["obs"]}, ArgumentError, "'obs', 'state' could each be obs.*--map obs=obs"),
        ({"obs": None}, ArgumentError, "named like an observation.*--map NAME=obs"),
        ({"reward": CLEAN["reward"][1:]}, FieldError, "reward has 18 rows, but obs has 19"),
        ({"terminated": CLEAN["terminated"] * 0.5}, FieldError, "got 0.5 in row 4, expected a flag"),
        ({"terminated": np.zeros((19, 4))}, FieldError, r"shape \(19, 4\), expected one flag a row"),
        ({"action": np.array([{}] * 19)}, FieldError, "action: got pickled objects"),
        ({"next_obs": CLEAN["obs"][:, :2]}, FieldError, r"next_obs is \(2,\), but obs is \(5,\)"),
        ({"ptr": 4}, ArgumentError, "ptr is 4 of 19 rows"),
        ({"size": 40}, ArgumentError, "size is given as 40"),
        ({key: value[:0] for key, value in CLEAN.items()}, mmreplay.EmptyError, "no steps"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(load, tmp_path, change, error, message):
    with pytest.raises(error, match=message):
        load({key: value for key, value in {**CLEAN, **change}.items() if value is not None})
    assert [entry.name for entry in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("saver", ["npz", "npy-dir", "d4rl", "zarr"])
def test_unused_rows_are_reported_with_a_counter_and_without(tmp_path, path, saver):
    padded = {key: np.concatenate([value, np.zeros_like(value[:9])]) for key, value in CLEAN.items()}
    SAVERS[saver](tmp_path / "bare", padded)
    assert "last 9 steps are all zeros" in mmreplay.import_from(tmp_path / "bare", path).notes[0]
    SAVERS[saver](tmp_path / "counted", {**padded, "size": np.array(19)})
    assert "first 19 of 28 rows" in mmreplay.import_from(tmp_path / "counted", path, force=True).notes[0]
    assert_holds(path, CLEAN)


def test_renaming(load, path):
    arrays = {**named(["img", "action", "reward", "after", *ORDER[4:]]), "state": CLEAN["reward"], "debug": np.ones(19)}
    load({**arrays, "ptr": 3}, rename={"img": "obs/x", "after": "next_obs/x", "debug": None, "ptr": None})
    expected = {**CLEAN, "obs": {"x": CLEAN["obs"]}, "next_obs": {"x": CLEAN["next_obs"]}, "state": CLEAN["reward"]}
    assert_holds(path, expected)


def test_renaming_the_wrong_way_round(load):
    with pytest.raises(ArgumentError, match="Did you mean --map img=obs"):
        load({"img": CLEAN["obs"]}, rename={"obs": "img"})


def test_other_arrays_are_kept_or_reported(load, path):
    extras = {"mu": np.arange(19.0), "text": np.array(["a"] * 19), "mean": np.zeros(5), "env": "Hop", "cfg": {"a": 1}}
    notes = load({**CLEAN, **extras}).notes
    assert_holds(path, {**CLEAN, "mu": extras["mu"], "text": extras["text"].astype(object)})
    assert mmreplay.inspect(path)["meta"] == {"env": "Hop"}
    assert "'cfg'" in notes[0] and "out 'mean'" in notes[1]


def test_a_continuous_action_of_one_dimension_keeps_its_axis(load, path):
    load({**CLEAN, "action": np.ones((19, 1), np.float32)})
    assert contents(path)[0]["action"].shape == (19, 1)


def test_shuffled_rows_are_exact_and_reported(load, path):
    steps = {key: value[::-1] for key, value in CLEAN.items()}
    assert "shuffled" in load(steps).notes[0]
    assert_holds(path, steps, [1] * 19)


@pytest.mark.parametrize("last", ["truncated", None])
def test_d4rl_without_next_observations_never_borrows_the_next_episodes(load, path, last):
    steps = flat(lengths=(5, 3, 1, 7, 4), ends=("terminated", "truncated", "truncated", "terminated", last))
    arrays = {key: value for key, value in named(D4RL, steps).items() if key != "next_observations"}
    extras = {"infos/qpos": steps["obs"] * 2, "metadata/algorithm": "SAC", "metadata/policy/fc0": np.ones((20, 2))}
    notes = load({**arrays, **extras}, save_hdf5).notes
    steps["next_obs"][steps["terminated"]] = steps["obs"][steps["terminated"]]
    steps["truncated"][6], steps["truncated"][18] = True, last is not None
    steps["infos"] = {"qpos": extras["infos/qpos"]}
    assert_holds(path, trees.apply(lambda value: np.delete(value, [7, 8, 19], 0), steps), (5, 2, 7, 3))
    assert "metadata/policy/fc0" in notes[0] and "Dropped 3 steps" in notes[1] and "2 terminal steps" in notes[2]
    assert mmreplay.inspect(path)["meta"] == {"algorithm": "SAC"}
