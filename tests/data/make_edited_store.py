"""Made format1-edited with version 1.1: a store with every feature, as a killed writer leaves it. Never make it again.

python -m tests.data.make_edited_store FOLDER
"""

import shutil
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import mmreplay

STEPS, CAPACITY, EPISODE_STEPS = 60, 50, 10
DROPPED, EDITED = range(20, 30), range(31, STEPS, 4)
SETTINGS = {"codecs": {"obs/camera": "jpeg"}, "alpha": 0.6}


def observe(episode, t):
    return {
        "camera": np.full((16, 16, 3), 20 * episode + 8 * t, np.uint8),  # JPEG keeps a flat grey exactly.
        "screen": (np.arange(48 * 48).reshape(48, 48) // 96 == t).astype(np.uint8) + np.uint8(episode),
    }


def added(i):
    episode, t = divmod(i, EPISODE_STEPS)
    return {
        "obs": observe(episode, t),
        "action": np.array([i / 4, -i], ml_dtypes.bfloat16),
        "reward": float(i),
        "next_obs": observe(episode, t + 1),
        "terminated": t == EPISODE_STEPS - 1,
        "truncated": False,
        "extras": {"task": f"tâche {episode}"},
    }


def edit(i):
    return {"reward": -float(i), "task": f"<b>{i}</b>", "latent": np.arange(40, dtype=np.float32) * i}


def labels(episode):
    return {"success": episode % 2 == 0, "notes": ["naïve", episode]}


def main(folder):
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "store"
        with mmreplay.ReplayBuffer(path, CAPACITY, **SETTINGS) as buffer:
            for i in range(STEPS):
                buffer.add(**added(i), priority=1.0)
                buffer.label(i, labels(i // EPISODE_STEPS))
                if i % 25 == 0:
                    buffer.commit()
            buffer.add_field("latent", np.ones(40, np.float32))
            buffer.drop([DROPPED.start])
            for i in EDITED:
                buffer.update(i, edit(i))
                buffer.update_priorities([i], [i])
                buffer.commit()
            # The lock names the machine.
            shutil.copytree(path, Path(folder) / "format1-edited", ignore=shutil.ignore_patterns("lock"))


if __name__ == "__main__":
    main(sys.argv[1])
