"""No compression: for vectors, and for those who have the disk and want the speed."""

from typing import Any

import numpy as np

from mmreplay import kernel
from mmreplay.disk.codecs.base import CHECKSUM_BYTES, LITTLE_ENDIAN, Codec, Encoded
from mmreplay.disk.layout import Spec
from mmreplay.kernel.interface import RAW


class Raw(Codec):
    name = label = "raw"
    chunk_bytes, shard_bytes = 16 << 10, 32 << 20
    kernel_kind, shares_rows = RAW, False

    def compress(self, spec: Spec, chunks: np.ndarray) -> Encoded:
        stored = np.empty((len(chunks), spec.chunk_bytes + CHECKSUM_BYTES), np.uint8)
        kernel.active.add_checksums(chunks, stored)
        return Encoded(stored.reshape(-1), np.arange(len(chunks) + 1) * stored.shape[1])

    def decompress(self, spec: Spec, data: bytes, out: np.ndarray | None) -> bytes:
        return data

    def plain_size(self, data: bytes) -> int:
        return len(data)

    def zarr_codecs(self, spec: Spec) -> list[dict[str, Any]]:
        return [LITTLE_ENDIAN]
