"""The three ways to add steps. Each checks its whole call before anything changes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, TypeVar

import numpy as np

from mmreplay import casting, checks, limits, trees
from mmreplay.errors import ArgumentError, FieldError
from mmreplay.index import priorities
from mmreplay.index.steps import ALARM
from mmreplay.schema import FRAMES, ROWS, by_name
from mmreplay.storage import kernel
from mmreplay.store.append import NEEDS_CAST, Appender
from mmreplay.store.store import Store

Extras = Mapping[str, Any] | None
Result = TypeVar("Result")


def _flags(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = casting.as_array(value, name)
    flags, lost = casting.cast(array, np.dtype(bool), rounds=False)
    if array.shape not in ((), shape) or lost is not None:
        got = f"shape {array.shape}" if lost is None else lost[0]
        raise ArgumentError(
            f"{name}: got {got}, expected true or false" + (f", or {shape[0]} of them" if shape else "")
        )
    return flags


@lru_cache(maxsize=16)
def _defaults(count: int) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(count), np.full(count, -1)


def _with_priorities(store: Store, values: np.ndarray, append: Callable[[], Result]) -> Result:
    """Run an add, and give these priorities to the steps that it gets in, even if it is interrupted."""
    if store.table.priorities is None:
        raise ArgumentError("priority: this store is not prioritized. Open it with alpha=")
    store.table.priorities.catch_up()
    first = store.table.steps.stop

    def give() -> None:
        table = store.table  # The first add replaces it.
        assert table.priorities is not None
        table.priorities.set_new(np.arange(first, table.steps.stop), values[: table.steps.stop - first])

    try:
        result = append()
        give()
    except BaseException:
        give()
        raise
    return result


def _define(store: Store, fields: Mapping[str, Any], count: int | None, typical: Any) -> Appender:
    """Fix an empty store's fields by its first add. ``typical`` indexes the step to judge compression by."""
    schema = store.state.settings.infer(fields, batched=count is not None)
    values = zip(schema.leaves, schema.conform(fields, count), strict=True)
    store.define(schema, {leaf.heap: leaf.frames(v[typical])[-1] for leaf, v in values if leaf.place in (FRAMES, ROWS)})
    assert store.intake is not None
    return store.intake.appender


def add(store: Store, standard: list[Any], extras: Extras, env: Any, first: Any, priority: Any) -> int:
    with store.lock:
        intake, writer = store.intake, store.writer
        if intake is None or writer is None or writer.worker.error is not None:
            store.writable()
        if type(env) is not int or not 0 <= env < limits.ENVS:
            env = checks.whole("env", env, 0, limits.ENVS - 1)
        first = -1 if first is None else int(first if type(first) is bool else _flags("first", first, ()))
        if priority is not None:
            again = partial(add, store, standard, extras, env, None if first < 0 else bool(first), None)
            return _with_priorities(store, priorities.checked(priority, ()), again)
        appender = intake.appender if intake else _define(store, by_name(standard, extras), None, ...)
        schema, step = appender.schema, NEEDS_CAST
        if kernel.native is not None:
            values = standard if schema.is_standard and extras is None else schema.flatten(by_name(standard, extras))
            step = appender.add(values, env, first)
        if step == NEEDS_CAST:
            step = appender.add(schema.conform(by_name(standard, extras), None), env, first)
        if appender.counters[ALARM]:
            store.adviser.review(store.table, len(appender.envs))
        return step


def _count(obs: Any) -> int:
    if type(obs) is not np.ndarray:
        path, leaf = next(trees.walk({"obs": obs}))
        obs = casting.as_array(leaf, trees.label(path))
    if not obs.ndim:
        raise FieldError("obs: got one number, expected a leading axis with a row for each step. For one step, use add")
    return len(obs)


def _add_many(
    store: Store, standard: Sequence[Any], extras: Extras, envs: np.ndarray, firsts: np.ndarray, priority: Any
) -> np.ndarray:
    with store.lock:
        store.writable()
        if priority is not None:
            again = partial(_add_many, store, standard, extras, envs, firsts, None)
            return _with_priorities(store, priorities.checked(priority, envs.shape)[envs >= 0], again)
        if store.intake is not None:
            appender = store.intake.appender
        elif (envs >= 0).any():
            appender = _define(store, by_name(standard, extras), len(envs), (np.flatnonzero(envs >= 0)[-1], ...))
        else:
            return np.full(len(envs), -1)
        schema, ids = appender.schema, None
        if kernel.native is not None and len(envs):
            plain = schema.is_standard and extras is None
            ids = appender.add_many(
                list(standard) if plain else schema.flatten(by_name(standard, extras)), envs, firsts
            )
        if ids is None:
            ids = appender.add_many(schema.conform(by_name(standard, extras), len(envs)), envs, firsts)
            assert ids is not None
        if appender.counters[ALARM]:
            store.adviser.review(store.table, len(appender.envs))
        return ids


def _checked_envs(envs: Any, count: int) -> np.ndarray:
    array = casting.as_array(envs, "envs")
    if array.shape != (count,) or (count and array.dtype.kind not in "iu"):
        raise ArgumentError(f"envs: got {array.dtype} {array.shape}, expected {count} integers, one for each step")
    if count and not 0 <= array.min() <= array.max() < limits.ENVS:
        raise ArgumentError(f"envs: got {array.min()} to {array.max()}, expected numbers from 0 to {limits.ENVS - 1:,}")
    if len(np.unique(array)) < count:
        raise ArgumentError("envs: got an environment twice. For consecutive steps of one environment, use extend")
    return array.astype(np.int64)


def add_batch(
    store: Store, standard: Sequence[Any], extras: Extras, envs: Any, where: Any, first: Any, priority: Any
) -> np.ndarray:
    count = _count(standard[0])
    if count > limits.ENVS:
        raise ArgumentError(
            f"got steps of {count:,} environments, over the limit of {limits.ENVS:,}. Did you mean extend?"
        )
    numbers, firsts = _defaults(count)
    if envs is not None:
        numbers = _checked_envs(envs, count)
    if where is not None:
        numbers = np.where(_flags("where", where, (count,)), numbers, -1)
    if first is not None:
        firsts = np.full(count, _flags("first", first, (count,)), np.int64)
    return _add_many(store, standard, extras, numbers, firsts, priority)


def extend(store: Store, standard: Sequence[Any], extras: Extras, env: Any, first: Any, priority: Any) -> np.ndarray:
    count = _count(standard[0])
    firsts = np.full(count, -1)
    if first is not None:
        flags = _flags("first", first, (count,))
        firsts[: count if flags.ndim else 1] = flags
    return _add_many(
        store, standard, extras, np.full(count, checks.whole("env", env, 0, limits.ENVS - 1)), firsts, priority
    )
