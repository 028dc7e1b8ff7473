"""``episode-npz``: an ``.npz`` file for each episode, with T + 1 rows, as DrQ-v2, ExORL and DreamerV2 write them."""

import zipfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from mmreplay.errors import ArgumentError
from mmreplay.formats.common import columns, naming, npy, record
from mmreplay.formats.common.columns import Column
from mmreplay.formats.common.episodic import Episodes
from mmreplay.formats.common.selection import Selection
from mmreplay.formats.common.source import Job, Source, by_number

_HEADS = {
    "obs": "observation",
    "action": "action",
    "reward": "reward",
    "terminated": "is_terminal",
    "truncated": "truncated",
}
_DISCOUNT = "discount"
record_of = record.read_sidecar


def files_of(folder: Path) -> list[Path]:
    files = (file for file in folder.iterdir() if file.suffix.lower() == ".npz" and not file.name.startswith("."))
    return sorted(files, key=lambda file: by_number(file.name))


def _arrays(file: Path, cleanup: ExitStack) -> dict[str, Column]:
    try:
        arrays = npy.members(cleanup.enter_context(zipfile.ZipFile(file)), cleanup)
    except zipfile.BadZipFile as error:
        raise ValueError(f"{file.name}: {error}") from error
    return {_DISCOUNT if key.lower() == _DISCOUNT else key: column for key, column in arrays.items()}


def is_episode(file: Path) -> bool:
    """Whether an archive is one episode with a dummy first row, rather than flat steps."""
    with ExitStack() as cleanup:
        arrays = {key.lower(): column for key, column in _arrays(file, cleanup).items() if column.shape}
        roles = {naming.role_of(key): column for key, column in arrays.items() if key != "is_last"}
        if roles.keys() & {"next_obs", "done", "not_done"} or not (_DISCOUNT in arrays or "is_last" in arrays):
            return False
        roles = {role: column for role, column in roles.items() if columns.is_numeric(column)}
        dummies = [roles[role][:1] for role in ("action", "reward") if role in roles]
        inner = [roles[role][1:-1] for role in ("first", "terminated", "truncated") if role in roles]
        return bool(dummies) and not any(values.any() for values in (*dummies, *inner))


def _has_fractions(file: Path) -> bool:
    with ExitStack() as cleanup:
        discount = _arrays(file, cleanup).get(_DISCOUNT)
        return discount is not None and not np.isin(discount[1:], (0, 1)).all()


def read(path: Path, job: Job) -> Source:
    folder, files = (path, files_of(path)) if path.is_dir() else (path.parent, [path])
    about = record_of(folder)
    keep_discount = about is not None or _DISCOUNT in job.rename or any(map(_has_fractions, files))

    def opener(name: str, cleanup: ExitStack) -> dict[str, Column]:
        arrays = _arrays(folder / name, cleanup)
        if about is None and any(naming.role_of(key) == "next_obs" for key in arrays):
            raise ArgumentError(
                f"{name} has next observations, so it holds flat steps. Import each file, with --append"
            )
        if about is None and _DISCOUNT in arrays:
            discount = arrays[_DISCOUNT][:]
            arrays[_DISCOUNT] = discount = discount.reshape(-1) if discount.size == len(discount) else discount
            if not any(naming.role_of(key) == "terminated" for key in arrays):
                arrays["is_terminal"] = discount == 0
            if not keep_discount:
                del arrays[_DISCOUNT]
        return arrays

    names = [file.name for file in files]
    return Episodes(names, opener, job, about, longer=True, rest_is_obs=True, unguessed=[_DISCOUNT]).source({})


def write(path: Path, selection: Selection) -> None:
    if not selection.has("obs"):
        raise ArgumentError("an episode file needs observations. Add obs to --fields")
    missing = [name for name in ("action", "reward") if not selection.has(name)]
    path.mkdir()
    for number, arrays in enumerate(selection.by_episode(_HEADS)):
        steps = len(selection.episodes[number])
        arrays |= {name: columns.zeros(steps + 1, (), np.float32) for name in missing}
        if not selection.has(_DISCOUNT):
            ended = arrays["is_terminal"][:] if "is_terminal" in arrays else np.zeros(steps + 1, bool)
            arrays[_DISCOUNT] = (~ended).astype(np.float32)
        for key in ("reward", _DISCOUNT):
            if key in arrays and len(arrays[key].shape) == 1:
                arrays[key] = columns.recast(arrays[key], (1,))
        npy.write_npz(path / f"episode_{number:06d}_{steps}.npz", arrays)
    for name in missing:
        selection.fill(name, name)
    if not selection.has(_DISCOUNT):
        selection.record.fillers.append(_DISCOUNT)
    selection.record.write_sidecar(path)
