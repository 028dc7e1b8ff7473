"""Copying steps into a new store, through the same path that adds them, so that frames are shared and grouped anew."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.disk.layout import Spec
from mmreplay.fields import choices
from mmreplay.fields.choices import Choices
from mmreplay.fields.updatable.field import UpdatableField
from mmreplay.fields.wide import WideField
from mmreplay.index.steps import Steps
from mmreplay.kernel.interface import ENV, EPISODE, PREV, T
from mmreplay.runtime.interruptions import repeat_if_interrupted
from mmreplay.store import Contents, Manifest, Progress, Store, editing, manifest, store
from mmreplay.values.schema import Leaf, Schema

_PIECE_BYTES, _PIECE_STEPS = 16 << 20, 1 << 14
_LINKS = (ENV, EPISODE, T, PREV)

Read = Callable[[np.ndarray], list[np.ndarray]]


def _twins(leaf: Leaf, sources: Sequence[Contents]) -> Iterator[tuple[Leaf, Spec | None]]:
    """The same leaf in each source, with its mapped array if it has one there."""
    for source in sources:
        assert source.schema is not None
        array = choices.mapped_array(twin := source.schema.by_path[leaf.path])
        yield twin, source.commit.arrays[array.name].spec if array else None


def _kept_choices(schema: Schema, sources: Sequence[Contents]) -> Choices:
    """The codecs that the sources agree on. Lossy frames stay so only if every one can be copied as it is."""
    kept = {}
    for leaf, array in choices.mapped_arrays(schema).items():
        found = list(_twins(leaf, sources))
        kinds = {
            spec and ((spec.codec.name, x.stack, x.axis) if spec.codec.lossy else spec.choice) for x, spec in found
        }
        if len(kinds) == 1 and (spec := found[0][1]):
            kept[array.name] = spec.choice
    return kept


class Renumbering:
    """Gives consecutive new ids to steps, which come in order. One whose predecessor did not come starts an episode.

    ``env_shifts`` has the number to add to the environments of each source. An episode that began below the id
    ``evicted`` keeps its id and its steps' places in it.
    """

    def __init__(self, first_id: int, env_shifts: Sequence[int] = (0,), evicted: int = 0) -> None:
        self.first_id, self._next_id, self._env_shifts, self._evicted = first_id, first_id, env_shifts, evicted
        self._last: dict[int, list[int]] = {}  # by environment: old id; new id, episode and t

    def links(self, source: int, steps: Steps, ids: np.ndarray) -> np.ndarray:
        """The new ENV, EPISODE, T and PREV columns, which are worked out with each environment's steps side by side."""
        envs = steps.column(ENV, ids) + self._env_shifts[source]
        order, places = np.argsort(envs, kind="stable"), np.arange(len(ids))
        envs, old, new = envs[order], ids[order], self._next_id + order
        old_episode, old_t, back = (steps.column(name, old) for name in (EPISODE, T, PREV))
        heads = np.flatnonzero(np.diff(envs, prepend=-1))
        carried = np.array([self._last.get(env, (-1, 0, 0, 0)) for env in envs[heads].tolist()]).T
        before, new_before = np.roll(old, 1), np.roll(new, 1)
        before[heads], new_before[heads] = carried[:2]
        linked, kept = (back > 0) & (before == old - back), old_episode < self._evicted
        follows = linked & (old_t != 0) & ~kept
        episode, t = np.where(kept, old_episode, new), np.where(kept, old_t, 0)
        episode[heads] = np.where(follows[heads], carried[2], episode[heads])
        t[heads] = np.where(follows[heads], carried[3] + 1, t[heads])
        follows[heads] = False
        leader = np.maximum.accumulate(np.where(follows, 0, places))  # the nearest step whose episode and t are known
        episode, t = episode[leader], t[leader] + places - leader
        tails = np.append(heads[1:], len(ids)) - 1
        for env, *last in np.stack([column[tails] for column in (envs, old, new, episode, t)], 1).tolist():
            self._last[env] = last
        self._next_id += len(ids)
        links = np.empty((len(_LINKS), len(ids)), np.int64)
        links[:, order] = envs, episode, t, (new - new_before) * linked
        return links


def _unrevised(schema: Schema) -> Schema:
    """In a copy, a field that was updated has a row for each step again."""
    plain = [leaf for leaf in schema.stored if leaf.kind == UpdatableField.kind and leaf.default is None]
    return Schema([replace(x, kind=WideField.kind) if x in plain else x for x in schema.stored], schema.has_next)


def _every_step(ids: np.ndarray, read: Read) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
    yield ids, read(ids)


