"""Tables with a row for each step, in which a vector may be spread over numbered columns."""

import math
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import cache

import numpy as np

from mmreplay.errors import ArgumentError, FieldError
from mmreplay.formats.common import columns, naming
from mmreplay.formats.common.columns import Column, Lazy
from mmreplay.formats.common.selection import Selection
from mmreplay.formats.common.source import Job

EPISODE = "episode_index"
_NUMBERED = re.compile(r"(.*?[^0-9_.\- \[])((?:[_.\- \[]*[0-9]{1,6}\]?)+)")
_ROW_NUMBERS = re.compile(r"|unnamed: 0|__index_level_0__", re.IGNORECASE)


class Spool:
    """A temporary file for columns that are read side by side, but can only be made one after another."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._file = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

    def put(self, block: np.ndarray) -> int:
        place = self._file.seek(0, 2)
        pickle.dump(block, self._file)  # It is this process's own file, which has no name.
        return place

    def column(self, shape: tuple[int, ...], dtype: np.dtype, places: list[int]) -> Column:
        def blocks() -> Iterator[np.ndarray]:
            for place in places:
                self._file.seek(place)
                yield pickle.load(self._file)

        return columns.sequential(shape, dtype, blocks)

    def copy(self, source: Column, rows: int = 1 << 12) -> Column:
        """It is made when it is first read."""

        @cache
        def made() -> Column:
            places = [self.put(source[at : at + rows]) for at in range(0, source.shape[0], rows)]
            return self.column(source.shape, source.dtype, places)

        return Lazy(source.shape, source.dtype, lambda start, stop: made()[start:stop])


def stacked(members: list[Column], shape: Iterable[int]) -> Column:
    dtype = members[0].dtype if columns.is_text(members[0]) else np.result_type(*(member.dtype for member in members))
    shape = (*shape, *members[0].shape[1:])

    def read(start: int, stop: int) -> np.ndarray:
        return np.stack([member[start:stop] for member in members], 1, dtype=dtype).reshape(stop - start, *shape)

    return Lazy((members[0].shape[0], *shape), dtype, read)


def vectors(names: Iterable[str]) -> dict[str, dict[tuple[int, ...], str]]:
    """By its name, the columns of each vector, by their indexes."""
    groups: dict[str, dict[tuple[int, ...], str]] = {}
    for name in names:
        if match := _NUMBERED.fullmatch(name):
            index = tuple(map(int, re.findall(r"[0-9]+", match[2])))
            stem = match[1]
            if len(index) > 1 and match[2][0] == "2" and naming.role_of(f"{stem}2") == "next_obs":  # as in obs2_0
                stem, index = f"{stem}2", index[1:]
            if (other := groups.setdefault(stem, {}).setdefault(index, name)) != name:
                raise ArgumentError(f"the columns {other!r} and {name!r} are the same entry of {stem}. Rename one")

    def is_vector(stem: str, group: dict[tuple[int, ...], str]) -> bool:
        is_pair = sorted(group.values()) == [f"{stem}1", f"{stem}2"] and naming.role_of(stem) == "obs"
        return not is_pair and (len(group) > 1 or not any(min(group)))

    return {stem: dict(sorted(group.items())) for stem, group in groups.items() if is_vector(stem, group)}


def _shape(stem: str, group: Mapping[tuple[int, ...], str]) -> tuple[int, ...] | str:
    """Or what is wrong with it."""
    if len({len(index) for index in group}) > 1:
        return "do not all have as many numbers in their names"
    low, high = np.min(list(group), axis=0).clip(0, 1), np.max(list(group), axis=0)
    shape = tuple((high - low + 1).tolist())
    if math.prod(shape) == len(group):
        return shape
    gap = next(index for at in np.ndindex(*shape) if (index := tuple((low + at).tolist())) not in group)
    return f"lack number {'_'.join(map(str, gap))}"


def _nested(name: str) -> str:
    head = re.split(r"[./]", name)[0]
    return name.replace(".", "/") if naming.role_of(head) in ("obs", "next_obs", "action", "reward") else name


def gathered(table: Mapping[str, Column], job: Job, spool: Spool | None = None) -> dict[str, Column]:
    """The arrays of a table. A column that the caller names is left on its own."""
    job.leave_out(numbers := list(filter(_ROW_NUMBERS.fullmatch, table)), "a column with no name")
    arrays = {name: column for name, column in table.items() if name not in numbers}
    for stem, group in vectors(name for name in arrays if name not in job.rename).items():
        members, shape = [arrays[name] for name in group.values()], _shape(stem, group)
        if len({(member.shape, columns.is_text(member), columns.is_storable(member)) for member in members}) > 1:
            shape = "do not all hold the same kind of value"
        if stem in arrays:
            shape = f"stand beside one that is named just {stem}"
        if isinstance(shape, str):
            if naming.role_of(_nested(stem)) is None:
                continue
            raise FieldError(f"the columns {', '.join(list(group.values())[:3])}, ... {shape}")
        arrays = {name: column for name, column in arrays.items() if name not in set(group.values())}
        arrays[stem] = stacked(members if spool is None else list(map(spool.copy, members)), shape)
    return {name if name in job.rename else _nested(name): column for name, column in arrays.items()}


def of_selection(selection: Selection, format: str) -> dict[str, Column]:
    """The arrays to write, after one that numbers the episodes."""
    for leaf in selection.leaves.values():
        if leaf.dtype.kind == "c" or 0 in leaf.shape:
            kind = "complex numbers" if leaf.dtype.kind == "c" else "empty arrays"
            raise ArgumentError(f"{format} cannot hold the {kind} of {leaf.label}. Leave that out of --fields")
    selection.record.fillers.append(EPISODE)
    numbers = np.repeat(np.arange(len(selection.ends)), np.diff(selection.ends, prepend=0))
    return {EPISODE: numbers, **selection.flat(reserved=[EPISODE])}
