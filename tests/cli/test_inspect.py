"""``mmreplay inspect`` and the dict behind it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import mmreplay
from tests.formats.samples import episodes, flat
from tests.model import ATARI
from tests.snippets import DOCS

RETURNS = [sum(step["reward"] for step in episode) for episode in episodes()]


def test_json_is_the_librarys_dict(run):
    found = json.loads(run("inspect pong --json").out)
    assert found == mmreplay.inspect("pong")
    expected = {"steps": 19, "capacity": 100, "ids": {"start": 0, "stop": 19}, "episodes": 4, "envs": 1, "alpha": 0.5}
    assert found.items() >= {**expected, "meta": {"game": "Pong"}, "meta_id": 19}.items()
    assert found["returns"]["mean"] == np.mean(RETURNS) and found["lengths"]["median"] == 4.5
    assert found["disk_bytes"] == sum(file.stat().st_size for file in Path("pong").glob("*/*/c.*"))
    assert found["raw_bytes"] == sum(value.nbytes for value in flat(ATARI).values())
    assert found["fields"][0].items() >= {"name": "obs", "shape": [4, 24, 24], "frame_stack": 4, "codec": "lz4"}.items()


def test_every_key_is_documented(run):
    found, page = mmreplay.inspect("pong", episodes=True), (DOCS / "cli.md").read_text()
    for keys in (found, found["ids"], found["returns"], found["fields"][0], found["episode_list"][0]):
        assert [key for key in keys if f"`{key}`" not in page] == []


def test_the_summary(run):
    code, out, err = run("inspect pong")
    assert (code, err) == (0, "")
    for pattern in (
        "19 of 100",
        r"Length +4\.75 ",
        "Return over 4 episodes",
        "█",
        r"obs +uint8 +\(4, 24, 24\)",
        "Pong",
    ):
        assert re.search(pattern, out)


def test_the_read_path(run, both_paths):
    assert mmreplay.inspect("pong")["read_path"] == both_paths
    assert ("NumPy" in run("inspect pong").out) == (both_paths == "numpy")
    mmreplay.compact("pong", codec="zstd")
    assert mmreplay.inspect("pong")["read_path"] == "numpy" and "zstd archive" in run("inspect pong").out


def test_episodes_that_lack_their_start_or_end_stay_out_of_the_statistics(run):
    with mmreplay.open("pong", "r+") as writer:
        writer.extend(**flat(ATARI, [2], [None]))
    mmreplay.compact("pong", capacity=19)
    found = json.loads(run("inspect pong --json --episodes").out)
    assert (found["episodes"], found["complete_episodes"], found["returns"]["mean"]) == (5, 3, np.mean(RETURNS[1:]))
    assert [(entry["id"], entry["offset"]) for entry in found["episode_list"]][:2] == [(0, 2), (5, 0)]
    lines = run("inspect pong --episodes").out.splitlines()
    assert lines[1].endswith("terminated, first 2 evicted") and lines[-1].split()[::5] == ["4", "unfinished"]


def test_a_step(run):
    found = json.loads(run("inspect pong --step 6 --json").out)
    assert found.items() >= {"id": 6, "episode": 5, "t": 1, "env": 0, "priority": 6}.items()
    assert found["fields"] == {key: value[6].tolist() for key, value in flat(ATARI).items()}
    assert run("inspect pong --step -1").out.startswith("Step 18: t = 3 in episode 3 of environment 0, priority 18")


def test_a_store_that_is_empty_and_then_being_written(run):
    with mmreplay.ReplayBuffer("live", 10) as writer:
        assert "0 of 10" in run("inspect live").out and run("inspect live --episodes").code == 0
        writer.extend(np.zeros((3, 0)))
        writer.commit()
        writer.add(np.zeros(0))
        assert "3 of 10" in run("inspect live").out and run("inspect live --step 0").code == 0


@pytest.mark.parametrize("options", ["", "--episodes", "--step 0"])
def test_odd_text_and_numbers_are_printed_plainly(run, options):
    name = "[bold]\x1b]0;x\x07\n\u202e"
    with mmreplay.ReplayBuffer("odd", 10) as buffer:
        rewards = np.array([np.nan, np.inf, 1e308, -1e308])
        buffer.extend({name: np.ones(4, complex)}, reward=rewards, terminated=np.ones(4, bool))
        buffer.commit({name: name})
    text, strict = run(f"inspect odd {options}"), run(f"inspect odd {options} --json")
    assert text.code == 0 and all(line.isprintable() for line in (text.out + strict.out).split("\n"))
    assert options == "--episodes" or r"[bold]\x1b]0;x\x07\n\u202e" in text.out
    assert json.loads(strict.out, parse_constant=pytest.fail)
