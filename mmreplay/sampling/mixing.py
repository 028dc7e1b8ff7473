"""Sampling many stores as one."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from mmreplay import casting, checks, interruptions, limits
from mmreplay.batch import Batch, concatenate, facts_of
from mmreplay.errors import ArgumentError, EmptyError, FieldError, IdError
from mmreplay.fields import priorities as priority
from mmreplay.sampling.drafts import chosen
from mmreplay.sampling.ids import as_ids, check_issued
from mmreplay.sampling.prefetch import Planned, Prefetcher
from mmreplay.sampling.source import Source, checked_recent
from mmreplay.sampling.view import View, drawing_options, source_of
from mmreplay.schema import Schema
from mmreplay.store import editing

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
    edges = np.minimum(np.floor(bounds / bounds[-1] * count + rng.random()), count)
    return np.diff(edges, prepend=0).astype(int).tolist()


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
    array = as_ids(ids, (stores - 1) * limits.ID)
    if (bad := (array < -1) | (array // limits.ID >= stores)).any():
        raise IdError(f"ids: got {array[bad].flat[0]}, which is not from this mix of {stores} stores")
    return array // limits.ID, np.where(array < 0, array, array % limits.ID)


def join(numbers: Sequence[int], batches: Sequence[Batch]) -> Batch:
    """One batch from those of the stores with these numbers, with each store's number in the top bits of its ids."""
    for number, batch in zip(numbers, batches, strict=True):
        facts = facts_of(batch)
        for name in {"ids", "anchors"} & facts.keys():
            facts[name] = np.where(facts[name] < 0, facts[name], facts[name] + number * limits.ID)
    return concatenate(batches)


def _described(schema: Schema, fields: Any) -> dict[str, str]:
    leaves = chosen(schema, list(fields) if isinstance(fields, Mapping) else fields)
    return {leaf.label: f"{casting.name_of(leaf.dtype)} {leaf.shape}" for leaf in leaves}


def check_alike(schemas: Sequence[tuple[str, Schema]], fields: Any = None, advice: str = "") -> None:
    """Refuse stores, given with their names, that differ in any field, or in any of those that ``fields`` asks for."""
    described = [_described(schema, fields) for _, schema in schemas]
    for (name, _), found in zip(schemas[1:], described[1:], strict=True):
        for label in {**described[0], **found}:
            if found.get(label) != described[0].get(label):
                raise FieldError(
                    f"{label}: {name} has {found.get(label, 'none')}, but {schemas[0][0]} has "
                    f"{described[0].get(label, 'none')}. The stores must have the same fields{advice}"
                )


class Likeness:
    """Checks that the stores of a draw agree on the fields that it reads."""

    def __init__(self) -> None:
        self._checked: Any = None

    def check(self, schemas: Sequence[tuple[str, Schema]], options: dict[str, Any]) -> None:
        if (key := (schemas, repr(fields := options.get("fields")))) != self._checked:
            check_alike(schemas, fields, ", or fields= must leave out those that differ")
            self._checked = key


def drawable(sizes: Sequence[int], options: dict[str, Any]) -> list[int]:
    """``recent`` counts within each store."""
    return [min(size, checked_recent(options.get("recent")) or size) for size in sizes]


