"""What chooses the repeats that run by default: the commit, so that over a few commits all of them run."""

import os
import random
import shutil
import subprocess
from pathlib import Path

VARIABLE = "MMREPLAY_TEST_ROTATION"


def _commit():
    """Outside a git checkout, the choice is always the same."""
    if shutil.which("git") is None:
        return "0"
    command = ["git", "rev-parse", "--short=12", "HEAD"]
    result = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    return result.stdout.strip() if result.returncode == 0 else "0"


ROTATION = os.environ.get(VARIABLE) or _commit()
os.environ[VARIABLE] = ROTATION  # The workers inherit it, so they agree even if a commit is made while they start.


def generator(name):
    """Its draws are the same for as long as the commit is, and independent of those under other names."""
    return random.Random(f"{ROTATION} {name}")
