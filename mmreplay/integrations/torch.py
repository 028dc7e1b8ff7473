"""Batches through a PyTorch DataLoader."""

# ruff: noqa: E402
from __future__ import annotations

import os
import time
from collections.abc import Iterator, MutableMapping
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

import mmreplay
from mmreplay.batch import Batch, facts_of, is_text
from mmreplay.errors import ArgumentError, EvictedError
from mmreplay.mixture import Mix, readers_of
from mmreplay.values import checks, trees
from mmreplay.view import View, drawing_options

checks.require("torch", "torch")

import torch
from torch.utils.data import IterableDataset, get_worker_info

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["ReplayDataset"]

_TRIES = 20


class _LoaderBatch(Batch, MutableMapping[str, Any]):
    """A DataLoader copies and updates a mutable mapping. Any other becomes a dict, without ids or weights."""

    __slots__ = ()

    def __setitem__(self, name: str, value: Any) -> None:
        self._fields[name] = value

    def __delitem__(self, name: str) -> None:
        del self._fields[name]

    def __copy__(self) -> Self:
        return type(self)(dict(self._fields), dict(self._facts))

    def pin_memory(self) -> Self:
        def pin(value: Any) -> Any:
            return value if is_text(value) else value.pin_memory()

        return type(self)(*(trees.apply(pin, tree) for tree in (self._fields, self._facts)))


def _catch_up(source: View | Mix) -> None:
    for reader in readers_of(source):
        reader.store.catch_up()


class ReplayDataset(IterableDataset):
    """Random batches of tensors, for ``DataLoader(dataset, batch_size=None, num_workers=...)``.

    Each pass of each worker, on each distributed rank, has a generator of its own, seeded from PyTorch's.

    Args:
        source: A buffer, a view, a mix, or the path of a store.
        batch_size: The steps, or windows, in each batch.
        batches: The length of a pass, over all workers. By default it is endless.
        refresh_interval: Seconds after which a reader moves on to the newest commit, or None for never.
        options: Those of ``sample``, or of ``sample_sequences`` if ``length`` is among them.
    """

    def __init__(
        self,
        source: View | Mix | str | os.PathLike[str],
        batch_size: int,
        *,
        batches: int | None = None,
        refresh_interval: float | None = 1.0,
        **options: Any,
    ) -> None:
        if not isinstance(source, View | Mix | str | os.PathLike):
            raise ArgumentError(f"source: got {type(source).__name__}, expected a buffer, a view, a mix or a path")
        drawing_options(options)
        if "beta" in options:  # A schedule would run apart in each worker.
            checks.real("beta", options["beta"], 0, 1)
        self._batch_size, self._options = checks.whole("batch_size", batch_size, 1), options
        self._batches = None if batches is None else checks.whole("batches", batches, 1)
        self._interval = None if refresh_interval is None else checks.real("refresh_interval", refresh_interval, 0, 1e6)
        self._source = source if isinstance(source, View | Mix) else mmreplay.open(source)
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._rank = torch.distributed.get_rank() if distributed else 0

    def __len__(self) -> int:
        if self._batches is None:
            raise TypeError("this dataset is endless. Pass batches= to give it a length")  # What list() expects.
        return self._batches

    def _draw(self, source: View | Mix) -> Batch:
        sample: Any = source.sample_sequences if "length" in self._options else source.sample
        for _ in range(0 if self._interval is None else _TRIES):
            try:
                return sample(self._batch_size, **self._options)
            except EvictedError:  # The writer has deleted files of the commit that this reader is at.
                _catch_up(source)
        return sample(self._batch_size, **self._options)

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        number, workers = (0, 1) if worker is None else (worker.id, worker.num_workers)
        entropy = [int(torch.randint(2**62, ())), number, self._rank]
        source = self._source.view(seed=int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0]))
        due = time.monotonic()
        for _ in count() if self._batches is None else range(number, self._batches, workers):
            if self._interval is not None and time.monotonic() >= due:
                _catch_up(source)
                due = time.monotonic() + self._interval
            batch = self._draw(source).to_torch()
            yield _LoaderBatch(dict(batch), facts_of(batch))
