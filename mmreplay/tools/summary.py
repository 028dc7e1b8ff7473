"""Describing a store from its manifest and its index. No frame is read."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay import buffer
from mmreplay.sampling.episodes import Episode
from mmreplay.schema import FRAMES, Leaf
from mmreplay.storage import kernel, layout, manifest
from mmreplay.storage.manifest import Manifest
from mmreplay.store.table import Table
from mmreplay.tools.compaction import is_archive

_CODECS = {layout.RAW: "raw", layout.LZ4HC: "lz4", layout.SHUFFLED: "lz4", layout.ZSTD: "zstd"}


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
    home, sizes = commit.home(root), {}
    for stored in commit.all_arrays():
        sizes[stored.spec.name] = 0
        for number in stored.stamps:
            with suppress(FileNotFoundError):  # A writer has just let go of it.
                sizes[stored.spec.name] += home.file(stored.spec, number).stat().st_size
    return sizes


def _field(leaf: Leaf, commit: Manifest, sizes: dict[str, int]) -> dict[str, Any]:
    names = {leaf.column} if leaf.path[0] == "next_obs" else {leaf.column, leaf.heap}
    if leaf.place == FRAMES and leaf.path[0] == "obs":
        names.add(leaf.links)
    stored = commit.arrays.get(leaf.heap)
    return {
        "name": leaf.label,
        "path": list(leaf.path),
        "dtype": leaf.dtype.name,
        "shape": list(leaf.shape),
        "frame_stack": leaf.stack,
        "stack_axis": leaf.axis,
        "codec": stored and _CODECS[stored.spec.codec],
        "disk_bytes": sum(sizes.get(name, 0) for name in names),
        "raw_bytes": leaf.nbytes * (commit.stop - commit.start),
    }


def _episode(episode: Episode) -> dict[str, Any]:
    return {
        "id": episode.id,
        "env": episode.env,
        "length": len(episode),
        "offset": episode.offset,
        "return": _finite(episode.total_reward),
        "terminated": episode.terminated,
        "truncated": episode.truncated,
    }


def _summary(table: Table, episodes: list[Episode]) -> dict[str, Any]:
    commit, archive = table.commit, is_archive(table)
    sizes = _sizes(table.root, commit)
    fields = [_field(leaf, commit, sizes) for leaf in table.schema.leaves] if table.schema else []
    # An episode that lacks its start or its end would bias the statistics. Without flags, ends cannot be told.
    flagged = any(episode.terminated or episode.truncated for episode in episodes)
    complete = [e for e in episodes if not e.offset and (e.terminated or e.truncated or not flagged)]
    return {
        "path": os.fspath(table.root),
        "format_version": manifest.FORMAT_VERSION,
        "steps": commit.stop - commit.start,
        "capacity": commit.capacity,
        "ids": {"start": commit.start, "stop": commit.stop},
        "envs": len({episode.env for episode in episodes}),
        "episodes": len(episodes),
        "complete_episodes": len(complete),
        "returns": _statistics([e.total_reward for e in complete if e.total_reward is not None]),
        "lengths": _statistics([len(episode) for episode in complete]),
        "fields": fields,
        "disk_bytes": sum(sizes.values()),
        "raw_bytes": sum(field["raw_bytes"] for field in fields),
        "codec": "zstd" if archive else "lz4",
        "read_path": "numpy" if archive or kernel.native is None else "kernel",
        "alpha": commit.alpha,
        "meta": commit.meta,
        "meta_id": commit.meta_id,
    }


def inspect(path: str | os.PathLike[str], *, episodes: bool = False) -> dict[str, Any]:
    """Describe a store's last commit, as strict JSON would hold it. A writer may be at work meanwhile.

    ``episodes`` adds ``"episode_list"``, with an entry for each. docs/cli.md lists the keys.
    """
    with buffer.open(path) as reader:
        listed = reader.episodes()
        summary = _summary(reader._store.table, listed)
    return {**summary, "episode_list": list(map(_episode, listed))} if episodes else summary
