"""Reuse of large arrays. The page faults of fresh memory can cost more than decoding a batch into it."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

_SMALLEST = 128 * 1024  # The allocator itself reuses anything smaller.
_LINE = 64  # bytes in a cache line


class _Block(NamedTuple):
    memory: np.ndarray
    offset: int  # of its first whole cache line


Blocks = list[_Block]


def _references(blocks: Blocks, index: int) -> int:
    """It takes the list, and not the block, so that the count includes no variable of the caller's."""
    return sys.getrefcount(blocks[index].memory)


_UNUSED = _references([_Block(np.empty(0), 0)], 0)  # the count for a block that only its list refers to


def grown(array: np.ndarray, rows: int, fill: Any = None) -> np.ndarray:
    """``array``, or a copy of it with at least this many rows. New rows are zeros unless ``fill`` is given."""
    if len(array) >= rows:
        return array
    larger = np.zeros((rows, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    if fill is not None:
        larger[len(array) :] = fill
    return larger


class Recycler:
    """Hands out memory again once nothing refers to it. Every view or tensor of an array keeps its block alive."""

    def __init__(self, blocks: int, budget: int) -> None:
        self._blocks: Blocks = []  # from the one that was handed out longest ago
        self._most = blocks
        self._budget = budget  # in bytes

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if not _SMALLEST <= size <= self._budget or dtype.hasobject:
            return np.empty(shape, dtype)
        memory, offset = self._take(size + _LINE)
        return np.ndarray(shape, dtype, memory, offset)

    def _take(self, size: int) -> _Block:
        blocks = self._blocks
        for index in range(len(blocks) - 1, -1, -1):  # The block used last is the likeliest to be in cache.
            fits = size <= blocks[index].memory.size <= 2 * size
            if fits and _references(blocks, index) == _UNUSED:
                blocks.append(blocks.pop(index))
                return blocks[-1]
        while blocks and not self._has_room(size):
            del blocks[0]
        memory = np.empty(size, np.uint8)
        blocks.append(_Block(memory, -memory.ctypes.data % _LINE))
        return blocks[-1]

    def _has_room(self, size: int) -> bool:
        if len(self._blocks) >= self._most:
            return False
        return sum(block.memory.size for block in self._blocks) + size <= self._budget

    def clear(self) -> None:
        self._blocks.clear()
