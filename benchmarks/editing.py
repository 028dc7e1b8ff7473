"""Edits: what a commit writes, updates against TorchRL, and relabelling."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import mmreplay
from benchmarks.results import Figure
from benchmarks.timing import counter, in_turns, repeated
from benchmarks.workloads import MS_PACMAN, VECTOR, Workload

MILLION = 1_000_000


def filled(workload: Workload, path: Path, steps: int, library: Any = mmreplay, **options: Any) -> Any:
    buffer = library.ReplayBuffer(path, steps, frame_stack=workload.stack, commit_interval=None, **options)
    for episode in workload.episodes(steps):
        buffer.extend(*episode)
    buffer.commit()
    return buffer


def _bytes_a_commit(buffer: mmreplay.ReplayBuffer, change: Callable[[], Any]) -> float:
    """The mean of 100. The first of a field's edits, which writes its column once, comes before them."""
    change()
    buffer.commit()
    before = counter("io", "wchar")
    for _ in range(100):
        change()
        buffer.commit()
    return (counter("io", "wchar") - before) / 100


def _longest_add(path: Path, steps: list[Any], rng: np.random.Generator) -> float:
    """Twenty seconds of a DQN loop, with a commit every second."""
    longest, end = 0.0, time.perf_counter() + 20
    with mmreplay.open(path, "r+", commit_interval=1.0) as buffer:
        while time.perf_counter() < end:
            for at in range(0, len(steps), 4):
                for step in steps[at : at + 4]:
                    start = time.perf_counter()
                    buffer.add(*step)
                    longest = max(longest, time.perf_counter() - start)
                buffer.update_priorities(buffer.sample(256).ids, rng.random(256))
    return longest


def commits(scratch: Path) -> Iterator[Figure]:
    rng, written = np.random.default_rng(0), {}
    steps = [episode.rows(i) for episode in VECTOR.episodes(2000) for i in range(len(episode.obs))]

    def change(buffer: mmreplay.ReplayBuffer, what: str) -> None:
        first = buffer.ids.stop % 1000
        for step in steps[first : first + 100]:
            buffer.add(*step)
        ids, values = buffer.sample(256, fields=[]).ids, rng.random(256).astype(np.float32)
        buffer.update_priorities(ids, values) if what == "priorities" else buffer.update(ids, {"reward": values})

    for size in (MILLION, 10 * MILLION):
        with filled(VECTOR, scratch / str(size), size, alpha=0.6) as buffer:
            buffer.update_priorities(buffer.ids, rng.random(size))
            for what in ("priorities", "rewards"):
                written[size, what] = _bytes_a_commit(buffer, partial(change, buffer, what))
    for what in ("priorities", "rewards"):
        title = f"Editing: a commit after 100 adds and 256 updates of {what}"
        yield Figure(f"{title}, at 10M steps", written[10 * MILLION, what] / 1e3, "kB")
        yield Figure(f"{title}, 10M steps over 1M", written[10 * MILLION, what] / written[MILLION, what], "×", 1.5)
    longest = _longest_add(scratch / str(10 * MILLION), steps, rng)
    yield Figure("Editing: slowest `add` during timed commits of 10M prioritized steps", 1e3 * longest, "ms", 50)

    with mmreplay.ReplayBuffer(scratch / "humanoid", MILLION, commit_interval=None) as buffer:
        obs = rng.random((14_001, 376), np.float32)
        buffer.extend(obs[:-1], rng.random((14_000, 17), np.float32), rng.random(14_000), obs[1:])
        state = [obs[-1]]

        def step() -> None:
            state.append(rng.random(376, np.float32))
            buffer.add(state[-2], rng.random(17, np.float32), rng.random(), state[-1])

        yield Figure("Editing: a commit after one step of 376 floats", _bytes_a_commit(buffer, step) / 1e3, "kB", 256)


def _disk(path: Path) -> int:
    """With the files that have no name any more, and last because they are mapped."""
    deleted = rf"(\w+)-(\w+) .* {re.escape(os.fspath(path))}/.* \(deleted\)"
    total = sum(int(b, 16) - int(a, 16) for a, b in re.findall(deleted, Path("/proc/self/maps").read_text()))
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.stat(os.path.join(folder, name)).st_size
    return total


def _paced(update: Callable[[], Any], pause: float, waits: list[float]) -> int:
    for _ in range(40):
        time.sleep(pause)
        start = time.perf_counter()
        update()
        waits.append(time.perf_counter() - start)
    return 40


