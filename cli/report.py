"""What ``inspect`` prints for people, as lines of text."""

import json
import math
import shutil
from itertools import islice
from typing import Any

import numpy as np

from . import terminal
from .terminal import size, table

_PLOT_HEIGHT, _PLOT_WIDTH = 5, 60
_BARS, _ASCII_BARS = " ▁▂▃▄▅▆▇█", " ..::::##"
_META_KEYS, _META_WIDTH = 20, 60
_MOST_VALUES, _MOST_IN_CELL = 32, 8


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _ratio(raw: int, disk: int) -> str:
    return "-" if not disk else f"{raw / disk:,.0f}x" if raw >= 100 * disk else f"{raw / disk:.1f}x"


def _read_path(found: dict[str, Any]) -> str:
    if found["read_path"] == "kernel":
        return "C kernel"
    reason = "a zstd archive is always decoded this way" if found["codec"] == "zstd" else "no C kernel is in use"
    return f"NumPy and numcodecs ({reason})"


def _overview(found: dict[str, Any]) -> list[str]:
    ids, disk, raw = found["ids"], found["disk_bytes"], found["raw_bytes"]
    limit = ", never evicted" if found["capacity"] is None else f" of {found['capacity']:,}"
    steps, ratio = f"{found['steps']:,}{limit}", _ratio(raw, disk)
    steps += f" ({found['dropped_steps']:,} more are dropped)" if found["dropped_steps"] else ""
    kind = f"{found['complete_episodes']:,} complete" if found["flagged"] else "unflagged"
    episodes = f"{found['episodes']:,} ({kind})"
    rows = [
        ["Store", found["path"]],
        ["Steps", f"{steps}, with ids {ids['start']} to {ids['stop'] - 1}" if found["steps"] else steps],
        ["Episodes", f"{episodes} from {terminal.counted(found['envs'], 'environment')}" if found["steps"] else "0"],
        ["On disk", f"{size(disk)} for {size(raw)} of steps ({ratio}), {found['codec']}" if disk else "0 B"],
        ["Sampling", "uniform" if found["alpha"] is None else f"prioritized, alpha {found['alpha']:g}"],
        ["Read path", _read_path(found)],
    ]
    return table(rows)


def _statistics(found: dict[str, Any]) -> list[str]:
    known = [(title, found[key]) for title, key in (("Return", "returns"), ("Length", "lengths")) if found[key]]
    if not known:
        return []
    rows = [["", *known[0][1]], *([title, *map(_number, values.values())] for title, values in known)]
    return table(rows, right=range(1, len(rows[0])))


def _nonfinite(found: dict[str, Any]) -> list[str]:
    if (odd := found["nonfinite_returns"]) is None:
        return []
    reward = "" if odd["first_step"] is None else f" The first such reward is at step {odd['first_step']}"
    left = terminal.counted(odd["episodes"], "episode")
    return [f"Left out the NaN or infinite return of {left}, from episode {odd['first_episode']} on.{reward}"]