class Mix:
    """Many stores sampled as one; see ``mmreplay.mix``. A batch has the steps of each store together, in order."""

    def __init__(self, stores: Sequence[View], shares: Any, seed: int | None) -> None:
        if not 0 < len(stores) <= MOST_STORES:
            raise ArgumentError(f"stores: got {len(stores):,}, expected from 1 to {MOST_STORES:,}")
        self._stores, self._shares = list(stores), checked_shares(shares, len(stores))
        self._rng = checks.generator(seed)
        self._sources = [source_of(store.view(seed=int(self._rng.integers(2**63)))) for store in stores]
        for source in self._sources:
            source.in_mix = True
        self._likeness = Likeness()
        interruptions.watch(self, Mix._after_fork)

    def _after_fork(self) -> None:
        self._rng = checks.generator(None)

    def __len__(self) -> int:
        return sum(source.count() for source in self._sources)

    def _plan(self, batch_size: Any, options: dict[str, Any]) -> Planned:
        def start(pairs: list[tuple[int, int]]) -> list[Callable[[], Any]]:
            return [partial(self._sources[number].draw_ahead, count, **options) for number, count in pairs]

        sizes, replace = drawable([source.count() for source in self._sources], options), options.get("replace", True)
        held = [source.store.contents for source in self._sources]
        self._likeness.check([(os.fspath(c.root), c.schema) for c in held if c.schema is not None], options)
        numbers, drafts = draw(self._rng, batch_size, sizes, self._shares, checks.flag("replace", replace), start)
        return drafts, partial(join, numbers)

    def sample(self, batch_size: int, **options: Any) -> Batch:
        """Draw ``batch_size`` transitions over all the stores, with the ``options`` of ``ReplayBuffer.sample``."""
        drafts, joined = self._plan(batch_size, drawing_options(options)())
        return joined([draft.finish() for draft in drafts])

    def sample_sequences(self, batch_size: int, length: int, **options: Any) -> Batch:
        """Draw ``batch_size`` windows of ``length`` steps, with the ``options`` of a buffer's ``sample_sequences``."""
        return self.sample(batch_size, length=length, **options)

    def prefetch(self, batch_size: int, *, depth: int = 2, **options: Any) -> Prefetcher:
        """An endless iterator of batches. ``batch_size``, ``depth`` and ``options`` are as for a buffer's."""
        size, current = checks.whole("batch_size", batch_size, 1), drawing_options(options)
        return Prefetcher(lambda: self._plan(size, current()), depth)

    def locate(self, ids: Any) -> tuple[np.ndarray, np.ndarray]:
        """For each of a batch's ``ids``: its store's position in the mix, and its id there. Padding gives -1 and -1."""
        return locate(ids, len(self._sources))

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Send ``priorities`` to the stores of a batch's ``ids``. Stores without ``alpha`` are skipped."""
        numbers, local = self.locate(ids)
        values = priority.checked(priorities, numbers.shape).reshape(numbers.shape)
        prioritized = [(n, source) for n, source in enumerate(self._sources) if source.store.state.alpha is not None]
        if not prioritized:
            raise ArgumentError("no store in the mix is prioritized. Open them with ReplayBuffer(..., alpha=0.6)")
        updates = [(source, numbers == n) for n, source in prioritized if (numbers == n).any()]
        for source, mine in updates:
            source.store.writable()
            check_issued(source.store.contents.steps, local[mine], 0)
        for source, mine in updates:
            source.update_priorities(local[mine], values[mine])

    def update(self, ids: Any, values: Mapping[Any, Any]) -> None:
        """Send ``values`` to the stores of a batch's ``ids``, as a buffer's ``update`` takes them.

        If one store refuses them, none is changed. Each store commits on its own.
        """
        numbers, local = (array.reshape(-1) for array in self.locate(ids))
        shape, updates = as_ids(ids).shape, []
        for number in np.unique(numbers[numbers >= 0]).tolist():
            store, mine = self._sources[number].store, numbers == number
            rows = editing.conformed(store, values, shape)
            check_issued(store.contents.steps, local[mine], 0)
            updates.append((self._sources[number], local[mine], {path: value[mine] for path, value in rows.items()}))
        for source, steps, rows in updates:
            source.update(steps, rows)

    def refresh(self) -> None:
        """Move each reader on to its store's newest commit."""
        for source in self._sources:
            source.store.refresh()

    def view(self, *, seed: int | None = None) -> Mix:
        """The same mix with a generator of its own, which starts from ``seed``."""
        return Mix(self._stores, self._shares, seed)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mix, (self._stores, self._shares, None)


def sources_of(sampled: View | Mix) -> list[Source]:
    return sampled._sources if isinstance(sampled, Mix) else [source_of(sampled)]
