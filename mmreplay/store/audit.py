"""Checking every stored byte of a commit."""

from collections.abc import Callable, Iterator
from pathlib import Path

from mmreplay.disk import Shard, Stamp, layout
from mmreplay.disk.shard import OTHER_VERSION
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
    for done, (stored, number) in enumerate(shards := commit.shards(), 1):
        try:
            shard = Shard(commit.files(root), stored, number).checked()
            shard.file.expect(0, shard.file.size)
            for index in range(len(shard.table.entries)):
                shard.decode(index, checksum_only=not decode)
        except DamageError as error:
            yield error
        if progress is not None:
            progress(done, len(shards))
