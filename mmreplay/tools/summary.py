"""Describing a store from its manifest and its index. No frame is read."""

import math
import os
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay import buffer, casting, kernel
from mmreplay.fields import KINDS
from mmreplay.sampling.episodes import Episode
from mmreplay.sampling.view import store_of
from mmreplay.schema import Leaf
from mmreplay.store import Contents, Manifest, manifest


def _finite(value: float | None) -> float | None:
    """Strict JSON has no NaN and no infinity."""
    return value if value is not None and math.isfinite(value) else None


def _statistics(values: list[float]) -> dict[str, float | None] | None:
    if not values:
        return None
    measures: dict[str, Any] = {"mean": np.mean, "std": np.std, "min": np.min, "median": np.median, "max": np.max}
    with np.errstate(all="ignore"):
        return {name: _finite(float(measure(values))) for name, measure in measures.items()}


def _sizes(root: Path, commit: Manifest) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for key, stored in commit.arrays.items():
        for file in commit.files(root).files(stored):
            with suppress(FileNotFoundError):  # A writer has just let go of it.
                sizes[key] += file.stat().st_size
    return sizes


def _field(leaf: Leaf, commit: Manifest, sizes: dict[str, int], steps: int) -> dict[str, Any]:
    kind = KINDS[leaf.place]
    values = kind.arrays(replace(leaf, path=("obs", *leaf.path[1:])) if leaf.path[0] == "next_obs" else leaf)
    codec = commit.arrays[values[0].name].spec.codec if values else None
    return {
        "name": leaf.label,
        "path": list(leaf.path),
        "dtype": casting.name_of(leaf.dtype),
        "shape": list(leaf.shape),
        "frame_stack": leaf.stack,
        "stack_axis": leaf.axis,
        "codec": codec and codec.label,
        "lossy": bool(codec and codec.lossy),
        "disk_bytes": sum(sizes[array.name] for array in kind.arrays(leaf)),
        "raw_bytes": leaf.nbytes * steps,
    }


def _episode(episode: Episode) -> dict[str, Any]:
    start = {"id": episode.id, "env": episode.env, "length": len(episode), "offset": episode.offset}
    end = {"return": _finite(episode.total_reward), "terminated": episode.terminated, "truncated": episode.truncated}
    return start | end | {"labels": episode.labels}


def _summary(contents: Contents, episodes: list[Episode]) -> dict[str, Any]:
    commit = contents.commit
    chosen = {stored.spec.choice.partition(":")[0] for stored in commit.arrays.values()}
    codec = next((name for name in ("jpeg", "zstd", "raw") if name in chosen), "lz4")
    sizes, steps = _sizes(contents.root, commit), contents.steps.count()
    fields = [_field(leaf, commit, sizes, steps) for leaf in contents.schema.leaves] if contents.schema else []
    # An episode that lacks its start or its end would bias the statistics. Without flags, ends cannot be told.
    flagged = any(episode.terminated or episode.truncated for episode in episodes)
    complete = [e for e in episodes if not e.offset and (e.terminated or e.truncated or not flagged)]
    return {
        "path": os.fspath(contents.root),
        "format_version": manifest.FORMAT_VERSION,
        "steps": steps,
        "dropped_steps": commit.stop - commit.start - steps,
        "capacity": None if commit.unlimited else commit.capacity,
        "ids": {"start": commit.start, "stop": commit.stop},
        "envs": len({episode.env for episode in episodes}),
        "episodes": len(episodes),
        "complete_episodes": len(complete),
        "returns": _statistics([e.total_reward for e in complete if e.total_reward is not None]),
        "lengths": _statistics([len(episode) for episode in complete]),
        "fields": fields,
        "disk_bytes": sum(sizes.values()),
        "raw_bytes": sum(field["raw_bytes"] for field in fields),
        "codec": codec,
        "read_path": (kernel.reference if codec == "zstd" else kernel.active).NAME,
        "alpha": commit.alpha,
        "meta": commit.meta,
        "meta_id": commit.meta_id,
    }


def inspect(path: str | os.PathLike[str], *, episodes: bool = False) -> dict[str, Any]:
    """Describe the last commit of the store at ``path``, as strict JSON would hold it.

    ``episodes`` adds ``"episode_list"``, with an entry for each. docs/cli.md lists the keys. A writer may be at work
    meanwhile.
    """
    with buffer.open(path) as reader:
        listed = reader.episodes()
        summary = _summary(store_of(reader).contents, listed)
    return {**summary, "episode_list": list(map(_episode, listed))} if episodes else summary
