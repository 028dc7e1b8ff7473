"""Reading the flat layout: one array for each field, with a row for each step."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from mmreplay import checks, trees
from mmreplay.errors import ArgumentError, FieldError
from mmreplay.formats.common import columns, naming, rings
from mmreplay.formats.common.columns import Column
from mmreplay.formats.common.record import Record
from mmreplay.formats.common.source import TERMINATED, TRUNCATED, Job, Piece, Source, counted, listed, twin

Fields = dict[trees.Path, Column]


def as_meta(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the values that a store's meta can hold."""
    meta: dict[str, Any] = {}
    for key, value in values.items():
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        with suppress(ArgumentError):
            meta = checks.meta({**meta, key: value.decode(errors="replace") if isinstance(value, bytes) else value})
    return meta


def split(arrays: Mapping[str, Column], job: Job) -> tuple[dict[str, Column], dict[str, Any]]:
    """The arrays that have rows, and the single values as meta. The caller's renaming may leave some out."""
    values = {key: np.asarray(column) for key, column in arrays.items() if not column.shape}
    single = {key: value for key, value in values.items() if job.rename.get(key, key) and value.dtype != object}
    job.rename = {old: new for old, new in job.rename.items() if old not in values}
    meta = as_meta(single)
    if lost := [key for key, value in values.items() if value.dtype == object or (key in single and key not in meta)]:
        job.notes.append(f"Left out {listed(lost)}: pickled, or not something that JSON holds")
    return {key: column for key, column in arrays.items() if column.shape}, meta


def fit(names: naming.Names, arrays: Mapping[str, Column], job: Job) -> int:
    """The number of rows. Drops the extra arrays that do not have it or cannot be stored, and refuses other such."""
    obs = next(key for path, key in names.fields.items() if path[0] == "obs")
    rows, unfit = arrays[obs].shape[0], []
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
    if unfit:
        job.notes.append(f"Left out {listed(unfit)}: not numbers or text with a row for each step")
    names.fields = {path: key for path, key in names.fields.items() if key not in unfit}
    return rows


def check_twins(fields: Fields) -> None:
    obs, after = ({path[1:]: c.shape[1:] for path, c in fields.items() if path[0] == n} for n in ("obs", "next_obs"))
    if after and obs != after:
        path = next(path for path in (*obs, *after) if obs.get(path) != after.get(path))
        raise FieldError(
            f"{trees.label(('next_obs', *path))} is {after.get(path, 'missing')}, but {trees.label(('obs', *path))} "
            f"is {obs.get(path, 'missing')}. They must be shaped alike: see --map"
        )


def as_they_are(fields: Fields, rows: int, first: np.ndarray | None = None) -> Iterator[Piece]:
    for start, stop in columns.spans(rows, fields.values()):
        values = {path: column[start:stop] for path, column in fields.items()}
        yield Piece(values, None if first is None else first[start:stop])


def _with_breaks(fields: Fields, rows: int, terminated: np.ndarray) -> Iterator[Piece]:
    """For a file that flags only terminations: a step is truncated if the next does not start where it ended."""
    for start, stop in columns.spans(rows, fields.values()):
        values = {path: column[start : stop + (path[0] == "obs")] for path, column in fields.items()}
        broken = np.zeros(stop - start, bool)
        for path in [path for path in values if path[0] == "obs"]:
            following, values[path] = values[path][1:], values[path][: stop - start]
            broken[: len(following)] |= columns.differ(following, values[twin(path)][: len(following)])
        yield Piece({**values, TRUNCATED: broken & ~terminated[start:stop]})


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
    rest_is_obs: bool = False,
    successors: bool = False,
    ring: tuple[int, int] | None = None,
    ends: np.ndarray | None = None,
) -> Source:
    """``ring`` is the oldest row and the number in use, which otherwise follow from any counters in ``meta``.

    ``ends`` has the row after each episode's last. With ``successors``, a file with no next observations takes
    them from the rows that follow.
    """
    names = naming.resolve(arrays, job.rename, record, own=own, rest_is_obs=rest_is_obs)
    rows = capacity = fit(names, arrays, job)
    if ring is None and record is None and ends is None:
        ring = rings.by_counters(meta, rows, job.notes)
    if ring is not None:
        if ring[1] > rows:
            raise ArgumentError(f"the ring's size is given as {ring[1]:,}, but its arrays have {counted(rows, 'row')}")
        arrays, rows = {key: columns.unrolled(column, *ring) for key, column in arrays.items()}, ring[1]
    fields = {path: naming.tidy(path, key, arrays[key], record) for path, key in names.fields.items()}
    check_twins(fields)
    terminated, truncated = naming.endings(names, arrays)
    fields |= {path: flags for path, flags in ((TERMINATED, terminated), (TRUNCATED, truncated)) if flags is not None}
    first = columns.flags(arrays[names.hints["first"]], names.hints["first"]) if "first" in names.hints else None
    if ends is not None:
        if (np.diff(ends, prepend=0) < 0).any() or (ends[-1] if len(ends) else 0) != rows:
            raise ArgumentError(f"episode_ends must rise to the number of rows, {rows:,}, but ends with {ends[-3:]}")
        first = np.zeros(rows, bool)
        first[ends[ends < rows]] = True
    if first is not None:
        first[:1] = True  # Or it would continue the last episode of a store that it is appended to.
    source = Source(rows, as_they_are(fields, rows, first), meta, record, capacity if ring else 0)
    if record is not None:
        return source
    nothing = np.zeros(rows, bool)
    before_first = nothing if first is None else np.append(first, False)[1:]
    if successors and not names.has("next_obs"):
        derived = Successors()
        cut = before_first if truncated is None else before_first | truncated
        derived.add(fields, nothing if terminated is None else terminated, cut)
        job.notes += derived.notes()
        source.steps, source.pieces = derived.steps, derived.pieces()
    elif terminated is not None and truncated is None:
        fields[TRUNCATED] = before_first & ~terminated
        if first is None and names.has("next_obs"):
            source.pieces = _with_breaks(fields, rows, terminated)
    elif terminated is None and truncated is not None:
        fields[TERMINATED] = nothing
    if ring is None and ends is None:
        source.pieces = rings.watching_for_unused(source.pieces, job.notes)
    return source
