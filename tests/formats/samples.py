"""Steps that identify themselves, as flat arrays, and what a store holds, in the same form."""

import mmreplay
from tests.model import VECTOR, World, assert_same, stack

LENGTHS = (5, 3, 7, 4)
ENDS = ("terminated", "truncated", "terminated", "truncated")


def episodes(kind=VECTOR, lengths=LENGTHS, ends=ENDS):
    world = World(kind)
    played = []
    for length, end in zip(lengths, ends, strict=True):
        world.reset(0)
        played.append([world.step(0, end if t == length - 1 else None) for t in range(length)])
    return played


def flat(kind=VECTOR, lengths=LENGTHS, ends=ENDS):
    return stack([step for episode in episodes(kind, lengths, ends) for step in episode])


def contents(path):
    """Every step, episode by episode, and the episodes' lengths."""
    with mmreplay.open(path) as buffer:
        listed = buffer.episodes()
        return dict(buffer.get([i for episode in listed for i in episode.ids])), tuple(map(len, listed))


def assert_holds(path, expected, lengths=LENGTHS):
    steps, found = contents(path)
    assert_same(steps, expected)
    assert found == tuple(lengths)
    assert mmreplay.verify(path) == []


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
