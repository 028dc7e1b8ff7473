"""Turns an array's rows into shard files. Used from one thread at a time."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from mmreplay.storage import codecs, fs, layout, shard
from mmreplay.storage.shard import NO_STAMP, SEALED, Home, Shard, Stamp, StoredArray


class ArrayWriter:
    """Rows below ``final`` will never change. Those in the last shard wait here, encoded, until it fills."""

    def __init__(self, home: Home, scratch: Path, opening: str, stored: StoredArray, final: int) -> None:
        self.spec = spec = stored.spec
        self.final = final
        self._home, self._scratch, self._opening = home, scratch, opening
        self._folder = home.group / spec.name
        self._stamps = dict(stored.stamps)
        self._bases = {number: stamp for number, stamp in stored.stamps.items() if number >= final // spec.shard_rows}
        self.sealed = Stamp(opening, SEALED)
        self._published = stored.stamps
        self._serial = 0
        self._metadata = spec.metadata(stored.stop) if stored.stamps else None
        self._unsynced = False
        self._runs: list[codecs.Encoded] = []
        if final % spec.shard_rows:
            number = final // spec.shard_rows
            self._runs.append(Shard(home, spec, number, stored.stamps[number]).encoded(final))

    def _write(self, number: int, serial: int, runs: list[codecs.Encoded]) -> None:
        stamp = Stamp(self._opening, serial)
        parts = shard.pack(self._home, self.spec, number, stamp, self._bases.get(number, NO_STAMP), runs)
        self._unsynced = True
        fs.replace(self._home.file(self.spec, number), parts, self._scratch)
        self._stamps[number] = stamp

    def append(self, start: int, rows: np.ndarray) -> codecs.Encoded | None:
        """Take final rows: whole chunks, within one shard. Rows that were taken before are passed over."""
        if start < self.final:
            return None
        run = codecs.encode(self.spec, rows)
        self._runs.append(run)
        self.final = start + len(rows)
        if self.final % self.spec.shard_rows == 0:
            self._write(start // self.spec.shard_rows, SEALED, self._runs)
            self._runs = []
        return run

    def write_tail(self, rows: np.ndarray) -> None:
        """Write the unfinished shards, with these rows from ``final`` on, as they are now."""
        self._serial += 1
        size, stop = self.spec.shard_rows, self.final + len(rows)
        for number in self.spec.shards(layout.round_down(self.final, size), stop):
            piece = rows[max(0, number * size - self.final) : (number + 1) * size - self.final]
            runs = self._runs if number == self.final // size else []
            self._write(number, self._serial, [*runs, codecs.encode(self.spec, piece)] if len(piece) else runs)

    def publish(self, start: int, stop: int) -> StoredArray:
        """Make every shard written so far durable, and describe the live rows for a manifest."""
        metadata = self.spec.metadata(stop)
        if metadata != self._metadata:
            self._unsynced = True
            fs.replace(self._folder / layout.METADATA, [metadata], self._scratch)
            self._metadata = metadata
        if self._unsynced:
            fs.sync_dir(self._folder)
            self._unsynced = False
        self._published = {number: self._stamps[number] for number in self.spec.shards(start, stop)}
        return StoredArray(self.spec, start, stop, self._published)

    def delete_before(self, start: int) -> None:
        """Delete the shards wholly below a row, except those of the last manifest, which must be durable by now."""
        first = start // self.spec.shard_rows
        for number in [number for number in self._stamps if number < first and number not in self._published]:
            fs.remove(self._home.file(self.spec, number))
            del self._stamps[number]
