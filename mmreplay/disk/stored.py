"""An array as a commit describes it, and the header by which each of its files says where it belongs."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from mmreplay.disk.codecs.base import CHECKSUM_BYTES, CorruptChunk, checked, with_checksum
from mmreplay.disk.layout import Spec, round_down
from mmreplay.disk.memory_maps import MappedFile
from mmreplay.errors import DamageError
from mmreplay.runtime.checksums import crc32c

FULL = 2**53 - 1  # the serial of a full shard: the largest integer that every JSON reader holds
OTHER_VERSION = "the file is not the version that the manifest names (an unfinished copy?)"
_MAGIC = b"mmreplay"
_HEADER = struct.Struct("<8s8sIQ8sQ8sQ")  # magic, store, crc32c of the array's name, shard, stamp, base stamp
HEADER_BYTES = _HEADER.size + CHECKSUM_BYTES


class Stamp(NamedTuple):
    """A version of a shard. Within one opening of a store for writing, a later serial only adds rows."""

    opening: str
    serial: int

    def covers(self, other: Stamp) -> bool:
        return self.opening == other.opening and self.serial >= other.serial


NO_STAMP = Stamp("0" * 16, 0)


class StoredPatch(NamedTuple):
    """A file with ``entries`` rows or chunks that replace the shards'. Only those in [start, stop) still count."""

    stamp: Stamp
    entries: int
    start: int
    stop: int


@dataclass(frozen=True)
class StoredArray:
    """The live rows, the stamp of each shard file, and the patches over those files, oldest first."""

    spec: Spec
    start: int = 0
    stop: int = 0
    stamps: dict[int, Stamp] = field(default_factory=dict)
    patches: tuple[StoredPatch, ...] = ()
    unfiled: int = 0  # how many of the last rows are only in patches

    @property
    def filed(self) -> int:
        """The shard files have the rows below this."""
        return self.stop - self.unfiled

    @property
    def shards(self) -> range:
        return self.spec.shards(self.start, self.stop)

    @property
    def filed_shards(self) -> range:
        """Those that have a file."""
        return self.spec.shards(round_down(self.start, self.spec.shard_rows), self.filed)

    def within(self, later: StoredArray) -> StoredArray:
        """The same rows of an array that is only appended to, in the files that a later commit has them in."""
        patches = tuple(patch._replace(stop=min(patch.stop, self.stop)) for patch in later.patches)
        moved = replace(self, patches=tuple(p for p in patches if p.start < p.stop))
        moved = replace(moved, unfiled=max(0, self.stop - later.filed))
        stamps = self.stamps | later.stamps  # A shard that neither has was evicted in between.
        return replace(moved, stamps={number: stamps.get(number, NO_STAMP) for number in moved.filed_shards})

    def patches_of(self, shard: int) -> list[StoredPatch]:
        rows = self.spec.shard_rows
        return [patch for patch in self.patches if patch.start < (shard + 1) * rows and patch.stop > shard * rows]


class Group(NamedTuple):
    """Where a store's arrays are, and whose they are."""

    path: Path
    store_id: str

    def file(self, spec: Spec, shard: int) -> Path:
        return self.path / spec.name / spec.file(shard)

    def patch_file(self, spec: Spec, stamp: Stamp) -> Path:
        return self.path / spec.name / f"p.{stamp.opening}.{stamp.serial}"

    def files(self, stored: StoredArray) -> list[Path]:
        patches = (self.patch_file(stored.spec, patch.stamp) for patch in stored.patches)
        return [*(self.file(stored.spec, number) for number in stored.stamps), *patches]

    def _identity(self, spec: Spec, shard: int) -> tuple[bytes, bytes, int, int]:
        return _MAGIC, bytes.fromhex(self.store_id), crc32c(spec.name.encode()), shard

    def header(self, spec: Spec, shard: int, stamp: Stamp, base: Stamp = NO_STAMP) -> bytes:
        """``base`` is the committed version whose rows the file starts with."""
        stamps = bytes.fromhex(stamp.opening), stamp.serial, bytes.fromhex(base.opening), base.serial
        return with_checksum(_HEADER.pack(*self._identity(spec, shard), *stamps))

    def check_header(self, file: MappedFile, spec: Spec, shard: int) -> tuple[Stamp, Stamp]:
        """Returns the file's stamp, and that of its base."""
        file.check_size()
        *identity, opening, serial, base, base_serial = _HEADER.unpack(read_checked(file, "header", 0, HEADER_BYTES))
        if tuple(identity) != self._identity(spec, shard):
            raise DamageError(file.path, "the file belongs to another store, array or shard")
        return Stamp(opening.hex(), serial), Stamp(base.hex(), base_serial)


def read_checked(file: MappedFile, what: str, start: int, stop: int) -> bytes:
    """A part of a file that ends with its own checksum."""
    file.expect(max(start, 0), stop)
    try:
        return checked(file.read(start, stop))
    except CorruptChunk as error:
        raise DamageError(file.path, f"the shard's {what} {error}: the file is corrupt or cut short") from None
