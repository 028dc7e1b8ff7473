"""What an open store holds: the step table, and a holder for each field."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay import kernel
from mmreplay.disk.reading import Reading
from mmreplay.errors import DamageError, EvictedError, MMReplayError
from mmreplay.fields import KINDS, arrays_of
from mmreplay.fields.base import Arrays, CommitDelta, Field, Holder, StoreContext
from mmreplay.fields.labels_and_drops import Drops, Labels
from mmreplay.fields.packed import Columns
from mmreplay.fields.priorities import Priorities
from mmreplay.index.steps import Steps
from mmreplay.kernel.interface import EPISODE, LINK_COLUMNS, ROW_SIZE
from mmreplay.runtime import parallel
from mmreplay.runtime.memory import Recycler
from mmreplay.store import audit, manifest
from mmreplay.store.manifest import Manifest
from mmreplay.values.schema import Leaf, Schema

_OUTPUT_BYTES = (256 << 20, 2 << 30)  # Between these, a few batches of 64 steps are kept for reuse.
_RESIDENT_BYTES = 64 << 20
_MOST_PLANS = 64

Fills = dict[Field, Callable[[np.ndarray], np.ndarray]]  # for each new field: its column's values for some ids


class _Plan:
    """How to read some leaves: their columns in one pass over the step table, and then each through its field."""

    def __init__(self, steps: Steps, leaves: tuple[Leaf, ...], fields: dict[str, Field]) -> None:
        self.offsets: list[int] = []
        self.dtypes: list[np.dtype] = []  # NumPy appends a column's own shape to the one that is asked for.
        self.readers: list[tuple[int, Field, Leaf, bool]] = []
        for position, leaf in enumerate(leaves):
            field = fields[leaf.name]
            if column := next((array.name for array in field.arrays(leaf) if array.is_column), None):
                self.offsets.append(steps.dtype.fields[column][1])  # type: ignore[index]
                self.dtypes.append(steps.dtype[column])
            if not column or type(field).read is not Field.read or leaf.storage_dtype != leaf.dtype:
                self.readers.append((position, field, leaf, bool(column)))


def _kinds(commit: Manifest) -> list[tuple[str, str]]:
    return [(leaf.name, leaf.kind) for leaf in commit.schema.stored] if commit.schema else []


class Contents:
    """Has the shape of ``commit`` and, until it is loaded, no steps. The store's lock guards it."""

    def __init__(self, root: Path, commit: Manifest) -> None:
        self.root, self.commit, self.schema = root, commit, commit.schema
        self.group = commit.files(root)
        columns = [array for array in arrays_of(self.schema) if array.is_column]
        dtypes = {array.name: np.dtype((array.dtype, array.shape)) for array in columns}
        slack = commit.arrays[EPISODE].spec.chunk_rows if columns else 0
        self.steps = Steps({name: dtypes[name] for name in dtypes if name not in LINK_COLUMNS}, commit.capacity, slack)
        self.context = context = StoreContext(self.group, self.steps, commit.capacity, commit.arrays)
        self.fields = {leaf.name: KINDS[leaf.kind](leaf, context) for leaf in self.schema.stored} if self.schema else {}
        self.priorities = None if commit.alpha is None else Priorities(commit.alpha, context)
        self.columns, self.labels, self.drops = Columns(columns, context), Labels(context), Drops(context)
        self.holders = self._holders(self.fields) if columns else []
        budget = int(np.clip(256 * self.schema.step_bytes if self.schema else 0, *_OUTPUT_BYTES))
        self.outputs = Recycler(16 + 8 * len(self.fields), budget)
        self.is_private = False  # It holds steps that no commit has, as in a writer's forked child.
        self._scanned_bytes = 0
        self.plans: dict[Any, Any] = {}  # whatever readers work out once for each set of options

    def _holders(self, fields: dict[str, Field]) -> list[Holder]:
        """In the order that they are loaded in."""
        return [self.columns, *fields.values(), self.labels, self.drops, *filter(None, [self.priorities])]

    def plan_reshape(self, schema: Schema, new: Fills) -> Callable[[], None]:
        """Prepare for more fields, or for some to be held in another way. The function returned makes the change."""
        steps, fields = self.steps, self.fields | {field.leaf.name: field for field in new}
        columns = {field: array for field in new for array in field.arrays(field.leaf) if array.is_column}
        data = steps.widened({array.name: np.dtype((array.dtype, array.shape)) for array in columns.values()})
        for field, array in columns.items():
            for ids in (np.arange(start, stop) for start, stop in steps.spans(steps.start)):
                data[array.name][ids % len(data)] = new[field](ids)

        def change() -> None:
            steps.ring.data, steps.counters[ROW_SIZE] = data, data.itemsize
            for array in columns.values():
                self.columns.follow_edits(array)
            self.fields, self.holders, self.plans, self.schema = fields, self._holders(fields), {}, schema

        return change

    def keep(self, key: Any, plan: Any) -> Any:
        self.plans = {key: plan, **(self.plans if len(self.plans) < _MOST_PLANS else {})}
        return plan

    def plan_load(self, before: Arrays, commit: Manifest, on_damage: Any = None) -> Callable[[], None]:
        """Read what a commit adds, as ``CommitDelta`` describes, with no lock. The function returned moves on to it."""
        delta = CommitDelta(before, commit.arrays, commit.top_priority, on_damage)
        moves = [move for holder in self.holders for move in holder.load(delta)]

        def move_all() -> None:
            for move in moves:
                move()
            self.commit = commit

        return move_all

    def leads_to(self, later: Manifest) -> bool:
        """Whether ``later`` only adds steps to this commit, edits them and evicts them."""
        now = self.commit
        same = all(getattr(now, name) == getattr(later, name) for name in ("store_id", "group", "capacity", "alpha"))
        same &= _kinds(now) == _kinds(later)
        return same and bool(now.schema) and not self.is_private and now.start <= later.start <= now.stop <= later.stop

    def reading(self) -> Reading:
        return Reading(self.outputs, self.explain)

    def read(self, reading: Reading, leaves: tuple[Leaf, ...], ids: np.ndarray) -> list[np.ndarray]:
        """An array for each leaf, shaped like ``ids`` and then like the leaf. In rows of ids, -1 gives zeros."""
        plan, shape = self.plans.get(leaves) or self.keep(leaves, _Plan(self.steps, leaves, self.fields)), ids.shape
        values = [np.empty(shape, dtype) for dtype in plan.dtypes]
        kernel.active.take(self.steps.ring.data, ids, plan.offsets, values, parallel.threads)
        for position, field, leaf, has_column in plan.readers:
            values.insert(position, field.read(reading, leaf, ids, values.pop(position) if has_column else None))
        return values

    def plan_read(self, leaves: tuple[Leaf, ...], ids: np.ndarray) -> Callable[[], list[np.ndarray]]:
        """Find some values. The function returned decodes them, and needs no lock."""
        reading = self.reading()
        values = self.read(reading, leaves, ids)
        reading.pin()

        def decode() -> list[np.ndarray]:
            reading.decode()
            return values

        return decode

    def note_scanned_bytes(self, values: list[np.ndarray]) -> list[np.ndarray]:
        """For one pass over the store: now and then, the pages that were read leave the process's resident set."""
        self._scanned_bytes += sum(value.nbytes for value in values)
        if self._scanned_bytes >= _RESIDENT_BYTES:
            self._scanned_bytes = 0
            for holder in self.holders:
                holder.drop_pages()
        return values

    def flag(self, name: str, ids: np.ndarray) -> np.ndarray:
        """``terminated`` or ``truncated``, which are false in a store without them."""
        leaf = self.schema and self.schema.by_path.get((name,))
        return self.read(self.reading(), (leaf,), ids)[0] if leaf else np.zeros(ids.shape, bool)

    def explain(self, error: DamageError) -> MMReplayError:
        """A file that cannot be read is damaged, unless a later commit has let go of it."""
        try:
            latest = manifest.read(self.root)
        except MMReplayError:
            return error
        if audit.superseded(error, self.root, self.commit, latest):
            return EvictedError(f"the writer has let go of {error.file} since this reader's commit. Call refresh()")
        return error

    def release(self) -> None:
        for holder in self.holders:
            holder.release()
        self.outputs.clear()
        self.plans.clear()
