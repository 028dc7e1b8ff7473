"""``d3rlpy``: an HDF5 file with arrays for each episode, ``observations_0`` and so on. Version 1 has flat ones."""

import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import FieldError
from mmreplay.formats import d4rl
from mmreplay.formats.common import columns, flat, hdf5, values
from mmreplay.formats.common.columns import Column
from mmreplay.formats.common.source import ImportStream, Job
from mmreplay.values.wording import counted

_ARRAY = re.compile(r"(.+?)_([0-9]+)(?:_([0-9]+))?")  # a tuple's parts have a second number
_OBS = "observations"


def is_own(file: Any) -> bool:
    return {"columns", "num_episodes"} <= set(file) or "episode_terminals" in file or f"{_OBS}_0" in file


def read(path: Path, job: Job) -> ImportStream:
    file = job.cleanup.enter_context(hdf5.open_file(path))
    if _OBS in file:
        return d4rl.read(path, job)
    names: dict[str, dict[int, str]] = {}  # by key, then by episode
    for match in filter(None, map(_ARRAY.fullmatch, file)):
        names.setdefault(f"{match[1]}/_index_{match[3]}" if match[3] else match[1], {})[int(match[2])] = match[0]
    others = {name: hdf5.column(file[name]) for name in file if not _ARRAY.fullmatch(name) and name != "columns"}
    count = int(np.asarray(others.pop("num_episodes", max(map(len, names.values()), default=0))))
    job.leave_out([name for name, column in others.items() if column.shape], "not among the episodes")
    meta = values.as_meta({**file.attrs, **{name: c for name, c in others.items() if not c.shape}}, job)
    for key, found in names.items():
        if odd := found.keys() ^ set(range(count)):
            raise FieldError(f"{key}_{min(odd)} is missing or one too many: there are {counted(count, 'episode')}")
    if not (observed := next((key for key in names if key.startswith(_OBS)), None)):
        raise KeyError(f"{_OBS}_0")
    lengths = [file[names[observed][number]].shape[0] for number in range(count)]

    def open_part(key: str, like: Column, number: int, _: ExitStack) -> Column:
        column, expected = hdf5.column(file[names[key][number]]), (lengths[number], *like.shape[1:])
        if column.shape != expected or not np.can_cast(column.dtype, like.dtype):
            raise FieldError(f"{names[key][number]} is {column.dtype} {column.shape}, expected {like.dtype} {expected}")
        return columns.recast(column, like.shape[1:], like.dtype)

    arrays, ends = dict[str, Column](), np.cumsum(lengths)
    for key, found in names.items():
        if (like := hdf5.column(file[found[0]])).shape:
            arrays[key] = columns.chained(lengths, like, partial(open_part, key, like), job.cleanup)
        elif key == "terminated":
            ended = np.array([file[found[number]][()] for number in range(count)], bool)
            arrays[key], arrays["truncated"] = (np.isin(np.arange(ends[-1]), ends[e] - 1) for e in (ended, ~ended))
        else:
            job.leave_out([key], "a single value for each episode")
    return flat.read(arrays, job, None, meta, successors=True, ends=ends)
