import gc
import itertools

import pytest

import mmreplay
from mmreplay.runtime.caching import cached_property
from tests.durability.processes import in_child


class Pair:
    def __init__(self):
        self.first = [1]

    @cached_property
    def second(self):
        return [2]


def read_while_collecting(objects, read):
    """Read each object, and once more from inside a collection, as a thread would that got its turn there."""
    for skipped, target in enumerate(objects):
        collections = itertools.count()

        def meanwhile(phase, info, skipped=skipped, target=target, collections=collections):
            if phase == "start" and next(collections) == skipped // 2:
                read(target)

        gc.collect()
        held = [{} for _ in range(200)]  # A dict that is reused never starts a collection.
        gc.callbacks.append(meanwhile)
        gc.set_threshold(gc.get_count()[0] + skipped % 2)
        read(target)
        gc.set_threshold(700)
        gc.callbacks.pop()
        del held


def test_a_value_is_computed_once():
    pair = Pair()
    assert pair.second == [2] and pair.second is pair.second and pair.second is not Pair().second


@pytest.mark.parametrize("kind", ["property", "episode"])
def test_no_object_gets_two_dicts(kind, path):
    """The spare one would outlive the values that they share, and crash a later collection."""

    def count_spare_dicts():
        if kind == "property":
            objects, read, key = [Pair() for _ in range(8)], lambda pair: pair.second, "first"
        else:
            with mmreplay.ReplayBuffer(path, 8) as buffer:
                buffer.extend([[0.0]] * 8, terminated=[True] * 8)
                objects, read, key = buffer.episodes(), lambda episode: episode.labels, "_listing"
        read_while_collecting(objects, read)
        values = {id(vars(target)[key]) for target in objects}
        holders = [found for found in gc.get_objects() if type(found) is dict and id(found.get(key)) in values]
        return len({id(holder) for holder in holders} - {id(vars(target)) for target in objects})

    assert in_child(count_spare_dicts) == 0
