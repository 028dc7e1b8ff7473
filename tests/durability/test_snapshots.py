"""A snapshot copies no data and never changes, and restoring it puts a run back exactly."""

import errno
import os
import signal

import pytest

import mmreplay
from mmreplay.disk import fs
from tests.durability import stock
from tests.durability.disk import read_tree
from tests.durability.processes import Child
from tests.durability.workloads import Script, check_no_leftovers, check_readable, check_resumable, filled

pytestmark = pytest.mark.usefixtures("tiny_chunks", "no_fsync")


@pytest.fixture
def script(tmp_path):
    script = Script(tmp_path)
    script.create("store", 32, "dict", wide=True, alpha=0.6)
    script.add(37)
    yield script
    script.buffer.close()


def inodes(root):
    return {file.stat().st_ino for file in root.rglob("c.*")}


def test_a_snapshot_shares_every_shard_and_outlives_them(script, tmp_path, path):
    saved = script.snapshot("saved")
    assert inodes(tmp_path / "saved") == inodes(path)
    assert not (tmp_path / "saved/_writer/lock").exists()
    files = read_tree(tmp_path / "saved")
    script.add(70)
    script.close()
    assert read_tree(tmp_path / "saved") == files
    stock.check_tidy(tmp_path / "saved")
    check_resumable(tmp_path / "saved", check_readable(tmp_path / "saved", [saved]))
    check_readable(path, [script.now])


def test_writing_to_a_snapshot_leaves_its_source_alone(script, tmp_path, path):
    saved = script.snapshot("saved")
    script.close()
    files = read_tree(path)
    check_resumable(tmp_path / "saved", saved)
    assert read_tree(path) == files


@pytest.mark.parametrize("target", ["store", "elsewhere/store"])
def test_a_restored_run_goes_on_as_it_did(target, script, tmp_path, both_paths):
    script.commit()
    script.buffer.sample(5)
    saved = script.snapshot("saved")
    drawn, files = script.buffer.sample(64), read_tree(tmp_path / "saved")
    for _ in range(2):
        script.add(50)
        script.commit()
        script.close()
        script.restore("saved", saved, target)
        script.resume()
        saved.check(script.buffer)
        assert script.buffer.meta_id == 37
        again = script.buffer.sample(64)
        assert (again.ids.tolist(), again.weights.tolist()) == (drawn.ids.tolist(), drawn.weights.tolist())
    script.close()
    check_no_leftovers(tmp_path / target)
    assert read_tree(tmp_path / "saved") == files


def test_an_empty_store_has_snapshots_too(tmp_path, path):
    script = Script(tmp_path)
    script.create("store", 8, "vector")
    saved = script.snapshot("saved")
    script.add(3)
    script.close()
    script.restore("saved", saved, "store")
    check_resumable(path, check_readable(path, [saved]))


def test_a_reader_snapshots_its_own_commit_while_that_is_there(tmp_path, path):
    script = Script(tmp_path)
    script.create("store", 64, "channel-first")
    script.add(9)
    script.commit()
    held = script.promises[-1].version
    with mmreplay.open(path) as reader, script.buffer:
        script.add(12)
        script.commit()
        reader.snapshot(tmp_path / "saved")
        script.add(100)
        script.commit()
        with pytest.raises(mmreplay.EvictedError, match="refresh"):
            reader.snapshot(tmp_path / "late")
    assert sorted(os.listdir(tmp_path)) == ["saved", "store"]
    check_resumable(tmp_path / "saved", check_readable(tmp_path / "saved", [held]))


@pytest.mark.parametrize("later", [1, 20, "closed"])
@pytest.mark.parametrize("steps", [3, 41])
def test_a_reader_snapshots_rows_whose_patches_are_gone(tmp_path, path, steps, later):
    script = Script(tmp_path)
    script.create("store", 128, "dict", wide=True)
    script.add(steps)
    script.commit()
    held = script.promises[-1].version
    with mmreplay.open(path) as reader, script.buffer:
        for _ in range(3):
            script.add(2 if later == "closed" else later)
            script.commit()
        if later == "closed":
            script.close()
        reader.snapshot(tmp_path / "saved")
    held.check_with_stock_zarr(tmp_path / "saved")
    check_resumable(tmp_path / "saved", check_readable(tmp_path / "saved", [held]))


