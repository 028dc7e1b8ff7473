"""Writes an array that is resident in RAM. Its patches have single rows."""

from collections.abc import Iterator

import numpy as np

from mmreplay.disk.codecs.base import Encoded
from mmreplay.disk.output import Output
from mmreplay.disk.patch_file import RowEntries
from mmreplay.disk.shard_writer import ShardWriter
from mmreplay.disk.stored import Group, StoredArray


def as_bytes(rows: np.ndarray, row_bytes: int) -> np.ndarray:
    """Shaped (rows, bytes of a row)."""
    return np.ascontiguousarray(rows).reshape(-1).view(np.uint8).reshape(-1, row_bytes)


def _differing_rows(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The positions, in order and perhaps repeated. That is many times quicker than ``any`` along each short row."""
    return np.flatnonzero(one != other) // one.shape[1]


class RowWriter(ShardWriter):
    def __init__(self, group: Group, output: Output, stored: StoredArray) -> None:
        super().__init__(group, output, stored, stored.spec.chunk_rows)
        self._forget_tail()

    def _forget_tail(self) -> None:
        # The rows that were not yet final when the last patch was made, and the number of the first.
        self._patched_tail = np.empty((0, self.spec.row_bytes), np.uint8)
        self._patched_tail_start = self.final

    def append(self, start: int, rows: np.ndarray) -> None:
        """Take final rows: whole chunks, within one shard. Rows that were taken before are passed over."""
        if start >= self.final:
            self._take(start + len(rows), self._encoder(rows))
            self.final = start + len(rows)

    def publish(self, tail: np.ndarray, start: int, stop: int, whole: bool) -> StoredArray:
        """Write every row, and describe the live ones, [start, stop), for a manifest.

        ``tail`` has the last of them, from ``final`` or before. They go into a patch, or with ``whole``, into shards.
        """
        tail_start = stop - len(tail)

        def encode(first: int, after: int) -> Iterator[Encoded]:
            if first < after:
                yield self._encoder(tail[first - tail_start : after - tail_start])

        if whole:
            self._write_unfinished(stop, encode)
            self._forget_tail()
        else:
            self._patch(as_bytes(tail[self.final - tail_start :], self.spec.row_bytes))
        return self._describe(start, stop, whole)

    def _final_rows(self, start: int) -> list[np.ndarray]:
        """In parts, from ``start`` on, which is the first row of a chunk in the last shard."""
        if start >= self.final:
            return []
        skipped = start % self.spec.shard_rows // self.spec.chunk_rows
        chunks = [(piece, index) for piece in self._pieces for index in range(piece.chunk_count)]
        return [self.spec.codec.decode(self.spec, piece.chunk(index)) for piece, index in chunks[skipped:]]

    def _patch(self, tail: np.ndarray) -> None:
        """Write the rows that are new or changed. Only those that were not final last time can have changed."""
        start = max(self._patched_tail_start, self._filed)
        values = np.concatenate([*self._final_rows(start), tail])
        before = self._patched_tail[start - self._patched_tail_start :]
        is_changed = np.arange(len(values)) >= len(before)
        is_changed[_differing_rows(values[: len(before)], before)] = True
        changed = np.flatnonzero(is_changed)
        self._folder.trim_patches(self._filed)
        self._folder.add_patch(RowEntries(start + changed, values.take(changed, axis=0)))
        self._patched_tail = tail
        self._patched_tail_start = self.final
