"""The stored steps, grouped into episodes."""

import copy
import gc
from collections.abc import Callable, Iterator
from dataclasses import InitVar, dataclass, field
from itertools import pairwise, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmreplay.batch import Batch
from mmreplay.errors import ArgumentError, StateError
from mmreplay.reports import notebook
from mmreplay.sampling.episode_table import plan_episode_table
from mmreplay.store import Contents, Lineage
from mmreplay.values.schema import Schema

_MANY = 20_000  # episodes


class Listing(NamedTuple):
    """What the episodes of one call of ``episodes`` share."""

    get: Callable[..., Batch]
    root: Path | None = None  # These three are None in an episode that version 1.0 pickled.
    lineage: Lineage | None = None
    schema: Schema | None = None


@dataclass(frozen=True, eq=False)
class Episode:
    """An episode as it was stored when it was listed. ``len`` is its number of stored steps."""

    id: int  # that of its first step, even if that is evicted
    env: int
    offset: int  # how many of its first steps are evicted
    total_reward: float | None  # of the stored steps; None unless the reward is one real number a step
    terminated: bool
    truncated: bool
    ids: np.ndarray = field(repr=False)
    # These are no fields, since pandas and ``dataclasses.asdict`` copy every field, and a copy would reopen the store.
    _listing: InitVar[Listing]
    _labels: InitVar[dict[str, Any] | None]

    def __post_init__(self, listing: Listing, labels: dict[str, Any] | None) -> None:
        object.__setattr__(self, "_listing", listing)  # Unlike ``vars``, this makes no dict for each episode.
        object.__setattr__(self, "_labels", labels)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_get" in state:  # as version 1.0 pickled it
            state |= {"_listing": Listing(state.pop("_get")), "_labels": None}
        for name, value in state.items():
            object.__setattr__(self, name, value)

    @property
    def labels(self) -> dict[str, Any]:
        """A copy of the labels that ``label`` had given it."""
        return copy.deepcopy(object.__getattribute__(self, "_labels") or {})

    def __len__(self) -> int:
        return len(self.ids)

    def read(self, start: int | None = None, stop: int | None = None, *, fields: Any = None) -> Batch:
        """Read some or all of the episode's steps, shaped (T, ...), and nothing else.

        Args:
            start, stop: The steps ``ids[start:stop]``.
            fields: Read only these, as for ``sample``.
        """
        try:
            ids = self.ids[start:stop]
        except TypeError:
            raise ArgumentError(f"start and stop: got {start!r} and {stop!r}, expected whole numbers or None") from None
        return _listing_of(self).get(ids, fields=fields)

    def to_pandas(self) -> Any:
        """A DataFrame of its steps by id, without the images. The elements of ``action`` are ``action_0`` and so on."""
        return notebook.to_pandas(self, _schema_of(self))

    def _repr_html_(self) -> str:
        return notebook.episode_html(self, _schema_of(self))


def _listing_of(episode: Episode) -> Listing:
    return object.__getattribute__(episode, "_listing")


def _schema_of(episode: Episode) -> Schema:
    schema = _listing_of(episode).schema
    if schema is None:
        raise StateError("this episode was pickled by version 1.0, and can only be read. List it again with episodes()")
    return schema


def lineage_of(episode: Episode, root: Path) -> Lineage | None:
    """What its ids meant when it was listed, if that was from the store at ``root``."""
    listing = _listing_of(episode)
    return listing.lineage if listing.root == root else None


def plan_list(contents: Contents, members: np.ndarray | None) -> Callable[[Listing], list[Episode]]:
    """Group the steps, under the lock. The function returned needs none."""
    ids = np.empty(contents.steps.count() if members is None else len(members), np.int64)
    totalled = plan_episode_table(contents, members, ids)
    ids.flags.writeable = False
    labelled = dict(contents.labels.table.values)

    def finish(listing: Listing) -> list[Episode]:
        book = totalled()
        labels = map(labelled.get, book.id.tolist())
        facts = (column.tolist() for column in (book.id, book.env, book.offset))
        totals, flags = book.total.tolist() if book.has_totals else repeat(None), (book.terminated, book.truncated)
        parts = (ids[start:stop] for start, stop in pairwise([0, *book.length.cumsum().tolist()]))
        made = map(Episode, *facts, totals, *(flag.tolist() for flag in flags), parts, repeat(listing), labels)
        return _uncollected(made) if len(book.id) > _MANY and gc.isenabled() else list(made)

    return finish


def _uncollected(episodes: Iterator[Episode]) -> list[Episode]:
    """As the list grows, the collector would search all of it again and again, for cycles that it does not have."""
    try:
        gc.disable()
        return list(episodes)
    finally:
        gc.enable()
