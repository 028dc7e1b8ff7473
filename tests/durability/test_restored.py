"""After a restore, new steps take old ids. Whatever holds such ids must notice."""

import pickle

import numpy as np
import pytest

import mmreplay

pytestmark = pytest.mark.usefixtures("no_fsync")


def play(buffer, value, length):
    buffer.extend(np.full(length, value), terminated=np.arange(length) == length - 1)


@pytest.fixture
def reader(path, tmp_path):
    with mmreplay.ReplayBuffer(path, 100, alpha=1) as buffer:
        play(buffer, 0, 10)
        buffer.snapshot(tmp_path / "snapshot")
        play(buffer, 1, 10)
    with mmreplay.open(path) as reader:
        yield reader


def regrow(reader):
    mmreplay.restore(reader.path.with_name("snapshot"), reader.path)
    with mmreplay.open(reader.path, "r+") as buffer:
        play(buffer, 2, 24)
    reader.refresh()


def test_what_refers_to_replaced_steps_is_refused(reader, tmp_path):
    episode = reader.episodes()[1]
    view, epoch = reader.view([episode]), reader.epoch(20)
    pickled = pickle.dumps(view)
    regrow(reader)
    for use in (
        episode.read,
        view.episodes,
        epoch.__next__,
        lambda: len(view),
        lambda: view.sample(1),
        lambda: view.get(12),
        lambda: view.priorities(12),
        lambda: view.view().sample_sequences(1, 2),
        lambda: reader.view([episode]),
        lambda: pickle.loads(pickled).sample(1),
        lambda: mmreplay.export(reader.path, tmp_path / "out.npz", episodes=[episode]),
    ):
        with pytest.raises(mmreplay.StateError, match="restored"):
            use()
    assert reader.episodes()[1].read().obs.tolist() == [2] * 24


def test_what_refers_to_kept_steps_goes_on(reader):
    episode = reader.episodes()[0]
    view = reader.view([episode])
    regrow(reader)
    assert episode.read().obs.tolist() == view.sample(10).obs.tolist() == [0] * 10


def test_resuming_and_compacting_keep_the_meaning_of_ids(reader):
    episode = reader.episodes()[1]
    view = reader.view([episode])
    for _ in range(70):  # more openings than a manifest remembers
        with mmreplay.open(reader.path, "r+") as buffer:
            play(buffer, 3, 1)
        if reader.ids.stop == 25:
            mmreplay.compact(reader.path)
        reader.refresh()
        assert episode.read().obs.tolist() == view.sample(10).obs.tolist() == [1] * 10
