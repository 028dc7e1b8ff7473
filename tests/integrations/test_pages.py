"""The code in the integrations' pages runs. That of actors.md needs a cluster, and is run by test_ray.py."""

import re

import pytest

import mmreplay
from mmreplay.integrations.sb3 import ReplayBuffer
from tests.snippets import DOCS, run_page

pytestmark = pytest.mark.usefixtures("no_fsync")


@pytest.mark.parametrize(
    ("page", "store", "steps"),
    [
        ("integrations.md", "runs/masked", 3),
        ("sb3.md", "runs/dqn/at_replay_buffer_100_steps.snapshot", 99),
        ("torchrl.md", "runs/torchrl", 100),
    ],
)
def test_a_page(tmp_path, monkeypatch, page, store, steps):
    monkeypatch.chdir(tmp_path)
    run_page(page)
    assert len(mmreplay.open(store)) == steps


def test_the_recording_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("recording.md")
    assert {episode.env for episode in mmreplay.open("runs/random").episodes()} == {0, 1, 2, 3}


def test_the_recipe_for_rl_zoo(tmp_path, monkeypatch):
    """rl-zoo passes each of these strings to eval, and the results to every model that it makes."""
    from stable_baselines3 import SAC

    monkeypatch.chdir(tmp_path)
    strings = re.findall(r'^  (replay_buffer_\w+): "(.*)"$', (DOCS / "sb3.md").read_text(), re.MULTILINE)
    options = {name: eval(text, {}) for name, text in strings}
    for _ in range(2):
        buffer = SAC("MlpPolicy", "Pendulum-v1", **options).learn(3).replay_buffer
        assert type(buffer) is ReplayBuffer and buffer.size() == 3
