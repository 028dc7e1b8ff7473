"""The read calls behind a view, for mixes, formats and integrations too.

Each checks its options with no lock held, takes the store's lock to choose ids and find their rows, and leaves the
decoding to a draft.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mmreplay import checks, interruptions
from mmreplay.batch import Batch
from mmreplay.errors import ArgumentError, EmptyError, EvictedError, IdError, StateError
from mmreplay.fields.priorities import Priorities
from mmreplay.kernel.interface import EPISODE
from mmreplay.sampling import hindsight as relabelling
from mmreplay.sampling.drafts import Draft
from mmreplay.sampling.episodes import steps_of
from mmreplay.sampling.ids import check_issued, check_stored, contains
from mmreplay.sampling.samplers import Pool, sampler_for
from mmreplay.sampling.sequences import Sequences
from mmreplay.sampling.transitions import Transitions
from mmreplay.schema import Schema
from mmreplay.store.contents import Contents
from mmreplay.store.lineage import Lineage
from mmreplay.store.store import Store


class Source:
    """A store's steps, or the sorted ``members`` among them, and a generator. ``lineage`` says what its ids meant."""

    def __init__(
        self, store: Store, rng: np.random.Generator, members: np.ndarray | None = None, lineage: Lineage | None = None
    ) -> None:
        self.store, self.rng, self.members, self.lineage = store, rng, members, lineage
        self.in_mix = False  # Its weights are set beside those of other stores.
        interruptions.watch(self, Source.after_fork)

    def after_fork(self) -> None:
        """Forked workers would otherwise all draw the same ids."""
        self.rng = checks.generator(None)

    def check_meaning(self, lineage: Lineage | None, ids: np.ndarray) -> None:
        if lineage is not None and ids.size and not self.store.lineage.keeps(lineage, int(ids.max())):
            raise StateError(
                f"{self.store.root} was restored or replaced since this view or episode was made, and its ids now "
                "name other steps. Make it again from episodes()"
            )

    def live_members(self, contents: Contents) -> np.ndarray | None:
        """Needs the lock."""
        self.store.readable()
        if self.members is None:
            return None
        live = self.members[slice(*np.searchsorted(self.members, [contents.steps.start, contents.steps.stop]))]
        self.check_meaning(self.lineage, live[-1:])
        return live

    def ids(self) -> Any:
        with self.store.lock:
            contents = self.store.contents
            if self.members is None:
                return range(contents.steps.start, contents.steps.stop)
            return self.live_members(contents)

    def stocked(self) -> tuple[Contents, Schema]:
        contents = self.store.readable()
        if contents.schema is None:
            raise EmptyError(
                f"{contents.root} is empty. Add steps first, or refresh() a reader once they are committed"
            )
        return contents, contents.schema

    def _pool(self, transitions: Transitions) -> Pool:
        steps, members = transitions.contents.steps, self.live_members(transitions.contents)
        if transitions.history is None:
            return Pool(steps, members)
        return Pool(steps, members, 1, transitions.has_history, "steps whose history is stored")

    def sample(
        self, size: Any, replace: Any, n_step: Any, gamma: Any, history: Any, beta: Any, fields: Any, hindsight: Any
    ) -> Draft:
        contents, schema = self.stocked()
        transitions = Transitions(contents, schema, n_step, gamma, history, fields)
        if hindsight is not None:
            relabelling.check(schema, hindsight)
        transitions.check_size("batch_size", size := checks.whole("batch_size", size, 1))
        replace, sampler = checks.flag("replace", replace), sampler_for(contents, beta, self.in_mix)
        with self.store.lock:
            ids, weights = sampler.draw(self.rng, self._pool(transitions), size, replace)
            goals = None if hindsight is None else relabelling.choose(self.rng, contents.steps, ids, hindsight)
            draft = transitions.draft(ids, goals)
        draft.weights = weights
        return draft

    def sample_sequences(
        self, size: Any, length: Any, before: Any, stride: Any, pad: Any, cross_episodes: Any, beta: Any, fields: Any
    ) -> Draft:
        contents, schema = self.stocked()
        sequences = Sequences(contents, schema, length, before, pad, cross_episodes, fields)
        sequences.check_size("batch_size", size := checks.whole("batch_size", size, 1))
        stride, sampler = checks.whole("stride", stride, 1), sampler_for(contents, beta, self.in_mix)
        with self.store.lock:
            sequences.members = self.live_members(contents)
            pool = Pool(contents.steps, sequences.members, stride, what="anchors on the stride")
            if pad is None:
                pool = pool._replace(test=sequences.is_full, what=f"full windows of {sequences.total} steps")
            anchors, weights = sampler.draw(self.rng, pool, size, True)
            draft = sequences.draft(anchors)
        draft.weights = weights
        return draft

    def draw(self, size: Any, options: dict[str, Any]) -> Draft:
        """``options`` has every option of ``sample``, or of ``sample_sequences``."""
        draw: Callable[..., Draft] = self.sample_sequences if "length" in options else self.sample
        return draw(size, **options)

    def check_stored(self, contents: Contents, ids: np.ndarray) -> None:
        """Needs the lock."""
        check_stored(contents.steps, self.live_members(contents), ids)
        self.check_meaning(self.lineage, ids)

    def _stocked_with(self, ids: np.ndarray) -> tuple[Contents, Schema]:
        if self.store.readable().schema is None:  # An id names no step, which says more than that there are none.
            check_issued(self.store.contents.steps, ids, 0)
        return self.stocked()

    def get(self, ids: np.ndarray, n_step: Any, gamma: Any, history: Any, fields: Any) -> Draft:
        transitions = Transitions(*self._stocked_with(ids), n_step, gamma, history, fields)
        transitions.check_size("ids", len(ids))
        with self.store.lock:
            self.check_stored(transitions.contents, ids)
            if transitions.history is not None and not (stored := transitions.has_history(ids)).all():
                raise EvictedError(f"ids: part of the history of step {ids[~stored][0]} has been evicted")
            return transitions.draft(ids)

    def get_sequences(self, ids: np.ndarray, length: Any, before: Any, pad: Any, cross: Any, fields: Any) -> Draft:
        contents, schema = self._stocked_with(ids)
        sequences = Sequences(contents, schema, length, before, pad, cross, fields)
        sequences.check_size("ids", len(ids))
        with self.store.lock:
            self.check_stored(contents, ids)
            sequences.members = self.live_members(contents)
            return sequences.draft(ids)

    def epoch(self, size: int, least: int, *options: Any) -> Iterator[Batch]:
        """``options`` are those of ``get``. Batches with fewer than ``least`` steps are left out."""
        transitions = Transitions(*self.stocked(), *options)
        with self.store.lock:
            order, lineage = self._pool(transitions).everything(), self.store.lineage
            self.rng.shuffle(order)

        def batches() -> Iterator[Batch]:
            for at in range(0, len(order), size):
                transitions, ids = Transitions(*self.stocked(), *options), order[at : at + size]
                with self.store.lock:
                    pool = self._pool(transitions)
                    ids = pool.keep(ids[(ids >= pool.steps.start) & (ids < pool.steps.stop)])
                    self.check_meaning(lineage, ids)
                    draft = transitions.draft(ids) if len(ids) >= least else None
                if draft is not None:
                    yield draft.finish()

        return batches()

    def _priorities(self) -> Priorities:
        if (priorities := self.store.readable().priorities) is None:
            raise ArgumentError(f"{self.store.root} is not prioritized. Open it with ReplayBuffer(..., alpha=0.6)")
        return priorities

    def priorities(self, ids: np.ndarray) -> np.ndarray:
        with self.store.lock:
            priorities = self._priorities()
            self.check_stored(self.store.contents, ids)
            return priorities.get(ids)

    def update_priorities(self, ids: np.ndarray, values: np.ndarray) -> None:
        self.store.refuse_nested()
        with self.store.lock:
            self.store.writable()
            priorities = self._priorities()
            check_issued(self.store.contents.steps, ids, -1)
            priorities.update(ids, values)

    def narrowed(self, episodes: np.ndarray, rng: np.random.Generator) -> Source:
        """A source of the steps that these episodes have now."""
        with self.store.lock:
            contents = self.store.readable()
            steps, within, members = contents.steps, self.live_members(contents), steps_of(contents.steps, episodes)
            members = members if within is None else members[contains(within, members)]
            unknown = np.setdiff1d(episodes, steps.column(EPISODE, members))
            if (unknown := unknown[(unknown >= steps.start) | (unknown < 0)]).size:
                raise IdError(f"episodes: got {unknown[0]}, which is not the id of one of episodes()")
            return Source(self.store, rng, members, self.store.lineage)
