"""The default for images: LZ4, with as much effort as each block of rows repays. Any LZ4 reader decodes all of it."""

import math

import numpy as np

from mmreplay import kernel
from mmreplay.disk.codecs.base import Encoded, Encoder
from mmreplay.disk.codecs.lz4 import Lz4
from mmreplay.disk.layout import Spec

# The high level takes about 50 ns for each byte that is left, so this bounds it at a millisecond a row.
_MOST_LEFT = 16 << 10
_LEAST_RATIO = 1.5  # Below this, decoding costs more time than the disk that it saves is worth.
_LEAST_QUICK_RATIO = 1.15  # Below this at the low level, the high level will not reach the above.
_FRAME_BYTES = range(2 << 10, 1 << 16)


class _Quick(Lz4):
    compressor, level = "lz4", 9


class _Copy(Lz4):
    level = 0


class _Thorough(Lz4):
    """The kernel's encoder, where it fits. It is several times as fast, and its larger chunks decode faster."""

    def compress(self, spec: Spec, chunks: np.ndarray) -> Encoded:
        if kernel.active.compress_frames is None or spec.row_bytes not in _FRAME_BYTES:
            return super().compress(spec, chunks)
        has_channels_last = len(spec.shape) > 2 and spec.shape[-1] < spec.shape[-3]
        line = math.prod(spec.shape[-1 - has_channels_last :]) * spec.dtype.itemsize
        out, bounds = np.empty(chunks.size + 32 * len(chunks), np.uint8), np.empty(len(chunks) + 1, np.int64)
        kernel.active.compress_frames(chunks, out, bounds, spec.row_bytes, line)
        return Encoded(out[: bounds[-1]].copy(), bounds)


class Adaptive(Lz4):
    """A block is stored at the high level, at the low level, or as it is. The choice depends on the data alone."""

    def encoder(self, spec: Spec) -> Encoder:
        # While the high level pays, the low one is not tried: every call costs the worker a wait for the GIL.
        paying, try_below = False, 1 / _LEAST_QUICK_RATIO

        def encode(rows: np.ndarray) -> Encoded:
            nonlocal paying, try_below
            whole = -(-len(rows) // spec.chunk_rows) * spec.chunk_bytes
            if not paying:
                share = (encoded := _Quick().encode(spec, rows)).data.size / whole
                paying = share < try_below and share * spec.row_bytes <= _MOST_LEFT
                try_below = min(try_below, 0.9 * share) if paying else try_below  # in case it does not pay
            if paying:
                share = (encoded := _Thorough().encode(spec, rows)).data.size / whole
                paying = share * _LEAST_RATIO <= 1 and share * spec.row_bytes <= _MOST_LEFT
                try_below = 1 / _LEAST_QUICK_RATIO if paying else try_below
            return encoded if share * _LEAST_RATIO <= 1 else _Copy().encode(spec, rows)

        return encode
