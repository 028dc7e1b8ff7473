"""Real Atari: a run fills a store, samples from it, is killed, and resumes."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import mmreplay

DEMO = [sys.executable, Path(__file__).parent.parent / "examples" / "demo.py"]


def committed_steps(path):
    with suppress(mmreplay.StoreNotFoundError):
        return len(mmreplay.open(path))
    return 0


def test_the_demo_is_killed_and_resumes(path):
    with subprocess.Popen([*DEMO, "--path", path, "--steps", "200000"]) as player:
        try:
            while not committed_steps(path) and player.poll() is None:
                time.sleep(0.2)
        finally:
            player.kill()
    assert player.returncode == -signal.SIGKILL
    survivor = mmreplay.open(path)
    steps, before = len(survivor), survivor.sample(64)

    output = subprocess.check_output([*DEMO, "--path", path, "--steps", "500"], text=True)
    assert f"at step {steps:,}" in output
    assert f"{steps + 500:,} steps" in output
    resumed = mmreplay.open(path)
    np.testing.assert_array_equal(resumed.get(before.ids).obs, before.obs)
    np.testing.assert_array_equal(before.obs[:, 1:], before.next_obs[:, :-1])
    assert steps in [episode.id for episode in resumed.episodes()]
    assert mmreplay.verify(path) == []
