"""Random access to the rows of one mapped array, wherever each is: staged, encoded in RAM, or in a shard file."""

from __future__ import annotations

import threading
from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mmreplay.errors import DamageError
from mmreplay.index.ring import Ring
from mmreplay.storage import codecs, kernel, layout, mapping
from mmreplay.storage.shard import Home, Shard, Stamp, StoredArray

# The kernel's view of a chunk: see Chunk in kernel/core.h.
CHUNK = np.dtype([("address", "u8"), ("size", "u4"), ("kind", "u4")])
_UNBOUND, _PLAIN, _RAW, _BLOSC = range(4)
# Indices into Heap.numbers, which the kernel reads and updates in place.
ROW_BYTES, CHUNK_SHIFT, DEPTH, OUTER, RUN, FLOOR, HEAD, STAGED = range(8)
_DONE, _NEED_CHUNKS, _BAD_ROW = range(3)
_PROBLEMS = {
    3: "does not match its checksum",
    4: "does not decompress",
    5: "cannot be read: the file shrank, or the disk failed",
}
_BLOCK_BYTES = 2 << 20
_SLICE_BYTES = 32 << 20

Targets = list[tuple[np.ndarray, np.ndarray]]


class Block(NamedTuple):
    """Consecutive rows in RAM: plain, or encoded when they have ``bounds``."""

    data: np.ndarray
    bounds: np.ndarray | None = None


