"""Importing this makes a ``Batch`` a JAX PyTree, so that it can be passed to ``jit``, ``vmap`` and ``device_put``.

Its leaves are the numeric fields, and the facts of the draw such as ``weights``. JAX has no text, so that is left out.
"""

# ruff: noqa: E402
from collections.abc import Iterable
from typing import Any, NamedTuple

from mmreplay.batch import Batch, all_facts, is_text
from mmreplay.values import checks, trees

checks.require("jax", "jax")

from jax import tree_util

__all__: list[str] = []


class _Names(NamedTuple):
    """Of a batch's leaves: the fields come first, and then the facts."""

    fields: tuple[trees.Path, ...]
    facts: tuple[str, ...]


def _flatten(batch: Batch) -> tuple[list[tuple[Any, Any]], _Names]:
    fields = {path: value for path, value in trees.walk(batch) if not is_text(value)}
    facts = all_facts(batch)
    leaves: list[tuple[Any, Any]] = []
    for path, value in fields.items():
        leaves.append((tree_util.DictKey("/".join(path)), value))
    for name, value in facts.items():
        leaves.append((tree_util.GetAttrKey(name), value))
    return leaves, _Names(tuple(fields), tuple(facts))


def _unflatten(names: _Names, leaves: Iterable[Any]) -> Batch:
    values = list(leaves)
    field_count = len(names.fields)
    fields = trees.build(zip(names.fields, values[:field_count], strict=True))
    facts = dict(zip(names.facts, values[field_count:], strict=True))
    return Batch(fields, facts)


tree_util.register_pytree_with_keys(Batch, _flatten, _unflatten)
