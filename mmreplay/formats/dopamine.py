"""``dopamine``: the gzipped checkpoints of Dopamine's circular replay buffer, as in the DQN Replay dataset."""

import gzip
import re
from pathlib import Path
from typing import IO, NamedTuple, cast

import numpy as np

from mmreplay.errors import ArgumentError
from mmreplay.formats.common import columns, flat, naming, npy, pickles
from mmreplay.formats.common.columns import Column
from mmreplay.formats.common.source import ImportStream, Job

FILE = re.compile(r"(.+)_ckpt\.([0-9]+)\.gz")
_ARRAY = "$store$_"
_OWN = ("observation", "action", "reward", "terminal")
_USUAL_STACK = 4


class _Checkpoint(NamedTuple):
    arrays: dict[str, Column]
    added: int  # rows, since the run began
    rows: int
    stack: int
    ends: Column  # true where an episode was cut short


def _open(file: Path) -> IO[bytes]:
    return cast("IO[bytes]", gzip.open(file))


def _ends_by_zeros(arrays: dict[str, Column], added: int, padding: int) -> np.ndarray:
    """Flags the rows that are not terminal, but are followed by just the zeros that come before an episode."""
    rows = arrays["terminal"].shape[0]
    blank = np.ones(rows, bool)
    for column in arrays.values():
        for start, values in columns.pieces(column):
            blank[start : start + len(values)] &= ~values.reshape(len(values), -1).any(axis=1)
    order = np.arange(max(0, added - rows), added) % rows
    starts, stops = np.flatnonzero(np.diff(blank[order], prepend=False, append=False)).reshape(-1, 2).T
    ends = np.zeros(rows, bool)
    ends[order[starts[(starts > 0) & (stops - starts == padding) & (stops < len(order))] - 1]] = True
    return ends & (arrays["terminal"][:] == 0)


def _load(number: int, files: dict[str, Path], job: Job) -> _Checkpoint:
    for name in ("add_count", *(_ARRAY + name for name in _OWN)):
        if name not in files:
            raise ArgumentError(f"checkpoint {number} is incomplete: {name}_ckpt.{number}.gz is missing")

    def read(name: str) -> Column:
        return npy.read(_open(files[name]), job.cleanup, packed=True)

    def whole(name: str) -> np.ndarray:
        with _open(files[name]) as file:
            return np.load(file)

    arrays = {name.removeprefix(_ARRAY): read(name) for name in files if name.startswith(_ARRAY)}
    added, rows, stack = int(whole("add_count")), arrays["observation"].shape[0], _USUAL_STACK
    if "invalid_range" in files and added:
        # The rows that cannot be sampled: the update horizon before the cursor, and a stack from the cursor on.
        invalid = whole("invalid_range")
        stack = len(invalid) - (added - int(invalid[0])) % rows
        if stack < 1:
            raise ArgumentError(f"checkpoint {number}: invalid_range does not lie at the cursor that add_count gives")
    ends = np.zeros(rows, bool)
    if "episode_end_indices" in files:
        with _open(files["episode_end_indices"]) as file:
            ends[[int(row) for row in pickles.load(file)]] = True
    elif stack > 1:
        ends = _ends_by_zeros({key: read(_ARRAY + key) for key in _OWN}, added, stack - 1)
        if ends.any():
            job.notes.append(
                f"Checkpoint {number} does not say where episodes timed out. Found {ends.sum():,} such ends by the "
                f"{stack - 1} rows of zeros that follow each"
            )
    return _Checkpoint(arrays, added, rows, stack, ends)


def _runs(checkpoints: list[_Checkpoint]) -> list[list[tuple[_Checkpoint, int, int]]]:
    """Ranges of rows, oldest first, in runs with no gap. Rows that an earlier checkpoint had are not taken again."""
    runs: list[list[tuple[_Checkpoint, int, int]]] = []
    seen = 0
    for checkpoint in checkpoints:
        added, rows = checkpoint.added, checkpoint.rows
        start = max(0, added - rows)
        if runs and start <= seen < added:
            start = seen
        else:
            runs.append([])
        oldest, count, seen = start % rows, added - start, added
        runs[-1] += [(checkpoint, oldest, min(rows, oldest + count)), (checkpoint, 0, max(0, oldest + count - rows))]
    return runs


def _real(arrays: dict[str, Column], ended: np.ndarray, padding: int) -> np.ndarray:
    """Which rows are steps, and not the zeros before an episode. The ring may have overwritten some of the first."""
    real = np.ones(len(ended), bool)
    for distance in range(1, padding + 1):
        real[distance:] &= ~ended[:-distance]
    if ended[~real].any():
        raise ArgumentError(f"an episode is not preceded by the {padding} rows of zeros that Dopamine writes")
    head = [column[:padding] for column in arrays.values()]
    for row in range(min(padding, len(real))):
        if any(values[row].any() for values in head):
            break
        real[row] = False
    return real


def read(path: Path, job: Job) -> ImportStream:
    only = None if path.is_dir() else FILE.fullmatch(path.name)
    found: dict[int, dict[str, Path]] = {}
    for file in sorted((path if path.is_dir() else path.parent).iterdir()):
        if (match := FILE.fullmatch(file.name)) and (only is None or match[2] == only[2]):
            found.setdefault(int(match[2]), {})[match[1]] = file
    if not found:
        raise ArgumentError(f"{path} has no files named like {_ARRAY}observation_ckpt.0.gz")
    known = ("add_count", "invalid_range", "episode_end_indices")
    others = {name for files in found.values() for name in files if name not in known and not name.startswith(_ARRAY)}
    job.leave_out(sorted(others), "not among the steps' data")
    checkpoints = [_load(number, found[number], job) for number in sorted(found)]
    names = naming.resolve(checkpoints[0].arrays, job, None, own=_OWN)
    for checkpoint in checkpoints:
        flat.fit(names, checkpoint.arrays, job)
    steps, stack = flat.Successors(), checkpoints[0].stack
    for run in _runs(checkpoints):
        arrays = {key: columns.joined([(c.arrays[key], a, b) for c, a, b in run]) for key in checkpoints[0].arrays}
        terminated = columns.flags(arrays["terminal"], "terminal")
        cut = columns.joined([(checkpoint.ends, start, stop) for checkpoint, start, stop in run])[:]
        fields = {field: naming.tidy(field, key, arrays[key], None) for field, key in names.fields.items()}
        steps.add(fields, terminated, cut, _real(arrays, terminated | cut, stack - 1))
    job.notes += steps.notes()
    if stack > 1:
        job.notes.append(f"Observations are single frames: sample with history={stack} for stacks")
    return ImportStream(steps.steps, steps.pieces(), capacity=checkpoints[0].rows)
