"""An array indexed by ever-growing numbers, of which only a recent range is kept."""

from collections.abc import Iterator

import numpy as np

_SMALLEST = 256


class Ring:
    """Row ``i`` is ``data[i % len(data)]``. ``data`` is replaced when the ring grows, so do not hold on to it."""

    def __init__(self, dtype: np.dtype, expected: int = 0) -> None:
        self.data = np.zeros(_SMALLEST, dtype)
        self._expected = expected  # Growth stops here for as long as it is enough.

    def reserve(self, start: int, used: int, stop: int) -> None:
        """Make room for the rows [start, stop), keeping those in [start, used)."""
        needed = stop - start
        if needed <= len(self.data):
            return
        size = needed + needed // 4
        if needed <= self._expected:
            size = self._expected if 8 * needed > self._expected else 4 * needed
        grown = Ring(self.data.dtype)
        grown.data = np.zeros(size, self.data.dtype)
        for at, piece in self.pieces(start, used):
            for offset, target in grown.pieces(at, at + len(piece)):
                target.view(np.uint8)[:] = piece[offset - at : offset - at + len(target)].view(np.uint8)
        self.data = grown.data

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        """The rows [start, stop) as at most two views, each with its first row's number."""
        data = self.data
        while start < stop:
            slot = start % len(data)
            piece = data[slot : slot + stop - start]
            yield start, piece
            start += len(piece)

    def read(self, start: int, stop: int, column: str | None = None) -> np.ndarray:
        """A contiguous copy of the rows [start, stop), or of one column of them."""
        pieces = [self.data[:0], *(piece for _, piece in self.pieces(start, stop))]
        if column is not None:
            return np.concatenate([piece[column] for piece in pieces])
        return np.concatenate([piece.view(np.uint8) for piece in pieces]).view(self.data.dtype)

    def write(self, start: int, values: np.ndarray, column: str | None = None) -> None:
        for at, piece in self.pieces(start, start + len(values)):
            (piece if column is None else piece[column])[:] = values[at - start : at - start + len(piece)]

    def clear(self, start: int, stop: int) -> None:
        for _, piece in self.pieces(start, stop):
            piece.view(np.uint8)[:] = 0

    def put(self, rows: np.ndarray, values: np.ndarray, column: str) -> None:
        self.data[column][rows % len(self.data)] = values

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.data[rows % len(self.data)]