def latents(scratch: Path) -> Iterator[Figure]:
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyMemmapStorage

    steps, rng, fresh = 250_000, np.random.default_rng(0), np.random.default_rng(1).random((16, 64, 512), np.float32)
    buffer = mmreplay.ReplayBuffer(scratch / "ours", steps, commit_interval=None)
    storage = LazyMemmapStorage(steps, scratch_dir=scratch / "rl")
    for start in range(0, steps, 10_000):
        values = rng.random((10_000, 512), np.float32)
        buffer.extend(np.zeros(10_000, np.float32), extras={"latent": values})
        storage.set(torch.arange(start, start + 10_000), TensorDict({"latent": values}, [10_000]))
    size, flat = steps * fresh[0, 0].nbytes, TensorDict({"latent": fresh.reshape(-1, 512)}, [16 * 64])

    def windows() -> np.ndarray:
        return rng.integers(steps - 64, size=(16, 1)) + np.arange(64)

    updates = {
        "ours": lambda: buffer.update(windows(), {"latent": fresh}),
        "TorchRL": lambda: storage.set(torch.from_numpy(windows().ravel()), flat, set_cursor=False),
    }
    peak, memory, done = [0], [], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            peak[0] = max(peak[0], _disk(buffer.path))
            memory.append(1024 * counter("status", "RssAnon"))

    before = 1024 * counter("status", "RssAnon")
    (watcher := threading.Thread(target=watch)).start()
    for turn in range(10_000):  # forty times the field
        updates["ours"]()
        if turn % 2000 == 0:  # So seldom that all of it is written again in between. Updates go on meanwhile.
            threading.Thread(target=buffer.commit).start()
    done.set()
    watcher.join()
    title = "Editing: latents that are updated without end"
    yield Figure(f"{title}: peak disk, over their size of 512 MB", peak[0] / size, "×", 2.5)
    yield Figure(f"{title}: peak anonymous memory that this adds", (max(memory) - before) / 1e6, "MB")
    half = len(memory) // 2
    yield Figure(
        f"{title}: memory in the second half, over the first", max(memory[half:]) / max(memory[:half]), "×", 1.1
    )

    buffer.close()
    buffer = mmreplay.open(scratch / "ours", "r+")
    waits: dict[str, list[float]] = {name: [] for name in updates}
    in_turns({name: partial(_paced, update, 0.05, waits[name]) for name, update in updates.items()}, 9)
    means = {name: median(np.reshape(times, (-1, 40))[1:].mean(axis=1)) for name, times in waits.items()}
    title = "Editing: `update` of 16 × 64 latents of 512 floats"
    yield Figure(f"{title}, every 50 ms", 1e3 * means["ours"], "ms")
    yield Figure(f"{title}, every 50 ms, over TorchRL's memmap storage", means["ours"] / means["TorchRL"], "×", 1.0)
    buffer.close()
    buffer = mmreplay.open(scratch / "ours", "r+", commit_interval=None)

    def until_committed() -> int:
        """The default interval between commits, and the commit."""
        count = repeated(updates["ours"], 30.0)()
        buffer.commit()
        return count

    repeated(updates["ours"], 5.0)()  # After a commit, each step's first update is appended.
    times = in_turns({name: repeated(update, 0.2) for name, update in updates.items()}, 45)
    ours, theirs = (times[name]["wall"] for name in updates)
    yield Figure(f"{title}, with no pause", ours / 1e3, "ms")
    yield Figure(f"{title}, with no pause, over TorchRL's", ours / theirs, "×", 1.0)
    times = in_turns({"ours": until_committed, "TorchRL": repeated(updates["TorchRL"], 30.0)}, 1)
    ours, theirs = (times[name]["wall"] for name in updates)
    yield Figure(f"{title}, with no pause and a commit every 30 s, over TorchRL's with none", ours / theirs, "×")
    buffer.close()


def relabelling(scratch: Path) -> Iterator[Figure]:
    filled(MS_PACMAN, path := scratch / "store", MILLION).close()
    rng, times = np.random.default_rng(0), []
    for _ in range(5):
        frames = {file: file.stat().st_ino for file in path.glob("*/frames_obs/*")}
        with mmreplay.open(path, "r+") as buffer:
            rewards, start = rng.random(MILLION).astype(np.float32), time.perf_counter()
            buffer.update(buffer.ids, {"reward": rewards})
            buffer.commit()
            times.append(time.perf_counter() - start)
        assert frames and frames == {file: file.stat().st_ino for file in path.glob("*/frames_obs/*")}
    yield Figure("Editing: relabelling the rewards of 1M MsPacman steps, and the commit", median(times), "s", 1)


SUITES = {"commits": commits, "latents": latents, "relabelling": relabelling}
