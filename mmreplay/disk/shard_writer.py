"""Turns the rows that are appended to an array into shard files. Its subclasses make patches of those that wait."""

from collections.abc import Callable, Iterable
from itertools import chain

from mmreplay.disk import layout, shard
from mmreplay.disk.codecs.base import Encoded
from mmreplay.disk.output import ArrayFolder, Output
from mmreplay.disk.patched_shards import ArrayFiles
from mmreplay.disk.stored import FULL, NO_STAMP, Group, Stamp, StoredArray

EncodeRows = Callable[[int, int], Iterable[Encoded]]  # gives the stored chunks of the rows [start, stop)


class ShardWriter:
    """Rows below ``final`` will never change. Those in the last shard wait here, encoded, until it fills.

    Once made, it belongs to the worker's thread. A method that runs out of memory can be called again.
    """

    def __init__(self, group: Group, output: Output, stored: StoredArray, piece_rows: int) -> None:
        """A stored array goes on from its last whole piece. A new one starts with a shard, whatever its first row."""
        self.spec = stored.spec
        self.final = layout.round_down(stored.stop, piece_rows if stored.shards else self.spec.shard_rows)
        self._group = group
        self._output = output
        self._folder = ArrayFolder(group, output, stored)
        self._encoder = self.spec.codec.encoder(self.spec)
        self._filed = min(stored.filed, self.final)  # The shard files have the rows below this, as they will stay.
        self._stamps = dict(stored.stamps)  # of each shard file that is on disk
        self._published = stored.stamps  # of those in the last manifest
        first_unfinished = self._filed // self.spec.shard_rows
        self._bases = {number: stamp for number, stamp in stored.stamps.items() if number >= first_unfinished}
        self._pieces: list[Encoded] = []  # the final rows of the last shard
        self._recall_pieces(stored)

    def _recall_pieces(self, stored: StoredArray) -> None:
        """Take up the final rows that no full shard file has. Patches may hold whole shards of them."""
        spec = self.spec
        first = layout.round_down(max(self._filed, min(stored.start, self.final)), spec.shard_rows)
        for number in spec.shards(first, self.final):
            source = ArrayFiles(self._group, stored).shard(number).checked()
            rows = min(self.final - source.first_row, spec.shard_rows)
            piece = Encoded.of(map(source.stored, range(rows // spec.chunk_rows)))
            self._take(source.first_row + rows, piece)

    def _write(self, number: int, stamp: Stamp, pieces: Iterable[Encoded]) -> None:
        header = self._group.header(self.spec, number, stamp, self._bases.get(number, NO_STAMP))
        parts = shard.pack(header, self.spec, pieces)
        self._folder.put(self.spec.file(number), parts, is_new=number not in self._stamps)
        self._stamps[number] = stamp

    def _take(self, stop: int, piece: Encoded) -> None:
        """The next final rows, which end at ``stop``: whole chunks, within one shard."""
        pieces = [*self._pieces, piece]
        if stop % self.spec.shard_rows == 0:
            self._write(stop // self.spec.shard_rows - 1, Stamp(self._output.opening, FULL), pieces)
            self._filed = stop
            pieces = []
        self._pieces = pieces

    def _write_unfinished(self, stop: int, encode: EncodeRows) -> None:
        """For a commit that leaves no patches: write the shards of the rows up to ``stop``, full or not."""
        shard_rows = self.spec.shard_rows
        stamp = self._folder.new_stamp()
        for number in self.spec.shards(layout.round_down(self.final, shard_rows), stop):
            first_row = number * shard_rows
            final_pieces = self._pieces if first_row <= self.final else []
            later_pieces = encode(max(first_row, self.final), min(first_row + shard_rows, stop))
            self._write(number, stamp, chain(final_pieces, later_pieces))
        self._filed = self.final
        self._folder.trim_patches(stop)

    def _describe(self, start: int, stop: int, whole: bool) -> StoredArray:
        """For a manifest, once the live rows [start, stop) have all been written."""
        self._folder.describe(stop)
        unfiled = 0 if whole else stop - self._filed
        stored = StoredArray(self.spec, start, stop, {}, self._folder.patches, unfiled)
        stored.stamps.update({number: self._stamps[number] for number in stored.filed_shards})
        self._published = stored.stamps
        return stored

    def clean_up(self, floor: int) -> None:
        """For when a manifest is durable. The array's owner may still open the shards from the row ``floor`` on."""
        self.delete_before(floor)
        self._folder.delete_old_patches()

    def delete_before(self, floor: int) -> None:
        """Delete the shards wholly below a row, except those of the last manifest, which must be durable by now."""
        first_kept = floor // self.spec.shard_rows
        unneeded = [number for number in self._stamps if number < first_kept and number not in self._published]
        for number in unneeded:
            self._folder.remove(self.spec.file(number))
            del self._stamps[number]
