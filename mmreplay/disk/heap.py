"""The rows of one mapped array, wherever each is: staged in RAM, or in a shard file."""

from __future__ import annotations

from array import array
from functools import partial

import numpy as np

from mmreplay.disk import Checkpoint, Group, Output, ShardWriter, Stamp, StoredArray, layout
from mmreplay.disk.segments import ChunkReader
from mmreplay.disk.shard_cache import ShardCache
from mmreplay.disk.staging import Staging
from mmreplay.disk.stored import FULL
from mmreplay.errors import DamageError
from mmreplay.fields.base import ApplySteps, CommitDelta
from mmreplay.index.ring import Ring
from mmreplay.kernel.interface import FLOOR, HEAD
from mmreplay.values.arrays import sorted_set


class Heap:
    """The rows [floor, head). A reference is a row that stands for a stack: itself, and the rows along its ``links``.

    It alone maps the array's shards, and it alone says which may be deleted: those below ``floor``.
    """

    def __init__(self, group: Group, spec: layout.Spec, stack: int, outer: int, expected_rows: int) -> None:
        self._group, self.spec, self.stack = group, spec, stack
        self.numbers = array("q", [spec.row_bytes, spec.chunk_rows.bit_length() - 1, stack, outer, 1, 0, 0, 0])
        self.links = Ring(np.dtype(np.int32), expected_rows)
        self.maps, self.staging = ShardCache(group, spec.shard_rows), Staging(spec)

    @property
    def floor(self) -> int:
        return self.numbers[FLOOR]

    @property
    def head(self) -> int:
        return self.numbers[HEAD]

    def damage(self, row: int, problem: str) -> DamageError:
        file, shard = self._group.file(self.spec, row // self.spec.shard_rows), self.maps.ready.at(row)
        if shard is not None:
            file = shard.file_of(row % self.spec.shard_rows // self.spec.chunk_rows).path
        return DamageError(file, f"the chunk with row {row} {problem}")

    def rows(self, refs: np.ndarray) -> np.ndarray:
        """(..., stack): the rows of each stack, oldest first. A reference of -1 gives rows of -1."""
        rows = np.empty((self.stack, *refs.shape), np.int64)
        rows[-1], absent = refs, refs == -1
        for level in range(self.stack - 1, 0, -1):
            rows[level - 1] = np.where(absent, -1, rows[level] - self.links.take(rows[level]).view(np.uint32))
        if (bad := ~absent & ((refs >= self.head) | (refs < self.floor) | (rows[0] < self.floor))).any():
            problem = f"a step refers to row {refs[bad][0]}, whose stack is not stored"
            raise DamageError(self._group.path / self.spec.name, problem)
        return np.moveaxis(rows, 0, -1)

    def map_rows(self, parts: list[np.ndarray]) -> None:
        """Make sure that each of these rows, but -1, is staged or in a shard that is ready."""
        blocks = self.staging.blocks
        stop = min(blocks.members) * blocks.rows if blocks.members else self.head
        rows = np.concatenate([part.ravel() for part in parts])
        self.maps.make_ready(sorted_set(rows[(rows >= 0) & (rows < stop)] // self.spec.shard_rows).tolist())

    def reader(self) -> ChunkReader:
        """For the rows that are mapped now."""
        return ChunkReader(self.spec, self.staging.blocks, self.maps.ready)

    def decode(self, start: int, stop: int) -> np.ndarray:
        """The bytes of the rows [start, stop)."""
        self.map_rows([rows := np.arange(start, stop)])
        return self.reader().rows(rows)

    def keep_encoded(self, rows: np.ndarray, source: Heap, originals: np.ndarray) -> None:
        """Have these staged rows of a lossy codec stored exactly as the ``originals`` that they were decoded from."""
        for row, original in dict(zip(rows.ravel().tolist(), originals.ravel().tolist(), strict=True)).items():
            if row >= self.staging.queued and original >= 0:
                self._keep(row, source.stored(original))

    def keep_file(self, row: int, file: bytes) -> None:
        """Have a staged row of a lossy codec stored as the file that it was decoded from, if the codec reads that."""
        if row >= self.staging.queued and (stored := self.spec.codec.adopt(self.spec, file)) is not None:
            self._keep(row, stored)

    def _keep(self, row: int, stored: bytes) -> None:
        self.staging.blocks.at(row).rows[row % self.staging.block_rows].stored = stored

    def stored(self, row: int) -> bytes:
        """For a lossy codec: a row as it is stored."""
        if (block := self.staging.blocks.at(row)) is not None:
            return block.stored(row % self.staging.block_rows)
        self.maps.make_ready([row // self.spec.shard_rows])
        return self.maps.ready.at(row).stored(row % self.spec.shard_rows)

    def push(self, rows: np.ndarray) -> np.ndarray:
        """Append rows of bytes without the kernel, and return their numbers."""
        staging, start, stop = self.staging, self.head, self.head + len(rows)
        while staging.stop < stop:
            staging.add_block(blank=False)
        for first in range(layout.round_down(start, staging.block_rows), stop, staging.block_rows):
            low, high = max(first, start), min(first + staging.block_rows, stop)
            if low < high:
                staging.blocks.at(first).data[low - first : high - first] = rows[low - start : high - start]
        self.numbers[HEAD] = stop
        return np.arange(start, stop)

    def load(self, delta: CommitDelta) -> ApplySteps:
        stored = delta.after[self.spec.name]
        files = self.maps.open(stored, delta.new_shards(self.spec.name), lazily=delta.on_damage is not None)

        def move() -> None:
            self.numbers[FLOOR] = max(self.floor, layout.round_down(stored.start, self.spec.shard_rows))
            self.maps.use(files, self.floor)
            self.numbers[HEAD] = stored.stop

        return [move]

    def start_writing(self, output: Output, stored: StoredArray) -> None:
        self.spec.codec.library()
        self.output, self._writer = output, ShardWriter(self._group, output, stored, self.staging.block_rows)
        self.staging.queued = self.staging.stop = start = self._writer.final
        if stored.shards and start < self.head:
            stored_rows = list(map(self.stored, range(start, self.head))) if self.spec.codec.lossy else []
            self.staging.add_block(blank=True, rows=self.decode(start, self.head))
            for row, encoded in enumerate(stored_rows, start):
                self._keep(row, encoded)

    def flush(self, final: int, live_start: int) -> None:
        """The rows below ``final`` will not change any more, and no step needs those below ``live_start``."""
        worker, floor = self.output.worker, layout.round_down(live_start, self.spec.shard_rows)
        for number in self.staging.written_shards(worker):
            if number * self.spec.shard_rows >= self.floor:
                full = StoredArray(self.spec, 0, self.head, {number: Stamp(self.output.opening, FULL)})
                self.maps.use(self.maps.open(full, [number]), self.floor)
        self.staging.hand_over(final, self._writer, worker)
        if floor > self.floor:
            self.numbers[FLOOR] = floor
            self.maps.use({}, floor)
            self.staging.evict(floor)
            worker.submit(partial(self._writer.delete_before, floor))

    def checkpoint(self, start: int, stop: int, whole: bool, final: int = 0) -> Checkpoint:
        """Any blocks below the row ``final`` that the worker has not been given are written from where they are."""
        staging, writer = self.staging, self._writer
        blocks = {row: staging.blocks.at(row).rows for row in range(staging.queued, final, staging.block_rows)}
        part = writer.checkpoint(staging.tail(max(staging.queued, final), stop), start, stop, self.floor, whole)

        def write() -> StoredArray | None:
            for row, rows in blocks.items():
                writer.append(row, rows)
            return part.write()

        return part._replace(write=write)

    def release(self) -> None:
        self.maps, self.staging = ShardCache(self._group, self.spec.shard_rows), Staging(self.spec)
        if hasattr(self, "_writer"):
            del self._writer  # It holds the last shard's chunks.
