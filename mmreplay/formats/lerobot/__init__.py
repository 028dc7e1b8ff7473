"""``lerobot``: Parquet rows, a video or images for each camera, and ``meta/info.json``. It reads v2 and v3.0."""

from mmreplay.formats.common.record import read_sidecar as record_of
from mmreplay.formats.lerobot.reader import read, recognises_folder
from mmreplay.formats.lerobot.writer import write

__all__ = ["read", "recognises_folder", "record_of", "write"]
