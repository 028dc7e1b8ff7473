"""Reading fields for ids, in two parts: what is in RAM at once, and the frames when ``finish`` is called."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from mmreplay import trees
from mmreplay.errors import ArgumentError, DamageError
from mmreplay.schema import COLUMN, FRAMES, Leaf, Schema
from mmreplay.storage.heap import Heap, Targets
from mmreplay.store.table import Columns, Table

_MOST_CACHED = 64


def named(schema: Schema, field: Any) -> list[Leaf]:
    """The leaves of a field, given as a name or as a tuple of keys."""
    path = field if isinstance(field, tuple) and field else (field,)
    leaves = schema.under(*path)
    if not leaves:
        raise ArgumentError(f"fields: got {field!r}, expected some of {', '.join(map(repr, schema.fields))}")
    return leaves


def chosen(schema: Schema, fields: Any) -> tuple[Leaf, ...]:
    """The leaves that a ``fields`` argument asks for."""
    if fields is None:
        return schema.leaves
    if isinstance(fields, dict) and any(part is not None for part in fields.values()):
        raise ArgumentError("fields: got slices of time, which only sequences have. Pass a list of names")
    wanted = {
        leaf
        for field in (fields if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields])
        for leaf in named(schema, field)
    }
    return tuple(leaf for leaf in schema.leaves if leaf in wanted)


def nested(schema: Schema, leaves: Sequence[Leaf], values: Sequence[np.ndarray]) -> dict[str, Any]:
    if schema.is_flat:
        return {leaf.path[0]: value for leaf, value in zip(leaves, values, strict=True)}
    return trees.build((leaf.path, value) for leaf, value in zip(leaves, values, strict=True))


class _Plan:
    """How to read some leaves. The columns hold values, or references to frames; the rest is done per leaf."""

    def __init__(self, table: Table, leaves: tuple[Leaf, ...]) -> None:
        self.columns = Columns(table.steps, [leaf.column for leaf in leaves if leaf.place in (COLUMN, FRAMES)])
        self.rest = [(i, leaf, table.heaps.get(leaf.heap)) for i, leaf in enumerate(leaves) if leaf.place != COLUMN]


class Reading:
    """The arrays that this returns are complete only after ``finish``. ``units`` is the length of the batch."""

    __slots__ = ("_afterwards", "_jobs", "_units", "table")

    def __init__(self, table: Table, units: int) -> None:
        self.table, self._units = table, units
        self._jobs: dict[tuple[Heap, int, int | None], Targets] = {}
        self._afterwards: list[Callable[[], Any]] = []

    def leaves(self, leaves: tuple[Leaf, ...], ids: np.ndarray, *, padded: bool = False) -> list[np.ndarray]:
        """An array for each leaf, shaped like ``ids`` and then like the leaf. With ``padded``, -1 gives zeros."""
        table = self.table
        plan = table.cache.get(leaves)
        if plan is None:
            if len(table.cache) >= _MOST_CACHED:
                table.cache.clear()
            plan = table.cache[leaves] = _Plan(table, leaves)
        values = plan.columns.take(ids)
        for index, leaf, heap in plan.rest:
            out = table.outputs.empty(ids.shape + leaf.shape, leaf.dtype)
            if leaf.place == FRAMES:
                refs = np.where(ids < 0, -1, values[index]) if padded else values[index]
                values[index] = out
            else:
                refs = ids
                values.insert(index, out)
            if heap is not None:
                self._jobs.setdefault((heap, 1, None), []).append((refs, out))
        return values

    def stacks(self, leaf: Leaf, refs: np.ndarray, out: np.ndarray, history: int = 1, outer: int | None = None) -> None:
        """Have ``out`` filled as by ``Heap.read``."""
        self._jobs.setdefault((self.table.heaps[leaf.heap], history, outer), []).append((refs, out))

    def afterwards(self, action: Callable[[], Any]) -> None:
        self._afterwards.append(action)

    def finish(self) -> None:
        try:
            for (heap, history, outer), targets in self._jobs.items() if self._units else ():
                heap.read(targets, self._units, history, outer)
        except DamageError as error:
            raise self.table.explain(error) from None
        for action in self._afterwards:
            action()


def read_now(table: Table, leaves: tuple[Leaf, ...], ids: np.ndarray, *, padded: bool = False) -> list[np.ndarray]:
    reading = Reading(table, len(ids))
    values = reading.leaves(leaves, ids, padded=padded)
    reading.finish()
    return values


class Deferred:
    """A reading for any thread to finish. The table has it finished before it lets go of frames."""

    def __init__(self, reading: Reading) -> None:
        self._reading: Reading | None = reading
        self._lock = threading.RLock()
        self.error: Exception | None = None
        reading.table.unfinished.add(self)

    def finish(self, *, cancel: bool = False) -> None:
        with self._lock:
            reading = self._reading
            if reading is None:
                return
            try:
                if not cancel:
                    reading.finish()
            except Exception as error:
                self.error = error
            self._reading = None
        reading.table.unfinished.discard(self)
