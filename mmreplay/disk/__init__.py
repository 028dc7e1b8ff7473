"""Rows in files: shards, codecs, maps, the lock and the background writer. Nothing here knows about steps."""

from mmreplay.disk.codecs import Codec
from mmreplay.disk.lock import WriterLock
from mmreplay.disk.shard import Group, Shard, Stamp, StoredArray
from mmreplay.disk.shard_writer import Checkpoint, Output, ShardWriter
from mmreplay.disk.worker import Task, Worker
