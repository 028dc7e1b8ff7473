"""The hot loops, twice: in C (``native``) and in NumPy (``reference``), with the same functions and the same results.

This is the one place that chooses between them. Everything else calls ``kernel.active``.
"""

import importlib
import os
from types import ModuleType

from mmreplay.errors import ArgumentError
from mmreplay.kernel import reference

_DEFAULT_THREADS = 4  # Past this, a batch is bound by memory bandwidth.
_MAX_THREADS = 64


def _choose() -> ModuleType:
    if os.environ.get("MMREPLAY_KERNEL") == "0":
        return reference
    try:
        return importlib.import_module(f"{__name__}.native")
    except ModuleNotFoundError:  # The extension is optional, and was not built.
        return reference


def _threads() -> int:
    text = os.environ.get("MMREPLAY_THREADS") or str(_DEFAULT_THREADS)
    if not text.isdecimal() or not 1 <= int(text) <= _MAX_THREADS:
        raise ArgumentError(f"MMREPLAY_THREADS: got {text!r}, expected a whole number from 1 to {_MAX_THREADS}")
    return int(text)


threads: int = _threads()  # An upper bound: each call also keeps to the CPUs that its thread may run on.
active: ModuleType = _choose()
