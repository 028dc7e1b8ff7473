"""``robomimic``: an HDF5 file with a group for each demonstration, below ``data``."""

from pathlib import Path

from mmreplay.errors import ArgumentError
from mmreplay.formats.common import flat, hdf5
from mmreplay.formats.common.episodic import Episodes
from mmreplay.formats.common.source import Job, Source, by_number, listed

_OWN = ("obs", "next_obs", "actions", "rewards", "dones")


def read(path: Path, job: Job) -> Source:
    file = job.cleanup.enter_context(hdf5.open_file(path))
    if "data" not in file:
        raise ArgumentError(f"{path} has no group named data, where robomimic keeps its demonstrations")
    data = file["data"]
    demos = sorted((name for name in data if hasattr(data[name], "keys")), key=by_number)
    if others := [name for name in file if name != "data"]:
        job.notes.append(f"Left out {listed(others)}: not among the demonstrations")
    episodes = Episodes(demos, lambda name, _: hdf5.arrays(data[name]), job, None, longer=False, own=_OWN)
    return episodes.source(flat.as_meta(data.attrs))
