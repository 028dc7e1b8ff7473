"""The kernel in C. ``reference`` has the same functions, and explains each."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np

import mmreplay.kernel._native as _native
from mmreplay.kernel import reference
from mmreplay.kernel.interface import OPAQUE, Decode, Destination, Slot, Targets, address
from mmreplay.runtime import limits, parallel

if TYPE_CHECKING:
    from mmreplay.disk.heap import Heap

NAME = "kernel"
take, add_checksums, compress_frames = _native.take, _native.add_checksums, _native.compress_frames
walk, advance, link_forward, scale = _native.walk, _native.advance, _native.link_forward, _native.scale
tree_set, tree_find, overwrite, fill_ring = _native.tree_set, _native.tree_find, _native.overwrite, _native.fill_ring

_PROBLEMS = "does not match its checksum", "does not decompress", "cannot be read: the file shrank, or the disk failed"


def plan_read(heap: Heap, targets: Targets, history: int, outer: int) -> Decode:
    if heap.spec.codec.kernel_kind == OPAQUE:
        return reference.plan_read(heap, targets, history, outer)
    while True:
        staged, mapped = heap.staging.blocks, heap.maps.ready
        places = _native.locate(heap.numbers, heap.links.data, staged.directory, mapped.directory, targets)
        if places is not None:
            return partial(_gather, heap, places, targets, history, outer, (staged, mapped))
        heap.map_rows([heap.rows(refs) for refs, _ in targets])


def _gather(heap: Heap, places: bytes, targets: Targets, history: int, outer: int, owners: object) -> None:
    """``places`` holds bare addresses. ``owners`` is passed along only to keep that memory alive."""
    if fault := _native.gather(heap.numbers, places, targets, history, outer, parallel.threads):
        raise heap.damage(fault[1], _PROBLEMS[fault[0] - 1])


@lru_cache(maxsize=16)
def _slot_table(slots: tuple[Slot, ...], row: np.dtype) -> bytes:
    table = np.zeros((len(slots), 8 + limits.DIMENSIONS), np.int64)
    for entry, (role, dtype, shape, rounds, column, heap) in zip(table, slots, strict=True):
        offset = row.fields[column][1] if column else 0  # type: ignore[index]
        size = dtype.itemsize * np.prod(shape, dtype=np.int64)
        entry[: 8 + len(shape)] = ord(dtype.kind), dtype.itemsize, rounds, role, offset, heap, size, len(shape), *shape
    return table.tobytes()


def appender(to: Destination) -> Callable[..., int]:
    """C gets bare addresses, so that a call need not look any array up. ``to`` rides along to keep them alive."""
    words = array("q", [*map(address, to[:3]), len(to.ring), len(to.envs), len(to.heaps)])
    for numbers, links, staged, *per_env in to.heaps:
        words.extend([*map(address, (numbers, links, staged.directory, *per_env)), len(links)])
    return partial(_native.append, to, words.tobytes(), _slot_table(to.slots, to.ring.dtype))
