"""An array indexed by ever-growing numbers, of which only a recent range is kept."""

from collections.abc import Iterator

import numpy as np

_SMALLEST = 256  # rows in a new ring


def column_of(rows: np.ndarray, name: str | None) -> np.ndarray:
    """A column as opaque values, which NumPy copies a row at a time, and not a number at a time."""
    if rows.dtype.fields is None or name is None:
        return rows
    dtype, offset = rows.dtype.fields[name][:2]
    if not dtype.shape:
        return rows[name]
    return rows.getfield(f"V{dtype.itemsize}", offset)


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
        grown = Ring(self.data.dtype)
        grown.data = np.zeros(self._size_for(needed), self.data.dtype)
        for at, piece in self.pieces(start, used):
            for first, target in grown.pieces(at, at + len(piece)):
                source = piece[first - at : first - at + len(target)]
                target.view(np.uint8)[:] = source.view(np.uint8)
        self.data = grown.data

    def _size_for(self, needed: int) -> int:
        """Large steps up to the expected size, so that there are few copies. Small ones past it, to waste little."""
        if needed > self._expected:
            return needed + needed // 4
        if 8 * needed > self._expected:
            return self._expected
        return 4 * needed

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
        parts = [self.data[:0][column]]  # An empty range too must give the column's dtype and shape.
        for _, piece in self.pieces(start, stop):
            parts.append(piece[column])
        return np.concatenate(parts)

    def copy(self, start: int, out: np.ndarray) -> np.ndarray:
        """Fill ``out`` with the rows from ``start`` on.

        It copies between memoryviews, because NumPy would let go of the GIL, and then wait to get it back.
        """
        for at, piece in self.pieces(start, start + len(out)):
            target = out[at - start : at - start + len(piece)]
            target.view(np.uint8).data[:] = piece.view(np.uint8).data
        return out

    def write(self, start: int, values: np.ndarray, column: str | None = None) -> None:
        for at, piece in self.pieces(start, start + len(values)):
            target = column_of(piece, column)
            part = values[at - start : at - start + len(piece)]
            if part.ndim > 1:
                part = part.reshape(-1).view(target.dtype)  # one opaque value for each row
            target[:] = part

    def clear(self, start: int, stop: int) -> None:
        for _, piece in self.pieces(start, stop):
            piece.view(np.uint8)[:] = 0

    def put(self, rows: np.ndarray, values: np.ndarray, column: str) -> None:
        self.data[column][rows % len(self.data)] = values

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.data[rows % len(self.data)]
