"""Reading the flat layout: one array for each field, with a row for each step."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from mmreplay.errors import ArgumentError, FieldError
from mmreplay.formats.common import boundaries, columns, naming, rings
from mmreplay.formats.common.columns import Column
from mmreplay.formats.common.record import Record
from mmreplay.formats.common.source import ACTION, TERMINATED, TRUNCATED, ImportStream, Job, Piece, twin
from mmreplay.values import trees
from mmreplay.values.wording import counted

Fields = dict[trees.Path, Column]


def rows_of(names: naming.Names, arrays: Mapping[str, Column]) -> int:
    return next(arrays[key].shape[0] for path, key in names.fields.items() if path[0] == "obs")


def fit(names: naming.Names, arrays: Mapping[str, Column], job: Job) -> None:
    """Drop the extra arrays that lack a row for each step or cannot be stored, and refuse other such."""
    obs = next(key for path, key in names.fields.items() if path[0] == "obs")
    rows, unfit = rows_of(names, arrays), []
    for key in [*names.fields.values(), *names.hints.values()]:
        column = arrays[key]
        if columns.is_storable(column) and column.shape[0] == rows:
            continue
        if not names.is_needed(key):
            unfit.append(key)
        elif not columns.is_storable(column):
            kind = "pickled objects" if column.dtype == object else column.dtype
            raise FieldError(
                f"{key}: got {kind}, expected numbers or text. Convert it, or leave it out with --map {key}="
            )
        else:
            raise FieldError(
                f"{key} has {counted(column.shape[0], 'row')}, but {obs} has {rows:,}. Expected one a step"
            )
    job.leave_out(unfit, "not numbers or text with a row for each step")
    names.remove(unfit)


def _refuse_dummy_rows(names: naming.Names, arrays: Mapping[str, Column], job: Job) -> None:
    """In Dreamer's and RLDS's layout, an episode's last row holds only its final observation."""
    last, action = names.hints.get("done", ""), names.fields.get(ACTION, "")
    if naming.plain(last) != "islast" or last in job.settled or names.has("next_obs") or not action:
        return
    ends, column = columns.flags(arrays[last], last), arrays[action]
    if not columns.is_numeric(column) or column.shape[0] != len(ends) or not ends.any():
        return
    if not any(values[ends[start : start + len(values)]].any() for start, values in columns.pieces(column)):
        raise ArgumentError(
            f"the rows where {last} is set have no action, so they may hold only a final observation. If each "
            f"reward came with its row's observation, as in DreamerV3's .npz files, pass --format dreamerv3. "
            f"If every row is a whole step, pass --map {last}=done"
        )


def check_twins(fields: Fields) -> None:
    obs, after = ({path[1:]: c.shape[1:] for path, c in fields.items() if path[0] == n} for n in ("obs", "next_obs"))
    if after and obs != after:
        path = next(path for path in (*obs, *after) if obs.get(path) != after.get(path))
        raise FieldError(
            f"{trees.label(('next_obs', *path))} is {after.get(path, 'missing')}, but {trees.label(('obs', *path))} "
            f"is {obs.get(path, 'missing')}. They must be shaped alike: see --map"
        )


def _pieces(fields: Fields, found: boundaries.Boundaries, find_breaks: bool) -> Iterator[Piece]:
    """With ``find_breaks``, a step is truncated if the next does not start where it ended."""
    edges = [0, *(np.flatnonzero(found.cuts[1:]) + 1 if found.first is None else ()), len(found.cuts)]
    for begin, end in pairwise(map(int, edges)):
        for start, stop in ((begin + a, begin + b) for a, b in columns.spans(end - begin, fields.values())):
            values = {path: c[start : stop + (find_breaks and path[0] == "obs")] for path, c in fields.items()}
            for path in [path for path in values if path[0] == "obs"] if find_breaks else ():
                following, values[path] = values[path][1:], values[path][: stop - start]
                broken = np.zeros(stop - start, bool)
                broken[: len(following)] = columns.differ(following, values[twin(path)][: len(following)])
                values[TRUNCATED] = values[TRUNCATED] | (broken & ~values[TERMINATED])
            first = np.array(True) if found.cuts[start] else None
            yield Piece(values, first if found.first is None else found.first[start:stop])


