"""What a store keeps about whole episodes: their labels, and which of them are dropped."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from mmreplay.disk.output import Checkpoint, Output
from mmreplay.disk.stored import Arrays
from mmreplay.fields.holder import ApplySteps, CommitDelta, Holder, Host, StoreContext
from mmreplay.fields.records import Records
from mmreplay.kernel.interface import EPISODE
from mmreplay.values import checks
from mmreplay.values.arrays import sorted_set

# Each names a table, and the feature that a store with that table needs.
LABELS = "labels"
DROPS = "drops"


class _ByEpisode(Holder):
    """A table by the episodes' ids. A record goes some time after its episode's last step is evicted."""

    def __init__(self, context: StoreContext, name: str, check: Callable[[Any], Any]) -> None:
        self.steps = context.steps
        self.table = Records(context, name, check)

    def load(self, delta: CommitDelta) -> ApplySteps:
        return [partial(self.table.use, self.table.read(delta))]

    def start_writing(self, output: Output, arrays: Arrays) -> None:
        self.table.start_writing(output, arrays)

    def collect_garbage_if_due(self, host: Host) -> None:
        self.table.prune_if_due(host, self.prune)

    def prune(self, running: np.ndarray) -> None:
        steps = self.steps
        if min(self.table.values, default=steps.start) >= steps.start:
            self.table.keep_only(self.table.values)
            return
        still_needed = set(running.tolist())  # of the episodes whose first steps are evicted
        for start, stop in steps.spans(steps.start):
            episodes = steps.ring.read(start, stop, EPISODE)
            still_needed.update(sorted_set(episodes[episodes < steps.start]).tolist())
        self.table.keep_only(e for e in self.table.values if e >= steps.start or e in still_needed)

    def version(self) -> Hashable:
        return self.table.version()

    def commit_memory(self, more_steps: int) -> int:
        return self.table.commit_memory(0)

    def checkpoint(self, whole: bool) -> list[Checkpoint]:
        return self.table.checkpoint(whole)


class Labels(_ByEpisode):
    def __init__(self, context: StoreContext) -> None:
        super().__init__(context, LABELS, checks.labels)


class Drops(_ByEpisode):
    """The step table has the ids of the dropped steps, which follow from this."""

    def __init__(self, context: StoreContext) -> None:
        super().__init__(context, DROPS, bool)

    def load(self, delta: CommitDelta) -> ApplySteps:
        found = self.table.read(delta)
        episodes = np.array([episode for episode in found.values if episode not in self.table.values], np.int64)

        def move_on() -> None:
            self.steps.drop(self.steps.of_episodes(episodes))
            self.table.use(found)

        return [move_on]

    def add(self, episodes: np.ndarray, ids: np.ndarray) -> None:
        """``ids`` are those of their steps. It can be repeated."""
        for episode in episodes.tolist():
            self.table.put(episode, True)
        self.steps.drop(ids)
