"""A random order that is worked out as it is used, so that an epoch starts at once and holds no list of its steps."""

from collections.abc import Iterator

import numpy as np

_AT_ONCE = 1 << 13  # numbers that are permuted together
_MOST_LISTED = 1 << 16  # Up to this many, a plain permutation is small and quick enough.
_ROUNDS = 8  # of the Feistel network


def shuffled(rng: np.random.Generator, count: int, size: int) -> Iterator[np.ndarray]:
    """Each number below ``count`` once, ``size`` at a time. The generator is used only during this call."""
    if count <= _MOST_LISTED:
        order = rng.permutation(count)
        return (order[at : at + size] for at in range(0, count, size))
    bits = (count - 1).bit_length()
    high = 2 ** (bits // 2)  # how many values the high half of a number's bits can have
    low = 2 ** (bits - bits // 2)
    tables = []
    for _ in range(_ROUNDS // 2):
        tables.append(rng.integers(high, size=low))  # by the low half: which bits to flip in the high half
        tables.append(rng.integers(low, size=high))
    return _in_batches(_permuted(tables, count), size)


def _permuted(tables: list[np.ndarray], count: int) -> Iterator[np.ndarray]:
    """A Feistel network, in which each half of a number's bits in turn looks up which to flip in the other.

    Every round can be undone, so all the numbers of that many bits come out once. Those that are too large are skipped.
    """
    low, high = len(tables[0]), len(tables[1])
    for at in range(0, high * low, _AT_ONCE):
        numbers = np.arange(at, min(at + _AT_ONCE, high * low))
        left = numbers // low
        right = numbers & (low - 1)
        for table in tables:
            left, right = right, left ^ table.take(right)
        numbers = left * low + right
        yield numbers.compress(numbers < count)


def _in_batches(parts: Iterator[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """The same numbers, ``size`` at a time. The last batch may be shorter."""
    held = []
    count = 0
    for part in parts:
        held.append(part)
        count += len(part)
        if count >= size:
            joined = np.concatenate(held)
            stop = count - count % size
            yield from joined[:stop].reshape(-1, size)
            held = [joined[stop:]]
            count -= stop
    if count:
        yield np.concatenate(held)
