import pickle

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import (
    Composite,
    LazyTensorStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl.envs import GymEnv, SerialEnv, StepCounter, TransformedEnv

import mmreplay
from mmreplay.disk.reading import Reading
from mmreplay.integrations.torchrl import Storage
from tests.model import ATARI, VECTOR, World, assert_same, stack

pytestmark = [
    pytest.mark.usefixtures("no_fsync", "segment_trees"),
    pytest.mark.filterwarnings("ignore:SliceSampler ret"),
]

SAMPLERS = {
    "random": RandomSampler,
    "without replacement": SamplerWithoutReplacement,
    "prioritized": lambda: PrioritizedSampler(50, 0.7, 0.5),
    "slices by id": lambda: SliceSampler(slice_len=4, traj_key=("collector", "traj_ids")),
    "slices by flag": lambda: SliceSampler(slice_len=4, end_key=("next", "done")),
    "slices by default": lambda: SliceSampler(num_slices=2, cache_values=True),
    "slices without replacement": lambda: SliceSamplerWithoutReplacement(slice_len=4),
    "prioritized slices": lambda: PrioritizedSliceSampler(50, 0.7, 0.5, slice_len=4),
}


def steps(start, stop):
    """Episodes of six steps, as a collector gives them."""
    ids = torch.arange(start, stop)

    def observed(ahead):
        pixels = np.array([ATARI.observe(0, i // 6, i % 6 + ahead) for i in range(start, stop)])
        return {"pixels": torch.from_numpy(pixels), "robot": {"joints": (ids + ahead)[:, None] / 4}}

    done, odd = (ids % 6 == 5)[:, None], (ids // 6 % 2 == 1)[:, None]
    after = {"reward": ids[:, None] / 2, "done": done, "terminated": done & odd, "truncated": done & ~odd}
    data = {"action": ids % 3, "done": done & False, "collector": {"traj_ids": ids // 6}}
    return TensorDict({**data, **observed(0), "next": {**after, **observed(1)}}, [len(ids)])


def storage(path, size=50):
    return Storage(path, size, frame_stack={"pixels": 4})


def replay(store, sampler="random"):
    generator = torch.Generator().manual_seed(0)
    return TensorDictReplayBuffer(storage=store, sampler=SAMPLERS[sampler](), batch_size=8, generator=generator)


def assert_equal(ours, theirs):
    assert ours.batch_size == theirs.batch_size
    assert_same(ours.to_dict(), theirs.to_dict())


def assert_same_samples(ours, theirs):
    for _ in range(3):
        both = ours.sample(), theirs.sample()
        assert_equal(*both)
        for buffer, sample in zip((ours, theirs), both, strict=True):
            buffer.update_tensordict_priority(sample.set("td_error", sample["next", "reward"][:, 0] + 1))


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_same_samples_as_torchrls_storage(path, sampler):
    ours, theirs = replay(storage(path), sampler), replay(LazyTensorStorage(50), sampler)
    for start, stop in [(0, 20), (20, 49), (50, 75), (76, 120)]:
        for buffer in (ours, theirs):
            buffer.extend(steps(start, stop))
            if stop in (49, 75):
                buffer.add(steps(stop, stop + 1)[0])
        assert_same_samples(ours, theirs)
    for index in (3, -1, slice(None), slice(2, 20, 3), [4, 1], torch.arange(50) % 7 == 0, torch.tensor([[1, 2]])):
        assert_equal(ours[index], theirs[index])
    assert torch.equal(ours["next", "reward"], theirs["next", "reward"])
    assert 49 in ours.storage and 50 not in ours.storage


@pytest.mark.parametrize("sampler", ["slices by id", "slices by flag", "slices by default", "prioritized slices"])
def test_slice_samplers_decode_only_the_batch(path, sampler, monkeypatch):
    buffer, decoded, fill = replay(storage(path), sampler), {}, Reading.fill

    def watched(reading, heap, refs, *rest):
        decoded[reading, heap] = len(refs)
        return fill(reading, heap, refs, *rest)

    buffer.extend(steps(0, 48))
    monkeypatch.setattr(Reading, "fill", watched)
    buffer.sample()
    assert [n for n in decoded.values() if n > 1] == [8, 8]  # pixels and joints; one step is read to learn the keys


@pytest.mark.parametrize("before", [20, 50, 70])
@pytest.mark.parametrize("sampler", ["random", "prioritized", "slices by flag"])
def test_resumes_with_no_checkpoint(path, before, sampler):
    first, theirs = replay(storage(path), sampler), replay(LazyTensorStorage(50), sampler)
    for buffer in (first, theirs):
        buffer.extend(steps(0, 20))
        if before > 20:
            buffer.extend(steps(20, before))
    first.storage.buffer.close()
    ours = replay(storage(path), sampler)
    assert (len(ours), ours.write_count) == (len(theirs), before)
    assert_same_samples(ours, theirs)
    for buffer in (ours, theirs):
        buffer.extend(steps(before, before + 9))
    assert_equal(ours[:], theirs[:])


def test_the_prioritized_buffer_class_resumes(path):
    for start in (0, 12):
        buffer = TensorDictPrioritizedReplayBuffer(alpha=0.7, beta=0.5, storage=storage(path), batch_size=500)
        buffer.extend(steps(start, start + 12))
        np.random.seed(0)
        assert buffer.sample()["index"].unique().tolist() == list(range(start + 12))
        buffer.storage.buffer.close()


def test_growing_after_a_wrap_and_emptying(path):
    def rewards(buffer):
        return (buffer["next", "reward"][:, 0] * 2).tolist()

    for size, start, stop, expected in [(10, 0, 13, [10, 11, 12, *range(3, 10)]), (14, 13, 18, [17, *range(4, 17)])]:
        buffer = ReplayBuffer(storage=storage(path, size))
        buffer.extend(list(steps(start, stop)))
        assert rewards(buffer) == expected
        buffer.storage.buffer.close()
    buffer = ReplayBuffer(storage=storage(path, 14))
    assert rewards(buffer) == expected
    buffer.empty()
    buffer.extend(steps(18, 20))
    buffer.storage.buffer.commit(meta={"epoch": 1})
    buffer.storage.buffer.close()
    assert rewards(ReplayBuffer(storage=storage(path, 14))) == [18, 19]


@pytest.mark.parametrize("target", ["store", "elsewhere"])
def test_dumps_and_loads(path, tmp_path, target):
    first, theirs = replay(storage(path), "prioritized"), replay(LazyTensorStorage(50), "prioritized")
    for start in (0, 30):
        for buffer in (first, theirs):
            buffer.extend(steps(start, start + 30))
        assert_same_samples(first, theirs)
        first.dumps(tmp_path / "checkpoint")
    assert len(list((tmp_path / "checkpoint" / "storage").iterdir())) == 2
    first.extend(steps(60, 100))
    first.storage.buffer.close()
    ours = replay(storage(tmp_path / target), "prioritized")
    ours.loads(tmp_path / "checkpoint")
    for buffer in (ours, theirs):
        buffer.extend(steps(60, 70))
    assert_same_samples(ours, theirs)

    with pytest.raises(mmreplay.ArgumentError, match="saved with 50"):
        storage(tmp_path / "larger", 60).loads(tmp_path / "checkpoint" / "storage")
    with pytest.raises(mmreplay.StoreNotFoundError):
        ours.storage.loads(tmp_path / "nothing")
    assert_same_samples(ours, theirs)


def test_state_dict_and_pickle(path):
    buffer = replay(storage(path))
    buffer.extend(steps(0, 12))
    state, copy = buffer.state_dict(), pickle.loads(pickle.dumps(buffer))
    assert_equal(copy[:], buffer[:])
    with pytest.raises(mmreplay.StateError, match="reading"):
        copy.extend(steps(12, 13))
    first = buffer.sample()
    buffer.load_state_dict(state)
    assert_equal(buffer.sample(), first)
    buffer.extend(steps(12, 13))
    with pytest.raises(mmreplay.StateError, match="dumps and loads"):
        buffer.load_state_dict(state)


def test_a_collectors_batches(path):
    torch.manual_seed(0)
    env = TransformedEnv(SerialEnv(3, lambda: GymEnv("CartPole-v1")), StepCounter(15))
    env.set_seed(0)
    ours, theirs = replay(Storage(path, 500)), replay(LazyTensorStorage(500))
    for data in Collector(env, frames_per_batch=24, total_frames=240):
        for buffer in (ours, theirs):
            buffer.extend(data.reshape(-1))
    assert_equal(ours[:], theirs[:])
    for episode in ours.storage.buffer.episodes():
        assert len(set(episode.read()["tensordict"]["collector"]["traj_ids"])) == 1


@pytest.mark.parametrize("extend_buffer", [False, True])
def test_a_policys_keys_arrive_after_the_warm_up(path, extend_buffer):
    env = GymEnv("Pendulum-v1")
    policy = TensorDictModule(lambda obs: (obs[..., :1], obs * 2), ["observation"], ["action", "hidden"])
    policy.spec = Composite(action=env.action_spec)
    ours = replay(Storage(path, 50))
    frames = {"frames_per_batch": 4, "init_random_frames": 4, "total_frames": 12}
    for _ in Collector(env, policy, replay_buffer=ours, extend_buffer=extend_buffer, **frames):
        pass
    assert len(ours) == 12 and not ours[:4]["hidden"].any()
    assert torch.equal(ours[4:]["hidden"], ours[4:]["observation"] * 2)


def test_keys_that_come_late_may_be_left_out_again(path):
    def with_memory(start, stop):
        data = steps(start, stop)
        data["memory"], data["next", "memory"] = torch.ones(len(data), 9000), torch.full((len(data), 9000), 2.0)
        return data

    ours = replay(storage(path))
    ours.extend(steps(0, 3))
    with pytest.raises(mmreplay.FieldError, match="action is missing"):
        ours.extend(with_memory(3, 5).exclude("action"))
    assert "memory" not in ours[0]
    ours.extend(with_memory(3, 5))
    ours.extend(with_memory(5, 6))
    ours.storage.buffer.close()
    ours = replay(storage(path))
    ours.extend(steps(6, 8))  # as in the warm-up of a run that resumes
    assert ours[:]["memory"][:, -1].tolist() == [0, 0, 0, 1, 1, 1, 0, 0]
    assert ours[:]["next", "memory"][:, 0].tolist() == [0, 0, 0, 2, 2, 2, 0, 0]
    assert_equal(ours[:].to_tensordict().exclude("memory", ("next", "memory"), "index"), steps(0, 8))


def numbered(*episodes):
    """As TD-MPC2 keeps its steps: with nothing under "next", and the number of each one's episode."""
    count = len(episodes)
    data = {"obs": torch.rand(count, 5), "action": torch.rand(count, 2), "reward": torch.rand(count)}
    return TensorDict({**data, "episode": torch.tensor(episodes)}, [count])


@pytest.mark.parametrize("key", ["episode", ("collector", "traj_ids")])
def test_episodes_that_a_key_marks(path, key):
    def opened():
        return ReplayBuffer(storage=Storage(path, 50, episode_key=key))

    def marked(*episodes):
        return numbered(*episodes).rename_key_("episode", key)

    ours = opened()
    ours.extend(marked(0, 0, 0))
    ours.extend(marked(1, 1, 2, 2))
    ours.extend(marked(2, 3))
    with pytest.raises(mmreplay.FieldError, match="episode_key: the steps have no"):
        ours.extend(marked(3).exclude(key))
    with pytest.raises(mmreplay.FieldError, match="action is missing"):
        ours.extend(marked(4).exclude("action"))
    ours.add(marked(3)[0])
    ours.empty()
    ours.extend(marked(3, 3, 3, 3))
    ours.storage.buffer.close()
    ours = opened()
    ours.extend(marked(3))  # A new run counts its episodes anew.
    assert [len(episode) for episode in ours.storage.buffer.episodes()] == [3, 2, 3, 2, 4, 1]
    with pytest.raises(mmreplay.ArgumentError, match="episode_key: got 0"):
        Storage(path, 50, episode_key=0)


def test_data_that_is_not_steps(path):
    data = TensorDict({"image": torch.rand(5, 3, 3), "label": torch.arange(5), "reward": torch.ones(5)}, [5])
    buffer = ReplayBuffer(storage=Storage(path, 10))
    buffer.extend(data)
    assert_equal(buffer[:], data)


def test_samples_any_store(path):
    world = World(VECTOR, wide=True)
    added = [world.step(0, end) for end in (None, "truncated", "terminated")]
    with mmreplay.ReplayBuffer(path, 10) as buffer:
        for step in added:
            buffer.add(**step)
    data, truth = ReplayBuffer(storage=Storage(path, 10))[:], stack(added)
    assert_same({"obs": data["next", "observation"]}, {"obs": truth["next_obs"]})
    assert data["next", "done"].tolist() == [[False], [True], [True]]
    assert data["next", "reward"].shape == (3, 1) and data["mu"].tolist() == truth["extras"]["mu"].tolist()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda rb: rb.extend(steps(0, 3).exclude("action")), mmreplay.FieldError, "action is missing"),
        (lambda rb: rb.extend(steps(0, 6).reshape(2, 3)), mmreplay.FieldError, r"reshape\(-1\)"),
        (lambda rb: rb.extend(steps(0, 3).set_non_tensor("note", "a")), mmreplay.FieldError, "'note'] is not a field"),
        (lambda rb: rb.extend(torch.zeros(3)), mmreplay.FieldError, "expected a tensordict"),
        (lambda rb: rb.__setitem__(2, steps(0, 1)[0]), mmreplay.FieldError, "cannot change"),
        (lambda rb: rb.set_at_("action", 1, 2), mmreplay.StateError, "a copy"),
        (lambda rb: rb.__setitem__("action", torch.zeros(6)), RuntimeError, "locked"),
        (lambda rb: rb[6], mmreplay.IdError, "has 6 steps"),
    ],
)
def test_refusals_lose_nothing(path, call, error, message):
    buffer = ReplayBuffer(storage=storage(path))
    buffer.extend(steps(0, 6))
    with pytest.raises(error, match=message):
        call(buffer)
    buffer.extend(steps(6, 12))
    assert_equal(buffer[:], steps(0, 12))


@pytest.mark.parametrize("index", [3, slice(2, 9), torch.tensor([49, 0, 10]), torch.tensor([[1, 2], [7, 8]])], ids=str)
def test_assignment_as_in_torchrl(path, index):
    ours, theirs = replay(storage(path)), replay(LazyTensorStorage(50))
    for buffer in (ours, theirs):
        buffer.extend(steps(0, 30))
        buffer.extend(steps(30, 60))
        data = buffer[index].clone().unlock_()
        data["action"] += 5
        data["next", "reward"] *= -1
        data["collector", "traj_ids"] += 100
        buffer[index] = data
    assert_equal(ours[torch.arange(50)], theirs[torch.arange(50)])
    assert ours[index]["action"].min() >= 5 and len(ours) == 50


def test_latents_and_text_go_back_to_a_sample(path):
    buffer, data = replay(store := storage(path), "prioritized"), steps(0, 20)
    data["task"] = NonTensorStack(*(NonTensorData(f"task {i // 6}") for i in range(20)))
    buffer.extend(data)
    store.buffer.add_field("latent", np.zeros(32, np.float32))
    batch = buffer.sample()
    assert list(batch["task"]) == [f"task {i // 6}" for i in batch["index"].tolist()]
    batch["latent"] += batch["index"][:, None]
    buffer[batch["index"]] = batch
    assert torch.equal(buffer[batch["index"]]["latent"], batch["latent"])
    with pytest.raises(mmreplay.FieldError, match="add_field"):
        buffer[0] = TensorDict({"action": 2, "novelty": 1.0})
    assert buffer[0]["action"] == 0 and buffer[0]["task"] == "task 0"


def test_a_store_with_dropped_episodes_is_refused_until_it_is_compacted(path):
    replay(store := storage(path)).extend(steps(0, 20))
    store.buffer.drop(7)
    with pytest.raises(mmreplay.StateError, match="compact"):
        len(store)
    store.buffer.close()
    mmreplay.compact(path)
    assert storage(path)[:]["collector", "traj_ids"].tolist() == [0] * 6 + [2] * 6 + [3] * 2
