"""Rows of an updated field that are held back from the worker, so that later updates can overwrite them.

Updates that outrun the disk would otherwise write values that no commit ever has. Held rows wait in scratch files,
which the system can page out, until the next commit. No manifest refers to them, so a crash loses nothing committed.
"""

import errno
import secrets
from typing import Any

import numpy as np

from mmreplay import kernel
from mmreplay.disk import fs, memory_maps
from mmreplay.disk.heap import Heap
from mmreplay.disk.layout import round_down
from mmreplay.disk.stored import FULL
from mmreplay.errors import StorageError
from mmreplay.runtime import interruptions, parallel

_CATCH_UP_BLOCKS = 4  # at each flush, once holding has stopped


class UncommittedRows:
    def __init__(self, heap: Heap) -> None:
        self._heap, self._holding, self._forks = heap, False, 0
        self._possible = kernel.active.overwrite is not None and not heap.spec.codec.lossy
        # Rows below either of these never change. A signal handler's commit may set the second at any moment.
        self._fixed = self.captured = 0
        self.lag = 0  # once holding has stopped: how many rows the worker is still to be given
        self.spilled = 0  # The blocks below this row are in scratch files, or with the worker.

    @property
    def first(self) -> int:
        """The rows from this one on may be overwritten. A forked child shares them, so a fork ends that."""
        return max(self._fixed, self.captured) if self._holding and self._forks == interruptions.forks else FULL

    def hold(self) -> None:
        if self._possible and not self._holding and not self.lag:
            self._fixed, self._forks = self._heap.head, interruptions.forks
            self._holding = True

    def fix(self, stop: int) -> None:
        """Overwrite no row below ``stop``."""
        self._fixed = max(self._fixed, stop)

    def stop(self) -> None:
        if self._holding:
            self.lag, self._holding = self._heap.head - self._heap.staging.queued, False

    def advance(self, settled: int) -> int:
        """Returns the row up to which the worker is to be given the ``settled`` ones now, and spills the others."""
        staging, rows = self._heap.staging, self._heap.staging.block_rows
        if self.first == FULL:
            self.stop()
        self.lag = max(0, self.lag - _CATCH_UP_BLOCKS * rows)
        final = min(settled - self.lag, self.first)
        try:
            for start in range(max(self.spilled, staging.queued, round_down(final, rows)), settled - rows + 1, rows):
                file = self._heap.output.scratch / f"{fs.TEMPORARY}{secrets.token_hex(8)}"
                staging.move_block(start, memory_maps.scratch_copy(file, staging.blocks.at(start).data))
                self.spilled = start + rows
        except OSError:  # Holding only saves time. If the disk is at fault, the worker meets that too, and reports it.
            self._possible, self._holding, self.lag = False, False, 0
            return settled
        return final

    def _write(self, rows: np.ndarray, values: Any = b"", places: Any = b"") -> bool:
        numbers, staged = self._heap.numbers, self._heap.staging.blocks.directory
        return kernel.active.overwrite(numbers, staged, rows, values, places, parallel.threads)

    def has_room(self, rows: np.ndarray) -> bool:
        """Whether these rows can be overwritten. Some file systems need new space even for that."""
        if not (found := self._write(rows)):
            self._possible = False
            self.stop()
        return found

    def overwrite(self, rows: np.ndarray, values: np.ndarray, places: np.ndarray) -> None:
        """Row ``rows[i]`` gets the bytes ``values[places[i]]``."""
        if len(rows) and not self._write(rows, values, places):
            raise StorageError(errno.EIO, f"cannot write to {self._heap.output.scratch}: the disk is full, or failed")
