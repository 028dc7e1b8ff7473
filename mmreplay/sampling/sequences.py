"""Assembling windows of consecutive steps of one environment."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from mmreplay.batch import Batch
from mmreplay.errors import ArgumentError
from mmreplay.kernel.interface import T
from mmreplay.sampling.drafts import INDEX_BYTES, Draft, chosen, named, nester
from mmreplay.sampling.samplers import Pool
from mmreplay.store import Contents
from mmreplay.values import checks
from mmreplay.values.arrays import contains
from mmreplay.values.schema import Leaf, Schema

_WINDOW_CELLS = 1 << 20


class Sequences:
    """The checked options of one ``sample_sequences`` or ``get_sequences``."""

    def __init__(
        self, contents: Contents, schema: Schema, fields: Any, stride: Any = 1, complete: Any = False, **window: Any
    ) -> None:
        length, before, pad = window["length"], window["before"], window["pad"]
        self.contents, self.schema, self._stride = contents, schema, checks.whole("stride", stride, 1)
        self._cross = checks.flag("cross_episodes", window["cross_episodes"])
        self._complete = checks.flag("complete", complete)
        capacity = contents.commit.capacity
        self._length, self._before = checks.whole("length", length, 1), checks.whole("before", before, 0)
        self.total = self._before + self._length
        if self.total > capacity:
            raise ArgumentError(f"length: got {self.total:,} steps with the burn-in, over the capacity of {capacity:,}")
        checks.one_of("pad", pad, "zero", "edge", None)
        self._pad, self.reach = pad, (self._before, self._length)
        self.test_key = *self.reach, self._stride, self._cross, not pad
        self._leaves = chosen(schema, list(fields) if isinstance(fields, Mapping) else fields)
        self._times: dict[Leaf, range] = dict.fromkeys(self._leaves, range(self.total))
        for field, part in fields.items() if isinstance(fields, Mapping) else ():
            self._times.update(dict.fromkeys(named(schema, field), self._time(field, part)))
        self._nest = nester(schema, self._leaves)
        self.bytes_each = INDEX_BYTES * self.total + sum(leaf.nbytes * len(at) for leaf, at in self._times.items())

    def _time(self, field: Any, part: Any) -> range:
        try:
            times = range(self.total)[slice(None) if part is None else part]
        except (TypeError, ValueError, IndexError):
            times = None
        if not isinstance(times, range) or not times:
            raise ArgumentError(f"fields[{field!r}]: got {part!r}, expected None or a slice of the {self.total} steps")
        return times

    def pool(self, members: np.ndarray | None, bounds: np.ndarray | None) -> Pool:
        """The anchors."""
        pool = Pool(self.contents.steps, members, self._stride, None, "anchors on the stride", bounds)
        if not self._pad:
            return pool._replace(test=partial(self._is_full, bounds), what=f"full windows of {self.total} steps")
        if self._complete:
            return pool._replace(test=partial(self._is_complete, bounds), what="complete windows")
        return pool

    def refusal(self, step: int) -> Exception:
        return ArgumentError(f"ids: step {step} has no full window of {self.total} steps, and pad=None")

    def _walk(self, bounds: np.ndarray | None, anchors: np.ndarray, length: int, *, backward: bool) -> np.ndarray:
        paths = self.contents.steps.walk(anchors, length, backward=backward, cross_episodes=self._cross)
        if bounds is not None:
            paths[~np.logical_and.accumulate(contains(bounds, paths), axis=1)] = -1
        if self._cross and self.contents.steps.dropped is not None:
            paths[np.logical_or.accumulate(self.contents.steps.are_dropped(paths), axis=1)] = -1
        return paths

    def _windows(self, bounds: np.ndarray | None, anchors: np.ndarray) -> np.ndarray:
        """(n, before + length) ids, with -1 where there is no step."""
        ahead = self._walk(bounds, anchors, self._length, backward=False)
        if not self._before:
            return ahead
        return np.concatenate([self._walk(bounds, anchors, self._before + 1, backward=True)[:, :0:-1], ahead], axis=1)

    def _in_parts(self, anchors: np.ndarray) -> list[np.ndarray]:
        return np.array_split(anchors, 1 + len(anchors) * self.total // _WINDOW_CELLS)

    def _is_complete(self, bounds: np.ndarray | None, anchors: np.ndarray) -> np.ndarray:
        """Whether a window is full, or is cut short by the end of an episode that no later step can follow in it."""
        steps, found = self.contents.steps, []
        for part in self._in_parts(anchors):
            ahead = self._walk(bounds, part, self._length, backward=False)
            last = ahead.max(axis=1)
            ended = self.contents.flag("terminated", last) | self.contents.flag("truncated", last)
            may_grow = steps.are_newest(last) & (self._cross | ~ended)
            found.append((ahead[:, -1] >= 0) | ((steps.walk(last, 2)[:, 1] < 0) & ~may_grow))
        return np.concatenate(found)

    def _is_full(self, bounds: np.ndarray | None, anchors: np.ndarray) -> np.ndarray:
        if self._cross or bounds is not None:
            return np.concatenate([(self._windows(bounds, part) >= 0).all(axis=1) for part in self._in_parts(anchors)])
        steps = self.contents.steps
        first, last = (steps.advance(anchors, np.full(len(anchors), by)) for by in (-self._before, self._length - 1))
        return steps.column(T, last) - steps.column(T, first) + 1 == self.total

    def draft(self, pool: Pool, anchors: np.ndarray, rng: np.random.Generator) -> Draft:
        ids = sources = self._windows(pool.bounds, anchors)
        valid = ids >= 0
        if self._pad == "edge":
            first = np.where(valid, ids, anchors[:, None]).min(axis=1, keepdims=True)
            sources = np.maximum.accumulate(np.maximum(ids, first), axis=1)  # Ids grow along a window.
        reading, values = self.contents.reading(), dict[Leaf, np.ndarray]()
        for times in dict.fromkeys(self._times.values()):
            leaves = tuple(leaf for leaf in self._leaves if self._times[leaf] == times)
            part = sources if times == range(self.total) else sources.take(times, axis=1)
            values.update(zip(leaves, self.contents.read(reading, leaves, part), strict=True))
        is_first = valid & (self.contents.steps.column(T, ids) == 0)
        facts = {"ids": ids, "anchors": anchors, "valid": valid, "is_first": is_first}
        batch = Batch(self._nest([values[leaf] for leaf in self._leaves]), facts)
        return Draft(reading, lambda: batch, ids)
