"""Datasets that Minari itself wrote, and Minari reading ours."""

import json

import numpy as np
import pytest

import mmreplay
from mmreplay import trees
from tests.formats.samples import assert_holds, contents
from tests.model import KINDS, ListBuffer, World, assert_same, play

minari = pytest.importorskip("minari")
gym = pytest.importorskip("gymnasium")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


class Pixels(gym.Env):
    observation_space = gym.spaces.Dict(
        image=gym.spaces.Box(0, 255, (32, 32, 3), np.uint8), blank=gym.spaces.Box(0, 255, (32, 32), np.uint8)
    )
    action_space = gym.spaces.Box(-1, 1, (1,))

    def observe(self):
        return {"image": self.np_random.integers(0, 255, (32, 32, 3), np.uint8), "blank": np.zeros((32, 32), np.uint8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {"t": 0}

    def step(self, action):
        self.t += 1
        return self.observe(), self.t / 2, False, self.t == 3, {"t": self.t}


def as_dicts(value):
    if isinstance(value, tuple):
        return {f"_index_{index}": part for index, part in enumerate(value)}
    return value


def steps_of(dataset):
    """What Minari reads, as our fields."""
    parts = []
    for episode in dataset.iterate_episodes():
        obs = as_dicts(episode.observations)
        parts.append(
            {
                "obs": trees.apply(lambda value: value[:-1], obs),
                "action": episode.actions,
                "reward": episode.rewards,
                "next_obs": trees.apply(lambda value: value[1:], obs),
                "terminated": episode.terminations,
                "truncated": episode.truncations,
                **({"infos": trees.apply(lambda value: value[1:], episode.infos)} if episode.infos else {}),
            }
        )
    return trees.apply(lambda *values: np.concatenate(values), *parts), [len(part["reward"]) for part in parts]


def collect(env, seed):
    def stacked(values):
        if isinstance(values[0], tuple):
            return tuple(map(np.array, zip(*values, strict=True)))
        return trees.apply(lambda *parts: np.array(parts), *values)

    env.action_space.seed(seed)
    (obs, info), actions, outcomes = env.reset(seed=seed), [], []
    while not outcomes or not any(outcomes[-1][2:4]):
        actions.append(env.action_space.sample())
        outcomes.append(env.step(actions[-1]))
    observations, *rest, infos = map(list, zip(*outcomes, strict=True))
    return minari.data_collector.EpisodeBuffer(
        observations=stacked([obs, *observations]),
        actions=actions,
        infos=stacked([info, *infos]),
        **dict(zip(("rewards", "terminations", "truncations"), rest, strict=True)),
    )


@pytest.mark.parametrize(("name", "jpeg"), [("CartPole-v1", True), ("Blackjack-v1", True), ("", True), ("", False)])
def test_a_dataset_is_what_minari_reads_and_goes_back(tmp_path, path, name, jpeg):
    env = gym.make(name) if name else Pixels()
    spaces = {"env": env} if name else {"observation_space": env.observation_space, "action_space": env.action_space}
    played = [collect(env, seed) for seed in range(12)]
    expected, lengths = steps_of(minari.create_dataset_from_buffers("theirs-v0", played, jpeg_encoding=jpeg, **spaces))
    assert mmreplay.import_from(tmp_path / "theirs-v0", path).format == "minari"
    assert_holds(path, expected, lengths)
    assert mmreplay.inspect(path)["meta"]["dataset_id"] == "theirs-v0"
    mmreplay.export(path, tmp_path / "ours-v0", format="minari")
    assert_same(steps_of(minari.load_dataset("ours-v0"))[0], expected)


@pytest.mark.parametrize("kind", ["vector", "dict"])
def test_minari_loads_an_export(tmp_path, path, kind):
    with mmreplay.ReplayBuffer(path, 40, **KINDS[kind].settings) as buffer:
        play(buffer, ListBuffer(40), World(KINDS[kind], wide=True), 60, envs=2)
    mmreplay.export(path, tmp_path / "play-v3", format="minari")
    dataset, (expected, lengths) = minari.load_dataset("play-v3"), contents(path)
    expected["infos"] = {name: expected.pop(name) for name in ("mu", "latent")}
    assert_same(steps_of(dataset)[0], expected)
    assert (dataset.spec.version, dataset.total_steps, dataset.total_episodes) == (3, 40, len(lengths))
    assert dataset.observation_space.contains(trees.apply(lambda value: value[0], expected["obs"]))
    assert list(minari.list_local_datasets()) == ["play-v3"]


def test_the_arrow_form_is_named(tmp_path, path):
    (tmp_path / "set" / "data").mkdir(parents=True)
    (tmp_path / "set" / "data" / "metadata.json").write_text(json.dumps({"data_format": "arrow"}))
    with pytest.raises(mmreplay.ArgumentError, match="'arrow' form"):
        mmreplay.import_from(tmp_path / "set", path)
