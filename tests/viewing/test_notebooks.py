"""Tables for pandas, and the summaries that a notebook shows."""

import html

import numpy as np
import pandas as pd

import mmreplay
from mmreplay.store import loading
from tests.viewing.conftest import MARKUP


def test_an_episode_as_a_table(arm):
    with mmreplay.open(arm) as buffer:
        table = buffer.episodes()[1].to_pandas()
    assert list(table) == ["obs/joints_0", "obs/joints_1", "action", "reward", "terminated", "task"]
    assert table.index.tolist() == table["obs/joints_0"].tolist() == list(range(12, 18))
    assert table["terminated"].tolist() == [False] * 5 + [True] and table["task"][12] == f"{MARKUP} 0"


def test_a_wide_field_is_one_column(path):
    with mmreplay.ReplayBuffer(path, 10) as buffer:
        buffer.extend(np.ones((2, 600)), np.arange(8).reshape(2, 2, 2))
        table = buffer.episodes()[0].to_pandas()
    assert table["obs"][1].shape == (600,) and table["action_1_0"].tolist() == [2, 6]


def test_a_table_of_episodes_does_not_reopen_the_store(arm, monkeypatch):
    with mmreplay.open(arm) as buffer:
        monkeypatch.delattr(loading, "plan_latest")
        table = pd.DataFrame(buffer.episodes())
    assert list(table) == ["id", "env", "offset", "total_reward", "terminated", "truncated", "ids"]
    assert table["total_reward"].tolist() == [12, -6, 40, 0]


def test_summaries(arm, tmp_path):
    with mmreplay.open(arm) as buffer:
        episode = buffer.episodes()[2]
        store, shown = buffer._repr_html_(), episode._repr_html_()
        assert ">20<" in buffer.view([episode])._repr_html_()
    assert "4, of 10.5 steps" in store and "best 40" in store and "(16, 32, 3)" in store
    assert shown.count('<img src="data:') == 12 and ">40<" in shown and "terminated" in shown
    for text in (store, shown):
        assert MARKUP not in text and html.escape(MARKUP) in text
    assert "closed" in buffer._repr_html_() and "data:" not in episode._repr_html_()
    with mmreplay.ReplayBuffer(tmp_path / "empty", 5) as empty:
        assert "0 of 5" in empty._repr_html_()
