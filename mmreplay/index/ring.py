"""An array indexed by ever-growing numbers, of which only a recent range is kept."""

from collections.abc import Iterator

import numpy as np

_SMALLEST = 256


def column_of(rows: np.ndarray, name: str | None) -> np.ndarray:
    """A column as opaque values, which NumPy copies a row at a time, and not a number at a time."""
    if rows.dtype.fields is None or name is None:
        return rows
    dtype, offset = rows.dtype.fields[name][:2]
    return rows.getfield(f"V{dtype.itemsize}", offset) if dtype.shape else rows[name]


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
        if column is None:
            return self.copy(start, np.empty(max(0, stop - start), self.data.dtype))
        return np.concatenate([self.data[:0][column], *(piece[column] for _, piece in self.pieces(start, stop))])

    def copy(self, start: int, out: np.ndarray) -> np.ndarray:
        """Fill ``out`` with the rows from ``start`` on. NumPy would let go of the GIL, and wait to get it back."""
        for at, piece in self.pieces(start, start + len(out)):
            out[at - start : at - start + len(piece)].view(np.uint8).data[:] = piece.view(np.uint8).data
        return out

    def write(self, start: int, values: np.ndarray, column: str | None = None) -> None:
        for at, piece in self.pieces(start, start + len(values)):
            part, target = values[at - start : at - start + len(piece)], column_of(piece, column)
            target[:] = part.reshape(-1).view(target.dtype) if part.ndim > 1 else part

    def clear(self, start: int, stop: int) -> None:
        for _, piece in self.pieces(start, stop):
            piece.view(np.uint8)[:] = 0

    def put(self, rows: np.ndarray, values: np.ndarray, column: str) -> None:
        self.data[column][rows % len(self.data)] = values

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.data[rows % len(self.data)]
