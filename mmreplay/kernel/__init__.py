"""The hot loops, twice: in C (``native``) and in NumPy (``reference``), with the same functions and the same results.

This is the one place that chooses between them. Everything else calls ``kernel.active``.
"""

import importlib
import os
import sysconfig
from types import ModuleType

from mmreplay.kernel import reference


def _choose() -> ModuleType:
    if os.environ.get("MMREPLAY_KERNEL") == "0" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return reference
    try:
        return importlib.import_module(f"{__name__}.native")
    except ModuleNotFoundError:  # The extension is optional, and was not built.
        return reference


active: ModuleType = _choose()
