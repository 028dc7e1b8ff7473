"""Choosing episodes on the command line: by their numbers, and by their labels."""

import json
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import click

from .options import Ranges

Chosen = list[tuple[int, Any]]  # episodes, each with its number
Conditions = Sequence[tuple[str, Any]]
_FEW = 3  # Up to this many episodes are looked up one by one,
_MANY_STEPS = 100_000  # in a store with at least this many steps.


def _value(text: str) -> Any:
    """What is not strict JSON, such as 007 or NaN, is text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        value = json.loads(text)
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


_MOST_NAMED = 32


def _matches(labels: dict[str, Any], where: Conditions) -> bool:
    """To Python, false equals 0. To JSON it does not."""
    for name, wanted in where:
        found = labels.get(name)
        if found != wanted or isinstance(found, bool) != isinstance(wanted, bool):
            return False
    return True


def _numbers(parts: list[int | slice] | None, count: int) -> Sequence[int]:
    """The numbers that these parts name among so many episodes, in order. With no parts, all."""
    every = range(count)
    if parts is None:
        return every
    found: set[int] = set()
    for part in parts:
        if isinstance(part, slice):
            found.update(every[part])
        elif -count <= part < count:
            found.add(every[part])
        else:
            raise click.ClickException(
                f"there is no episode {part}: the store has {count:,}, numbered from 0 as by inspect --episodes"
            )
    return sorted(found)


def _check_names(where: Conditions, labels: Iterable[dict[str, Any]]) -> None:
    """A name that no episode has is taken for a typing error, unless the condition asks for its absence."""
    names: set[str] = set()
    for each in labels:
        names.update(each)
    for name, wanted in where:
        if name not in names and wanted is not None:
            known = f"The labels are {', '.join(sorted(names)[:_MOST_NAMED])}" if names else "No episode has labels"
            raise click.ClickException(f"--where: no episode has a label named {name!r}. {known}")


def choose(
    listed: Sequence[Any],
    parts: list[int | slice] | None,
    where: Conditions,
    labels_of: Callable[[Any], dict[str, Any]] = attrgetter("labels"),
) -> Chosen:
    """The episodes that have one of these numbers, if any are given, and meet every condition."""
    chosen = [(number, listed[number]) for number in _numbers(parts, len(listed))]
    if not where:
        return chosen
    _check_names(where, map(labels_of, listed))
    return [(number, episode) for number, episode in chosen if _matches(labels_of(episode), where)]


def choose_in(buffer: Any, parts: list[int | slice] | None, where: Conditions) -> Chosen:
    """Where there are very many episodes, looking a few up is much quicker than listing all."""
    import mmreplay

    single = [part for part in parts or () if isinstance(part, int)]
    is_a_few_numbers = single == parts and not where and len(single) <= _FEW
    if is_a_few_numbers and len(buffer) >= _MANY_STEPS:
        entries = [mmreplay.inspect(buffer.path, episode=number)["episode"] for number in single]
        numbers = {entry["id"]: entry["number"] for entry in entries}
        return [(numbers[episode.id], episode) for episode in buffer.view(list(numbers)).episodes()]
    return choose(buffer.episodes(), parts, where)


def require_some(chosen: Chosen) -> None:
    if not chosen:
        raise click.ClickException("no episode matches. To see them, run inspect --episodes")
