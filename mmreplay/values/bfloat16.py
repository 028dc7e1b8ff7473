"""bfloat16, which NumPy has only through ml_dtypes. A store holds its bits, as uint16."""

import sys
from typing import Any

import numpy as np

from mmreplay.values import checks

NAME = "bfloat16"  # of the dtype, and of the feature that a store with it needs
BITS = np.dtype(np.uint16)


def dtype() -> np.dtype:
    ml_dtypes = sys.modules.get("ml_dtypes") or checks.require("ml_dtypes", NAME)
    return np.dtype(ml_dtypes.bfloat16)


def is_it(kind: np.dtype) -> bool:
    return kind.type.__name__ == NAME


def is_tensor(value: Any) -> bool:
    return hasattr(value, "detach") and str(value.dtype) == f"torch.{NAME}"


def from_tensor(tensor: Any) -> np.ndarray:
    """PyTorch cannot hand NumPy a bfloat16 tensor, so the bits cross over as integers."""
    bits = tensor.detach().view(sys.modules["torch"].int16)
    return bits.numpy(force=True).view(dtype())


def widened(array: np.ndarray) -> np.ndarray:
    """The same values in a dtype that NumPy can compute with. float32 holds every bfloat16 exactly."""
    return array.astype(np.float32) if is_it(array.dtype) else array
