"""Reuse of large arrays. The page faults of fresh memory can cost more than decoding a batch into it."""

import math
import sys
from typing import Any

import numpy as np

_SMALLEST = 128 * 1024  # The allocator itself reuses anything smaller.
_LINE = 64

Blocks = list[tuple[np.ndarray, int]]  # each with the offset of its first whole cache line


def _references(blocks: Blocks, index: int) -> int:
    return sys.getrefcount(blocks[index][0])


_UNUSED = _references([(np.empty(0), 0)], 0)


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
        self._blocks: Blocks = []
        self._most, self._budget = blocks, budget

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if not _SMALLEST <= size <= self._budget or dtype.hasobject:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, *self._take(size + _LINE))

    def _take(self, size: int) -> tuple[np.ndarray, int]:
        blocks = self._blocks
        for index in range(len(blocks) - 1, -1, -1):  # The block used last is the likeliest to be in cache.
            if size <= blocks[index][0].size <= 2 * size and _references(blocks, index) == _UNUSED:
                blocks.append(blocks.pop(index))
                return blocks[-1]
        while blocks and (len(blocks) >= self._most or sum(len(block) for block, _ in blocks) + size > self._budget):
            del blocks[0]
        block = np.empty(size, np.uint8)
        blocks.append((block, -block.ctypes.data % _LINE))
        return blocks[-1]

    def clear(self) -> None:
        self._blocks.clear()
