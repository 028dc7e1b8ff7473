"""Buffers and episodes for people: as a pandas table, and as a summary in a notebook."""

from __future__ import annotations

import html
import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from mmreplay.errors import MMReplayError
from mmreplay.reports import images
from mmreplay.values import bfloat16, casting, checks, trees
from mmreplay.values.schema import Leaf, Schema

if TYPE_CHECKING:
    from mmreplay.episode import Episode

_MOST_COLUMNS = 512  # A wider field is one column of arrays.
_MOST_ROWS, _MOST_CAMERAS, _PICTURES, _SIDE = 40, 4, 6, 128


def to_pandas(episode: Episode, schema: Schema) -> Any:
    pandas, columns = checks.require("pandas", "pandas"), list[tuple[str, Any]]()
    batch = episode.read(fields=[leaf.path for leaf in schema.leaves if not images.is_image(leaf)])
    for path, values in trees.walk(batch):
        key, shape, values = "/".join(path), values.shape[1:], bfloat16.widened(values)
        if math.prod(shape) > _MOST_COLUMNS:
            columns.append((key, list(values)))
        else:
            columns += [("_".join([key, *map(str, at)]), values[(slice(None), *at)]) for at in np.ndindex(shape)]
    table = pandas.DataFrame(dict(enumerate(values for _, values in columns)), pandas.Index(episode.ids, name="id"))
    return table.set_axis([name for name, _ in columns], axis=1)


def _table(rows: Iterable[Iterable[Any]], header: Iterable[str] = ()) -> str:
    def line(tag: str, cells: Iterable[Any]) -> str:
        return "".join(f'<{tag} style="text-align:left">{html.escape(f"{cell!s:.200}")}</{tag}>' for cell in cells)

    listed = list(rows)
    more = [[f"and {len(listed) - _MOST_ROWS:,} more"]] if len(listed) > _MOST_ROWS else []
    body = "".join(f"<tr>{line('td', row)}</tr>" for row in [*listed[:_MOST_ROWS], *more])
    return f"<table><thead><tr>{line('th', header)}</tr></thead><tbody>{body}</tbody></table>"


def store_html(title: str, facts: Mapping[str, Any], leaves: Iterable[Leaf]) -> str:
    fields = [("/".join(leaf.path), casting.name_of(leaf.dtype), leaf.shape) for leaf in leaves]
    tables = _table(facts.items()) + (_table(fields, ("Field", "Dtype", "Shape")) if fields else "")
    return f"<div><b>{html.escape(title)}</b>{tables}</div>"


def _strip(episode: Episode, leaf: Leaf) -> str:
    places = np.unique(np.linspace(0, len(episode) - 1, _PICTURES).astype(int)).tolist()
    values = np.concatenate([dict(trees.walk(episode.read(t, t + 1, fields=[leaf.path])))[leaf.path] for t in places])
    urls = (images.data_url(images.newest(leaf, value, images.levels(values)), _SIDE) for value in values)
    shown = (
        f'<img src="{url}" alt="step {t}" style="display:inline;margin:2px">'
        for t, url in zip(places, urls, strict=True)
    )
    return f"<div>{html.escape('/'.join(leaf.path))}<br>{''.join(shown)}</div>"


def episode_html(episode: Episode, schema: Schema) -> str:
    flagged = any(name in schema.fields for name in ("terminated", "truncated"))
    end = "terminated" if episode.terminated else "truncated" if episode.truncated else None
    facts = {
        "Steps": f"{len(episode):,}" + f", after {episode.offset:,} that are evicted" * bool(episode.offset),
        "Return": None if episode.total_reward is None else f"{episode.total_reward:.6g}",
        "End": end or ("unfinished" if flagged else "unflagged"),
        "Environment": episode.env,
    }
    rows = [*((name, fact) for name, fact in facts.items() if fact is not None)]
    rows += [(name, json.dumps(value, ensure_ascii=False)) for name, value in episode.labels.items()]
    strips = ""
    with suppress(MMReplayError):  # The facts hold even if the store is closed, or Pillow is missing.
        strips = "".join(_strip(episode, leaf) for leaf in images.cameras(list(schema.leaves))[:_MOST_CAMERAS])
    return f"<div><b>Episode with the id {episode.id}</b>{_table(rows)}{strips}</div>"
