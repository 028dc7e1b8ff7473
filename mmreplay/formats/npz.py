"""``npz``: flat arrays in one NumPy archive."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

from mmreplay.errors import ArgumentError
from mmreplay.formats.common import flat, npy, record
from mmreplay.formats.common.selection import Selection
from mmreplay.formats.common.source import Job, Source

_CURSORS = ("ptr", "pos", "idx", "cursor", "pointer")
_COMMENT_BYTES = 65_535


def _ring(values: dict[str, Any], rows: int) -> tuple[int, int] | None:
    """The oldest row and the number in use, if the archive was saved from a ring with its counters."""
    numbers = {key.lower(): int(value) for key, value in values.items() if isinstance(value, int | float)}
    name = next((name for name in _CURSORS if name in numbers), None)
    cursor, size = numbers.get(name or "", 0), numbers.get("size")
    if name is None and size is None:
        return None
    if size is None:
        if "full" not in numbers and 0 < cursor < rows:
            raise ArgumentError(
                f"{name} is {cursor:,} of {rows:,} rows, and no size or full says whether the rest are in use. "
                f"Save one of those with it, or take all rows in order with --map {name}="
            )
        size = rows if numbers.get("full", not cursor) else min(cursor, rows)
    if min(cursor, size) < 0:
        raise ArgumentError(f"the ring's counters are negative: {cursor} and {size}")
    return cursor % size if size else 0, size


def read(path: Path, job: Job) -> Source:
    archive = job.cleanup.enter_context(zipfile.ZipFile(path))
    arrays, meta = flat.split(npy.members(archive, job.cleanup), job)
    ring = _ring(meta, max((column.shape[0] for column in arrays.values()), default=0))
    return flat.read(arrays, job, record.parse(archive.comment), meta, ring=ring)


def record_of(path: Path) -> record.Record | None:
    with zipfile.ZipFile(path) as archive:
        return record.parse(archive.comment)


def write(path: Path, selection: Selection) -> None:
    arrays, stamp = selection.flat(), selection.record
    if len(stamp.text()) > _COMMENT_BYTES and stamp.meta:
        stamp.meta = {}
        selection.notes.append("Left out the meta: an npz file has no room for that much")
    if len(stamp.text()) > _COMMENT_BYTES:
        raise ArgumentError("an npz file has no room to describe this many fields. Choose --fields, or another format")
    npy.write_npz(path, arrays, stamp.text().encode())
