"""The three ways to add steps. Each checks and converts its whole call, with no lock held, before anything changes."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from mmreplay.errors import ArgumentError, FieldError
from mmreplay.fields import priorities
from mmreplay.kernel.interface import ALARM
from mmreplay.runtime import limits
from mmreplay.store.store import Store
from mmreplay.values import casting, checks, trees, tuples
from mmreplay.values.arrays import sorted_set
from mmreplay.values.schema import Schema, by_name, leaves_of

Extras = Mapping[str, Any] | None


def _flags(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = casting.as_array(value, name)
    flags, lost = casting.cast(array, np.dtype(bool), rounds=False)
    if array.shape not in ((), shape) or lost is not None:
        got = f"shape {array.shape}" if lost is None else lost[0]
        many = f", or {shape[0]} of them" if shape else ""
        raise ArgumentError(f"{name}: got {got}, expected true or false{many}")
    return flags


@lru_cache(maxsize=16)
def _defaults(count: int) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(count), np.full(count, -1)


def _conformed(store: Store, fields: Mapping[str, Any], count: int) -> tuple[Schema, list[np.ndarray]]:
    """The values exactly as the store holds them. The first add fixes what that is."""
    steps = None if count < 0 else count
    if (appender := store.appender) is not None:
        return (schema := appender.schema), schema.conform(fields, steps)
    store.writable()
    fields = tuples.opened(fields, None, steps is not None)
    fields = trees.build((path, casting.as_values(v, trees.label(path))) for path, v in leaves_of(fields).items())
    schema = store.state.settings.infer(fields, added := store.state.added, batched=steps is not None)
    values = schema.conform(fields, steps)
    store.define(schema, added=added)
    return schema, values


def _append(store: Store, standard: list[Any], extras: Extras, count: int, envs: Any, firsts: Any, given: Any) -> Any:
    """``count`` is -1 for one step with no leading axis. Values are tried as they are before they are conformed."""
    if given is not None:
        if store.state.alpha is None and store.writable():
            raise ArgumentError("priority: this store is not prioritized. Open it with alpha=")
        given = priorities.checked(given, ()) if count < 0 else priorities.checked(given, (count,))[envs >= 0]
    appender, ids = store.appender, None
    if appender is None and count >= 0 and store.writable() and not (envs >= 0).any():
        return np.full(count, -1)
    if appender is not None and appender.takes_raw_values and count:
        schema = appender.schema
        values = standard if schema.is_standard and extras is None else schema.flatten(by_name(standard, extras))
        ids = store.append(schema, values, count, envs, firsts, given)
    while ids is None:  # It goes round again only if another thread changes the fields meanwhile.
        with store.converting():
            schema, values = _conformed(store, by_name(standard, extras), count)
        if (appender := store.appender) is not None and not appender.takes_raw_values:
            store.refuse_nested()
            store.cleaner.make_way(store)
        ids = store.append(schema, values, count, envs, firsts, given)
    if appender is not None and appender.counters[ALARM]:
        store.adviser.review(store, len(appender.envs))
    return ids


def add(store: Store, standard: list[Any], extras: Extras, env: Any, first: Any, priority: Any) -> int:
    if type(env) is not int or not 0 <= env < limits.ENVS:
        env = checks.whole("env", env, 0, limits.ENVS - 1)
    first = -1 if first is None else int(first if type(first) is bool else _flags("first", first, ()))
    return _append(store, standard, extras, -1, env, first, priority)


def _count(store: Store, standard: list[Any], extras: Extras) -> int:
    if type(obs := standard[0]) is not np.ndarray:
        leaves = list(leaves_of({"obs": obs}).items())
        if any(isinstance(value, tuple) for _, value in leaves):
            known = schema.tree if (schema := store.contents.schema) else None
            leaves = list(leaves_of({"obs": tuples.opened(by_name(standard, extras), known, True)["obs"]}).items())
        # One str may stand for the text of every step.
        path, leaf = next((pair for pair in leaves if not isinstance(pair[1], str)), leaves[0])
        obs = casting.as_values(leaf[0] if tuples.is_named(leaf) and leaf else leaf, trees.label(path))
    if not obs.ndim:
        raise FieldError("obs: got one number, expected a leading axis with a row for each step. For one step, use add")
    return len(obs)


def _spread_flags(standard: list[Any], count: int, allowed: tuple[bool, ...]) -> None:
    """One value of ``terminated`` or ``truncated`` stands for that of every step."""
    for place in (-2, -1):
        flag = standard[place]
        if (isinstance(flag, int) or getattr(flag, "ndim", None) == 0) and flag in allowed:
            standard[place] = np.full(count, bool(flag))


def _checked_envs(envs: Any, count: int) -> np.ndarray:
    array = casting.as_array(envs, "envs")
    if array.shape != (count,) or (count and array.dtype.kind not in "iu"):
        raise ArgumentError(f"envs: got {array.dtype} {array.shape}, expected {count} integers, one for each step")
    if count and not 0 <= array.min() <= array.max() < limits.ENVS:
        raise ArgumentError(f"envs: got {array.min()} to {array.max()}, expected numbers from 0 to {limits.ENVS - 1:,}")
    if len(sorted_set(array)) < count:
        raise ArgumentError("envs: got an environment twice. For consecutive steps of one environment, use extend")
    return array.astype(np.int64)


def add_batch(
    store: Store, standard: list[Any], extras: Extras, envs: Any, where: Any, first: Any, priority: Any
) -> np.ndarray:
    count = _count(store, standard, extras)
    if count > limits.ENVS:
        raise ArgumentError(
            f"got steps of {count:,} environments, over the limit of {limits.ENVS:,}. Did you mean extend?"
        )
    numbers, firsts = _defaults(count)
    _spread_flags(standard, count, (False, True))
    if envs is not None:
        numbers = _checked_envs(envs, count)
    if where is not None:
        numbers = np.where(_flags("where", where, (count,)), numbers, -1)
    if first is not None:
        firsts = np.full(count, _flags("first", first, (count,)), np.int64)
    return _append(store, standard, extras, count, numbers, firsts, priority)


def batch_adder(store: Store, count: int) -> Callable[[list[Any]], bool]:
    """For a store with just the standard fields: a quick ``add_batch``, which is False if a value needs converting."""
    schema, counters, (envs, firsts) = store.contents.schema, store.contents.steps.counters, _defaults(count)
    assert schema is not None and schema.is_standard

    def add_as_they_are(standard: list[Any]) -> bool:
        added = store.append(schema, standard, count, envs, firsts, None) is not None
        if counters[ALARM]:
            store.adviser.review(store, count)
        return added

    return add_as_they_are


def extend(store: Store, standard: list[Any], extras: Extras, env: Any, first: Any, priority: Any) -> np.ndarray:
    count = _count(store, standard, extras)
    firsts = np.full(count, -1)
    _spread_flags(standard, count, (False,))  # True might be meant for the last step alone.
    if first is not None:
        flags = _flags("first", first, (count,))
        firsts[: count if flags.ndim else 1] = flags
    envs = np.full(count, checks.whole("env", env, 0, limits.ENVS - 1))
    return _append(store, standard, extras, count, envs, firsts, priority)
