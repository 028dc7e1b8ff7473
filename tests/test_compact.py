"""Compacting keeps all that a store holds, and is atomic."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmreplay
from mmreplay.disk import fs, lock
from mmreplay.store.committer import Committer
from tests.model import ATARI, KINDS, ListBuffer, World, assert_same, play

pytestmark = pytest.mark.usefixtures("no_fsync")


def build(path, kind=ATARI, capacity=30, steps=75, envs=3):
    model, world = ListBuffer(capacity), World(kind, wide=True)
    with mmreplay.ReplayBuffer(path, capacity, alpha=0.6, seed=1, **kind.settings) as buffer:
        play(buffer, model, world, steps, envs=envs)
        buffer.update_priorities(buffer.ids, np.array(buffer.ids) + 0.5)
        buffer.commit({"step": steps})
    return model, world


def check(path, model):
    assert mmreplay.verify(path) == []
    with mmreplay.open(path) as buffer:
        model.check(buffer)
        assert buffer.priorities(buffer.ids).tolist() == [i + 0.5 for i in model.ids]
        assert (buffer.meta, buffer.meta_id) == ({"step": model.ids.stop}, model.ids.stop)
        for episode in buffer.episodes():
            first = model.steps[episode.ids[0]]
            assert (episode.env, episode.offset) == (first.env, first.t)


def resize(model, capacity):
    model.capacity, model.start = capacity, max(model.start, model.ids.stop - capacity)


def names(folder):
    return sorted(file.relative_to(folder) for file in folder.rglob("*"))


@pytest.mark.parametrize("kind", ["vector", "channel-last", "rgb-first", "stacked-vector", "dict"])
def test_everything_survives_a_trip_to_zstd_and_back(path, kind, both_paths, tiny_chunks):
    model, _ = build(path, KINDS[kind])
    with mmreplay.open(path) as buffer:
        drawn = buffer.sample(16)
    for codec, expected in (("zstd", "zstd"), (None, "zstd"), ("lz4", "lz4")):
        mmreplay.compact(path, codec=codec)
        check(path, model)
        assert mmreplay.inspect(path)["codec"] == expected
    with mmreplay.open(path) as buffer:
        again = buffer.sample(16)
    assert again.ids.tolist() == drawn.ids.tolist()
    assert_same(again, drawn)


@settings(max_examples=6)
@given(
    capacity=st.integers(1, 40),
    steps=st.integers(1, 90),
    new=st.integers(1, 70),
    envs=st.integers(1, 4),
    codec=st.sampled_from(["lz4", "zstd"]),
)
def test_a_new_capacity_keeps_the_newest_and_the_run_goes_on(
    tmp_path_factory, tiny_chunks, capacity, steps, new, envs, codec
):
    path = tmp_path_factory.mktemp("resized") / "store"
    model, world = build(path, ATARI, capacity, steps, envs)
    mmreplay.compact(path, capacity=new, codec=codec)
    resize(model, new)
    check(path, model)
    model.restart()
    with mmreplay.ReplayBuffer(path, new, alpha=0.6, **ATARI.settings) as buffer:
        play(buffer, model, world, 30, envs=envs, seed=1)
        model.check(buffer)
        assert buffer.priorities([buffer.ids[-1]])[0] == max(1, steps - 0.5)
    assert mmreplay.verify(path) == []


def test_a_store_of_many_pieces(path):
    steps = 70_000
    with mmreplay.ReplayBuffer(path, 50_000, alpha=1) as buffer:
        obs = np.arange(steps + 1.0)[:, None]
        buffer.extend(obs[:-1], None, obs[1:, 0], obs[1:], np.arange(steps) % 999 == 0, priority=obs[1:, 0])
        before = [(episode.id, len(episode), episode.total_reward) for episode in buffer.episodes()]
    size = mmreplay.inspect(path)["disk_bytes"]
    mmreplay.compact(path, capacity=40_001)
    assert mmreplay.inspect(path)["disk_bytes"] < size
    with mmreplay.open(path) as buffer:
        assert buffer.ids == range(29_999, steps)
        assert (buffer.get(buffer.ids).next_obs == obs[30_000:]).all()
        assert (buffer.priorities(buffer.ids) == obs[30_000:, 0]).all()
        assert [(episode.id, len(episode), episode.total_reward) for episode in buffer.episodes()][1:] == before[-40:]


def test_an_empty_store(path):
    with mmreplay.ReplayBuffer(path, 10) as buffer:
        buffer.commit({"a": 1})
    mmreplay.compact(path, capacity=5)
    with mmreplay.open(path) as buffer:
        assert (len(buffer), buffer.capacity, buffer.meta) == (0, 5, {"a": 1})


def test_a_copy_leaves_the_original_and_replaces_only_a_store_by_force(path, tmp_path):
    model, _ = build(path)
    before, out = names(path), tmp_path / "out"
    build(out, KINDS["vector"])
    (out / "notes.txt").write_text("mine")
    with pytest.raises(mmreplay.StoreExistsError, match="--force"):
        mmreplay.compact(path, out)
    mmreplay.compact(path, out, codec="zstd", force=True)
    check(out, model)
    assert (out / "notes.txt").read_text() == "mine"
    (tmp_path / "other").mkdir()
    shutil.copy(out / "notes.txt", tmp_path / "other")
    for target in (path, path / "inner", tmp_path, tmp_path / "other", out / "notes.txt"):
        with pytest.raises((mmreplay.ArgumentError, mmreplay.StoreExistsError)):
            mmreplay.compact(path, target, force=True)
    assert names(path) == before
    check(path, model)


def test_a_writer_is_not_disturbed(path, tmp_path):
    build(path)
    build(tmp_path / "other")
    with mmreplay.open(path, "r+"):
        for arguments in ([path], [path, tmp_path / "new"], [tmp_path / "other", path]):
            with pytest.raises(mmreplay.LockedError):
                mmreplay.compact(*arguments, force=True)


def test_readers_and_snapshots_outlive_it(path, tmp_path):
    model, _ = build(path)
    with mmreplay.open(path) as reader:
        reader.snapshot(tmp_path / "snapshot")
        mmreplay.compact(path, capacity=10)
        model.check(reader)
        reader.refresh()
        assert len(reader) == 10
    mmreplay.restore(tmp_path / "snapshot", path)
    check(path, model)


def test_damage_stops_it_with_nothing_changed(path):
    build(path)
    shard = sorted(path.glob("data_*/frames_obs/c.*"))[-2]
    shard.write_bytes(shard.read_bytes()[:-9])
    before = names(path)
    with pytest.raises(mmreplay.DamageError):
        mmreplay.compact(path)
    assert names(path) == before


@pytest.mark.parametrize("failing", [1, 9, 25])
def test_a_full_disk_changes_nothing(path, monkeypatch, failing):
    model, _ = build(path)
    before, write, calls = names(path), fs._write_all, iter(range(1, 10**6))

    def fills(descriptor, parts):
        if next(calls) >= failing:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, parts)

    monkeypatch.setattr(fs, "_write_all", fills)
    with pytest.raises(mmreplay.StorageError, match="disk is full"):
        mmreplay.compact(path, capacity=20)
    assert names(path) == before
    check(path, model)


# For each line that it is sent, compacts in a child that gets SIGKILL just before its nth change to a file.
KILLER = """
import itertools, os, signal, sys
import mmreplay

