"""The calls that change what is stored. Each checks its whole call first, and then makes the change all at once."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mmreplay.errors import ArgumentError, FieldError
from mmreplay.fields import KINDS, arrays_of, choices, sizing
from mmreplay.fields.base import Field
from mmreplay.fields.updatable.field import UpdatableField
from mmreplay.fields.wide import WideField
from mmreplay.index.steps import Steps
from mmreplay.kernel.interface import UNSEEN
from mmreplay.runtime import limits
from mmreplay.store import folder, manifest, opening
from mmreplay.store.contents import Fills
from mmreplay.store.settings import with_fields
from mmreplay.store.store import Store
from mmreplay.values import casting, checks, trees, tuples
from mmreplay.values.schema import FIXED, Leaf, Schema, leaves_of

Values = dict[trees.Path, np.ndarray]


def _named(schema: Schema, values: Mapping[Any, Any], prefix: trees.Path = ()) -> Iterator[tuple[Leaf, Any]]:
    for key, value in values.items():
        path = (*prefix, *(key if isinstance(key, tuple) else (key,)))
        leaves = schema.named(path) if path and all(isinstance(part, str) for part in path) else []
        if not leaves:
            known = ", ".join(leaf.label for leaf in schema.leaves if leaf.path[0] not in FIXED) or "none"
            raise FieldError(
                f"values: got {'/'.join(map(str, path))!r:.80}, which is not a field of this store. "
                f"It can update {known:.500}. To make a new one, call add_field"
            )
        if leaves[0].path[0] in FIXED:
            raise FieldError(
                f"values: got {leaves[0].path[0]}, which cannot change: episodes and shared frames depend on it. "
                "Keep what changes in a field of its own, from add_field"
            )
        has_parts = len(leaves) > 1 or len("/".join(leaves[0].path)) > len("/".join(path))
        value = tuples.parts(value) if has_parts and isinstance(value, tuple) else value
        if isinstance(value, Mapping):
            yield from _named(schema, value, path if schema.under(*path) else tuple("/".join(path).split("/")))
        elif has_parts:
            raise FieldError(f"{'/'.join(path)}: got one value, expected a dict with some of {leaves[0].label}, ...")
        else:
            yield leaves[0], value


def conformed(store: Store, values: Any, shape: tuple[int, ...]) -> Values:
    store.writable()
    return conformed_to(store.contents.schema, values, shape)


def conformed_to(schema: Schema | None, values: Any, shape: tuple[int, ...]) -> Values:
    """The values of an update of ids of this shape, as a store holds them, with a row for each id."""
    if not isinstance(values, Mapping):
        raise ArgumentError(f"values: got {type(values).__name__}, expected a dict such as {{'reward': rewards}}")
    if schema is None:
        return {}
    rows = math.prod(shape)
    return {leaf.path: leaf.conform(v, shape).reshape(rows, *leaf.shape) for leaf, v in _named(schema, values)}


def update(store: Store, ids: np.ndarray, values: Values) -> None:
    """``ids`` are flat, and each has been issued or is -1."""
    store.refuse_nested()
    store.cleaner.make_way(store)
    with store.lock:
        store.writable()
        places = _last_places(ids, store.contents.steps)
        if not len(places) or not values:
            return
        while not _try_update(store, ids[places], places, {_editable(store, p): rows for p, rows in values.items()}):
            pass


def _last_places(ids: np.ndarray, steps: Steps) -> np.ndarray:
    """Where each live step comes for the last time, in order."""
    are_runs = len(ids) > 2 and ids[0] < ids[1] < ids[2]  # as windows are, which a merging sort is quickest on
    ordered = np.sort(ids, kind="stable" if are_runs else None)
    if len(ids) and ordered[0] >= steps.start and steps.dropped is None and (ordered[1:] != ordered[:-1]).all():
        return np.arange(len(ids))
    last = np.argsort(ids, kind="stable")[np.diff(ordered, append=-2) != 0]
    chosen = np.zeros(len(ids), bool)
    chosen[last] = True
    return np.flatnonzero(chosen & steps.are_live(ids))


def _try_update(store: Store, ids: np.ndarray, places: np.ndarray, values: dict[Field, np.ndarray]) -> bool:
    """``places`` has the row of ``values`` for each id.

    False, with no step changed, if rows that it meant to overwrite can no longer be.
    """
    columns, updates, verdicts, table = {}, {}, list[bool](), store.contents.columns
    for field, rows in values.items():
        if isinstance(field, UpdatableField):
            updates[field.column] = field.plan_update(ids, rows, places)
        else:
            for column in (array.name for array in field.arrays(field.leaf) if array.is_column):
                columns[column] = field.convert(rows[places], True) if field.convert else rows[places]

    def edit() -> None:
        verdicts.append(all(planned.is_possible() for planned in updates.values()))
        if verdicts[0]:  # An edit that has begun is finished.
            for column, planned in updates.items():
                planned.overwrite()
                if len(planned.ids):
                    table.edit(planned.ids, {column: planned.refs})
            table.edit(ids, columns)

    store.change(edit, ids)
    for field in values:
        if isinstance(field, UpdatableField) and len(updates[field.column].ids):
            field.settle()
    return verdicts[0]


def _editable(store: Store, path: trees.Path) -> Field:
    """A leaf's field, held in such a way that a change of its values is a change of its column."""
    contents = store.contents
    assert contents.schema is not None
    leaf = contents.schema.by_path[path]
    if type(field := contents.fields[leaf.name]) is WideField:
        revised = replace(leaf, kind=UpdatableField.kind)
        stored = [revised if other is leaf else other for other in contents.schema.stored]
        with opening.within_memory(store.root, store.state):
            new = UpdatableField(revised, contents.context, field.heap)
            store.reshape(Schema(stored, contents.schema.has_next), {new: lambda ids: ids + 1})
    return contents.fields[leaf.name]


