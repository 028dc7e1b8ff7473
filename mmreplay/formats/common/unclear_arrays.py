"""Arrays that may mark episodes or unused rows, but are not understood. Each stops the import until it is settled."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mmreplay.errors import ArgumentError
from mmreplay.formats.common import columns, field_names
from mmreplay.formats.common.columns import Column
from mmreplay.formats.common.source import Job
from mmreplay.values.wording import counted

MASKS = ("used",), ("unused",)  # the fields that say which rows are steps
_SPARSE = 1 / 3  # A flag that is set in no more than this share of the rows could mark the ends of episodes.
_ABOUT_EPISODES = re.compile(
    r".*(episode|traj|rollout|reset|boundar|terminal|terminat|truncat|timeout|timelimit|done|gameover).*"
    r"|(is|new)?(ep|start|begin|end|last|final|first)s?(flag|step)?"
)
_ABOUT_ENVS = re.compile(r"(env|environment|worker|actor)(id|idx|index|number|num)?s?")
_ABOUT_ROWS = re.compile(r"(is)?(in)?(valid|mask|pad|padding|padded|filled|occupied|empty)s?(mask|rows?|steps?)?")
_ABOUT_SPLITS = re.compile(r".*(ends|starts|lens|lengths|splits|offsets|indices|idxs|ptr)")


def _name(key: str) -> str:
    return field_names.plain(key.rpartition("/")[2])


def speaks_of_episodes(key: str) -> bool:
    return bool(re.search(r"episode|traj|rollout|^ep(end|start|len)", field_names.plain(key)))


def restarts(values: np.ndarray) -> np.ndarray | None:
    """Where a counter or a clock goes back to its beginning, if the values are like one's."""
    back = np.append(False, values[1:] <= values[:-1])
    is_counter = back.any() and back.mean() <= 1 / 2 and (values[back] == values.min()).all()
    return back if is_counter else None


def _changes(values: np.ndarray) -> np.ndarray | None:
    """Where a rising index moves on, if the values are like one's."""
    moved = np.append(False, values[1:] != values[:-1])
    is_index = (values[1:] >= values[:-1]).all() and (values == values.round()).all()
    return moved if is_index and moved.mean() <= 1 / 2 else None


def _values(column: Column) -> np.ndarray | None:
    """A column of one real number a row, unless that never changes."""
    if not columns.is_numeric(column) or column.dtype.kind == "c" or math.prod(column.shape[1:]) != 1:
        return None
    values = column[:].ravel()
    if (values == values[:1]).all():
        return None
    return values.astype(np.int8) if values.dtype == bool else values


def _as_flags(values: np.ndarray | None) -> np.ndarray | None:
    """None unless they are all 0 or 1."""
    if values is None or not ((values == 0) | (values == 1)).all():
        return None
    return values != 0


def _how_to_keep(key: str) -> str:
    return f"To keep it as a plain field, --map {key}={key}"


def check_mask(key: str, column: Column, lasts: np.ndarray, job: Job) -> None:
    """A mask that is only ever off at an episode's last row is one for bootstrapping, and every row is a step."""
    if key in job.settled or not _ABOUT_ROWS.fullmatch(_name(key)):
        return
    flags = _as_flags(_values(column))
    if flags is None or (_name(key).startswith("mask") and lasts[~flags].all()):
        return
    raise ArgumentError(
        f"{key} may say which rows are steps. If it is true for those, pass --map {key}=used, and if it is true "
        f"for the others, --map {key}=unused. If it is false where an episode terminates, --map {key}=not_done. "
        f"{_how_to_keep(key)}"
    )


def used_rows(names: field_names.Names, arrays: Mapping[str, Column], job: Job) -> tuple[np.ndarray | None, list[str]]:
    """Which rows are steps, if any arrays say so; and their keys."""
    paths = {key: path for path, key in names.fields.items() if path in MASKS}
    job.route(paths, "(rows in use)")
    masks = []
    for key, path in paths.items():
        flags = columns.flags(arrays[key], key)
        masks.append(flags if path == ("used",) else ~flags)
    used = np.all(masks, axis=0) if masks else None
    return used, list(paths)


