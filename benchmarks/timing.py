"""Timing contestants in turns, so that a slow spell of the machine falls on all of them."""

from __future__ import annotations

import gc
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import mmreplay
from mmreplay.runtime import parallel

Times = dict[str, dict[str, float]]  # by contestant: microseconds of "wall" and of "cpu", over all threads
OURS, ONE_THREAD, RAW = "mmreplay", "mmreplay, 1 thread", "mmreplay, raw"
RAW_SUFFIX = ", `raw`"  # ends the title of a race in which mmreplay stores frames uncompressed


@contextmanager
def _threads_for(name: str) -> Iterator[None]:
    default = parallel.threads
    parallel.threads = 1 if name == ONE_THREAD else default
    try:
        yield
    finally:
        parallel.threads = default


def warm(buffer: mmreplay.ReplayBuffer) -> None:
    """Touch every chunk, as a run has once it is under way. The cold cache has a measurement of its own."""
    for start in range(buffer.ids.start, buffer.ids.stop, 2048):
        buffer.get(range(start, min(start + 2048, buffer.ids.stop), 2))


def counter(file: str, name: str) -> int:
    """A figure that Linux keeps about this process."""
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())[0])


def medians(seen: Mapping[str, list[tuple[float, float]]]) -> Times:
    """Of the wall and CPU times of each contestant's turns, but the first."""
    return {
        n: {"wall": median(w for w, _ in rows[1:]), "cpu": median(c for _, c in rows[1:])} for n, rows in seen.items()
    }


def in_turns(turns: Mapping[str, Callable[[], int]], rounds: int, tidy: Callable[[], Any] = lambda: None) -> Times:
    """Each turn returns how many operations it did. A figure is the median, over the turns, of a turn's mean."""
    seen: dict[str, list[tuple[float, float]]] = {name: [] for name in turns}
    gc.collect()
    gc.freeze()  # Or whoever triggers a collection pays for the objects of all the others.
    for _ in range(rounds + 1):
        for name, turn in turns.items():
            time.sleep(0.02)  # lets the spinning threads of the last contestant go to sleep
            with _threads_for(name):
                wall, cpu = time.perf_counter(), time.process_time()
                count = turn()
                wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            seen[name].append((1e6 * wall / count, 1e6 * cpu / count))
            tidy()
    gc.unfreeze()
    return medians(seen)


def repeated(call: Callable[[], Any], seconds: float = 0.15) -> Callable[[], int]:
    def turn() -> int:
        count, end = 0, time.perf_counter() + seconds
        while not count or time.perf_counter() < end:
            _batch = call()  # Held until the next one exists, as in a training loop.
            count += 1
        return count

    return turn


def compare(calls: Mapping[str, Callable[[], Any]], rounds: int = 15) -> Times:
    return in_turns({name: repeated(call) for name, call in calls.items()}, rounds)
