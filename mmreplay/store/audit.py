"""Checking every stored byte of a commit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

from mmreplay.disk import layout
from mmreplay.disk.codecs.base import CorruptChunk, checked
from mmreplay.disk.shard import OTHER_VERSION, Shard, Stamp
from mmreplay.errors import DamageError
from mmreplay.store.manifest import Manifest

Progress = Callable[[int, int], None]  # the work done, and all that there is


def _stamp(file: Path, root: Path, commit: Manifest) -> Stamp | None:
    """The version that a commit names of a shard file, or for a metadata file, of its array's first shard."""
    number = layout.SHARD.fullmatch(file.name)
    for stored in commit.arrays.values():
        if file.parent == root / commit.group / stored.spec.name:
            return stored.stamps.get(int(number[1]) if number else min(stored.stamps))
    return None


def superseded(error: DamageError, root: Path, commit: Manifest, latest: Manifest) -> bool:
    """Whether a fault in reading ``commit`` is only the work of a writer that has moved on to ``latest``."""
    file = Path(error.file)
    if latest.commit == commit.commit or file.is_dir():
        return False
    if file.parent == root / commit.group:
        return latest.group != commit.group
    now = _stamp(file, root, latest)
    if error.problem == OTHER_VERSION:
        return now != _stamp(file, root, commit)
    return now is None and not file.exists()


def damaged_shards(
    root: Path, commit: Manifest, *, decode: bool = False, progress: Progress | None = None
) -> Iterator[DamageError]:
    """The first fault of each damaged shard. ``decode`` goes on past the checksums to decompress every chunk."""
    shards = [(stored, number, stamp) for stored in commit.arrays.values() for number, stamp in stored.stamps.items()]
    for done, (stored, number, stamp) in enumerate(shards, 1):
        try:
            shard = Shard(commit.files(root), stored.spec, number, stamp)
            shard.file.expect(0, shard.file.size)
            for chunk, offset, size in shard.chunks(0, stored.stop):
                try:
                    data = shard.file.read(offset, offset + size)
                    _ = stored.spec.codec.decode(stored.spec, data) if decode else checked(data)
                except CorruptChunk as problem:
                    raise shard.chunk_damage(chunk, problem) from None
        except DamageError as error:
            yield error
        if progress is not None:
            progress(done, len(shards))
