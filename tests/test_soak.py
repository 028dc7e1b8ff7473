"""No test is lost between ``make test`` and the parts of ``make soak``."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

from tests import rotation, soak

ROOT = Path(__file__).parent.parent
EXAMPLE = """
import pytest

@pytest.mark.parametrize("kind", "abc")
@pytest.mark.parametrize("size", "123")
@pytest.mark.one_in(3, of="size")
def test_repeats(kind, size): ...

@pytest.mark.soak
@pytest.mark.soak_part("fuzz")
def test_long(): ...
"""


def collect(folder, source, *options, turn="0"):
    (folder / "test_example.py").write_text(source)
    environment = {**os.environ, rotation.VARIABLE: turn, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", soak.__name__, "--collect-only", "-q", folder, *options]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def names(result):
    return set(re.findall(r"::test_(\S+)", result.stdout))


def test_make_soak_runs_every_part():
    commands = subprocess.check_output(["make", "--dry-run", "soak"], cwd=ROOT, text=True)
    assert sorted(re.findall(r"--soak-part=(\w+)", commands)) == sorted(soak.PARTS)


def test_each_case_runs_either_by_default_or_in_one_part(tmp_path):
    default = names(collect(tmp_path, EXAMPLE, "-m", "not soak"))
    assert sorted("".join(re.findall(r"\[(.)-(.)", name)[0]) for name in default) in (
        ["1a", "2b", "3c"],
        ["1b", "2c", "3a"],
        ["1c", "2a", "3b"],
    )
    every = {f"repeats[{size}-{kind}]" for size, kind in itertools.product("123", "abc")}
    assert names(collect(tmp_path, EXAMPLE, "-m", "soak", "--soak-part=rest")) == every - default
    assert names(collect(tmp_path, EXAMPLE, "-m", "soak", "--soak-part=fuzz")) == {"long"}
    assert any(names(collect(tmp_path, EXAMPLE, "-m", "not soak", turn=turn)) != default for turn in "1234")


def test_an_unknown_part_is_refused(tmp_path):
    result = collect(tmp_path, EXAMPLE.replace("fuzz", "fizz"))
    assert result.returncode and "soak_part has ('fizz',)" in result.stderr
