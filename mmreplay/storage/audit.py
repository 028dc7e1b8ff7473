"""Checking every stored byte of a commit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

from mmreplay.errors import DamageError
from mmreplay.storage import codecs
from mmreplay.storage.manifest import Manifest
from mmreplay.storage.shard import Shard

Progress = Callable[[int, int], None]  # the work done, and all that there is


def damaged_shards(
    root: Path, commit: Manifest, *, decode: bool = False, progress: Progress | None = None
) -> Iterator[DamageError]:
    """The first fault of each damaged shard. ``decode`` goes on past the checksums to decompress every chunk."""
    shards = [(stored, number, stamp) for stored in commit.all_arrays() for number, stamp in stored.stamps.items()]
    for done, (stored, number, stamp) in enumerate(shards, 1):
        try:
            shard = Shard(commit.home(root), stored.spec, number, stamp)
            shard.file.expect(0, shard.file.size)
            for chunk, offset, size in shard.chunks(0, stored.stop):
                try:
                    data = shard.file.read(offset, offset + size)
                    _ = codecs.decode(stored.spec, data) if decode else codecs.checked(data)
                except codecs.CorruptChunk as problem:
                    raise shard.chunk_damage(chunk, problem) from None
        except DamageError as error:
            yield error
        if progress is not None:
            progress(done, len(shards))
