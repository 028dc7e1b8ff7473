"""Describing a store from its manifest and its index, and if asked, from its values."""

import math
import os
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay import buffer, kernel
from mmreplay.errors import IdError
from mmreplay.fields import KINDS
from mmreplay.kernel.interface import ENV, EPISODE, T
from mmreplay.reports import images, scanning
from mmreplay.reports.findings import FieldReview, findings_of
from mmreplay.runtime import limits
from mmreplay.sampling.episode_table import EpisodeTable, parts_of, plan_episode_table, reward_of
from mmreplay.sampling.ids import check_stored
from mmreplay.sampling.step_reader import StepReader
from mmreplay.store import Contents, Manifest, Progress, manifest
from mmreplay.values import casting, checks
from mmreplay.values.schema import Leaf
from mmreplay.view import reader_of

_TREND_POINTS = 60
_IMAGE_NUMBERS = 1 << 28


def strict(value: Any, digits: int | None = None) -> Any:
    """As strict JSON holds it, with null for NaN and the infinities. Floats are rounded to these ``digits``."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: strict(child, digits) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [strict(child, digits) for child in value]
    if not isinstance(value, float):
        return value
    if digits is not None and math.isfinite(value):
        value = int(value) if value.is_integer() and abs(value) < 2**53 else float(f"{value:.{digits}g}")
    return value if math.isfinite(value) else None


def trend(values: np.ndarray, most: int) -> np.ndarray:
    """The means of up to this many equal parts, without the values that are not finite."""
    if len(values) <= most:
        return values
    parts = (part[np.isfinite(part)] for part in np.array_split(values, most))
    return np.array([(part / len(part)).sum() if len(part) else np.nan for part in parts])


def _statistics(values: np.ndarray) -> dict[str, float] | None:
    measures: dict[str, Any] = {"mean": np.mean, "std": np.std, "min": np.min, "median": np.median, "max": np.max}
    with np.errstate(all="ignore"):
        return {name: float(measure(values)) for name, measure in measures.items()} if len(values) else None


def _returns(book: EpisodeTable) -> np.ndarray:
    return book.total[book.complete & np.isfinite(book.total) & book.has_totals]


def of_episodes(book: EpisodeTable) -> dict[str, Any]:
    return {
        "episodes": len(book.id),
        "complete_episodes": int(book.complete.sum()),
        "flagged": book.flagged,
        "returns": _statistics(_returns(book)),
        "lengths": _statistics(book.length[book.complete]),
    }


def _nonfinite_returns(contents: Contents, book: EpisodeTable) -> dict[str, Any] | None:
    if not len(odd := np.flatnonzero(~np.isfinite(book.total))) or (reward := reward_of(contents)) is None:
        return None
    found = (ids[~np.isfinite(contents.plan_read((reward,), ids)()[0].ravel())] for ids in parts_of(contents, None))
    step = next((ids[0] for ids in found if len(ids)), None)  # There is none if finite rewards overflowed.
    return {"episodes": len(odd), "first_episode": odd[0], "first_step": step}


def _sizes(root: Path, commit: Manifest) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for key, stored in commit.arrays.items():
        for file in commit.files(root).files(stored):
            with suppress(FileNotFoundError):  # A writer has just let go of it.
                sizes[key] += file.stat().st_size
    return sizes


def _field(leaf: Leaf, commit: Manifest, sizes: dict[str, int], steps: int) -> dict[str, Any]:
    kind = KINDS[leaf.kind]
    values = kind.arrays(replace(leaf, path=("obs", *leaf.path[1:])) if leaf.path[0] == "next_obs" else leaf)
    codec = commit.arrays[values[0].name].spec.codec if values else None
    return {
        "name": leaf.label,
        "path": list(leaf.path),
        "dtype": casting.name_of(leaf.dtype),
        "shape": list(leaf.shape),
        "image": images.is_image(leaf),
        "frame_stack": leaf.stack,
        "stack_axis": leaf.axis,
        "codec": codec and codec.label,
        "lossy": bool(codec and codec.lossy),
        "disk_bytes": sum(sizes[array.name] for array in kind.arrays(leaf)),
        "raw_bytes": leaf.nbytes * steps,
    }


def _episodes(contents: Contents, book: EpisodeTable, part: slice) -> list[dict[str, Any]]:
    names = ("id", "env", "length", "offset", "return", "terminated", "truncated", "labels")
    totals = [total if book.has_totals and math.isfinite(total) else None for total in book.total[part].tolist()]
    ids, *facts = (column[part].tolist() for column in (book.id, book.env, book.length, book.offset))
    flags, labels = (book.terminated[part].tolist(), book.truncated[part].tolist()), contents.labels.table.values
    rows = zip(ids, *facts, totals, *flags, (labels.get(id, {}) for id in ids), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]


def _episode(contents: Contents, book: EpisodeTable, number: Any) -> dict[str, Any]:
    if not -len(book.id) <= (number := checks.whole("episode", number, -limits.ID, limits.ID)) < len(book.id):
        raise IdError(f"there is no episode {number}: the store has {len(book.id):,}, numbered from 0")
    number %= len(book.id)
    return {"number": number, **_episodes(contents, book, slice(number, number + 1))[0]}


def _step(contents: Contents, book: EpisodeTable, step: Any) -> dict[str, Any]:
    steps, step = contents.steps, checks.whole("step", step, -limits.ID, limits.ID)
    if step < -steps.count():
        raise IdError(f"there is no step {step}: the store has {steps.count():,}")
    check_stored(steps, None, ids := steps.at(np.array([steps.count() + step])) if step < 0 else np.array([step]))
    episode, env, t = (int(steps.column(name, ids)[0]) for name in (EPISODE, ENV, T))
    return {"id": ids[0], "episode": episode, "number": book.id.searchsorted(episode), "env": env, "t": t}


def _values(source: StepReader, progress: Progress | None) -> dict[str, Any]:
    """No uint8 is NaN, so such images are judged by some of the steps, which takes seconds and not minutes."""
    schema, ids = source.store.contents.schema, source.ids()
    scans = [scanning.Scan(x, ids, source.sweep) for x in (schema.leaves if schema else ()) if scanning.is_numeric(x)]
    scans = [s.thinned(_IMAGE_NUMBERS) if s.leaf.dtype == np.uint8 and images.is_image(s.leaf) else s for s in scans]
    advance = scanning.advancing(scans, progress)
    reviews = [FieldReview(scan, advance) for scan in scans]
    return {
        "stats": {review.key: review.statistics for review in reviews},
        "findings": [finding._asdict() for finding in findings_of(reviews)],
    }


def _summary(contents: Contents, book: EpisodeTable) -> dict[str, Any]:
    commit = contents.commit
    chosen = {stored.spec.choice.partition(":")[0] for stored in commit.arrays.values()}
    codec = next((name for name in ("jpeg", "zstd", "raw") if name in chosen), "lz4")
    sizes, steps = _sizes(contents.root, commit), contents.steps.count()
    fields = [_field(leaf, commit, sizes, steps) for leaf in contents.schema.leaves] if contents.schema else []
    return {
        "path": os.fspath(contents.root),
        "format_version": manifest.FORMAT_VERSION,
        "steps": steps,
        "dropped_steps": commit.stop - commit.start - steps,
        "capacity": None if commit.unlimited else commit.capacity,
        "ids": {"start": commit.start, "stop": commit.stop},
        "envs": len(np.unique(book.env)),
        **of_episodes(book),
        "return_trend": trend(_returns(book), _TREND_POINTS),
        "nonfinite_returns": _nonfinite_returns(contents, book),
        "fields": fields,
        "disk_bytes": sum(sizes.values()),
        "raw_bytes": sum(field["raw_bytes"] for field in fields),
        "codec": codec,
        "read_path": (kernel.reference if codec == "zstd" else kernel.active).NAME,
        "alpha": commit.alpha,
        "meta": commit.meta,
        "meta_id": commit.meta_id,
    }


def inspect(
    path: str | os.PathLike[str],
    *,
    episodes: bool = False,
    episode: int | None = None,
    step: int | None = None,
    stats: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Describe the last commit of a store, as strict JSON would hold it. docs/cli.md lists the keys.

    Args:
        path: The store. A writer may be at work meanwhile.
        episodes: Add ``"episode_list"``, with an entry for each.
        episode: Add ``"episode"``, the entry of the one with this number. -1 is the newest.
        step: Add ``"step"``, which says where the one with this id is. -1 is the newest.
        stats: Add ``"stats"`` of each field, and ``"findings"`` of values that look wrong. Only this reads the frames.
        progress: Called now and then with the work done, and all that there is.
    """
    with buffer.open(path) as reader:
        book = plan_episode_table(contents := (source := reader_of(reader)).store.contents)()
        summary = _summary(contents, book) | (_values(source, progress) if stats else {})
        summary |= {} if episode is None else {"episode": _episode(contents, book, episode)}
        summary |= {} if step is None else {"step": _step(contents, book, step)}
        return strict(summary) | ({"episode_list": _episodes(contents, book, slice(None))} if episodes else {})
