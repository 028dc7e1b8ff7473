"""Labelling and dropping the episodes that a caller names."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from mmreplay.episode import Episode, lineage_of
from mmreplay.errors import ArgumentError, EvictedError, IdError
from mmreplay.index.steps import Steps
from mmreplay.kernel.interface import EPISODE
from mmreplay.sampling.ids import as_ids, check_issued
from mmreplay.sampling.step_reader import StepReader
from mmreplay.store import editing
from mmreplay.values import checks
from mmreplay.values.arrays import sorted_set


def _steps(source: StepReader, episodes: Iterable[Any]) -> np.ndarray:
    """The id of a step of each episode."""
    ids = []
    for item in episodes:
        if isinstance(item, Episode):
            if (lineage := lineage_of(item, source.store.root)) is None:
                raise ArgumentError(f"episode {item.id} was not listed from {source.store.root}. Use its episodes()")
            source.check_meaning(lineage, item.ids[-1:])
        if (step := as_ids(item.ids[-1] if isinstance(item, Episode) else item)).ndim:
            raise ArgumentError(f"episode: got {item!r:.80}, expected an Episode, or the id of one of its steps")
        is_gone = isinstance(item, Episode) and step < source.store.contents.steps.start
        ids.append(item.id if is_gone else int(step))
    return np.array(ids, np.int64)


def _episodes(steps: Steps, ids: np.ndarray) -> np.ndarray:
    """The episode of each step, or -1 if that is evicted. An episode's own id counts while any of it is stored."""
    check_issued(steps, ids, 0)
    if not len(ids):
        return ids
    early = ids < steps.start
    begun = steps.column(EPISODE, steps.of_episodes(ids[early]))
    return np.where(early, np.where(np.isin(ids, begun), ids, -1), steps.column(EPISODE, ids))


def label(source: StepReader, episode: Any, labels: Any) -> None:
    store, checked, ids = source.store, checks.labels(labels), _steps(source, [episode])
    store.refuse_nested()
    store.writable()
    store.cleaner.make_way(store)
    with store.lock:
        store.writable()
        if (found := int(_episodes(store.contents.steps, ids)[0])) < 0:
            raise EvictedError(f"episode: step {ids[0]} has been evicted. Name a step that is stored")
        if found in store.contents.drops.table.values:
            raise IdError(f"episode: step {ids[0]} is in an episode that was dropped")
        editing.label(store, found, checked)


def drop(source: StepReader, episodes: Any) -> None:
    is_one = (
        isinstance(episodes, Episode | str) or not isinstance(episodes, Iterable) or getattr(episodes, "ndim", 1) == 0
    )
    store, ids = source.store, _steps(source, [episodes] if is_one else episodes)
    store.refuse_nested()
    store.writable()
    store.cleaner.make_way(store)
    with store.lock:
        store.writable()
        found = sorted_set(_episodes(store.contents.steps, ids))
        if new := [
            episode for episode in found[found >= 0].tolist() if episode not in store.contents.drops.table.values
        ]:
            editing.drop(store, np.array(new))
