"""HDF5 groups as dicts of columns."""

import io
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay import checks
from mmreplay.formats.common import columns
from mmreplay.formats.common.columns import Column

_CHUNK_BYTES = 1 << 20
_SMALLEST_COMPRESSED = 16 << 10


def open_file(path: Path) -> Any:
    return checks.require("h5py", "hdf5").File(path, "r")


def datasets(group: Any) -> dict[str, Any]:
    """Every dataset below a group, by key. Links to other files are not followed."""
    found: dict[str, Any] = {}
    group.visititems(found.__setitem__)
    return {key: item for key, item in found.items() if getattr(item, "shape", None) is not None}


def column(dataset: Any) -> Column:
    if not dataset.shape:
        return np.asarray(dataset[()])
    source = dataset
    if columns.is_text(dataset):  # h5py would give bytes.
        source = columns.Lazy(dataset.shape, columns.TEXT, lambda start, stop: dataset.asstr()[start:stop])
    return columns.buffered(source, dataset.chunks[0] if dataset.chunks else 1)


def arrays(group: Any) -> dict[str, Column]:
    return {key: column(dataset) for key, dataset in datasets(group).items()}


class _Sink(io.FileIO):
    """Keeps a failed write from HDF5, which can crash the process when it closes a file after one."""

    error: BaseException | None = None

    def write(self, data: Any) -> int:
        whole = rest = memoryview(data).cast("B")
        try:
            while rest and self.error is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0

    def check(self) -> None:
        if self.error is not None:
            raise self.error


def _write_group(group: Any, contents: Mapping[str, Column], sink: _Sink) -> None:
    for key, source in contents.items():
        rows, width, options = source.shape[0], columns.row_bytes(source), {}
        if rows * width >= _SMALLEST_COMPRESSED:
            chunks = (min(rows, max(1, _CHUNK_BYTES // width)), *source.shape[1:])
            options = {"chunks": chunks, "compression": "gzip", "compression_opts": 1}
        dataset = group.create_dataset(key, source.shape, source.dtype, **options)
        for start, values in columns.pieces(source):
            sink.check()
            dataset[start : start + len(values)] = values


def write(path: Path, groups: Iterable[tuple[str, Mapping[str, Any], Mapping[str, Column]]]) -> None:
    """Create a file from the name, the attributes and the arrays of each group."""
    h5py = checks.require("h5py", "hdf5")

    def fill() -> None:
        with h5py.File(sink, "w") as file:
            for name, attributes, contents in groups:
                group = file.require_group(name)
                group.attrs.update(attributes)
                _write_group(group, contents, sink)

    # On a thread of its own, because to HDF5 a Ctrl-C that landed in the sink would be a failed write too.
    with _Sink(path, "x+") as sink, ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(fill).result()
        except BaseException as error:
            sink.error = sink.error or error
    sink.check()
