"""Which fields a key names, and what finding them costs."""

import pickle

import numpy as np
import pytest

import mmreplay
from mmreplay.values.schema import Leaf, Schema

PATHS = [("a", "b", "c"), ("a", "b", "d"), ("a", "e"), ("a/e",), ("f/g", "h"), ("f", "g/i")]


def schema_of(paths):
    return Schema([Leaf(path, np.dtype("f4"), (), f"x{n}", "column") for n, path in enumerate(paths)], False)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        (("a",), PATHS[:3]),
        (("a", "b", "d"), [("a", "b", "d")]),
        (("a/b",), PATHS[:2]),
        (("a", "b/c"), [("a", "b", "c")]),
        (("a", "e"), [("a", "e")]),
        (("a/e",), [("a/e",)]),
        (("f/g/h",), [("f/g", "h")]),
        (("f", "g", "i"), [("f", "g/i")]),
        (("a/",), []),
        (("b",), []),
    ],
)
def test_a_slash_parts_names_unless_a_name_has_it(key, expected):
    assert [leaf.path for leaf in schema_of(PATHS).named(key)] == expected


def test_looking_up_fields_adds_nothing_to_a_pickle():
    schema = schema_of(PATHS)
    before = pickle.dumps(schema)
    assert schema.named(("a/b",))
    assert pickle.dumps(schema) == before


@pytest.mark.parametrize("nested", [False, True])
def test_an_update_compares_each_key_with_only_a_few_fields(path, nested):
    compared = []

    class Key(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            compared.append(other)
            return str.__eq__(self, other)

    def field(value):
        return {"part": value} if nested else value

    names = [f"field{n}" for n in range(100)]
    with mmreplay.ReplayBuffer(path, 10) as buffer:
        buffer.add(0.0, extras={name: field(0) for name in names})
        buffer.update([0], {Key(name): field([n]) for n, name in enumerate(names)})
        batch = buffer.get([0])
    assert [batch[f"{name}/part" if nested else name][0] for name in names] == list(range(100))
    assert len(compared) <= 10 * len(names)
