"""``minari``: a Minari dataset in its HDF5 form, with a group for each episode."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay import checks, trees
from mmreplay.errors import ArgumentError
from mmreplay.formats.common import columns, flat, hdf5, record
from mmreplay.formats.common.columns import Column, Lazy
from mmreplay.formats.common.episodic import Episodes
from mmreplay.formats.common.selection import Selection
from mmreplay.formats.common.source import Job, Source, by_number

DATA, METADATA = "main_data.hdf5", "metadata.json"
_VERSION = "0.5.4"
_HEADS = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
}
_KEPT = ("dataset_id", "env_spec", "algorithm_name", "description", "author", "ref_min_score", "ref_max_score")
_JPEG = b"\xff\xd8\xff\xe0\x00\x10JFIF"


def _metadata(folder: Path) -> dict[str, Any]:
    return json.loads((folder / METADATA).read_bytes()) if (folder / METADATA).is_file() else {}


def _decoded(dataset: Any) -> Column:
    """Minari keeps an image as a row of JPEG bytes, unless it was told not to."""
    ragged = dataset.ndim == 1 and (dataset.dtype.metadata or {}).get("vlen") == np.uint8
    holds_bytes = ragged or (dataset.ndim == 2 and dataset.dtype == np.uint8)
    if not holds_bytes or not len(dataset) or not dataset[0].tobytes().startswith(_JPEG):
        return hdf5.column(dataset)
    pillow = checks.require("PIL.Image", "images")

    def decode(row: np.ndarray) -> np.ndarray:
        return np.asarray(pillow.open(io.BytesIO(row.tobytes()), formats=["JPEG"]))

    first = decode(dataset[0])
    return Lazy((len(dataset), *first.shape), first.dtype, lambda a, b: np.stack(list(map(decode, dataset[a:b]))))


def read(path: Path, job: Job) -> Source:
    folder = path.parent if path.is_file() else path / "data" if (path / "data").is_dir() else path
    metadata = _metadata(folder)
    if (kind := metadata.get("data_format", "hdf5")) != "hdf5":
        raise ArgumentError(f"{path} is a Minari dataset in the {kind!r} form, and only the 'hdf5' form can be read")
    file = job.cleanup.enter_context(
        hdf5.open_file(path if path.is_file() and path.name != METADATA else folder / DATA)
    )
    names = sorted((name for name in file if name.startswith("episode_")), key=by_number)

    def opener(name: str, _: object) -> dict[str, Column]:
        return {key: _decoded(dataset) for key, dataset in hdf5.datasets(file[name]).items()}

    about = record.parse(json.dumps(metadata))
    episodes = Episodes(names, opener, job, about, longer=True, own=_HEADS.values(), actions=False)
    return episodes.source(flat.as_meta({key: metadata[key] for key in _KEPT if key in metadata}))


def record_of(path: Path) -> record.Record | None:
    return record.parse(json.dumps(_metadata(path / "data")))


def _space(node: Any) -> dict[str, Any]:
    """Minari's description of the Gymnasium space that holds a column, or a dict of them."""
    if isinstance(node, Mapping):
        parts = [f"_index_{index}" for index in range(len(node))]
        if set(parts) == set(node):
            return {"type": "Tuple", "subspaces": [_space(node[part]) for part in parts]}
        return {"type": "Dict", "subspaces": {key: _space(child) for key, child in node.items()}}
    dtype, shape = node.dtype, node.shape[1:]
    if columns.is_text(node):
        if shape:
            raise ArgumentError("Minari has no space for an array of texts. Choose another format")
        texts = {text for _, values in columns.pieces(node) for text in values}
        letters = "".join(sorted(set().union(*texts)))
        return {"type": "Text", "max_length": max(1, *map(len, texts)), "min_length": 0, "charset": letters}
    if dtype.kind == "c":
        raise ArgumentError("Minari has no space for complex observations or actions. Choose another format")
    if dtype == np.int64 and not shape:
        bounds = np.array([(values.min(), values.max()) for _, values in columns.pieces(node)])
        start = min(0, int(bounds.min()))
        if (size := int(bounds.max()) - start + 1) < 2**62:
            return {"type": "Discrete", "dtype": "int64", "start": start, "n": size}
    limits: Any = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype).min, np.iinfo(dtype).max
    low, high = (np.full(shape, limit, dtype).tolist() for limit in limits)
    return {"type": "Box", "dtype": dtype.name, "shape": shape, "low": low, "high": high}


def _spaces(selection: Selection) -> dict[str, str]:
    found: dict[trees.Path, Column] = {}
    for key, entry in selection.record.fields.items():
        path = entry["path"]
        found[tuple(key.split("/"))] = column = selection.column(path)
        if path[0] == "obs" and (after := ("next_obs", *path[1:])) in selection.leaves:
            both = [(part, 0, len(selection.ids)) for part in (column, selection.column(after))]
            found[tuple(key.split("/"))] = columns.joined(both)
    tree = {"actions": columns.zeros(1, (), np.float32), **trees.build(found.items())}
    return {f"{name}_space": json.dumps(_space(tree[f"{name}s"])) for name in ("observation", "action")}


def write(path: Path, selection: Selection) -> None:
    if not selection.has("obs"):
        raise ArgumentError("a Minari dataset needs observations. Add obs to --fields")
    if any(leaf[0] == "reward" and len(leaf) > 1 for leaf in selection.leaves):
        raise ArgumentError("Minari cannot hold a dict of rewards. Leave reward out of --fields")
    missing = {key: name for name, key in _HEADS.items() if not selection.has(name)}

    def groups() -> Iterator[tuple[str, dict[str, int], dict[str, Column]]]:
        for number, arrays in enumerate(selection.by_episode(_HEADS, extras="infos", short=_HEADS)):
            steps = len(selection.episodes[number])
            for key in missing:
                arrays[key] = columns.zeros(steps, (), np.float32 if key in ("actions", "rewards") else bool)
            yield f"episode_{number}", {"id": number, "total_steps": steps}, arrays

    (path / "data").mkdir(parents=True)
    hdf5.write(path / "data" / DATA, groups())
    for key, name in missing.items():
        selection.fill(key, name)
    selection.record.listing = record.listing(path)
    name = re.sub(r"[^-\w]", "_", selection.name)
    metadata = {
        "dataset_id": name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0",
        "minari_version": _VERSION,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": len(selection.episodes),
        "total_steps": len(selection.ids),
        "dataset_size": round((path / "data" / DATA).stat().st_size / 1e6, 1),
        **_spaces(selection),
        **json.loads(selection.record.text()),
    }
    (path / "data" / METADATA).write_text(json.dumps(metadata))
