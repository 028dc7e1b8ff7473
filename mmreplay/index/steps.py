"""The step table: one packed row for each live step, so that a sample costs one cache miss."""

from array import array
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mmreplay import kernel
from mmreplay.index.ring import Ring
from mmreplay.kernel.interface import ENV, EPISODE, LINK_COLUMNS, NEXT, START, STOP
from mmreplay.runtime import parallel
from mmreplay.runtime.memory import grown
from mmreplay.values.arrays import contains, sorted_set

_SCAN = 1 << 18  # rows at a time, to bound the memory of a pass over the table
_FEW_EPISODES = 256  # The steps of this many are found by their links, and those of more by a pass.
_LINK_COST = 16  # A pass gets through about this many steps in the time that it takes to follow a link.


class Steps:
    """The steps with ids in [start, stop), which are live unless dropped. In arrays of ids, -1 stands for no step."""

    def __init__(self, columns: Mapping[str, np.dtype], capacity: int, slack: int) -> None:
        # Narrow values go first, where they fill the gap behind the links.
        by_width = sorted(columns.items(), key=lambda item: item[1].alignment)
        self.ring = Ring(np.dtype([*LINK_COLUMNS.items(), *by_width], align=True), capacity + slack)
        self.counters = array("q", [0, 0, 0, 0, 0, 0, self.dtype.itemsize, capacity])
        # The sorted ids of the dropped steps, which may be evicted too, and for each, how many ids below it are not.
        self.dropped: tuple[np.ndarray, np.ndarray] | None = None
        self._newest = 0, np.empty(0, np.int64)  # up to which id they were looked for, and the id for each environment

    @property
    def dtype(self) -> np.dtype:
        return self.ring.data.dtype

    @property
    def columns(self) -> tuple[str, ...]:
        return self.dtype.names or ()

    @property
    def start(self) -> int:
        return self.counters[START]

    @property
    def stop(self) -> int:
        return self.counters[STOP]

    def column(self, name: str, ids: np.ndarray) -> np.ndarray:
        """A column's values. Those for -1 are arbitrary."""
        dtype, offset = self.ring.data.dtype.fields[name][:2]
        values = np.empty(ids.shape, dtype)
        kernel.active.take(self.ring.data, np.ascontiguousarray(ids, np.int64), [offset], [values], 1)
        return values

    def spans(self, start: int) -> list[tuple[int, int]]:
        """The ids from ``start`` on, in ranges small enough to work on at once."""
        return [(at, min(at + _SCAN, self.stop)) for at in range(start, self.stop, _SCAN)]

    def scan(self, function: Callable[[int, int], Any], start: int) -> list[Any]:
        """``function`` of each span, on several threads."""
        return parallel.apply(lambda span: function(*span), self.spans(start), _SCAN * self.dtype.itemsize)

    def widened(self, columns: Mapping[str, np.dtype]) -> np.ndarray:
        """A copy of the ring's data with more columns, which are zeros. The others stay at their offsets."""
        old, fields = self.ring.data, dict[str, Any](self.dtype.fields or {})
        end = max(dtype.itemsize + offset for dtype, offset, *_ in fields.values())
        for name, dtype in columns.items():
            fields[name] = dtype, (offset := end + -end % dtype.alignment)
            end = offset + dtype.itemsize
        formats, offsets = zip(*(field[:2] for field in fields.values()), strict=True)
        layout = {"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": end + -end % 8}
        new = np.zeros(len(old), np.dtype(layout))  # type: ignore[call-overload]
        new.view(np.uint8).reshape(len(old), -1)[:, : old.itemsize] = old.view(np.uint8).reshape(len(old), -1)
        return new

    def of_episodes(self, episodes: np.ndarray) -> np.ndarray:
        """The ids in [start, stop) of the steps of these episodes, in order."""
        episodes = episodes[(episodes >= 0) & (episodes < self.stop)]
        begun = episodes[episodes >= self.start]
        if len(begun) == len(episodes) <= _FEW_EPISODES:
            found = self._along(sorted_set(begun[self.column(EPISODE, begun) == begun]))
            if found is not None:
                return found
        is_wanted, evicted = np.zeros(self.stop - self.start, bool), np.sort(episodes[episodes < self.start])
        is_wanted[begun - self.start] = True

        def wanted(at: int, stop: int) -> np.ndarray:
            column = self.ring.read(at, stop, EPISODE)
            chosen, early = is_wanted.take(column - self.start, mode="clip"), column < self.start
            chosen[early] = contains(evicted, column[early])
            return chosen

        return self._where(wanted, max(self.start, int(episodes.min())))

    def _where(self, flags_of: Callable[[int, int], np.ndarray], start: int) -> np.ndarray:
        """The ids from ``start`` on whose flags are true. The threads also share the page faults of the result."""
        flags = self.scan(flags_of, start)
        places = np.cumsum([0, *map(np.count_nonzero, flags)])
        found = np.empty(places[-1], np.int64)

        def fill(span: int) -> None:
            np.add(np.flatnonzero(flags[span]), start + span * _SCAN, out=found[places[span] : places[span + 1]])

        parallel.apply(fill, range(len(flags)), _SCAN * found.itemsize)
        return found

    def _along(self, firsts: np.ndarray) -> np.ndarray | None:
        """These steps and the rest of their episodes, in order. None once they are so many that a pass is quicker."""
        found, length = [firsts], 64
        while len(firsts):
            if sum(map(len, found)) > (self.stop - self.start) // _LINK_COST:
                return None
            paths = self.walk(firsts, length)[:, 1:]
            found.append(paths[paths >= 0])
            firsts, length = paths[paths[:, -1] >= 0, -1], min(2 * length, 4096)
        return np.sort(np.concatenate(found))

    def drop(self, ids: np.ndarray) -> None:
        if len(ids):
            earlier = self.dropped[0] if self.dropped else ids[:0]  # Read once: a signal handler may get in between.
            every = np.concatenate([earlier[earlier >= self.start], ids[~contains(earlier, ids)]])
            every.sort(kind="stable")
            self.dropped = every, every - np.arange(len(every))

    def are_dropped(self, ids: np.ndarray) -> np.ndarray:
        return contains(self.dropped[0] if self.dropped else ids.ravel()[:0], ids)

    def undropped(self, ids: np.ndarray) -> np.ndarray:
        return ids if self.dropped is None else ids[~self.are_dropped(ids)]

    def are_live(self, ids: np.ndarray) -> np.ndarray:
        """Which of these ids, which have been issued, are neither evicted nor dropped."""
        return (ids >= self.start) & ~self.are_dropped(ids)

    def count(self) -> int:
        """How many steps are live."""
        start, stop = self.counters[START], self.counters[STOP]
        if self.dropped is None:
            return stop - start
        return stop - start - len(self.dropped[0]) + int(self.dropped[0].searchsorted(start))

    def at(self, places: np.ndarray) -> np.ndarray:
        """The ids of the live steps at these places among them."""
        if self.dropped is None:
            return places + self.counters[START]
        return self.numbering()(places)

    def numbering(self) -> Callable[[np.ndarray], np.ndarray]:
        """``at`` as it is now, whatever is evicted or dropped later."""
        start, dropped = self.start, self.dropped
        if dropped is None:
            return lambda places: places + start
        first, others_below = start - dropped[0].searchsorted(start), dropped[1]
        return lambda places: (ranks := places + first) + others_below.searchsorted(ranks, side="right")

    def newest(self) -> np.ndarray:
        """The id of each environment's last step so far, which may be evicted, or -1."""
        (known, newest), stop = self._newest, self.stop
        for ids in self.scan(self._unfollowed, max(known, self.start)):
            envs = self.column(ENV, ids)
            newest = grown(newest, int(envs.max(initial=-1)) + 1, -1).copy()
            np.maximum.at(newest, envs, ids)
        self._newest = stop, newest
        return newest

    def _unfollowed(self, start: int, stop: int) -> np.ndarray:
        return start + np.flatnonzero(self.ring.read(start, stop, NEXT) == 0)

    def are_newest(self, ids: np.ndarray) -> np.ndarray:
        """Which of these stored steps are the last so far of their environments."""
        if (found := self.column(NEXT, ids) == 0).any():  # So is a step before a reopening.
            found[found] = self.newest()[self.column(ENV, ids[found])] == ids[found]
        return found

    def link_forward(self, start: int) -> None:
        """Rebuild NEXT for the steps from ``start`` on, and for the steps that they follow."""
        kernel.active.link_forward(self.ring.data, self.start, self.stop, start)

    def walk(self, ids: np.ndarray, length: int, *, backward: bool = False, cross_episodes: bool = False) -> np.ndarray:
        """(n, length): each id and the steps that follow it (or precede it), then -1 once there are no more."""
        paths = np.full((len(ids), length), -1, np.int64)
        paths[:, 0] = ids
        kernel.active.walk(self.ring.data, self.start, self.stop, paths, backward, cross_episodes, parallel.threads)
        return paths

    def advance(self, ids: np.ndarray, by: np.ndarray) -> np.ndarray:
        """The steps ``by`` places later (earlier, if negative) in their episodes, or as far as those are stored."""
        kernel.active.advance(self.ring.data, self.start, self.stop, found := ids.astype(np.int64), by)
        return found
