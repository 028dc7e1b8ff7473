"""Turns an array's rows into shard files."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmreplay import parallel
from mmreplay.disk import fs, layout, shard
from mmreplay.disk.codecs.base import Encoded, LossyRow
from mmreplay.disk.shard import FULL, NO_STAMP, Group, Shard, Stamp, StoredArray
from mmreplay.disk.worker import Worker

Rows = np.ndarray | list[LossyRow]


class Output(NamedTuple):
    """What the arrays of one writer share."""

    opening: str  # a random token, which stamps every shard that this writer makes
    scratch: Path
    worker: Worker


class Checkpoint(NamedTuple):
    """One array's part of a commit. It is captured under the store's lock, and its functions run on the worker."""

    key: str  # in Manifest.arrays
    size: int  # the bytes that it holds on to
    write: Callable[[], StoredArray]
    clean_up: Callable[[], None]  # for when the manifest is durable


class ShardWriter:
    """Rows below ``final`` will never change. Those in the last shard wait here, encoded, until it fills.

    Once made, it belongs to the worker's thread. A method that runs out of memory can be called again.
    """

    def __init__(self, group: Group, output: Output, stored: StoredArray, piece_rows: int) -> None:
        """A stored array goes on from its last whole piece. A new one starts with a shard, whatever its first row."""
        self.spec = spec = stored.spec
        self.final = layout.round_down(stored.stop, piece_rows if stored.stamps else spec.shard_rows)
        self._group, self._output, self._folder = group, output, group.path / spec.name
        last = self.final // spec.shard_rows
        self._stamps, self._published = dict(stored.stamps), stored.stamps
        self._bases = {number: stamp for number, stamp in stored.stamps.items() if number >= last}
        self._serial, self._unsynced, self._encoder = 0, False, spec.codec.encoder(spec)
        self._metadata = spec.metadata(stored.stop) if stored.stamps else None
        self._pieces: list[Encoded] = []
        if self.final % spec.shard_rows:
            kept = range(self.final % spec.shard_rows // spec.chunk_rows)
            self._pieces.append(Encoded.of(map(Shard(group, stored, last).checked().stored, kept)))

    def _encode(self, rows: Rows) -> Encoded:
        if isinstance(rows, list):
            return Encoded.of(parallel.apply(attrgetter("stored"), rows, self.spec.row_bytes))
        return self._encoder(rows)

    def _write(self, number: int, serial: int, pieces: list[Encoded]) -> None:
        stamp = Stamp(self._output.opening, serial)
        parts = shard.pack(self._group, self.spec, number, stamp, self._bases.get(number, NO_STAMP), pieces)
        self._unsynced = True
        fs.replace(self._group.file(self.spec, number), parts, self._output.scratch)
        self._stamps[number] = stamp

    def append(self, start: int, rows: Rows) -> Encoded | None:
        """Take final rows: whole chunks, within one shard. Rows that were taken before are passed over."""
        if start < self.final:
            return None
        piece, stop = self._encode(rows), start + len(rows)
        pieces = [*self._pieces, piece]
        if stop % self.spec.shard_rows == 0:
            self._write(start // self.spec.shard_rows, FULL, pieces)
            pieces = []
        self._pieces, self.final = pieces, stop
        return piece

    def checkpoint(self, tail: Rows, start: int, stop: int, floor: int) -> Checkpoint:
        """The live rows are [start, stop), and ``tail`` has the last of them, from ``final`` or before.

        The array's owner may still open the shards from the row ``floor`` on.
        """
        write = partial(self.publish, tail, start, stop)
        return Checkpoint(self.spec.name, len(tail) * self.spec.row_bytes, write, partial(self.delete_before, floor))

    def publish(self, tail: Rows, start: int, stop: int) -> StoredArray:
        """Write the unfinished shards, make every shard durable, and describe the live rows for a manifest."""
        spec, rows = self.spec, tail[len(tail) - (stop - self.final) :]
        self._serial += 1
        for number in spec.shards(layout.round_down(self.final, spec.shard_rows), stop):
            part = rows[max(0, number * spec.shard_rows - self.final) : (number + 1) * spec.shard_rows - self.final]
            pieces = self._pieces if number == self.final // spec.shard_rows else []
            self._write(number, self._serial, [*pieces, self._encode(part)] if len(part) else pieces)
        if (metadata := spec.metadata(stop)) != self._metadata:
            self._unsynced = True
            fs.replace(self._folder / layout.METADATA, [metadata], self._output.scratch)
            self._metadata = metadata
        if self._unsynced:
            fs.sync_dir(self._folder)
            self._unsynced = False
        self._published = {number: self._stamps[number] for number in spec.shards(start, stop)}
        return StoredArray(spec, start, stop, self._published)

    def delete_before(self, floor: int) -> None:
        """Delete the shards wholly below a row, except those of the last manifest, which must be durable by now."""
        first = floor // self.spec.shard_rows
        for number in [number for number in self._stamps if number < first and number not in self._published]:
            fs.remove(self._group.file(self.spec, number))
            del self._stamps[number]