def _plot(found: dict[str, Any]) -> list[str]:
    """The return of the complete episodes, oldest first. A bar is the mean of its share of them."""
    returns = np.array(found["return_trend"])
    if len(returns) < 2:
        return []
    width = int(np.clip(shutil.get_terminal_size().columns - 16, 10, _PLOT_WIDTH))
    means = np.array([(part / len(part)).sum() for part in np.array_split(returns, min(width, len(returns)))])
    low, high = means.min(), means.max()
    if math.isclose(low, high):
        return []
    bars = _BARS if terminal.can_show(_BARS) else _ASCII_BARS
    fractions = (means / 2 - low / 2) / (high / 2 - low / 2)  # Halved, so that no difference overflows.
    eighths = np.repeat(1 + np.round(fractions * (8 * _PLOT_HEIGHT - 1)).astype(int), min(3, width // len(means)))
    labels = {_PLOT_HEIGHT - 1: _number(high), 0: _number(low)}
    rows = [
        [labels.get(level, ""), "|" + "".join(bars[height] for height in np.clip(eighths - 8 * level, 0, 8))]
        for level in reversed(range(_PLOT_HEIGHT))
    ]
    return [f"Return over {found['complete_episodes']:,} episodes, oldest first", *table(rows, right=[0])]


def _fields(fields: list[dict[str, Any]]) -> list[str]:
    rows = [["Field", "Dtype", "Shape", "Stored as", "On disk", "Ratio"]]
    for field in fields:
        shared, how = field["path"][0] == "next_obs", field["codec"] or "-"
        how += " (lossy)" * field["lossy"]
        if field["frame_stack"] > 1:
            how += f", {field['frame_stack']} frames on axis {field['stack_axis']}"
        disk, raw = field["disk_bytes"], field["raw_bytes"]
        stored = ["references to obs", size(disk), "-"] if shared else [how, size(disk), _ratio(raw, disk)]
        rows.append([field["name"], field["dtype"], str(tuple(field["shape"])), *stored])
    return table(rows, right=(4, 5)) if fields else []


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _short(text: str) -> str:
    return text if len(text) <= _META_WIDTH else f"{text[: _META_WIDTH - 3]}..."


def _meta(found: dict[str, Any]) -> list[str]:
    items = list(found["meta"].items())
    if not items:
        return []
    rows = [[f"  {_short(key)}", _short(_json(value))] for key, value in items[:_META_KEYS]]
    more = [f"  and {len(items) - _META_KEYS:,} more: see --json"] if len(items) > _META_KEYS else []
    return ["Meta" if found["meta_id"] is None else f"Meta, set at step {found['meta_id']}", *table(rows), *more]


def summary(found: dict[str, Any]) -> list[str]:
    parts = [_statistics(found), _nonfinite(found), _plot(found), _fields(found["fields"]), _meta(found)]
    return [*_overview(found), *(line for part in parts if part for line in ["", *part])]


def episodes(numbered: list[tuple[int, dict[str, Any]]], flagged: bool) -> list[str]:
    unmarked = "unfinished" if flagged else "unflagged"
    rows = [["Episode", "Id", "Env", "Length", "Return", "End", "Labels" * any(e["labels"] for _, e in numbered)]]
    for number, episode in numbered:
        end = "terminated" if episode["terminated"] else "truncated" if episode["truncated"] else unmarked
        end += f", first {episode['offset']} evicted" if episode["offset"] else ""
        total = "-" if episode["return"] is None else f"{episode['return']:.6g}"
        labels = " ".join(f"{name}={_short(_json(value))}" for name, value in episode["labels"].items())
        rows.append([*map(str, (number, episode["id"], episode["env"], episode["length"])), total, end, labels])
    return table(rows, right=range(5))


def _value(value: np.ndarray) -> str:
    if value.dtype.hasobject:
        return _json(value.tolist())
    value = value.astype(np.float32) if value.dtype.name == "bfloat16" else value
    if value.size <= _MOST_VALUES:
        return " ".join(np.array2string(np.asarray(value), precision=6, separator=", ").split())
    with np.errstate(all="ignore"):
        mean = value.mean(dtype=np.result_type(value, float))
        return f"min {value.min():.6g}, mean {mean:.6g}, max {value.max():.6g}"


def step(facts: dict[str, Any], episode: int, values: dict[str, Any]) -> list[str]:
    priority = "" if facts["priority"] is None else f", priority {facts['priority']:g}"
    arrays = {name: np.asarray(value, object if isinstance(value, str) else None) for name, value in values.items()}
    rows = [[name, a.dtype.name.replace("object", "str"), str(a.shape), _value(a)] for name, a in arrays.items()]
    title = f"Step {facts['id']}: t = {facts['t']} in episode {episode} of environment {facts['env']}{priority}"
    return [title, "", *table([["Field", "Dtype", "Shape", "Value"], *rows])]


def _cell(value: Any) -> str:
    if isinstance(value, str) or value.dtype.hasobject:
        return _short(_json(np.asarray(value, object).tolist()))
    if value.size > _MOST_IN_CELL:
        return _value(value) if value.size > _MOST_VALUES else f"{_cell(value.ravel()[:_MOST_IN_CELL])} ..."
    return " ".join(str(x).lower() if isinstance(x, int) else f"{x:.4g}" for x in value.ravel().tolist())


def steps(times: range, ids: np.ndarray, values: dict[str, Any]) -> list[str]:
    rows = ([str(t), str(step), *map(_cell, row)] for t, step, *row in zip(times, ids, *values.values(), strict=True))
    numbers = [2 + n for n, column in enumerate(values.values()) if column.ndim == 1 and column.dtype.kind in "iuf"]
    return table([["t", "Id", *values], *rows], right=(0, 1, *numbers))


def stats(found: dict[str, Any]) -> list[str]:
    names, notes = ("mean", "std", "min", "q01", "q99", "max"), []
    rows = [["Field", *names]]
    for key, figures in found["stats"].items():
        columns: list[Any] = [np.array(figures[name], object) for name in names]
        for at in islice(np.ndindex(columns[0].shape), _MOST_VALUES):
            rows.append([key + str(list(at)) * bool(at), *(_number(column[at]) for column in columns)])
        if columns[0].size > _MOST_VALUES:
            notes.append(f"{key} has {columns[0].size - _MOST_VALUES:,} more elements: see --json")
        if figures["count"] < found["steps"]:
            notes.append(f"{key} is judged by {figures['count']:,} evenly spaced steps")
    findings = [f"  {finding['text']}" for finding in found["findings"]]
    verdict = ["Worth a look", *findings] if findings else ["Nothing is constant, saturated or not finite"]
    return [*table(rows, right=range(1, 7)), *notes, "", *verdict] if found["steps"] else ["The store has no steps"]
