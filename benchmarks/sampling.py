"""Sampling, against every peer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cpprb
import numpy as np
from stable_baselines3.common.buffers import NStepReplayBuffer
from torchrl.data import SliceSampler

from benchmarks import buffers, workloads
from benchmarks.buffers import SB3, BareRing, Cpprb, MMReplay, TorchRL
from benchmarks.results import Race
from benchmarks.timing import ONE_THREAD, OURS, compare, warm
from benchmarks.workloads import VECTOR, Workload

MILLION = 1_000_000


def _raw_copy(workload: Workload, count: int, size: int) -> Callable[[], Any]:
    """A floor: gather obs and next_obs from uncompressed frames, stored once, into memory that is reused."""
    parts = (episode.obs.reshape(len(episode.obs), workload.stack, -1)[:, -1] for episode in workload.episodes(count))
    frames, rng = np.concatenate([part.copy() for part in parts]), np.random.default_rng(0)
    window = np.arange(workload.stack) + np.arange(2)[:, None]
    out = np.empty((size, *window.shape, frames.shape[1]), frames.dtype)
    return lambda: frames.take(rng.integers(0, count - workload.stack, (size, 1, 1)) + window, 0, out, "clip")


def _race(
    workload: Workload, ours: MMReplay, others: list[buffers.Buffer], size: int, target: float, **floors: Any
) -> Race:
    calls = {name: partial(ours.sample, size) for name in (OURS, ONE_THREAD)}
    calls["mmreplay, to_torch"] = lambda: ours.sample(size).to_torch()
    calls.update({buffer.name: partial(buffer.sample, size) for buffer in others}, **floors)
    warm(ours.buffer)
    return Race(f"{workload.title} `sample({size})`", compare(calls), target)


def images(workload: Workload, steps: int, peer_steps: int, targets: dict[int, float], scratch: Path) -> Iterator[Race]:
    """The peers hold fewer steps, so that all of them fit in RAM together. That can only make them faster."""
    ours, peers = MMReplay(workload, steps, scratch / "store"), buffers.peers(workload, peer_steps, scratch)
    buffers.fill(workload, steps, [ours])
    buffers.fill(workload, peer_steps, peers)
    buffers.check_equal(workload, peer_steps, [ours, *peers])
    for size, target in targets.items():
        yield _race(workload, ours, peers, size, target, **{"floor: raw copy": _raw_copy(workload, peer_steps, size)})
    ours.buffer.close()


def vectors(scratch: Path) -> Iterator[Race]:
    ours = MMReplay(VECTOR, MILLION, scratch / "store")
    others = [*buffers.peers(VECTOR, MILLION, scratch), BareRing(VECTOR.joined(1).rows(0), MILLION)]
    buffers.fill(VECTOR, MILLION, [ours, *others])
    buffers.check_equal(VECTOR, MILLION, [ours, *others])
    yield _race(VECTOR, ours, others, 256, 0.7)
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


SUITES = {
    "mspacman": partial(images, workloads.MS_PACMAN, MILLION, 40_000, {32: 0.6, 256: 0.5}),
    "pong": partial(images, workloads.PONG, MILLION, 40_000, {32: 0.6, 256: 0.5}),
    "rgb": partial(images, workloads.RGB, 200_000, 80_000, {256: 1.0}),
    "rgb-stacks": partial(images, workloads.RGB_STACKS, 200_000, 20_000, {256: 1.0}),
    "noise": partial(images, workloads.NOISE, 200_000, 30_000, {256: 1.0}),
    "vector": vectors,
    "modes": modes,
}
