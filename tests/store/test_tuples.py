from collections import namedtuple

import numpy as np
import pytest

import mmreplay
from tests.model import assert_same

pytestmark = pytest.mark.usefixtures("no_fsync", "both_paths")
Seen = namedtuple("Seen", "position speed")
NOW = 1_700_000_000_123_456_789
ROWS = np.arange(6.0).reshape(2, 3)


@pytest.fixture
def buffer(path):
    with mmreplay.ReplayBuffer(path, 20) as buffer:
        yield buffer


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ((1, 2, 3), np.array([1, 2, 3])),
        ((3, 0.5, True), np.array([3, 0.5, 1])),
        ((2**60, 0.5), np.array([2.0**60, 0.5])),
        (Seen(*ROWS), ROWS),
        ((NOW, 0.5), {"0": np.int64(NOW), "1": np.float64(0.5)}),
        ((np.uint64(2**64 - 1), np.int64(-1)), {"0": np.uint64(2**64 - 1), "1": np.int64(-1)}),
        (Seen(ROWS, 7), {"position": ROWS, "speed": np.int64(7)}),
        ({"in": (ROWS, ({"a": 1.0}, (2, 3)))}, {"in": {"0": ROWS, "1": {"0": {"a": 1.0}, "1": np.array([2, 3])}}}),
    ],
)
def test_one_step(buffer, value, stored):
    for _ in range(2):
        step = buffer.add(value, value, next_obs=value, extras={"more": value})
    buffer.add_field("later", value)
    buffer.update(step, {"action": value})
    assert_same(buffer.get(step), dict.fromkeys(["obs", "action", "next_obs", "more", "later"], stored))


@pytest.mark.parametrize("call", ["add_batch", "extend"])
def test_a_namedtuple_of_many_steps_keeps_its_parts(buffer, call):
    for _ in range(2):
        ids = getattr(buffer, call)(Seen(ROWS, -ROWS))
    assert_same(buffer.get(ids), {"obs": {"position": ROWS, "speed": -ROWS}})
    assert_same(buffer.get(buffer.add(Seen(*ROWS))).obs, dict(zip(Seen._fields, ROWS, strict=True)))


def test_a_store_that_holds_it_as_one_array_goes_on_so(buffer):
    buffer.add(Seen(*ROWS))
    ids = buffer.add_batch(Seen(ROWS, -ROWS))
    assert buffer.get(ids).obs.tolist() == [[row.tolist(), (-row).tolist()] for row in ROWS]


def test_a_plain_tuple_of_many_steps(tmp_path):
    rows, parts = (mmreplay.ReplayBuffer(tmp_path / name, 9) for name in "ab")
    for _ in range(2):
        rows.extend(*zip((ROWS[0], 1), (ROWS[1], 2), strict=True))
        parts.add_batch((ROWS[0], ROWS[1]), np.arange(3))
    assert_same(rows.get([2, 3]), {"obs": ROWS, "action": np.array([1, 2])})
    assert_same(parts.get([3, 4, 5]).obs, {"0": ROWS[0], "1": ROWS[1]})


@pytest.mark.parametrize("value", [(NOW, 0.5), [NOW, 0.5], [[np.int64(NOW)], [0.5]]])
def test_an_integer_is_never_rounded(buffer, value):
    buffer.add(np.zeros(np.shape(value)))
    with pytest.raises(mmreplay.FieldError, match=f"got {NOW} beside floats"):
        buffer.add(value)


def test_one_flag_stands_for_all(buffer):
    buffer.add_batch(ROWS, terminated=np.array([True, False]), truncated=False)
    buffer.add_batch(ROWS, terminated=np.True_, truncated=0)
    buffer.extend(ROWS, terminated=False, truncated=np.array(False))
    assert buffer.get(buffer.ids).terminated.tolist() == [True, False, True, True, False, False]
    with pytest.raises(mmreplay.FieldError, match="a value for each step"):
        buffer.extend(ROWS, terminated=True, truncated=False)
