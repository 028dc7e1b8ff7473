"""Zarr groups, in a folder or a zip file, as dicts of columns."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mmreplay.errors import ArgumentError
from mmreplay.formats.common import columns, record
from mmreplay.formats.common.columns import Column

MARKERS = (".zgroup", "zarr.json")
_CHUNK_BYTES = 2 << 20


def top_of(names: list[str]) -> str | None:
    """Where the root group lies among the names of a zip file, which may have been made of the folder around it."""
    tops = [name.rpartition("/")[0] for name in names if name.rpartition("/")[2] in MARKERS]
    return min(tops, key=len, default=None)


def open_group(path: Path, cleanup: ExitStack) -> Any:
    import zarr

    if path.is_dir():
        return zarr.open_group(zarr.storage.LocalStore(path, read_only=True), mode="r")
    with zipfile.ZipFile(path) as archive:
        top = top_of(archive.namelist())
    store = cleanup.enter_context(zarr.storage.ZipStore(path, mode="r"))
    return zarr.open_group(store, mode="r", path=top or None)


def record_of(group: Any) -> record.Record | None:
    return record.parse(json.dumps(dict(group.attrs)))


def column(array: Any) -> Column:
    description = array.metadata.to_dict()
    codecs = [description.get(name) for name in ("compressor", "filters", "codecs")]
    if "pickle" in repr(codecs).lower():
        raise ArgumentError(f"{array.path} is encoded with pickle, and decoding it would run code")
    return columns.buffered(array, array.chunks[0]) if array.shape else np.asarray(array[...])


def arrays(group: Any) -> dict[str, Column]:
    members = sorted(group.members(max_depth=None), key=lambda member: member[0])
    return {key: column(item) for key, item in members if hasattr(item, "shape")}


@contextmanager
def creating(path: Path, version: Literal[2, 3], zipped: bool, stamp: record.Record) -> Iterator[Any]:
    """A new group, which is given the record once the block has filled it."""
    import zarr

    folder = path.with_name(f"{path.name}.unzipped") if zipped else path
    group = zarr.create_group(zarr.storage.LocalStore(folder), zarr_format=version)
    yield group
    stamp.listing = None if zipped else record.listing(folder)
    group.update_attributes(json.loads(stamp.text()))
    if zipped:
        with zipfile.ZipFile(path, "x") as archive:
            for file in sorted(file for file in folder.rglob("*") if file.is_file()):
                archive.write(file, file.relative_to(folder))
                file.unlink()


def write(group: Any, contents: Mapping[str, Column]) -> None:
    for key, source in contents.items():
        width = max(1, columns.row_bytes(source))
        rows = min(source.shape[0], max(1, _CHUNK_BYTES // width))
        chunks = (rows, *(max(1, size) for size in source.shape[1:]))
        array = group.create_array(
            key, shape=source.shape, dtype=source.dtype, chunks=chunks, config={"write_empty_chunks": True}
        )
        step = rows * max(1, columns.PIECE_BYTES // (rows * width))
        for start in range(0, source.shape[0], step):
            array[start : start + step] = source[start : start + step]
