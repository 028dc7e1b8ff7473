"""Rows in files: shards, patches, codecs, maps, the lock and the background writer. Nothing here knows about steps."""

from mmreplay.disk.codecs import Codec
from mmreplay.disk.lock import WriterLock
from mmreplay.disk.output import Checkpoint, Output
from mmreplay.disk.patched_shards import ArrayFiles
from mmreplay.disk.rewriter import Rewriter
from mmreplay.disk.shard import Shard
from mmreplay.disk.shard_writer import ShardWriter
from mmreplay.disk.stored import Group, Stamp, StoredArray
from mmreplay.disk.worker import Task, Worker
