"""A source's single values and attributes, which become the store's meta or an episode's labels."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from mmreplay.errors import ArgumentError
from mmreplay.formats.common import rings, unclear_arrays
from mmreplay.formats.common.columns import Column
from mmreplay.formats.common.source import LEFT_OUT, Job
from mmreplay.runtime import limits
from mmreplay.values import checks

NOT_JSON = "pickled, a link, too large, or not something that JSON holds"


def _plain(value: Any) -> Any:
    """In Python's own types. An array that cannot be meta gives something that JSON does not hold."""
    if isinstance(value, np.ndarray | np.generic):
        if value.size > limits.META_BYTES or value.dtype.kind == "V":
            return NotImplemented
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def as_json(values: Mapping[str, Any], most: int) -> dict[str, Any]:
    """Those of the values that JSON holds, and that fit in this many bytes with the smaller ones."""
    found: dict[str, Any] = {}
    for key, value in values.items():
        is_unread = isinstance(value, np.ndarray) and value.dtype == object and not value.shape
        if not is_unread:
            with suppress(ArgumentError):
                found |= checks.meta({key: _plain(value)}, most=most)
    sizes = {key: len(json.dumps({key: value})) for key, value in found.items()}
    while sum(sizes.values()) > most:
        largest = max(sizes, key=sizes.__getitem__)
        del sizes[largest]
    return {key: found[key] for key in sizes}


def as_meta(values: Mapping[str, Any], job: Job) -> dict[str, Any]:
    """What cannot be meta gets a note. The caller's renaming may leave a value out, or make it a ring's counter."""
    names = {key: job.rename.get(key, key) for key in values}
    job.settled |= values.keys() & job.rename.keys()
    job.rename = {old: new for old, new in job.rename.items() if old not in values}
    wanted = {key: values[key] for key, name in names.items() if name}
    meta = as_json(wanted, limits.META_BYTES)
    job.route(values, LEFT_OUT)
    job.route(meta, "(meta)")
    job.leave_out([key for key in wanted if key not in meta], NOT_JSON)
    counters = {key: name for key, name in names.items() if name in rings.COUNTERS}
    return {counters.get(key) or key: value for key, value in meta.items()}


def split(
    arrays: Mapping[str, Column], job: Job, attributes: Mapping[str, Any] | None = None
) -> tuple[dict[str, Column], dict[str, Any]]:
    """The arrays that have rows, and the single values as meta. An attribute that lists episodes counts as an array."""
    rows = {key: column for key, column in arrays.items() if column.shape}
    single = {key: np.asarray(column) for key, column in arrays.items() if not column.shape}
    for key, value in (attributes or {}).items():
        if key in arrays:
            key = f"{key} (attribute)"
        numbers = _plain(value)
        is_list = isinstance(numbers, list) and len(numbers) > 1 and all(type(number) is int for number in numbers)
        if is_list and unclear_arrays.speaks_of_episodes(key):
            rows[key] = np.array(numbers)
        else:
            single[key] = value
    return rows, as_meta(single, job)
