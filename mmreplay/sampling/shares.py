"""Sharing a batch out among many stores, and joining their parts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from mmreplay.batch import Batch, concatenate, facts_of
from mmreplay.errors import ArgumentError, EmptyError, FieldError, IdError
from mmreplay.runtime import limits
from mmreplay.sampling.drafts import chosen
from mmreplay.sampling.ids import as_ids
from mmreplay.sampling.step_reader import checked_recent
from mmreplay.values import casting, checks
from mmreplay.values.schema import Schema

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
