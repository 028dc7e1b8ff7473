"""Sampling many stores as one."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mmreplay.batch import Batch
from mmreplay.errors import ArgumentError
from mmreplay.fields import priorities as priority
from mmreplay.runtime import interruptions
from mmreplay.sampling.ids import as_ids, check_issued
from mmreplay.sampling.prefetch import Planned, Prefetcher
from mmreplay.sampling.shares import MOST_STORES, Likeness, checked_shares, draw, drawable, join, locate
from mmreplay.sampling.step_reader import StepReader
from mmreplay.store import editing
from mmreplay.values import checks
from mmreplay.view import View, drawing_options, reader_of


class Mix:
    """Many stores sampled as one; see ``mmreplay.mix``. A batch has the steps of each store together, in order."""

    def __init__(self, stores: Sequence[View], shares: Any, seed: int | None) -> None:
        if not 0 < len(stores) <= MOST_STORES:
            raise ArgumentError(f"stores: got {len(stores):,}, expected from 1 to {MOST_STORES:,}")
        self._stores, self._shares = list(stores), checked_shares(shares, len(stores))
        self._rng = checks.generator(seed)
        self._sources = [reader_of(store.view(seed=int(self._rng.integers(2**63)))) for store in stores]
        for source in self._sources:
            source.in_mix = True
        self._likeness = Likeness()
        interruptions.watch(self, Mix._after_fork)

    def _after_fork(self) -> None:
        self._rng = checks.generator(None)

    def __len__(self) -> int:
        return sum(source.count() for source in self._sources)

    def _plan(self, batch_size: Any, options: dict[str, Any]) -> Planned:
        def start(pairs: list[tuple[int, int]]) -> list[Callable[[], Any]]:
            return [partial(self._sources[number].draw_ahead, count, **options) for number, count in pairs]

        sizes, replace = drawable([source.count() for source in self._sources], options), options.get("replace", True)
        held = [source.store.contents for source in self._sources]
        self._likeness.check([(os.fspath(c.root), c.schema) for c in held if c.schema is not None], options)
        numbers, drafts = draw(self._rng, batch_size, sizes, self._shares, checks.flag("replace", replace), start)
        return drafts, partial(join, numbers)

    def sample(self, batch_size: int, **options: Any) -> Batch:
        """Draw ``batch_size`` transitions over all the stores, with the ``options`` of ``ReplayBuffer.sample``."""
        drafts, joined = self._plan(batch_size, drawing_options(options)())
        return joined([draft.finish() for draft in drafts])

    def sample_sequences(self, batch_size: int, length: int, **options: Any) -> Batch:
        """Draw ``batch_size`` windows of ``length`` steps, with the ``options`` of a buffer's ``sample_sequences``."""
        return self.sample(batch_size, length=length, **options)

    def prefetch(self, batch_size: int, *, depth: int = 2, **options: Any) -> Prefetcher:
        """An endless iterator of batches. ``batch_size``, ``depth`` and ``options`` are as for a buffer's."""
        size, current = checks.whole("batch_size", batch_size, 1), drawing_options(options)
        return Prefetcher(lambda: self._plan(size, current()), depth)

    def locate(self, ids: Any) -> tuple[np.ndarray, np.ndarray]:
        """For each of a batch's ``ids``: its store's position in the mix, and its id there. Padding gives -1 and -1."""
        return locate(ids, len(self._sources))

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Send ``priorities`` to the stores of a batch's ``ids``. Stores without ``alpha`` are skipped."""
        numbers, local = self.locate(ids)
        values = priority.checked(priorities, numbers.shape).reshape(numbers.shape)
        prioritized = [(n, source) for n, source in enumerate(self._sources) if source.store.state.alpha is not None]
        if not prioritized:
            raise ArgumentError("no store in the mix is prioritized. Open them with ReplayBuffer(..., alpha=0.6)")
        updates = [(source, numbers == n) for n, source in prioritized if (numbers == n).any()]
        for source, mine in updates:
            source.store.writable()
            check_issued(source.store.contents.steps, local[mine], 0)
        for source, mine in updates:
            source.update_priorities(local[mine], values[mine])

    def update(self, ids: Any, values: Mapping[Any, Any]) -> None:
        """Send ``values`` to the stores of a batch's ``ids``, as a buffer's ``update`` takes them.

        If one store refuses them, none is changed. Each store commits on its own.
        """
        numbers, local = (array.reshape(-1) for array in self.locate(ids))
        shape, updates = as_ids(ids).shape, []
        for number in np.unique(numbers[numbers >= 0]).tolist():
            store, mine = self._sources[number].store, numbers == number
            rows = editing.conformed(store, values, shape)
            check_issued(store.contents.steps, local[mine], 0)
            updates.append((self._sources[number], local[mine], {path: value[mine] for path, value in rows.items()}))
        for source, steps, rows in updates:
            source.update(steps, rows)

    def refresh(self) -> None:
        """Move each reader on to its store's newest commit."""
        for source in self._sources:
            source.store.refresh()

    def view(self, *, seed: int | None = None) -> Mix:
        """The same mix with a generator of its own, which starts from ``seed``."""
        return Mix(self._stores, self._shares, seed)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mix, (self._stores, self._shares, None)


def readers_of(sampled: View | Mix) -> list[StepReader]:
    return sampled._sources if isinstance(sampled, Mix) else [reader_of(sampled)]
