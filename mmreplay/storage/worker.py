"""The background thread that compresses and writes, in the order that it is told."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

_QUEUE_BYTES = 48 << 20


class Task:
    """Built on a bare lock, because a KeyboardInterrupt can break the Python-level ones in ``threading``."""

    def __init__(self, work: Callable[[], Any] | None, size: int) -> None:
        self.work = work
        self.size = size
        self.finished = False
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


class Worker:
    """After a task fails, ``error`` holds why and no later task runs: a failed write must not be built upon."""

    def __init__(self, name: str) -> None:
        self.error: BaseException | None = None
        self._queue: SimpleQueue[Task | None] = SimpleQueue()
        self._waiting: deque[Task] = deque()
        self._end = Task(None, 0)
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)
        self.thread.start()

    def _run(self) -> None:
        while (task := self._queue.get()) is not None:
            try:
                if self.error is None and task.work is not None:
                    task.result = task.work()
            except BaseException as error:
                self.error = error
            task.finish()
        self._end.finish()

    def submit(self, work: Callable[[], Any], size: int = 0) -> Task:
        """Queue work that holds ``size`` bytes. Waits while the queue holds too many."""
        waiting = self._waiting
        while waiting and (waiting[0].finished or len(waiting) > 64 or sum(t.size for t in waiting) > _QUEUE_BYTES):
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
