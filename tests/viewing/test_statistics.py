"""``stats`` against NumPy, and the values that ``inspect`` points out."""

import numpy as np
import pytest

import mmreplay
from mmreplay.reports import moments, scanning


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(scanning, "_PIECE_NUMBERS", 700)


def assert_figures(found, values, axis=0):
    values = np.where(np.isfinite(values), values, np.nan).astype(float)
    expected = {"mean": np.nanmean, "std": np.nanstd, "min": np.nanmin, "max": np.nanmax}
    for name, measure in expected.items():
        np.testing.assert_allclose(found[name], measure(values, axis), rtol=1e-7, err_msg=name)
    np.testing.assert_allclose([found["q01"], found["q99"]], np.nanquantile(values, [0.01, 0.99], axis))
    assert (found["count"], found["nonfinite"]) == (len(values), np.isnan(values).sum())


def test_stats_are_numpys_over_the_live_steps(path, both_paths):
    rng = np.random.default_rng(0)
    obs = {
        "last": rng.integers(0, 200, (500, 9, 9, 3), np.uint8),
        "first": rng.random((500, 2, 16, 16), np.float32),
        "far": 1e8 + rng.normal(size=(500, 2, 3)),
    }
    reward, ends = rng.normal(size=500), np.arange(500) % 50 == 49
    reward[[300, 400]] = np.nan, -np.inf
    with mmreplay.ReplayBuffer(path, 400) as buffer:
        assert buffer.stats() == {} == buffer.fields
        buffer.extend(obs, reward=reward, terminated=ends, extras={"task": "lift", "wave": np.ones(500, complex)})
        buffer.drop(200)
        live, steps = buffer.ids, []
        found = buffer.stats(progress=lambda *report: steps.append(report))
        assert list(found) == ["obs", "reward", "terminated"] and steps[-1][0] == steps[-1][1] and len(steps) > 9
        for key, axis in {"last": (0, 1, 2), "first": (0, 2, 3), "far": 0}.items():
            assert_figures(found["obs"][key], obs[key][live], axis)
        assert_figures(found["reward"], reward[live])
        assert_figures(found["terminated"], ends[live])
        assert_figures(buffer.view([250]).stats(["obs/far"])["obs"]["far"], obs["far"][250:300])
        assert buffer.fields["obs/last"] == (np.uint8, (9, 9, 3)) and buffer.fields["task"].dtype == object


def test_quantiles_of_many_steps_are_those_of_some(path, monkeypatch):
    monkeypatch.setattr(moments, "_SAMPLE_NUMBERS", 1000)
    with mmreplay.ReplayBuffer(path, None) as buffer:
        buffer.extend(np.arange(10_001.0))
        found = buffer.stats()["obs"]
    assert (found["min"], found["mean"], found["max"]) == (0, 5000, 10_000)
    assert found["q01"] == pytest.approx(100, abs=11) and found["q99"] == pytest.approx(9900, abs=11)


def healthy():
    rng = np.random.default_rng(0)
    steps = {"obs": rng.normal(size=(2000, 3)), "action": np.tanh(rng.normal(size=(2000, 2))).astype(np.float32)}
    extras = {"camera": rng.integers(0, 256, (2000, 8, 8), np.uint8), "button": rng.integers(0, 2, 2000)}
    sparse = (np.arange(2000) % 200 == 199) * 1.0
    return {**steps, "reward": sparse, "terminated": np.zeros(2000, bool), "extras": extras}


@pytest.mark.parametrize(
    ("key", "place", "value", "expected"),
    [
        ("obs", np.s_[:0], 0, []),
        ("obs", np.s_[[1234, 1500], 2], np.inf, [("nonfinite", 1234, [2])]),
        ("obs", np.s_[:, :2], 7, [("constant", 0, [0, 1])]),
        ("action", np.s_[1700:, 1], 0.25, [("constant", 1700, [1])]),
        ("action", np.s_[901::2, 0], 1.5, [("saturated", 901, [0])]),
        ("camera", np.s_[600:900], 9, [("constant", 600, [0])]),
        ("button", np.s_[1500:], 3, [("constant", 1500, [0])]),
    ],
)
def test_findings_name_the_first_step(path, key, place, value, expected):
    steps = healthy()
    (steps | steps["extras"])[key][place] = value
    steps["action"][-1, 0] = -2  # so that no earlier step is at the lower bound
    with mmreplay.ReplayBuffer(path, None) as buffer:
        buffer.extend(**steps)
    found = mmreplay.inspect(path, stats=True)["findings"]
    assert [(f["kind"], f["step"], f["elements"]) for f in found] == expected
    assert all(f["field"] == key and f["text"].startswith(key) and f"step {f['step']}" in f["text"] for f in found)
