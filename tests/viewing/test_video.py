"""An episode as an MP4 file."""

import av
import numpy as np
import pytest

import mmreplay
from tests.formats.samples import flat
from tests.model import ATARI
from tests.viewing.conftest import shade


def watched(file):
    with av.open(str(file)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return np.array(frames, int), container.streams.video[0].average_rate


def test_the_cameras_are_side_by_side(arm, tmp_path):
    transfer = mmreplay.export(arm, tmp_path / "a.mp4", episodes=[18])
    frames, rate = watched(tmp_path / "a.mp4")
    assert (frames.shape, rate) == ((20, 256, 256 + 512, 3), 10) and "From left to right" in transfer.notes[0]
    shades = shade(np.arange(18, 38))[:, None]
    np.testing.assert_allclose(frames[:, 128, 128], shades * [1, 1, 1], atol=4)
    np.testing.assert_allclose(frames[:, 128, 512], shades * [1, 0, 0], atol=4)


def test_stacks_show_their_newest_frames_and_then_the_outcome(path, tmp_path):
    with mmreplay.ReplayBuffer(path, 100, frame_stack=4) as buffer:
        buffer.extend(**flat(ATARI))
    mmreplay.export(path, tmp_path / "a.mp4", episodes=[0], fps=15)
    frames, rate = watched(tmp_path / "a.mp4")
    assert (len(frames), rate) == (6, 15)


def test_odd_sides_and_depth(path, tmp_path):
    with mmreplay.ReplayBuffer(path, 100) as buffer:
        buffer.extend(np.array([0.0, 2.0, 1.0], np.float32)[:, None, None] + np.zeros((257, 301), np.float32))
    assert "from 0 to 2" in mmreplay.export(path, tmp_path / "a.mp4").notes[0]
    np.testing.assert_allclose(watched(tmp_path / "a.mp4")[0].mean(axis=(1, 2, 3)), [0, 255, 128], atol=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "4 episodes are chosen"),
        ({"episodes": [0], "fields": ["reward"]}, "needs images"),
        ({"episodes": [3]}, "go by their ids here, not their numbers"),
    ],
)
def test_refusals(arm, tmp_path, options, message):
    with pytest.raises(mmreplay.MMReplayError, match=message):
        mmreplay.export(arm, tmp_path / "a.mp4", **options)
    assert list(tmp_path.iterdir()) == [arm]


def test_an_episodes_number_below_the_first_id_is_explained_too(path, tmp_path):
    with mmreplay.ReplayBuffer(path, 10) as buffer:
        buffer.extend(np.zeros(100), terminated=np.ones(100, bool))
    with pytest.raises(mmreplay.EmptyError, match="go by their ids here, not their numbers"):
        mmreplay.export(path, tmp_path / "a.npz", episodes=[3])
