"""LZ4 at a high level: slow to encode, and the fastest to decode."""

import math

import numpy as np

from mmreplay.disk.codecs.blosc import Blosc
from mmreplay.kernel.interface import BLOSC

_SMALLEST_ROW = 512  # bytes


class Lz4(Blosc):
    name = "lz4hc"
    label = "lz4"
    compressor = "lz4hc"
    level = 5
    chunk_bytes = 64 << 10  # eight Atari frames
    kernel_kind = BLOSC

    def suits(self, dtype: np.dtype, shape: tuple[int, ...]) -> bool:
        """Not small rows or vectors of floats, where decoding costs more time than the disk that it saves is worth."""
        is_small = math.prod(shape) * dtype.itemsize < _SMALLEST_ROW
        is_float_vector = dtype.kind in "fc" and len(shape) <= 1
        return not is_small and not is_float_vector