def test_trouble_at_the_target_does_not_stop_the_writer(script, tmp_path, monkeypatch):
    def no_room(source, target):
        raise mmreplay.StorageError(errno.ENOSPC, "The disk is full")

    script.commit()
    with mmreplay.open(script.buffer.path) as reader, monkeypatch.context() as patch:
        patch.setattr(fs, "link", no_room)
        for buffer in (script.buffer, reader):
            with pytest.raises(mmreplay.StorageError, match="full"):
                buffer.snapshot(tmp_path / "saved")
    assert os.listdir(tmp_path) == ["store"]
    script.add(2)
    saved = script.snapshot("saved")
    check_readable(tmp_path / "saved", [saved])


def test_the_remains_of_a_killed_snapshot_go_with_the_next_try(tmp_path, path, monkeypatch):
    version = filled(path)

    def die_halfway():
        monkeypatch.setattr(fs, "write_new", lambda *args, **options: os.kill(os.getpid(), signal.SIGKILL))
        mmreplay.open(path).snapshot(tmp_path / "saved")

    with Child(die_halfway) as child:
        child.running(wait=True)
    assert len(os.listdir(tmp_path)) == 2 and not (tmp_path / "saved").exists()
    with mmreplay.open(path) as reader:
        reader.snapshot(tmp_path / "saved")
    assert sorted(os.listdir(tmp_path)) == ["saved", "store"]
    check_readable(tmp_path / "saved", [version])


def test_nothing_is_overwritten_by_mistake(script, tmp_path, path):
    script.snapshot("saved")
    filled(tmp_path / "other", steps=3)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/todo.txt").write_text("keep")
    before = [read_tree(tmp_path / name) for name in ("saved", "notes")], inodes(tmp_path / "other")
    for name in ("saved", "other", "notes", "notes/todo.txt"):
        with pytest.raises(mmreplay.StoreExistsError):
            script.buffer.snapshot(tmp_path / name)
    for name in ("other", "notes", "notes/todo.txt"):
        with pytest.raises(mmreplay.StoreExistsError):
            mmreplay.restore(tmp_path / "saved", tmp_path / name)
    with pytest.raises(mmreplay.ArgumentError, match="inside"):
        script.buffer.snapshot(path / "inner")
    with pytest.raises(mmreplay.ArgumentError, match="inside"):
        mmreplay.restore(tmp_path / "saved", tmp_path / "saved")
    with pytest.raises(mmreplay.StoreNotFoundError):
        mmreplay.restore(tmp_path / "notes", path)
    assert ([read_tree(tmp_path / name) for name in ("saved", "notes")], inodes(tmp_path / "other")) == before


def test_a_damaged_snapshot_is_not_restored(script, tmp_path, path):
    script.snapshot("saved")
    script.add(70)
    script.close()
    file = max((tmp_path / "saved").glob("*/frames_obs_pixels/c.*"), key=lambda file: int(file.name.split(".")[1]))
    data = bytearray(file.read_bytes())
    data[90] ^= 1
    file.write_bytes(data)
    with pytest.raises(mmreplay.DamageError, match=file.name):
        mmreplay.restore(tmp_path / "saved", path)
    check_readable(path, [script.now])


def test_restoring_is_the_way_back_from_damage(script, tmp_path, path):
    saved = script.snapshot("saved")
    script.add(3)
    script.close()
    for file in (path / "zarr.json", path / "_writer/manifest", *path.glob("*/step_t/c.*")):
        file.unlink()
    mmreplay.restore(tmp_path / "saved", path)
    check_resumable(path, check_readable(path, [saved]))
