"""Writing a CSV file, and reading back exactly one that is still as it was written."""

import csv
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmreplay.errors import ArgumentError
from mmreplay.formats.common import columns, record, tables
from mmreplay.formats.common.columns import Column
from mmreplay.formats.common.selection import FIRST, Selection
from mmreplay.formats.common.source import Job
from mmreplay.formats.csv.layout import Layout, passes

_MOST_COLUMNS = 16_384  # as many as a spreadsheet has
_BLOCK_CELLS = 1 << 18
# An apostrophe in front makes a spreadsheet take a cell for text. The reader takes one off, and a space can hide none.
_NEEDS_GUARD = re.compile(r"['\s=+\-@＝＋－＠]")


def _guarded(text: str) -> str:
    return f"'{text}" if _NEEDS_GUARD.match(text) else text


def record_of(path: Path) -> record.Record | None:
    about = record.parse(file.read_bytes()) if (file := record.companion(path)).is_file() else None
    return about if about is not None and about.listing == record.checksum(path) else None


def _parsed(cells: Sequence[str], dtype: np.dtype) -> np.ndarray:
    if dtype.hasobject:
        return np.array([cell.removeprefix("'") for cell in cells], object)
    return np.fromiter(map({"b": "True".__eq__, "f": float}.get(dtype.kind, int), cells), dtype, len(cells))


def columns_of(path: Path, about: record.Record, job: Job) -> dict[str, Column]:
    kinds = {key: (tuple(entry["shape"]), entry["dtype"]) for key, entry in about.fields.items()}
    kinds = {tables.EPISODE: ((), "int64"), **kinds, FIRST: ((), "bool")}
    dtypes = {key: columns.TEXT if name == "text" else np.dtype(name) for key, (_, name) in kinds.items()}
    spool, places, rows = tables.Spool(job.cleanup), {key: list[int]() for key in kinds}, 0
    width = sum(math.prod(shape) for shape, _ in kinds.values())
    for lines, block in Layout(path, ",", 1, [""] * width).blocks(*passes(path, 1, job)):
        remaining, rows = iter(block), rows + len(lines)
        for key, (shape, _) in kinds.items():
            parts = [_parsed(next(remaining), dtypes[key]) for _ in range(math.prod(shape))]
            places[key].append(spool.put(np.stack(parts, 1).reshape(len(lines), *shape)))
    return {key: spool.column((rows, *shape), dtypes[key], places[key]) for key, (shape, _) in kinds.items()}


def _cells(values: np.ndarray) -> list[list[str]]:
    rows = values.reshape(len(values), -1)
    return [list(map(_guarded, row)) for row in rows] if values.dtype.hasobject else rows.astype(str).tolist()


def write(path: Path, selection: Selection) -> None:
    arrays = tables.of_selection(selection, "CSV")
    widths = {key: math.prod(column.shape[1:]) for key, column in arrays.items()}
    if (width := sum(widths.values())) > _MOST_COLUMNS:
        raise ArgumentError(
            f"the table would have {width:,} columns, and a spreadsheet has {_MOST_COLUMNS:,}. "
            f"Leave {max(widths, key=widths.__getitem__)} out of --fields, or export to Parquet"
        )
    names = ("_".join(map(str, (key, *at))) for key, column in arrays.items() for at in np.ndindex(*column.shape[1:]))
    with path.open("x", encoding="utf-8", newline="") as file:
        writer, size = csv.writer(file), max(1, _BLOCK_CELLS // width)
        writer.writerow(map(_guarded, names))
        for start in range(0, len(selection.ids), size):
            parts = (_cells(column[start : start + size]) for column in arrays.values())
            writer.writerows([cell for part in row for cell in part] for row in zip(*parts, strict=True))
    selection.record.listing = record.checksum(path)
    record.companion(path).write_text(selection.record.text())
