"""Datasets that Minari itself wrote, and Minari reading ours."""

import dataclasses
import json

import h5py
import numpy as np
import pytest

import mmreplay
from mmreplay.values import trees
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
        obs = trees.apply(np.asarray, as_dicts(episode.observations))
        parts.append(
            {
                "obs": trees.apply(lambda value: value[:-1], obs),
                "action": np.asarray(episode.actions),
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
        return trees.apply(lambda *parts: list(parts) if isinstance(parts[0], str) else np.array(parts), *values)

    env.action_space.seed(seed)
    (obs, info), actions, outcomes = env.reset(seed=seed), [], []
    while not outcomes or not any(outcomes[-1][2:4]):
        actions.append(env.action_space.sample())
        outcomes.append(env.step(actions[-1]))
    observations, *rest, infos = map(list, zip(*outcomes, strict=True))
    return minari.data_collector.EpisodeBuffer(
        observations=stacked([obs, *observations]),
        actions=actions,
        infos=trees.apply(lambda *parts: list(parts), info, *infos),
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


class Talking(gym.Env):
    observation_space = gym.spaces.Dict(
        mission=gym.spaces.Text(8), grid=gym.spaces.Box(-2, 2, (2, 3)), code=gym.spaces.MultiDiscrete([3, 4])
    )
    action_space = gym.spaces.Text(4)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {"t": 0}

    def step(self, action):
        self.t += 1
        return self.observation_space.sample(), 1.0, self.t == 4, False, {"t": self.t}


def as_arrays(steps):
    return trees.apply(lambda value: value.astype(object) if value.dtype.kind == "U" else value, steps)


@pytest.mark.parametrize("form", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("env", [Pixels(), Talking(), gym.make("Blackjack-v1")], ids=["images", "text", "tuple"])
def test_every_form_with_images_text_and_tuples(tmp_path, path, form, env):
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    played = [dataclasses.replace(collect(env, seed), seed=seed) for seed in range(11)]
    dataset = minari.create_dataset_from_buffers("theirs-v0", played, data_format=form, **spaces)
    expected, lengths = steps_of(dataset)
    assert mmreplay.import_from(tmp_path / "theirs-v0", path).notes == []
    assert_holds(path, as_arrays(expected), lengths)
    with mmreplay.open(path) as buffer:
        assert [episode.labels for episode in buffer.episodes()] == [{"seed": seed} for seed in range(11)]
    mmreplay.export(path, tmp_path / "ours-v0", format="minari")
    ours = minari.load_dataset("ours-v0")
    assert (ours.observation_space, ours.action_space) == (env.observation_space, env.action_space)
    assert_same(as_arrays(steps_of(ours)[0]), as_arrays(expected))
    assert ours.minari_version == ("0.5.4" if isinstance(env, Pixels) else "0.5.0")


def test_an_export_keeps_the_environment_and_scores_and_is_listed_in_a_namespace(tmp_path, path):
    env = gym.make("Pendulum-v1", max_episode_steps=5)
    scores = {"ref_min_score": -10.0, "ref_max_score": 0.0}
    minari.create_dataset_from_buffers("theirs-v0", [collect(env, 0)], env=env, **scores)
    mmreplay.import_from(tmp_path / "theirs-v0", path)
    mmreplay.export(path, tmp_path / "lab" / "swing" / "ours-v2", format="minari")
    ours = minari.load_dataset("lab/swing/ours-v2")
    assert ours.action_space == gym.spaces.Box(-2, 2, (1,)) and ours.recover_environment().spec.id == "Pendulum-v1"
    assert minari.get_normalized_score(ours, np.array([-5.0])) == 0.5
    assert "lab/swing/ours-v2" in minari.list_local_datasets()


def write_episodes(folder, episodes):
    (folder / "data").mkdir(parents=True)
    with h5py.File(folder / "data" / "main_data.hdf5", "w") as file:
        for number, (rows, steps, rewards) in enumerate(episodes):
            t = 100.0 * number + np.arange(10)
            arrays = {"observations": t[:rows], "actions": t[:steps], "rewards": t[:rewards], "infos/t": t[:rows]}
            flags = {"terminations": np.arange(steps) == steps - 1, "truncations": np.zeros(steps, bool)}
            file.create_group(f"episode_{number}").update(arrays | flags)


def test_an_episode_without_its_final_observation_loses_its_last_step(tmp_path, path):
    write_episodes(tmp_path / "set", [(6, 5, 5), (5, 5, 5), (1, 1, 1)])
    notes = mmreplay.import_from(tmp_path / "set", path).notes
    t, rows = np.array([0.0, 1, 2, 3, 4, 100, 101, 102, 103]), np.arange(9)
    expected = {"obs": t, "action": t, "reward": t, "next_obs": t + 1, "infos": {"t": t + 1}}
    assert_holds(path, expected | {"terminated": rows == 4, "truncated": rows == 8}, (5, 4))
    assert "Skipped 1 episode" in notes[0] and "last step of 1 episode" in notes[1] and "episode_1" in notes[1]


@pytest.mark.parametrize("lengths", [(6, 5, 6), (6, 6, 5), (7, 5, 5), (4, 5, 5)])
def test_other_lengths_are_never_aligned(tmp_path, path, lengths):
    write_episodes(tmp_path / "set", [(6, 5, 5), lengths])
    with pytest.raises(mmreplay.FieldError, match=r"episode_1: \w+ has shape"):
        mmreplay.import_from(tmp_path / "set", path)


def test_an_unknown_form_is_named(tmp_path, path):
    (tmp_path / "set" / "data").mkdir(parents=True)
    (tmp_path / "set" / "data" / "metadata.json").write_text(json.dumps({"data_format": "lance"}))
    with pytest.raises(mmreplay.ArgumentError, match="'lance' form"):
        mmreplay.import_from(tmp_path / "set", path)
