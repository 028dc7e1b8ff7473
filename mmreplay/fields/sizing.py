"""Choosing the codec, and the chunk and shard sizes, of each array of a new store."""

import math
from collections.abc import Mapping

import numpy as np

from mmreplay.disk import CODECS, Codec, StoredArray
from mmreplay.disk.codecs import Lz4
from mmreplay.disk.layout import Spec, power_of_two
from mmreplay.fields import KINDS, arrays_of
from mmreplay.fields.base import Arrays, ArraySchema
from mmreplay.kernel.interface import frames_of
from mmreplay.schema import Schema

_TAILS_BYTES = 128 << 20  # the last shards of all mapped arrays together, which wait in RAM
_COLUMN_CHUNK_ROWS = (1 << 10, 1 << 14)
_COLUMN_SHARD_ROWS = 1 << 18
_LZ4_WINDOW = 65_535  # A larger frame cannot refer to the one before it.
_SMALLEST_COMPRESSED = 512  # bytes a row
_LEAST_RATIO = 1.5  # Below this, decoding costs more time than the disk it saves is worth.


def _fast_codec(array: ArraySchema, row: np.ndarray) -> Codec:
    """Judged by one row. A blank one passes for compressible, which costs little: Blosc keeps noise as it is."""
    is_vector = row.size < _SMALLEST_COMPRESSED or (array.dtype.kind in "fc" and len(array.shape) < 2)
    return CODECS["raw" if is_vector or row.size < _LEAST_RATIO * len(Lz4().pack(row)) else "lz4hc"]


def new_arrays(schema: Schema, step: list[np.ndarray], capacity: int, first_id: int, codec: Codec | None) -> Arrays:
    """The empty arrays for these fields. Without a ``codec``, that of each mapped array is judged by one step."""
    codecs = {}
    for leaf, value in zip(schema.leaves, step, strict=True):
        for array in (array for array in KINDS[leaf.place].arrays(leaf) if not array.resident):
            codecs[array.name] = codec or _fast_codec(array, frames_of(value, leaf.stack, leaf.outer)[-1])
    firsts = {array: first_id if array.per_step else 0 for array in arrays_of(schema)}
    return {array.name: StoredArray(_spec(array, capacity, codecs), row, row) for array, row in firsts.items()}


def _spec(array: ArraySchema, capacity: int, codecs: Mapping[str, Codec]) -> Spec:
    """``codecs`` has that of each mapped array of the store. A shard holds at most an eighth of the capacity."""
    eighth = power_of_two(capacity // 8)
    if array.resident:
        codec, chunk_rows = CODECS["shuffled"], int(np.clip(eighth, *_COLUMN_CHUNK_ROWS))
        shard_rows = _COLUMN_SHARD_ROWS
    else:
        codec, row_bytes = codecs[array.name], math.prod(array.shape) * array.dtype.itemsize
        chunk_rows = power_of_two(codec.chunk_bytes // row_bytes)
        if codec.shares_rows and row_bytes <= _LZ4_WINDOW and chunk_rows < min(array.stack, 4):
            chunk_rows = power_of_two(min(array.stack + 1, 4))  # A chunk's first frame is the slow one to decode.
        shard_rows = power_of_two(min(codec.shard_bytes, _TAILS_BYTES // len(codecs)) // row_bytes)
    return Spec(array.name, array.dtype, array.shape, codec, chunk_rows, max(chunk_rows, min(shard_rows, eighth)))
