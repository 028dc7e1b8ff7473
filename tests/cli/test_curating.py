"""``label``, ``drop`` and ``--where``."""

import io
import json

import numpy as np
import pytest

import mmreplay


def labels():
    return [episode.labels for episode in mmreplay.open("pong").episodes()]


def lengths():
    return [len(episode) for episode in mmreplay.open("pong").episodes()]


def test_values_are_json_or_else_text(run):
    line = 'label pong --episodes 0,-1,3 a=false b=False c=3 d=007 e=NaN f=a=b g= h="3" i=[1,"x"] j=1e999'
    assert run(line) == (0, "Labelled 2 episodes\n", "")
    given = {"a": False, "b": False, "c": 3, "d": "007", "e": "NaN", "f": "a=b", "g": "", "h": "3", "i": [1, "x"]}
    assert json.dumps(labels()) == json.dumps([given | {"j": "1e999"}, {}, {}, given | {"j": "1e999"}])


def test_where_chooses_for_inspect_export_and_label(run):
    run("label pong --episodes 1,3 success=false")
    run("label pong --episodes 0 success=0 note=\x1b[2J")
    run("label pong --where success=null success=true")
    rows = run("inspect pong --episodes --where success=false").out.splitlines()
    assert [(row.split()[0], row.split()[-1]) for row in rows[1:]] == [("1", "success=false"), ("3", "success=false")]
    assert "\x1b" not in run("inspect pong --episodes").out
    listed = json.loads(run("inspect pong --episodes --json --where success=true").out)["episode_list"]
    assert [(episode["length"], episode["labels"]) for episode in listed] == [(7, {"success": True})]
    assert run("export pong out.npz --where success=false --episodes 0:3").out.startswith("Exported 3 steps")


@pytest.mark.parametrize(("answer", "code"), [("y\n", 0), ("YES\n", 0), ("n\n", 1), ("\n", 1), ("", 1)])
def test_drop_shows_and_asks(run, monkeypatch, answer, code):
    run("label pong --episodes 1,2 success=false")
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    result = run("drop pong --where success=false")
    assert result.code == code and result.out.count("success=false") == 2
    assert "Drop 2 of 4 episodes (10 steps) for good?" in result.err
    assert lengths() == ([5, 3, 7, 4] if code else [5, 4])


def test_the_other_commands_pass_over_what_was_dropped(run):
    assert run("drop pong --episodes 1,-1 --yes").err == ""
    assert "12 of 100 (7 more are dropped), with ids 0 to 18" in run("inspect pong").out
    assert json.loads(run("inspect pong --step -1 --json").out)["id"] == 14
    assert "dropped" in run("inspect pong --step 6").err
    assert run("export pong out.npz --steps 3:10").out.startswith("Exported 4 steps in 2 episodes")
    assert run("compact pong").code == 0 and mmreplay.open("pong").ids == range(7, 19)


def test_text_is_shown_as_text(run):
    with mmreplay.open("pong", "r+") as buffer:
        buffer.add_field("task", "007\n\x1b[2J")
        buffer.add_field("pair", np.array(["a", "1"]))
    assert json.loads(run("inspect pong --step 0 --json").out)["fields"]["pair"] == ["a", "1"]
    assert '"007\\n\\u001b[2J"' in run("inspect pong --step 0").out and " str " in run("inspect pong").out


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("label pong a=1", 2, "--episodes or --where"),
        ("drop pong --yes", 2, "--episodes or --where"),
        ("label pong --episodes 0 good", 2, "NAME=VALUE"),
        ("label pong --episodes 0,4 a=1", 1, "no episode 4"),
        ("label pong --where long=2 a=1", 1, "no episode matches"),
        (f"label pong --episodes : more={'x' * 40_000}", 1, "65,536"),
        ("drop pong --where lnog=1 --yes", 1, "no episode has a label named 'lnog'. The labels are long"),
        ("drop missing --episodes 0 --yes", 1, "does not exist"),
        ("inspect pong --where long=1", 2, "--episodes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_changes_nothing(run, line, code, cause):
    run(f"label pong --episodes 2 long={'x' * 40_000}")
    before = labels()
    result = run(line)
    assert result.code == code and cause in result.err and labels() == before


def test_a_store_in_use_is_refused(run):
    with mmreplay.open("pong", "r+"):
        assert run("drop pong --episodes 0 --yes").code == 1
    assert len(lengths()) == 4
