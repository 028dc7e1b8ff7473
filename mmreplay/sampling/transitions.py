"""Assembling transitions: plain, over n steps, with history, and with hindsight goals."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from mmreplay import checks
from mmreplay.batch import Batch
from mmreplay.errors import ArgumentError
from mmreplay.sampling import hindsight, history
from mmreplay.sampling.reading import Reading, chosen, nested, read_now
from mmreplay.schema import FLAGS, Leaf, Schema
from mmreplay.store.table import Table

_FROM_LAST_STEP = ("next_obs", *FLAGS)


class Transitions:
    """The checked options of one ``sample`` or ``get``."""

    __slots__ = ("_gamma", "_leaves", "_n_step", "_schema", "_table", "history")

    def __init__(self, table: Table, schema: Schema, n_step: Any, gamma: Any, past: Any, fields: Any) -> None:
        self._table, self._schema = table, schema
        self._n_step = checks.whole("n_step", n_step, 1, table.commit.capacity)
        self._gamma = None if gamma is None else checks.real("gamma", gamma, 0, 1)
        self.history = history.checked(past)
        self._leaves = chosen(schema, fields)
        if self._n_step > 1 and "reward" not in schema.fields:
            raise ArgumentError(f"n_step: got {n_step}, but the store has no reward to sum")
        if self._n_step > 1 and gamma is None:
            raise ArgumentError(f"n_step: got {n_step} without gamma. Pass gamma=, which has no default")

    def has_history(self, ids: np.ndarray) -> np.ndarray:
        assert self.history is not None
        return history.is_stored(self._table.steps, ids, self.history.k)

    def _flag(self, name: str, ids: np.ndarray) -> np.ndarray:
        leaf = self._schema.by_path.get((name,))
        return self._table.steps.column(leaf.column, ids) if leaf else np.zeros(ids.shape, bool)

    def assemble(self, ids: np.ndarray, goals: hindsight.Goals | None = None) -> tuple[Batch, Reading]:
        reading, facts = Reading(self._table, len(ids)), {"ids": ids}
        if self._n_step == 1 and self.history is None and goals is None:
            if self._gamma is not None:
                facts["discounts"] = ~self._flag("terminated", ids) * np.float32(self._gamma)
            return Batch(nested(self._schema, self._leaves, reading.leaves(self._leaves, ids)), facts), reading

        last, values, new_goals = self._look_ahead(ids, goals, facts)
        for at_end, where in ((False, ids), (True, last)):
            leaves = [
                leaf for leaf in self._leaves if (leaf.path[0] in _FROM_LAST_STEP) == at_end and leaf not in values
            ]
            observed = [leaf for leaf in leaves if leaf.path[0] in ("obs", "next_obs")]
            if self.history is not None and observed:
                paths = history.past(self._table.steps, where, self.history.k)
                values.update({leaf: history.read(reading, self.history, leaf, paths) for leaf in observed})
            rest = tuple(leaf for leaf in leaves if leaf not in values)
            values.update(zip(rest, reading.leaves(rest, where), strict=True))
        if goals is not None:
            for leaf in self._leaves:
                if leaf.path in (("obs", goals.hindsight.desired), ("next_obs", goals.hindsight.desired)):
                    reading.afterwards(partial(self._set_goals, leaf, values[leaf], goals.rows, new_goals))
        return Batch(nested(self._schema, self._leaves, [values[leaf] for leaf in self._leaves]), facts), reading

    def _look_ahead(
        self, ids: np.ndarray, goals: hindsight.Goals | None, facts: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, dict[Leaf, np.ndarray], Any]:
        """The last step of each transition, the values that depend on all of its steps, and any new goals."""
        schema, rows = self._schema, np.arange(len(ids))
        window = self._table.steps.walk(ids, self._n_step)
        leaves = tuple(schema.under("reward"))
        rewards = read_now(self._table, leaves, window, padded=True)
        terminated, new_goals = self._flag("terminated", window), None
        if goals is not None:
            new_goals = hindsight.relabel(self._table, schema, goals, window, rewards[0], terminated)
        taken = window >= 0
        taken[:, 1:] &= ~np.logical_or.accumulate(terminated | self._flag("truncated", window), axis=1)[:, :-1]
        count = taken.sum(axis=1)
        terminated = terminated[rows, count - 1]
        values = dict.fromkeys(schema.under("terminated"), terminated)
        if self._gamma is not None:
            facts["discounts"] = (~terminated * self._gamma**count).astype(np.float32)
        for leaf, reward in zip(leaves, rewards, strict=True):
            values[leaf] = reward[:, 0] if self._n_step == 1 else self._discounted_sum(reward, taken)
        return window[rows, count - 1], values, new_goals

    def _discounted_sum(self, rewards: np.ndarray, taken: np.ndarray) -> np.ndarray:
        assert self._gamma is not None
        rewards[~taken] = 0
        total = np.einsum("bn...,n->b...", rewards, self._gamma ** np.arange(self._n_step))
        return total.astype(rewards.dtype if rewards.dtype.kind in "fc" else np.float64, order="C", copy=False)

    def _set_goals(self, leaf: Leaf, out: np.ndarray, rows: np.ndarray, goals: np.ndarray) -> None:
        if self.history is not None:
            stacked = out[rows]
            history.arrange(self.history, leaf, goals[:, None], stacked)
            goals = stacked
        out[rows] = goals
