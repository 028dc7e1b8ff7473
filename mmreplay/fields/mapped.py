"""Wide fields: one row for each step, read from the map."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmreplay.disk.shard_writer import Checkpoint, Output
from mmreplay.fields.base import Arrays, ArraySchema, Field, Loading, Move, Site
from mmreplay.fields.heap import Heap
from mmreplay.fields.reading import Reading
from mmreplay.kernel.interface import ROW, OpenHeap, Slot
from mmreplay.kernel.reference_append import rows_needed
from mmreplay.schema import Leaf

_UNUSED = np.empty(0)


class Mapped(Field):
    place = "rows"

    def __init__(self, leaf: Leaf, site: Site) -> None:
        super().__init__(leaf, site)
        spec = site.arrays[self.arrays(leaf)[0].name].spec
        expected_rows = site.capacity + site.capacity // 32 + 2 * spec.shard_rows
        self.heap = Heap(site.group, spec, leaf.stack, leaf.outer, expected_rows)

    @classmethod
    def takes(cls, leaf: Leaf, others: Sequence[Leaf]) -> bool:
        return leaf.path[0] != "obs" and leaf.nbytes > 0

    @classmethod
    def arrays(cls, leaf: Leaf) -> list[ArraySchema]:
        return [ArraySchema(f"field_{leaf.name}", leaf.dtype, leaf.shape, resident=False)]

    def slot(self, leaf: Leaf) -> Slot:
        return Slot(ROW, leaf.dtype, leaf.shape, leaf.rounds)

    def open_heap(self) -> OpenHeap:
        return OpenHeap(self.heap.numbers, self.heap.links.data, self.heap.staging.blocks, _UNUSED, _UNUSED, _UNUSED)

    def read(self, reading: Reading, leaf: Leaf, ids: np.ndarray, column: Any) -> np.ndarray:
        return reading.fill(self.heap, ids, reading.empty(ids.shape + leaf.shape, leaf.dtype))

    def load(self, loading: Loading) -> Move:
        return self.heap.load(loading)

    def check_files(self) -> None:
        self.heap.check_files()

    def start_writing(self, output: Output, arrays: Arrays) -> None:
        self.heap.start_writing(output, arrays[self.heap.spec.name])

    def flush(self) -> None:
        self.heap.flush(self.steps.stop, self.steps.start)

    def make_room(self, envs: int) -> None:
        staging = self.heap.staging
        while staging.stop < rows_needed(self.heap.numbers):
            staging.add_block(blank=staging.stop < self.heap.head)  # Rows below a first id are never written.

    def version(self) -> int:
        return self.steps.stop

    def checkpoint(self) -> list[Checkpoint]:
        return [self.heap.checkpoint(self.steps.start, self.steps.stop)]

    def drop_pages(self) -> None:
        self.heap.maps.drop_pages()

    def release(self) -> None:
        self.heap.release()
