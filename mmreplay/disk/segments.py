"""Where a heap's chunks are in memory. A read that holds a ``Segments`` can use those chunks without any lock."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mmreplay.disk.layout import Spec
from mmreplay.runtime.caching import cached_property


class Segments:
    """Segments of ``rows`` rows each, by number. It never changes: ``changed`` makes another.

    A segment is a staged block or a mapped shard. It owns the memory of its chunks, has a ChunkTable of them as
    ``table``, and gives the rows of the one at a position through ``decode``.
    """

    def __init__(self, rows: int, members: Mapping[int, Any] | None = None) -> None:
        self.rows, self.members = rows, members or {}

    def changed(self, new: Mapping[int, Any], floor: int = 0) -> Segments:
        """With these members, or without those given as None, and without any that lie below the row ``floor``."""
        first, members = floor // self.rows, {**self.members, **new}
        return Segments(self.rows, {n: member for n, member in members.items() if member is not None and n >= first})

    def at(self, row: int) -> Any:
        """The segment that has this row, or None."""
        return self.members.get(row // self.rows)

    @cached_property
    def stop(self) -> int:
        """The row after those of the last segment."""
        return (max(self.members, default=-1) + 1) * self.rows

    @cached_property
    def directory(self) -> np.ndarray:
        """For the kernel: see Directory in kernel/core.h."""
        first = min(self.members, default=0)
        words = np.zeros(3 + self.stop // self.rows - first, np.int64)
        words[:3] = first, self.rows.bit_length() - 1, len(words) - 3
        words[[3 + number - first for number in self.members]] = [m.table.address for m in self.members.values()]
        return words


class ChunkReader(NamedTuple):
    """Decodes a heap's rows, in Python."""

    spec: Spec
    staged: Segments
    mapped: Segments

    def chunk(self, row: int, out: np.ndarray | None = None) -> np.ndarray:
        """The chunk that has this row, as ``Codec.decode`` gives it."""
        segments = self.staged if self.staged.at(row) else self.mapped
        return segments.at(row).decode(row % segments.rows // self.spec.chunk_rows, out)

    def rows(self, rows: np.ndarray) -> np.ndarray:
        """The bytes of these sorted rows, with zeros for -1."""
        out, offsets = np.empty((len(rows), self.spec.row_bytes), np.uint8), rows % self.spec.chunk_rows
        starts = np.unique(rows // self.spec.chunk_rows, return_index=True)[1].tolist()
        for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
            out[start:stop] = 0 if rows[start] < 0 else self.chunk(int(rows[start]))[offsets[start:stop]]
        return out
