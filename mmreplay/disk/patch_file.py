"""Patch files, by which a commit writes what has changed in an array, and not whole shards.

An entry of a patch is a row of a resident array, or a stored chunk of a mapped one. It takes the place of the same
entry in the shards and in earlier patches. Zarr does not read patches, so a closed store has none.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from mmreplay.disk.codecs import RESIDENT
from mmreplay.disk.codecs.base import CorruptChunk
from mmreplay.disk.layout import Spec
from mmreplay.disk.memory_maps import MappedFile
from mmreplay.disk.stored import FULL, HEADER_BYTES, OTHER_VERSION, Group, Stamp, StoredPatch
from mmreplay.errors import DamageError
from mmreplay.runtime.caching import cached_property

_INDEX_AT = HEADER_BYTES + 8  # after the index's own size
_NUMBER = np.dtype("<i8")


def has_rows(spec: Spec) -> bool:
    """Whether an array's entries are rows, and not chunks."""
    return spec.codec is RESIDENT


class Entries(NamedTuple):
    rows: np.ndarray  # the first row of each
    values: np.ndarray  # (n, bytes of a row) for rows; for chunks, (n, 1) objects that are bytes

    def at(self, places: np.ndarray) -> Entries:
        return Entries(self.rows.take(places), self.values.take(places, axis=0))

    def then(self, later: Entries) -> Entries:
        """Both, in order of their rows. Of two entries for one row, the later wins."""
        rows, values = (np.concatenate(pair) for pair in zip(self, later, strict=True))
        return Entries(rows, values).latest()

    def latest(self) -> Entries:
        order = np.argsort(self.rows, kind="stable")
        return self.at(order[np.diff(self.rows[order], append=-1) != 0])


def as_values(chunks: list[bytes]) -> np.ndarray:
    values = np.empty((len(chunks), 1), object)
    values[:, 0] = chunks
    return values


def _block(dtype: np.dtype, shape: tuple[int, ...], count: int) -> Spec:
    """The index, and the rows of a resident array, are each compressed as one chunk."""
    return Spec("", dtype, shape, RESIDENT, count, count)


def pack(group: Group, spec: Spec, stamp: Stamp, entries: Entries) -> list[Any]:
    """The buffers that make up a patch file, for entries in order."""
    count, numbers = len(entries.rows), entries.rows[:, None]
    body: Any
    if has_rows(spec):
        body = [RESIDENT.encode(_block(spec.dtype, spec.shape, count), entries.values).data]
    else:
        body = entries.values[:, 0].tolist()
        numbers = np.stack([entries.rows, list(map(len, body))], axis=1)
        body = [b"".join(body)]
    index = RESIDENT.encode(_block(_NUMBER, numbers.shape[1:], count), numbers.astype(_NUMBER)).data
    return [group.header(spec, FULL, stamp), len(index).to_bytes(8, "little"), index, *body]


class Patch:
    """A patch file. It is mapped at once, and read when its entries are first needed."""

    def __init__(self, group: Group, spec: Spec, stored: StoredPatch) -> None:
        self.file = MappedFile(group.patch_file(spec, stored.stamp))
        self._group, self._spec, self.stored = group, spec, stored

    def _decode(self, what: str, block: Spec, start: int, stop: int) -> np.ndarray:
        try:
            self.file.expect(start, min(stop, self.file.size))
            return RESIDENT.decode(block, self.file.read(start, stop))
        except CorruptChunk as error:
            raise DamageError(self.file.path, f"the patch's {what} {error}") from None

    @cached_property
    def _index(self) -> tuple[np.ndarray, int]:
        """The row of each entry, with its size if it is a chunk; and where the entries begin."""
        if self._group.check_header(self.file, self._spec, FULL)[0] != self.stored.stamp:
            raise DamageError(self.file.path, OTHER_VERSION)
        end = _INDEX_AT + int.from_bytes(self.file.read(HEADER_BYTES, _INDEX_AT), "little")
        block = _block(_NUMBER, (1 if has_rows(self._spec) else 2,), self.stored.entries)
        numbers = self._decode("index", block, _INDEX_AT, end).view(_NUMBER)
        if (numbers[1:, 0] <= numbers[:-1, 0]).any():
            raise DamageError(self.file.path, "the patch's index is out of order")
        return numbers, end

    def _part(self, start: int, stop: int) -> slice:
        """The positions of the entries in this range of rows that still count."""
        bounds = max(start, self.stored.start), min(stop, self.stored.stop)
        return slice(*np.searchsorted(self._index[0][:, 0], bounds))

    @cached_property
    def _values(self) -> np.ndarray:
        block = _block(self._spec.dtype, self._spec.shape, self.stored.entries)
        return self._decode("block of rows", block, self._index[1], self.file.size)

    def chunks(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The first row, the offset and the size of each chunk in this range."""
        (numbers, first), part, spec = self._index, self._part(start, stop), self._spec
        rows, sizes = numbers.T
        plausible = (sizes > 4) & (sizes <= spec.codec.most_bytes(spec)) & (rows % spec.chunk_rows == 0)
        if not plausible.all() or first + sizes.sum() != self.file.size:
            raise DamageError(self.file.path, "the patch's index does not fit the file")
        return rows[part], (first + np.cumsum(sizes) - sizes)[part], sizes[part]

    def entries(self, start: int = 0, stop: int = FULL) -> Entries:
        if has_rows(self._spec):
            return Entries(self._index[0][(part := self._part(start, stop)), 0], self._values[part])
        rows, offsets, sizes = self.chunks(start, stop)
        self.file.expect(0, self.file.size)
        places = zip(offsets.tolist(), sizes.tolist(), strict=True)
        return Entries(rows, as_values([self.file.read(at, at + size) for at, size in places]))