def _defaults(name: Any, default: Any) -> dict[trees.Path, np.ndarray]:
    path = name if isinstance(name, tuple) else (name,)
    if not path or not all(map(trees.is_name, path)):
        raise ArgumentError(f"name: got {name!r:.80}, expected text of at most {limits.NAME_LENGTH} characters")
    if path[0] in FIXED:
        raise FieldError(f"name: got {path[0]!r}, which only a store's first step can bring")
    leaves = leaves_of(tuples.opened(trees.build([(path, default)]), None, False))
    return {path: casting.as_values(value, trees.label(path)).copy() for path, value in leaves.items()}


def add_field(store: Store, name: Any, default: Any) -> None:
    defaults = _defaults(name, default)
    store.refuse_nested()
    with store.lock, opening.within_memory(store.root, store.state):
        committer, contents, state = store.writable(), store.contents, store.state
        known = contents.schema.stored if contents.schema else state.added
        leaves = with_fields(known, defaults)
        if len(leaves) == len(known):
            return
        if contents.schema is None:
            manifest.check_description(state := replace(state, added=tuple(leaves)))
            store.state = state
            return
        schema = Schema(leaves, contents.schema.has_next)
        manifest.check_description(replace(state, schema=schema))
        had = {array.name for array in arrays_of(contents.schema)}
        chosen = choices.for_added(schema, contents.commit.arrays, state.settings.codecs)
        every = sizing.new_arrays(schema, state.capacity, 0, chosen).items()
        heaps = {array.name for array in choices.mapped_arrays(schema).values()} - had
        context = contents.context._replace(arrays={key: stored for key, stored in every if key in heaps})
        if heaps:
            committer.worker.submit(partial(folder.make_arrays, contents.group.path, sorted(heaps)))
        fills: Fills = {}
        for leaf in leaves[len(known) :]:
            field = KINDS[leaf.kind](leaf, context)
            field.start_writing(committer.output, context.arrays)
            assert leaf.default is not None
            value = field.convert(leaf.default, False) if field.convert else leaf.default
            fills[field] = partial(lambda value, ids: value, value)
        store.reshape(schema, fills)


def label(store: Store, episode: int, labels: dict[str, Any]) -> None:
    """Needs the lock."""
    table = store.contents.labels.table
    merged = checks.labels({**table.values.get(episode, {}), **labels})
    store.change(partial(table.put, episode, merged, len(json.dumps(merged))), np.empty(0, np.int64))


def drop(store: Store, episodes: np.ndarray) -> None:
    """Needs the lock. An environment whose episode is dropped while it runs starts another with its next step."""
    contents, appender = store.contents, store.appender
    assert appender is not None
    ids = contents.steps.of_episodes(episodes)

    def change() -> None:
        appender.envs[np.isin(appender.envs[:, 1], episodes), 3] = UNSEEN
        contents.drops.add(episodes, ids)
        if contents.priorities is not None:
            contents.priorities.rebalance(ids)

    store.change(change, ids)
