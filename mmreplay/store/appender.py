"""Appends steps: the kernel does the copying, and this keeps it supplied with room."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mmreplay import kernel
from mmreplay.errors import ArgumentError, NoMemoryError
from mmreplay.fields.base import Field
from mmreplay.kernel.interface import (
    ALARM,
    ENV,
    EPISODE,
    NEEDS_CAST,
    PREV,
    RESTARTED,
    STOP,
    Destination,
    Slot,
    T,
)
from mmreplay.runtime import limits
from mmreplay.runtime.memory import grown
from mmreplay.store.committer import Committer
from mmreplay.store.contents import Contents

Links = dict[str, np.ndarray]


def _no_room(*arguments: Any) -> int:
    """Stands for the kernel's function while there is no destination. It gets no step in."""
    return arguments[4]


class Appender:
    """Used under the store's lock. The kernel alone decides where an episode begins."""

    def __init__(self, contents: Contents, committer: Committer) -> None:
        self._contents, self._committer, self.counters = contents, committer, contents.steps.counters
        self.envs = self._recall_envs()
        self.follow_schema()
        for holder in contents.holders:
            holder.start_writing(committer.output, contents.commit.arrays)

    def follow_schema(self) -> None:
        """Take up the contents' fields, which may have changed."""
        contents = self._contents
        assert contents.schema is not None
        self._append: Callable[..., int] = _no_room
        self._slots: tuple[Slot, ...] = ()
        self._fields = [contents.fields[leaf.name] for leaf in contents.schema.leaves]
        self.takes_raw_values, self.schema = not any(field.convert for field in self._fields), contents.schema

    def _recall_envs(self) -> np.ndarray:
        """Each environment's last step from before this opening, for a caller who continues its episode."""
        steps = self._contents.steps
        states, ids = np.zeros((len(newest := steps.newest()), 4), np.int64), newest[live := steps.are_live(newest)]
        states[live] = np.stack([ids, steps.column(EPISODE, ids), steps.column(T, ids), ids * 0 + RESTARTED], 1)
        return states

    def flush(self) -> None:
        for holder in reversed(self._contents.holders):  # The step table is last, as its work takes the GIL the most.
            holder.flush()

    def _make_room(self, env: int) -> None:
        contents, steps = self._contents, self._contents.steps
        self._committer.check()
        if steps.stop >= limits.ID:
            raise ArgumentError(f"the store has issued the limit of {limits.ID:,} ids")
        if contents.commit.unlimited and steps.stop - steps.start >= limits.CAPACITY - limits.ENVS:
            raise ArgumentError(f"{contents.root} never evicts, and is near the limit of {limits.CAPACITY:,} steps")
        self._append = _no_room  # Its arrays are about to be replaced.
        try:
            self._committer.keep_reserve(contents)
            self.flush()
            self.envs = grown(self.envs, min(limits.ENVS, 1 << env.bit_length()))
            for holder in contents.holders:
                holder.make_room(len(self.envs))
        except MemoryError:
            raise NoMemoryError(
                f"there is not enough memory for {contents.root} to hold more than its {steps.stop - steps.start:,} "
                "steps. Those can still be sampled and committed. Use a smaller capacity"
            ) from None
        heaps = {name: heap for name, field in contents.fields.items() if (heap := field.open_heap())}
        numbers = {name: number for number, name in enumerate(heaps)}
        pairs = zip(self._fields, self.schema.leaves, strict=True)
        self._slots = self._slots or tuple(f.slot(leaf)._replace(heap=numbers.get(leaf.name, 0)) for f, leaf in pairs)
        self.counters[ALARM] = 1
        destination = Destination(self.counters, steps.ring.data, self.envs, self._slots, list(heaps.values()))
        self._append = kernel.active.appender(destination)

    def _converted(self, values: list[Any], count: int) -> list[Any]:
        pairs = zip(self._fields, values, strict=True)
        return [field.convert(value, count >= 0) if field.convert else value for field, value in pairs]

    def append(self, values: list[Any], count: int, envs: Any, firsts: Any) -> Any:
        """Takes what the kernel's ``append`` does. Returns the id or ids, or None if a value needs a cast."""
        values = values if self.takes_raw_values else self._converted(values, count)
        if count < 0:
            while not (done := self._append(values, count, envs, firsts, 0, None)):
                self._make_room(envs)
            return None if done == NEEDS_CAST else self.counters[STOP] - 1
        ids, done = np.empty(count, np.int64), 0
        while (done := self._append(values, count, envs, firsts, done, ids)) < count:
            if done == NEEDS_CAST:
                return None
            self._make_room(int(envs.max()))
        return ids

    def append_copies(self, values: list[Any], links: Links, originals: np.ndarray, sources: dict[str, Field]) -> None:
        """Append conformed steps with the ENV, EPISODE, T and PREV columns that they are to have.

        ``sources`` has, by the name of a leaf, the field to tell ``Field.copied`` about.
        """
        steps, envs, count, done = self._contents.steps, links[ENV].astype(np.int64), len(originals), 0
        values, ids, firsts = self._converted(values, count), np.empty(count, np.int64), np.ones_like(envs)
        while done < count:  # Making room hands rows to the worker, so each part is finished before the next.
            self._make_room(int(envs.max()))
            part = slice(done, done := self._append(values, count, envs, firsts, done, ids))
            assert done > part.start, "the values were not conformed"
            for name in (EPISODE, T, PREV):
                steps.ring.write(int(ids[part.start]), links[name][part], name)
            for name, source in sources.items():
                self._contents.fields[name].copied(ids[part], source, originals[part])
