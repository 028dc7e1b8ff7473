"""How many threads may decode, and sharing a loop among them, for work that releases the GIL."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mmreplay.errors import ArgumentError
from mmreplay.runtime import resources
from mmreplay.runtime.threads import Role, start_if_possible

_BYTES_PER_THREAD = 512 << 10  # Less than this does not repay starting a thread.
_DEFAULT_THREADS = 4  # Past this, a batch is bound by memory bandwidth.
_MAX_THREADS = 64


def _default_threads() -> int:
    """Threads beyond a CPU quota only use it up sooner, and then the whole process is paused."""
    cpus = resources.cpu_limit()
    if cpus is None:
        return _DEFAULT_THREADS
    return min(_DEFAULT_THREADS, math.ceil(cpus))


def _threads() -> int:
    text = os.environ.get("MMREPLAY_THREADS")
    if not text:
        return _default_threads()
    if not text.isdecimal() or not 1 <= int(text) <= _MAX_THREADS:
        raise ArgumentError(f"MMREPLAY_THREADS: got {text!r}, expected a whole number from 1 to {_MAX_THREADS}")
    return int(text)


threads: int = _threads()  # An upper bound: each call also keeps to the CPUs that its thread may run on.


def apply(function: Callable[[Any], Any], items: Sequence[Any], bytes_each: int) -> list[Any]:
    """``function`` of each item, on the caller's thread and on helpers. No helper's work outlives the call.

    There is no pool, so there is nothing for a fork to inherit, and it also works while the interpreter exits.
    """
    results: list[Any] = [None] * len(items)
    places = iter(range(len(items)))  # All threads share it, so each item goes to just one of them.
    errors: list[BaseException] = []

    def work() -> None:
        try:
            for place in places:
                if not errors:
                    results[place] = function(items[place])
        except BaseException as error:
            errors.append(error)

    def help_with(busy: threading.Lock) -> None:
        with busy:
            work()

    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    helper_count = min(threads, cpus, len(items), len(items) * bytes_each // _BYTES_PER_THREAD) - 1
    helper_locks = [threading.Lock() for _ in range(helper_count)]
    for busy in helper_locks:
        start_if_possible(Role.HELPER, partial(help_with, busy))
    work()
    for busy in helper_locks:
        with busy:  # A helper that has not begun by now will find no item left.
            pass
    if errors:
        raise errors[0]
    return results
