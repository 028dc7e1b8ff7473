"""Checks on the ids that a caller passes, and the generators that draw new ones."""

from __future__ import annotations

import os
import weakref
from typing import Any, Protocol

import numpy as np

from mmreplay import casting
from mmreplay.errors import ArgumentError, EvictedError, FieldError, IdError
from mmreplay.index.steps import Steps
from mmreplay.sampling import select


def as_ids(ids: Any) -> np.ndarray:
    """A new int64 array of the same shape."""
    try:
        array = casting.as_array(ids, "ids")
    except FieldError:
        raise ArgumentError(f"ids: got {ids!r:.80}, expected integers") from None
    if array.dtype.kind not in "iu" and array.size:
        raise ArgumentError(f"ids: got {array.dtype}, expected integers")
    return array.astype(np.int64, order="C")


def check_issued(steps: Steps, ids: np.ndarray, least: int) -> None:
    if ids.size and (ids.max() >= steps.stop or ids.min() < least):
        bad = ids[(ids >= steps.stop) | (ids < least)].flat[0]
        raise IdError(f"ids: got {bad}, which names no step. The store has range({steps.start}, {steps.stop})")


def check_stored(steps: Steps, members: np.ndarray | None, ids: np.ndarray) -> None:
    check_issued(steps, ids, 0)
    if ids.size and ids.min() < steps.start:
        raise EvictedError(f"ids: step {ids.min()} has been evicted. The store has range({steps.start}, {steps.stop})")
    if members is not None and not (inside := select.contains(members, ids)).all():
        raise IdError(f"ids: step {ids[~inside].flat[0]} is not in this view")


class Random(Protocol):
    _rng: np.random.Generator


_owners: weakref.WeakSet[Random] = weakref.WeakSet()


def reseed_after_fork(owner: Random) -> None:
    """Forked workers would otherwise all draw the same ids."""
    _owners.add(owner)


def _reseed() -> None:
    for owner in _owners:
        owner._rng.bit_generator.state = np.random.PCG64().state


os.register_at_fork(after_in_child=_reseed)
