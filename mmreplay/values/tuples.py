"""Tuples among a step's values. One that is exactly an array is stored as that, and any other by its parts."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np

from mmreplay.errors import FieldError
from mmreplay.runtime import limits
from mmreplay.values import casting

_MOST_VISITS = 2 * limits.LEAVES * limits.NESTING  # No step that a store can hold has more dicts than this.


def is_named(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def parts(value: tuple[Any, ...]) -> dict[str, Any]:
    """By their names, or else under "0", "1" and so on."""
    if hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return {str(place): part for place, part in enumerate(value)}


def _is_one_array(value: tuple[Any, ...], steps: int | None) -> bool:
    """Where there are many steps, a plain tuple with an item for each is rows, as ``zip`` gives them."""
    if steps is not None and (is_named(value) or len(value) != steps):
        return len(value) == 0  # It is not rows, so it is parts, if it has any.
    try:
        casting.as_values(value, "")
    except FieldError:
        return False
    return True


def _steps_in(node: Any, depth: int, visits: Iterator[int]) -> int | None:
    """The number of steps in a batch: the rows of its first list or array. A plain tuple could be rows or parts."""
    if (isinstance(node, Mapping) or is_named(node)) and _is_within_limits(depth, visits):
        children = parts(node) if is_named(node) else node
        for child in children.values():
            steps = _steps_in(child, depth + 1, visits)
            if steps is not None:
                return steps
        return None
    if isinstance(node, list):
        return len(node)
    has_shape = np.ndim(getattr(node, "shape", 0)) > 0  # as an array's, which is a sequence
    if has_shape and len(node.shape) > 0:
        return len(node)
    return None


def _is_within_limits(depth: int, visits: Iterator[int]) -> bool:
    """A tree may have no end. What is past the limits is left as it is, to be refused later."""
    return depth <= limits.NESTING and next(visits) <= _MOST_VISITS


def opened(fields: Mapping[str, Any], known: dict[str, Any] | None, batched: bool) -> dict[str, Any]:
    """The fields with a dict in place of each tuple that has parts.

    ``known`` is the store's tree of keys, which decides that. For a store's first steps, the values do.
    """
    steps = None
    if batched and known is None:
        steps = _steps_in(fields, 0, count())
    visits = count()

    def has_parts(node: tuple[Any, ...], stored: Any) -> bool:
        if known is not None:
            return isinstance(stored, dict)
        if batched and steps is None:  # No other value says how many steps there are.
            return not _is_one_array(node, len(node))
        return not _is_one_array(node, steps)

    def visit(node: Any, stored: Any, depth: int) -> Any:
        """``stored`` is the part of ``known`` at the same place, if there is one."""
        if isinstance(node, tuple) and has_parts(node, stored):
            node = parts(node)
        if not isinstance(node, Mapping) or not _is_within_limits(depth, visits):
            return node
        stored_children = stored or {}
        return {key: visit(child, stored_children.get(key), depth + 1) for key, child in node.items()}

    return visit(fields, known, 0)
