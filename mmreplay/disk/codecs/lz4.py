"""LZ4 at a high level: slow to encode, and the fastest to decode."""

import math

import numpy as np

from mmreplay.disk.codecs.blosc import Blosc
from mmreplay.kernel.interface import BLOSC

_SMALLEST_ROW = 512


class Lz4(Blosc):
    name, label = "lz4hc", "lz4"
    compressor, level = "lz4hc", 5
    chunk_bytes = 64 << 10  # eight Atari frames
    kernel_kind = BLOSC

    def suits(self, dtype: np.dtype, shape: tuple[int, ...]) -> bool:
        """Not small rows or vectors of floats, where decoding costs more time than the disk that it saves is worth."""
        return math.prod(shape) * dtype.itemsize >= _SMALLEST_ROW and (dtype.kind not in "fc" or len(shape) > 1)
