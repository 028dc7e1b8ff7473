"""The background thread that compresses and writes, in the order that it is told."""

import mmap
import threading
from collections import deque
from collections.abc import Callable
from operator import attrgetter
from queue import SimpleQueue
from typing import Any

_QUEUE_BYTES = 48 << 20
_RESERVE_BYTES = 64 << 20
_SIZE = attrgetter("size")  # Unlike a loop in Python, a sum over this cannot be broken into by a signal handler.


class Task:
    """Built on a bare lock, because a KeyboardInterrupt can break the Python-level ones in ``threading``."""

    def __init__(self, work: Callable[[], Any] | None, size: int) -> None:
        self.work, self.size, self.finished = work, size, False
        self.result: Any = None
        self.running = threading.Lock()
        self.running.acquire()

    def finish(self) -> None:
        self.work, self.finished = None, True
        self.running.release()

    def wait(self) -> None:
        while not self.finished:
            if self.running.acquire(timeout=1):
                self.running.release()


class Reserve:
    """Address space that is never touched, kept so that what is held can still be committed once memory runs out."""

    _space: mmap.mmap | None = None

    def keep(self, more_bytes: int) -> None:
        """Hold the usual amount and this much more. Raises MemoryError."""
        if (space := self._space) is None or len(space) < _RESERVE_BYTES + more_bytes:
            try:
                self._space = mmap.mmap(-1, _RESERVE_BYTES + 2 * more_bytes, mmap.MAP_PRIVATE)
            except OSError as error:
                raise MemoryError from error

    def run(self, work: Callable[[], Any]) -> Any:
        """Do work that can be repeated. If memory runs out, give up the reserve and try once more."""
        try:
            return work()
        except MemoryError:
            self._space = None
        return work()


class Worker:
    """After a task fails, ``error`` holds why and no later task runs: a failed write must not be built upon."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._queue: SimpleQueue[Task | None] = SimpleQueue()
        self._waiting: deque[Task] = deque()
        self._end, self.reserve = Task(None, 0), Reserve()
        self.thread = threading.Thread(target=self._run, name="mmreplay writer", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        while (task := self._queue.get()) is not None:
            try:
                if self.error is None and task.work is not None:
                    task.result = self.reserve.run(task.work)
            except BaseException as error:
                self.error = error
            task.finish()
        self._end.finish()

    def submit(self, work: Callable[[], Any], size: int = 0) -> Task:
        """Queue work that holds ``size`` bytes. Waits while the queue holds too many."""
        waiting = self._waiting
        while waiting and (waiting[0].finished or len(waiting) > 64 or sum(map(_SIZE, waiting)) > _QUEUE_BYTES):
            waiting[0].wait()
            waiting.popleft()
        task = Task(work, size)
        self._queue.put(task)
        waiting.append(task)
        return task

    def stop(self) -> None:
        """Finish what is queued, then end the thread."""
        self._queue.put(None)
        self._end.wait()  # After an interrupt, ``join`` can take a running thread for ended.
        self.thread.join()
