"""Reading the layout in which each episode has arrays of its own."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import numpy as np

from mmreplay.errors import ArgumentError, FieldError
from mmreplay.formats.common import columns, flat, naming, suspects, values
from mmreplay.formats.common.columns import Column
from mmreplay.formats.common.pictures import Pictures
from mmreplay.formats.common.record import Record
from mmreplay.formats.common.source import TERMINATED, TRUNCATED, ImportStream, Job, Piece, twin
from mmreplay.runtime import limits
from mmreplay.values import trees
from mmreplay.values.casting import squeezed
from mmreplay.values.wording import counted

Opener = Callable[[str, ExitStack], Mapping[str, Column]]  # from an episode's name to its arrays
Layout = Literal["steps", "final obs", "dummy row"]


class Episodes:
    """Looks at every episode's shapes first, so that a misfit is found before any step is copied.

    In the layout "steps", every array has a row for each step. With "final obs", observations have one more; with
    "dummy row", all arrays do. Any other array that is as long as those observations is taken from its second row on,
    as row t + 1 came with the outcome of step t, unless its key starts with one of ``before``.

    An episode's single values, and what ``labels`` gives for it, become its labels.
    """

    def __init__(
        self,
        episodes: Sequence[str],
        opener: Opener,
        job: Job,
        record: Record | None,
        layout: Layout,
        *,
        labels: Callable[[str], Mapping[str, Any]] = lambda name: {},
        own: Collection[str] = (),
        places: Mapping[str, trees.Path] | None = None,
        is_observed: Callable[[str], bool] | None = None,
        before: tuple[str, ...] = (),
        actions: bool = True,
    ) -> None:
        self._opener, self._record, self._layout, self._job = opener, record, layout, job
        self._longer, self._before, self._actions = layout != "steps", before, actions
        self._steps: dict[str, int] = {}
        self._short: set[str] = set()  # the episodes that lack their final observation
        self._with_outcome: set[str] = set()  # the keys that have a row more than the steps, where that can be told
        self._types: dict[str, tuple[tuple[int, ...], np.dtype]] = {}
        self._unfit: dict[str, None] = {}
        self._labels: dict[str, dict[str, Any]] = {}
        self._names, known, not_json, unused = naming.Names(), set[str](), dict[str, None](), 0
        unwanted = {old for old, new in job.rename.items() if not new}
        for episode in episodes:
            with ExitStack() as cleanup:
                arrays = opener(episode, cleanup)
                usable = {key: column for key, column in arrays.items() if column.shape and columns.is_storable(column)}
                if all(column.shape[0] <= self._longer for column in usable.values()):
                    continue
                single = {**labels(episode), **{key: column for key, column in arrays.items() if not column.shape}}
                if not known:
                    others, known = (arrays.keys() | single.keys()) - usable.keys(), set(usable)
                    job.rename = {old: new for old, new in job.rename.items() if new or old not in others}
                    self._names = naming.resolve(usable, job, record, own=own, places=places, is_observed=is_observed)
                single = {key: value for key, value in single.items() if key not in unwanted}
                self._labels[episode] = values.as_json(single, limits.LABEL_BYTES)
                not_json |= dict.fromkeys(single.keys() - self._labels[episode].keys())
                job.route(self._labels[episode], "(labels)")
                self._unfit |= dict.fromkeys(key for key in arrays if key not in known and arrays[key].shape)
                self._survey(episode, usable)
                unused += self._leave_unused(episode, usable)
        if empty := len(episodes) - len(self._steps):
            job.notes.append(f"Skipped {counted(empty, 'episode')} with no steps")
        if self._short:
            count, example = counted(len(self._short), "episode"), min(self._short)
            job.notes.append(f"Dropped the last step of {count} with no observation after it, such as {example}")
        if unused:
            job.notes.append(f"Left out {counted(unused, 'unused row')}")
        job.leave_out(self._unfit, "not numbers or text with a row for every step")
        job.leave_out(not_json, values.NOT_JSON)

    def _survey(self, episode: str, arrays: Mapping[str, Column]) -> None:
        names = self._names
        obs = [key for path, key in names.fields.items() if path[0] == "obs"]
        keys = list(dict.fromkeys([*obs, *names.fields.values(), *names.hints.values()]))
        steps = arrays[obs[0]].shape[0] - self._longer if obs[0] in arrays else 0
        others = {arrays[key].shape[0] for key in keys[len(obs) :] if key in arrays and names.is_needed(key)}
        if short := self._layout == "final obs" and others == {steps + 1}:
            self._short.add(episode)
        for key in keys:
            column, rows = arrays.get(key), {steps + short, steps + short + self._longer}
            if key in obs:
                rows = {steps + self._longer}
            elif self._layout == "final obs" and names.is_needed(key):
                rows = {steps + short}
            if column is not None:
                shape, dtype = self._types.get(key, (column.shape[1:], column.dtype))
                alike = (dtype.kind in "OUT") == columns.is_text(column)
                if column.shape[0] in rows and alike and squeezed(column.shape[1:]) == squeezed(shape):
                    self._types[key] = shape, np.result_type(dtype, column.dtype)
                    self._with_outcome |= {key} if column.shape[0] > steps + short else set()
                    continue
            if names.is_needed(key):
                got = "is missing" if column is None else f"has shape {column.shape}, expected {(max(rows), *shape)}"
                raise FieldError(f"{episode}: {key} {got}. Every episode must have the same arrays")
            self._unfit[key] = None
            names.remove([key])
        if steps > 0:
            self._steps[episode] = steps

    def _aligned(self, episode: str, stored: Mapping[str, Column]) -> dict[str, Column]:
        """Each array from the row of the first step on."""
        names, arrays = self._names, {}
        obs = {key for path, key in names.fields.items() if path[0] == "obs"}
        steps = stored[min(obs)].shape[0] - self._longer
        for key in [*names.fields.values(), *names.hints.values()]:
            rows = stored[key].shape[0]
            skipped = key in self._with_outcome and rows > steps and key not in obs and not key.startswith(self._before)
            arrays[key] = columns.part(columns.recast(stored[key], *self._types[key]), int(skipped), rows)
        return arrays

    def _leave_unused(self, episode: str, stored: Mapping[str, Column]) -> int:
        """Shorten an episode that is padded at its end. Returns by how much."""
        if self._record is not None or not (steps := self._steps.get(episode)):
            return 0
        arrays = {key: columns.part(column, 0, steps) for key, column in self._aligned(episode, stored).items()}
        for key in self._names.extras().values():
            suspects.check_mask(key, arrays[key], np.arange(steps) == steps - 1, self._job)
        used, keys = suspects.used_rows(self._names, arrays, self._job)
        count = steps if used is None else int(used.sum())
        if used is not None and not used[:count].all():
            raise ArgumentError(f"{episode}: {keys[0]} has unused rows before used ones. Only an end can be unused")
        self._steps[episode] = count
        if not count:
            del self._steps[episode]
        return steps - count

    def _endings(self, episode: str, arrays: Mapping[str, Column], steps: int) -> dict[trees.Path, Column]:
        rows, names = steps + (episode in self._short), self._names
        cut = {key: columns.part(column, 0, min(rows, column.shape[0])) for key, column in arrays.items()}
        terminated, truncated = naming.endings(names, cut)
        if (key := names.hints.get("first")) and columns.flags(cut[key], key)[1:steps].any():
            raise ArgumentError(f"{episode}: {key} begins an episode in the middle, so this is not one episode")
        if self._record is None:
            terminated = np.zeros(rows, bool) if terminated is None else terminated
            truncated = (np.arange(rows) == rows - 1) & ~terminated if truncated is None else truncated.copy()
            truncated[steps - 1] |= (terminated[steps:] | truncated[steps:]).any() and not terminated[steps - 1]
        return {path: flag for path, flag in ((TERMINATED, terminated), (TRUNCATED, truncated)) if flag is not None}

    def _pieces_of(self, episode: str, stored: Mapping[str, Column], steps: int) -> Iterator[Piece]:
        record, arrays = self._record, self._aligned(episode, stored)
        keys = {p: key for p, key in self._names.fields.items() if record is not None or p not in suspects.MASKS}
        fields = {p: naming.tidy(p, key, arrays[key], record, actions=self._actions) for p, key in keys.items()}
        flat.check_twins(fields)
        fields |= self._endings(episode, arrays, steps)
        pictures = {
            path: c for path, key in keys.items() if isinstance(c := stored[key], Pictures) and not self._longer
        }
        for start, stop in columns.spans(steps, fields.values()):
            found = {}
            for path, column in fields.items():
                if self._longer and path[0] == "obs":
                    block = column[start : stop + 1]
                    found[path] = block[:-1]
                    if record is None or record.has_next_obs:
                        found[twin(path)] = block[1:]
                else:
                    found[path] = column[start:stop]
            files = {path: column.files(start, stop) for path, column in pictures.items() if column.is_jpeg}
            yield Piece(found, np.arange(start, stop) == 0, 1, files)

    def _pieces(self) -> Iterator[Piece]:
        for episode, steps in self._steps.items():
            with ExitStack() as cleanup:
                yield from self._pieces_of(episode, self._opener(episode, cleanup), steps)

    def source(self, meta: dict[str, Any]) -> ImportStream:
        ends = zip(np.cumsum([0, *self._steps.values()])[1:].tolist(), self._steps, strict=True)
        labels = [(end - 1, self._labels[episode]) for end, episode in ends if self._labels[episode]]
        return ImportStream(sum(self._steps.values()), self._pieces(), meta, self._record, 0, labels, len(self._steps))
