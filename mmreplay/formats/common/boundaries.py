"""Where the episodes of flat arrays begin, and which rows are steps.

An array is either understood by its name, or checked: one that looks as if it might say something else about the
episodes stops the import.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay.errors import ArgumentError
from mmreplay.formats.common import columns, naming, suspects
from mmreplay.formats.common.columns import Column
from mmreplay.formats.common.source import EPISODES, Job
from mmreplay.values.wording import counted

Lists = dict[str, tuple[str, np.ndarray]]  # by key: the name that it goes by, and its numbers
_EPISODE = r"(episode|ep|trajectory|traj|rollout|demo)s?"
_INDEX = re.compile(rf"(?!demos?$){_EPISODE}(index|indices|idx|id|ids|number|num|no|nr)?")
_STEP = re.compile(rf"(step|frame)(index|idx)|{_EPISODE}(step|timestep)")
_LIST = re.compile(rf"{_EPISODE}(end|start|len)(gth)?s?")
_LENGTH = re.compile(rf"(max)?({_EPISODE}|path)(len|length|steps)|horizon|timelimit")


@dataclass
class Boundaries:
    """With ``first``, episodes begin there and nowhere else. Without, at the ``cuts`` and wherever the store finds."""

    terminated: np.ndarray | None
    truncated: np.ndarray | None
    first: np.ndarray | None
    cuts: np.ndarray

    def ended(self) -> np.ndarray:
        flags = [flag for flag in (self.terminated, self.truncated) if flag is not None]
        return np.any([np.zeros_like(self.cuts), *flags], axis=0)

    def starts(self) -> np.ndarray:
        """Every row that is known to begin an episode."""
        return np.append(True, self.ended())[:-1] | self.cuts | (False if self.first is None else self.first)

    def begin_at(self, first: np.ndarray) -> None:
        self.first = first | self.cuts | (False if self.first is None else self.first)
        self.first[:1] = True  # Or it would continue the last episode of a store that it is appended to.


def take_lists(names: naming.Names, arrays: Mapping[str, Column], rows: int) -> Lists:
    """Take the short arrays of whole numbers out of ``names``. Each may have a number for each episode."""
    found: Lists = {}
    candidates = {key: path[-1] for path, key in names.extras().items()}
    for key, name in (candidates | {key: key for hint, key in names.hints.items() if hint != "not_done"}).items():
        column = arrays[key]
        if columns.is_numeric(column) and math.prod(column.shape[1:]) == 1 and 0 < column.shape[0] < rows:
            numbers = column[:].ravel()
            is_whole = numbers.dtype.kind in "iuf" and (numbers.round() == numbers).all()
            if is_whole and (key in candidates or (_LIST.fullmatch(naming.plain(key)) and numbers.max() > 1)):
                found[key] = name, np.clip(numbers, -1, 2 * rows).astype(np.int64)
    names.remove(found)
    return found


def _listed_starts(key: str, kind: str, numbers: np.ndarray, rows: int) -> np.ndarray:
    edges, rule = {
        "end": (np.append(0, numbers), f"rise to {rows:,}"),
        "start": (np.append(numbers, rows), f"rise from 0 to below {rows:,}"),
        "len": (np.append(0, numbers.cumsum()), f"add up to {rows:,}"),
    }[kind]
    if edges[0] != 0 or edges[-1] != rows or (np.diff(edges) < 0).any():
        raise ArgumentError(
            f"{key} does not fit the {counted(rows, 'row')}: it has {numbers[:3]} ... {numbers[-3:]}, and must {rule}. "
            f"Correct it, or if it is not about these rows, leave it out with --map {key}="
        )
    return np.isin(np.arange(rows), edges)


def _numbered_starts(key: str, numbers: np.ndarray, job: Job, has_next: bool) -> np.ndarray | None:
    """Where an episode's number changes. None if that says nothing that can be relied on."""
    first = np.append(True, numbers[1:] != numbers[:-1])
    if key in job.settled or len(np.unique(numbers[first])) == first.sum():
        return first if first.sum() > 1 else None
    if not has_next:
        raise ArgumentError(
            f"{key} comes back to an earlier value, so the rows of an episode may not be together. Sort the rows by "
            f"episode and time; or if every change of it begins an episode, pass --map {key}=episode_index"
        )
    job.notes.append(f"{key} comes back to earlier values, so the episodes were found from next_obs instead")
    return None


