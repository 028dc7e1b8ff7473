"""The kernel in NumPy: the plain way to do each thing, which the tests hold the C kernel to."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from mmreplay.kernel import reference_append
from mmreplay.kernel.interface import EPISODE, NEXT, PREV, Decode, Destination, T, Targets
from mmreplay.runtime import parallel
from mmreplay.runtime.checksums import crc32c
from mmreplay.values.arrays import sorted_set

if TYPE_CHECKING:
    from mmreplay.disk.heap import Heap
    from mmreplay.disk.segments import ChunkReader

NAME = "numpy"
FAN = 8  # the children of a sum tree's node: one cache line
_SLICE_BYTES, _SLICE_STEPS = 32 << 20, 1 << 18
_NEAR = 16  # rows
overwrite = None  # Python cannot survive a failed write to a map, so without C no row is held in one.
fill_ring = None  # A shortcut for opening a store. Without it, its columns are read a chunk at a time.
compress_frames = None  # Blosc's own encoder stands in. Its chunks differ, and decode to the same.

Parts = list[np.ndarray]  # one for each target


def take(ring: np.ndarray, ids: np.ndarray, offsets: list[int], outs: list[np.ndarray], threads: int) -> None:
    """Fill each of ``outs`` with the column at its offset in the rows of ``ids``, and with zeros for an id of -1."""
    rows, slots = ring.view(np.uint8).reshape(len(ring), -1), ids.ravel() % len(ring)
    for offset, out in zip(offsets, outs, strict=True) if ids.size else ():
        values = out.reshape(ids.size, -1).view(np.uint8)
        values[:] = rows[slots, offset : offset + values.shape[1]]
        values[ids.ravel() < 0] = 0


def walk(
    ring: np.ndarray, start: int, stop: int, paths: np.ndarray, backward: bool, cross_episodes: bool, threads: int
) -> None:
    """Continue each row of ``paths`` from its first id along its environment's steps, as far as those are stored."""
    for place in range(1, paths.shape[1]):
        ids = paths[:, place - 1]
        gaps = ring[PREV if backward else NEXT][ids % len(ring)]
        found = ids - gaps if backward else ids + gaps
        same_episode = ring[T][(ids if backward else found) % len(ring)] > 0
        exists = (ids >= 0) & (gaps > 0) & (found >= start) & (same_episode | cross_episodes)
        if not exists.any():
            break
        paths[exists, place] = found[exists]


