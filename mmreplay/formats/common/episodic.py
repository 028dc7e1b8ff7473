"""Reading the layout in which each episode has arrays of its own."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from mmreplay.casting import squeezed
from mmreplay.errors import FieldError
from mmreplay.formats.common import columns, flat, naming
from mmreplay.formats.common.columns import Column
from mmreplay.formats.common.record import Record
from mmreplay.formats.common.source import TERMINATED, TRUNCATED, Job, Piece, Source, counted, listed, twin

Opener = Callable[[str, ExitStack], Mapping[str, Column]]  # from an episode's name to its arrays


class Episodes:
    """Looks at every episode's shapes first, so that a misfit is found before any step is copied.

    With ``longer``, observations have a row more than there are steps. Any other array that has as many rows is taken
    from its second row on: row t + 1 came with the outcome of step t.
    """

    def __init__(
        self,
        episodes: Sequence[str],
        opener: Opener,
        job: Job,
        record: Record | None,
        *,
        longer: bool,
        own: Collection[str] = (),
        rest_is_obs: bool = False,
        unguessed: Collection[str] = (),
        actions: bool = True,
    ) -> None:
        self._opener, self._record, self._longer, self._actions = opener, record, longer, actions
        self._steps: dict[str, int] = {}
        self._types: dict[str, tuple[tuple[int, ...], np.dtype]] = {}
        self._unfit: dict[str, None] = {}
        self._names = naming.Names()
        for episode in episodes:
            with ExitStack() as cleanup:
                arrays = opener(episode, cleanup)
                usable = {key: column for key, column in arrays.items() if column.shape and columns.is_storable(column)}
                if all(column.shape[0] <= longer for column in usable.values()):
                    continue
                if not self._steps:
                    job.rename = {
                        old: new for old, new in job.rename.items() if new or old in usable or old not in arrays
                    }
                    self._names = naming.resolve(
                        usable, job.rename, record, own=own, rest_is_obs=rest_is_obs, unguessed=unguessed
                    )
                    self._known = set(usable)
                self._unfit |= dict.fromkeys(key for key in arrays if key not in self._known)
                self._survey(episode, usable)
        if empty := len(episodes) - len(self._steps):
            job.notes.append(f"Skipped {counted(empty, 'episode')} with no steps")
        if self._unfit:
            job.notes.append(f"Left out {listed(self._unfit)}: not numbers or text with a row for every step")

    def _survey(self, episode: str, arrays: Mapping[str, Column]) -> None:
        names = self._names
        obs = [key for path, key in names.fields.items() if path[0] == "obs"]
        steps = arrays[obs[0]].shape[0] - self._longer if obs[0] in arrays else 0
        for key in dict.fromkeys([*obs, *names.fields.values(), *names.hints.values()]):
            column, rows = arrays.get(key), {steps + self._longer, steps + (self._longer and key in obs)}
            if column is not None:
                shape, dtype = self._types.get(key, (column.shape[1:], column.dtype))
                alike = (dtype.kind in "OUT") == columns.is_text(column)
                if column.shape[0] in rows and alike and squeezed(column.shape[1:]) == squeezed(shape):
                    self._types[key] = shape, np.result_type(dtype, column.dtype)
                    continue
            if names.is_needed(key):
                got = "is missing" if column is None else f"has shape {column.shape}, expected {(max(rows), *shape)}"
                raise FieldError(f"{episode}: {key} {got}. Every episode must have the same arrays")
            self._unfit[key] = None
            names.fields = {path: other for path, other in names.fields.items() if other != key}
        self._steps[episode] = steps

    def _pieces_of(self, stored: Mapping[str, Column], steps: int) -> Iterator[Piece]:
        names, record = self._names, self._record
        obs = {key for path, key in names.fields.items() if path[0] == "obs"} if self._longer else set()
        arrays = {}
        for key in [*names.fields.values(), *names.hints.values()]:
            column, rows = columns.recast(stored[key], *self._types[key]), stored[key].shape[0]
            arrays[key] = column if key in obs else columns.joined([(column, rows - steps, rows)])
        fields = {p: naming.tidy(p, key, arrays[key], record, actions=self._actions) for p, key in names.fields.items()}
        flat.check_twins(fields)
        terminated, truncated = naming.endings(names, arrays)
        if record is None:
            terminated = np.zeros(steps, bool) if terminated is None else terminated
            truncated = (np.arange(steps) == steps - 1) & ~terminated if truncated is None else truncated
        fields |= {path: flag for path, flag in ((TERMINATED, terminated), (TRUNCATED, truncated)) if flag is not None}
        for start, stop in columns.spans(steps, fields.values()):
            values = {}
            for path, column in fields.items():
                if self._longer and path[0] == "obs":
                    block = column[start : stop + 1]
                    values[path] = block[:-1]
                    if record is None or record.has_next_obs:
                        values[twin(path)] = block[1:]
                else:
                    values[path] = column[start:stop]
            yield Piece(values, np.arange(start, stop) == 0)

    def _pieces(self) -> Iterator[Piece]:
        for episode, steps in self._steps.items():
            with ExitStack() as cleanup:
                yield from self._pieces_of(self._opener(episode, cleanup), steps)

    def source(self, meta: dict[str, Any]) -> Source:
        return Source(sum(self._steps.values()), self._pieces(), meta, self._record)