class Known(NamedTuple):
    """What the arrays that are understood say. Another that agrees with them is no cause to stop."""

    starts: np.ndarray  # flags the rows that begin an episode
    is_marked: bool  # Every kind of end is marked.
    has_next: bool  # So the store sees each reset.
    has_terminated: bool

    @property
    def lasts(self) -> np.ndarray:
        return np.append(self.starts[1:], True)

    def check_column(self, key: str, column: Column, job: Job) -> None:
        """For an extra field with a row for each step."""
        if key in job.settled:
            return
        check_mask(key, column, self.lasts, job)
        self._check_owner(key, column)
        values = _values(column)
        if values is None:
            return
        is_named = bool(_ABOUT_EPISODES.fullmatch(_name(key)))
        flags = _as_flags(values)
        if flags is not None:
            rare = flags if flags.mean() <= 1 / 2 else ~flags
            if self.lasts[rare].all() or self.starts[rare].all():  # It agrees with what is known.
                return
            may_miss_ends = not self.is_marked and not (self.has_next and self.has_terminated)
            if is_named or (may_miss_ends and rare.mean() <= _SPARSE):
                roles = "terminated, truncated or done (either) for an episode's last step, first for its first"
                raise ArgumentError(
                    f"{key} is a flag, set in {flags.sum():,} of {counted(len(flags), 'row')}, that may mark episodes "
                    f"or unused rows. Say which with --map {key}=ROLE: {roles}, or not_done, used or unused. "
                    f"{_how_to_keep(key)}"
                )
            if self.is_marked or _changes(values) is None:  # Or else it may number two episodes.
                return
        if not self.has_next:
            self._check_index(key, values, is_named, job)

    def _check_index(self, key: str, values: np.ndarray, is_named: bool, job: Job) -> None:
        """For values that may number the episodes, or the steps of each."""
        for role, marks in (("episode_index", _changes(values)), ("step_index", restarts(values))):
            if marks is None or self.starts[marks].all():
                continue
            if self.is_marked and not is_named:
                job.notes.append(f"{key} looks like an {role}, but was not followed: other arrays mark the episodes")
                return
            what = "number the episodes" if role == "episode_index" else "count each episode's steps"
            raise ArgumentError(f"{key} may {what}. If it does, pass --map {key}={role}. {_how_to_keep(key)}")

    def _check_owner(self, key: str, column: Column) -> None:
        """For values of any kind that may tell whose a row is, such as an episode's seed or an environment's number."""
        is_env = bool(_ABOUT_ENVS.fullmatch(_name(key)))
        if self.has_next or math.prod(column.shape[1:]) != 1 or not (is_env or speaks_of_episodes(key)):
            return
        values = column[:].ravel()
        changes = np.append(False, columns.differ(values[1:], values[:-1]))
        if self.starts[changes].all():
            return
        is_flag = values.dtype.kind in "biuf" and _as_flags(values) is not None
        if is_env or (changes.mean() <= 1 / 2 and not is_flag):
            raise ArgumentError(
                f"{key} changes within an episode, so a step could lead to a row that is not its successor. If rows "
                f"take turns, sort them by {key} and time. If every change begins an episode, pass "
                f"--map {key}=episode_index. {_how_to_keep(key)}"
            )

    def check_list(self, key: str, numbers: np.ndarray, job: Job) -> None:
        """For an array of whole numbers with fewer rows than the steps have."""
        rows = len(self.starts)
        is_named = bool(_ABOUT_EPISODES.fullmatch(_name(key)) or _ABOUT_SPLITS.fullmatch(_name(key)))
        if key in job.settled or self.has_next or numbers.min() < 0 or (self.is_marked and not is_named):
            return
        readings = []  # the rows that would begin episodes, for each thing that the numbers could be
        if (np.diff(numbers) > 0).all() and numbers[-1] <= rows:
            readings += [numbers, numbers + 1]  # first rows, or last ones
        if numbers.sum() == rows:
            readings.append(numbers.cumsum())  # lengths
        starts = np.append(self.starts, [True, True])  # A reading can reach two rows past the last.
        agrees = any(starts[edges].all() for edges in readings)
        if readings and (is_named or len(numbers) > 1) and not agrees:
            raise ArgumentError(
                f"{key} may say where the episodes are. Say how with --map {key}=ROLE: episode_starts for the first "
                f"row of each, episode_ends for the row after its last, or episode_lengths. To leave it out, "
                f"--map {key}="
            )

    def check_length(self, key: str, length: float, job: Job) -> None:
        """For a single value that is named like a time limit."""
        longest = np.diff(np.flatnonzero(self.starts), append=len(self.starts)).max()
        is_open = key not in job.settled and job.episode_length is None and not self.is_marked and not self.has_next
        if is_open and 1 <= length < longest:
            raise ArgumentError(
                f"{key} is {length:,.0f}, but {longest:,} rows follow one another with no episode's end. If each "
                f"episode is cut at that many steps, pass --episode-length {length:.0f}. If not, --map {key}={key}"
            )
