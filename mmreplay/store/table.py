"""The readable contents of a store: the step table in RAM, and a heap for each mapped array."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from mmreplay.errors import DamageError, EvictedError, MMReplayError
from mmreplay.index.priorities import Priorities
from mmreplay.index.ring import Ring
from mmreplay.index.steps import EPISODE, LINK_COLUMNS, START, STOP, Steps
from mmreplay.memory import Recycler
from mmreplay.storage import audit, geometry, kernel, layout, manifest
from mmreplay.storage.heap import Heap
from mmreplay.storage.manifest import Manifest
from mmreplay.store.resident import OnDamage, ResidentArray

_OUTPUT_BYTES = 256 << 20


class Unfinished(Protocol):
    def finish(self) -> None: ...


class Columns:
    """Some columns of the step table, prepared for reading together."""

    def __init__(self, steps: Steps, names: Sequence[str]) -> None:
        self._steps, self._names = steps, names
        self._offsets = [steps.offset(name) for name in names]
        self._types = [steps.dtype[name] for name in names]  # NumPy appends a column's own shape to the one asked for.

    def take(self, ids: np.ndarray) -> list[np.ndarray]:
        """Fresh arrays of the columns' values, with zeros for ids of -1."""
        ring = self._steps.ring.data
        if kernel.native is not None:
            shape = ids.shape
            outs = [np.empty(shape, dtype) for dtype in self._types]
            kernel.native.take(ring, ring.itemsize, ids, self._offsets, outs)
            return outs
        rows = ring.view(np.uint8).reshape(len(ring), -1).take(ids.ravel() % len(ring), axis=0)
        rows[ids.ravel() < 0] = 0
        packed = rows.view(ring.dtype).reshape(ids.shape)
        return [packed[name].copy() for name in self._names]


class Table:
    """Has the shape of ``commit`` and, until ``load`` is called, no steps."""

    def __init__(self, root: Path, commit: Manifest) -> None:
        self.root, self.commit, self.schema = root, commit, commit.schema
        self.home = commit.home(root)
        wanted = geometry.arrays(self.schema) if self.schema else []
        self.column_names = [array.name for array in wanted if array.resident and array.per_step]
        self.steps = Steps(
            {
                a.name: np.dtype((a.dtype, a.shape))
                for a in wanted
                if a.name in self.column_names and a.name not in LINK_COLUMNS
            },
            commit.capacity,
            commit.arrays[EPISODE].spec.chunk_rows if wanted else 0,
            kernel.native,
        )
        self.heaps: dict[str, Heap] = {}
        self.links: dict[str, Heap] = {}  # the heap that each array of links belongs to
        for leaf in self.schema.stored if self.schema else ():
            if leaf.heap in commit.arrays and leaf.heap not in self.column_names:
                spec = commit.arrays[leaf.heap].spec
                expected = commit.capacity + commit.capacity // 32 + 2 * spec.shard_rows
                self.heaps[leaf.heap] = Heap(self.home, spec, leaf.stack, leaf.outer, expected)
                if leaf.stack > 1:
                    self.links[leaf.links] = self.heaps[leaf.heap]
        self.priorities = self._new_priorities(commit)
        self.outputs = Recycler(16 + 8 * len(self.heaps), _OUTPUT_BYTES)
        self.unfinished: set[Unfinished] = set()  # reads that were planned, and whose frames must stay until they ran
        self.is_private = False  # It holds steps that no commit has, as in a writer's forked child.
        self.cache: dict[Any, Any] = {}  # for whatever readers derive from the schema

    def _new_priorities(self, commit: Manifest) -> Priorities | None:
        return None if commit.alpha is None else Priorities(self.steps, commit.capacity, commit.alpha, kernel.native)

    def settle(self) -> None:
        for read in self.unfinished.copy():
            read.finish()

    def leads_to(self, later: Manifest) -> bool:
        """Whether ``later`` only adds to this table's commit, and evicts from it."""
        now = self.commit
        same = (now.store_id, now.group, now.capacity) == (later.store_id, later.group, later.capacity)
        return same and bool(now.schema) and not self.is_private and now.start <= later.start <= now.stop <= later.stop

    def _first_changed(self, name: str, commit: Manifest) -> int:
        stored, before = commit.arrays[name], self.commit.arrays[name].stamps
        changed = (
            number * stored.spec.shard_rows for number, stamp in stored.stamps.items() if before.get(number) != stamp
        )
        return next(changed, stored.stop)

    def load(self, commit: Manifest, on_damage: OnDamage | None = None) -> None:
        """Fill a new table, or move on to a commit that it ``leads_to``. A used table moves wholly or not at all."""
        steps, arrays = self.steps, commit.arrays
        known = max(steps.stop, commit.start)
        fresh = not steps.stop
        stored_priorities = commit.priorities and ResidentArray(self.home, commit.priorities, 0, on_damage)
        resident: dict[str, Iterable[tuple[int, np.ndarray]]] = {
            name: ResidentArray(self.home, arrays[name], known, on_damage) for name in self.column_names
        }
        for name in self.links:
            resident[name] = ResidentArray(
                self.home, arrays[name], 0 if fresh else self._first_changed(name, commit), on_damage
            )
        changes = {name: heap.map_changes(arrays[name], now=not on_damage) for name, heap in self.heaps.items()}
        if not fresh:
            resident = {name: list(chunks) for name, chunks in resident.items()}
        priorities = list(stored_priorities or ())
        self.settle()

        def fill(ring: Ring, name: str, used: int, column: str | None) -> None:
            stored = arrays[name]
            first = layout.round_down(stored.start, stored.spec.chunk_rows)
            ring.reserve(first, used, stored.stop)
            for start, values in resident[name]:
                ring.write(start, values, column)

        def move() -> None:
            for name in self.column_names:
                fill(steps.ring, name, steps.stop, name)
            for name, heap in self.links.items():
                fill(heap.links, name, heap.head, None)
            for name, heap in self.heaps.items():
                heap.adopt(arrays[name], changes[name])
            steps.counters[START], steps.counters[STOP] = commit.start, commit.stop
            steps.link_forward(known)
            self.priorities = self._new_priorities(commit)
            if self.priorities is not None:
                self.priorities.top = commit.top_priority
                for start, values in priorities:
                    self.priorities.load(commit.start + start, values)
            self.commit = commit

        try:
            move()
        except BaseException:
            if not fresh:  # New rows have overwritten evicted ones, so the only way is forward. It can be repeated.
                move()
            raise

    def check_files(self) -> None:
        """Check that the last shard of each mapped array is the version, and has the sizes, that the commit names."""
        for heap in self.heaps.values():
            heap.shard(max(heap.stamps)).check_geometry(heap.head)

    def explain(self, error: DamageError) -> MMReplayError:
        """A file that cannot be read is damaged, unless a later commit has let go of it."""
        try:
            latest = manifest.read(self.root)
        except MMReplayError:
            return error
        if audit.superseded(error, self.root, self.commit, latest):
            return EvictedError(f"the writer has let go of {error.file} since this reader's commit. Call refresh()")
        return error
