"""Checks on plain arguments, with messages that name them."""

import functools
import importlib
import json
import math
import numbers
import operator
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from mmreplay.errors import ArgumentError, MissingExtraError, NoMemoryError
from mmreplay.runtime import limits, resources

_ALWAYS_FITS = 16 * 2**20  # bytes. Python and NumPy alone take more, so no limit is this low.
_memory_limit = functools.cache(resources.memory_limit)  # looked up at the first larger read
_MOST_INTEGER_BITS = 999  # in metadata. A larger integer is near the end of what a reader's floats can hold.


def whole(name: str, value: Any, low: int, high: int = limits.CAPACITY) -> int:
    """An integer in [low, high]. A float such as 1e6 counts."""
    if type(value) is int and low <= value <= high:
        return value
    try:
        number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or not low <= number <= high:
        raise ArgumentError(f"{name}: got {value!r}, expected a whole number from {low:,} to {high:,}")
    return number


def real(name: str, value: Any, low: float, high: float) -> float:
    """A number in [low, high]."""
    is_number = type(value) is float or isinstance(value, numbers.Real)  # The first test is only for speed.
    if not is_number or not low <= float(value) <= high:
        raise ArgumentError(f"{name}: got {value!r}, expected a number from {low:g} to {high:g}")
    return float(value)


def interval(seconds: Any) -> float | None:
    return None if seconds is None else real("commit_interval", seconds, 1e-3, 1e6)


def flag(name: str, value: Any) -> bool:
    try:
        return bool(value)
    except (ValueError, RuntimeError):  # an array, or a tensor
        raise ArgumentError(f"{name}: got {value!r:.80}, expected true or false") from None


def fits_memory(name: str, count: int, bytes_each: int) -> None:
    """Refuse a read that could only end with the process being killed."""
    if count * bytes_each <= _ALWAYS_FITS:
        return
    limit = _memory_limit()
    if count * bytes_each > limit.size:
        raise NoMemoryError(
            f"{name}: reading {count:,} at once takes {bytes_each:,} bytes for each, which is over the limit of "
            f"{limit.size:,} in all, {limit.source}. Ask for fewer, or for shorter windows"
        )


def one_of(name: str, value: Any, *choices: Any) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ArgumentError(f"{name}: got {value!r}, expected one of {', '.join(map(repr, choices))}")


def generator(seed: Any) -> np.random.Generator:
    """A generator of the one kind whose state a store can keep."""
    if seed is not None:
        seed = whole("seed", seed, 0, 2**128 - 1)
    return np.random.Generator(np.random.PCG64(seed))


def is_text(value: Any) -> bool:
    """Whether strict JSON can hold this as a string: lone surrogates cannot be written as UTF-8."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


def _is_json_scalar(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, int):
        return value.bit_length() <= _MOST_INTEGER_BITS
    return value is None or is_text(value)


def meta(value: Any, name: str = "meta", most: int = limits.META_BYTES) -> dict[str, Any]:
    """A copy of user metadata as strict JSON. NumPy values become Python's, and tuples become lists."""
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{name}: got {type(value).__name__}, expected a dict")
    nodes_left = most  # Each takes at least a byte, so this stops a huge or endless value before it is copied.
    too_large = ArgumentError(f"{name} is over the limit of {most:,} bytes of JSON. Keep it in a file")

    def plain(item: Any, where: str, depth: int) -> Any:
        nonlocal nodes_left
        nodes_left -= max(1, item.size) if isinstance(item, np.ndarray) else 1
        if nodes_left < 0:
            raise too_large
        if depth > limits.META_NESTING:
            raise ArgumentError(f"{name} is nested more than {limits.META_NESTING} deep")
        if isinstance(item, np.ndarray | np.generic) or hasattr(item, "detach"):
            item = item.tolist()
        if isinstance(item, Mapping):
            for key in item:
                if not is_text(key):
                    raise ArgumentError(f"{where}: got the key {key!r}, expected a string")
            return {str(key): plain(child, f"{where}[{key!r}]", depth + 1) for key, child in item.items()}
        if isinstance(item, list | tuple):
            return [plain(child, f"{where}[{i}]", depth + 1) for i, child in enumerate(item)]
        if _is_json_scalar(item):
            return item
        got = repr(item) if isinstance(item, float) else type(item).__name__
        raise ArgumentError(f"{where}: got {got}, expected what JSON holds: text, finite numbers, lists and dicts")

    copy = plain(value, name, 0)
    if len(json.dumps(copy)) > most:
        raise too_large
    return copy


def labels(value: Any) -> dict[str, Any]:
    return meta(value, "labels", limits.LABEL_BYTES)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'{error.name or module} is not installed. In the mmreplay checkout, run: pip install ".[{extra}]"'
        ) from error
