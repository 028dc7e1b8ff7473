import numpy as np
import pytest

import mmreplay

MARKUP = "</script><img src=x onerror=document.title='run'><b>&amp;"


@pytest.fixture(autouse=True)
def _quick(no_fsync):
    """None of these tests is about durability."""


def shade(step):
    """Of the top camera. The other's red is this, and its green and blue are zero."""
    return 5 * step


@pytest.fixture
def arm(path):
    """Episodes of 12, 6, 20 and 4 steps, with returns of 12, -6, 40 and 0. Every value follows from the step's id."""
    with mmreplay.ReplayBuffer(path, None) as buffer:
        for number, (length, reward) in enumerate([(12, 1.0), (6, -1.0), (20, 2.0), (4, 0.0)]):
            for t in range(length):
                step = buffer.ids.stop
                obs = {
                    "top": np.full((16, 16), shade(step), np.uint8),
                    MARKUP: np.full((16, 32, 3), (shade(step), 0, 0), np.uint8),
                    "joints": np.array([step, -step], np.float32),
                }
                extras = {"task": f"{MARKUP} {step // 25}"}
                buffer.add(obs, step % 3, reward, terminated=t == length - 1, extras=extras)
            buffer.label(step, {"success": reward > 0, MARKUP: f"{MARKUP} {number}"})
        buffer.commit({MARKUP: MARKUP, "fps": 10})
    return path
