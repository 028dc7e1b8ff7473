"""The library's own threads. What one may wait for depends on its role, and never on its name, which anyone can set."""

import threading
from collections.abc import Callable
from enum import Enum


class Role(Enum):
    WRITER = "writer"  # encodes, writes and deletes
    HELPER = "helper"  # shares a loop for the length of a call
    TIMER = "timer"  # makes timed commits
    CLEANER = "cleaner"  # collects a field's garbage
    PREFETCH = "prefetch"  # decodes batches ahead
    CLOSER = "closer"  # closes a store for a thread that must not wait for that


class _OwnThread(threading.Thread):
    def __init__(self, role: Role, work: Callable[[], object]) -> None:
        # Only a closer keeps the process from exiting, since it has steps to commit.
        super().__init__(target=work, name=f"mmreplay {role.value}", daemon=role is not Role.CLOSER)
        self.role = role


def start(role: Role, work: Callable[[], object]) -> threading.Thread:
    thread = _OwnThread(role, work)
    thread.start()
    return thread


def _role_of(thread: threading.Thread) -> Role | None:
    return thread.role if isinstance(thread, _OwnThread) else None


def current_role() -> Role | None:
    """None on a thread that the library did not start. Its own run a caller's code only when the collector does."""
    return _role_of(threading.current_thread())


def wait_for_closers() -> None:
    """A buffer that was just dropped may still be letting go of its store."""
    for thread in threading.enumerate():
        if _role_of(thread) is Role.CLOSER and thread.is_alive() and thread is not threading.current_thread():
            thread.join()
