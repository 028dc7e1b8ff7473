"""The protocol that every holder of arrays follows, from loading to the commit."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mmreplay.disk import Checkpoint, Group, Output, StoredArray
from mmreplay.errors import DamageError
from mmreplay.index.steps import Steps
from mmreplay.kernel.interface import IGNORED, OpenHeap, Slot
from mmreplay.values.schema import Leaf

if TYPE_CHECKING:
    from mmreplay.disk.reading import Reading

Arrays = dict[str, StoredArray]
ApplySteps = list[Callable[[], None]]


class ArraySchema(NamedTuple):
    """An array that a field needs. Its codec and its chunk and shard sizes are chosen by ``sizing``."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...] = ()
    resident: bool = True  # It is read whole into RAM when the store opens. Otherwise it is mapped.
    per_step: bool = True  # Row i belongs to step i.
    follows: str = ""  # the array whose rows it must line up with
    most: float | None = None  # A resident value outside [0, most] is damage.
    stack: int = 1  # how many of its rows make one value
    is_table: bool = False  # It holds ``Records``, and is there only while it has some.

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def allows(self, values: np.ndarray) -> bool:
        return self.most is None or not values.size or bool(values.min() >= 0 and values.max() <= self.most)

    @property
    def is_column(self) -> bool:
        """Whether it is a column of the step table."""
        return self.resident and self.per_step


class StoreContext(NamedTuple):
    """What the holders of one store share."""

    group: Group
    steps: Steps
    capacity: int
    arrays: Arrays  # as the store was opened


class CommitDelta(NamedTuple):
    """A move from one commit to a later one, or from nothing to the first."""

    before: Arrays  # empty for a store that is being opened
    after: Arrays
    top_priority: float | None
    # If given, damaged rows are reported here, with the error and their range, and loading goes on.
    on_damage: Callable[[DamageError, ArraySchema, int, int], None] | None

    def new_shards(self, name: str) -> list[int]:
        """The shards of an array that were written, or patched, in between."""
        before, after = self.before.get(name), self.after[name]

        def version(stored: StoredArray, number: int) -> Any:
            return stored.stamps.get(number), stored.patches and stored.patches_of(number)

        return [n for n in after.shards if before is None or version(before, n) != version(after, n)]


class Holder:
    """Owns some arrays of a store: their rows in RAM, their maps and their files.

    Every method but ``load`` is called under the store's lock. An interrupt can stop any of them at any line, so each
    leaves a state from which calling it again is right.
    """

    steps: Steps

    def load(self, delta: CommitDelta) -> ApplySteps:
        """Read what a commit adds, changing nothing. The functions returned move on to it, and can be repeated."""
        return []

    def check_files(self) -> None:
        """After the first load, check cheaply that the files that were not read fit the manifest."""

    def start_writing(self, output: Output, arrays: Arrays) -> None:
        """Prepare to append to the arrays as they were loaded."""

    def flush(self) -> None:
        """Hand the rows that are final to the worker, and let go of those that are evicted."""

    def make_room(self, envs: int) -> None:
        """Set aside the memory for one more step of any of this many environments. Follows a ``flush``."""

    def version(self) -> Hashable:
        """Anything that changes whenever the next checkpoint would differ from the last."""
        return self.steps.stop

    def checkpoint(self, whole: bool) -> list[Checkpoint]:
        """Capture the arrays for a commit. A signal handler may call this in the middle of any other method.

        A ``whole`` commit leaves no patches, so that Zarr can read it.
        """
        return []

    def is_overgrown(self) -> bool:
        """Whether it is time to ``prune``. Needs no lock."""
        return False

    def prune(self, running: np.ndarray) -> None:
        """Forget what no live step needs, nor any of the episodes that are ``running``. It may pass over every step."""

    def drop_pages(self) -> None:
        """Stop counting the mapped pages that were read as this process's memory. Needs no lock."""

    def release(self) -> None:
        """Let go of every map and buffer."""


class Field(Holder):
    """Holds one leaf. That of a leaf of obs holds its twin in next_obs too, so some methods are told which is meant.

    This class itself stores nothing, which suits a leaf whose shape has a zero in it.
    """

    kind = "nowhere"  # its name in the manifest
    feature = ""  # the name in the manifest's required_features, for a kind that format 1 does not have
    # To store something other than the values that are added, define ``convert(values, batched)``, which gives that.
    convert: Callable[[np.ndarray, bool], np.ndarray] | None = None

    def __init__(self, leaf: Leaf, context: StoreContext) -> None:
        self.leaf, self.steps = leaf, context.steps
        if self.convert is None and leaf.storage_dtype != leaf.dtype:
            self.convert = lambda values, batched: values.view(leaf.storage_dtype)

    @classmethod
    def takes(cls, leaf: Leaf, others: Sequence[Leaf]) -> bool:
        """Whether this kind can hold a leaf, in a store that has the ``others``."""
        return not leaf.nbytes

    @classmethod
    def arrays(cls, leaf: Leaf) -> list[ArraySchema]:
        """The arrays that a leaf adds to a store. That of its values comes first, and at most one is a column."""
        return []

    def slot(self, leaf: Leaf) -> Slot:
        """How the kernel appends a leaf's values."""
        return Slot(IGNORED, leaf.storage_dtype, leaf.shape)

    def open_heap(self) -> OpenHeap | None:
        """The heap that the kernel appends to, if there is one. It is asked for after each ``make_room``."""
        return None

    def read(self, reading: Reading, leaf: Leaf, ids: np.ndarray, column: Any) -> np.ndarray:
        """The values of these steps, with zeros for -1. ``column`` has the steps' entries in the leaf's column."""
        return np.empty(ids.shape + leaf.shape, leaf.dtype) if column is None else column.view(leaf.dtype)

    def read_history(self, reading: Reading, leaf: Leaf, paths: np.ndarray, axis: int, out: np.ndarray) -> None:
        """For observations: have ``out`` filled with those of each row of ``paths``, on a new axis at ``axis``."""

    def copied(self, ids: np.ndarray, source: Field, originals: np.ndarray) -> None:
        """These steps were just appended as copies of the ``originals``, and have not been flushed."""

    def verify(self, ids: np.ndarray) -> None:
        """Raise DamageError if these steps refer to anything that is not stored."""
