"""Numbers and lists of names, as messages and notes give them."""

from collections.abc import Iterable


def counted(number: int, noun: str) -> str:
    if number == 1:
        return f"{number:,} {noun}"
    return f"{number:,} {noun}s"


def listed(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    text = ", ".join(map(repr, names[:most]))
    if len(names) > most:
        text += f" and {len(names) - most:,} more"
    return text
