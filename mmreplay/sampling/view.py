"""The read calls, which a buffer and its views share: each checks, then chooses ids, then assembles."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from mmreplay import checks, trees
from mmreplay.batch import Batch
from mmreplay.errors import ArgumentError, EmptyError, EvictedError, IdError
from mmreplay.index import priorities as priority
from mmreplay.sampling import episodes as episode
from mmreplay.sampling import hindsight as relabelling
from mmreplay.sampling import select
from mmreplay.sampling.history import History
from mmreplay.sampling.ids import as_ids, check_issued, check_stored, reseed_after_fork
from mmreplay.sampling.prefetch import Planned, Prefetcher
from mmreplay.sampling.reading import Deferred, Reading
from mmreplay.sampling.sequences import Sequences
from mmreplay.sampling.transitions import Transitions
from mmreplay.schema import Schema
from mmreplay.store.store import Store
from mmreplay.store.table import Table


def _without_batch_axis(batch: Batch) -> Batch:
    return Batch(trees.apply(itemgetter(0), batch._fields), trees.apply(itemgetter(0), batch._facts))


class View:
    """Some or all of a store's steps, with a generator of its own. Made by ``view``; every ReplayBuffer is one too."""

    def __init__(
        self, store: Store, rng: np.random.Generator, members: np.ndarray | None = None, owner: View | None = None
    ) -> None:
        self._store, self._rng, self._members = store, rng, members
        self._owner = owner  # The buffer closes its store once nothing refers to it.
        reseed_after_fork(self)

    def _live_members(self) -> np.ndarray | None:
        if self._members is None:
            return None
        steps = self._store.table.steps
        return self._members[slice(*np.searchsorted(self._members, [steps.start, steps.stop]))]

    def _stocked(self) -> tuple[Table, Schema]:
        table = self._store.readable()
        if table.schema is None:
            raise EmptyError(f"{table.root} is empty. Add steps first, or refresh() a reader once they are committed")
        return table, table.schema

    def __len__(self) -> int:
        with self._store.lock:
            return select.Pool(self._store.table.steps, self._live_members()).size()

    @property
    def ids(self) -> Any:
        """The ids of the stored steps: a range, or for a view of chosen episodes, a sorted array."""
        with self._store.lock:
            steps, members = self._store.table.steps, self._live_members()
            return range(steps.start, steps.stop) if members is None else members.copy()

    @property
    def capacity(self) -> int:
        """The most steps that the store keeps, over all environments."""
        return self._store.state.capacity

    def _choose(
        self, table: Table, pool: select.Pool, count: Any, replace: bool, beta: Any
    ) -> tuple[np.ndarray, select.Weights | None]:
        count, beta = checks.whole("batch_size", count, 1), checks.real("beta", beta, 0, 1)
        if table.priorities is None:
            return select.uniform(self._rng, pool, count, replace), None
        return select.prioritized(self._rng, pool, table.priorities, count, replace, beta)

    def _pool_for(self, table: Table, transitions: Transitions) -> select.Pool:
        if transitions.history is None:
            return select.Pool(table.steps, self._live_members())
        return select.Pool(
            table.steps, self._live_members(), 1, transitions.has_history, "steps whose history is stored"
        )

    def _plan_transitions(
        self, batch_size: Any, replace: Any = True, n_step: Any = 1, gamma: Any = None, history: Any = 1,
        beta: Any = 0.4, fields: Any = None, hindsight: Any = None,
    ) -> tuple[Batch, Reading]:  # fmt: skip
        table, schema = self._stocked()
        transitions = Transitions(table, schema, n_step, gamma, history, fields)
        if hindsight is not None:
            relabelling.check(schema, hindsight)
        ids, weights = self._choose(table, self._pool_for(table, transitions), batch_size, replace, beta)
        goals = None if hindsight is None else relabelling.choose(self._rng, table.steps, ids, hindsight)
        batch, reading = transitions.assemble(ids, goals)
        if weights is not None:
            batch._facts["weights"], batch._weight_scale = weights
        return batch, reading

    def _plan_sequences(
        self, batch_size: Any, length: Any, before: Any = 0, stride: Any = 1, pad: Any = "zero",
        cross_episodes: Any = False, beta: Any = 0.4, fields: Any = None,
    ) -> tuple[Batch, Reading]:  # fmt: skip
        (table, schema), members = self._stocked(), self._live_members()
        sequences = Sequences(table, schema, members, length, before, pad, cross_episodes, fields)
        pool = select.Pool(table.steps, members, checks.whole("stride", stride, 1), what="anchors on the stride")
        if pad is None:
            pool = pool._replace(test=sequences.is_full, what=f"full windows of {sequences.total} steps")
        anchors, weights = self._choose(table, pool, batch_size, True, beta)
        batch, reading = sequences.assemble(anchors)
        if weights is not None:
            batch._facts["weights"], batch._weight_scale = weights
        return batch, reading

    def sample(
        self,
        batch_size: int,
        *,
        replace: bool = True,
        n_step: int = 1,
        gamma: float | None = None,
        history: int | History = 1,
        beta: float = 0.4,
        fields: Any = None,
        hindsight: relabelling.Hindsight | None = None,
    ) -> Batch:
        """Draw transitions, shaped (batch_size, ...): by priority if the store has ``alpha``, else uniformly.

        With ``n_step``, the reward is the discounted sum over up to that many steps of the episode; the flags and
        ``next_obs`` come from the last step taken, and all else from the first. ``beta`` is the exponent of the
        importance weights. ``fields`` lists names, or tuples of keys, to read.
        Raises EmptyError if too few steps qualify.
        """
        with self._store.lock:
            batch, reading = self._plan_transitions(
                batch_size, replace, n_step, gamma, history, beta, fields, hindsight
            )
            reading.finish()
        return batch

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        before: int = 0,
        stride: int = 1,
        pad: str | None = "zero",
        cross_episodes: bool = False,
        beta: float = 0.4,
        fields: Any = None,
    ) -> Batch:
        """Draw windows of one environment's steps, shaped (batch_size, before + length, ...).

        Each starts ``before`` steps ahead of an anchor, a step at a multiple of ``stride`` in its episode, drawn as by
        ``sample``. Where it runs out of steps, ``pad`` fills in ``"zero"`` or the nearest step (``"edge"``); None draws
        only full windows. ``fields`` may also map names to slices of time.
        """
        with self._store.lock:
            batch, reading = self._plan_sequences(batch_size, length, before, stride, pad, cross_episodes, beta, fields)
            reading.finish()
        return batch

    def _get(self, ids: Any, assemble: Callable[[Table, Schema, np.ndarray], tuple[Batch, Reading]]) -> Batch:
        array = as_ids(ids)
        if array.ndim > 1:
            raise ArgumentError(f"ids: got shape {array.shape}, expected one id or a flat list of them")
        with self._store.lock:
            check_stored(self._store.readable().steps, self._live_members(), array)
            batch, reading = assemble(*self._stocked(), array.reshape(-1))
            reading.finish()
        return batch if array.ndim else _without_batch_axis(batch)

    def get(
        self, ids: Any, *, n_step: int = 1, gamma: float | None = None, history: int | History = 1, fields: Any = None
    ) -> Batch:
        """The transitions with these ids, as by ``sample``. One id gives no batch axis. Raises IdError."""

        def assemble(table: Table, schema: Schema, ids: np.ndarray) -> tuple[Batch, Reading]:
            transitions = Transitions(table, schema, n_step, gamma, history, fields)
            if transitions.history is not None and not (stored := transitions.has_history(ids)).all():
                raise EvictedError(f"ids: part of the history of step {ids[~stored][0]} has been evicted")
            return transitions.assemble(ids)

        return self._get(ids, assemble)

    def get_sequences(
        self,
        ids: Any,
        length: int,
        *,
        before: int = 0,
        pad: str | None = "zero",
        cross_episodes: bool = False,
        fields: Any = None,
    ) -> Batch:
        """The windows at these anchors, as by ``sample_sequences``. One id gives no batch axis."""

        def assemble(table: Table, schema: Schema, ids: np.ndarray) -> tuple[Batch, Reading]:
            return Sequences(table, schema, self._live_members(), length, before, pad, cross_episodes, fields).assemble(
                ids
            )

        return self._get(ids, assemble)

    def _priorities(self) -> priority.Priorities:
        priorities = self._store.readable().priorities
        if priorities is None:
            raise ArgumentError(f"{self._store.root} is not prioritized. Open it with ReplayBuffer(..., alpha=0.6)")
        return priorities

    def priorities(self, ids: Any) -> np.ndarray:
        """The raw priorities of these steps, as float64."""
        array = as_ids(ids)
        with self._store.lock:
            priorities = self._priorities()
            check_stored(self._store.table.steps, self._live_members(), array)
            return priorities.get(array)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set raw priorities: a step is drawn in proportion to ``priority ** alpha``, with no epsilon added.

        Evicted ids and -1 are skipped, and of two values for one id the later wins. If any is NaN, infinite or
        negative, none is changed.
        """
        array = as_ids(ids)
        values = priority.checked(priorities, array.shape)
        with self._store.lock:
            self._store.writable()
            current = self._priorities()
            check_issued(self._store.table.steps, array, -1)
            current.update(array.reshape(-1), values)

    def episodes(self) -> list[episode.Episode]:
        """The episodes with stored steps, in the order that they began. No frame is read."""
        with self._store.lock:
            return episode.listed(self._store.readable(), self._live_members(), self.get)

    def view(self, episodes: Iterable[episode.Episode | int] | None = None, *, seed: int | None = None) -> View:
        """A view with its own generator: of the steps that these episodes have now, or else of all that this sees."""
        rng, members = checks.generator(seed), self._members
        if episodes is not None:
            if not isinstance(episodes, Iterable):
                raise ArgumentError(f"episodes: got {episodes!r}, expected a list of episodes or of their ids")
            numbers = as_ids([item.id if isinstance(item, episode.Episode) else item for item in episodes])
            with self._store.lock:
                steps = self._store.readable().steps
                found = episode.steps_of(steps, numbers)
                members = found if members is None else found[select.contains(members, found)]
                unknown = np.setdiff1d(numbers, steps.column(episode.EPISODE, members))
                if (unknown := unknown[(unknown >= steps.start) | (unknown < 0)]).size:
                    raise IdError(f"episodes: got {unknown[0]}, which is not the id of one of episodes()")
        return View(self._store, rng, members, self)

    def epoch(
        self,
        batch_size: int,
        *,
        drop_last: bool = False,
        n_step: int = 1,
        gamma: float | None = None,
        history: int | History = 1,
        fields: Any = None,
    ) -> Iterator[Batch]:
        """One shuffled pass over the steps stored now, each exactly once. Any evicted meanwhile are left out."""
        size, options = checks.whole("batch_size", batch_size, 1), (n_step, gamma, history, fields)
        with self._store.lock:
            table, schema = self._stocked()
            order = self._pool_for(table, Transitions(table, schema, *options)).everything()
            self._rng.shuffle(order)

        def batches() -> Iterator[Batch]:
            for at in range(0, len(order), size):
                with self._store.lock:
                    table, schema = self._stocked()
                    transitions, ids = Transitions(table, schema, *options), order[at : at + size]
                    ids = self._pool_for(table, transitions).keep(
                        ids[(ids >= table.steps.start) & (ids < table.steps.stop)]
                    )
                    if len(ids) < (size if drop_last else 1):
                        continue
                    batch, reading = transitions.assemble(ids)
                    reading.finish()
                yield batch

        return batches()

    def _plan_ahead(self, batch_size: int, options: dict[str, Any]) -> tuple[Batch, Deferred]:
        plan: Any = self._plan_sequences if "length" in options else self._plan_transitions
        with self._store.lock:
            batch, reading = plan(batch_size, **options)
            return batch, Deferred(reading)

    def prefetch(self, batch_size: int, *, depth: int = 2, **options: Any) -> Prefetcher:
        """An endless iterator of batches, decoded up to ``depth`` ahead on a background thread.

        ``options`` are those of ``sample``, or of ``sample_sequences`` if ``length`` is among them. ``beta`` may be a
        function, which is called for each batch.
        """

        def plan(current: Callable[[], dict[str, Any]]) -> Planned:
            return [self._plan_ahead(batch_size, current())], itemgetter(0)

        return Prefetcher(partial(plan, prefetch_options(options)), depth)

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickles as a view of a reader, with a fresh seed."""
        return _view_of, (self._owner, self._members)


def _view_of(owner: View, members: np.ndarray | None) -> View:
    return View(owner._store, checks.generator(None), members, owner)


def prefetch_options(options: dict[str, Any]) -> Callable[[], dict[str, Any]]:
    """Check the names of the options, and return a function that gives their values for the next batch."""
    known = (View.sample_sequences if "length" in options else View.sample).__kwdefaults__ or {}
    for name in options:
        if name not in known and name != "length":
            raise ArgumentError(f"prefetch: got the option {name!r}, expected some of {', '.join(known)}")
    return lambda: {**options, "beta": options["beta"]()} if callable(options.get("beta")) else options
