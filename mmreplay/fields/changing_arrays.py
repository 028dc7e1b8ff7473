"""Loading and saving an array in RAM that has a row for each live step, any of which can change.

Priorities and edited columns are such arrays. A commit writes a patch with the rows that changed or were added. Once
the patches come to a fair share of the array, it writes the whole array again instead.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from mmreplay.disk import Checkpoint, Rewriter, StoredArray
from mmreplay.disk.patch_file import Patch
from mmreplay.errors import DamageError
from mmreplay.fields.base import ArraySchema, CommitDelta, StoreContext
from mmreplay.fields.resident import read_chunks
from mmreplay.kernel.interface import EPISODE

Parts = Iterable[tuple[np.ndarray, np.ndarray]]  # ids, and their values

_PATCH_SHARE = 0.4
_MOST_PATCH_BYTES = 1 << 29
_NOTE_COST = 16  # A note takes about as much memory as this many ids.


def is_editable(array: ArraySchema, stored: StoredArray | None) -> bool:
    """Whether a commit holds an array in this way, under a name of its own, with the oldest live step's row first."""
    return stored is not None and stored.spec.name != array.name


def load(context: StoreContext, array: ArraySchema, delta: CommitDelta, lost_value: float) -> Parts:
    """The rows that a commit changes or adds. Those that are lost to damage get ``lost_value``."""
    before, stored = delta.before.get(array.name), delta.after[array.name]
    shift = delta.after[EPISODE].start - stored.start  # from a row to its id
    if before is not None and before.spec.name == stored.spec.name:
        known = {patch.stamp for patch in before.patches}
        new = [Patch(context.group, stored.spec, patch) for patch in stored.patches if patch.stamp not in known]
        return [_entries(array, patch, shift) for patch in new]
    if (report := delta.on_damage) is not None:
        delta = delta._replace(on_damage=lambda error, _, a, b: report(error, array, a + shift, b + shift))
    chunks = read_chunks(context.group, array, delta, stored.start, lost_value)

    def parts() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for first, values in chunks:
            skipped = max(0, stored.start - first)
            yield np.arange(first + skipped, first + len(values)) + shift, values[skipped:]

    return list(parts()) if delta.before else parts()


def _entries(array: ArraySchema, patch: Patch, shift: int) -> tuple[np.ndarray, np.ndarray]:
    rows, plain = patch.entries()
    values = plain.view(array.dtype).reshape(-1, *array.shape)
    if not array.allows(values):
        raise DamageError(patch.file.path, "the patch holds a value that is out of range")
    return rows + shift, values


class Edits:
    """Keeps track of the rows that no commit has yet. ``span`` copies a range of rows, and ``take`` those of some ids.

    A checkpoint has every change since the last commit that the worker has finished. So nothing is lost if it is
    interrupted, or if a signal handler's commit overtakes it.
    """

    def __init__(
        self,
        context: StoreContext,
        array: ArraySchema,
        rewriter: Rewriter,
        span: Callable[[int, int], np.ndarray],
        take: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self._steps, self._array, self._rewriter, self._span, self._take = context.steps, array, rewriter, span, take
        self._notes: deque[tuple[int, np.ndarray]] = deque()  # each with its serial number
        self._serial = self._noted = self._forgotten = 0  # The notes up to the serial ``_forgotten`` are gone.
        self._share = _PATCH_SHARE * array.row_bytes / (array.row_bytes + 8)
        self.captured = self._steps.stop  # No checkpoint has a step from this one on.
        # The worker sets these two: the version that is on disk, and the id of its row 0.
        self._saved = self.version() if is_editable(array, rewriter.stored) else None
        self._origin = self._steps.start - rewriter.stored.start if rewriter.stored else 0

    def _most_entries(self) -> float:
        return min(self._share * (self._steps.stop - self._steps.start), _MOST_PATCH_BYTES / self._array.row_bytes)

    def note(self, ids: np.ndarray) -> None:
        """The rows of these steps have just changed. The array of ids must not change any more."""
        self._notes.append((self._serial + 1, ids))
        self._serial, self._noted = self._serial + 1, self._noted + len(ids) + _NOTE_COST
        if self._noted > 1024 and self._noted > self._most_entries():
            self._forgotten, self._noted = self._serial, 0
            self._notes.clear()

    def version(self) -> tuple[int, int]:
        return self._serial, self._steps.stop

    def checkpoint(self, whole: bool) -> list[Checkpoint]:
        saved, stored, version = self._saved, self._rewriter.stored, self.version()
        start, stop = self._steps.start, self._steps.stop
        if saved == version and not (whole and stored and stored.patches):
            return []
        self.captured, ids = stop, None if whole or saved is None else self._changed_since(*saved)
        write = (
            partial(self._rewrite, start, self._span(start, stop))
            if ids is None
            else partial(self._patch, version, ids, self._take(ids), start)
        )
        # Its size is given as 0, or every add would wait until it is written. Its caller waits, so few pile up.
        return [Checkpoint(self._array.name, 0, write, partial(self._finish, version))]

    def _changed_since(self, serial: int, stop: int) -> np.ndarray | None:
        """The ids of the steps that changed or were added, or None if it is time to write all of them."""
        while self._notes and self._notes[0][0] <= serial:
            self._notes.popleft()
        notes, stored, steps = [ids for _, ids in self._notes.copy()], self._rewriter.stored, self._steps
        self._noted = (count := sum(map(len, notes))) + _NOTE_COST * len(notes)
        count += steps.stop - stop + sum(patch.entries for patch in (stored.patches if stored else ()))
        if serial < self._forgotten or count > self._most_entries():
            return None
        ids = np.concatenate([*notes, np.arange(stop, steps.stop)])
        return ids[ids >= steps.start]

    def _rewrite(self, start: int, values: np.ndarray) -> StoredArray | None:
        self._origin = start
        return self._rewriter.rewrite(values)

    def _patch(self, version: tuple[int, int], ids: np.ndarray, values: np.ndarray, start: int) -> StoredArray | None:
        if version == self._saved:
            return self._rewriter.stored
        return self._rewriter.patch(ids - self._origin, values, start - self._origin, version[1] - self._origin)

    def _finish(self, version: tuple[int, int]) -> None:
        self._saved = version
        self._rewriter.clean_up()
