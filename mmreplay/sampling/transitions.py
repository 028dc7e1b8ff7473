"""Assembling transitions: plain, over n steps, with history, and with hindsight goals."""

from functools import partial
from typing import Any

import numpy as np

from mmreplay.batch import Batch
from mmreplay.disk.reading import Reading
from mmreplay.errors import ArgumentError, EvictedError
from mmreplay.runtime.caching import cached_property
from mmreplay.sampling import history as past
from mmreplay.sampling.drafts import INDEX_BYTES, Draft, chosen, nester
from mmreplay.sampling.hindsight import Relabeller
from mmreplay.sampling.samplers import Pool
from mmreplay.store import Contents
from mmreplay.values import bfloat16, casting, checks
from mmreplay.values.schema import FLAGS, Leaf, Schema

_FROM_LAST_STEP = ("next_obs", *FLAGS)


class Transitions:
    """The checked options of one ``sample`` or ``get``."""

    def __init__(self, contents: Contents, schema: Schema, n_step: Any, gamma: Any, fields: Any, **more: Any) -> None:
        self.contents, self.schema, history, hindsight = contents, schema, more["history"], more.get("hindsight")
        self._n_step = checks.whole("n_step", n_step, 1, contents.commit.capacity)
        self._gamma = None if gamma is None else checks.real("gamma", gamma, 0, 1)
        self._history, self._leaves = past.checked(history), chosen(schema, fields)
        self._relabeller = None if hindsight is None else Relabeller(hindsight, contents, schema)
        if self._n_step > 1 and "reward" not in schema.fields:
            raise ArgumentError(f"n_step: got {n_step}, but the store has no reward to sum")
        if self._n_step > 1 and gamma is None:
            raise ArgumentError(f"n_step: got {n_step} without gamma. Pass gamma=, which has no default")
        self._nest = nester(schema, self._leaves)
        self.bytes_each = sum(leaf.nbytes for leaf in self._leaves) + INDEX_BYTES * self._n_step
        self._rewards, self._terminated = tuple(schema.under("reward")), schema.under("terminated")
        self._flags = [schema.by_path.get((name,)) for name in FLAGS]
        self._of_window = (*self._rewards, *filter(None, self._flags))
        wanted = [leaf for leaf in self._leaves if leaf.path[0] not in ("reward", "terminated")]
        self._firsts = tuple(leaf for leaf in wanted if leaf.path[0] not in _FROM_LAST_STEP)
        self._lasts = tuple(leaf for leaf in wanted if leaf.path[0] in _FROM_LAST_STEP)
        test = partial(past.is_stored, contents.steps, self._history.k) if self._history else None
        self.reach = self.test_key = self._history.k if self._history else 0, 0
        self._pool = Pool(contents.steps, None, 1, test, "steps whose history is stored" if test else "steps")

    @cached_property
    def _powers(self) -> np.ndarray:
        assert self._gamma is not None
        return self._gamma ** np.arange(self._n_step + 1)

    def pool(self, members: np.ndarray | None, bounds: np.ndarray | None) -> Pool:
        return self._pool if members is None else self._pool._replace(members=members)

    def refusal(self, step: int) -> Exception:
        return EvictedError(f"ids: part of the history of step {step} has been evicted")

    def _read(self, reading: Reading, leaves: tuple[Leaf, ...], ids: np.ndarray) -> dict[Leaf, np.ndarray]:
        values = {}
        if self._history and (observed := [leaf for leaf in leaves if leaf.path[0] in ("obs", "next_obs")]):
            values = past.read(self.contents, reading, self._history, observed, ids)
            leaves = tuple(leaf for leaf in leaves if leaf not in values)
        return values | dict(zip(leaves, self.contents.read(reading, leaves, ids), strict=True))

    def draft(self, pool: Pool, ids: np.ndarray, rng: np.random.Generator) -> Draft:
        contents, reading, facts = self.contents, self.contents.reading(), {"ids": ids}
        if self._n_step > 1 or self._history is not None or self._relabeller is not None:
            return self._draft_windows(reading, ids, rng)
        if self._gamma is not None:
            facts["discounts"] = ~contents.flag("terminated", ids) * np.float32(self._gamma)
        batch = Batch(self._nest(contents.read(reading, self._leaves, ids)), facts)
        return Draft(reading, lambda: batch, ids)

    def _draft_windows(self, reading: Reading, ids: np.ndarray, rng: np.random.Generator) -> Draft:
        """Each transition covers the steps of its window, up to the first that ends the episode."""
        contents, starts = self.contents, np.arange(0, len(ids) * self._n_step, self._n_step)
        window = contents.steps.walk(ids, self._n_step)
        found = dict(zip(self._of_window, contents.read(reading, self._of_window, window), strict=True))
        terminated, truncated = (found[leaf] if leaf else np.zeros(window.shape, bool) for leaf in self._flags)
        rewards = [found[leaf] for leaf in self._rewards]
        if (relabeller := self._relabeller) is not None:
            relabeller.plan(rng, reading, window)

        def steps_taken() -> tuple[np.ndarray, np.ndarray]:
            """Which steps of each window count, and the place of the last among those of all windows."""
            taken, ended = window >= 0, terminated | truncated
            ended[:, -1] = False
            if (ended.ravel()[:-1] & taken.ravel()[1:]).any():  # It is rare for an episode to go on after a flag.
                taken[:, 1:] &= ~np.logical_or.accumulate(ended, axis=1)[:, :-1]
            return taken, starts + np.einsum("bn->b", taken, dtype=np.int64) - 1

        # Where the caller's function decides which step is the last, each one is read, and the choice is made later.
        open_ended = relabeller is not None and relabeller.hindsight.terminated is not None
        taken = steps_taken()
        last = np.maximum(window, ids[:, None]).ravel() if open_ended else window.take(taken[1])
        values, ends = self._read(reading, self._firsts, ids), self._read(reading, self._lasts, last)

        def build() -> Batch:
            if relabeller is not None:
                relabeller.rescore(rewards[0], terminated)
            (included, places), facts = steps_taken() if open_ended else taken, {"ids": ids}
            values.update({leaf: value[places] if open_ended else value for leaf, value in ends.items()})
            values.update(dict.fromkeys(self._terminated, ended := terminated.take(places)))
            for leaf, reward in zip(self._rewards, rewards, strict=True):
                values[leaf] = reward[:, 0] if self._n_step == 1 else self._discounted_sum(reward, included)
            if self._gamma is not None:
                facts["discounts"] = ~ended * self._powers[1:].astype(np.float32).take(places - starts)
            if relabeller is not None:
                relabeller.put_goals(values, self._history)
            return Batch(self._nest([values[leaf] for leaf in self._leaves]), facts)

        return Draft(reading, build, window)

    def _discounted_sum(self, rewards: np.ndarray, taken: np.ndarray) -> np.ndarray:
        rewards[~taken] = 0
        total = np.einsum("bn...,n->b...", bfloat16.widened(rewards), self._powers[:-1])
        return total.astype(rewards.dtype if casting.is_float(rewards.dtype) else np.float64, order="C", copy=False)
