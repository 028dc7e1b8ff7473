"""The writer's staging area: a heap's newest rows, from when they are appended until their shard is on disk."""

from collections import deque
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

from mmreplay.disk import ShardWriter, Task, Worker, layout
from mmreplay.disk.codecs.base import Encoded, LossyRow
from mmreplay.disk.segments import Segments
from mmreplay.disk.shard_writer import Rows
from mmreplay.kernel.interface import PLAIN, ChunkTable, address
from mmreplay.runtime.memory import Recycler

_BLOCK_BYTES, _MANY_ROWS = 2 << 20, 1 << 13


@lru_cache(64)
def _offsets(size: int, chunk_bytes: int) -> np.ndarray:
    """Kept, since ``arange`` lets go of the GIL just when the worker has been given a block."""
    return np.arange(0, size, chunk_bytes)


class _PlainBlock:
    """The kernel appends to ``data``. A row that is written never changes, unless a ``UncommittedRows`` holds it."""

    def __init__(self, spec: layout.Spec, data: np.ndarray) -> None:
        self.data, self._spec = data, spec
        self.rows: Any = data  # as the ShardWriter takes them
        self.table = ChunkTable(address(data) + _offsets(data.size, spec.chunk_bytes), spec.chunk_bytes, PLAIN)

    def decode(self, index: int, out: np.ndarray | None = None) -> np.ndarray:
        return self.data[index * self._spec.chunk_rows : (index + 1) * self._spec.chunk_rows]


class _LossyBlock(_PlainBlock):
    """A row is read through its codec, so that it is the same now as when it is on disk."""

    def __init__(self, spec: layout.Spec, data: np.ndarray) -> None:
        super().__init__(spec, data)
        self.rows = [LossyRow(spec, row) for row in data]

    def stored(self, index: int) -> bytes:
        return self.rows[index].stored

    def decode(self, index: int, out: np.ndarray | None = None) -> np.ndarray:
        return self._spec.codec.decode(self._spec, self.stored(index), out)


class _EncodedBlock:
    def __init__(self, spec: layout.Spec, encoded: Encoded) -> None:
        self._spec, (self._data, self._bounds) = spec, encoded
        self.table = ChunkTable(address(self._data) + self._bounds[:-1], np.diff(self._bounds), spec.codec.kernel_kind)

    def stored(self, index: int) -> bytes:
        return self._data[self._bounds[index] : self._bounds[index + 1]].tobytes()

    def decode(self, index: int, out: np.ndarray | None = None) -> np.ndarray:
        return self._spec.codec.decode(self._spec, self.stored(index), out)


class Staging:
    """Holds blocks up to the row ``stop``. Those below ``queued`` have been handed to the worker to be encoded.

    Work is queued before it is marked as queued, and the ShardWriter passes over rows that it is given twice.
    """

    def __init__(self, spec: layout.Spec) -> None:
        self._spec = spec
        wanted = layout.power_of_two(_BLOCK_BYTES // spec.row_bytes)
        self.block_rows = min(spec.shard_rows, max(spec.chunk_rows, wanted))
        # With these ready, small rows last until the step table needs room too, which halves the pauses for it.
        self.spare_rows = self.block_rows if self.block_rows >= _MANY_ROWS else 0
        self.blocks = Segments(self.block_rows)
        self.queued = self.stop = 0
        self._encoding: deque[tuple[int, Task]] = deque()
        self._memory = Recycler(4, 64 << 20)

    def add_block(self, *, blank: bool, rows: np.ndarray | None = None) -> None:
        """``blank`` is for a block with rows that may never be written, which must not hold stale memory."""
        data = self._memory.empty((self.block_rows, self._spec.row_bytes), np.dtype(np.uint8))
        if blank:
            data[:] = 0
        if rows is not None:
            data[: len(rows)] = rows
        block = (_LossyBlock if self._spec.codec.lossy else _PlainBlock)(self._spec, data)
        self.blocks = self.blocks.changed({self.stop // self.block_rows: block})
        self.stop += self.block_rows

    def move_block(self, start: int, data: np.ndarray) -> None:
        """Go over to a copy of a block that has not been handed over."""
        self.blocks = self.blocks.changed({start // self.block_rows: _PlainBlock(self._spec, data)})

    def hand_over(self, final: int, writer: ShardWriter, worker: Worker) -> None:
        """Have the whole blocks below the row ``final`` encoded.

        An array that begins in the middle of a shard has final rows before any block is staged for them.
        """
        while (stop := self.queued + self.block_rows) <= min(final, self.stop):
            block = self.blocks.at(self.queued)
            task = worker.submit(partial(writer.append, self.queued, block.rows), block.data.nbytes)
            self._encoding.append((self.queued, task))
            self.queued = stop

    def written_shards(self, worker: Worker) -> Iterator[int]:
        """Swap the blocks that are encoded for their smaller forms, and yield each shard that is now on disk.

        Its blocks go once the caller, who must serve it from the file by then, asks for the next.
        """
        while self._encoding and self._encoding[0][1].finished and worker.error is None:
            start, task = self._encoding[0]
            if start >= self.queued:
                return
            if (stop := start + self.block_rows) % self._spec.shard_rows == 0:
                yield start // self._spec.shard_rows
                self.evict(stop)
            elif task.result is not None and self.blocks.at(start) is not None:
                self.blocks = self.blocks.changed({start // self.block_rows: _EncodedBlock(self._spec, task.result)})
            self._encoding.popleft()

    def evict(self, floor: int) -> None:
        self.blocks = self.blocks.changed({}, floor)

    def tail(self, start: int, stop: int) -> Rows:
        """Rows from the start of a block on, which later appends leave alone."""
        parts = [self.blocks.at(row).rows[: stop - row] for row in range(start, stop, self.block_rows)]
        if self._spec.codec.lossy:
            return [row for part in parts for row in part]
        return np.concatenate([np.empty((0, self._spec.row_bytes), np.uint8), *parts])
