"""Adding steps, the DQN loop and checkpoints, against every peer. mmreplay's background work is always counted."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from stable_baselines3.common.save_util import save_to_pkl

from benchmarks import buffers
from benchmarks.buffers import SB3, BareRing, Buffer, MMReplay
from benchmarks.results import Figure, Race
from benchmarks.timing import ONE_THREAD, OURS, in_turns, repeated
from benchmarks.workloads import MS_PACMAN, VECTOR, Steps

CAPACITY = 1 << 20


def _looping(buffer: Buffer, steps: list[Steps], *, batched: bool) -> Iterator[Callable[[], Any]]:
    return cycle([buffer.prepare(step, batched=batched) for step in steps])


def _whole_episodes(workload: Any, count: int) -> list[Steps]:
    """The last step ends an episode, so that the steps can be added again and again."""
    return [episode.rows(i) for episode in workload.episodes(count) for i in range(len(episode.obs))]


def _add_turn(buffer: Buffer, adds: Iterator[Callable[[], Any]]) -> int:
    count, end = 0, time.perf_counter() + 1
    while time.perf_counter() < end:
        for add in islice(adds, 100):
            add()
        count += 100
    buffer.finish()
    return count


def vector_adds(scratch: Path) -> Iterator[Race]:
    """A turn is a second of adds and then a commit, so the figure is a rate that the disk sustains."""
    for envs in (1, 64, 1024):
        ours = MMReplay(VECTOR, CAPACITY, scratch / f"store-{envs}")
        everyone = [
            ours,
            *buffers.peers(VECTOR, CAPACITY, scratch / str(envs), envs=envs),
            BareRing(VECTOR.joined(1).rows(0), CAPACITY),
        ]
        steps = _whole_episodes(VECTOR, 1000) if envs == 1 else list(VECTOR.in_lock_step(envs, 1000 * envs))
        turns = {b.name: partial(_add_turn, b, _looping(b, steps, batched=envs > 1)) for b in everyone}
        title = "Vector `add`" if envs == 1 else f"Vector `add_batch`, {envs:,} environments"
        yield Race(title, in_turns(turns, 5), 1.0)
        ours.buffer.close()


def _dqn_step(buffer: Buffer, adds: Iterator[Callable[[], Any]], latencies: list[float]) -> Any:
    for add in islice(adds, 4):
        start = time.perf_counter()
        add()
        latencies.append(time.perf_counter() - start)
    return buffer.sample(32)


def dqn_loop(scratch: Path) -> Iterator[Race | Figure]:
    """Commits come every 2 s, not every 30, so that many fall inside the turns."""
    ours = MMReplay(MS_PACMAN, 200_000, scratch / "store", commit_interval=2.0)
    peers = buffers.peers(MS_PACMAN, 20_000, scratch)
    buffers.fill(MS_PACMAN, 200_000, [ours])
    buffers.fill(MS_PACMAN, 20_000, peers)
    steps, latencies = _whole_episodes(MS_PACMAN, 2000), dict[str, list[float]]()
    adds = {buffer.name: _looping(buffer, steps, batched=False) for buffer in [ours, *peers]}
    named = {OURS: ours, ONE_THREAD: ours, **{peer.name: peer for peer in peers}}
    turns = {
        name: repeated(
            partial(_dqn_step, buffer, adds[buffer.name], latencies.setdefault(name, [])), 2.5 if buffer is ours else 1
        )
        for name, buffer in named.items()
    }
    yield Race("MsPacman DQN loop: 4 adds and `sample(32)`", in_turns(turns, 7), 1.0)
    yield Figure("DQN loop: 99.9th percentile of `add`", 1e3 * np.quantile(latencies[OURS], 0.999), "ms", 1)
    yield Figure("DQN loop: slowest `add`", 1e3 * max(latencies[OURS]), "ms")
    ours.buffer.close()


def checkpoint(scratch: Path) -> Iterator[Race]:
    """Against SB3's smaller mode, whose file is half the size. It does not sync that file; mmreplay syncs its own."""
    ours = MMReplay(MS_PACMAN, 200_000, scratch / "store")
    peer = SB3(MS_PACMAN.joined(1).rows(0), 200_000, optimized=True)
    buffers.fill(MS_PACMAN, 200_000, [ours, peer])
    file, steps = scratch / "sb3.pkl", _whole_episodes(MS_PACMAN, 10_000)
    times = {}
    for buffer, save, rounds in ((ours, ours.buffer.commit, 9), (peer, partial(save_to_pkl, file, peer.buffer), 3)):
        seen = []
        for _ in range(rounds):
            for step in steps:
                buffer.prepare(step, batched=False)()
                if buffer is ours:
                    time.sleep(1e-4)  # about the time that the emulator takes at its very fastest
            wall, cpu = time.perf_counter(), time.process_time()
            save()
            seen.append((time.perf_counter() - wall, time.process_time() - cpu))
            file.unlink(missing_ok=True)
        times[buffer.name] = {"wall": 1e6 * median(w for w, _ in seen), "cpu": 1e6 * median(c for _, c in seen)}
    yield Race("Checkpoint after 10,000 more of 200,000 MsPacman steps", times, 0.01)
    ours.buffer.close()


SUITES = {"add": vector_adds, "dqn": dqn_loop, "checkpoint": checkpoint}
