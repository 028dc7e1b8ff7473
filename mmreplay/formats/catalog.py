"""The formats by name, and how to tell them: a source by its contents, and an output by its suffix."""

import zipfile
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

from mmreplay.errors import ArgumentError
from mmreplay.formats import diffusion_policy, dopamine, episode_npz, frame_deque, minari
from mmreplay.formats.common import hdf5, record, zarr_groups

# Each is the module of that name, with a ``read``, a ``write`` or both.
_NAMES = "npz zarr d4rl minari episode-npz diffusion-policy npy-dir robomimic dopamine sb3 frame-deque gif"
_FORMATS = {name: import_module(f"mmreplay.formats.{name.replace('-', '_')}") for name in _NAMES.split()}
READERS = {name: module for name, module in _FORMATS.items() if hasattr(module, "read")}
WRITERS = {name: module for name, module in _FORMATS.items() if hasattr(module, "write")}
_SUFFIXES = {".npz": "npz", ".zarr": "zarr", ".hdf5": "d4rl", ".h5": "d4rl", ".gif": "gif", ".zip": "diffusion-policy"}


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
        return "episode-npz" if not is_export and episode_npz.is_episode(path) else "npz"
    if "_stable_baselines3_version" in names:
        raise ArgumentError(f"{path} is a Stable-Baselines3 model, which has no steps. Use model.save_replay_buffer")
    return None


def _folder(path: Path) -> str | None:
    names = [entry.name for entry in path.iterdir()]
    if any(name in zarr_groups.MARKERS for name in names):
        return _zarr(path)
    if minari.DATA in names or any((path / "data" / name).is_file() for name in (minari.DATA, minari.METADATA)):
        return "minari"
    if any(map(dopamine.FILE.fullmatch, names)):
        return "dopamine"
    if record.SIDECAR in names:
        return "episode-npz" if episode_npz.files_of(path) else "npy-dir"
    if frame_deque.saves_in(path):
        return "frame-deque"
    if files := episode_npz.files_of(path):
        if _archive(files[0]) != "episode-npz":
            raise ArgumentError(
                f"{files[0]} does not look like one episode, with a discount and a dummy first row. "
                "If it is one, pass --format episode-npz; if it holds flat steps, import each file, with --append"
            )
        return "episode-npz"
    return "npy-dir" if any(name.endswith(".npy") for name in names) else None


def _file(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(8)
    if head.startswith(b"PK"):
        return _archive(path)
    if head.startswith(b"\x89HDF") or (head and path.suffix.lower() in (".hdf5", ".h5")):
        with hdf5.open_file(path) as root:
            if hasattr(root.get("episode_0"), "keys"):
                return "minari"
            return "robomimic" if hasattr(root.get("data"), "keys") else "d4rl"
    if head.startswith(b"\x93NUMPY"):
        if path.name == frame_deque.MEMORY:
            return "frame-deque"
        raise ArgumentError(f"{path} is a single array. Import the folder that has an .npy file for each field")
    if dopamine.FILE.fullmatch(path.name):
        return "dopamine"
    return "sb3" if head.startswith(b"\x80") else "gif" if head.startswith(b"GIF8") else None


def detect(path: Path) -> str:
    if (name := _folder(path) if path.is_dir() else _file(path)) is None:
        empty = not any(path.iterdir()) if path.is_dir() else not path.stat().st_size
        problem = "is empty" if empty else f"is in none of the formats that can be imported: {', '.join(READERS)}"
        raise ArgumentError(f"{path} {problem}")
    return name
