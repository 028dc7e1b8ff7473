"""Runs each example briefly."""

import multiprocessing
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mmreplay
from tests.model import assert_same

pytestmark = pytest.mark.soak_part("training")
EXAMPLES = Path(__file__).parent.parent / "examples"
SOAK = pytest.mark.soak

# Runs an example in a process that sends itself SIGKILL just after the nth call of a method. It commits first, as a
# timed commit might have, so that the store is ahead of the checkpoint.
DOOMED = """
import os, runpy, signal, sys, mmreplay
_, name, calls, *sys.argv = sys.argv
method, calls = getattr(mmreplay.ReplayBuffer, name), int(calls)

def counted(buffer, *args, **options):
    global calls
    result = method(buffer, *args, **options)
    if not (calls := calls - 1):
        buffer.commit()
        os.kill(os.getpid(), signal.SIGKILL)
    return result

setattr(mmreplay.ReplayBuffer, name, counted)
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example in this process, which has imported PyTorch already, and returns what it printed."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def last_checkpoint(folder):
    (file,) = folder.glob("checkpoints/*/agent.pt")
    return torch.load(file)


ATARI = ["--steps", 80, "--warm-up", 30, "--episode-steps", 20, "--checkpoint-every", 40, "--device", "cpu"]


@pytest.mark.parametrize(
    ("name", "options", "death", "resumed"),
    [
        ("dqn_cartpole.py", ["--steps", 1200, "--checkpoint-every", 300], ("add", 850), r"6\d\d"),
        ("dqn_cartpole.py", ["--steps", 600, "--checkpoint-every", 300], ("snapshot", 2), "0"),
        pytest.param("sac_pendulum.py", ["--steps", 800, "--checkpoint-every", 200], ("add", 650), "600", marks=SOAK),
        pytest.param("dqn_atari.py", ATARI, ("add", 55), "40", marks=SOAK),
    ],
)
def test_a_killed_run_ends_like_an_unbroken_one(run, tmp_path, name, options, death, resumed):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    run(name, unbroken, *options)
    killed = subprocess.run([sys.executable, "-c", DOOMED, *map(str, (*death, EXAMPLES / name, broken, *options))])
    assert killed.returncode == -signal.SIGKILL
    assert re.match(f"resumed at step {resumed}\n", run(name, broken, *options))

    expected, actual = last_checkpoint(unbroken), last_checkpoint(broken)
    assert actual["episodes"] == expected["episodes"]
    for part, state in expected["parts"].items():
        if "optimizer" in part:
            assert state["state"], "the run was too short to train"
        else:
            assert_same(actual["parts"][part], state)
    stores = [mmreplay.open(folder / "replay") for folder in (broken, unbroken)]
    assert_same(*(store.get(store.ids) for store in stores))


@SOAK
def test_dqn_learns(run, tmp_path):
    run("dqn_cartpole.py", tmp_path, "--steps", 6000)
    assert max(total for _, total in last_checkpoint(tmp_path)["episodes"]) >= 200  # Random play averages 22.


@SOAK
def test_offline_beats_its_dataset(run, tmp_path):
    dataset, learned = map(int, re.findall(r"mean return (\d+)", run("offline.py", tmp_path)))
    assert learned > 1.5 * dataset


@pytest.mark.soak
def test_the_arm_is_recorded_as_jpeg(run, tmp_path):
    assert "touches the ball" in run("arm_cameras.py", tmp_path, "--episodes", 5, "--updates", 3)
    summary = mmreplay.inspect(tmp_path)
    assert summary["episodes"] == 5 and [field["lossy"] for field in summary["fields"][:3]] == [True, True, False]


@SOAK
def test_the_arm_learns(run, tmp_path):
    trained, untrained = map(int, re.findall(r"(\d+)%", run("arm_cameras.py", tmp_path)))
    assert trained >= 80 > 30 >= untrained


def test_learning_curves(run, tmp_path):
    printed = run("learning_curves.py", tmp_path, tmp_path / "curves.png", "--seeds", 1, "--fraction", 0.04)
    assert printed.count("by seed") == 4 and (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@SOAK
def test_apex(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "apex_ray.py", tmp_path, "--rounds", "1"], check=True)
    stores = [mmreplay.open(tmp_path / f"store-{number}") for number in range(2)]
    assert [len(store) for store in stores] == [400, 400]
    assert all(len(set(store.priorities(store.ids))) > 300 for store in stores)


def send_images(count, pipe):
    for number in range(count):
        pipe.send(bytes([number]) * 2**21)  # Far more than a pipe holds, so it waits in the middle of the message.


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_learner_outlives_an_actor_that_is_killed_within_a_message(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    example, context = runpy.run_path(str(EXAMPLES / "local_actors.py")), multiprocessing.get_context("fork")
    (doomed, spoiled), (survivor, sound) = (example["start"](context, send_images, 3) for _ in range(2))
    assert spoiled.poll(60)
    doomed.kill()
    doomed.join()
    rollouts = example["receive"]([spoiled, sound])
    for number in range(3):
        assert next(rollouts) == (1, bytes([number]) * 2**21)
    assert capsys.readouterr().out == "actor 0 has died\n"
    with pytest.raises(RuntimeError, match="every actor has died"):
        next(rollouts)
    survivor.join()


def brief_actors(folder):
    subprocess.run([sys.executable, EXAMPLES / "local_actors.py", folder, "--rounds", "4"], check=True)
    store = mmreplay.open(folder)
    assert len(store) == 400 and len(set(store.priorities(store.ids))) > 300


def brief_jax(folder):
    subprocess.run([sys.executable, EXAMPLES / "dqn_jax.py", folder, "--steps", "240"], check=True)
    store = mmreplay.open(folder)
    assert len(store) == 240 and len(set(store.priorities(store.ids))) > 100


def brief_preemption(folder):
    command = [sys.executable, EXAMPLES / "preempted.py", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "starting at step 0, with 0 stored\n"
        job.terminate()
        step = int(job.stdout.read().split()[-1])
    assert job.returncode == 128 + signal.SIGTERM
    printed = subprocess.run([*command, "--steps", str(step + 100)], capture_output=True, text=True, check=True).stdout
    assert printed == f"starting at step {step}, with {step} stored\n"
    assert len(mmreplay.open(folder / "replay")) == step + 100


@pytest.mark.parametrize("check", [brief_jax, *(pytest.param(c, marks=SOAK) for c in (brief_actors, brief_preemption))])
def test_briefly(check, tmp_path):
    check(tmp_path)
