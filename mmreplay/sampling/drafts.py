"""What transitions and sequences share: the choice of fields, and a batch that is chosen but not yet decoded."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from mmreplay.batch import Batch, Weights, set_weights
from mmreplay.disk.reading import Reading
from mmreplay.errors import ArgumentError
from mmreplay.values import trees
from mmreplay.values.schema import Leaf, Schema

INDEX_BYTES = 64  # about what choosing and finding one step takes, beside its values


class Draft:
    """Made under the store's lock. What is left needs none: decoding, and then ``build``, which may run user code."""

    __slots__ = ("_build", "ids", "is_stale", "reading", "weights")
    is_stale: Callable[[], bool]  # only for one that is drawn ahead: whether one of its steps has been edited since

    def __init__(self, reading: Reading, build: Callable[[], Batch], ids: np.ndarray) -> None:
        """``ids`` has every step whose fields go into the batch."""
        reading.pin()
        self.reading = reading
        self._build = build
        self.ids = ids
        self.weights: Weights | None = None

    def finish(self) -> Batch:
        self.reading.decode()
        batch = self._build()
        if self.weights is not None:
            set_weights(batch, self.weights)
        return batch


def named(schema: Schema, field: Any) -> list[Leaf]:
    """The leaves of a field, given as a name, as in "obs" or "obs/top", or as a tuple of keys."""
    path = field if isinstance(field, tuple) and field else (field,)
    leaves = schema.named(path) if all(isinstance(key, str) for key in path) else []
    if not leaves:
        raise ArgumentError(f"fields: got {field!r}, expected some of {', '.join(map(repr, schema.fields))}")
    return leaves


def chosen(schema: Schema, fields: Any) -> tuple[Leaf, ...]:
    """The leaves that a ``fields`` argument asks for."""
    if fields is None:
        return schema.leaves
    if isinstance(fields, dict) and any(part is not None for part in fields.values()):
        raise ArgumentError("fields: got slices of time, which only sequences have. Pass a list of names")
    if isinstance(fields, str) or not isinstance(fields, Iterable):
        fields = [fields]
    wanted: set[Leaf] = set()
    for field in fields:
        wanted.update(named(schema, field))
    return tuple(leaf for leaf in schema.leaves if leaf in wanted)


def nester(schema: Schema, leaves: Sequence[Leaf]) -> Callable[[Iterable[np.ndarray]], dict[str, Any]]:
    """A function from a value for each leaf to a batch's fields."""
    # Passing zip a keyword makes it slower, and these run for every batch.
    if schema.is_flat:
        names = [leaf.path[0] for leaf in leaves]
        return lambda values: dict(zip(names, values))  # noqa: B905
    paths = [leaf.path for leaf in leaves]
    return lambda values: trees.build(zip(paths, values))  # noqa: B905
