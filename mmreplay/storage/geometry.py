"""Which arrays a schema needs, and the codec, chunk and shard size to give each in a new store."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mmreplay.index import steps
from mmreplay.schema import COLUMN, FRAMES, ROWS, Schema
from mmreplay.storage import codecs
from mmreplay.storage.layout import LZ4HC, RAW, SHUFFLED, ZSTD, Spec, power_of_two

_CHUNK_BYTES = {RAW: 16 << 10, LZ4HC: 64 << 10, ZSTD: 128 << 10}  # 8 and 16 Atari frames
_SHARD_BYTES = {RAW: 32 << 20, LZ4HC: 64 << 20, ZSTD: 64 << 20}  # before compression; a commit rewrites the last shard
_TAILS_BYTES = 128 << 20  # the last shards of all mapped arrays together, which wait in RAM
_COLUMN_CHUNK_ROWS = (1 << 10, 1 << 14)
_COLUMN_SHARD_ROWS = 1 << 18
_LZ4_WINDOW = 65_535  # A larger frame cannot refer to the one before it.
_SMALLEST_COMPRESSED = 512  # bytes a row
_LEAST_RATIO = 1.5  # Below this, decoding costs more time than the disk it saves is worth.


class Wanted(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    resident: bool  # read whole into RAM when the store opens
    per_step: bool  # row i belongs to step i
    follows: str = ""  # the array whose rows it must line up with
    stack: int = 1


def arrays(schema: Schema) -> list[Wanted]:
    def column(name: str, dtype: np.dtype | str, shape: tuple[int, ...] = ()) -> Wanted:
        return Wanted(name, np.dtype(dtype), shape, resident=True, per_step=True, follows=steps.EPISODE)

    wanted = [column(name, dtype) for name, dtype in steps.LINK_COLUMNS.items() if name != steps.NEXT]
    for leaf in schema.leaves:
        if leaf.place == COLUMN:
            wanted.append(column(leaf.column, leaf.dtype, leaf.shape))
        elif leaf.place == FRAMES:
            wanted.append(column(leaf.column, "i8"))
    for leaf in schema.stored:
        if leaf.place in (FRAMES, ROWS):
            wanted.append(
                Wanted(
                    leaf.heap,
                    leaf.dtype,
                    leaf.frame_shape,
                    resident=False,
                    per_step=leaf.place == ROWS,
                    stack=leaf.stack,
                )
            )
        if leaf.stack > 1:
            wanted.append(Wanted(leaf.links, np.dtype("i4"), (), resident=True, per_step=False, follows=leaf.heap))
    return wanted


def priorities(name: str) -> Wanted:
    return Wanted(name, np.dtype("f8"), (), resident=True, per_step=False)


def priorities_spec(name: str, rows: int) -> Spec:
    shard_rows = min(power_of_two(2 * rows - 1), 1 << 22)
    return Spec(name, np.dtype("f8"), (), SHUFFLED, min(shard_rows, 1 << 17), shard_rows)


def codecs_for(wanted: Wanted) -> tuple[str, ...]:
    return (SHUFFLED,) if wanted.resident else (RAW, LZ4HC, ZSTD)


def _fast_codec(wanted: Wanted, frame: np.ndarray) -> str:
    """Judged by one frame. A blank one passes for compressible, which costs little: Blosc keeps noise as it is."""
    if frame.size < _SMALLEST_COMPRESSED or (wanted.dtype.kind in "fc" and len(wanted.shape) < 2):
        return RAW
    return LZ4HC if frame.size >= _LEAST_RATIO * len(codecs.compress(LZ4HC, frame)) else RAW


def plan(schema: Schema, capacity: int, frames: Mapping[str, np.ndarray], *, archive: bool = False) -> list[Spec]:
    """``frames`` has the bytes of a typical row of each mapped array. A shard is at most capacity / 8."""
    eighth = power_of_two(capacity // 8)
    specs = []
    for wanted in arrays(schema):
        if wanted.resident:
            codec, chunk_rows = SHUFFLED, int(np.clip(eighth, *_COLUMN_CHUNK_ROWS))
            shard_rows = _COLUMN_SHARD_ROWS
        else:
            row_bytes = math.prod(wanted.shape) * wanted.dtype.itemsize
            codec = ZSTD if archive else _fast_codec(wanted, frames[wanted.name])
            chunk_rows = power_of_two(_CHUNK_BYTES[codec] // row_bytes)
            if codec != RAW and row_bytes <= _LZ4_WINDOW and chunk_rows < min(wanted.stack, 4):
                chunk_rows = power_of_two(min(wanted.stack + 1, 4))  # A chunk's first frame is the slow one to decode.
            shard_rows = power_of_two(min(_SHARD_BYTES[codec], _TAILS_BYTES // len(frames)) // row_bytes)
        shard_rows = max(chunk_rows, min(shard_rows, eighth))
        specs.append(Spec(wanted.name, wanted.dtype, wanted.shape, codec, chunk_rows, shard_rows))
    return specs
