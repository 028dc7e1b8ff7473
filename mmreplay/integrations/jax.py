"""Importing this makes a ``Batch`` a JAX PyTree, so that it can be passed to ``jit``, ``vmap`` and ``device_put``.

Its leaves are the numeric fields, and the facts of the draw such as ``weights``. JAX has no text, so that is left out.
"""

# ruff: noqa: E402
from collections.abc import Iterable
from typing import Any

from mmreplay.batch import Batch, facts_of, is_text
from mmreplay.values import checks, trees

checks.require("jax", "jax")

from jax import tree_util

__all__: list[str] = []

Names = tuple[tuple[trees.Path, ...], tuple[str, ...]]  # of the fields, and of the facts


def _flatten(batch: Batch) -> tuple[list[tuple[Any, Any]], Names]:
    fields = {path: value for path, value in trees.walk(batch) if not is_text(value)}
    facts = dict(sorted({**facts_of(batch), "weights": batch.weights}.items()))
    leaves: list[tuple[Any, Any]] = [(tree_util.DictKey("/".join(path)), value) for path, value in fields.items()]
    leaves += [(tree_util.GetAttrKey(name), value) for name, value in facts.items()]
    return leaves, (tuple(fields), tuple(facts))


def _unflatten(names: Names, leaves: Iterable[Any]) -> Batch:
    (paths, facts), values = names, list(leaves)
    fields = trees.build(zip(paths, values[: len(paths)], strict=True))
    return Batch(fields, dict(zip(facts, values[len(paths) :], strict=True)))


tree_util.register_pytree_with_keys(Batch, _flatten, _unflatten)
