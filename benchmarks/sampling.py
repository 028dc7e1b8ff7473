"""Sampling, against every peer."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cpprb
import numpy as np
import torch
from stable_baselines3.common.buffers import NStepReplayBuffer
from torchrl.data import SliceSampler

from benchmarks import buffers, workloads
from benchmarks.buffers import SB3, BareRing, Cpprb, MMReplay, TorchRL
from benchmarks.results import Race
from benchmarks.timing import ONE_THREAD, OURS, RAW, RAW_SUFFIX, Times, compare, in_turns, medians, warm
from benchmarks.workloads import VECTOR, Workload

MILLION = 1_000_000
_MATRIX = torch.rand(256, 256)


def _raw_copy(workload: Workload, count: int, size: int) -> Callable[[], Any]:
    """A floor: gather obs and next_obs from uncompressed frames, stored once, into memory that is reused."""
    parts = (episode.obs.reshape(len(episode.obs), workload.stack, -1)[:, -1] for episode in workload.episodes(count))
    frames, rng = np.concatenate([part.copy() for part in parts]), np.random.default_rng(0)
    window = np.arange(workload.stack) + np.arange(2)[:, None]
    out = np.empty((size, *window.shape, frames.shape[1]), frames.dtype)
    return lambda: frames.take(rng.integers(0, count - workload.stack, (size, 1, 1)) + window, 0, out, "clip")


def _times(ours: MMReplay, others: list[buffers.Buffer], size: int, **more: Any) -> Times:
    calls = {name: partial(ours.sample, size) for name in (OURS, ONE_THREAD)}
    calls["mmreplay, to_torch"] = lambda: ours.sample(size).to_torch()
    warm(ours.buffer)
    return compare(calls | {buffer.name: partial(buffer.sample, size) for buffer in others} | more, 11)


def _waits(draw: Callable[[], Any], seen: list[tuple[float, float]]) -> int:
    """Between batches the thread multiplies matrices for a millisecond, without the GIL, as a learner does."""
    wall = cpu = 0.0
    for _ in range(150):
        used, start = time.thread_time(), time.perf_counter()
        _batch = draw()
        wall, cpu = wall + (drawn := time.perf_counter()) - start, cpu + time.thread_time() - used
        while time.perf_counter() < drawn + 1e-3:
            torch.mm(_MATRIX, _MATRIX)
    seen.append((1e6 * wall / 150, 1e6 * cpu / 150))
    return 1


def _prefetching(title: str, ours: MMReplay, peers: list[buffers.Buffer]) -> Race:
    threads, seen = torch.get_num_threads(), dict[str, list[tuple[float, float]]]()
    torch.set_num_threads(1)
    with ours.buffer.prefetch(32) as batches:
        draws = {OURS: batches.__next__} | {p.name: partial(p.sample, 32) for p in peers if isinstance(p, Cpprb)}
        in_turns({name: partial(_waits, draw, seen.setdefault(name, [])) for name, draw in draws.items()}, 15)
    torch.set_num_threads(threads)
    return Race(f"{title}: the wait for a prefetched batch of 32", medians(seen), 0.3)


def images(workload: Workload, steps: int, peer_steps: int, targets: dict[int, Any], scratch: Path) -> Iterator[Race]:
    """The peers hold fewer steps, so that all of them fit in RAM together. That can only make them faster."""
    ours, peers = MMReplay(workload, steps, scratch / "store"), buffers.peers(workload, peer_steps, scratch)
    raw = MMReplay(workload, peer_steps, scratch / "raw", codecs="raw")
    buffers.fill(workload, steps, [ours])
    buffers.fill(workload, peer_steps, [raw, *peers])
    buffers.check_equal(workload, peer_steps, [ours, raw, *peers])
    warm(raw.buffer)
    for size, target in targets.items():
        more = {"floor: raw copy": _raw_copy(workload, peer_steps, size), RAW: partial(raw.sample, size)}
        times, title = _times(ours, peers, size, **more), f"{workload.title} `sample({size})`"
        uncompressed = {OURS: times.pop(RAW)} | {name: times[name] for name in times if name.startswith("cpprb")}
        yield Race(title, times, target)
        yield Race(title + RAW_SUFFIX, uncompressed, 0.7)
    if 32 in targets:
        yield _prefetching(workload.title, ours, peers)
    ours.buffer.close()
    raw.buffer.close()


def vectors(scratch: Path) -> Iterator[Race]:
    ours = MMReplay(VECTOR, MILLION, scratch / "store")
    others = [*buffers.peers(VECTOR, MILLION, scratch), BareRing(VECTOR.joined(1).rows(0), MILLION)]
    buffers.fill(VECTOR, MILLION, [ours, *others])
    buffers.check_equal(VECTOR, MILLION, [ours, *others])
    yield Race("Vector `sample(256)`", _times(ours, others, 256), 0.7)
    ours.buffer.close()


def modes(scratch: Path) -> Iterator[Race]:
    example, errors = VECTOR.joined(1).rows(0), np.random.default_rng(0).lognormal(size=256)
    uniform, ranked = (
        MMReplay(VECTOR, MILLION, scratch / "uniform"),
        MMReplay(VECTOR, MILLION, scratch / "ranked", alpha=0.6),
    )
    prioritized = Cpprb(example, MILLION, kind=cpprb.PrioritizedReplayBuffer, alpha=0.6)
    n_step = SB3(example, MILLION, kind=NStepReplayBuffer, n_steps=3, gamma=0.99)
    buffers.fill(VECTOR, MILLION, [uniform, ranked, prioritized, n_step])
    buffers.check_equal(VECTOR, MILLION, [uniform, ranked, prioritized])
    ids = np.arange(0, MILLION, 333)
    got, expected = uniform.buffer.get(ids, n_step=3, gamma=0.99), n_step.buffer._get_samples(ids)
    np.testing.assert_allclose(got.reward, expected.rewards[:, 0], atol=1e-5)
    np.testing.assert_array_equal(got.next_obs, expected.next_observations)
    warm(uniform.buffer)
    warm(ranked.buffer)
    calls = {
        OURS: lambda: ranked.buffer.update_priorities(ranked.sample(256).ids, errors),
        "cpprb": lambda: prioritized.buffer.update_priorities(prioritized.sample(256)["indexes"], errors),
    }
    yield Race("Vector prioritized `sample(256)` and update", compare(calls), 1.0)
    calls = {OURS: partial(uniform.buffer.sample, 256, n_step=3, gamma=0.99), "SB3": partial(n_step.sample, 256)}
    yield Race("Vector `sample(256, n_step=3)`", compare(calls), 1.0)

    steps, sampler = 100_000, SliceSampler(slice_len=64, end_key=("next", "done"), cache_values=True)
    ours, sliced = MMReplay(workloads.RGB, steps, scratch / "rgb"), TorchRL("memmap", steps, scratch, sampler=sampler)
    buffers.fill(workloads.RGB, steps, [ours, sliced])
    buffers.check_equal(workloads.RGB, steps, [ours, sliced])
    warm(ours.buffer)
    calls = {name: partial(ours.buffer.sample_sequences, 16, 64, pad=None) for name in (OURS, ONE_THREAD)}
    yield Race(
        "16 sequences of 64 rendered 64×64×3", compare({**calls, sliced.name: partial(sliced.sample, 16 * 64)}), 0.5
    )
    for buffer in (uniform, ranked, ours):
        buffer.buffer.close()


def many_environments(scratch: Path) -> Iterator[Race]:
    envs, steps = 1024, 1 << 20
    ours = MMReplay(VECTOR, steps, scratch / "store")
    peer = SB3(VECTOR.joined(1).rows(0), steps, envs=envs, kind=NStepReplayBuffer, n_steps=3, gamma=0.99)
    for batch in VECTOR.in_lock_step(envs, steps):
        for buffer in (ours, peer):
            buffer.prepare(batch, batched=True)()
    ours.finish()
    np.random.seed(0)
    expected = peer.buffer._get_samples(rows := np.arange(1000))
    np.random.seed(0)
    got = ours.buffer.get(rows * envs + np.random.randint(0, envs, 1000), n_step=3, gamma=0.99)
    np.testing.assert_allclose(got.reward, expected.rewards[:, 0], atol=1e-5)
    np.testing.assert_array_equal(got.next_obs, expected.next_observations)
    calls = dict.fromkeys((OURS, ONE_THREAD), partial(ours.buffer.sample, 32768, n_step=3, gamma=0.99))
    title = "Vector `sample(32768, n_step=3)`, 1,024 environments"
    yield Race(title, compare(calls | {"SB3": partial(peer.sample, 32768)}), 0.4)
    ours.buffer.close()


SUITES = {
    "mspacman": partial(images, workloads.MS_PACMAN, MILLION, 40_000, {32: 0.9, 256: 0.7}),
    "pong": partial(images, workloads.PONG, MILLION, 40_000, {32: 0.9, 256: 0.7}),
    "rgb": partial(images, workloads.RGB, 200_000, 80_000, {256: None}),
    "rgb-stacks": partial(images, workloads.RGB_STACKS, 200_000, 20_000, {256: None}),
    "noise": partial(images, workloads.NOISE, 200_000, 30_000, {256: None}),
    "vector": vectors,
    "modes": modes,
    "n-step": many_environments,
}
