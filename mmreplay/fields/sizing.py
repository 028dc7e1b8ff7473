"""Choosing the chunk and shard sizes of each array of a new store."""

import math

import numpy as np

from mmreplay.disk import StoredArray, codecs
from mmreplay.disk.layout import MAX_SHARD_BYTES, MAX_SHARD_CHUNKS, Spec, power_of_two
from mmreplay.fields import arrays_of
from mmreplay.fields.base import Arrays, ArraySchema
from mmreplay.fields.choices import Choices, mapped_arrays
from mmreplay.values.schema import Schema

_TAILS_BYTES = 128 << 20  # the last shards of all mapped arrays together, which wait in RAM
_COLUMN_CHUNK_ROWS = (1 << 10, 1 << 14)
_COLUMN_SHARD_ROWS = 1 << 18
_LZ4_WINDOW = 65_535  # A larger frame cannot refer to the one before it.


def new_arrays(schema: Schema, capacity: int, first_id: int, choices: Choices) -> Arrays:
    """The empty arrays for these fields. A mapped array that has no choice gets "auto"."""
    arrays, mapped = {}, len(mapped_arrays(schema))
    for array in (array for array in arrays_of(schema) if not array.is_table):
        spec = _spec(array, capacity, choices.get(array.name, codecs.AUTO), mapped)
        arrays[array.name] = StoredArray(spec, first_id * array.per_step, first_id * array.per_step)
    return arrays


def _spec(array: ArraySchema, capacity: int, choice: str, mapped: int) -> Spec:
    """For a store with this many ``mapped`` arrays. A shard holds at most an eighth of the capacity."""
    eighth = power_of_two(capacity // 8)
    codec = codecs.RESIDENT if array.resident else codecs.chosen(choice, array.dtype, array.shape)
    chunk_rows, shard_rows = int(np.clip(eighth, *_COLUMN_CHUNK_ROWS)), _COLUMN_SHARD_ROWS
    if not array.resident:
        row_bytes = math.prod(array.shape) * array.dtype.itemsize
        chunk_rows = power_of_two(codec.chunk_bytes // row_bytes)
        if codec.shares_rows and row_bytes <= _LZ4_WINDOW and chunk_rows < min(array.stack, 4):
            chunk_rows = power_of_two(min(array.stack + 1, 4))  # A chunk's first frame is the slow one to decode.
        shard_bytes = min(codec.shrinks * min(codec.shard_bytes, _TAILS_BYTES // mapped), MAX_SHARD_BYTES)
        shard_rows = min(power_of_two(shard_bytes // row_bytes), chunk_rows * MAX_SHARD_CHUNKS)
    shard_rows = max(chunk_rows, min(shard_rows, eighth))
    return Spec(array.name, array.dtype, array.shape, codec, chunk_rows, shard_rows, choice)
