"""HDF5 groups as dicts of columns."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay import checks
from mmreplay.formats.common import columns
from mmreplay.formats.common.columns import Column

_CHUNK_BYTES = 1 << 20
_SMALLEST_COMPRESSED = 16 << 10


def open_file(path: Path, mode: str = "r") -> Any:
    return checks.require("h5py", "hdf5").File(path, mode)


def datasets(group: Any) -> dict[str, Any]:
    """Every dataset below a group, by key. Links to other files are not followed."""
    found = {}

    def visit(key: str, item: Any) -> None:
        if getattr(item, "shape", None) is not None:
            found[key] = item

    group.visititems(visit)
    return found


def column(dataset: Any) -> Column:
    if not dataset.shape:
        return np.asarray(dataset[()])
    return columns.buffered(dataset, dataset.chunks[0] if dataset.chunks else 1)


def arrays(group: Any) -> dict[str, Column]:
    return {key: column(dataset) for key, dataset in datasets(group).items()}


def write(group: Any, contents: Mapping[str, Column]) -> None:
    for key, source in contents.items():
        rows, width, options = source.shape[0], columns.row_bytes(source), {}
        if rows * width >= _SMALLEST_COMPRESSED:
            chunks = (min(rows, max(1, _CHUNK_BYTES // width)), *source.shape[1:])
            options = {"chunks": chunks, "compression": "gzip", "compression_opts": 1}
        dataset = group.create_dataset(key, source.shape, source.dtype, **options)
        for start, values in columns.pieces(source):
            dataset[start : start + len(values)] = values
