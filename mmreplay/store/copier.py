"""Appending the steps of other stores to a new one, with what ``add`` cannot be told: links, labels and lossy rows."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay.fields import KINDS
from mmreplay.fields.choices import Choices
from mmreplay.kernel.interface import EPISODE, PREV, T
from mmreplay.store.contents import Contents
from mmreplay.store.core import core_of
from mmreplay.store.lineage import Lineage
from mmreplay.store.reader import Links, StoreReader
from mmreplay.values.schema import Leaf, Schema


def schema_of_copy(schema: Schema) -> Schema:
    leaves = [replace(leaf, kind=KINDS[leaf.kind].kind_in_copy(leaf)) for leaf in schema.stored]
    return Schema(leaves, schema.has_next)


class Copier:
    """No other thread may have the ``target``, which has no steps yet, and its sources are readers that stay put."""

    def __init__(self, target: StoreReader) -> None:
        self._target = target
        self._core = core_of(target)

    def define(self, schema: Schema, first_id: int, chosen: Choices, same_codec: list[Leaf]) -> None:
        """``same_codec`` has the leaves whose codec is that of the sources, and so are not encoded again if lossy."""
        self._target.writer().adder.define(schema, first_id, chosen)
        self._same_codec = same_codec

    def append(self, source: StoreReader, ids: np.ndarray, values: list[np.ndarray], links: Links) -> None:
        """Append copies of these steps, which have these ``values``, and are to have these ``links``."""
        theirs, mine, appender = core_of(source).contents, self._core.contents, self._core.appender
        assert appender is not None
        encoded = {leaf: theirs.field_at(leaf).plan_encoded(ids)() for leaf in self._same_codec}
        has_priorities = mine.priorities is not None and theirs.priorities is not None
        with mine.priorities.given(theirs.priorities.get(ids)) if has_priorities else nullcontext():  # type: ignore[union-attr]
            for part, new_ids in appender.append_in_parts(values, links.env.astype(np.int64)):
                for name, column in ((EPISODE, links.episode), (T, links.t), (PREV, links.prev)):
                    mine.steps.ring.write(int(new_ids[0]), column[part], name)
                for leaf, rows in encoded.items():
                    mine.field_at(leaf).keep_encoded(new_ids, rows.of_steps(part))
        self._copy_labels(theirs, ids, links)

    def _copy_labels(self, source: Contents, ids: np.ndarray, links: Links) -> None:
        labels, copies = source.labels.table.values, self._core.contents.labels.table
        if not labels:
            return
        new_episodes, places = np.unique(links.episode, return_index=True)
        old_episodes = source.steps.column(EPISODE, ids[places])
        for new, old in zip(new_episodes.tolist(), old_episodes.tolist(), strict=True):
            if old in labels and new not in copies.values:
                copies.put(new, labels[old])

    def raise_top_priority(self, top: float | None) -> None:
        """To that of a source, whose step with the highest priority may be gone."""
        priorities = self._core.contents.priorities
        if priorities is not None and top is not None:
            priorities.catch_up()
            priorities.top = max(priorities.top or 0.0, top)

    def keep_lineage(self, lineage: Lineage) -> None:
        """For a copy in which each id names the step that it did."""
        self._core.writable().lineage = lineage

    def commit(self, **changes: Any) -> None:
        """With these attributes of the manifest changed."""
        self._core.state = replace(self._core.state, **changes)
        self._target.writer().commit(whole=True)
