"""What a store keeps about whole episodes: their labels, and which of them are dropped."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from mmreplay.disk import Checkpoint, Output
from mmreplay.fields.base import ApplySteps, Arrays, CommitDelta, Holder, StoreContext
from mmreplay.fields.records import Records
from mmreplay.kernel.interface import EPISODE
from mmreplay.values import checks
from mmreplay.values.arrays import sorted_set

LABELS, DROPS = "labels", "drops"  # Each names a table, and the feature that a store with that table needs.


class _Marks(Holder):
    """A table by the episodes' ids. A record goes some time after its episode's last step is evicted."""

    def __init__(self, context: StoreContext, name: str, check: Callable[[Any], Any]) -> None:
        self.steps, self.table = context.steps, Records(context, name, check)

    def load(self, delta: CommitDelta) -> ApplySteps:
        found = self.table.read(delta)
        return [lambda: self.table.use(*found)]

    def start_writing(self, output: Output, arrays: Arrays) -> None:
        self.table.start_writing(output, arrays)

    def is_overgrown(self) -> bool:
        return self.table.is_overgrown()

    def prune(self, running: np.ndarray) -> None:
        steps, begun = self.steps, set(running.tolist())
        if min(self.table.values, default=steps.start) < steps.start:
            for start, stop in steps.spans(steps.start):
                episodes = steps.ring.read(start, stop, EPISODE)
                begun.update(sorted_set(episodes[episodes < steps.start]).tolist())
        self.table.keep_only([episode for episode in self.table.values if episode >= steps.start or episode in begun])

    def version(self) -> Hashable:
        return self.table.serial

    def checkpoint(self, whole: bool) -> list[Checkpoint]:
        return self.table.checkpoint(whole)


class Labels(_Marks):
    def __init__(self, context: StoreContext) -> None:
        super().__init__(context, LABELS, checks.labels)


class Drops(_Marks):
    """The step table has the ids of the dropped steps, which follow from this."""

    def __init__(self, context: StoreContext) -> None:
        super().__init__(context, DROPS, bool)

    def load(self, delta: CommitDelta) -> ApplySteps:
        found, everything = self.table.read(delta)
        episodes = np.array([episode for episode in found if episode not in self.table.values], np.int64)

        def move() -> None:
            self.steps.drop(self.steps.of_episodes(episodes))
            self.table.use(found, everything)

        return [move]

    def add(self, episodes: np.ndarray, ids: np.ndarray) -> None:
        for episode in episodes.tolist():
            self.table.put(episode, True, 0)
        self.steps.drop(ids)
