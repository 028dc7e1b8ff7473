from typing import NamedTuple

import mmreplay_cli
import numpy as np
import pytest

import mmreplay
from tests.formats.samples import flat
from tests.model import ATARI


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def run(capsys, tmp_path, monkeypatch, no_fsync):
    """Runs a command line in a folder that has the store ``pong``: 19 steps in episodes of 5, 3, 7 and 4."""
    monkeypatch.chdir(tmp_path)
    with mmreplay.ReplayBuffer("pong", 100, frame_stack=4, alpha=0.5) as buffer:
        buffer.extend(**flat(ATARI), priority=np.arange(19.0))
        buffer.commit({"game": "Pong"})

    def run(line):
        with pytest.raises(SystemExit) as ending:
            mmreplay_cli.main(line.split())
        return Result(ending.value.code, *capsys.readouterr())

    return run