class _Copier:
    """Appends the steps of other stores to an empty one, which gets its fields with the first of them."""

    def __init__(self, target: Store, schema: Schema, first_id: int, kept: Choices, chosen: Choices) -> None:
        self._target, self._schema, self._first_id, self._chosen = target, schema, first_id, chosen
        arrays = choices.mapped_arrays(schema).items()
        self._unchanged = [leaf for leaf, array in arrays if chosen.get(array.name) == kept.get(array.name)]

    def read(self, source: Contents, ids: np.ndarray) -> list[np.ndarray]:
        assert source.schema is not None
        leaves = tuple(source.schema.by_path[leaf.path] for leaf in self._schema.leaves)
        return source.note_scanned_bytes(source.plan_read(leaves, ids)())

    def write(self, source: Contents, ids: np.ndarray, values: list[np.ndarray], links: Iterable[np.ndarray]) -> None:
        columns = dict(zip(_LINKS, links, strict=True))
        if self._target.appender is None:
            self._target.define(self._schema, self._first_id, self._chosen)
        appender, mine, theirs = self._target.appender, self._target.contents.priorities, source.priorities
        assert appender is not None and source.schema is not None
        fields = {leaf.name: source.fields[source.schema.by_path[leaf.path].name] for leaf in self._unchanged}
        with mine.given(theirs.get(ids)) if mine and theirs else nullcontext():
            appender.append_copies(values, columns, ids, fields)
        labels, copies = source.labels.table.values, self._target.contents.labels.table.values
        episodes, places = np.unique(columns[EPISODE] if labels else ids[:0], return_index=True)
        for new, old in zip(episodes.tolist(), source.steps.column(EPISODE, ids[places]).tolist(), strict=True):
            if old in labels and new not in copies:
                editing.label(self._target, new, labels[old])

    def raise_top_priority(self, top: float | None) -> None:
        if (priorities := self._target.contents.priorities) is not None and top is not None:
            priorities.catch_up()
            priorities.top = max(priorities.top or 0.0, top)


def newest(steps: Steps, count: int) -> range:
    """The range of ids that has the newest live steps, up to this many."""
    return range(int(steps.at(np.array(max(0, steps.count() - count)))), steps.stop)


def write_copy(
    root: Path,
    like: Manifest,
    sources: Sequence[Contents],
    progress: Progress | None,
    *,
    codecs: Any = None,
    sized_for: int | None = None,
    renumbering: Renumbering | None = None,
    reader: Callable[[np.ndarray, Read], Iterator[tuple[np.ndarray, list[np.ndarray]]]] = _every_step,
) -> None:
    """Make a store that is ``like`` another, with the newest steps of each source that fit its capacity.

    Dropped steps are left out, which needs a ``renumbering``.

    Args:
        codecs: As for ReplayBuffer. The fields that it says nothing about keep theirs.
        sized_for: The capacity to choose the sizes of its files for, if not its own.
        renumbering: Without one, there is one source, and its steps keep their ids.
        reader: Is given some ids and a function that reads them, and yields those to copy, with their values.
    """
    spans = [newest(source.steps, like.capacity) for source in sources]
    first_id, done, below_meta = renumbering.first_id if renumbering else spans[0].start, 0, 0
    settings = replace(like.settings, codecs=choices.combined(like.settings.codecs, codecs))
    empty = replace(like, group=manifest.new_group(), start=0, stop=0, schema=None, arrays={}, meta_id=None)
    target = store.writer(
        root, replace(empty, settings=settings, capacity=sized_for or like.capacity), None, resume=False
    )
    try:
        if renumbering is None:
            target.writable().lineage = like.lineage
        if like.schema is not None:
            schema = _unrevised(like.schema)
            kept = _kept_choices(schema, sources)
            copier = _Copier(target, schema, first_id, kept, kept | choices.resolve(schema, codecs))
            size = int(np.clip(_PIECE_BYTES // max(1, schema.step_bytes), 1, _PIECE_STEPS))
            for number, (source, span) in enumerate(zip(sources, spans, strict=True)):
                for piece in (np.arange(at, min(at + size, span.stop)) for at in span[::size]):
                    live = piece[~source.steps.are_dropped(piece)]
                    for ids, values in reader(live, partial(copier.read, source)) if len(live) else ():
                        same = (source.steps.column(name, ids) for name in _LINKS)
                        links = renumbering.links(number, source.steps, ids) if renumbering else same
                        copier.write(source, ids, values, links)
                        below_meta += int((ids < (like.meta_id or 0)).sum())
                    if progress is not None:
                        progress(done := done + len(piece), sum(map(len, spans)))
                copier.raise_top_priority(source.commit.top_priority)
        if target.appender is None and like.schema is not None:  # No step was left to copy.
            added = tuple(leaf for leaf in like.schema.stored if leaf.default is not None)
            target.state = replace(target.state, added=added)
        if like.meta_id is not None:  # It moves with the steps.
            meta_id = min(like.meta_id, first_id + below_meta, target.contents.steps.stop)
            target.state = replace(target.state, meta_id=meta_id)
        target.state = replace(target.state, capacity=like.capacity)
        target.commit(whole=True)
    finally:  # No caller has this store, to finish an interrupted close and free its lock.
        repeat_if_interrupted(partial(target.close, commit=False))
