"""Nested dicts of values, and the paths that lead to their leaves."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mmreplay.errors import FieldError
from mmreplay.runtime import limits
from mmreplay.values import checks

Path = tuple[str, ...]


def label(path: Path) -> str:
    """A path as the caller would write it: ``obs['pixels']``."""
    head = path[0] if path[0].isidentifier() else repr(path[0])
    return head + "".join(f"[{key!r}]" for key in path[1:])


def is_name(key: Any) -> bool:
    return checks.is_text(key) and len(key) <= limits.NAME_LENGTH


def walk(tree: Mapping[str, Any], prefix: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path. Refuses keys and nesting that a store cannot hold."""
    where = label(prefix) if prefix else "fields"
    if len(prefix) >= limits.NESTING:
        raise FieldError(f"{where}: nested more than {limits.NESTING} deep")
    if prefix and not tree:
        raise FieldError(f"{where}: got an empty dict, expected at least one value")
    for key, value in tree.items():
        if not is_name(key):
            raise FieldError(
                f"{where}: got the key {key!r:.80}, expected text of at most {limits.NAME_LENGTH} characters"
            )
        if isinstance(value, Mapping):
            yield from walk(value, (*prefix, str(key)))
        else:
            yield (*prefix, str(key)), value


def build(leaves: Iterable[tuple[Path, Any]]) -> dict[str, Any]:
    """The inverse of ``walk``."""
    tree: dict[str, Any] = {}
    for path, value in leaves:
        node = tree
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = value
    return tree


def named(paths: Sequence[Path], key: Path) -> list[Path]:
    """The paths at or under a key, in which a slash parts names, unless a name has that very slash."""
    if found := [path for path in paths if path[: len(key)] == key]:
        return found
    text = "/".join(key)
    return [path for path in paths if any("/".join(path[:n]) == text for n in range(1, len(path) + 1))]


def spelled_out(tree: Any, paths: Sequence[Path]) -> Any:
    """A setting by key with no keys such as "obs/top", but for those that name nothing. The more exact key wins."""
    entries = list(walk(tree)) if isinstance(tree, Mapping) and tree else []
    if not any("/" in name for key, _ in entries for name in key):
        return tree
    entries.sort(key=lambda entry: len("/".join(entry[0])))
    return build((path, value) for key, value in entries for path in named(paths, key) or [("/".join(key),)])


def apply(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """``function`` of each leaf, together with the same leaf of the other trees."""
    if isinstance(tree, dict):
        return {key: apply(function, value, *(other[key] for other in others)) for key, value in tree.items()}
    return function(tree, *others)
