"""Sampling many stores as one."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from mmreplay import checks, limits
from mmreplay.batch import Batch, concatenate
from mmreplay.errors import ArgumentError, EmptyError, FieldError, IdError
from mmreplay.index import priorities as priority
from mmreplay.sampling.ids import as_ids, check_issued, reseed_after_fork
from mmreplay.sampling.prefetch import Planned, Prefetcher
from mmreplay.sampling.view import View, prefetch_options
from mmreplay.schema import Schema

MOST_STORES = 2**63 // limits.ID

Part = TypeVar("Part")


def checked_shares(shares: Any, stores: int) -> np.ndarray | None:
    if shares is None:
        return None
    listed = shares.tolist() if isinstance(shares, np.ndarray) else shares
    if not isinstance(listed, Sequence) or len(listed) != stores:
        raise ArgumentError(f"shares: got {shares!r}, expected {stores} numbers, one for each store")
    array = np.array([checks.real("shares", share, 0, limits.PRIORITY) for share in shares])
    if not array.any():
        raise ArgumentError("shares: got only zeros, expected at least one above zero")
    return array


def apportion(
    rng: np.random.Generator, count: int, sizes: Sequence[int], shares: np.ndarray | None, replace: bool = True
) -> list[int]:
    """How much of a batch each store gives: its fixed share to within one step, or else at random by size."""
    weights = np.array(sizes, float) if shares is None else shares * (np.array(sizes) > 0)
    if not weights.any():
        raise EmptyError("every store in the mix that has a share is empty. Add steps first, or refresh()")
    if shares is None and not replace:
        if count > sum(sizes):
            raise EmptyError(f"batch_size: got {count:,} with replace=False, but the mix has only {sum(sizes):,} steps")
        owners = np.searchsorted(np.cumsum(sizes), rng.choice(sum(sizes), count, replace=False), side="right")
        return np.bincount(owners, minlength=len(sizes)).tolist()
    if shares is None:
        return rng.multinomial(count, weights / weights.sum()).tolist()
    bounds = np.cumsum(weights)
    return (
        np.diff(np.minimum(np.floor(bounds / bounds[-1] * count + rng.random()), count), prepend=0).astype(int).tolist()
    )


def draw(
    rng: np.random.Generator,
    batch_size: Any,
    sizes: Sequence[int],
    shares: np.ndarray | None,
    replace: bool,
    start: Callable[[list[tuple[int, int]]], Sequence[Callable[[], Part]]],
) -> tuple[list[int], list[Part]]:
    """The numbers of the stores that make up a batch, and their parts of it.

    ``start`` is given (store, count) pairs, and returns a function for each that gives its part. A store whose steps
    are all ineligible, as when it has no full window yet, counts as empty, and the batch is drawn again without it.
    """
    total, left = checks.whole("batch_size", batch_size, 1), list(sizes)
    while True:
        pairs = [(n, count) for n, count in enumerate(apportion(rng, total, left, shares, replace)) if count]
        parts: list[Part] = []
        try:
            for finish in start(pairs):
                parts.append(finish())
            return [number for number, _ in pairs], parts
        except EmptyError:
            left[pairs[len(parts)][0]] = 0
            if not replace or not np.any(left if shares is None else shares * left):
                raise


def locate(ids: Any, stores: int) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of ``join``: the store numbers, and the ids within them."""
    array = as_ids(ids)
    if (bad := (array < -1) | (array // limits.ID >= stores)).any():
        raise IdError(f"ids: got {array[bad].flat[0]}, which is not from this mix of {stores} stores")
    return array // limits.ID, np.where(array < 0, array, array % limits.ID)


def join(numbers: Sequence[int], batches: Sequence[Batch]) -> Batch:
    """One batch from those of the stores with these numbers, with each store's number in the top bits of its ids."""
    for number, batch in zip(numbers, batches, strict=True):
        for name in {"ids", "anchors"} & batch._facts.keys():
            ids = batch._facts[name]
            batch._facts[name] = np.where(ids < 0, ids, ids + number * limits.ID)
    return concatenate(batches)


def check_alike(schemas: Sequence[tuple[str, Schema]]) -> None:
    """Refuse stores, given with their names, whose fields differ."""
    described = [{leaf.label: f"{leaf.dtype} {leaf.shape}" for leaf in schema.leaves} for _, schema in schemas]
    for (name, _), fields in zip(schemas[1:], described[1:], strict=True):
        for label in {**described[0], **fields}:
            if fields.get(label) != described[0].get(label):
                raise FieldError(
                    f"{label}: {name} has {fields.get(label, 'none')}, but {schemas[0][0]} has "
                    f"{described[0].get(label, 'none')}. The stores must have the same fields"
                )


class Mix:
    """Many stores sampled as one; see ``mmreplay.mix``. A batch has the steps of each store together, in order."""

    def __init__(self, stores: Sequence[View], shares: Any, seed: int | None) -> None:
        if not 0 < len(stores) <= MOST_STORES:
            raise ArgumentError(f"stores: got {len(stores):,}, expected from 1 to {MOST_STORES:,}")
        self._stores, self._shares = list(stores), checked_shares(shares, len(stores))
        self._rng = checks.generator(seed)
        self._views = [store.view(seed=int(self._rng.integers(2**63))) for store in stores]
        self._checked: list[tuple[str, Schema]] = []
        self._check_fields()
        reseed_after_fork(self)

    def _check_fields(self) -> None:
        tables = [view._store.table for view in self._views]
        schemas = [(os.fspath(table.root), table.schema) for table in tables if table.schema is not None]
        if schemas != self._checked:
            check_alike(schemas)
            self._checked = schemas

    def __len__(self) -> int:
        return sum(map(len, self._views))

    def _draw(
        self, batch_size: Any, options: dict[str, Any], part: Callable[[View, int], Part]
    ) -> tuple[list[int], list[Part]]:
        def start(pairs: list[tuple[int, int]]) -> list[Callable[[], Part]]:
            return [partial(part, self._views[number], count) for number, count in pairs]

        sizes = [len(view) for view in self._views]
        self._check_fields()
        return draw(self._rng, batch_size, sizes, self._shares, options.get("replace", True), start)

    def sample(self, batch_size: int, **options: Any) -> Batch:
        """As ``ReplayBuffer.sample``."""
        return join(*self._draw(batch_size, options, partial(View.sample, **options)))

    def sample_sequences(self, batch_size: int, length: int, **options: Any) -> Batch:
        """As ``ReplayBuffer.sample_sequences``."""
        return join(*self._draw(batch_size, options, partial(View.sample_sequences, length=length, **options)))

    def prefetch(self, batch_size: int, *, depth: int = 2, **options: Any) -> Prefetcher:
        """As ``ReplayBuffer.prefetch``."""
        current: Callable[[], dict[str, Any]] = prefetch_options(options)

        def plan() -> Planned:
            numbers, planned = self._draw(batch_size, options, partial(View._plan_ahead, options=current()))
            return planned, partial(join, numbers)

        return Prefetcher(plan, depth)

    def locate(self, ids: Any) -> tuple[np.ndarray, np.ndarray]:
        """For each id of a batch, the position of its store in the mix and its id there; -1 and -1 for padding."""
        return locate(ids, len(self._views))

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Send each priority to its store. The steps of a store without ``alpha`` are skipped."""
        numbers, local = self.locate(ids)
        values = priority.checked(priorities, numbers.shape).reshape(numbers.shape)
        prioritized = [(n, view) for n, view in enumerate(self._views) if view._store.state.alpha is not None]
        if not prioritized:
            raise ArgumentError("no store in the mix is prioritized. Open them with ReplayBuffer(..., alpha=0.6)")
        updates = [(view, numbers == n) for n, view in prioritized if (numbers == n).any()]
        for view, mine in updates:
            view._store.writable()
            check_issued(view._store.table.steps, local[mine], 0)
        for view, mine in updates:
            view.update_priorities(local[mine], values[mine])

    def refresh(self) -> None:
        """Move each reader on to its store's newest commit."""
        for view in self._views:
            view._store.refresh()

    def view(self, *, seed: int | None = None) -> Mix:
        """The same mix with a generator of its own."""
        return Mix(self._stores, self._shares, seed)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mix, (self._stores, self._shares, None)
