"""LZ4, the default for images: slow to encode at this level, and the fastest to decode."""

from mmreplay.disk.codecs.blosc import Blosc
from mmreplay.kernel.interface import BLOSC


class Lz4(Blosc):
    name, label = "lz4hc", "lz4"
    compressor, level = "lz4hc", 5
    chunk_bytes = 64 << 10  # eight Atari frames
    kernel_kind = BLOSC
