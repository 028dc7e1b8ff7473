"""Zstandard, for archives: smaller than LZ4, and slower to sample."""

from mmreplay.disk.codecs.blosc import Blosc


class Zstd(Blosc):
    name = label = compressor = "zstd"
    level = 3
    chunk_bytes = 128 << 10
