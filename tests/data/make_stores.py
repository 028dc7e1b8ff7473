"""Made the stores beside it, which every later mmreplay must open. Never make them again: add new ones.

python -m tests.data.make_stores FOLDER
"""

import sys
from pathlib import Path

import numpy as np

import mmreplay

STEPS, CAPACITY, ENVS, EPISODE_STEPS, SEED = 200, 64, 3, 11, 5
META = {"epoch": 3, "note": "naïve", "nested": [1.5, None, {"big": 2**80}]}
META_ID = 150
SETTINGS = {"frame_stack": {"pixels": 4, "depth": 2}, "stack_axis": {"depth": -1}, "dtypes": {"action": "float32"}}
DTYPES = ["bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))]
DTYPES += ["float16", "float32", "float64", "complex64", "complex128"]


def place(i):
    """The environment, episode and time of a step."""
    return i % ENVS, *divmod(i // ENVS, EPISODE_STEPS)


def observe(env, episode, t):
    def frame(back, shape, dtype):
        time = max(0, t - back)
        return (
            ((np.arange(np.prod(shape)) // 64 + time) % 5 + 10 * env + 30 * episode + time).astype(dtype).reshape(shape)
        )

    return {
        "pixels": np.stack([frame(back, (48, 48), np.uint8) for back in (3, 2, 1, 0)]),
        "depth": np.concatenate([frame(back, (20, 20, 2), np.int16) for back in (1, 0)], axis=-1),
        "body": {"joints/../Ü": frame(0, (6,), np.float32) / np.float32(8), "nothing": np.zeros((0, 3), np.int8)},
    }


def step(i):
    env, episode, t = place(i)
    last = t == EPISODE_STEPS - 1
    return {
        "obs": observe(env, episode, t),
        "action": np.array([i / 3, -i], np.float32),
        "reward": i / 7,
        "next_obs": observe(env, episode, t + 1),
        "terminated": last and episode % 2 == 0,
        "truncated": last and episode % 2 == 1,
        "extras": {
            "kinds": {name: np.array(i % 2 if name == "bool" else i % 100).astype(name) for name in DTYPES},
            "latent": np.arange(40, dtype=np.float32) * i,
            "mask": (np.arange(1024).reshape(32, 32) < 5 * i).astype(np.uint8),
        },
    }


def priority(i):
    return 0.25 * (i % 9)


def main(folder):
    fast, archive = Path(folder) / "format1", Path(folder) / "format1-zstd"
    for ids in (range(META_ID), range(META_ID, STEPS)):
        with mmreplay.ReplayBuffer(fast, CAPACITY, **SETTINGS, alpha=0.6, seed=SEED, resume=ids.start > 0) as buffer:
            for i in ids:
                buffer.add(**step(i), env=place(i)[0], first=place(i)[2] == 0, priority=priority(i))
            buffer.commit(META if ids.stop == META_ID else None)
    mmreplay.compact(fast, archive, codec="zstd")
    for store in (fast, archive):
        (store / "_writer/lock").unlink()  # It names the machine.


if __name__ == "__main__":
    main(sys.argv[1])
