"""Reading the files of an array that lives whole in RAM."""

from collections.abc import Iterable, Iterator

import numpy as np

from mmreplay.disk import memory_maps
from mmreplay.disk.patched_shards import ArrayFiles
from mmreplay.disk.shard import Shard
from mmreplay.disk.stored import Group
from mmreplay.errors import DamageError
from mmreplay.fields.holder import ArraySchema, CommitDelta

Chunks = Iterable[tuple[int, np.ndarray]]  # the first row and the values of each


class ResidentFiles:
    """An array's files, from that with the row ``start`` on.

    They are opened at once, so a writer that deletes them while they are being read does no harm.
    """

    def __init__(self, group: Group, array: ArraySchema, delta: CommitDelta, start: int) -> None:
        self.array = array
        self.stored = delta.after[array.name]
        self._delta = delta
        self._files = ArrayFiles(group, self.stored)
        self._shards: dict[int, Shard] = {}
        self.are_open = delta.on_damage is None and not memory_maps.crowded()
        if self.are_open:
            for number in self.stored.spec.shards(max(start, self.stored.start), self.stored.stop):
                self._shards[number] = self._files.shard(number)

    def chunks(self, start: int, lost_value: float) -> Chunks:
        """From the one with the row ``start`` on. Rows that are lost to damage get ``lost_value``.

        For a store that is being opened, they are decoded only as they are used, which bounds the memory. Otherwise
        they are used under the store's lock, and so are decoded now.
        """
        chunks = self._chunks(max(start, self.stored.start), lost_value)
        return list(chunks) if self._delta.before else chunks

    def _chunks(self, start: int, lost_value: float) -> Iterator[tuple[int, np.ndarray]]:
        spec = self.stored.spec

        def lose(error: DamageError, first: int, rows: int) -> tuple[int, np.ndarray]:
            if self._delta.on_damage is None:
                raise error
            lost = range(max(first, start), min(first + rows, self.stored.stop))
            self._delta.on_damage(error, self.array, lost.start, lost.stop)
            return lost.start, np.full((len(lost), *spec.shape), lost_value, spec.dtype)

        for number in spec.shards(start, self.stored.stop):
            try:
                shard = (self._shards.get(number) or self._files.shard(number)).checked()
            except DamageError as error:
                yield lose(error, number * spec.shard_rows, spec.shard_rows)
                continue
            for index in range(max(0, start - shard.first_row) // spec.chunk_rows, shard.chunks):
                first = shard.first_row + index * spec.chunk_rows
                try:
                    chunk = first, self._decode(shard, index, self.stored.stop - first)
                except DamageError as error:
                    chunk = lose(error, first, spec.chunk_rows)
                yield chunk

    def _decode(self, shard: Shard, index: int, most_rows: int) -> np.ndarray:
        spec = self.stored.spec
        values = shard.decode(index).view(spec.dtype).reshape(-1, *spec.shape)[:most_rows]
        if not self.array.allows(values):
            raise shard.chunk_damage(index, "holds a value that is out of range")
        return values

    @property
    def unpatched(self) -> int:
        """The shard files have the last word on the rows below this."""
        return min([self.stored.filed, *(patch.start for patch in self.stored.patches)])

    def fetch_table(self, start: int, stop: int) -> np.ndarray:
        """Fetch the chunks of some unpatched rows, and return the entries of a ChunkTable for them."""
        spec = self.stored.spec
        shards = [self._shards[number].own_file() for number in spec.shards(start, stop)]
        entries = np.concatenate([shard.table.entries for shard in shards])
        for shard in shards:
            shard.fetch_all()
        return entries[(start - shards[0].first_row) // spec.chunk_rows :]


def read_chunks(group: Group, array: ArraySchema, delta: CommitDelta, start: int, lost_value: float) -> Chunks:
    return ResidentFiles(group, array, delta, start).chunks(start, lost_value)
