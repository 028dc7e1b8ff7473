"""Every public call at ten times the steps, over the same call at a million, for three shapes of episodes."""

from __future__ import annotations

import gc
import pickle
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

import mmreplay
from benchmarks.results import Figure
from benchmarks.timing import in_turns, repeated, warm

SIZES = {"1M": 1_000_000, "10M": 10_000_000}
_RNG = np.random.default_rng(0)
_HINDSIGHT = mmreplay.Hindsight(lambda achieved, desired: -np.abs(achieved - desired).sum(-1))


class Shape(NamedTuple):
    title: str
    length: int  # of an episode
    envs: int = 1


SHAPES = Shape("20 steps", 20), Shape("10,000 steps", 10_000), Shape("64 uneven environments", 1000, 64)


class Run:
    """A full store of goal-seeking steps, and the environments that fill it."""

    def __init__(self, shape: Shape, path: Path, size: int) -> None:
        self.shape, self.path, self.size, self.out = shape, path, size, path.with_suffix(".out")
        self._t, self._chances = np.zeros(shape.envs, np.int64), np.linspace(1, 0.1, shape.envs)
        self._values = _RNG.random((shape.length + 1, 3), np.float32)
        with self.writer() as buffer:
            while len(buffer) < size:
                self.add(buffer, 10_000)

    def writer(self, **options: Any) -> mmreplay.ReplayBuffer:
        self.buffer = mmreplay.ReplayBuffer(self.path, self.size, commit_interval=None, **options)
        return self.buffer

    def steps(self, t: Any) -> list[Any]:
        obs, next_obs = ({"achieved_goal": v, "desired_goal": v} for v in (self._values[t], self._values[t + 1]))
        return [obs, self._values[t], self._values[t, 0], next_obs, t == self.shape.length - 1]

    def add(self, buffer: mmreplay.ReplayBuffer, count: int) -> None:
        """About this many steps. Of several environments, the first takes every turn, and the last one in ten."""
        if self.shape.envs == 1:
            buffer.extend(*self.steps((self._t[0] + np.arange(count)) % self.shape.length))
            self._t = (self._t + count) % self.shape.length
        for _ in range(-(-count // int(self._chances.sum())) if self.shape.envs > 1 else 0):
            buffer.add_batch(*self.steps(self._t), where=(where := _RNG.random(self.shape.envs) < self._chances))
            self._t = (self._t + where) % self.shape.length

    def ids(self, count: int) -> np.ndarray:
        return _RNG.integers(self.buffer.ids.stop - self.size, self.buffer.ids.stop, count)

    def clear(self) -> None:
        for output in self.path.parent.glob(f"{self.out.name}*"):
            shutil.rmtree(output) if output.is_dir() else output.unlink()


Calls = Mapping[str, Callable[[], Any]]


def _none_qualify(run: Run) -> None:
    with suppress(mmreplay.EmptyError):
        run.buffer.sample_sequences(16, run.shape.length + 1, pad=None)


def _draws(run: Run, stack: ExitStack) -> Calls:
    buffer, episodes = run.buffer, run.buffer.episodes()
    view, mix = buffer.view(episodes[::2]), mmreplay.mix([buffer, buffer.view()], [1, 3])
    epoch, newest = iter(buffer.epoch(16)), episodes[-70]
    return {
        "`sample`": partial(buffer.sample, 256),
        "`sample`, `replace=False`": partial(buffer.sample, 256, replace=False),
        "`sample`, `n_step` and `history`": partial(buffer.sample, 256, n_step=3, gamma=0.99, history=2),
        "`sample`, `hindsight`": partial(buffer.sample, 256, hindsight=_HINDSIGHT),
        "`sample`, `recent`": partial(buffer.sample, 256, recent=10_000),
        "`sample` of a view": partial(view.sample, 256),
        "`sample` of a mix": partial(mix.sample, 256),
        "`sample_sequences`": partial(buffer.sample_sequences, 16, 16, complete=True),
        "`sample_sequences`, where none qualifies": partial(_none_qualify, run),
        "`get`": lambda: buffer.get(run.ids(256)),
        "`get_sequences`": lambda: buffer.get_sequences(run.ids(16), 16),
        "`prefetch`": stack.enter_context(buffer.prefetch(256)).__next__,
        "A batch of an `epoch`": epoch.__next__,
        "`Episode.read`, and a `view` of one": lambda: (newest.read(), buffer.view([newest])),
        "`len`, `ids`, `fields` and `meta`": lambda: (len(buffer), buffer.ids, buffer.fields, buffer.meta),
    }


def _prioritized(run: Run, stack: ExitStack) -> Calls:
    buffer, strides = run.buffer, cycle([2, 3, 4, 5, 8])
    buffer.update_priorities(run.ids(100), 1e30)
    return {
        "Prioritized, `replace=False`, 100 dominant": partial(buffer.sample, 256, replace=False),
        "`priorities` and `update_priorities`": lambda: buffer.update_priorities(
            ids := run.ids(256), buffer.priorities(ids)
        ),
        "Prioritized `sample`": lambda: (buffer.update_priorities(run.ids(256), 1e30), buffer.sample(256)),
        "Prioritized, five strides in turn": lambda: buffer.sample_sequences(16, 16, stride=next(strides)),
    }


def _changes(run: Run, stack: ExitStack) -> Calls:
    buffer, reader = run.buffer, stack.enter_context(mmreplay.open(run.path))
    one, rewards = run.steps(0), np.ones(256, np.float32)
    return {
        "`extend` or `add_batch`": partial(run.add, buffer, 100),
        "`add`": partial(buffer.add, *one[:3], one[0], False, env=64),
        "`commit` and `refresh`": lambda: (run.add(buffer, 100), buffer.commit(), reader.refresh()),
        "`update`": lambda: buffer.update(run.ids(256), {"reward": rewards}),
        "`label`": lambda: buffer.label(int(run.ids(1)[0]), {"seen": True}),
    }


def _jobs(run: Run) -> Calls:
    path, out, reader, npz = run.path, run.out, mmreplay.open(run.path), run.path.with_suffix(".npz")
    episodes = reader.episodes()
    most = [episode.id for number, episode in enumerate(episodes) if number % 10]
    few = episodes[:: len(episodes) // 10]

    def edit(change: Callable[[mmreplay.ReplayBuffer], Any]) -> None:
        mmreplay.restore(path, out)
        with mmreplay.open(out, "r+") as buffer:
            change(buffer)

    return {
        "`open`, and unpickling": lambda: pickle.loads(pickle.dumps(reader)),
        "`episodes`": reader.episodes,
        "`view` of nine episodes in ten": partial(reader.view, most),
        "`view(ids=)` of half the steps": partial(reader.view, ids=np.array(reader.ids[::2])),
        "An `epoch`'s first batch": lambda: next(reader.epoch(256)),
        "The same, with a `stride`": lambda: next(reader.epoch(16, length=4, stride=4)),
        "`stats`": reader.stats,
        "`snapshot`": partial(reader.snapshot, out),
        "`restore` and `add_field`": partial(edit, lambda buffer: buffer.add_field("value", np.float32(0))),
        "`restore` and `drop`": partial(edit, lambda buffer: buffer.drop([episode.id for episode in few])),
        "`inspect`": partial(mmreplay.inspect, path),
        "`verify`": partial(mmreplay.verify, path),
        "`compact`": partial(mmreplay.compact, path, out),
        "`merge`": partial(mmreplay.merge, [path], out),
        "`repair`": partial(mmreplay.repair, path, out),
        "`export` of a report": partial(mmreplay.export, path, f"{out}.html"),
        "`export`": partial(mmreplay.export, path, npz, force=True),
        "`import_from`": partial(mmreplay.import_from, npz, out),
    }


def _seconds(calls: Mapping[Run, Callable[[], Any]]) -> list[float]:
    """The median time of each call. They take turns: nine, or as few as three if those take over ten seconds."""
    seen: dict[Run, list[float]] = {run: [] for run in calls}
    for turn in range(9):
        if turn >= 3 and sum(map(sum, seen.values())) > 10:
            break
        for run, call in calls.items():
            gc.collect()
            start, _result = time.perf_counter(), call()
            gc.collect(0)  # in case the call has put it off
            seen[run].append(time.perf_counter() - start)
            del _result
            run.clear()
    return [median(times) for times in seen.values()]


def growth(shape: Shape, scratch: Path) -> Iterator[Figure]:
    runs = {name: Run(shape, scratch / name, size) for name, size in SIZES.items()}
    largest = runs["10M"]
    openings = {"open": partial(mmreplay.open, largest.path), "resume and close": lambda: largest.writer().close()}
    for title, call in openings.items():
        yield Figure(f"Growth: {shape.title}: Seconds to {title} 10M steps", *_seconds({largest: call}), "s", 0.5)
    jobs = {run: _jobs(run) for run in runs.values()}
    for title in jobs[largest]:
        small, large = _seconds({run: calls[title] for run, calls in jobs.items()})
        yield Figure(f"Growth: {shape.title}: {title}", large / small, "×", 12)
    del jobs
    for make, alpha in ((_draws, None), (_prioritized, 0.6), (_changes, 0.6)):
        with ExitStack() as stack:
            for run in runs.values():
                warm(stack.enter_context(run.writer(alpha=alpha)))
                run.buffer.commit()
            calls = {name: make(run, stack) for name, run in runs.items()}
            for title in calls["1M"]:
                times = in_turns({name: repeated(calls[name][title], 0.03) for name in SIZES}, 15)
                yield Figure(f"Growth: {shape.title}: {title}", times["10M"]["wall"] / times["1M"]["wall"], "×", 1.5)


SUITES = {
    f"growth-{name}": partial(growth, shape) for name, shape in zip(("short", "long", "uneven"), SHAPES, strict=True)
}
