"""The formats by name, and how to tell them: a source by its contents, and an output by its suffix."""

import os
import re
import zipfile
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from mmreplay.errors import ArgumentError
from mmreplay.formats import (
    aloha,
    d3rlpy,
    diffusion_policy,
    dopamine,
    dreamerv3,
    episode_npz,
    frame_deque,
    html,
    imitation,
    lerobot,
    maniskill,
    minari,
    tianshou,
)
from mmreplay.formats.common import hdf5, record, zarr_groups

# Each is the module of that name, with a ``read``, a ``write`` or both.
_NAMES = """npz zarr d4rl minari episode-npz diffusion-policy npy-dir lerobot csv parquet
    robomimic dopamine sb3 frame-deque aloha maniskill dreamerv3 d3rlpy tianshou imitation gif dreamerv2 mp4 html"""
_FORMATS = {name: import_module(f"mmreplay.formats.{name.replace('-', '_')}") for name in _NAMES.split()}
READERS = {name: module for name, module in _FORMATS.items() if hasattr(module, "read")}
WRITERS = {name: module for name, module in _FORMATS.items() if hasattr(module, "write")}
_SUFFIXES = {".npz": "npz", ".zarr": "zarr", ".hdf5": "d4rl", ".h5": "d4rl", ".gif": "gif", ".zip": "diffusion-policy"}
_SUFFIXES |= {".csv": "csv", ".parquet": "parquet", ".mp4": "mp4", ".html": "html", ".htm": "html"}
_TEXT_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
_GROUPS = {
    "episode_[0-9]+": "minari",
    maniskill.GROUP.pattern: "maniskill",
    "data": "robomimic",
    tianshou.DATA: "tianshou",
}
_POINTER, _POINTER_BYTES = b"version https://git-lfs", 1024


def by_suffix(path: Path) -> str:
    if (name := _SUFFIXES.get(path.suffix.lower())) is None:
        raise ArgumentError(
            f"the name {path.name!r} does not tell the format. End it in {', '.join(_SUFFIXES)}, "
            f"or pass --format: {', '.join(WRITERS)}"
        )
    return name


def _zarr(path: Path) -> str:
    with ExitStack() as cleanup:
        return "diffusion-policy" if diffusion_policy.ENDS in zarr_groups.open_group(path, cleanup) else "zarr"


def _archive(path: Path) -> str | None:
    with zipfile.ZipFile(path) as archive:
        names, is_export = archive.namelist(), record.parse(archive.comment) is not None
    if zarr_groups.top_of(names) is not None:
        return _zarr(path)
    if any(name.endswith(".npy") for name in names):
        if is_export or imitation.is_own([name.removesuffix(".npy") for name in names]):
            return "npz" if is_export else "imitation"
        return "dreamerv3" if dreamerv3.is_chunk(path) else "episode-npz" if episode_npz.is_episode(path) else "npz"
    if "xl/workbook.xml" in names or "content.xml" in names:
        raise ArgumentError(f'{path} is a spreadsheet. Save it as "CSV UTF-8", and import that')
    if "_stable_baselines3_version" in names:
        raise ArgumentError(f"{path} is a Stable-Baselines3 model, which has no steps. Use model.save_replay_buffer")
    return None


def _folder(path: Path) -> str | None:
    names = [entry.name for entry in path.iterdir()]
    if any(name in zarr_groups.MARKERS for name in names):
        return _zarr(path)
    if (path / lerobot.INFO).is_file():
        return "lerobot"
    if "meta_data" in names:
        raise ArgumentError(f"{path} looks like a LeRobot dataset of version 1. Convert it with LeRobot first")
    if imitation.STATE in names and imitation.FEATURES in names:
        return "imitation"
    if aloha.files_of(path):
        return "aloha"
    if minari.DATA in names or any((path / "data" / name).is_file() for name in (minari.DATA, minari.METADATA)):
        return "minari"
    if any(map(dopamine.FILE.fullmatch, names)):
        return "dopamine"
    if record.SIDECAR in names:
        return "episode-npz" if episode_npz.files_of(path) else "npy-dir"
    if frame_deque.saves_in(path):
        return "frame-deque"
    if files := episode_npz.files_of(path):
        if (name := _archive(files[0])) not in ("episode-npz", "dreamerv3"):
            raise ArgumentError(
                f"{files[0]} does not look like one episode, with a discount and a dummy first row. If it is one, "
                f"whose row t + 1 has the action of step t, pass --format episode-npz. {episode_npz.OTHER_LAYOUTS}"
            )
        return name
    return "npy-dir" if any(name.endswith(".npy") for name in names) else None


def _hdf5(root: Any) -> str:
    if record.KEY in root.attrs:
        return "d4rl"
    for pattern, format in _GROUPS.items():
        if any(re.fullmatch(pattern, name) and hasattr(root.get(name), "keys") for name in root):
            return format
    return "d3rlpy" if d3rlpy.is_own(root) else "aloha" if aloha.is_episode(root) else "d4rl"


def _file(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(8)
    if head.startswith(b"PK"):
        return _archive(path)
    if head.startswith(b"\x89HDF") or (head and path.suffix.lower() in (".hdf5", ".h5")):
        with hdf5.open_file(path) as root:
            return _hdf5(root)
    if head.startswith(b"PAR1"):
        return "parquet"
    if path.name.lower().endswith(_TEXT_SUFFIXES) or record.companion(path).is_file():
        return "csv" if head else None
    if head.startswith(b"\x93NUMPY"):
        if path.name == frame_deque.MEMORY:
            return "frame-deque"
        raise ArgumentError(f"{path} is a single array. Import the folder that has an .npy file for each field")
    if dopamine.FILE.fullmatch(path.name):
        return "dopamine"
    if head[4:] == b"ftyp" or head == html.START:
        return "html" if head == html.START else "mp4"
    return "sb3" if head.startswith(b"\x80") else "gif" if head.startswith(b"GIF8") else None


def detect(path: Path) -> str:
    if (name := _folder(path) if path.is_dir() else _file(path)) is None:
        empty = not any(path.iterdir()) if path.is_dir() else not path.stat().st_size
        problem = "is empty" if empty else f"is in none of the formats that can be imported: {', '.join(READERS)}"
        raise ArgumentError(f"{path} {problem}")
    return name


def pointer_in(path: Path) -> Path | None:
    """A file at or below this path in whose place Git LFS has left a pointer."""
    folders = ((parent, names) for parent, _, names in os.walk(path) if ".git" not in Path(parent).parts)
    for file in (Path(parent, name) for parent, names in folders for name in names) if path.is_dir() else [path]:
        with suppress(OSError):
            if file.is_file() and file.stat().st_size < _POINTER_BYTES and file.read_bytes().startswith(_POINTER):
                return file
    return None
