"""Tuples among a step's values. One that is exactly an array is stored as that, and any other by its parts."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np

from mmreplay.errors import FieldError
from mmreplay.runtime import limits
from mmreplay.values import casting


def is_named(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def parts(value: tuple[Any, ...]) -> dict[str, Any]:
    """By their names, or else under "0", "1" and so on."""
    return dict(zip(getattr(value, "_fields", map(str, range(len(value)))), value, strict=True))


def _is_one_array(value: tuple[Any, ...], steps: int | None) -> bool:
    """Where there are many steps, a plain tuple with an item for each is rows, as ``zip`` gives them."""
    if steps is not None and (is_named(value) or len(value) != steps):
        return not value
    try:
        casting.as_values(value, "")
    except FieldError:
        return False
    return True


def _steps_in(node: Any, depth: int, visits: Iterator[int]) -> int | None:
    """The rows of the first value that is not itself in doubt."""
    if (isinstance(node, Mapping) or is_named(node)) and _is_within_limits(depth, visits):
        found = (_steps_in(child, depth + 1, visits) for child in (parts(node) if is_named(node) else node).values())
        return next((steps for steps in found if steps is not None), None)
    return len(node) if isinstance(node, list) or (np.ndim(getattr(node, "shape", 0)) and len(node.shape)) else None


def _is_within_limits(depth: int, visits: Iterator[int]) -> bool:
    """A tree may have no end. What is past the limits is left as it is, to be refused later."""
    return depth <= limits.NESTING and next(visits) <= 2 * limits.LEAVES * limits.NESTING


def opened(fields: Mapping[str, Any], known: dict[str, Any] | None, batched: bool) -> dict[str, Any]:
    """The fields with a dict in place of each tuple that has parts.

    ``known`` is the store's tree of keys, which decides that. For a store's first steps, the values do.
    """
    steps, visits = _steps_in(fields, 0, count()) if batched and known is None else None, count()

    def visit(node: Any, like: Any, depth: int) -> Any:
        if isinstance(node, tuple):
            rows = (len(node) if steps is None else steps) if batched else None
            if isinstance(like, dict) if known is not None else not _is_one_array(node, rows):
                node = parts(node)
        if not isinstance(node, Mapping) or not _is_within_limits(depth, visits):
            return node
        return {key: visit(child, (like or {}).get(key), depth + 1) for key, child in node.items()}

    return visit(fields, known, 0)
