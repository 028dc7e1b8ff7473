"""When and how an updatable field wins back the room of its old values.

The few rows near the oldest end of its log that are still in use are moved to the head, and that end then rises.
"""

from functools import partial

import numpy as np

from mmreplay.fields.holder import Host
from mmreplay.fields.updatable.log import ValueLog
from mmreplay.values.schema import Leaf

# The files of the last commit stay until the next, so the disk holds up to twice these space amplifications.
_BACKGROUND_AMPLIFICATION = 1.1  # Past this, another thread moves rows.
_MOST_AMPLIFICATION = 1.15  # Past this the updates have outrun it, so rows are held back, and the caller moves some.
_LARGE_BYTES = 32 << 20  # A smaller field is not worth a thread, or holding rows back.


class GarbageCollector:
    def __init__(self, leaf: Leaf, log: ValueLog) -> None:
        self._leaf = leaf
        self._log = log
        # The steps that referred to rows below ``_bound`` when last looked for, in the order of those rows.
        self._queue = np.empty(0, np.int64)
        self._bound = 0

    def collect_if_due(self, host: Host) -> None:
        log = self._log
        amplification = log.space_amplification()
        if amplification <= _BACKGROUND_AMPLIFICATION:
            return
        if log.heap.output.worker.reserve.is_in_use:  # No row can be moved until the change that follows has it back.
            return
        is_large = self._leaf.nbytes * (log.steps.stop - log.steps.start) >= _LARGE_BYTES
        if is_large:
            host.in_background(partial(self._collect, host, _BACKGROUND_AMPLIFICATION))
        if amplification > _MOST_AMPLIFICATION:
            if is_large:
                with host.lock:
                    host.check_writable()
                    log.uncommitted.hold()
            self._collect(host, _MOST_AMPLIFICATION)

    def _collect(self, host: Host, amplification: float) -> None:
        """Move a block of rows at a time, until the log is down to this amplification. Rows are read with no lock."""
        log = self._log
        while True:
            with host.lock:
                host.check_writable()
                if log.space_amplification() <= amplification:
                    return
                ids = self._next_to_move()
                if not len(ids):
                    continue
                rows = log.rows_of(ids)
                read_values = host.plan_read(self._leaf, ids)
                read_encoded = log.heap.plan_encoded(rows)
            values = log.as_bytes(read_values())
            encoded = read_encoded()
            with host.lock:
                host.check_writable()
                is_unchanged = (ids >= log.steps.start) & (log.rows_of(ids) == rows)
                new_rows = log.push(values if is_unchanged.all() else values[is_unchanged])
                log.heap.keep_encoded(new_rows, encoded.of_steps(is_unchanged))
                host.set_column(log.column, ids[is_unchanged], new_rows + 1)

    def _still_below(self, ids: np.ndarray, bound: int) -> np.ndarray:
        """Those of these steps that are live, and have a row below the bound."""
        rows = self._log.rows_of(ids)
        return ids[(ids >= self._log.steps.start) & (rows >= 0) & (rows < bound)]

    def _refill_queue(self) -> None:
        """It takes a pass over the steps, so it looks a quarter of the field ahead."""
        log, steps = self._log, self._log.steps
        ahead = max(log.heap.staging.block_rows, (steps.stop - steps.start) // 4)
        bound = min(log.oldest + ahead, log.heap.head - 1)
        found = [self._still_below(np.arange(start, stop), bound) for start, stop in steps.spans(steps.start)]
        ids = np.concatenate([self._queue[:0], *found])
        self._queue = ids[np.argsort(log.rows_of(ids))]
        self._bound = bound

    def _next_to_move(self) -> np.ndarray:
        """Some of the steps with the oldest rows. It raises the log's oldest row to those, and so may return none."""
        log = self._log
        block_rows = log.heap.staging.block_rows
        if self._bound <= log.oldest:
            self._refill_queue()
        ids = self._still_below(self._queue[:block_rows], self._bound)
        while len(self._queue) and not len(ids):
            self._queue = self._queue[block_rows:]
            ids = self._still_below(self._queue[:block_rows], self._bound)
        rows = log.rows_of(ids)
        log.oldest = int(rows[0]) if len(rows) else self._bound
        log.uncommitted.fix(int(rows.max(initial=log.oldest - 1)) + 1)  # They are about to be read without the lock.
        log.settle()
        return ids
