"""Choosing the chunk and shard sizes of each array of a new store."""

from mmreplay.disk import codecs
from mmreplay.disk.layout import MAX_SHARD_BYTES, MAX_SHARD_CHUNKS, Spec, power_of_two
from mmreplay.disk.stored import Arrays, StoredArray
from mmreplay.fields import arrays_of
from mmreplay.fields.choices import Choices, mapped_arrays
from mmreplay.fields.holder import ArraySchema
from mmreplay.values.schema import Schema

_TAILS_BYTES = 128 << 20  # the last shards of all mapped arrays together, which wait in RAM
_COLUMN_CHUNK_ROWS = (1 << 10, 1 << 14)  # the fewest and the most, for an array that is held in RAM
_COLUMN_SHARD_ROWS = 1 << 18
_LZ4_WINDOW = 65_535  # A larger frame cannot refer to the one before it.
_MOST_STACKED_ROWS = 4  # A chunk grows past its codec's size to hold a stack's frames, but only to this many.


def new_arrays(schema: Schema, capacity: int, first_id: int, choices: Choices) -> Arrays:
    """The empty arrays for these fields. A mapped array that has no choice gets "auto"."""
    mapped = len(mapped_arrays(schema))
    arrays = {}
    for array in arrays_of(schema):
        if array.is_table:
            continue
        spec = _spec(array, capacity, choices.get(array.name, codecs.AUTO), mapped)
        first_row = first_id if array.per_step else 0
        arrays[array.name] = StoredArray(spec, first_row, first_row)
    return arrays


def _spec(array: ArraySchema, capacity: int, choice: str, mapped: int) -> Spec:
    """For a store with this many ``mapped`` arrays. A shard holds at most an eighth of the capacity."""
    eighth = power_of_two(capacity // 8)
    codec: codecs.Codec
    if array.resident:
        codec = codecs.RESIDENT
        fewest, most = _COLUMN_CHUNK_ROWS
        chunk_rows = min(max(eighth, fewest), most)
        shard_rows = _COLUMN_SHARD_ROWS
    else:
        codec = codecs.chosen(choice, array.dtype, array.shape)
        chunk_rows = _mapped_chunk_rows(array, codec)
        shard_rows = min(_mapped_shard_rows(array, codec, mapped), chunk_rows * MAX_SHARD_CHUNKS)
    shard_rows = max(chunk_rows, min(shard_rows, eighth))
    return Spec(array.name, array.dtype, array.shape, codec, chunk_rows, shard_rows, choice)


def _mapped_chunk_rows(array: ArraySchema, codec: codecs.Codec) -> int:
    rows = power_of_two(codec.chunk_bytes // array.row_bytes)
    frames_share = codec.shares_rows and array.row_bytes <= _LZ4_WINDOW
    if frames_share and rows < min(array.stack, _MOST_STACKED_ROWS):
        # A chunk's first frame is the slow one to decode, so the frames of obs and next_obs should span few chunks.
        return power_of_two(min(array.stack + 1, _MOST_STACKED_ROWS))
    return rows


def _mapped_shard_rows(array: ArraySchema, codec: codecs.Codec, mapped: int) -> int:
    stored_bytes = min(codec.shard_bytes, _TAILS_BYTES // mapped)
    plain_bytes = min(codec.shrinks * stored_bytes, MAX_SHARD_BYTES)
    return power_of_two(plain_bytes // array.row_bytes)
