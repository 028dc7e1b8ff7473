"""Random histories of adds, commits, reopenings and evictions, against the list model."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import mmreplay
from tests.model import KINDS, ListBuffer, World, assert_same, stack

ENVS = st.sampled_from([0, 0, 1, 2, 9])
ENDS = st.sampled_from([None] * 6 + ["terminated", "truncated"])


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name) / "store"
        self.buffer = self.reader = None

    @initialize(
        kind=st.sampled_from(sorted(KINDS)),
        capacity=st.sampled_from([1, 3, 7, 31, 64, 130]),
        next_obs=st.booleans(),
        wide=st.booleans(),
    )
    def create(self, kind, capacity, next_obs, wide):
        self.world, self.model = World(KINDS[kind], next_obs=next_obs, wide=wide), ListBuffer(capacity)
        self.open()
        self.reader, self.seen = mmreplay.open(self.path), range(0)

    def open(self):
        self.buffer = mmreplay.ReplayBuffer(self.path, self.model.capacity, **self.world.kind.settings)

    @rule(env=ENVS, end=ENDS, first=st.sampled_from([None] * 4 + [True, False]), silent_reset=st.booleans())
    def add(self, env, end, first, silent_reset):
        if silent_reset:
            self.world.reset(env)
        step = self.world.step(env, end)
        assert self.buffer.add(**step, env=env, first=first) == self.model.add(step, env, first)

    @rule(rounds=st.lists(st.lists(st.tuples(ENDS, st.booleans()), min_size=3, max_size=3), max_size=8))
    def add_batch(self, rounds):
        for outcomes in rounds:
            envs, where = [2, 0, 1], [kept for _, kept in outcomes]
            steps = [self.world.step(e if kept else 50, end) for e, (end, kept) in zip(envs, outcomes, strict=True)]
            expected = [self.model.add(s, e) if kept else -1 for s, e, kept in zip(steps, envs, where, strict=True)]
            assert self.buffer.add_batch(**stack(steps), envs=envs, where=where).tolist() == expected

    @rule(env=ENVS, count=st.integers(1, 70), end=ENDS)
    def extend(self, env, count, end):
        steps = [self.world.step(env, end if i == count // 2 else None) for i in range(count)]
        assert self.buffer.extend(**stack(steps), env=env).tolist() == [self.model.add(s, env) for s in steps]

    @rule(refresh=st.booleans())
    def commit(self, refresh):
        self.buffer.commit()
        assert mmreplay.verify(self.path) == []
        if refresh:
            self.reader.refresh()
            self.model.check(self.reader)
            self.seen = self.model.ids

    @rule(grow=st.sampled_from([0, 0, 5]), compact=st.sampled_from([None, None, None, "lz4", "zstd"]))
    def reopen(self, grow, compact):
        self.buffer.close()
        if compact:
            mmreplay.compact(self.path, codec=compact)
        self.model.restart()
        self.model.capacity += grow
        self.open()

    @invariant()
    def holds_the_list(self):
        self.model.check(self.buffer)
        assert self.reader.ids == self.seen
        if self.seen:
            assert_same(self.reader.get(self.seen), self.model.get(self.seen))
        if self.model.ids:
            batch = self.buffer.sample(5)
            assert np.isin(batch.ids, self.model.ids).all()
            assert_same(batch, self.model.get(batch.ids))

    def teardown(self):
        if self.buffer is not None:
            self.buffer.close()
        self.folder.cleanup()


@pytest.mark.filterwarnings("ignore::mmreplay.MMReplayWarning")
@pytest.mark.parametrize("examples", [40, pytest.param(600, marks=pytest.mark.soak)])
def test_any_history_matches_the_list(both_paths, tiny_chunks, no_fsync, examples):
    run_state_machine_as_test(Machine, settings=settings(max_examples=examples, stateful_step_count=25))
