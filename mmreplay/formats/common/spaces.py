"""Gymnasium spaces as Minari describes them in JSON."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmreplay.errors import ArgumentError
from mmreplay.formats.common import columns

Space = dict[str, Any]


def parts_of(space: Space) -> dict[str, Space] | None:
    """The spaces within a Dict or a Tuple, by the keys that they have in a store."""
    parts = space.get("subspaces")
    return {f"_index_{index}": part for index, part in enumerate(parts)} if isinstance(parts, list) else parts


def _each_box(space: Space, change: Any) -> Space:
    if (parts := space.get("subspaces")) is None:
        return (
            space | {side: change(space, space[side]) for side in ("low", "high")} if space["type"] == "Box" else space
        )
    if isinstance(parts, list):
        return space | {"subspaces": [_each_box(part, change) for part in parts]}
    return space | {"subspaces": {key: _each_box(part, change) for key, part in parts.items()}}


def shortened(space: Space) -> Space:
    """With one number for a bound that is the same everywhere. An image's would not fit in a store's meta."""
    return _each_box(space, lambda _, bound: same.item() if (same := np.unique(bound)).size == 1 else bound)


def spelled_out(space: Space) -> Space:
    return _each_box(space, lambda box, bound: np.broadcast_to(bound, box["shape"]).tolist())


def has_image(space: Space) -> bool:
    """Whether Minari takes any of it for an image."""
    if (parts := parts_of(space)) is not None:
        return any(map(has_image, parts.values()))
    shape = space.get("shape", ())
    return space.get("dtype") == "uint8" and len(shape) in (2, 3) and min(shape[:2]) >= 32


def describes(space: Space, node: Any) -> bool:
    """Whether a space has the keys and shapes of a column, or of a dict of them."""
    parts = parts_of(space)
    if parts is not None and isinstance(node, Mapping):
        return parts.keys() == node.keys() and all(describes(parts[key], node[key]) for key in parts)
    if parts is not None or isinstance(node, Mapping) or (space["type"] == "Text") != columns.is_text(node):
        return False
    return tuple(space.get("shape", node.shape[1:])) == node.shape[1:]


def inferred(node: Any) -> Space:
    """A space that holds a column, or a dict of them. A Box is as wide as its dtype."""
    if isinstance(node, Mapping):
        parts = [f"_index_{index}" for index in range(len(node))]
        if set(parts) == set(node):
            return {"type": "Tuple", "subspaces": [inferred(node[part]) for part in parts]}
        return {"type": "Dict", "subspaces": {key: inferred(child) for key, child in node.items()}}
    dtype, shape = node.dtype, node.shape[1:]
    if columns.is_text(node):
        if shape:
            raise ArgumentError("Minari has no space for an array of texts. Choose another format")
        texts = {text for _, values in columns.pieces(node) for text in values}
        letters = "".join(sorted(set().union(*texts)))
        return {"type": "Text", "max_length": max(1, *map(len, texts)), "min_length": 0, "charset": letters}
    if dtype.kind == "c":
        raise ArgumentError("Minari has no space for complex observations or actions. Choose another format")
    if dtype == np.int64 and not shape:
        bounds = np.array([(values.min(), values.max()) for _, values in columns.pieces(node)])
        start = min(0, int(bounds.min()))
        if (size := int(bounds.max()) - start + 1) < 2**62:
            return {"type": "Discrete", "dtype": "int64", "start": start, "n": size}
    limits: Any = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype).min, np.iinfo(dtype).max
    low, high = (np.full(shape, limit, dtype).tolist() for limit in limits)
    return {"type": "Box", "dtype": dtype.name, "shape": shape, "low": low, "high": high}
