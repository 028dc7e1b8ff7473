"""The read calls behind a view, for mixes, formats and integrations too.

Each checks its options with no lock held, takes the store's lock to choose ids and find their rows, and leaves the
decoding to a draft.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mmreplay.batch import Batch, first_row
from mmreplay.errors import ArgumentError, EmptyError, IdError, StateError
from mmreplay.fields.priorities import Priorities
from mmreplay.kernel.interface import EPISODE
from mmreplay.runtime import interruptions, limits
from mmreplay.sampling.drafts import Draft
from mmreplay.sampling.eligible import Eligible
from mmreplay.sampling.ids import as_ids, check_issued, check_stored, sorted_copy
from mmreplay.sampling.samplers import Pool, sampler_for
from mmreplay.sampling.sequences import Sequences
from mmreplay.sampling.shuffling import shuffled
from mmreplay.sampling.transitions import Transitions
from mmreplay.store import Contents, Lineage, Store, editing
from mmreplay.values import bfloat16, checks
from mmreplay.values.arrays import contains
from mmreplay.values.schema import Leaf

_MOST_INDEXES = 32
IDS_ARE_MEANT = "Episodes go by their ids here, not their numbers: for number n, pass episodes()[n]"


class _Names(tuple[str, ...]):
    """A list of fields that can be part of a key."""


_PLAIN = frozenset([int, float, str, bool, type(None), _Names])


def checked_recent(recent: Any) -> int | None:
    return None if recent is None else checks.whole("recent", recent, 1, limits.ID)


class Scope(NamedTuple):
    """What a view holds, as sorted ids. None stands for every step."""

    members: np.ndarray | None = None  # the steps that it draws
    bounds: np.ndarray | None = None  # the steps that its windows keep to
    lineage: Lineage | None = None  # what the ids meant


EVERYTHING = Scope()


class StepReader:
    """Some or all of a store's steps, and a generator."""

    def __init__(self, store: Store, rng: np.random.Generator, scope: Scope = EVERYTHING) -> None:
        self.store, self.rng = store, rng
        self.members, self.bounds, self.lineage = scope
        self._dropped: Any = None  # as the store had them when they were last taken out of ``members``
        self._indexes: dict[Any, Eligible] = {}
        self.in_mix = False  # Its weights are set beside those of other stores.
        interruptions.watch(self, StepReader.after_fork)

    @property
    def scope(self) -> Scope:
        return Scope(self.members, self.bounds, self.lineage)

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
        if self.members is None:
            return None
        if (dropped := contents.steps.dropped) is not self._dropped:
            self.members, self._dropped = contents.steps.undropped(self.members), dropped
        live = self.members[slice(*np.searchsorted(self.members, [contents.steps.start, contents.steps.stop]))]
        self.check_meaning(self.lineage, live[-1:])
        return live

    def ids(self) -> Any:
        with self.store.lock:
            steps = self.store.contents.steps
            if self.members is not None:
                return self.live_members(self.store.contents)
            every, count = range(steps.start, steps.stop), steps.count()
            return every if count == len(every) else steps.at(np.arange(count))

    def count(self) -> int:
        with self.store.lock:
            return self.store.contents.steps.count() if self.members is None else len(self.ids())

    def _assembler(self, options: dict[str, Any]) -> Transitions | Sequences:
        if (contents := self.store.readable()).schema is None:
            raise EmptyError(f"{contents.root} is empty. Add steps first, or refresh() a reader after their commit")
        kind = Sequences if "length" in options else Transitions
        if type(fields := options["fields"]) in (list, tuple) and _PLAIN.issuperset(map(type, fields)):
            options = {**options, "fields": _Names(fields)}
        if not _PLAIN.issuperset(map(type, options.values())):
            return kind(contents, contents.schema, **options)
        key = *options, *options.values()  # A training loop passes the same options again and again.
        known = contents.plans.get(key)
        if known is not None and known.schema is contents.schema:
            return known
        return contents.keep(key, kind(contents, contents.schema, **options))

    def draw(self, size: Any, beta: Any, replace: Any = True, recent: Any = None, **options: Any) -> Draft:
        """Takes every option of ``sample``, or of ``sample_sequences``."""
        return self.draw_with(self._assembler(options), size, beta, replace, recent)

    def plain(self) -> Transitions:
        """For ``draw_with``: transitions with no options, which it would take a tenth of a small draw to check."""
        known = (contents := self.store.contents).plans.get(Transitions)
        if known is not None and known.schema is contents.schema:
            return known
        return contents.keep(Transitions, self._assembler({"n_step": 1, "gamma": None, "history": 1, "fields": None}))

    def draw_with(self, assembler: Transitions | Sequences, size: Any, beta: Any, replace: Any, recent: Any) -> Draft:
        checks.fits_memory("batch_size", size := checks.whole("batch_size", size, 1), assembler.bytes_each)
        replace = replace is True or checks.flag("replace", replace)
        recent = None if recent is None else checked_recent(recent)
        sampler = sampler_for(contents := assembler.contents, beta, self.in_mix)
        with self.store.lock:
            self.store.readable()
            pool = assembler.pool(None if self.members is None else self.live_members(contents), self.bounds)
            pool = pool if pool.test is None else self._indexed(assembler, pool)
            pool = pool if recent is None else pool.newest(recent)
            ids, weights = sampler.draw(self.rng, pool, size, replace)
            draft = assembler.draft(pool, ids, self.rng)
        draft.weights = weights
        return draft

    def _indexed(self, assembler: Transitions | Sequences, pool: Pool) -> Pool:
        """Where few steps are known to pass, tries are looked up among those. The draw is the same either way."""
        eligible, index = partial(self._eligible, assembler, pool), self._indexes.get(assembler.test_key)
        if index is None or not index.is_cheap(pool.steps):
            return pool._replace(eligible=eligible)
        ids = eligible()
        return pool._replace(eligible=lambda: ids, test=partial(contains, ids))

    def _eligible(self, assembler: Transitions | Sequences, pool: Pool) -> np.ndarray:
        index = self._indexes.pop(assembler.test_key, None) or Eligible(*assembler.reach)
        self._indexes = dict([*self._indexes.items(), (assembler.test_key, index)][-_MOST_INDEXES:])
        return index.ids(pool)

    def draw_ahead(self, size: Any, **options: Any) -> Draft:
        """A draft that may be finished much later."""
        since, draft = self.store.recent_edits.serial, self.draw(size, **options)
        draft.is_stale = partial(self.store.recent_edits.touched, since, draft.ids)
        return draft

    def check_stored(self, contents: Contents, ids: np.ndarray) -> np.ndarray | None:
        """Needs the lock. Returns the live members."""
        self.store.readable()
        check_stored(contents.steps, members := self.live_members(contents), ids)
        self.check_meaning(self.lineage, ids)
        return members

    def get(self, ids: Any, **options: Any) -> Batch:
        """Takes every option of ``get``, or of ``get_sequences``."""
        if (array := as_ids(ids)).ndim > 1:
            raise ArgumentError(f"ids: got shape {array.shape}, expected one id or a flat list of them")
        if self.store.readable().schema is None:  # That an id names no step says more than that there are none.
            check_issued(self.store.contents.steps, array, 0)
        assembler, flat = self._assembler(options), array.reshape(-1)
        checks.fits_memory("ids", len(flat), assembler.bytes_each)
        with self.store.lock:
            pool = assembler.pool(self.check_stored(assembler.contents, flat), self.bounds)
            if pool.test is not None and len(flat) and not (passed := pool.test(flat)).all():
                raise assembler.refusal(int(flat[~passed][0]))
            draft = assembler.draft(pool, flat, self.rng)
        return draft.finish() if array.ndim else first_row(draft.finish())

    def epoch(self, size: int, drop_last: bool, recent: Any, **options: Any) -> Iterator[Batch]:
        assembler, recent = self._assembler(options), checked_recent(recent)
        with self.store.lock:
            pool = assembler.pool(self.live_members(assembler.contents), self.bounds).newest(recent)
            (count, ids_at), lineage = pool.frozen(), self.store.lineage
            checks.fits_memory("batch_size", min(size, count), assembler.bytes_each)
            order = shuffled(self.rng, count, size)

        def batches() -> Iterator[Batch]:
            for places in order:
                assembler, ids = self._assembler(options), ids_at(places)
                with self.store.lock:
                    pool = assembler.pool(self.check_stored(assembler.contents, ids[:0]), self.bounds)
                    ids = pool.keep(ids[pool.steps.are_live(ids) & (ids < pool.steps.stop)])
                    self.check_meaning(lineage, ids)
                    draft = assembler.draft(pool, ids, self.rng) if len(ids) >= (size if drop_last else 1) else None
                if draft is not None:
                    yield draft.finish()

        return batches()

    def sweep(self, leaf: Leaf, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a pass over the store: those of these steps that are still stored, and their values to compute with."""
        with self.store.lock:
            contents = self.store.readable()
            assert contents.schema is not None
            ids = ids[contents.steps.are_live(ids) & (ids < contents.steps.stop)]
            decode = contents.plan_read((contents.schema.by_path[leaf.path],), ids)
        return ids, bfloat16.widened(contents.note_scanned_bytes(decode())[0])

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

    def update(self, ids: np.ndarray, values: editing.Values) -> None:
        check_issued(self.store.contents.steps, ids, -1)
        editing.update(self.store, ids, values)

    def of_episodes(self, episodes: np.ndarray) -> StepReader:
        """A source of the steps that these episodes have now."""
        with self.store.lock:
            contents = self.store.readable()
            steps, within, found = contents.steps, self.live_members(contents), contents.steps.of_episodes(episodes)
            found = steps.undropped(found)
            members = found if within is None else found[contains(within, found)]
            seen = (episodes < steps.stop) & steps.are_live(episodes) if within is None else contains(members, episodes)
            begins = seen & (steps.column(EPISODE, episodes) == episodes)
            unsure = episodes[~begins & ((episodes >= steps.start) | (episodes < 0))]
            if unsure.size and (unknown := unsure[~np.isin(unsure, steps.column(EPISODE, members))]).size:
                raise IdError(f"episodes: got {unknown[0]}, which is not the id of one of episodes(). {IDS_ARE_MEANT}")
            bounds = found if self.bounds is None else found[contains(self.bounds, found)]
            bounds = members if len(bounds) == len(members) else bounds
            return StepReader(self.store, self.rng, Scope(members, bounds, self.store.lineage))

    def of_steps(self, ids: np.ndarray) -> StepReader:
        """A source that draws only these steps. Evicted and dropped ones, and -1, are skipped."""
        ids = sorted_copy(ids)
        with self.store.lock:
            steps = (contents := self.store.readable()).steps
            check_issued(steps, np.concatenate([ids[:1], ids[-1:]]), -1)
            members = steps.undropped(ids[ids.searchsorted(steps.start) :])
            self.check_stored(contents, members[-1:] if self.members is None else members)
            return StepReader(self.store, self.rng, Scope(members, self.bounds, self.store.lineage))
