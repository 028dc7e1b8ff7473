"""What was added comes back bit for bit."""

import numpy as np
import pytest

import mmreplay
from mmreplay.values import casting
from tests.model import ATARI, KINDS, ListBuffer, World, assert_same, play, stack

pytestmark = pytest.mark.usefixtures("both_paths", "no_fsync")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("capacity", [1, 7, 63, 64, 65])
@pytest.mark.one_in(3, of="capacity")
def test_every_step_is_exact_while_the_ring_wraps(path, tiny_chunks, kind, capacity):
    model, world = ListBuffer(capacity), World(KINDS[kind], wide=True)
    with mmreplay.ReplayBuffer(path, capacity, **world.kind.settings) as buffer:
        for seed in range(12):
            play(buffer, model, world, 13, envs=1 + capacity % 3, seed=seed)
            model.check(buffer)
    model.check(mmreplay.open(path))


@pytest.mark.parametrize("steps", [7, 8, 9, 63, 64, 65, 1023, 1024, 1025])
def test_sizes_around_a_real_chunk_and_shard(path, steps):
    """With this capacity, a chunk has 8 Atari frames, a shard 64, and a column's chunk 1,024 steps."""
    model, world = ListBuffer(512), World(type(ATARI)(4, shape=(84, 84)))
    for _ in range(2):
        with mmreplay.ReplayBuffer(path, 512, frame_stack=4) as buffer:
            play(buffer, model, world, steps, end_rate=0)
        model.restart()
        model.check(mmreplay.open(path))


def test_a_truncated_episode_keeps_its_true_last_observation(path):
    world = World(ATARI)
    steps = [world.step(end="truncated" if t == 3 else None) for t in range(6)]
    with mmreplay.ReplayBuffer(path, 100, frame_stack=4) as buffer:
        buffer.extend(**stack(steps))
        last = buffer.get(3)
        assert last.truncated and not last.terminated
        np.testing.assert_array_equal(last.next_obs, ATARI.observe(0, 1, 4))
        np.testing.assert_array_equal(buffer.get(4).obs, ATARI.observe(0, 2, 0))


@pytest.mark.parametrize("call", ["add", "add_batch", "extend"])
def test_the_caller_may_overwrite_its_arrays(path, call):
    model, world = ListBuffer(50), World(ATARI, wide=True)
    with mmreplay.ReplayBuffer(path, 50, frame_stack=4) as buffer:
        for _ in range(20):
            step = world.step()
            model.add(step)
            passed = mmreplay.values.trees.apply(np.array, step) if call == "add" else stack([step])
            getattr(buffer, call)(**passed)
            mmreplay.values.trees.apply(lambda array: array.fill(1), passed)
        model.check(buffer)


def noise(rng, dtype, shape):
    """Any bit pattern, so NaNs of every payload and negative zeros too."""
    if dtype == "bool":
        return rng.random(shape) < 0.5
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(rng.bytes(size), dtype).reshape(shape)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 0, 3), (3,), (5, 7), (2, 3, 1, 101)])
def test_every_dtype_and_shape_in_every_place(path, shape):
    rng = np.random.default_rng(0)

    def leaves():
        return {dtype: noise(rng, dtype, (9, *shape)) for dtype in sorted(casting.DTYPES)}

    fields = {"obs": {"a": leaves(), "b": {"c": leaves()}}, "action": leaves()}
    fields["next_obs"] = {"a": leaves(), "b": {"c": leaves()}}
    with mmreplay.ReplayBuffer(path, 9) as buffer:
        buffer.extend(**mmreplay.values.trees.apply(lambda array: array[:5], fields), first=True)
        for i in range(5, 9):
            buffer.add(**mmreplay.values.trees.apply(lambda array, i=i: array[i], fields), first=True)
        assert_same(buffer.get(range(9)), fields)
    assert_same(mmreplay.open(path).get(range(9)), fields)


def test_frames_that_start_blank_and_turn_to_noise(path):
    """The codec is chosen by the first frame, so these go through Blosc, which cannot shrink most of them."""
    frames = np.random.default_rng(0).integers(0, 256, (300, 61, 53), np.uint8)
    frames[:3] = frames[100:140] = 0
    with mmreplay.ReplayBuffer(path, 1000) as buffer:
        for frame in frames:
            buffer.add(frame)
    for _ in range(2):
        np.testing.assert_array_equal(mmreplay.open(path).get(range(300)).obs, frames)


@pytest.mark.parametrize("size", [521, 7919, 300_007, 1 << 20])
def test_frames_of_prime_and_large_sizes(path, size):
    frames = np.repeat(np.random.default_rng(0).integers(0, 4, (20, size // 9 + 1), np.uint8), 9, axis=1)[:, :size]
    with mmreplay.ReplayBuffer(path, 64) as buffer:
        buffer.extend(frames)
    np.testing.assert_array_equal(mmreplay.open(path).get(range(20)).obs, frames)


def test_frame_action_return_without_reward_or_next_obs(path):
    with mmreplay.ReplayBuffer(path, 10) as buffer:
        for t in range(3):
            buffer.add(np.full((4, 4), t, np.uint8), t, extras={"return": 2.0 - t})
        batch = buffer.get([2, 0])
        assert list(batch) == ["obs", "action", "return"]
        assert batch["return"].tolist() == [0.0, 2.0]
        assert [len(episode) for episode in buffer.episodes()] == [3]
        with pytest.raises(AttributeError, match="no field 'reward'"):
            _ = batch.reward


def test_strided_big_endian_and_list_input(path):
    base = np.arange(24, dtype=np.float32).reshape(4, 6)
    given = [base.astype(">f4"), np.asfortranarray(base), base[::-1][::-1], base.T.copy().T, base.tolist()]
    with mmreplay.ReplayBuffer(path, 10) as buffer:
        for value in given:
            buffer.add(value)
        assert_same(buffer.get(range(5)), {"obs": np.stack([base] * 5)})


def test_dict_keys_may_come_in_any_order(path):
    with mmreplay.ReplayBuffer(path, 10) as buffer:
        buffer.add({"a": 1, "b": 2}, next_obs={"b": 4, "a": 3})
        buffer.add({"b": 4, "a": 3}, next_obs={"a": 5, "b": 6})
        batch = buffer.get([0, 1])
        assert (batch.obs["a"].tolist(), batch.next_obs["b"].tolist()) == ([1, 3], [4, 6])
        assert len(buffer.episodes()) == 1
