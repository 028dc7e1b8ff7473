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


class Finder:
    """Looks up which of some paths a key names, in a time that does not grow with their number."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._by_prefix: dict[Path, list[Path]] = {}
        self._by_text: dict[str, list[Path]] = {}
        for path in paths:
            for length in range(len(path) + 1):
                self._by_prefix.setdefault(path[:length], []).append(path)
                if length:
                    self._by_text.setdefault("/".join(path[:length]), []).append(path)

    def under(self, prefix: Path) -> Sequence[Path]:
        return self._by_prefix.get(prefix, ())

    def named(self, key: Path) -> Sequence[Path]:
        """The paths at or under a key, in which a slash parts names, unless a name has that very slash."""
        return self.under(key) or self._by_text.get("/".join(key), ())


def spelled_out(tree: Any, paths: Sequence[Path]) -> Any:
    """A setting by key with no keys such as "obs/top", but for those that name nothing. The more exact key wins."""
    if not isinstance(tree, Mapping):
        return tree
    settings = dict(walk(tree))
    if not any("/" in "".join(key) for key in settings):
        return tree
    finder = Finder(paths)
    by_path = []
    for key in sorted(settings, key=lambda key: len("/".join(key))):  # A longer key overwrites a shorter one.
        found = finder.named(key)
        if not found:
            found = [("/".join(key),)]  # kept, for the caller to refuse by name
        by_path += [(path, settings[key]) for path in found]
    return build(by_path)


def apply(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """``function`` of each leaf, together with the same leaf of the other trees."""
    if not isinstance(tree, dict):
        return function(tree, *others)
    result = {}
    for key, branch in tree.items():
        other_branches = [other[key] for other in others]
        result[key] = apply(function, branch, *other_branches)
    return result