for line in sys.stdin:
    if not (child := os.fork()):
        calls = itertools.count()
        def fatal(function):
            def call(*arguments, **options):
                if next(calls) == int(line):
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*arguments, **options)
            return call
        for name in ("rename", "replace", "link", "unlink", "mkdir", "rmdir"):
            setattr(os, name, fatal(getattr(os, name)))
        os.fsync = fatal(lambda descriptor: None)
        mmreplay.compact(*sys.argv[1:], capacity=12, codec="zstd")
        print(next(calls), end=" ", flush=True)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.parametrize("rounds", [25, pytest.param(None, marks=pytest.mark.soak)])
@pytest.mark.parametrize("in_place", [True, False])
def test_killed_at_any_point_one_store_is_whole(path, tmp_path, in_place, rounds):
    original, out = tmp_path / "original", path if in_place else tmp_path / "out"
    (old, _), (new, _) = build(original, capacity=16, steps=30), build(tmp_path / "twin", capacity=16, steps=30)
    resize(new, 12)
    command = [sys.executable, "-c", KILLER, path, *([] if in_place else [out])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as killer:

        def run(point):
            for folder in (path, out, *tmp_path.glob(".out.*")):  # Clearing a killed run's away would shift the points.
                shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(original, path)
            print(point, file=killer.stdin, flush=True)
            return [int(word) for word in killer.stdout.readline().split()]

        points, status = run(-1)
        assert status == 0
        seen = set()
        for point in range(points) if rounds is None else [points - 1, *random.Random(0).sample(range(points), rounds)]:
            assert run(point) == [-signal.SIGKILL]
            done = out.exists() and mmreplay.inspect(out)["capacity"] == 12
            seen.add(done)
            check(path, new if done and in_place else old)
            if done:
                check(out, new)
            mmreplay.open(path, "r+").close()
            assert len(list(path.glob("data_*"))) == 1 and not list(path.glob("*/tmp-*/*"))
    assert seen == {True, False}


def test_an_interrupt_while_the_new_store_closes_leaves_no_lock_held(path, monkeypatch):
    with mmreplay.ReplayBuffer(path, 10) as buffer:
        buffer.add(1)
    stop, held = Committer.stop, set(lock._held)

    def interrupted(writer):
        monkeypatch.setattr(Committer, "stop", stop)
        raise KeyboardInterrupt

    monkeypatch.setattr(Committer, "stop", interrupted)
    with pytest.raises(KeyboardInterrupt):
        mmreplay.compact(path)
    assert lock._held <= held
    assert mmreplay.open(path).get(0).obs == 1
