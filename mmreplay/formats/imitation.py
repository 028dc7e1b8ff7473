"""``imitation``: the rollouts of the imitation library, as an ``.npz`` file or, since version 1, a folder of Arrow."""

import json
import zipfile
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import ArgumentError, FieldError
from mmreplay.formats.common import arrow, columns, npy, values
from mmreplay.formats.common.columns import Column
from mmreplay.formats.common.episodic import Episodes
from mmreplay.formats.common.source import EPISODES, ImportStream, Job
from mmreplay.values.wording import counted

STATE, FEATURES = "state.json", "dataset_info.json"


def is_own(keys: Collection[str]) -> bool:
    return {"obs", "acts", "indices", "terminal"} <= set(keys)


def _with_flag(arrays: dict[str, Column], terminal: Any) -> dict[str, Column]:
    steps = arrays["acts"].shape[0]
    return arrays | {"terminal": (np.arange(steps) == steps - 1) & bool(terminal)}


def _read_archive(path: Path, job: Job) -> ImportStream:
    archive = job.cleanup.enter_context(zipfile.ZipFile(path))
    arrays, meta = values.split(npy.members(archive, job.cleanup), job)
    job.leave_out(npy.others(archive), "not arrays")
    steps, terminal = arrays["acts"].shape[0], columns.flags(arrays.pop("terminal"), "terminal")
    edges = [0, *arrays.pop("indices")[:].astype(int).tolist(), steps]
    if len(edges) != len(terminal) + 1 or sorted(edges) != edges:
        raise ArgumentError(
            f"indices must rise to below {steps:,}, with one value fewer than terminal's {len(terminal):,}"
        )
    rows = {key: steps + len(terminal) * (key.split("/")[0] == "obs") for key in arrays}
    for key in [key for key, column in arrays.items() if column.shape[0] != rows[key]]:
        if key.split("/")[0] in ("obs", "rews"):
            raise FieldError(f"{key} has {counted(arrays[key].shape[0], 'row')}, expected {rows[key]:,}")
        job.leave_out([key], "not numbers or text with a row for each step")
        del arrays[key]
    job.route(["indices"], EPISODES)

    def opener(name: str, _: object) -> dict[str, Column]:
        number = int(name.split()[1])
        start, stop = edges[number : number + 2]
        shifts = {key: (0, 0) if rows[key] == steps else (number, number + 1) for key in arrays}
        parts = {key: columns.part(arrays[key], start + a, stop + b) for key, (a, b) in shifts.items()}
        return _with_flag(parts, terminal[number])

    return Episodes([f"episode {number}" for number in range(len(terminal))], opener, job, None, "final obs").source(
        meta
    )


def _read_folder(path: Path, job: Job) -> ImportStream:
    """It has a row for each episode, whose cells are lists."""
    files = (path / Path(entry["filename"]).name for entry in json.loads((path / STATE).read_bytes())["_data_files"])
    library, maps = arrow.library(), list(map(arrow.mapped, files))
    table = library.concat_tables(library.ipc.open_stream(buffer).read_all() for buffer, _ in maps)
    keys = [key for key in ("obs", "acts", "rews") if key in table.column_names]
    job.leave_out(sorted(set(table.column_names) - {*keys, "terminal"}), "pickled, or not part of a rollout")

    def rows(cell: Any, key: str, start: int, stop: int) -> np.ndarray:
        for _, forget in maps:
            forget()
        return arrow.to_numpy(cell.slice(start, stop - start), key)

    def opener(name: str, _: object) -> dict[str, Column]:
        number, arrays = int(name.split()[1]), dict[str, Column]()
        for key in keys:
            first = rows(cell := table[key][number].values, key, 0, 1)
            arrays[key] = columns.Lazy((len(cell), *first.shape[1:]), first.dtype, partial(rows, cell, key))
        return _with_flag(arrays, table["terminal"][number].as_py())

    return Episodes([f"episode {number}" for number in range(len(table))], opener, job, None, "final obs").source({})


def read(path: Path, job: Job) -> ImportStream:
    return _read_folder(path, job) if path.is_dir() else _read_archive(path, job)
