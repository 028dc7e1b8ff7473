"""This code against an earlier commit's, in turns in one process. Its figures are not published."""

from __future__ import annotations

import importlib
import io
import os
import re
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

import mmreplay
from benchmarks.editing import MILLION, filled
from benchmarks.results import Figure
from benchmarks.runner import BASELINE
from benchmarks.timing import in_turns, repeated, warm
from benchmarks.workloads import MS_PACMAN, VECTOR, Steps, Workload

# It is given a buffer, and an endless supply of steps for that.
Call = Callable[[Any, Iterator[Steps]], Any]

_PRIORITIES = np.random.default_rng(0).random(256)
_TARGET = 1.05


def _add(buffer: Any, steps: Iterator[Steps], count: int = 100) -> None:
    for step in islice(steps, count):
        buffer.add(*step)


def _dqn(buffer: Any, steps: Iterator[Steps]) -> Any:
    _add(buffer, steps, 4)
    return buffer.sample(32)


# By the workload and the store's alpha.
_CALLS: dict[tuple[Workload, float | None], dict[str, Call]] = {
    (MS_PACMAN, None): {
        "`sample(32)`": lambda buffer, _: buffer.sample(32),
        "`sample(256)`": lambda buffer, _: buffer.sample(256),
        "DQN loop": _dqn,
        "`add`": _add,
    },
    (VECTOR, None): {
        "`sample(32)`": lambda buffer, _: buffer.sample(32),
        "`sample(256)`": lambda buffer, _: buffer.sample(256),
        "`sample(256, n_step=3)`": lambda buffer, _: buffer.sample(256, n_step=3, gamma=0.99),
        "16 sequences of 64": lambda buffer, _: buffer.sample_sequences(16, 64),
        "`add`": _add,
    },
    (VECTOR, 0.6): {
        "prioritized `sample(256)` and update": lambda buffer, _: buffer.update_priorities(
            buffer.sample(256).ids, _PRIORITIES
        ),
    },
}


def _earlier_version(commit: str, scratch: Path) -> Any:
    """The package as of a commit, built in the scratch folder under another name."""
    project = Path(__file__).parent.parent
    content = subprocess.run(["git", "archive", commit], cwd=project, capture_output=True, check=True).stdout
    source, built = scratch / "source", scratch / "built"
    with tarfile.open(fileobj=io.BytesIO(content)) as files:
        files.extractall(source, filter="data")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", built, source], check=True)
    package = (built / "mmreplay").rename(built / "earlier")
    for file in package.rglob("*.py"):
        file.write_text(re.sub(r"\b(from|import) mmreplay\b", r"\1 earlier", file.read_text()))
    sys.path.append(os.fspath(built))
    assert any(package.rglob("_native*.so")), "the earlier version was built without its kernel"
    return importlib.import_module("earlier")


def baseline(scratch: Path) -> Iterator[Figure]:
    commit = os.environ[BASELINE]
    libraries = {"now": mmreplay, "earlier": _earlier_version(commit, scratch)}
    for number, ((workload, alpha), calls) in enumerate(_CALLS.items()):
        capacity = MILLION if workload is VECTOR else 200_000
        steps = [episode.rows(i) for episode in workload.episodes(5000) for i in range(len(episode.obs))]
        buffers = {}
        for name, library in libraries.items():
            buffers[name] = filled(workload, scratch / f"{name}{number}", capacity, library, alpha=alpha)
            warm(buffers[name])
        for title, call in calls.items():
            turns = {name: repeated(partial(call, buffer, cycle(steps)), 0.1) for name, buffer in buffers.items()}
            times = in_turns(turns, 45)
            ratio = times["now"]["wall"] / times["earlier"]["wall"]
            yield Figure(f"{workload.title} {title}, over {commit}", ratio, "×", _TARGET)
        for buffer in buffers.values():
            buffer.close()


SUITES = {"baseline": baseline}
