"""``npy-dir``: a folder with an ``.npy`` file for each field, and a ring's counters in ``scaller.npy``."""

from pathlib import Path

import numpy as np

from mmreplay.errors import ArgumentError
from mmreplay.formats.common import columns, flat, npy, record, rings, values
from mmreplay.formats.common.columns import Column
from mmreplay.formats.common.selection import Selection
from mmreplay.formats.common.source import ImportStream, Job, other_files

_COUNTERS = "scaller"
_HEADS = {"obs": "state", "next_obs": "next_state", "terminated": "dead"}
record_of = record.read_sidecar


def _ring(counters: Column) -> list[rings.SavedRing]:
    numbers = counters[:].ravel().tolist()
    if len(numbers) < 3 or not 0 <= min(numbers[1:3]) <= max(numbers[1:3]) <= numbers[0]:
        raise ArgumentError(
            f"{_COUNTERS}.npy: got {numbers[:8]}, expected [max_size, ptr, size], with max_size largest"
        )
    most, cursor, size = map(int, numbers[:3])
    return [rings.SavedRing(cursor if size == most else 0, size)]


def read(path: Path, job: Job) -> ImportStream:
    if not path.is_dir():
        raise ArgumentError(f"{path} is not a folder")
    files = {file.relative_to(path).as_posix().removesuffix(".npy"): file for file in sorted(path.rglob("*.npy"))}
    found = {key: npy.read(file.open("rb"), job.cleanup) for key, file in files.items() if file.name[0] != "."}
    counters = {key: found.pop(key) for key in list(found) if key.lower() == _COUNTERS}
    job.route(counters, "(rows in use)")
    job.leave_out(other_files(path, files.values()), "not arrays")
    arrays, meta = values.split(found, job)
    return flat.read(arrays, job, record_of(path), meta, ring_list=next(map(_ring, counters.values()), None))


def write(path: Path, selection: Selection) -> None:
    arrays, rows = selection.flat(_HEADS, reserved=[_COUNTERS]), len(selection.ids)
    for key, name in (("action", "action"), ("reward", "reward"), ("dead", "terminated")):
        if not selection.has(name):
            arrays[key] = selection.fill(key, name)
        if key in arrays and len(arrays[key].shape) == 1:
            arrays[key] = columns.recast(arrays[key], (1,), np.dtype(np.float32) if key == "dead" else None)
    if not selection.has("next_obs"):
        selection.notes.append("There is no next_obs to export, so there is no next_state.npy")
    arrays[_COUNTERS] = np.array([rows, 0, rows, selection.has("terminated")], np.uint32)
    for key, column in arrays.items():
        (path / key).parent.mkdir(parents=True, exist_ok=True)
        with (path / f"{key}.npy").open("xb") as file:
            npy.write(file, column)
    selection.record.write_sidecar(path)
