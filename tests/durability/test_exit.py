"""Commits that nobody asks for: by the timer, and however the process ends."""

import gc
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest

import mmreplay
from mmreplay.store import folder, manifest

PROGRAM = """
import multiprocessing, os, signal, sys, numpy as np, mmreplay

def fill():
    global buffer
    buffer = mmreplay.ReplayBuffer(sys.argv[1], 100, commit_interval=None)
    for i in range(5):
        buffer.add(np.full(3, i))
"""
ENDINGS = {
    "return": ("fill()", 0),
    "sys.exit": ("fill(); sys.exit(3)", 3),
    "exception": ("fill(); 1 / 0", 1),
    "ctrl-c": (
        "signal.signal(signal.SIGINT, signal.default_int_handler); fill(); signal.raise_signal(signal.SIGINT)",
        -signal.SIGINT,
    ),
    "sigterm": (
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(4)); fill(); signal.raise_signal(signal.SIGTERM)",
        4,
    ),
    "multiprocessing": ("child = multiprocessing.get_context('fork').Process(target=fill); child.start()", 0),
    "a forked child exits too": (
        """
        fill()
        if os.fork() == 0:
            sys.exit()
        os.wait()
        assert len(mmreplay.open(sys.argv[1])) == 0
        """,
        0,
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_end_of_a_process_commits(ending, path):
    code, status = ENDINGS[ending]
    done = subprocess.run([sys.executable, "-c", PROGRAM + textwrap.dedent(code), path], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    with mmreplay.open(path) as reader:
        assert reader.get(reader.ids).obs[:, 0].tolist() == [0, 1, 2, 3, 4]


FULL_DISK = """
def fail(*arguments):
    raise OSError(28, "No space left on device")

def doomed():
    fill()
    mmreplay.store.folder.switch = fail
"""
FAILED_ENDINGS = {
    "return": "doomed()",
    "sys.exit": "doomed(); sys.exit(0)",
    "dropped earlier": "doomed(); del buffer; print('went on')",
    "multiprocessing": (
        "child = multiprocessing.get_context('fork').Process(target=doomed); child.start(); child.join();"
        "sys.exit(child.exitcode)"
    ),
}


@pytest.mark.parametrize("ending", FAILED_ENDINGS)
def test_a_last_commit_that_fails_is_a_failed_process(ending, path):
    program = PROGRAM + FULL_DISK + FAILED_ENDINGS[ending]
    done = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert done.returncode == 1 and "No space left on device" in done.stderr
    assert ("went on" in done.stdout) == (ending == "dropped earlier")


def test_a_store_that_was_removed_does_not_fail_the_process(path):
    program = PROGRAM + "import shutil; fill(); buffer.commit(); shutil.rmtree(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert done.returncode == 0 and "removed" in done.stderr


def test_dropping_a_writer_commits_and_unlocks(path):
    mmreplay.ReplayBuffer(path, 8, commit_interval=None).add(np.ones(3))
    gc.collect()
    with mmreplay.open(path, "r+") as again:
        assert len(again) == 1


def wait_for(condition):
    deadline = time.monotonic() + 120  # only so that a fault does not hang the run
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_timed_commits_run_beside_the_training_thread(path, monkeypatch):
    entered, proceed, switch = threading.Event(), threading.Event(), folder.switch

    def held_up(*args):
        entered.set()
        proceed.wait()
        switch(*args)

    with mmreplay.ReplayBuffer(path, 100, commit_interval=0.001) as buffer:
        buffer.add(np.zeros(3))
        buffer.commit({"epoch": 1})
        monkeypatch.setattr(folder, "switch", held_up)
        try:
            buffer.add(np.ones(3))
            assert entered.wait(120)
            buffer.add(np.ones(3))
            assert buffer.sample(4).obs.shape == (4, 3)
            assert manifest.read(path).stop == 1
        finally:
            proceed.set()
        wait_for(lambda: manifest.read(path).stop == 3)
        with mmreplay.open(path) as reader:
            assert (len(reader), reader.meta, reader.meta_id) == (3, {"epoch": 1}, 1)


def test_the_timer_saves_changed_priorities(path):
    def saved():
        with mmreplay.open(path) as reader:
            return reader.priorities([0]).tolist()

    with mmreplay.ReplayBuffer(path, 8, alpha=1.0, commit_interval=0.001) as buffer:
        buffer.add(np.zeros(3))
        buffer.commit()
        buffer.update_priorities([0], [5.0])
        wait_for(lambda: saved() == [5.0])


def test_a_timed_commit_that_fails_is_raised_by_the_next_add(path, monkeypatch):
    def fail(*args):
        raise OSError(5, "Input/output error")

    with mmreplay.ReplayBuffer(path, 8, commit_interval=0.001) as buffer:
        monkeypatch.setattr(folder, "switch", fail)
        with pytest.raises(mmreplay.StorageError, match="Input/output error"):
            wait_for(lambda: buffer.add(np.zeros(3)) < 0)


def test_close_from_a_signal_handler_commits_and_lets_the_call_finish(path):
    class Signalling:
        def __array__(self, dtype=None, copy=None):
            buffer.close()
            assert manifest.read(path).stop == 1
            return np.ones(3)

    with mmreplay.ReplayBuffer(path, 8, commit_interval=None) as buffer:
        buffer.add(np.zeros(3))
        buffer.add(Signalling())
    with mmreplay.open(path, "r+") as again:
        assert again.get(again.ids).obs[:, 0].tolist() == [0, 1]
