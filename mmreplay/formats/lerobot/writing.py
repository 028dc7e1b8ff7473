"""Writing a LeRobot dataset of version 3.0."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import ArgumentError
from mmreplay.formats.common import arrow, columns, pictures, video
from mmreplay.formats.common.selection import Selection, safe
from mmreplay.formats.lerobot.reading import INDEXES, INFO, PLACES
from mmreplay.formats.lerobot.statistics import Statistics
from mmreplay.values.schema import Leaf
from mmreplay.values.wording import listed

_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA_PATH, _VIDEO_PATH = f"data/{_FILE}.parquet", f"videos/{{video_key}}/{_FILE}.mp4"
_CHUNK_FILES, _DATA_MB, _VIDEO_MB = 1000, 100, 200
_VIDEO_SECONDS = 500  # LeRobot matches a frame's time to 0.1 ms in float32, which fails past about 1,000 s.
_USUAL_FPS = 30
_OWN = {"timestamp": "float32", **dict.fromkeys((*INDEXES, "task_index"), "int64")}
_PANDAS = {"index_columns": ["task"], "column_indexes": [], "columns": [
    {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
    for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
]}  # fmt: skip


def _sides(leaf: Leaf) -> tuple[int, ...] | None:
    """The height and width, if the leaf is a colour image."""
    if leaf.path[0] != "obs" or leaf.dtype != np.uint8 or len(leaf.shape) != 3 or leaf.stack > 1:
        return None
    sides = leaf.shape[:2] if leaf.shape[2] == 3 else leaf.shape[1:] if leaf.shape[0] == 3 else (0,)
    return sides if min(sides) >= 8 else None


def _key(leaf: Leaf) -> str:
    head, *rest = map(safe, leaf.path)
    if head == "obs" and _sides(leaf):
        return ".".join(["observation", "images", *(rest[rest[:1] == ["images"] :] or ["image"])])
    if head == "obs":
        return ".".join(["observation", *(rest or ["state"])])
    return ".".join([{name: key for key, name in PLACES.items()}.get(head, head), *rest])


def _feature(leaf: Leaf, names: Any) -> dict[str, Any]:
    if (sides := _sides(leaf)) is not None:
        kind = "video" if video.can_encode(*sides) else "image"
        return {"dtype": kind, "shape": [*sides, 3], "names": ["height", "width", "channels"]}
    if leaf.dtype.kind == "c" or 0 in leaf.shape or len(leaf.shape) > (0 if leaf.dtype.hasobject else 5):
        raise ArgumentError(
            f"LeRobot has no feature for {leaf.label}, of {leaf.dtype} {leaf.shape}. Leave it out of --fields"
        )
    return {"dtype": "string" if leaf.dtype.hasobject else leaf.dtype.name, "shape": leaf.shape or (1,), "names": names}


def _place(number: int) -> dict[str, int]:
    return dict(zip(("chunk_index", "file_index"), divmod(number, _CHUNK_FILES), strict=True))


def _fps(selection: Selection) -> float:
    fps = selection.fps or selection.record.meta.get("fps")
    if not isinstance(fps, int | float) or not 0.01 <= fps <= 1000:
        selection.notes.append(f"The store's meta has no fps, so the dataset says {_USUAL_FPS}. To choose, pass --fps")
        return _USUAL_FPS
    return int(fps) if fps % 1 == 0 else fps


class _Dataset:
    def __init__(self, root: Path, selection: Selection) -> None:
        self._root, self._selection, self._fps = root, selection, _fps(selection)
        self._lengths = [len(ids) for ids in selection.episodes]
        self._leaves: dict[str, Leaf] = {}
        self._tasks: dict[str, int] = {}
        self._episodes: dict[str, list[Any]] = {}  # the columns of meta/episodes
        task, times = (selection.leaves.get((name,)) for name in ("task", "timestamp"))
        self._task = task if task is not None and task.dtype.hasobject and not task.shape else None
        own = {"task": self._task, "timestamp": times if times is not None and self._is_timestamp(times) else None}
        for leaf in selection.leaves.values():
            if leaf.path[0] != "next_obs" and leaf not in own.values():
                key = _key(leaf)
                while key.lower() in (*map(str.lower, self._leaves), *_OWN, "task"):
                    key += "_"
                self._leaves[key] = leaf
        for key, found in (self._leaves | own).items():
            selection.record.fillers.append(key) if found is None else selection.register(key, found)
        names = names if isinstance(names := selection.record.meta.get("names"), dict) else {}
        self._features = {key: _feature(leaf, names.get(key)) for key, leaf in self._leaves.items()}
        self._features |= {key: {"dtype": dtype, "shape": (1,), "names": None} for key, dtype in _OWN.items()}
        numeric = {key: feature for key, feature in self._features.items() if feature["dtype"] != "string"}
        self._statistics = {
            key: Statistics(tuple(feature["shape"]), feature["dtype"] in ("video", "image"), self._lengths)
            for key, feature in numeric.items()
        }
        self.filmed = [key for key, feature in self._features.items() if feature["dtype"] == "video"]
        selection.expect(self._leaves.values())

    def _times(self, start: int, stop: int) -> np.ndarray:
        return (np.arange(start, stop) / self._fps).astype(np.float32)

    def _is_timestamp(self, leaf: Leaf) -> bool:
        """Whether a field has the very times that LeRobot needs."""
        if (leaf.dtype, leaf.shape) != (np.float32, ()):
            return False
        episodes = self._selection.episodes
        return all((self._selection.column(leaf.path, ids)[:] == self._times(0, len(ids))).all() for ids in episodes)

    def _read(self, key: str, ids: np.ndarray) -> np.ndarray:
        values = self._selection.column((leaf := self._leaves[key]).path, ids)[:]
        return np.moveaxis(values, 1, -1) if _sides(leaf) and leaf.shape[2] != 3 else values

    def _spans(self, keys: list[str], ids: np.ndarray) -> Iterator[tuple[int, int]]:
        return columns.spans(len(ids), (self._selection.column(self._leaves[key].path, ids) for key in keys))

    def _describe(self, values: dict[str, Any]) -> None:
        for key, value in values.items():
            self._episodes.setdefault(key, []).append(value)

    def write_video(self, key: str) -> None:
        """One camera at a time, as an encoder takes more memory than all else."""
        feature, number, file = self._features[key], -1, None
        with ExitStack() as current:
            for ids in self._selection.episodes:
                if file is None or file.bytes > _VIDEO_MB << 20 or file.frames + len(ids) > _VIDEO_SECONDS * self._fps:
                    current.close()
                    name = _VIDEO_PATH.format(video_key=key, **_place(number := number + 1))
                    file = current.enter_context(
                        video.Writer(self._root / name, feature["shape"], self._fps, video.FOR_LEROBOT)
                    )
                times = {
                    "from_timestamp": file.frames / self._fps,
                    "to_timestamp": (file.frames + len(ids)) / self._fps,
                }
                self._describe({f"videos/{key}/{name}": value for name, value in (_place(number) | times).items()})
                for start, stop in self._spans([key], ids):
                    file.write(frames := self._read(key, ids[start:stop]))
                    self._statistics[key].add(frames)
                self._statistics[key].end_episode()
        height, width, channels = feature["shape"]
        probed = {"height": height, "width": width, "codec": video.CODEC, "pix_fmt": video.PIXELS}
        probed |= {"is_depth_map": False, "fps": self._fps, "channels": channels}
        feature["info"] = {**{f"video.{name}": value for name, value in probed.items()}, "has_audio": False}

    def _array(self, key: str, values: np.ndarray) -> Any:
        if key in self._statistics:
            self._statistics[key].add(values)
        if self._features[key]["dtype"] == "image":
            kind = (library := arrow.library()).struct({"bytes": library.binary(), "path": library.string()})
            return library.array([{"bytes": pictures.png(pixels)} for pixels in values], kind)
        return arrow.from_numpy(values.ravel() if values.shape[1:] == (1,) else values, fixed=values.ndim < 3)

    def _write_episode(self, file: arrow.Writer, episode: int, first: int, task: str) -> None:
        ids, used = self._selection.episodes[episode], dict[str, None]()
        keys = [key for key in self._leaves if key not in self.filmed]
        for start, stop in self._spans(keys, ids):
            part, frames = ids[start:stop], np.arange(start, stop)
            texts = self._selection.column(self._task.path, part)[:] if self._task else [task] * len(part)
            used |= dict.fromkeys(texts)
            rows = {key: self._read(key, part) for key in keys}
            rows |= {"timestamp": self._times(start, stop), "episode_index": np.full(len(part), episode)}
            rows |= {"frame_index": frames, "index": first + frames}
            rows["task_index"] = np.array([self._tasks.setdefault(text, len(self._tasks)) for text in texts])
            file.write({key: self._array(key, values) for key, values in rows.items()})
        for key in self._statistics.keys() - self.filmed:
            self._statistics[key].end_episode()
        self._describe({"episode_index": episode, "tasks": list(used), "length": len(ids)})
        self._describe({"dataset_from_index": first, "dataset_to_index": first + len(ids)})

    def write_rows(self) -> None:
        """Without a text field named task, an episode's label of that name is its task."""
        labels, number, file = dict(self._selection.record.labels), -1, None
        with ExitStack() as current:
            for episode, end in enumerate(self._selection.ends.tolist()):
                if file is None or file.bytes > _DATA_MB << 20:
                    current.close()
                    name = _DATA_PATH.format(**_place(number := number + 1))
                    file = current.enter_context(arrow.Writer(self._root / name))
                self._write_episode(
                    file, episode, end - self._lengths[episode], str(labels.get(end - 1, {}).get("task", ""))
                )
                self._describe({f"data/{name}": value for name, value in _place(number).items()})
                self._describe({f"meta/episodes/{name}": value for name, value in _place(0).items()})
        if list(self._tasks) == [""]:
            self._selection.notes.append("There is no text field or label named task, so the task is empty")

    def write_meta(self) -> None:
        with arrow.Writer(self._root / "meta/episodes" / f"{_FILE.format(**_place(0))}.parquet") as file:
            for part in (slice(at, at + 1024) for at in range(0, len(self._lengths), 1024)):
                rows = {key: column[part] for key, column in self._episodes.items()}
                for key, statistics in self._statistics.items():
                    figures = statistics.by_episode(part).items()
                    rows |= {f"stats/{key}/{name}": arrow.from_numpy(values, fixed=False) for name, values in figures}
                file.write(rows)
        with arrow.Writer(self._root / "meta/tasks.parquet", {"pandas": json.dumps(_PANDAS)}) as file:
            file.write({"task_index": list(self._tasks.values()), "task": list(self._tasks)})
        overall = {key: statistics.overall() for key, statistics in self._statistics.items()}
        (self._root / "meta/stats.json").write_text(json.dumps(overall, indent=4))
        robot = self._selection.record.meta.get("robot_type")
        info = {
            "codebase_version": "v3.0",
            "robot_type": robot if isinstance(robot, str) else None,
            "total_episodes": len(self._lengths),
            "total_frames": sum(self._lengths),
            "total_tasks": len(self._tasks),
            "chunks_size": _CHUNK_FILES,
            "data_files_size_in_mb": _DATA_MB,
            "video_files_size_in_mb": _VIDEO_MB,
            "fps": self._fps,
            "splits": {"train": f"0:{len(self._lengths)}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH if self.filmed else None,
            "features": self._features,
        }
        (self._root / INFO).write_text(json.dumps(info, indent=4))


def write(path: Path, selection: Selection) -> None:
    if not selection.has("obs"):
        raise ArgumentError("a LeRobot dataset needs observations. Add obs to --fields")
    arrow.library()
    dataset, about = _Dataset(path, selection), selection.record
    for key in dataset.filmed:
        dataset.write_video(key)
    dataset.write_rows()
    dataset.write_meta()
    if dataset.filmed:
        selection.notes.append(f"Wrote {listed(dataset.filmed)} as AV1 video, which is lossy")
    if about.has_next_obs:
        selection.notes.append(
            "Left out next_obs, and with it each episode's final observation: LeRobot has no place for it"
        )
    about.has_next_obs = False
    about.write_sidecar(path)
