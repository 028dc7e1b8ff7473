"""Narrow fields, packed into the rows of the step table, so that a sample costs one cache miss for all of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmreplay.disk.reading import Reading
from mmreplay.fields.base import Field
from mmreplay.fields.holder import ArraySchema
from mmreplay.kernel.interface import COLUMN, FLAG, Slot
from mmreplay.values.casting import TEXT
from mmreplay.values.schema import FLAGS, Leaf

_VALUE_BYTES = 64  # A wider value is read from the map, not held in RAM,
_STEP_BYTES = 192  # and so is any that would take a step's values in RAM past this.


class PackedField(Field):
    """Its rows are one column of the step table, which ``Columns`` loads and writes."""

    kind = "column"

    @classmethod
    def takes(cls, leaf: Leaf, others: Sequence[Leaf]) -> bool:
        if leaf.path[0] == "obs" or leaf.dtype == TEXT or not 0 < leaf.nbytes <= _VALUE_BYTES:
            return False
        used = sum(other.nbytes for other in others if other.kind == cls.kind)
        return leaf.path[0] in FLAGS or used + leaf.nbytes <= _STEP_BYTES

    @classmethod
    def arrays(cls, leaf: Leaf) -> list[ArraySchema]:
        return [ArraySchema(f"field_{leaf.name}", leaf.storage_dtype, leaf.shape)]

    def slot(self, leaf: Leaf) -> Slot:
        role = FLAG if leaf.path[0] in FLAGS else COLUMN
        return Slot(role, leaf.storage_dtype, leaf.shape, leaf.rounds, f"field_{leaf.name}")

    def is_read_as_stored(self) -> bool:
        return self.leaf.storage_dtype == self.leaf.dtype

    def read(self, reading: Reading, leaf: Leaf, ids: np.ndarray, column: Any) -> np.ndarray:
        return column.view(leaf.dtype)
