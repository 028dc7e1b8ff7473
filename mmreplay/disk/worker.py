"""The background thread that compresses and writes, in the order that it is told."""

import threading
from collections import deque
from collections.abc import Callable
from operator import attrgetter
from queue import SimpleQueue
from typing import Any

from mmreplay.runtime import threads
from mmreplay.runtime.reserve import Reserve

_QUEUE_BYTES = 48 << 20
_QUEUE_TASKS = 64
_SIZE = attrgetter("size")  # Unlike a loop in Python, a sum over this cannot be broken into by a signal handler.


class Task:
    """Built on a bare lock, because a KeyboardInterrupt can break the Python-level ones in ``threading``."""

    def __init__(self, work: Callable[[], Any] | None, size: int) -> None:
        self.work = work
        self.size = size
        self.finished = False
        self.result: Any = None
        self._running = threading.Lock()
        self._running.acquire()

    def finish(self) -> None:
        self.work = None
        self.finished = True
        self._running.release()

    def wait(self) -> None:
        while not self.finished:
            if self._running.acquire(timeout=1):
                self._running.release()


class Worker:
    """After a task fails, ``error`` holds why and no later task runs: a failed write must not be built upon.

    A task that runs out of memory is run again without the ``reserve``, so each must be one that can be repeated.
    """

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self.reserve = Reserve()
        self._queue: SimpleQueue[Task | None] = SimpleQueue()
        self._waiting: deque[Task] = deque()
        self._end = Task(None, 0)
        self._thread = threads.start(threads.Role.WRITER, self._run)

    def _run(self) -> None:
        while (task := self._queue.get()) is not None:
            try:
                if self.error is None and task.work is not None:
                    task.result = self.reserve.run(task.work)
            except BaseException as error:
                self.error = error
            task.finish()
        self._end.finish()

    def _is_full(self) -> bool:
        return len(self._waiting) > _QUEUE_TASKS or sum(map(_SIZE, self._waiting)) > _QUEUE_BYTES

    def submit(self, work: Callable[[], Any], size: int = 0) -> Task:
        """Queue work that holds ``size`` bytes. Waits while the queue holds too many."""
        waiting = self._waiting
        while waiting and (waiting[0].finished or self._is_full()):
            waiting[0].wait()
            waiting.popleft()
        task = Task(work, size)
        self._queue.put(task)
        waiting.append(task)
        return task

    def mark(self) -> Task:
        """A task that finishes when all that is queued now has."""
        return self.submit(lambda: None)

    def stop(self) -> None:
        """Finish what is queued, then end the thread."""
        self._queue.put(None)
        self._end.wait()  # After an interrupt, ``join`` can take a running thread for ended.
        self._thread.join()
        self.reserve.give_up()
