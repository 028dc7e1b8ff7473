"""Turns the rows that are appended to an array into shard files, and into patches for its unfinished shards."""

from functools import partial
from operator import attrgetter

import numpy as np

from mmreplay.disk import fs, layout, patch_file, shard
from mmreplay.disk.codecs.base import Encoded, LossyRow
from mmreplay.disk.output import ArrayFolder, Checkpoint, Output
from mmreplay.disk.patch_file import Entries
from mmreplay.disk.patched_shards import ArrayFiles
from mmreplay.disk.stored import FULL, NO_STAMP, Group, Stamp, StoredArray
from mmreplay.runtime import parallel

Rows = np.ndarray | list[LossyRow]


class ShardWriter:
    """Rows below ``final`` will never change. Those in the last shard wait here, encoded, until it fills.

    Once made, it belongs to the worker's thread. A method that runs out of memory can be called again.
    """

    def __init__(self, group: Group, output: Output, stored: StoredArray, piece_rows: int) -> None:
        """A stored array goes on from its last whole piece. A new one starts with a shard, whatever its first row."""
        self.spec = spec = stored.spec
        self.final = layout.round_down(stored.stop, piece_rows if stored.shards else spec.shard_rows)
        self._group, self._output, self.folder = group, output, ArrayFolder(group, output, stored)
        self._filed = min(stored.filed, self.final)  # The shard files have the rows below this, as they will stay.
        self._stamps, self._published = dict(stored.stamps), stored.stamps
        self._bases = {n: stamp for n, stamp in stored.stamps.items() if n >= self._filed // spec.shard_rows}
        self._encoder = spec.codec.encoder(spec)
        self._patched: tuple[int, np.ndarray | None] = self.final, None  # see ``_patch``
        self._pieces: list[Encoded] = []
        first = layout.round_down(max(self._filed, min(stored.start, self.final)), spec.shard_rows)
        for number in spec.shards(first, self.final):  # More than one, if a whole shard is only in patches.
            source, rows = ArrayFiles(group, stored).shard(number).checked(), self.final - number * spec.shard_rows
            self._pieces = [Encoded.of(map(source.stored, range(min(rows, spec.shard_rows) // spec.chunk_rows)))]
            if rows >= spec.shard_rows:
                self._write(number, Stamp(output.opening, FULL), self._pieces)
                self._pieces, self._filed = [], (number + 1) * spec.shard_rows

    def _encode(self, rows: Rows) -> Encoded:
        if isinstance(rows, list):
            return Encoded.of(parallel.apply(attrgetter("stored"), rows, self.spec.row_bytes))
        return self._encoder(rows)

    def _write(self, number: int, stamp: Stamp, pieces: list[Encoded]) -> None:
        parts = shard.pack(self._group, self.spec, number, stamp, self._bases.get(number, NO_STAMP), pieces)
        self.folder.put(self._group.file(self.spec, number), parts, is_new=number not in self._stamps)
        self._stamps[number] = stamp

    def append(self, start: int, rows: Rows) -> Encoded | None:
        """Take final rows: whole chunks, within one shard. Rows that were taken before are passed over."""
        if start < self.final:
            return None
        piece, stop = self._encode(rows), start + len(rows)
        pieces = [*self._pieces, piece]
        if stop % self.spec.shard_rows == 0:
            self._write(start // self.spec.shard_rows, Stamp(self._output.opening, FULL), pieces)
            pieces, self._filed = [], stop
        self._pieces, self.final = pieces, stop
        return piece

    def checkpoint(self, tail: Rows, start: int, stop: int, floor: int, whole: bool) -> Checkpoint:
        """The live rows are [start, stop), and ``tail`` has the last of them, from ``final`` or before.

        The array's owner may still open the shards from the row ``floor`` on.
        """
        write = partial(self.publish, tail, start, stop, whole)
        return Checkpoint(self.spec.name, len(tail) * self.spec.row_bytes, write, partial(self._clean_up, floor))

    def publish(self, tail: Rows, start: int, stop: int, whole: bool) -> StoredArray:
        """Write every row, and describe the live ones for a manifest.

        The rows of unfinished shards go into a patch, or with ``whole``, into shard files.
        """
        rows = tail[len(tail) - (stop - self.final) :]
        if whole:
            self._write_unfinished(rows, stop)
            stored = StoredArray(self.spec, start, stop, patches=self.folder.patch(None, stop))
        else:
            self._patch(rows)
            stored = StoredArray(self.spec, start, stop, {}, self.folder.patch(None, self._filed), stop - self._filed)
        self.folder.describe(stop)
        stored.stamps.update({number: self._stamps[number] for number in stored.filed_shards})
        self._published = stored.stamps
        return stored

    def _write_unfinished(self, rows: Rows, stop: int) -> None:
        spec, stamp = self.spec, self.folder.new_stamp()
        for number in spec.shards(layout.round_down(self.final, spec.shard_rows), stop):
            part = rows[max(0, number * spec.shard_rows - self.final) : (number + 1) * spec.shard_rows - self.final]
            pieces = self._pieces if number == self.final // spec.shard_rows else []
            self._write(number, stamp, [*pieces, self._encode(part)] if len(part) else pieces)
        self._filed, self._patched = self.final, (self.final, None)

    def _values(self, start: int, tail: Rows) -> np.ndarray:
        """The entries of a patch for the final rows from ``start`` on, and then for the ``tail``."""
        spec, skipped, chunks = self.spec, start % self.spec.shard_rows // self.spec.chunk_rows, list[bytes]()
        for piece in self._pieces if start < self.final else ():
            chunks += piece.chunks(skipped)
            skipped = max(0, skipped + 1 - len(piece.bounds))
        if not patch_file.has_rows(spec):
            return patch_file.as_values(chunks + (self._encode(tail).chunks() if len(tail) else []))
        last = np.ascontiguousarray(tail).reshape(-1).view(np.uint8).reshape(-1, spec.row_bytes)
        return np.concatenate([*(spec.codec.decode(spec, chunk) for chunk in chunks), last])

    def _patch(self, tail: Rows) -> None:
        """Write the entries that are new or changed. Only those that were not final last time can have changed.

        ``_patched`` has the row where those began, and their values.
        """
        (known, before), step = self._patched, 1 if patch_file.has_rows(self.spec) else self.spec.chunk_rows
        values = self._values(start := max(known, self._filed), tail)
        changed = np.ones(len(values), bool)
        if before is not None:
            before = before[(start - known) // step :]
            changed[: len(before)] = (values[: len(before)] != before).any(axis=1)
        entries = Entries(start + step * np.arange(len(values)), values)
        self.folder.patch(entries.at(np.flatnonzero(changed)), self._filed)
        self._patched = self.final, values[(self.final - start) // step :].copy()

    def _clean_up(self, floor: int) -> None:
        self.delete_before(floor)
        self.folder.delete_old_patches()

    def delete_before(self, floor: int) -> None:
        """Delete the shards wholly below a row, except those of the last manifest, which must be durable by now."""
        first = floor // self.spec.shard_rows
        for number in [number for number in self._stamps if number < first and number not in self._published]:
            fs.remove(self._group.file(self.spec, number))
            del self._stamps[number]
