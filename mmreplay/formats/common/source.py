"""What a format's reader is given, and what it gives back."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mmreplay import trees
from mmreplay.formats.common.record import Record

OBS, ACTION, REWARD, TERMINATED, TRUNCATED = ("obs",), ("action",), ("reward",), ("terminated",), ("truncated",)


@dataclass(frozen=True)
class Transfer:
    """What ``import_from`` or ``export`` did. ``notes`` says what was left out or filled in, in sentences."""

    format: str
    steps: int
    episodes: int
    notes: list[str]


@dataclass
class Job:
    """One import. ``cleanup`` closes the source's files when it is over."""

    rename: Mapping[str, str | None]
    cleanup: ExitStack
    notes: list[str] = field(default_factory=list)


class Piece(NamedTuple):
    """Consecutive steps, with ``envs`` environments taking turns. Without ``first``, the store finds the episodes."""

    values: dict[trees.Path, np.ndarray]
    first: np.ndarray | None = None
    envs: int = 1


@dataclass
class Source:
    steps: int
    pieces: Iterator[Piece]
    meta: dict[str, Any] = field(default_factory=dict)
    record: Record | None = None
    capacity: int = 0  # of the ring that the steps come from
    labels: list[tuple[int, dict[str, Any]]] = field(default_factory=list)  # each with its episode's last row


def twin(path: trees.Path) -> trees.Path:
    """The leaf of next_obs for a leaf of obs."""
    return ("next_obs", *path[1:])


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def by_number(name: str) -> list[Any]:
    """A sort key that puts demo_2 before demo_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]
