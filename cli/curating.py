"""``label`` and ``drop``."""

import sys
from typing import Any

import click

from . import choosing, terminal
from .choosing import Assignment, Chosen
from .terminal import counted

_LABEL_EXAMPLES = """\b
Examples:
  mmreplay label data/arm --episodes 3,7 success=false
  mmreplay label data/arm --episodes -1 camera=wrist attempts=3
  mmreplay label data/arm --where success=true split=train
"""
_DROP_EXAMPLES = """\b
Examples:
  mmreplay drop data/arm --episodes 3,7
  mmreplay drop data/arm --where success=false --yes
"""
_MOST_SHOWN = 20


def _needs_choice(episodes: Any, where: Any) -> None:
    if episodes is None and not where:
        raise click.UsageError("choose episodes with --episodes or --where. For all of them, pass --episodes :")


@click.command(epilog=_LABEL_EXAMPLES, short_help="Give episodes labels, such as success=false.")
@click.argument("path")
@click.argument("labels", nargs=-1, required=True, type=Assignment(), metavar="NAME=VALUE...")
@choosing.episodes_option
@choosing.where_option
def label(path: str, labels: tuple[tuple[str, Any], ...], episodes: Any, where: Any) -> None:
    """Merge labels into those of some episodes of the store at PATH. A value is read as JSON, or else as text."""
    _needs_choice(episodes, where)
    import mmreplay

    with mmreplay.open(path, "r+", commit_interval=None) as buffer:
        chosen = choosing.choose_in(buffer, episodes, where)
        choosing.require_some(chosen)
        # If any refuses them, as for their size, it is one of those with the most. Then none has been changed.
        for _, episode in sorted(chosen, key=lambda pair: -choosing.size_with(pair[1].labels, dict(labels))):
            buffer.label(episode, dict(labels))
    terminal.show(f"Labelled {counted(len(chosen), 'episode')}")


def _preview(chosen: Chosen, flagged: bool) -> list[str]:
    from . import report

    def entry(episode: Any) -> dict[str, Any]:
        facts = {name: getattr(episode, name) for name in ("id", "env", "offset", "terminated", "truncated", "labels")}
        return facts | {"length": len(episode), "return": episode.total_reward}

    more = [f"and {len(chosen) - _MOST_SHOWN:,} more"] if len(chosen) > _MOST_SHOWN else []
    return [*report.episodes([(number, entry(episode)) for number, episode in chosen[:_MOST_SHOWN]], flagged), *more]


@click.command(epilog=_DROP_EXAMPLES, short_help="Remove episodes for good.")
@click.argument("path")
@choosing.episodes_option
@choosing.where_option
@click.option("--yes", is_flag=True, help="Do not ask first.")
def drop(path: str, episodes: Any, where: Any, yes: bool) -> None:
    """Show some episodes of the store at PATH, ask, and remove them. Later episodes get lower numbers.

    Their room on disk is freed by compact.
    """
    _needs_choice(episodes, where)
    import mmreplay

    with mmreplay.open(path, "r+", commit_interval=None) as buffer:
        if not (chosen := choosing.choose_in(buffer, episodes, where)):
            terminal.show("No episode matches, so none was dropped")
            return
        found, steps = mmreplay.inspect(path), counted(sum(len(episode) for _, episode in chosen), "step")
        what = f"{len(chosen):,} of {counted(found['episodes'], 'episode')} ({steps})"
        terminal.show(*_preview(chosen, found["flagged"]))
        if not yes:
            click.echo(f"Drop {what} for good? [y/N] ", nl=False, err=True)
            if (sys.stdin.readline() if sys.stdin else "").strip().lower() not in ("y", "yes"):
                raise click.ClickException("nothing was dropped. To go ahead without being asked, pass --yes")
        buffer.drop([episode for _, episode in chosen])
    terminal.show(f"Dropped {what}. To free their room, run: mmreplay compact {path}")
