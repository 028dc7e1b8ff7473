"""Wide fields: one row for each step, read from the map."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmreplay.disk import Checkpoint, Output
from mmreplay.disk.heap import Heap
from mmreplay.disk.reading import Reading
from mmreplay.fields.base import ApplySteps, Arrays, ArraySchema, CommitDelta, Field, StoreContext
from mmreplay.kernel.interface import ROW, OpenHeap, Slot
from mmreplay.kernel.reference_append import rows_needed
from mmreplay.values.casting import TEXT
from mmreplay.values.schema import Leaf


class WideField(Field):
    kind = "rows"

    def __init__(self, leaf: Leaf, context: StoreContext, heap: Heap | None = None) -> None:
        super().__init__(leaf, context)
        spec = heap.spec if heap else context.arrays[self.arrays(leaf)[0].name].spec
        expected_rows = context.capacity + context.capacity // 32 + 2 * spec.shard_rows
        self.heap = heap or Heap(context.group, spec, leaf.stack, leaf.outer, expected_rows)

    @classmethod
    def takes(cls, leaf: Leaf, others: Sequence[Leaf]) -> bool:
        return leaf.path[0] != "obs" and leaf.nbytes > 0 and leaf.dtype != TEXT and leaf.default is None

    @classmethod
    def arrays(cls, leaf: Leaf) -> list[ArraySchema]:
        return [ArraySchema(f"field_{leaf.name}", leaf.storage_dtype, leaf.shape, resident=False)]

    def slot(self, leaf: Leaf) -> Slot:
        return Slot(ROW, leaf.storage_dtype, leaf.shape, leaf.rounds)

    def open_heap(self) -> OpenHeap:
        return OpenHeap(self.heap.numbers, self.heap.links.data, self.heap.staging.blocks)

    def read(self, reading: Reading, leaf: Leaf, ids: np.ndarray, column: Any) -> np.ndarray:
        return reading.fill(self.heap, ids, reading.empty(ids.shape + leaf.shape, leaf.dtype))

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        """The rows of the heap that these steps use."""
        return ids

    def copied(self, ids: np.ndarray, source: Field, originals: np.ndarray) -> None:
        if isinstance(source, WideField) and self.heap.spec.codec.lossy and source.heap.spec.codec.lossy:
            self.heap.keep_encoded(self.rows_of(ids), source.heap, source.rows_of(originals))

    def load(self, delta: CommitDelta) -> ApplySteps:
        return self.heap.load(delta)

    def check_files(self) -> None:
        self.heap.maps.shard((self.heap.head - 1) // self.heap.spec.shard_rows).checked().check_sizes()

    def start_writing(self, output: Output, arrays: Arrays) -> None:
        self.heap.start_writing(output, arrays[self.heap.spec.name])

    def flush(self) -> None:
        self.heap.flush(self.steps.stop, self.steps.start)

    def make_room(self, envs: int) -> None:
        staging = self.heap.staging
        while staging.stop < rows_needed(self.heap.numbers):
            staging.add_block(blank=staging.stop < self.heap.head)  # Rows below a first id are never written.

    def checkpoint(self, whole: bool) -> list[Checkpoint]:
        return [self.heap.checkpoint(self.steps.start, self.steps.stop, whole)]

    def drop_pages(self) -> None:
        for shard in self.heap.maps.ready.members.values():
            for file in shard.files:
                file.drop_pages()

    def release(self) -> None:
        self.heap.release()
