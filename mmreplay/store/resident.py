"""Reading the arrays that live whole in RAM: the step table's columns, frame links and priorities."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from mmreplay import limits
from mmreplay.errors import DamageError
from mmreplay.index import steps
from mmreplay.storage import mapping
from mmreplay.storage.layout import PRIORITIES, Spec
from mmreplay.storage.shard import Home, Shard, StoredArray

# Called with the error, the array and the range of rows that is lost.
OnDamage = Callable[[DamageError, Spec, int, int], None]

_RANGES = {steps.EPISODE: limits.ID, steps.T: limits.ID, steps.ENV: limits.ENVS - 1, steps.PREV: limits.CAPACITY}


def _in_range(spec: Spec, values: np.ndarray) -> bool:
    most = limits.PRIORITY if PRIORITIES.fullmatch(spec.name) else _RANGES.get(spec.name)
    if spec.name.startswith(("ref_", "next_", "links_")):
        most = np.iinfo(spec.dtype).max
    return most is None or bool(values.min() >= 0 and values.max() <= most)


class ResidentArray:
    """The chunks of an array from the one with row ``start`` on. Its files are mapped at once and decoded later,
    so a writer that deletes them in between does no harm."""

    def __init__(self, home: Home, stored: StoredArray, start: int, on_damage: OnDamage | None = None) -> None:
        self._home, self._stored, self._start, self._on_damage = home, stored, max(start, stored.start), on_damage
        self._shards = {
            number: None if on_damage or mapping.crowded() else self._map(number)
            for number in stored.spec.shards(self._start, stored.stop)
        }

    def _map(self, number: int) -> Shard:
        return Shard(self._home, self._stored.spec, number, self._stored.stamps[number])

    def _lose(self, error: DamageError, start: int, rows: int) -> None:
        if self._on_damage is None:
            raise error
        self._on_damage(error, self._stored.spec, max(start, self._start), min(start + rows, self._stored.stop))

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        """The first row and the values of each chunk."""
        spec, stop = self._stored.spec, self._stored.stop
        for number, shard in self._shards.items():
            try:
                shard = shard or self._map(number)
                chunks = shard.chunks(self._start, stop)
            except DamageError as error:
                self._lose(error, number * spec.shard_rows, spec.shard_rows)
                continue
            for chunk, offset, size in chunks:
                first = chunk * spec.chunk_rows
                try:
                    values = shard.decode(chunk, offset, size).view(spec.dtype).reshape(-1, *spec.shape)[: stop - first]
                    if not _in_range(spec, values):
                        raise shard.chunk_damage(chunk, "holds a value that is out of range")
                except DamageError as error:
                    self._lose(error, first, spec.chunk_rows)
                    continue
                yield first, values
