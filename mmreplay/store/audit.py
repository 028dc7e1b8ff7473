"""Checking every stored byte of a commit."""

from collections.abc import Callable, Iterator
from pathlib import Path

from mmreplay.disk import ArrayFiles, Stamp, layout
from mmreplay.disk.stored import NO_STAMP, OTHER_VERSION
from mmreplay.errors import DamageError
from mmreplay.store.manifest import Manifest

Progress = Callable[[int, int], None]  # the work done, and all that there is


def _stamp(file: Path, root: Path, commit: Manifest) -> Stamp | None:
    """The version that a commit names of a shard or a patch. A metadata file has one for as long as its array lasts."""
    number, group = layout.SHARD.fullmatch(file.name), commit.files(root)
    for stored in commit.arrays.values():
        if file.parent == group.path / stored.spec.name:
            if layout.PATCH.fullmatch(file.name):
                return next((p.stamp for p in stored.patches if group.patch_file(stored.spec, p.stamp) == file), None)
            return stored.stamps.get(int(number[1])) if number else NO_STAMP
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
    """The first fault of each damaged file. ``decode`` goes on past the checksums to decompress every chunk."""
    arrays = [(ArrayFiles(commit.files(root), stored), stored) for stored in commit.arrays.values()]
    shards, seen = [(files, number) for files, stored in arrays for number in stored.shards], set()
    for done, (files, number) in enumerate(shards, 1):
        try:
            shard = files.shard(number).checked()
            for file in shard.files:
                file.expect(0, file.size)
            for index in range(shard.chunks):
                shard.decode(index, checksum_only=not decode)
        except DamageError as error:
            if error.file not in seen:  # A patch can lie over many shards.
                seen.add(error.file)
                yield error
        if progress is not None:
            progress(done, len(shards))
