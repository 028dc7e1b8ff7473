"""The check on the priorities that a caller passes."""

from typing import Any

import numpy as np

from mmreplay.errors import ArgumentError
from mmreplay.runtime import limits
from mmreplay.values import bfloat16, casting
from mmreplay.values.arrays import least, most


def checked_priorities(priorities: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Priorities as a flat float64 array: one for all of ``shape``, or one each."""
    values = casting.as_array(priorities.float() if bfloat16.is_tensor(priorities) else priorities, "priorities")
    if values.shape != shape:
        if values.ndim and casting.squeezed(values.shape) != casting.squeezed(shape):
            raise ArgumentError(f"priorities: got shape {values.shape}, expected {shape}, or one number")
        values = values.reshape(shape) if values.ndim else np.full(shape, values)
    if values.dtype.kind == "c":
        raise ArgumentError(f"priorities: got {values.dtype}, expected real numbers")
    values = values.astype(np.float64, copy=False).ravel()
    if len(values) and not (least(values) >= 0 and most(values) <= limits.PRIORITY):
        bad = values[~((values >= 0) & (values <= limits.PRIORITY))][0]
        raise ArgumentError(f"priorities: got {bad}, expected numbers from 0 to {limits.PRIORITY:g}. None was changed")
    return values
