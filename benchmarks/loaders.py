"""StepDataset: what a DataLoader adds to a read, and the memory of the dataset and of each worker."""

from __future__ import annotations

import re
import tracemalloc
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

import mmreplay
from benchmarks import video
from benchmarks.results import Figure
from benchmarks.timing import in_turns, repeated
from benchmarks.workloads import VECTOR
from mmreplay.integrations.torch import StepDataset

MILLION = 1_000_000
BATCH = 64
LENGTH = 16
FIELDS = {"obs": slice(0, 1), "action": None}  # what an action-chunk policy reads


def _recorded(path: Path, frames: np.ndarray, codec: str) -> mmreplay.ReplayBuffer:
    buffer = mmreplay.ReplayBuffer(path, None, codecs=codec)
    for step in range(1000):
        obs = {"top": frames[step % len(frames)], "wrist": frames[-step % len(frames)], "joints": np.zeros(14, "f")}
        buffer.add(obs, np.zeros(14, "f"), first=step % 200 == 0, extras={"task": "fold the towel"})
    buffer.commit()
    return buffer


def _over_a_read(buffer: mmreplay.ReplayBuffer) -> float:
    """Both read the same lists of ids. In this store an item's index is its id."""
    lists = np.random.default_rng(0).integers(len(buffer), size=(50, BATCH)).tolist()
    loader = iter(DataLoader(StepDataset(buffer, length=LENGTH, fields=FIELDS), batch_sampler=cycle(lists)))
    ids = cycle(lists)

    def read() -> mmreplay.Batch:
        return buffer.get_sequences(next(ids), LENGTH, fields=FIELDS).to_torch()

    assert torch.equal(next(loader)["obs"]["wrist"], read().obs["wrist"])
    times = in_turns({"loader": repeated(lambda: next(loader), 0.3), "read": repeated(read, 0.3)}, 15)
    return times["loader"]["wall"] / times["read"]["wall"]


def _bytes_a_step(buffer: mmreplay.ReplayBuffer, **options: Any) -> float:
    """At the peak, while it is made."""
    tracemalloc.start()
    StepDataset(buffer, **options)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / len(buffer)


def _own_memory(items: Any) -> dict[str, int]:
    """A collate function, since those run in the worker. Mapped files count as resident, and not as private."""
    text = Path("/proc/self/smaps_rollup").read_text()
    kilobytes = {name: int(number) for name, number in re.findall(r"(\w+): +(\d+) kB", text)}
    return {"resident": 1024 * kilobytes["Rss"], "private": 1024 * kilobytes["Private_Dirty"]}


def _worker_memory(path: Path, start: str) -> dict[str, int]:
    """After 100 batches. The indices are few, since PyTorch's own shuffled list of them is not being measured."""
    dataset = StepDataset(path, length=LENGTH, pad=None)
    lists = np.random.default_rng(0).integers(len(dataset), size=(100, BATCH)).tolist()
    workers = {"num_workers": 1, "multiprocessing_context": start}
    return list(DataLoader(dataset, batch_sampler=lists, collate_fn=_own_memory, **workers))[-1]


def _vectors(path: Path, steps: int) -> Path:
    with mmreplay.ReplayBuffer(path, None, commit_interval=None) as buffer:
        for episode in VECTOR.episodes(steps):
            buffer.extend(*episode)
    return path


def loaders(scratch: Path) -> Iterator[Figure]:
    small = _vectors(scratch / "small", 10_000)
    large = _vectors(scratch / "large", MILLION)
    with mmreplay.open(large) as buffer:
        title = "Loaders: peak memory of a `StepDataset`, for each of 1M steps"
        yield Figure(title, _bytes_a_step(buffer, length=LENGTH), "bytes", 8)
        yield Figure(f"{title}, with `pad=None`", _bytes_a_step(buffer, length=LENGTH, pad=None), "bytes", 8)
    for path, steps in [(small, "10,000"), (large, "1M")]:
        for kind, size in _worker_memory(path, "spawn").items():
            yield Figure(f"Loaders: {kind} memory of a spawned worker, at {steps} vector steps", size / 1e6, "MB")
    private = _worker_memory(large, "fork")["private"]
    yield Figure("Loaders: private memory of a forked worker, at 1M vector steps", private / 1e6, "MB")

    frames = video.clip(100)
    for codec, shrink in [("jpeg", 1), ("jpeg", 5), ("raw", 5)]:
        shrunk = np.ascontiguousarray(frames[:, ::shrink, ::shrink])
        _, height, width, _ = shrunk.shape
        with _recorded(scratch / f"{codec}-{shrink}", shrunk, codec) as buffer:
            title = f"Loaders: 64 windows of two `{codec}` frames of {height}×{width}, over `get_sequences`"
            yield Figure(title, _over_a_read(buffer), "×", 1.5)


SUITES = {"loaders": loaders}
