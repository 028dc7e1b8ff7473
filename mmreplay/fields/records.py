"""JSON values by number, all in RAM. Texts, labels and the list of dropped episodes are each such a table.

On disk it is an array of bytes with a line ``[number, value]`` for each. Of two lines for a number, the later wins.
"""

import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from mmreplay.disk import Checkpoint, Output, Rewriter, StoredArray
from mmreplay.errors import DamageError
from mmreplay.fields.base import Arrays, ArraySchema, CommitDelta, StoreContext
from mmreplay.fields.resident import read_chunks

_ROW_BYTES = 64
_SMALL_ROWS = 1024
_MOST_PATCH_ROWS = 1 << 22


def table_array(name: str) -> ArraySchema:
    return ArraySchema(name, np.dtype(np.uint8), (_ROW_BYTES,), per_step=False, is_table=True)


def _rows(values: dict[int, Any]) -> np.ndarray:
    """Padded with line feeds."""
    text = "".join(json.dumps(pair, ensure_ascii=False, separators=(",", ":")) + "\n" for pair in values.items())
    data = text.encode()
    return np.frombuffer(data + b"\n" * (-len(data) % _ROW_BYTES), np.uint8).reshape(-1, _ROW_BYTES)


class Records:
    """A value is replaced, and never changed in place. ``check`` raises ValueError for one that cannot be right."""

    def __init__(self, context: StoreContext, name: str, check: Callable[[Any], Any]) -> None:
        self._context, self._array, self._check = context, table_array(name), check
        self.values: dict[int, Any] = {}
        self._changed: dict[int, int] = {}  # by number: the serial of its last change, until a commit has that
        self.serial = self._pruned = 0  # the serial of the last change, and that of the last removal
        self._saved = 0  # The worker sets it.
        self._added = self._kept = 0  # about how many bytes were added since the last pruning, and were left by it

    def read(self, delta: CommitDelta) -> tuple[dict[int, Any], bool]:
        """The records that a commit adds, and whether they are all that there are."""
        before, stored = delta.before.get(self._array.name), delta.after.get(self._array.name)
        if stored is None:
            return {}, True
        start = before.stop if before and before.spec.name == stored.spec.name else 0
        chunks = read_chunks(self._context.group, self._array, delta, start, 0) if start < stored.stop else ()
        lines = b"".join(rows[max(0, start - first) :].tobytes() for first, rows in chunks).split(b"\n")
        found: dict[int, Any] = {}
        for line in filter(None, lines):
            try:
                number, value = json.loads(line)
                if type(number) is not int or not 0 <= number < 2**62:
                    raise ValueError
                found[number] = self._check(value)
            except (ValueError, TypeError, RecursionError):
                error = DamageError(self._context.group.path / stored.spec.name, "a line of the table is not valid")
                if delta.on_damage is None:
                    raise error from None
                if b"\0" not in line:  # Otherwise it is what is left of a chunk that has been reported.
                    delta.on_damage(error, self._array, 0, 0)
                if stored.patches:  # It may have replaced any of those before it.
                    found.clear()
        return found, not start

    def use(self, found: dict[int, Any], everything: bool) -> None:
        if everything:
            self.values = found
        else:
            self.values.update(found)

    def start_writing(self, output: Output, arrays: Arrays) -> None:
        stored = arrays.get(self._array.name)
        self._rewriter = Rewriter(self._context.group, output, self._array.name.partition("_")[0], stored)
        self._kept = _ROW_BYTES * stored.stop if stored else 0

    def put(self, number: int, value: Any, size: int) -> None:
        self.values[number], self._changed[number] = value, self.serial + 1
        self.serial, self._added = self.serial + 1, self._added + size + _ROW_BYTES

    def is_overgrown(self) -> bool:
        """Whether enough has been added to repay a pass over the steps, to find the records that are not needed."""
        return (
            self._added > self._kept + self._context.steps.stop - self._context.steps.start + _ROW_BYTES * _SMALL_ROWS
        )

    def keep_only(self, numbers: Iterable[int]) -> None:
        kept = {number: self.values[number] for number in numbers if number in self.values}
        self._kept, self._added = (self._kept + self._added) * len(kept) // max(1, len(self.values)), 0
        if len(kept) < len(self.values):
            self._pruned = self.serial + 1
            self.values, self._changed, self.serial = kept, {}, self.serial + 1

    def checkpoint(self, whole: bool) -> list[Checkpoint]:
        """As for ``Edits``, it has every change since the last commit that the worker has finished."""
        saved, stored = self._saved, self._rewriter.stored
        if saved == self.serial and not (whole and stored and stored.patches):
            return []
        changed = {}
        for number, serial in self._changed.copy().items():
            if serial <= saved:
                self._changed.pop(number, None)
            elif number in self.values:
                changed[number] = self.values[number]
        write = partial(self._append, self.serial, changed)
        outgrown = stored is None or stored.unfiled > min(stored.filed + _SMALL_ROWS, _MOST_PATCH_ROWS)
        if whole or outgrown or saved < self._pruned or 2 * len(changed) > len(self.values):
            write = partial(self._rewrite, self.values.copy())
        return [Checkpoint(self._array.name, 0, write, partial(self._finish, self.serial))]

    def _rewrite(self, values: dict[int, Any]) -> StoredArray | None:
        return self._rewriter.rewrite(_rows(values))

    def _append(self, serial: int, values: dict[int, Any]) -> StoredArray | None:
        stored, rows = self._rewriter.stored, _rows(values)
        if stored is None or serial == self._saved:
            return stored
        return self._rewriter.patch(stored.stop + np.arange(len(rows)), rows, 0, stored.stop + len(rows))

    def _finish(self, serial: int) -> None:
        self._saved = serial
        self._rewriter.clean_up()
