"""Assembling windows of consecutive steps of one environment."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmreplay import checks
from mmreplay.batch import Batch
from mmreplay.errors import ArgumentError
from mmreplay.kernel.interface import T
from mmreplay.sampling.drafts import INDEX_BYTES, Draft, chosen, named, nested
from mmreplay.sampling.ids import contains
from mmreplay.schema import Leaf, Schema
from mmreplay.store.contents import Contents

_WINDOW_CELLS = 1 << 20


class Sequences:
    """The checked options of one ``sample_sequences`` or ``get_sequences``."""

    def __init__(
        self, contents: Contents, schema: Schema, length: Any, before: Any, pad: Any, cross: Any, fields: Any
    ) -> None:
        self._contents, self._schema, self._cross = contents, schema, checks.flag("cross_episodes", cross)
        self.members: np.ndarray | None = None  # the steps that a view limits the windows to
        capacity = contents.commit.capacity
        self._length, self._before = checks.whole("length", length, 1), checks.whole("before", before, 0)
        self.total = self._before + self._length
        if self.total > capacity:
            raise ArgumentError(f"length: got {self.total:,} steps with the burn-in, over the capacity of {capacity:,}")
        checks.one_of("pad", pad, "zero", "edge", None)
        self.pad = pad
        self._leaves = chosen(schema, list(fields) if isinstance(fields, Mapping) else fields)
        self._times: dict[Leaf, range] = dict.fromkeys(self._leaves, range(self.total))
        for field, part in fields.items() if isinstance(fields, Mapping) else ():
            self._times.update(dict.fromkeys(named(schema, field), self._time(field, part)))

    def _time(self, field: Any, part: Any) -> range:
        try:
            times = range(self.total)[slice(None) if part is None else part]
        except (TypeError, ValueError, IndexError):
            times = None
        if not isinstance(times, range) or not times:
            raise ArgumentError(f"fields[{field!r}]: got {part!r}, expected None or a slice of the {self.total} steps")
        return times

    def check_size(self, name: str, count: int) -> None:
        size = sum(leaf.nbytes * len(times) for leaf, times in self._times.items()) // self.total
        checks.fits_memory(f"{name} and length", count * self.total, size + INDEX_BYTES)

    def _walk(self, anchors: np.ndarray, length: int, *, backward: bool) -> np.ndarray:
        paths = self._contents.steps.walk(anchors, length, backward=backward, cross_episodes=self._cross)
        if self.members is not None:
            paths[~np.logical_and.accumulate(contains(self.members, paths), axis=1)] = -1
        return paths

    def windows(self, anchors: np.ndarray) -> np.ndarray:
        """(n, before + length) ids, with -1 where there is no step."""
        ahead = self._walk(anchors, self._length, backward=False)
        if not self._before:
            return ahead
        return np.concatenate([self._walk(anchors, self._before + 1, backward=True)[:, :0:-1], ahead], axis=1)

    def is_full(self, anchors: np.ndarray) -> np.ndarray:
        if self._cross or self.members is not None:
            step = max(1, _WINDOW_CELLS // self.total)
            return np.concatenate(
                [(self.windows(anchors[at : at + step]) >= 0).all(axis=1) for at in range(0, len(anchors), step)]
            )
        steps = self._contents.steps
        first, last = (steps.advance(anchors, np.full(len(anchors), by)) for by in (-self._before, self._length - 1))
        return steps.column(T, last) - steps.column(T, first) + 1 == self.total

    def draft(self, anchors: np.ndarray) -> Draft:
        ids = sources = self.windows(anchors)
        valid = ids >= 0
        if self.pad is None and not valid.all():
            short = int(anchors[~valid.all(axis=1)][0])
            raise ArgumentError(f"ids: step {short} has no full window of {self.total} steps, and pad=None")
        if self.pad == "edge":
            first = np.where(valid, ids, anchors[:, None]).min(axis=1, keepdims=True)
            sources = np.maximum.accumulate(np.maximum(ids, first), axis=1)  # Ids grow along a window.
        reading, values = self._contents.reading(), dict[Leaf, np.ndarray]()
        for times in dict.fromkeys(self._times.values()):
            leaves = tuple(leaf for leaf in self._leaves if self._times[leaf] == times)
            part = sources if times == range(self.total) else sources.take(times, axis=1)
            values.update(zip(leaves, self._contents.read(reading, leaves, part), strict=True))
        is_first = valid & (self._contents.steps.column(T, ids) == 0)
        facts = {"ids": ids, "anchors": anchors, "valid": valid, "is_first": is_first}
        batch = Batch(nested(self._schema, self._leaves, [values[leaf] for leaf in self._leaves]), facts)
        return Draft(reading, lambda: batch)
