"""Text: each distinct string is kept once, in a table, and a column of the step table has its number."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from mmreplay.disk import Checkpoint, Output
from mmreplay.disk.reading import Reading
from mmreplay.errors import DamageError
from mmreplay.fields.base import ApplySteps, Arrays, ArraySchema, CommitDelta, Field, StoreContext
from mmreplay.fields.frames import arrange
from mmreplay.fields.records import Records, table_array
from mmreplay.kernel.interface import COLUMN, Slot
from mmreplay.values.arrays import sorted_set
from mmreplay.values.casting import TEXT
from mmreplay.values.schema import FLAGS, Leaf

_NUMBER = np.dtype(np.int64)


def _column(leaf: Leaf) -> str:
    return f"next_{leaf.name}" if leaf.path[0] == "next_obs" else f"ref_{leaf.name}"


def _checked(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError
    return value


class TextField(Field):
    """The number 0 stands for the empty string, which is also what pads a window."""

    kind, feature = "text", "text"

    def __init__(self, leaf: Leaf, context: StoreContext) -> None:
        super().__init__(leaf, context)
        self._table, self._folder = Records(context, f"texts_{leaf.name}", _checked), context.group.path
        self._numbers, self._last = dict[str, int](), 0  # for a writer: each text's number, and the highest

    @classmethod
    def takes(cls, leaf: Leaf, others: Sequence[Leaf]) -> bool:
        return leaf.dtype == TEXT and leaf.path[0] not in ("reward", *FLAGS)

    @classmethod
    def arrays(cls, leaf: Leaf) -> list[ArraySchema]:
        column = ArraySchema(_column(leaf), _NUMBER, leaf.shape, most=np.inf)
        return [column] if leaf.path[0] == "next_obs" else [column, table_array(f"texts_{leaf.name}")]

    def slot(self, leaf: Leaf) -> Slot:
        return Slot(COLUMN, _NUMBER, leaf.shape, column=_column(leaf))

    def _number(self, text: str) -> int:
        if (number := self._numbers.get(text)) is None:
            self._last = number = self._last + 1
            self._table.put(number, text, len(text))
            self._numbers[text] = number
        return number

    def convert(self, values: np.ndarray, batched: bool) -> np.ndarray:
        return np.array([self._number(text) for text in values.ravel().tolist()], _NUMBER).reshape(values.shape)

    def read(self, reading: Reading, leaf: Leaf, ids: np.ndarray, column: Any) -> np.ndarray:
        (numbers, places), table = np.unique(column, return_inverse=True), self._table.values
        try:
            texts = np.array([table[number] if number else "" for number in numbers.tolist()], TEXT)
        except KeyError as error:
            raise DamageError(self._folder, f"a step refers to text {error} of {leaf.label}, which is gone") from None
        return texts[places.ravel()].reshape(column.shape)

    def read_history(self, reading: Reading, leaf: Leaf, paths: np.ndarray, axis: int, out: np.ndarray) -> None:
        numbers = self.steps.column(_column(self.leaf), paths)
        if leaf.path[0] == "next_obs":
            numbers = np.concatenate([numbers[:, 1:], self.steps.column(_column(leaf), paths[:, -1:])], axis=1)
        arrange(leaf, axis, paths.shape[1], self.read(reading, leaf, paths, numbers), out)

    def _columns(self) -> list[str]:
        return [name for name in (_column(self.leaf), f"next_{self.leaf.name}") if name in self.steps.columns]

    def verify(self, ids: np.ndarray) -> None:
        for name in self._columns():
            self.read(None, self.leaf, ids, self.steps.column(name, ids))  # type: ignore[arg-type]

    def load(self, delta: CommitDelta) -> ApplySteps:
        found = self._table.read(delta)
        return [lambda: self._table.use(*found)]

    def start_writing(self, output: Output, arrays: Arrays) -> None:
        self._table.start_writing(output, arrays)
        self._numbers = {"": 0} | {text: number for number, text in self._table.values.items()}
        self._last = max(self._table.values, default=0)

    def is_overgrown(self) -> bool:
        return self._table.is_overgrown()

    def prune(self, running: np.ndarray) -> None:
        steps, used = self.steps, set[int]()
        for start, stop in steps.spans(steps.start):
            used.update(*(sorted_set(steps.ring.read(start, stop, name)).tolist() for name in self._columns()))
        self._numbers = {text: number for text, number in self._numbers.items() if number in used or not number}
        self._table.keep_only(sorted(used))

    def version(self) -> Hashable:
        return self._table.serial

    def checkpoint(self, whole: bool) -> list[Checkpoint]:
        return self._table.checkpoint(whole)
