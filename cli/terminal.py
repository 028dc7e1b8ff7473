"""All that the command prints. Results go to stdout and messages to stderr, and both are only ever plain text."""

import json
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click


def plain(text: str) -> str:
    """Text with its control characters spelled out, so that a name from a file cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character).strip("'") for character in text)


def can_show(text: str) -> bool:
    return text.encode(sys.stdout.encoding, "ignore").decode(sys.stdout.encoding) == text


def _echo(line: str, *, err: bool) -> None:
    encoding = (sys.stderr if err else sys.stdout).encoding
    click.echo(plain(line).encode(encoding, "backslashreplace").decode(encoding), err=err)


def show(*lines: str) -> None:
    for line in lines:
        _echo(line, err=False)


def show_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def tell(message: str) -> None:
    _echo(message, err=True)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5 or unit == "TB":
            break
        count /= 1000
    return f"{count:.3g} {unit}"


def table(rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Aligned lines that are never wrapped or cut, so that grep and awk can read them."""
    from rich.cells import cell_len

    cells = [list(map(plain, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(index: int, cell: str) -> str:
        padding = " " * (widths[index] - cell_len(cell))
        return padding + cell if index in right else cell + padding

    def line(row: list[str]) -> str:
        return "  ".join(padded(index, cell) for index, cell in enumerate(row)).rstrip()

    return [line(row) for row in cells]


@contextmanager
def progress(title: str) -> Iterator[Callable[[int, int], None] | None]:
    """A callback that draws a bar on stderr, or None if that is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, start=False)

        def report(done: int, total: int) -> None:
            bar.start_task(task)
            bar.update(task, completed=done, total=total)

        yield report
