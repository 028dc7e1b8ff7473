"""Closing a store that its owner did not close: when the buffer is dropped, or when the process exits."""

import ctypes
import os
import sys
import traceback
import weakref
from functools import partial
from typing import Any

from mmreplay.runtime import interruptions, threads
from mmreplay.store.reader import StoreReader


def close_with(owner: object, store: StoreReader) -> None:
    """Close ``store`` when ``owner`` is collected, or at the latest when the process exits."""
    finalizer = weakref.finalize(owner, _abandon, store)
    hooks = _multiprocessing_hooks()
    if hooks:
        hooks.Finalize(None, finalizer, exitpriority=-200)


def _multiprocessing_hooks() -> Any:
    """A child of ``multiprocessing`` ends without running ``atexit``, but it runs the hooks of this module."""
    hooks = sys.modules.get("multiprocessing.util")
    return hooks if hooks and sys.modules["multiprocessing"].parent_process() else None


def _abandon(store: StoreReader) -> None:
    """The collector can call this at any line of any thread. Closing waits, which a lock's holder must not do."""
    must_not_wait = interruptions.holds_any_lock() or threads.current_role() is not None
    if store.is_writer and must_not_wait:
        threads.start(threads.Role.CLOSER, partial(_close, store))
    else:
        _close(store)


def _close(store: StoreReader) -> None:
    """There is no caller to raise an error to. But a job that lost steps must not look as if it had succeeded."""
    writer = store.writer() if store.is_writer else None
    try:
        store.close()
    except Exception:
        traceback.print_exc()
        if writer is not None and not writer.folder_was_removed():  # The steps of a removed store are not missed.
            _fail_at_exit()


def _fail_at_exit() -> None:
    """Python ignores errors while it exits. So ask the C library to end with status 1, once Python has finished."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
    hooks = _multiprocessing_hooks()
    if hooks:
        hooks.Finalize(None, _exit_now, exitpriority=-300)
        if hooks.is_exiting():  # The hooks to run have been listed already.
            _exit_now()


def _exit_now() -> None:
    sys.stdout.flush()
    os._exit(1)
