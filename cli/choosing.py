"""Choosing episodes on the command line: by their numbers, and by their labels."""

import json
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import click

from .options import Ranges

Chosen = list[tuple[int, Any]]  # episodes, each with its number
Conditions = Sequence[tuple[str, Any]]
_FEW, _MANY_STEPS = 3, 100_000


def _value(text: str) -> Any:
    """What is not strict JSON, such as 007 or NaN, is text."""
    try:
        value = json.loads(text.lower() if text.lower() in ("true", "false") else text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    return value


class Assignment(click.ParamType):
    name = "label"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[str, Any]:
        name, equals, text = str(value).partition("=")
        if not name or not equals:
            self.fail(f"got {value!r}, expected NAME=VALUE, such as success=false", param, ctx)
        return name, _value(text)


episodes_option = click.option(
    "--episodes", type=Ranges(), help="By number, as inspect --episodes lists them: 3, 0:10, -1 or 0,4."
)
where_option = click.option(
    "--where",
    type=Assignment(),
    multiple=True,
    metavar="NAME=VALUE",
    help="Only episodes with this label, or for NAME=null, without it. May be repeated.",
)


def _matches(labels: dict[str, Any], where: Conditions) -> bool:
    """To Python, false equals 0. To JSON it does not."""
    pairs = ((labels.get(name), wanted) for name, wanted in where)
    return all(found == wanted and isinstance(found, bool) == isinstance(wanted, bool) for found, wanted in pairs)


def choose(
    listed: Sequence[Any],
    parts: list[int | slice] | None,
    where: Conditions,
    labels_of: Callable[[Any], dict[str, Any]] = attrgetter("labels"),
) -> Chosen:
    """The episodes that have one of these numbers, if any are given, and meet every condition."""
    numbers, found = range(len(listed)), set[int]()
    for part in [slice(None)] if parts is None else parts:
        if isinstance(part, int) and not -len(listed) <= part < len(listed):
            raise click.ClickException(
                f"there is no episode {part}: the store has {len(listed):,}, numbered from 0 as by inspect --episodes"
            )
        found.update(numbers[part] if isinstance(part, slice) else [numbers[part]])
    if where:
        names = {name for episode in listed for name in labels_of(episode)}
        if unknown := [name for name, wanted in where if name not in names and wanted is not None]:
            known = f"The labels are {', '.join(sorted(names)[:32])}" if names else "No episode has labels"
            raise click.ClickException(f"--where: no episode has a label named {unknown[0]!r}. {known}")
    return [(n, listed[n]) for n in sorted(found) if not where or _matches(labels_of(listed[n]), where)]


def choose_in(buffer: Any, parts: list[int | slice] | None, where: Conditions) -> Chosen:
    """Where there are very many episodes, looking a few up is much quicker than listing all."""
    import mmreplay

    single = [part for part in parts or () if isinstance(part, int)]
    if single == parts and not where and len(single) <= _FEW and len(buffer) >= _MANY_STEPS:
        entries = [mmreplay.inspect(buffer.path, episode=number)["episode"] for number in single]
        numbers = {entry["id"]: entry["number"] for entry in entries}
        return [(numbers[episode.id], episode) for episode in buffer.view(list(numbers)).episodes()]
    return choose(buffer.episodes(), parts, where)


def require_some(chosen: Chosen) -> None:
    if not chosen:
        raise click.ClickException("no episode matches. To see them, run inspect --episodes")


def size_with(labels: dict[str, Any], more: dict[str, Any]) -> int:
    return len(json.dumps(labels | more))
