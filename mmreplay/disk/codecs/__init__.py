"""The ways to encode a chunk of rows. A new codec is a subclass of ``Codec`` in a file here, and an entry in CODECS."""

from mmreplay.disk.codecs.base import Codec
from mmreplay.disk.codecs.blosc import Shuffled
from mmreplay.disk.codecs.lz4 import Lz4
from mmreplay.disk.codecs.raw import Raw
from mmreplay.disk.codecs.zstd import Zstd

CODECS: dict[str, Codec] = {codec.name: codec for codec in (Raw(), Lz4(), Zstd(), Shuffled())}
