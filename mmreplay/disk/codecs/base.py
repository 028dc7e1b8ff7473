"""What every codec does. A stored chunk is its encoded bytes, followed by their crc32c."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mmreplay.kernel.interface import OPAQUE
from mmreplay.runtime.caching import cached_property
from mmreplay.runtime.checksums import crc32c

if TYPE_CHECKING:
    from mmreplay.disk.layout import Spec

CHECKSUM_BYTES = 4
LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}


class CorruptChunk(Exception):
    """The caller, who knows the file, turns this into a DamageError."""


class Encoded(NamedTuple):
    """Consecutive stored chunks: chunk i is ``data[bounds[i] : bounds[i + 1]]``."""

    data: np.ndarray
    bounds: np.ndarray

    @classmethod
    def of(cls, chunks: Iterable[bytes]) -> Encoded:
        listed = list(chunks)
        return cls(np.frombuffer(b"".join(listed), np.uint8), np.array([0, *accumulate(map(len, listed))]))

    def chunks(self, first: int = 0) -> list[bytes]:
        return [self.data[start:stop].tobytes() for start, stop in pairwise(self.bounds[first:].tolist())]


Encoder = Callable[[np.ndarray], Encoded]


class LossyRow:
    """A row that is encoded once, when that is first needed. Setting ``stored`` gives it the form that it came with."""

    def __init__(self, spec: Spec, plain: np.ndarray) -> None:
        self._spec, self._plain = spec, plain

    @cached_property
    def stored(self) -> bytes:
        return self._spec.codec.encode(self._spec, self._plain).data.tobytes()


def with_checksum(data: bytes) -> bytes:
    return data + crc32c(data).to_bytes(CHECKSUM_BYTES, "little")


def checked(stored: bytes) -> bytes:
    """``stored`` without its checksum, which must match."""
    data = stored[:-CHECKSUM_BYTES]
    if crc32c(data).to_bytes(CHECKSUM_BYTES, "little") != stored[-CHECKSUM_BYTES:]:
        raise CorruptChunk("does not match its checksum")
    return data


class Codec(ABC):
    name: str  # in the manifest
    label: str  # for users
    chunk_bytes: int  # the size to aim for, before encoding
    shard_bytes = 64 << 20  # likewise. Closing a store rewrites the last shard.
    shrinks = 1  # Its shards may hold this many times more than that, because they are sure to be so much smaller.
    kernel_kind = OPAQUE  # unless the C kernel decodes these chunks itself
    shares_rows = True  # whether similar rows in one chunk make it smaller
    lossy = False  # A lossy codec has one row a chunk, and always encodes a row to the same bytes.
    feature = ""  # the name in the manifest's required_features, for a codec that format 1 does not have

    def with_option(self, option: str) -> Codec | None:
        """The codec that ``label:option`` means, if that means anything."""
        return None

    def library(self) -> Any:
        """Import what the codec needs, or raise MissingExtraError."""
        return None

    def fits(self, dtype: np.dtype, shape: tuple[int, ...]) -> bool:
        """Whether it can hold such rows. If not always, ``takes`` says which in words."""
        return True

    def suits(self, dtype: np.dtype, shape: tuple[int, ...]) -> bool:
        """Whether it is worth using for such rows, when it is named for a whole store."""
        return self.fits(dtype, shape)

    def adopt(self, spec: Spec, file: bytes) -> bytes | None:
        """The stored chunk that is this file of one row, or None if the codec does not read such a file."""
        return None

    def most_bytes(self, spec: Spec) -> int:
        """A stored chunk is never larger."""
        return spec.chunk_bytes + 64

    def zarr_type(self, spec: Spec) -> tuple[str, tuple[int, ...], Any]:
        """A row as Zarr sees it: its data type, its shape and its fill value."""
        return spec.dtype.name, spec.shape, {"b": False, "c": [0, 0]}.get(spec.dtype.kind, 0)

    @abstractmethod
    def compress(self, spec: Spec, chunks: np.ndarray) -> Encoded:
        """The stored form of chunks that are given as bytes, shaped (chunks, bytes of a chunk)."""

    @abstractmethod
    def decompress(self, spec: Spec, data: bytes, out: np.ndarray | None) -> Any:
        """A buffer with the bytes of one chunk, which may be ``out``. Raises CorruptChunk."""

    @abstractmethod
    def plain_size(self, data: bytes) -> int:
        """How many bytes a chunk says that it decodes to, found without decoding it."""

    @abstractmethod
    def zarr_codecs(self, spec: Spec) -> list[dict[str, Any]]:
        """The chain of Zarr codecs that reads a chunk, up to its checksum."""

    def encode(self, spec: Spec, rows: np.ndarray) -> Encoded:
        """The last chunk is padded with zeros."""
        data = np.ascontiguousarray(rows).reshape(-1).view(np.uint8)
        if padding := -len(data) % spec.chunk_bytes:
            data = np.concatenate([data, np.zeros(padding, np.uint8)])
        return self.compress(spec, data.reshape(-1, spec.chunk_bytes))

    def encoder(self, spec: Spec) -> Encoder:
        """Encodes one array's rows, a block after another. It may learn from those that came before."""
        return partial(self.encode, spec)

    def decode(self, spec: Spec, stored: bytes, out: np.ndarray | None = None) -> np.ndarray:
        """One chunk as bytes, shaped (rows, bytes of a row). They are in ``out`` if the codec can put them there.

        The checksum comes first, because decoders can crash on noise.
        """
        data = checked(stored)
        if (size := self.plain_size(data)) != spec.chunk_bytes:
            raise CorruptChunk(f"holds {size:,} bytes, not {spec.chunk_bytes:,}")
        return np.frombuffer(self.decompress(spec, data, out), np.uint8).reshape(spec.chunk_rows, spec.row_bytes)
