"""The optional C kernel. ``native`` is None when it was not built, or when ``MMREPLAY_KERNEL=0``."""

from __future__ import annotations

import importlib
import os
from typing import Any

from mmreplay.errors import ArgumentError

_DEFAULT_THREADS = 4  # Past this, a batch is bound by memory bandwidth.
_MAX_THREADS = 64


def _load() -> Any:
    if os.environ.get("MMREPLAY_KERNEL") == "0":
        return None
    try:
        return importlib.import_module(f"{__name__}._native")
    except ModuleNotFoundError:
        return None


def _threads() -> int:
    text = os.environ.get("MMREPLAY_THREADS") or str(_DEFAULT_THREADS)
    if not text.isdecimal() or not 1 <= int(text) <= _MAX_THREADS:
        raise ArgumentError(f"MMREPLAY_THREADS: got {text!r}, expected a whole number from 1 to {_MAX_THREADS}")
    return int(text)


native: Any = _load()
threads: int = _threads()  # An upper bound: each call also keeps to the CPUs that its thread may run on.
