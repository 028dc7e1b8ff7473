"""One writer at a time, by a lock that dies with its process."""

import os
import shutil
import signal

import numpy as np
import pytest

import mmreplay
from mmreplay.store import loading
from tests.durability.processes import Child, in_child
from tests.durability.workloads import Script, check_readable


def test_a_second_writer_is_refused_until_the_holder_is_killed(path, tmp_path):
    reading, writing = os.pipe()

    def hold():
        buffer = mmreplay.ReplayBuffer(path, 8)
        buffer.add(np.ones(3))
        buffer.snapshot(tmp_path / "saved")
        os.write(writing, b"!")
        signal.pause()

    with Child(hold) as holder, open(reading, "rb") as ready:
        os.close(writing)
        assert ready.read(1)
        for attempt in (
            lambda: mmreplay.ReplayBuffer(path, 8),
            lambda: mmreplay.open(path, "r+"),
            lambda: mmreplay.compact(path),
            lambda: mmreplay.restore(tmp_path / "saved", path),
        ):
            with pytest.raises(mmreplay.LockedError, match=f"process {holder.pid} on {os.uname().nodename[:200]}"):
                attempt()
        with mmreplay.open(path) as reader, mmreplay.open(tmp_path / "saved", "r+") as saved:
            assert len(reader) == len(saved) == 1
    with mmreplay.open(path, "r+") as heir:
        assert heir.add(np.ones(3)) == 1


def test_a_second_writer_in_the_same_process_is_refused(path):
    with mmreplay.ReplayBuffer(path, 8) as buffer:
        for _ in range(2):  # A refusal must not let go of the holder's lock.
            with pytest.raises(mmreplay.LockedError, match="this process"):
                mmreplay.ReplayBuffer(path, 8)
        buffer.add(np.ones(3))


def test_a_forked_child_neither_frees_the_lock_nor_keeps_it(path):
    def child():
        with pytest.raises(mmreplay.StateError, match="forked"):
            buffer.add(np.ones(3))
        buffer.close()

    with mmreplay.ReplayBuffer(path, 8) as buffer:
        buffer.add(np.ones(3))
        in_child(child)
        with pytest.raises(mmreplay.LockedError):
            mmreplay.open(path, "r+")

    (reading, writing), (orphan_waits, test_ended) = os.pipe(), os.pipe()

    def leave_an_orphan():
        with mmreplay.open(path, "r+"):
            if os.fork() == 0:
                os.close(test_ended)
                os.write(writing, b"!")
                os.read(orphan_waits, 1)
                os._exit(0)
            signal.pause()

    with open(reading, "rb") as ready, open(test_ended, "wb"), Child(leave_an_orphan) as holder:
        os.close(writing)
        os.close(orphan_waits)
        assert ready.read(1)
        holder.kill()
        with mmreplay.open(path, "r+") as heir:
            assert len(heir) == 1


@pytest.mark.parametrize("lost", ["store", "store/_writer/lock"])
@pytest.mark.parametrize("steps", [0, 20])
def test_a_writer_that_lost_its_lock_cannot_touch_its_successor(lost, steps, tmp_path, tiny_chunks, no_fsync):
    """As in a notebook that removes the folder and starts again while the old buffer is alive."""
    old, new = Script(tmp_path), Script(tmp_path)
    old.create("store", 16, "vector")
    old.add(3)
    old.commit()
    if lost == "store":
        shutil.rmtree(tmp_path / lost)
        new.create("store", 16, "image")
    else:
        os.unlink(tmp_path / lost)
        new.go_on("store", old.now)
    new.add(9)
    new.close()
    with pytest.raises(mmreplay.StorageError, match="removed or taken over"), old.buffer:
        old.add(steps)
    check_readable(tmp_path / "store", [new.now])


def test_resume_false_refuses_a_store_that_appears_meanwhile(path, monkeypatch):
    def overtaken(root):
        monkeypatch.undo()
        mmreplay.ReplayBuffer(path, 8).close()
        return loading.WriterLock(root)

    monkeypatch.setattr(loading, "WriterLock", overtaken)
    with pytest.raises(mmreplay.StoreExistsError, match="resume=False"):
        mmreplay.ReplayBuffer(path, 8, resume=False)
    mmreplay.open(path, "r+").close()
