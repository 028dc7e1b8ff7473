"""Decoding the next batches on a background thread."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from queue import SimpleQueue

from mmreplay import checks
from mmreplay.batch import Batch
from mmreplay.errors import EmptyError
from mmreplay.sampling.reading import Deferred

# The parts of one batch, each with the reading that completes it, and how to join them.
Planned = tuple[list[tuple[Batch, Deferred]], Callable[[list[Batch]], Batch]]


def _decode(queue: SimpleQueue[Deferred | None]) -> None:
    while (deferred := queue.get()) is not None:
        deferred.finish()


def _stop(queue: SimpleQueue[Deferred | None], ahead: deque[Planned]) -> None:
    while ahead:
        for _, deferred in ahead.popleft()[0]:
            deferred.finish(cancel=True)
    queue.put(None)


class Prefetcher(Iterator[Batch]):
    """An endless iterator of batches, and a context manager.

    Each ``next`` draws the ids for the batch ``depth`` calls later, on the caller's thread, so the batches depend on
    the seed and on the order of calls, never on timing.
    """

    def __init__(self, plan: Callable[[], Planned], depth: int) -> None:
        self._plan, self._depth = plan, checks.whole("depth", depth, 1, 64)
        self._lock = threading.RLock()
        self._ahead: deque[Planned] = deque()
        self._queue: SimpleQueue[Deferred | None] = SimpleQueue()
        self._stop = weakref.finalize(self, _stop, self._queue, self._ahead)
        threading.Thread(target=_decode, args=[self._queue], name="mmreplay prefetch", daemon=True).start()

    def __next__(self) -> Batch:
        with self._lock:
            if not self._stop.alive:
                raise StopIteration
            while len(self._ahead) <= self._depth:
                try:
                    self._ahead.append(self._plan())
                except EmptyError:
                    if not self._ahead:
                        raise
                    break
                for _, deferred in self._ahead[-1][0]:
                    self._queue.put(deferred)
            parts, join = self._ahead.popleft()
        for _, deferred in parts:
            deferred.finish()
            if deferred.error is not None:
                raise deferred.error
        return join([batch for batch, _ in parts])

    def close(self) -> None:
        with self._lock:
            self._stop()

    def __enter__(self) -> Prefetcher:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