class Successors:
    """For files with no next observations, where each is the observation of the row after.

    The last row of an episode has none. If it is terminal, nothing depends on it, and the row's own observation stands
    in. Otherwise the row only ends the step before it, which becomes the truncated one.
    """

    def __init__(self) -> None:
        self.steps = self._dropped = self._terminal = 0
        self._runs: list[tuple[Fields, np.ndarray, np.ndarray]] = []

    def add(self, fields: Fields, terminated: np.ndarray, cut: np.ndarray, real: np.ndarray | None = None) -> None:
        """Consecutive rows. Episodes are ``cut`` short at some, and those that are not ``real`` are padding."""
        if not len(terminated):
            return
        real = np.ones(len(terminated), bool) if real is None else real
        lost = cut & ~terminated
        truncated = np.append(lost[1:], False) & ~terminated
        lost[-1] = not terminated[-1]
        keep = real & ~lost
        self.steps += int(keep.sum())
        self._dropped += int((real & lost).sum())
        self._terminal += int((keep & terminated).sum())
        self._runs.append(({**fields, TERMINATED: terminated, TRUNCATED: truncated}, terminated, keep))

    def notes(self) -> Iterator[str]:
        if self._dropped:
            yield (
                f"Dropped {counted(self._dropped, 'step')} with no next observation in the source: "
                "the last of each episode that timed out or is unfinished"
            )
        if self._terminal:
            steps = counted(self._terminal, "terminal step")
            yield f"The source has no final observations: next_obs repeats obs at {steps}"

    def pieces(self) -> Iterator[Piece]:
        for fields, terminated, keep in self._runs:
            for start, stop in columns.spans(len(keep), fields.values()):
                kept = np.flatnonzero(keep[start:stop])
                after = kept + ~terminated[start:stop][kept]
                values = {}
                for path, column in fields.items():
                    block = column[start : stop + (path[0] == "obs")]
                    values[path] = block[kept]
                    if path[0] == "obs":
                        values[twin(path)] = block[after]
                if len(kept):
                    yield Piece(values)


def read(
    arrays: Mapping[str, Column],
    job: Job,
    record: Record | None,
    meta: dict[str, Any],
    *,
    own: Collection[str] = (),
    is_observed: Callable[[str], bool] | None = None,
    successors: bool = False,
    ring_list: Sequence[rings.SavedRing] | None = None,
    ends: np.ndarray | None = None,
) -> ImportStream:
    """``ring_list`` says which rows are in use, which otherwise follows from any counters in ``meta``.

    ``ends`` has the row after each episode's last. With ``successors``, a file with no next observations takes
    them from the rows that follow.
    """
    names = naming.resolve(arrays, job, record, own=own, is_observed=is_observed)
    capacity = rows_of(names, arrays)
    if record is None:
        _refuse_dummy_rows(names, arrays, job)
    lists = boundaries.take_lists(names, arrays, capacity) if record is None else {}
    fit(names, arrays, job)
    if ring_list is None and record is None and ends is None:
        ring_list = rings.by_counters(meta, capacity, job)
    ranges = [(0, capacity)] if ring_list is None else [part for ring in ring_list for part in ring.ranges(capacity)]
    cuts = rings.starts(ring_list or (), sum(stop - start for start, stop in ranges))
    if ends is not None and ((np.diff(ends, prepend=0) < 0).any() or (ends[-1] if len(ends) else 0) != capacity):
        raise ArgumentError(f"episode_ends must rise to the number of rows, {capacity:,}, but ends with {ends[-3:]}")
    arrays = {key: columns.joined([(column, *part) for part in ranges]) for key, column in arrays.items()}
    arrays, found = boundaries.find(names, arrays, lists, cuts, ends, meta, job, is_export=record is not None)
    fields = {path: naming.tidy(path, key, arrays[key], record) for path, key in names.fields.items()}
    check_twins(fields)
    terminated, truncated, rows = found.terminated, found.truncated, len(found.cuts)
    fields |= {path: flags for path, flags in ((TERMINATED, terminated), (TRUNCATED, truncated)) if flags is not None}
    source = ImportStream(rows, _pieces(fields, found, False), meta, record, capacity if ring_list else 0)
    source.episodes = None if found.first is None else int(found.first.sum())
    if record is not None:
        return source
    nothing = np.zeros(rows, bool)
    before_first = np.append(found.cuts if found.first is None else found.first, False)[1:]
    if successors and not names.has("next_obs"):
        derived = Successors()
        cut = before_first if truncated is None else before_first | truncated
        derived.add(fields, nothing if terminated is None else terminated, cut)
        job.notes += derived.notes()
        source.steps, source.pieces, source.episodes = derived.steps, derived.pieces(), None
    elif terminated is not None and truncated is None:
        fields[TRUNCATED] = before_first & ~terminated
        source.pieces = _pieces(fields, found, found.first is None and names.has("next_obs"))
    elif terminated is None and truncated is not None:
        fields[TERMINATED] = nothing
    return source