def _follow_indexes(names: naming.Names, arrays: Mapping[str, Column], found: Boundaries, job: Job) -> None:
    """These stay fields too."""
    for path, key in names.extras().items():
        name, first = naming.plain(path[-1]), None
        if math.prod(arrays[key].shape[1:]) != 1 or not (_INDEX.fullmatch(name) or _STEP.fullmatch(name)):
            continue
        values = arrays[key][:].ravel()
        if _INDEX.fullmatch(name):
            first = _numbered_starts(key, values, job, names.has("next_obs"))
        elif values.dtype.kind in "iuf" and (key in job.settled or suspects.restarts(values) is not None):
            first = np.append(True, values[1:] <= values[:-1])
        else:
            continue
        job.settled.add(key)
        if first is not None:
            job.routes[key] += f" {EPISODES}"
            ended = found.ended()
            resets = np.append(False, ended[:-1] & ~ended[1:]) & ~first
            found.begin_at(first | resets)
            if resets.any():
                job.notes.append(f"The flags end {counted(int(resets.sum()), 'episode')} where {key} does not")


def _without_unused(
    names: naming.Names, arrays: Mapping[str, Column], found: Boundaries, job: Job
) -> tuple[Mapping[str, Column], Boundaries]:
    """Keeps the rows that ``used`` or ``unused`` calls steps. A gap ends an episode."""
    used, keys = suspects.used_rows(names, arrays, job)
    names.remove(keys)
    if used is None or used.all():
        return arrays, found
    job.notes.append(f"Left out {counted(int((~used).sum()), 'unused row')}, as {keys[0]} says")
    ranges = np.flatnonzero(np.diff(used, prepend=False, append=False)).reshape(-1, 2).tolist() or [[0, 0]]
    after_gap = np.append(False, ~used[:-1])
    flags = (None if flag is None else flag[used] for flag in (found.terminated, found.truncated))
    kept = Boundaries(next(flags), next(flags), None, (found.cuts | after_gap)[used])
    if found.first is not None:
        kept.begin_at(found.first[used])
    return {key: columns.joined([(column, a, b) for a, b in ranges]) for key, column in arrays.items()}, kept


def _cut_at_length(found: Boundaries, length: int) -> None:
    """Truncate each episode at this many steps."""
    rows = np.arange(len(found.cuts))
    starts = found.starts() if found.first is None else found.first
    last = (rows - np.maximum.accumulate(np.where(starts, rows, 0)) + 1) % length == 0
    terminated = found.terminated = np.zeros_like(last) if found.terminated is None else found.terminated
    known = np.append(starts, False)[1:] & ~terminated if found.truncated is None else found.truncated
    found.truncated = known | (last & ~terminated)
    if found.first is not None:
        found.begin_at(np.append(False, last)[:-1])


def find(
    names: naming.Names,
    arrays: Mapping[str, Column],
    lists: Lists,
    cuts: np.ndarray,
    ends: np.ndarray | None,
    meta: Mapping[str, Any],
    job: Job,
    *,
    is_export: bool,
) -> tuple[Mapping[str, Column], Boundaries]:
    """The arrays without their unused rows, and what they say about episodes."""
    found, rows = Boundaries(*naming.endings(names, arrays), None, cuts), len(cuts)
    if "first" in names.hints:
        found.begin_at(columns.flags(arrays[names.hints["first"]], names.hints["first"]))
    if ends is not None:
        found.begin_at(np.isin(np.arange(rows), ends))
    if is_export or not rows:
        return arrays, found
    for key, (name, numbers) in list(lists.items()):
        if match := _LIST.fullmatch(naming.plain(name)):
            found.begin_at(_listed_starts(key, match[2], numbers, rows))
            job.route([key], EPISODES)
            del lists[key]
    arrays, found = _without_unused(names, arrays, found, job)
    if not len(found.cuts):
        return arrays, found
    _follow_indexes(names, arrays, found, job)
    if job.episode_length is not None:
        _cut_at_length(found, job.episode_length)
    kinds = sum(flag is not None for flag in (found.terminated, found.truncated))
    is_marked = found.first is not None or (kinds == 2 and bool(found.ended().any()))
    known = suspects.Known(found.starts(), is_marked, names.has("next_obs"), found.terminated is not None)
    for key, (_, numbers) in lists.items():
        known.check_list(key, numbers, job)
    job.leave_out(lists, "not numbers or text with a row for each step")
    for key in names.extras().values():
        known.check_column(key, arrays[key], job)
    for key, value in meta.items():
        if _LENGTH.fullmatch(naming.plain(key)) and isinstance(value, int | float):
            known.check_length(key, value, job)
    job.episode_length = None
    return arrays, found
