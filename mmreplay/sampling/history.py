"""Stacking the last few observations of an episode at read time."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay import checks, limits
from mmreplay.errors import ArgumentError
from mmreplay.index.steps import Steps, T
from mmreplay.sampling.reading import Reading
from mmreplay.schema import FRAMES, Leaf


@dataclass(frozen=True)
class History:
    """The last ``k`` observations, oldest first, with an episode's first one repeated before its start.

    They go on a new axis of the observation at ``axis``, or with ``concat`` are joined along an existing one: three
    (3, 84, 84) images give (3, 3, 84, 84), or (9, 84, 84). A plain ``history=k`` means ``History(k)``.
    """

    k: int
    axis: int = 0
    concat: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", checks.whole("history", self.k, 1, limits.STACK))
        object.__setattr__(self, "axis", checks.whole("axis", self.axis, -limits.DIMENSIONS, limits.DIMENSIONS))


def checked(history: Any) -> History | None:
    if type(history) is int and history == 1:
        return None
    if isinstance(history, History):
        return history
    return History(history) if checks.whole("history", history, 1, limits.STACK) > 1 else None


def is_stored(steps: Steps, ids: np.ndarray, k: int) -> np.ndarray:
    """Whether none of each step's history has been evicted."""
    return (steps.walk(ids, k, backward=True) >= 0).sum(axis=1) == np.minimum(steps.column(T, ids) + 1, k)


def past(steps: Steps, ids: np.ndarray, k: int) -> np.ndarray:
    """(n, k): the steps up to each of ``ids``, oldest first, with the earliest repeated."""
    paths = steps.walk(ids, k, backward=True)
    return np.minimum.accumulate(np.where(paths < 0, ids[:, None], paths), axis=1)[:, ::-1]


def _layout(history: History, leaf: Leaf) -> tuple[int, tuple[int, ...]]:
    """The axis, counted from the front, and the shape of a leaf with its history."""
    shape, k = leaf.shape, history.k
    dimensions = len(shape) + (not history.concat)
    if not -dimensions <= history.axis < dimensions:
        raise ArgumentError(f"history: got axis {history.axis}, which {leaf.label} of shape {shape} does not have")
    axis = history.axis % dimensions
    return axis, (*shape[:axis], k * shape[axis], *shape[axis + 1 :]) if history.concat else (
        *shape[:axis],
        k,
        *shape[axis:],
    )


def arrange(history: History, leaf: Leaf, values: np.ndarray, out: np.ndarray) -> None:
    """Copy values shaped (n, k or 1, ...) into their places in ``out``."""
    axis = _layout(history, leaf)[0]
    out.reshape(len(out), *leaf.shape[:axis], history.k, *leaf.shape[axis:])[...] = np.moveaxis(values, 1, 1 + axis)


def read(reading: Reading, history: History, leaf: Leaf, paths: np.ndarray) -> np.ndarray:
    """A leaf of obs or next_obs for the last step of each of ``paths``, with its history."""
    table, (axis, shape) = reading.table, _layout(history, leaf)
    out = table.outputs.empty((len(paths), *shape), leaf.dtype)
    if leaf.place != FRAMES:
        return out
    refs = np.ascontiguousarray(table.steps.column(f"ref_{leaf.name}", paths))
    if leaf.path[0] == "next_obs":
        refs = np.concatenate([refs[:, 1:], table.steps.column(leaf.column, paths[:, -1:])], axis=1)
    outer = math.prod(leaf.shape[:axis])
    if leaf.stack == 1 or outer == leaf.outer == 1:
        reading.stacks(leaf, refs, out, history.k, outer)
    else:
        whole = table.outputs.empty(refs.shape + leaf.shape, leaf.dtype)
        reading.stacks(leaf, refs, whole)
        reading.afterwards(lambda: arrange(history, leaf, whole, out))
    return out