def advance(ring: np.ndarray, start: int, stop: int, ids: np.ndarray, by: np.ndarray) -> None:
    """Move each id ``by`` places on in its episode (back, if negative), or as far as that is stored."""

    def column(name: str, steps: np.ndarray) -> np.ndarray:
        return ring[name][steps % len(ring)]

    left, sign = np.abs(by), np.where(by < 0, -1, 1)
    rows, jump, mean = np.flatnonzero(left), np.minimum(left, 16), np.zeros(len(ids))
    origin, near = ids.copy(), np.arange(_NEAR)
    while len(rows):
        # A jump assumes that the gaps so far go on, and looks near where it lands. It is shortened when that fails.
        at, direction, places = ids[rows, None], sign[rows, None], jump[rows, None]
        gap = np.where(direction < 0, column(PREV, at), column(NEXT, at))
        gap = np.where((places > 1) & (mean[rows, None] > 0), mean[rows, None], gap)
        guesses = at + direction * ((gap * places).astype(np.int64) - near)
        moved = direction * (column(T, guesses) - column(T, at))
        right = (guesses >= start) & (guesses < stop) & (column(EPISODE, guesses) == column(EPISODE, at))
        right &= (moved > 0) & (moved <= left[rows, None])
        best, found = (np.arange(len(rows)), right.argmax(axis=1)), right.any(axis=1)
        ids[rows[found]] = guesses[best][found]
        left[rows] -= moved[best] * found
        mean[rows] = np.abs(ids[rows] - origin[rows]) / np.maximum(np.abs(by[rows]) - left[rows], 1)
        jump[rows] = np.minimum(np.where(found, 2 * jump[rows], jump[rows] // 2), left[rows])
        rows = rows[jump[rows] > 0]


def link_forward(ring: np.ndarray, start: int, stop: int, first: int) -> None:
    """Rebuild NEXT for the steps from ``first`` on, and for the steps that they follow."""
    for at in range(first, stop, _SLICE_STEPS):
        ids = np.arange(at, min(at + _SLICE_STEPS, stop))
        ring[NEXT][ids % len(ring)], back = 0, ring[PREV][ids % len(ring)]
        linked = (back > 0) & (ids - back >= start)
        ring[NEXT][(ids - back)[linked] % len(ring)] = back[linked]


def scale(fractions: np.ndarray, start: int, stop: int, out: np.ndarray) -> None:
    """Whole numbers in [start, stop). From fractions with 53 random bits, they are as good as even."""
    out[:] = (fractions * float(stop - start)).astype(np.int64) + start


def add_checksums(chunks: np.ndarray, out: np.ndarray) -> None:
    """Copy each row of ``chunks`` to a row of ``out``, followed by its crc32c."""
    out[:, :-4] = chunks
    out[:, -4:] = np.array([[crc32c(chunk.tobytes())] for chunk in chunks], "<u4").view(np.uint8)


def _children(nodes: np.ndarray, levels: np.ndarray, level: int, parents: np.ndarray) -> np.ndarray:
    return nodes[levels[level] : levels[level + 1]].reshape(-1, FAN)[parents]


def tree_set(nodes: np.ndarray, levels: np.ndarray, slots: np.ndarray, values: np.ndarray) -> None:
    """Set leaves of a sum tree, whose levels start at ``levels``. Of two values for one slot, the later wins."""
    slots, latest = np.unique(slots[::-1], return_index=True)
    nodes[slots] = values[::-1][latest]
    for level, start in enumerate(levels[1:]):
        slots = sorted_set(slots // FAN)
        nodes[start + slots] = _children(nodes, levels, level, slots).cumsum(axis=1)[:, -1]


def tree_find(nodes: np.ndarray, levels: np.ndarray, slots: np.ndarray, targets: np.ndarray) -> None:
    """Go down from the nodes in ``slots``, on the last of ``levels``, to where the running sum passes each target."""
    rows = np.arange(len(targets))
    for level in range(len(levels) - 2, -1, -1):
        children = _children(nodes, levels, level, slots)
        sums = children.cumsum(axis=1)
        last_with_mass = FAN - 1 - (children[:, ::-1] > 0).argmax(axis=1)
        chosen = np.minimum((sums <= targets[:, None]).sum(axis=1), last_with_mass)
        targets -= np.where(chosen > 0, sums[rows, chosen - 1], 0.0)
        slots[:] = slots * FAN + chosen


def plan_read(heap: Heap, targets: Targets, history: int, outer: int) -> Decode:
    """Find the stacks of each (refs, out), under the store's lock. The function returned fills ``out`` without it.

    A reference of -1 gives zeros. All targets have the same length, and those at one position are neighbours in time.
    Each ``history`` references make one item, whose bytes are laid out as (outer, frames, the rest).
    """
    rows = [heap.rows(refs) for refs, _ in targets]
    heap.map_rows(rows)
    outs = [out.reshape(len(out), -1).view(np.uint8) for _, out in targets]
    gather = _gather_whole_chunks if heap.spec.chunk_rows == 1 else _gather
    return partial(gather, heap.reader(), rows, outs, history * heap.stack, outer)


def _gather_whole_chunks(reader: ChunkReader, rows: Parts, outs: Parts, planes: int, outer: int) -> None:
    """For rows that are chunks. Each is decoded once, on any thread, and straight into its first place if it can be."""
    places: dict[int, list[np.ndarray]] = {}
    for part, out in zip(rows, outs, strict=True):
        stacks = out.reshape(-1, outer, planes, reader.spec.row_bytes // outer)
        for number, row in enumerate(part.ravel().tolist()):
            places.setdefault(row, []).append(stacks[number // planes, :, number % planes])

    def fill(row: int) -> None:
        first = places[row][0]
        frame = 0 if row < 0 else reader.chunk(row, first[0] if outer == 1 else None).reshape(first.shape)
        for place in places[row][1:] if np.may_share_memory(frame, first) else places[row]:
            place[...] = frame

    parallel.apply(fill, sorted(places), reader.spec.row_bytes)


def _gather(reader: ChunkReader, rows: Parts, outs: Parts, planes: int, outer: int) -> None:
    """Works on a slice of the batch at a time, in which each frame is decoded once."""
    step = max(1, _SLICE_BYTES // sum(out.shape[1] for out in outs))
    for at in range(0, len(outs[0]), step):
        distinct = sorted_set(np.concatenate([part[at : at + step].ravel() for part in rows]))
        frames = reader.rows(distinct)
        for part, out in zip(rows, outs, strict=True):
            places = np.searchsorted(distinct, part[at : at + step]).reshape(-1, planes)
            stacks = out[at : at + step].reshape(len(places), outer, planes, -1)
            if outer == 1:
                frames.take(places, axis=0, out=stacks[:, 0], mode="clip")
                continue
            for plane in range(planes):
                stacks[:, :, plane] = frames[places[:, plane]].reshape(len(places), outer, -1)


def appender(to: Destination) -> Callable[..., int]:
    """A function that appends steps to this destination: see ``reference_append.append``."""
    return partial(reference_append.append, to)
