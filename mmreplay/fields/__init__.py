"""The ways to hold a field. A new kind is a subclass of ``Field`` in a file here, and an entry in KINDS."""

from collections.abc import Sequence

from mmreplay.fields.base import ArraySchema, Field
from mmreplay.fields.frames import Frames
from mmreplay.fields.mapped import Mapped
from mmreplay.fields.packed import LINK_ARRAYS, Packed
from mmreplay.fields.revised import Revised
from mmreplay.fields.text import Text
from mmreplay.schema import Leaf, Schema

# A leaf of a new store is held by the first kind that takes it.
KINDS: dict[str, type[Field]] = {kind.place: kind for kind in (Field, Text, Frames, Packed, Mapped, Revised)}


def place_for(leaf: Leaf, others: Sequence[Leaf]) -> str:
    return next(place for place, kind in KINDS.items() if kind.takes(leaf, others))


def arrays_of(schema: Schema | None) -> list[ArraySchema]:
    """The arrays of these fields and of the links between steps. The step table's come first."""
    arrays = [array for leaf in schema.leaves for array in KINDS[leaf.place].arrays(leaf)] if schema else []
    return sorted([*LINK_ARRAYS, *arrays], key=lambda array: not array.is_column) if schema else []
