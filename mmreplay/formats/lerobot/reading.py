"""Reading a LeRobot dataset."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import closing
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmreplay.errors import ArgumentError
from mmreplay.formats.common import arrow, columns, record, values, video
from mmreplay.formats.common.columns import Column, Lazy
from mmreplay.formats.common.episodic import Episodes
from mmreplay.formats.common.source import EPISODES, ImportStream, Job, by_number, other_files
from mmreplay.values import trees
from mmreplay.values.wording import counted

INFO = "meta/info.json"
INDEXES = ("episode_index", "frame_index", "index")
PLACES = {"next.reward": "reward", "next.done": "terminated", "next.truncated": "truncated"}
_BOOKKEEPING = re.compile(r"episode_index|tasks|length|dataset_(from|to)_index|(data|videos|meta|stats)/.*")
_LAYOUT = re.compile(r"codebase_version|total_.*|chunks_size|.*_size_in_mb|(data|video)_path|features")
_STATS = ("meta/stats.json", "meta/episodes_stats.jsonl")


class _Rows(NamedTuple):
    file: Path
    start: int
    stop: int
    number: int


def _records(root: Path, name: str) -> tuple[list[dict[str, Any]], list[Path]]:
    """The rows of one of the tables in ``meta``, and its files."""
    if (file := root / "meta" / f"{name}.jsonl").is_file():
        return [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()], [file]
    files, rows = [*root.glob(f"meta/{name}.parquet"), *sorted(root.glob(f"meta/{name}/*/*.parquet"))], []
    if not files:
        raise ArgumentError(f"{root} lacks meta/{name}. If it is still being recorded, let that finish")
    for file in files:
        with arrow.open_parquet(file) as table:
            rows += table.read([key for key in table.schema_arrow.names if not key.startswith("stats/")]).to_pylist()
    return rows, files


def _episodes_in(file: Path) -> Iterator[_Rows]:
    with arrow.open_parquet(file) as table:
        numbers = table.read(["episode_index"]).column(0).to_numpy()
    edges = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1)).tolist()
    return (_Rows(file, start, stop, int(numbers[start])) for start, stop in pairwise(edges))


def _matched(root: Path, files: list[Path], listed: dict[int, dict[str, Any]], job: Job) -> dict[str, _Rows]:
    """The rows of each episode, which must be those that the metadata lists."""
    found: dict[int, _Rows] = {}
    for rows in (rows for file in files for rows in _episodes_in(file)):
        if found.setdefault(rows.number, rows) != rows:
            raise ArgumentError(f"{rows.file}: the rows of episode {rows.number} are not all together")
    for number, episode in listed.items():
        if (count := found[number].stop - found[number].start if number in found else 0) != episode["length"]:
            raise ArgumentError(
                f"{root / 'data'} has {counted(count, 'row')} of episode {number}, whose length is given as "
                f"{episode['length']:,}. A file may be missing, or the download unfinished"
            )
    if unlisted := found.keys() - listed.keys():
        job.notes.append(
            f"Left out {counted(len(unlisted), 'episode')} that meta does not list, such as {min(unlisted)}"
        )
    return {f"episode {number}": found[number] for number in sorted(found.keys() & listed.keys())}


def _places(keys: Collection[str]) -> dict[str, trees.Path]:
    """``observation.images.top`` is obs/top, and ``observation.state`` is obs/state."""
    observed = {key: key.removeprefix("observation.") for key in keys if key.startswith("observation.")}
    short = {key: name.removeprefix("images.") for key, name in observed.items()}
    names = short if len(set(short.values())) == len(short) else observed
    places: dict[str, trees.Path] = {key: ("obs", name) for key, name in names.items()}
    if "action" not in keys:
        places |= {key: ("action", key.removeprefix("action.")) for key in keys if key.startswith("action.")}
    return places | {key: (name,) for key, name in PLACES.items()}


def _frame_shape(feature: dict[str, Any]) -> tuple[int, ...]:
    shape, probed = feature["shape"], feature.get("info") or {}
    sides = shape[1:] if shape[0] in (1, 3) and shape[2] not in (1, 3) else shape[:2]
    return probed.get("video.height", sides[0]), probed.get("video.width", sides[1]), 3


def _is_depth(feature: dict[str, Any]) -> bool:
    flags = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
    return bool(flags.get("is_depth_map") or flags.get("video.is_depth_map"))


def _channels_first(column: Column) -> Column:
    shape = (column.shape[0], column.shape[3], *column.shape[1:3])
    return Lazy(shape, column.dtype, lambda start, stop: column[start:stop].transpose(0, 3, 1, 2))


def _video_of(root: Path, info: dict[str, Any], episode: dict[str, Any], key: str) -> tuple[Path, float]:
    """The file with a camera's frames of an episode, and the time at which they begin in it."""
    number = episode["episode_index"]
    place = {name.rpartition("/")[2]: value for name, value in episode.items() if name.startswith(f"videos/{key}/")}
    place |= {"video_key": key, "episode_index": number, "episode_chunk": number // info["chunks_size"]}
    name = re.sub(r"\{(\w+)(?::(0\dd))?\}", lambda part: format(place[part[1]], part[2] or ""), info["video_path"])
    if ".." in Path(name).parts or Path(name).is_absolute():
        raise ArgumentError(f"{root / INFO} names the video {name}, which is outside the dataset")
    return root / name, place.get("from_timestamp", 0)


def _tasks(numbers: Column, texts: dict[int, Any]) -> Column:
    def read(start: int, stop: int) -> np.ndarray:
        return np.array([texts[number] for number in numbers[start:stop].tolist()], object)

    return Lazy(numbers.shape, columns.TEXT, read)


def read(path: Path, job: Job) -> ImportStream:
    root = path.parent.parent if path.is_file() else path
    info, about = json.loads((root / INFO).read_bytes()), record.read_sidecar(root)
    if not re.fullmatch(r"v2\.[01]|v3\.0", version := str(info.get("codebase_version"))):
        raise ArgumentError(f"{root} is a LeRobot dataset of version {version}. Versions v2.0, v2.1 and v3.0 are read")
    if about is not None and about.listing != record.listing(root):
        about = None
        job.notes.append("This export has had files added or removed, so its labels and meta are left out")
    features = info["features"]
    tasks, task_files = _records(root, "tasks")
    described, episode_files = _records(root, "episodes")
    texts = {task["task_index"]: task.get("task", task.get("__index_level_0__")) for task in tasks}
    listed = {episode["episode_index"]: episode for episode in described}
    files = sorted(root.glob("data/**/*.parquet"), key=lambda file: by_number(file.as_posix()))
    episodes = _matched(root, files, listed, job)
    filmed = [key for key, feature in features.items() if feature["dtype"] == "video"]
    job.leave_out([key for key in filmed if _is_depth(features[key])], "depth as a video, whose scale is not undone")
    shapes = {key: _frame_shape(features[key]) for key in filmed if not _is_depth(features[key])}
    cameras = {key: job.cleanup.enter_context(closing(video.Reader(s, info["fps"]))) for key, s in shapes.items()}

    @lru_cache(1)
    def table_of(file: Path) -> dict[str, Column]:
        return arrow.parquet_columns(arrow.open_parquet(file))

    def film(key: str, number: int, times: Column) -> Column:
        file, offset = _video_of(root, info, listed[number], key)

        def frames(start: int, stop: int) -> np.ndarray:
            return cameras[key].frames(file, times[start:stop].astype(float) + offset)

        return Lazy((times.shape[0], *shapes[key]), np.dtype(np.uint8), frames)

    def opener(name: str, _: object) -> dict[str, Column]:
        rows = episodes[name]
        arrays = {
            key: columns.part(c, rows.start, rows.stop) for key, c in table_of(rows.file).items() if key not in filmed
        }
        arrays = {key: film(key, rows.number, arrays["timestamp"]) for key in cameras} | arrays
        arrays["task"] = _tasks(arrays.pop("task_index"), texts)
        for key, column in arrays.items():
            if about is not None and key in about.fields and list(column.shape[1:]) != about.fields[key]["shape"]:
                arrays[key] = _channels_first(column) if len(column.shape) == 4 else column
            elif key.startswith(("action", "observation.")) and len(column.shape) == 1 and column.dtype.kind == "f":
                arrays[key] = columns.recast(column, (1,))
        return {key: column for key, column in arrays.items() if key not in INDEXES}

    def labels(name: str) -> dict[str, Any]:
        return {key: value for key, value in listed[episodes[name].number].items() if not _BOOKKEEPING.fullmatch(key)}

    names = {key: f["names"] for key, f in features.items() if f.get("names") and f["dtype"] not in ("video", "image")}
    meta = {key: value for key, value in info.items() if not _LAYOUT.fullmatch(key) and value is not None}
    meta = values.as_meta(meta | ({"names": names} if names else {}), job)
    used = [*(root / name for name in (INFO, *_STATS)), *task_files, *episode_files, *files]
    used += root.glob("videos/**/*.mp4")
    job.leave_out([name for name in other_files(root, used) if name != "images"], "not part of the steps")
    job.route(INDEXES, EPISODES)
    job.route(["task_index"], "(the number of each step's task)")
    job.route([name for name in _STATS if (root / name).exists()], "(follows from the steps)")
    reader = Episodes(list(episodes), opener, job, about, "steps", labels=labels, places=_places(features))
    return reader.source(meta)
