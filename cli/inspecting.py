"""``inspect``."""

import math
from collections.abc import Mapping
from functools import reduce
from operator import getitem, itemgetter
from typing import Any

import click

from . import choosing, terminal
from .options import step_id

_EXAMPLES = """\b
Examples:
  mmreplay inspect runs/pong
  mmreplay inspect runs/pong --episodes
  mmreplay inspect data/arm --episodes --where success=false
  mmreplay inspect runs/pong --step -1
  mmreplay inspect runs/pong --json | jq .returns.mean
"""


def _as_json(value: Any) -> Any:
    """Strict JSON has no NaN, infinity or complex numbers: those become text."""
    if isinstance(value, Mapping):
        return {key: _as_json(child) for key, child in value.items()}
    if hasattr(value, "tolist"):
        return value.tolist() if value.dtype.kind in "biu" else _as_json(value.tolist())
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    return value if isinstance(value, float) and math.isfinite(value) else str(value)


def _step(path: str, number: int, as_json: bool) -> None:
    import mmreplay

    from . import report

    summary = mmreplay.inspect(path)
    with mmreplay.open(path) as buffer:
        step = step_id(buffer.ids, number)
        batch = buffer.get(step)
        index, episode = next(pair for pair in enumerate(buffer.episodes()) if step in pair[1].ids)
        facts = {
            "id": step,
            "episode": episode.id,
            "env": episode.env,
            "t": episode.offset + int(episode.ids.searchsorted(step)),
            "priority": None if summary["alpha"] is None else float(buffer.priorities([step])[0]),
        }
    if as_json:
        terminal.show_json({**facts, "fields": _as_json(batch)})
    else:
        values = {field["name"]: reduce(getitem, field["path"], batch) for field in summary["fields"]}
        terminal.show(*report.step(facts, index, values))


@click.command(epilog=_EXAMPLES, short_help="Summarise a store, or show its episodes or a step.")
@click.argument("path")
@click.option("--episodes", is_flag=True, help="List every episode.")
@choosing.where_option
@click.option("--step", type=int, metavar="ID", help="Show one step. -1 is the newest.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def inspect(path: str, episodes: bool, where: choosing.Conditions, step: int | None, as_json: bool) -> None:
    """Describe the last commit of the store at PATH. The store may be in use meanwhile."""
    if where and not episodes:
        raise click.UsageError("--where chooses what --episodes lists. Pass that too")
    if step is not None:
        if episodes:
            raise click.UsageError("--episodes and --step show different things. Choose one")
        _step(path, step, as_json)
        return
    import mmreplay

    from . import report

    summary = mmreplay.inspect(path, episodes=episodes or not as_json)
    if episodes:
        chosen = choosing.choose(summary["episode_list"], None, where, itemgetter("labels"))
        summary["episode_list"] = [episode for _, episode in chosen]
    if as_json:
        terminal.show_json(summary)
    else:
        terminal.show(*(report.episodes(chosen) if episodes else report.summary(summary)))