class Heap:
    """The rows [floor, head). A reference is a row that stands for a stack: itself and the rows along its links.

    ``chunks`` caches the address of each chunk for the kernel. An entry is changed or cleared before the memory that
    it points to is let go, and only under ``lock``, which every read holds.
    """

    def __init__(self, home: Home, spec: layout.Spec, depth: int, outer: int, expected_rows: int) -> None:
        self.home, self.spec, self.depth, self.outer = home, spec, depth, outer
        self.block_rows = min(
            spec.shard_rows, max(spec.chunk_rows, layout.power_of_two(_BLOCK_BYTES // spec.row_bytes))
        )
        self.numbers = array("q", [spec.row_bytes, spec.chunk_rows.bit_length() - 1, depth, outer, 1, 0, 0, 0])
        self.chunks = Ring(CHUNK)
        self.links = Ring(np.dtype(np.int32), expected_rows)
        self.lock = threading.RLock()
        self.blocks: dict[int, Block] = {}  # by first row; they take precedence over shards
        self.stamps: dict[int, Stamp] = {}
        self.shards: dict[int, Shard] = {}
        self._table_stop = 0  # ``chunks`` has entries for the rows [floor, this)

    @property
    def floor(self) -> int:
        return self.numbers[FLOOR]

    @property
    def head(self) -> int:
        return self.numbers[HEAD]

    def shard(self, number: int) -> Shard:
        if number not in self.shards:
            self.shards[number] = Shard(self.home, self.spec, number, self.stamps[number])
        return self.shards[number]

    def _unbind(self, start: int, stop: int) -> None:
        rows = self.spec.chunk_rows
        self.chunks.clear(max(start, self.floor) // rows, -(-min(stop, self._table_stop) // rows))

    def _bind(self, start: int, addresses: np.ndarray, sizes: np.ndarray | int, plain: bool = False) -> None:
        entries = np.empty(len(addresses), CHUNK)
        entries["address"], entries["size"] = addresses, sizes
        entries["kind"] = _PLAIN if plain else _RAW if self.spec.codec == layout.RAW else _BLOSC
        self.chunks.write(start // self.spec.chunk_rows, entries)

    def _extend_table(self, stop: int) -> None:
        rows = self.spec.chunk_rows
        first, last = self.floor // rows, -(-stop // rows)
        used = max(first, self._table_stop // rows)
        if last > used:
            self.chunks.reserve(first, used, last)
            self.chunks.clear(used, last)
            self._table_stop = last * rows

    def _bind_block(self, start: int, block: Block) -> None:
        address = block.data.__array_interface__["data"][0]
        if block.bounds is None:
            self._bind(
                start, address + np.arange(0, block.data.size, self.spec.chunk_bytes), self.spec.chunk_bytes, True
            )
        else:
            self._bind(start, address + block.bounds[:-1], np.diff(block.bounds))

    def place(self, start: int, block: Block) -> None:
        """Serve the ``block_rows`` rows from ``start`` out of RAM."""
        with self.lock:
            self._extend_table(start + self.block_rows)
            self._unbind(start, start + self.block_rows)
            self.blocks[start] = block
            self._bind_block(start, block)

    def use_file(self, number: int, stamp: Stamp, mapped: Shard | None = None) -> None:
        """Serve a shard from this version of its file."""
        start, stop = number * self.spec.shard_rows, (number + 1) * self.spec.shard_rows
        with self.lock:
            self._unbind(start, stop)
            self.shards.pop(number, None)
            self.stamps[number] = stamp
            if mapped is not None:
                self.shards[number] = mapped
            for row in range(start, stop, self.block_rows) if self.blocks else ():
                self.blocks.pop(row, None)

    def map_changes(self, stored: StoredArray, *, now: bool) -> dict[int, Shard | None]:
        """The shards that differ in a later commit. Mapping them ``now`` lets them outlive their eviction."""
        return {
            number: Shard(self.home, self.spec, number, stamp) if now and not mapping.crowded() else None
            for number, stamp in stored.stamps.items()
            if self.stamps.get(number) != stamp
        }

    def adopt(self, stored: StoredArray, changes: dict[int, Shard | None]) -> None:
        with self.lock:
            self.evict(stored.start)
            self._extend_table(stored.stop)
            for number, mapped in changes.items():
                self.use_file(number, stored.stamps[number], mapped)
            self.numbers[HEAD] = stored.stop

    def evict(self, start: int) -> None:
        """Let go of the shards wholly below a row."""
        floor = layout.round_down(start, self.spec.shard_rows)
        if floor <= self.floor:
            return
        with self.lock:
            self.numbers[FLOOR] = floor
            for number in [number for number in self.stamps if number * self.spec.shard_rows < floor]:
                self.shards.pop(number, None)
                del self.stamps[number]
            for row in [row for row in self.blocks if row < floor]:
                del self.blocks[row]

    def unmap(self) -> None:
        with self.lock:
            self._unbind(self.floor, self._table_stop)
            self.shards.clear()
            for start, block in self.blocks.items():
                if start >= self.floor:
                    self._bind_block(start, block)

    def release(self) -> None:
        """Let go of every row."""
        self.evict(self._table_stop + self.spec.shard_rows)

    def _bad_row(self, ref: int) -> DamageError:
        return DamageError(self.home.group / self.spec.name, f"a step refers to row {ref}, whose stack is not stored")

    def rows(self, refs: np.ndarray) -> np.ndarray:
        """(..., depth): the rows of each stack, oldest first. A reference of -1 gives rows of -1."""
        rows = np.empty((self.depth, *refs.shape), np.int64)
        rows[-1], absent = refs, refs == -1
        for level in range(self.depth - 1, 0, -1):
            rows[level - 1] = np.where(absent, -1, rows[level] - self.links.take(rows[level]).view(np.uint32))
        bad = ~absent & ((refs >= self.head) | (refs < self.floor) | (rows[0] < self.floor))
        if bad.any():
            raise self._bad_row(int(refs[bad][0]))
        return np.moveaxis(rows, 0, -1)

    def read(self, targets: Targets, units: int, history: int = 1, outer: int | None = None) -> None:
        """For each (refs, out), fill ``out`` with the stacks of ``refs``, or zeros for -1.

        The references of each target split evenly into ``units`` groups of neighbours in time. Each ``history``
        references make one item, whose bytes are laid out as (outer, frames, inner).
        """
        outer = outer or self.outer
        with self.lock:
            if kernel.native is None or self.spec.codec == layout.ZSTD:
                self._read_with_numpy(targets, units, history, outer)
                return
            status, row = kernel.native.gather(self, targets, units, history, outer, kernel.threads)
            if status == _NEED_CHUNKS:
                self._bind_rows(np.concatenate([self.rows(refs).ravel() for refs, _ in targets]))
                status, row = kernel.native.gather(self, targets, units, history, outer, kernel.threads)
            if status == _BAD_ROW:
                raise self._bad_row(row)
            if status != _DONE:
                file = self.home.file(self.spec, row // self.spec.shard_rows)
                raise DamageError(file, f"the chunk with row {row} {_PROBLEMS[status]}")

    def _bind_rows(self, rows: np.ndarray) -> None:
        if mapping.crowded():
            self.unmap()
        rows = rows[rows >= 0]
        unbound = rows[self.chunks.take(rows // self.spec.chunk_rows, "kind") == _UNBOUND]
        for number in np.unique(unbound // self.spec.shard_rows).tolist():
            start = number * self.spec.shard_rows
            held = sorted(row for row in self.blocks if row // self.spec.shard_rows == number)
            stop = held[0] if held else self.head
            if stop > start:
                shard = self.shard(number)
                index = shard.index(stop)
                self._bind(start, shard.file.address + index[:, 0], index[:, 1])
            for row in held:
                self._bind_block(row, self.blocks[row])

    def _decoded(self, chunks: list[int]) -> Iterator[np.ndarray]:
        """The rows of each of these chunks, which come in order."""
        spec, shard = self.spec, None
        for chunk in chunks:
            row = chunk * spec.chunk_rows
            offset = row % self.block_rows
            block = self.blocks.get(row - offset)
            if block is None:
                if shard is None or shard.number != chunk // spec.shard_chunks:
                    if mapping.crowded():
                        self.unmap()
                    shard = self.shard(chunk // spec.shard_chunks)
                    index = shard.index(min([self.head, *self.blocks]))
                yield shard.decode(chunk, *index[chunk % spec.shard_chunks].tolist())
            elif block.bounds is None:
                yield block.data[offset : offset + spec.chunk_rows]
            else:
                start, stop = block.bounds[offset // spec.chunk_rows :][:2]
                yield codecs.decode(spec, block.data[start:stop].tobytes())

    def decode(self, start: int, stop: int) -> np.ndarray:
        """The bytes of the rows [start, stop), where ``start`` begins a chunk."""
        rows = self.spec.chunk_rows
        return np.concatenate(list(self._decoded(list(range(start // rows, -(-stop // rows))))))[: stop - start]

    def _read_with_numpy(self, targets: Targets, units: int, history: int, outer: int) -> None:
        size, planes = self.spec.row_bytes, history * self.depth
        rows = [self.rows(refs).reshape(units, -1) for refs, _ in targets]
        outs = [out.reshape(-1).view(np.uint8).reshape(units, -1) for _, out in targets]
        step = max(1, _SLICE_BYTES // max(1, sum(out.shape[1] for out in outs)))
        for at in range(0, units, step):
            wanted = np.unique(np.concatenate([[-1], *(part[at : at + step].ravel() for part in rows)]))
            frames = np.empty((len(wanted), size), np.uint8)
            frames[0] = 0
            chunks, starts = np.unique(wanted[1:] // self.spec.chunk_rows, return_index=True)
            bounds, offsets = [*(starts + 1).tolist(), len(wanted)], wanted % self.spec.chunk_rows
            for start, stop, decoded in zip(bounds, bounds[1:], self._decoded(chunks.tolist()), strict=False):
                frames[start:stop] = decoded[offsets[start:stop]]
            for part, out in zip(rows, outs, strict=True):
                places = np.searchsorted(wanted, part[at : at + step]).reshape(-1, planes)
                stacks = out[at : at + step].reshape(len(places), outer, planes, size // outer)
                if outer == 1:
                    frames.take(places, axis=0, out=stacks[:, 0], mode="clip")
                    continue
                for plane in range(planes):
                    stacks[:, :, plane] = frames[places[:, plane]].reshape(len(places), outer, size // outer)
