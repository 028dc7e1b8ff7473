"""Text: each distinct string is kept once, in a table, and a column of the step table has its number."""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mmreplay.disk.output import Checkpoint, Output
from mmreplay.disk.reading import Reading
from mmreplay.disk.stored import Arrays
from mmreplay.errors import DamageError
from mmreplay.fields.base import Field
from mmreplay.fields.frames import arrange, column_name, history_entries
from mmreplay.fields.holder import ApplySteps, ArraySchema, CommitDelta, Host, StoreContext
from mmreplay.fields.records import Records, table_array
from mmreplay.kernel.interface import COLUMN, Slot
from mmreplay.values.arrays import sorted_set
from mmreplay.values.casting import TEXT
from mmreplay.values.schema import FLAGS, Leaf

_NUMBER = np.dtype(np.int64)
_EMPTY = 0  # the number of the empty string, which is also what pads a window


def _checked(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError
    return value


class TextField(Field):
    kind = "text"
    feature = "text"

    def __init__(self, leaf: Leaf, context: StoreContext) -> None:
        super().__init__(leaf, context)
        self._group = context.group
        self._table = Records(context, f"texts_{leaf.name}", _checked)
        self._numbers: dict[str, int] = {}  # for a writer
        self._last_number = _EMPTY

    @classmethod
    def takes(cls, leaf: Leaf, others: Sequence[Leaf]) -> bool:
        return leaf.dtype == TEXT and leaf.path[0] not in ("reward", *FLAGS)

    @classmethod
    def arrays(cls, leaf: Leaf) -> list[ArraySchema]:
        column = ArraySchema(column_name(leaf), _NUMBER, leaf.shape, most=np.inf)
        return [column] if leaf.path[0] == "next_obs" else [column, table_array(f"texts_{leaf.name}")]

    def _columns(self) -> list[str]:
        """Its own, and that of its twin in next_obs if it has one."""
        return [name for name in (f"ref_{self.leaf.name}", f"next_{self.leaf.name}") if name in self.steps.columns]

    def slot(self, leaf: Leaf) -> Slot:
        return Slot(COLUMN, _NUMBER, leaf.shape, column=column_name(leaf))

    def _number(self, text: str) -> int:
        number = self._numbers.get(text)
        if number is None:
            self._last_number += 1
            number = self._last_number
            self._table.put(number, text)
            self._numbers[text] = number
        return number

    def convert(self, values: np.ndarray, batched: bool) -> np.ndarray:
        return np.array([self._number(text) for text in values.ravel().tolist()], _NUMBER).reshape(values.shape)

    def _texts(self, leaf: Leaf, numbers: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(numbers, return_inverse=True)
        table = self._table.values
        try:
            texts = ["" if number == _EMPTY else table[number] for number in distinct.tolist()]
        except KeyError as error:
            problem = f"a step refers to text {error} of {leaf.label}, which is gone"
            raise DamageError(self._group.locate(), problem) from None
        return np.array(texts, TEXT)[places.ravel()].reshape(numbers.shape)

    def read(self, reading: Reading, leaf: Leaf, ids: np.ndarray, column: Any) -> np.ndarray:
        return self._texts(leaf, column)

    def read_history(self, reading: Reading, leaf: Leaf, paths: np.ndarray, axis: int, out: np.ndarray) -> None:
        texts = self._texts(leaf, history_entries(self.steps, leaf, paths))
        arrange(leaf, axis, paths.shape[1], texts, out)

    def verify(self, ids: np.ndarray) -> None:
        for name in self._columns():
            self._texts(self.leaf, self.steps.column(name, ids))

    def load(self, delta: CommitDelta) -> ApplySteps:
        return [partial(self._table.use, self._table.read(delta))]

    def start_writing(self, output: Output, arrays: Arrays) -> None:
        self._table.start_writing(output, arrays)
        self._numbers = {"": _EMPTY} | {text: number for number, text in self._table.values.items()}
        self._last_number = max(self._table.values, default=_EMPTY)

    def collect_garbage_if_due(self, host: Host) -> None:
        self._table.prune_if_due(host, self.prune)

    def prune(self, running: np.ndarray) -> None:
        used = {_EMPTY}
        for start, stop in self.steps.spans(self.steps.start):
            for name in self._columns():
                used.update(sorted_set(self.steps.ring.read(start, stop, name)).tolist())
        self._numbers = {text: number for text, number in self._numbers.items() if number in used}
        self._table.keep_only(sorted(used))

    def version(self) -> Hashable:
        return self._table.version()

    def commit_memory(self, more_steps: int) -> int:
        texts_a_step = 2 * math.prod(self.leaf.shape)  # with those of next_obs
        return self._table.commit_memory(more_steps * texts_a_step)

    def checkpoint(self, whole: bool) -> list[Checkpoint]:
        return self._table.checkpoint(whole)
