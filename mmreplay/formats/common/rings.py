"""Arrays that were saved from a ring buffer, whose rows may be unused or out of order."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmreplay.errors import ArgumentError
from mmreplay.formats.common.source import Piece

_CURSORS = ("ptr", "pos", "idx", "cursor", "pointer")
_FEWEST_SUSPECT = 4  # rows


def by_counters(values: dict[str, Any], rows: int, notes: list[str]) -> tuple[int, int] | None:
    """The oldest row and the number in use, if the arrays were saved from a ring with its counters."""
    numbers = {key.lower(): int(value) for key, value in values.items() if isinstance(value, int | float)}
    name = next((name for name in _CURSORS if name in numbers), None)
    cursor, size = numbers.get(name or "", 0), numbers.get("size")
    if name is None and size is None:
        return None
    if size is None:
        if "full" not in numbers and 0 < cursor < rows:
            raise ArgumentError(
                f"{name} is {cursor:,} of {rows:,} rows, and no size or full says whether the rest are in use. "
                f"Save one of those with it, or take all rows in order with --map {name}="
            )
        size = rows if numbers.get("full", not cursor) else min(cursor, rows)
    if min(cursor, size) < 0:
        raise ArgumentError(f"the ring's counters are negative: {cursor} and {size}")
    if size < rows:
        counter = "size" if "size" in numbers else name
        notes.append(f"Took the first {size:,} of {rows:,} rows, as {counter} says. To take all: --map {counter}=")
    return cursor % size if size else 0, size


def watching_for_unused(pieces: Iterator[Piece], notes: list[str]) -> Iterator[Piece]:
    """The same pieces. Without counters, rows of zeros at the end may be steps or not, so they are only reported."""
    blank = 0
    for piece in pieces:
        values = [value != "" if value.dtype.kind in "OUT" else value for value in piece.values.values()]
        if any(value[-1].any() for value in values):
            blank = 0
        else:
            used = np.any([value.reshape(len(value), value[0].size).any(axis=1) for value in values], axis=0)
            blank = int(used[::-1].argmax()) if used.any() else blank + len(used)
        yield piece
    if blank >= _FEWEST_SUSPECT:
        notes.append(
            f"The last {blank:,} steps are all zeros. If they are the unused rows of a ring, save the number in use "
            "as size beside the arrays, and import again"
        )
