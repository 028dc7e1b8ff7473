"""The C kernel and the NumPy path draw the same batches, and write the same bytes but for their LZ4 encoders."""

import os
import secrets
from itertools import count

import google_crc32c
import numpy as np
import pytest

import mmreplay
from mmreplay import kernel
from mmreplay.batch import facts_of
from mmreplay.runtime import parallel
from tests.model import KINDS, ListBuffer, Stacking, World, assert_same, play

pytestmark = [
    pytest.mark.skipif(kernel.active is kernel.reference, reason="no C kernel"),
    pytest.mark.usefixtures("no_fsync"),
]


def everything(batch):
    return {**batch, "facts": {**facts_of(batch), "weights": batch.weights}}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("alpha", [None, 0.6])
def test_one_seed_gives_the_same_files_and_batches(tmp_path, tiny_chunks, monkeypatch, kind, alpha):
    def run(name, native):
        numbers = count()
        monkeypatch.setattr(secrets, "token_hex", lambda size: f"{size if size == 4 else next(numbers):0{2 * size}x}")
        monkeypatch.setattr(kernel, "active", native)
        model, world, batches = ListBuffer(90), World(KINDS[kind], wide=True), {}
        with mmreplay.ReplayBuffer(tmp_path / name, 90, **world.kind.settings, alpha=alpha, seed=1) as buffer:
            for i in range(6):
                play(buffer, model, world, 40, envs=3, seed=i)
                batch = buffer.sample(16, n_step=1 + i % 3, gamma=0.9, history=1 + i % 2, replace=i < 4)
                sequences = buffer.sample_sequences(4, 5, before=2, stride=1 + i % 3)
                batches[str(i)] = {"transitions": everything(batch), "sequences": everything(sequences)}
                if alpha:
                    buffer.update_priorities(batch.ids, batch.reward / 3)
        files = (tmp_path / name).glob("data_*/*/c.*")
        return batches, {file.relative_to(tmp_path / name): file.read_bytes() for file in files}

    tuned, reference = run("kernel", kernel.active), run("numpy", kernel.reference)
    assert_same(tuned[0], reference[0])
    assert len(tuned[1]) > 20
    assert tuned[1] == reference[1]


@pytest.mark.parametrize("period", [1, 2, 3, 5, 8, 15, 16, 17, 31, 32, 33, 64, 84, 700])
def test_the_decoder_on_matches_of_every_distance_and_length(path, period):
    rng = np.random.default_rng(period)
    parts = []
    for length in [*range(1, 300), 1000, 5000] * 3:
        parts += [
            np.resize(rng.integers(0, 256, period, np.uint8), length),
            rng.integers(0, 256, length % 41, np.uint8),
        ]
    frames = np.resize(np.concatenate(parts), (40, 60, 80))
    with mmreplay.ReplayBuffer(path, 1000) as buffer:
        buffer.add(np.zeros((60, 80), np.uint8))
        buffer.extend(frames)
    order = rng.permutation(40)
    np.testing.assert_array_equal(mmreplay.open(path).get(order + 1).obs, frames[order])


@pytest.mark.parametrize("size", [1, 7, 8, 9, 767, 768, 769, 5000])
def test_the_checksum(size):
    data, sealed = np.random.default_rng(size).integers(0, 256, size, np.uint8), np.empty(size + 4, np.uint8)
    kernel.active.add_checksums(data.reshape(-1, size), sealed)
    assert int.from_bytes(sealed[-4:], "little") == google_crc32c.value(data.tobytes())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("threads", [1, 2, 8])
def test_large_batches_over_threads_also_after_a_fork(path, monkeypatch, threads):
    monkeypatch.setattr(parallel, "threads", threads)
    model = ListBuffer(400)
    with mmreplay.ReplayBuffer(path, 400, frame_stack=4) as buffer:
        play(buffer, model, World(Stacking(4, shape=(84, 84))), 500, envs=2)

        def check():
            for _ in range(5):
                batch = buffer.sample(200)
                assert_same(batch, model.get(batch.ids))

        check()
        if (child := os.fork()) == 0:
            try:
                check()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
