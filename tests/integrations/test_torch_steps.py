"""StepDataset: its items, their collation, and what they are once the store has moved on."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate
from torch.utils.data._utils.collate import collate, default_collate_fn_map

import mmreplay
from mmreplay.integrations.torch import StepDataset
from tests.crossing.internals import begin_at
from tests.model import KINDS, ListBuffer, World, assert_same, leaves, play

pytestmark = [pytest.mark.usefixtures("no_fsync"), pytest.mark.filterwarnings("ignore:This DataLoader will create")]

OPTIONS = [
    {},
    {"n_step": 3, "gamma": 0.5},
    {"history": 3, "fields": ["obs/pixels", "task"]},
    {"recent": 50},
    {"length": 4},
    {"length": 3, "before": 2, "pad": "edge", "cross_episodes": True},
    {"length": 4, "before": 1, "pad": None, "recent": 120},
    {"length": 5, "stride": 3, "complete": True, "fields": {"obs": slice(0, 1), "action": None, "task": slice(1, 3)}},
]


class Store:
    """One that has wrapped, with two environments, nested keys, text and a dropped episode."""

    def __init__(self, path, steps=230):
        kind = KINDS["dict"]
        self.buffer = mmreplay.ReplayBuffer(path, 200, **kind.settings, alpha=0.5, seed=0)
        self.model = ListBuffer(200)
        self.world = World(kind, wide=True, text=True)
        self.play(steps)
        self.buffer.drop(100)
        self.model.drop([100])

    def play(self, steps):
        play(self.buffer, self.model, self.world, steps, envs=2, seed=steps)


@pytest.fixture
def store(path):
    store = Store(path)
    with store.buffer:
        yield store


def counting(path, steps=20, capacity=None, episode=10):
    """Each step's observation is its id."""
    buffer = mmreplay.ReplayBuffer(path, capacity)
    count_on(buffer, steps, episode)
    return buffer


def count_on(buffer, steps, episode=10):
    ids = np.arange(buffer.ids.stop, buffer.ids.stop + steps)
    buffer.extend(ids, reward=np.ones(steps), terminated=ids % episode == episode - 1)


def whole(dataset):
    (batch,) = DataLoader(dataset, batch_size=len(dataset))
    return batch


def arrays(batch):
    return {key: np.array(value, object) if isinstance(value, list) else value for key, value in leaves(batch).items()}


def assert_same_batches(batch, expected):
    assert_same(arrays(batch), arrays(expected))


def epoch_in_order(source, options):
    (batch,) = source.epoch(10_000, **options)
    order = np.argsort(batch.anchors if "length" in options else batch.ids)
    return {key: value[order] for key, value in leaves(batch.to_dict()).items() if key != "weights"}


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("source", ["path", "buffer", "episodes", "ids"])
def test_the_items_are_an_epochs_in_order_of_id(store, path, source, options, both_paths):
    buffer = store.buffer
    buffer.commit()
    views = {"episodes": buffer.view(buffer.episodes()[::2]), "ids": buffer.view(ids=buffer.ids[::3])}
    view = views.get(source, buffer)
    dataset = StepDataset(path if source == "path" else view, float64=True, **options)
    assert_same_batches(whole(dataset), epoch_in_order(view, options))


def test_an_item_is_a_plain_dict_of_tensors_and_text(store):
    first = store.model.ids[0]
    fields = store.model.steps[first].fields
    item = StepDataset(store.buffer)[0]
    assert type(item) is type(item["obs"]) is dict and type(item["task"]) is str
    assert all(type(value) is torch.Tensor for key, value in leaves(item).items() if key != "task")
    assert_same(item, {**fields, "reward": np.float32(fields["reward"]), "ids": first})

    ids = store.model.chain(first, 60, store.model.following)
    padding = 60 - len(ids)
    window = StepDataset(store.buffer, length=60, fields=iter(["task"]))[0]
    assert list(window) == ["task", "ids", "anchors", "valid", "is_first"]
    assert window["ids"].tolist() == ids + [-1] * padding
    assert window["valid"].tolist() == [True] * len(ids) + [False] * padding
    assert window["task"] == [store.model.steps[i].fields["task"] for i in ids] + [""] * padding


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_batch_is_what_its_items_collate_to(store, options):
    dataset = StepDataset(store.buffer, **options)
    indices = [7, 0, -1, 7, 12]
    expected = default_collate([dataset[index] for index in indices])
    at_once = default_collate(dataset.__getitems__(indices))
    assert type(at_once) is type(expected) is dict
    assert_same_batches(at_once, expected)
    assert_same_batches(default_collate(list(dataset.__getitems__(indices))), expected)
    assert_same_batches(whole(Subset(dataset, indices)), expected)
    assert_same_batches(whole(ConcatDataset([Subset(dataset, indices[:2]), Subset(dataset, indices[2:])])), expected)
    if "task" in expected:
        assert expected["task"] == at_once["task"] == [dataset[index]["task"] for index in indices]


def test_a_loader_reads_a_batch_in_one_call_and_does_not_stack_it(store, monkeypatch):
    dataset = StepDataset(store.buffer, length=2)
    monkeypatch.delattr(StepDataset, "__getitem__")
    monkeypatch.delattr(torch, "stack")
    assert whole(dataset)["anchors"].tolist() == store.model.ids


def change_first(items):
    items[0]["obs"] = torch.tensor(-1)
    return items


def change_each(items):
    for item in items:
        item["obs"] = -item["obs"]
    return items


def sort(items):
    items.sort(key=lambda item: -item["obs"])
    return items


def remove_first(items):
    del items[0]
    return items


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (change_first, [-1, 1, 2]),
        (change_each, [0, -1, -2]),
        (sort, [2, 1, 0]),
        (remove_first, [1, 2]),
        (lambda items: items[1:] + items, [1, 2, 0, 1, 2]),
        (lambda items: remove_first(copy.copy(items)) + items, [1, 2, 0, 1, 2]),
        (lambda items: pickle.loads(pickle.dumps(items)), [0, 1, 2]),
    ],
)
def test_a_collate_function_can_change_the_items(path, change, expected):
    with counting(path, 3) as buffer:
        (batch,) = DataLoader(StepDataset(buffer), 3, collate_fn=lambda items: default_collate(change(items)))
    assert batch["obs"].tolist() == expected


def test_a_table_of_the_users_own_decides_how_tensors_collate(path):
    table = {**default_collate_fn_map, torch.Tensor: lambda tensors, collate_fn_map: sum(tensors)}
    with counting(path, 4) as buffer:
        assert collate(StepDataset(buffer).__getitems__([1, 2, 3]), collate_fn_map=table)["obs"] == 6


def test_a_mix_has_each_stores_steps_in_turn(store, tmp_path):
    other = Store(tmp_path / "other", 210)
    with other.buffer, mmreplay.ReplayBuffer(tmp_path / "empty", 10) as empty:
        view = other.buffer.view(other.buffer.episodes()[:3])
        sources = [store.buffer, empty, view]
        mix = mmreplay.mix(sources)
        dataset = StepDataset(mix, length=3, float64=True)
        batch = whole(dataset)
        numbers, anchors = mix.locate(batch["anchors"])
        assert numbers.tolist() == [0] * len(store.buffer) + [2] * len(view)
        assert anchors.tolist() == [*store.buffer.ids, *view.ids]
        assert ((batch["ids"] < 0) == ~batch["valid"]).all()

        order = np.random.default_rng(0).permutation(len(dataset)).tolist()
        shuffled = whole(Subset(pickle.loads(pickle.dumps(dataset)), order))
        assert_same_batches(shuffled, {key: value[order] for key, value in arrays(batch).items()})
        for index in (0, len(store.buffer) - 1, len(store.buffer), -1):
            item = dataset[index]
            expected = sources[numbers[index]].get_sequences(anchors[index], 3)
            assert item["anchors"] == batch["anchors"][index]
            assert_same_batches({name: item[name] for name in expected}, expected)


def test_mixes_that_are_refused_or_warned_of(store, tmp_path):
    with counting(tmp_path / "other") as other, mmreplay.ReplayBuffer(tmp_path / "empty", 10) as empty:
        with pytest.raises(mmreplay.FieldError, match="must have the same fields"):
            StepDataset(mmreplay.mix([store.buffer, other]))
        alike = StepDataset(mmreplay.mix([store.buffer, other]), fields=["terminated"])
        assert len(whole(alike)["terminated"]) == len(store.buffer) + 20
        with pytest.raises(mmreplay.EmptyError):
            StepDataset(mmreplay.mix([empty]))
        with pytest.warns(mmreplay.MMReplayWarning, match="whatever its shares"):
            assert len(StepDataset(mmreplay.mix([other, other], [1, 3]))) == 40


def test_indices(path):
    with counting(path) as buffer:
        dataset = StepDataset(buffer)
        for index in (3, -17, np.uint8(3), torch.tensor(3)):
            assert dataset[index]["obs"] == 3
        for index in (20, -21, 2**63, -(2**80)):
            with pytest.raises(IndexError, match=f"index: got {index}, but the dataset has 20 items"):
                dataset[index]
        with pytest.raises(IndexError, match="index: got 20"):
            dataset.__getitems__([0, 20])
        for index in (1.0, True, "obs", slice(2), [1, 2], None):
            with pytest.raises(mmreplay.ArgumentError, match="expected one integer"):
                dataset[index]
        assert [item["obs"] for item in dataset] == list(range(20))
        assert dataset.__getitems__([]) == []
        nothing = StepDataset(buffer, length=11, pad=None)
        assert list(nothing) == list(DataLoader(nothing)) == list(StepDataset(buffer.view([]))) == []


def test_refusals(store, tmp_path):
    for options, message in [
        ({"batch_size": 4}, "batch_size"),
        ({"drop_last": True}, "drop_last"),
        ({"beta": 0.5}, "beta"),
        ({"stride": 2}, "no effect without length"),
        ({"length": 2, "history": 2}, "no effect with length"),
        ({"n_step": 2}, "without gamma"),
        ({"fields": ["nothing"]}, "nothing"),
        ({"recent": 0}, "recent"),
        ({"float64": np.ones(2)}, "float64"),
    ]:
        with pytest.raises(mmreplay.ArgumentError, match=message):
            StepDataset(store.buffer, **options)
    with pytest.raises(mmreplay.ArgumentError, match="source: got list"):
        StepDataset([store.buffer])
    with pytest.raises(mmreplay.StoreNotFoundError):
        StepDataset(tmp_path / "nothing")
    with mmreplay.ReplayBuffer(tmp_path / "empty", 10) as empty, pytest.raises(mmreplay.EmptyError):
        StepDataset(empty)
    dataset = StepDataset(store.buffer)
    store.buffer.close()
    with pytest.raises(mmreplay.StateError, match="closed"):
        dataset[0]


def test_a_field_hides_a_fact_of_its_name_and_bfloat16_stays(path):
    with mmreplay.ReplayBuffer(path, 10) as buffer:
        buffer.extend(torch.ones(2, 3, dtype=torch.bfloat16), extras={"ids": [7, 8], "weights": [5, 6]})
        batch = whole(StepDataset(buffer))
    assert (batch["ids"].tolist(), batch["weights"].tolist(), batch["obs"].dtype) == ([7, 8], [5, 6], torch.bfloat16)


@pytest.mark.parametrize("options", [{"n_step": 4, "gamma": 0.5}, {"length": 4}, {"length": 8, "cross_episodes": True}])
def test_later_steps_and_fields_are_in_no_item(path, options, both_paths):
    with counting(path, 15) as buffer:
        dataset = StepDataset(buffer, **options)
        expected = whole(dataset)
        pickled = pickle.dumps(dataset)
        count_on(buffer, 20)
        buffer.add_field("value", 0.0)
        buffer.commit()
        for same in (dataset, pickle.loads(pickled), copy.deepcopy(dataset)):
            assert_same_batches(whole(same), expected)
        assert StepDataset(buffer, **options)[14]["reward"].sum() > expected["reward"][14].sum()


def test_an_item_has_the_values_that_were_last_given(path):
    with counting(path) as buffer:
        dataset = StepDataset(buffer)
        buffer.update([3], {"reward": [7.0]})
        assert dataset[3]["reward"] == 7


def outcomes(dataset):
    """For each item: its values, or the error that reading it raises."""
    found = []
    for index in range(len(dataset)):
        try:
            found.append(dataset[index])
        except mmreplay.IdError as error:
            found.append(error)
    return found


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"history": 3},
        {"length": 2, "before": 3},
        {"length": 2, "before": 3, "pad": None},
        {"length": 6, "before": 6, "pad": "edge", "cross_episodes": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("source", ["buffer", "episodes"])
def test_an_item_is_as_it_was_or_names_the_step_that_it_lost(store, source, options, both_paths):
    buffer = store.buffer
    model = store.model
    view = buffer if source == "buffer" else buffer.view(buffer.episodes()[1:-3])
    dataset = StepDataset(view, **options)
    items = list(dataset)
    needs = []
    for item in items:
        ids = [i for i in item["ids"].reshape(-1).tolist() if i >= 0]
        needs.append({*ids, *model.chain(ids[0], options.get("history", 1), model.preceding)})
    pickled = pickle.dumps(dataset)
    store.play(41)
    buffer.drop(160)
    model.drop([160])
    buffer.commit()

    live = set(model.ids)
    for same in (dataset, pickle.loads(pickled)):
        found = outcomes(same)
        for outcome, item, needed in zip(found, items, needs, strict=True):
            if needed <= live:
                assert_same_batches(outcome, item)
            elif min(needed) >= model.start:
                assert type(outcome) is mmreplay.IdError and "dropped" in str(outcome)
            else:
                assert type(outcome) is mmreplay.EvictedError and "evicted" in str(outcome)
        assert {type(outcome) for outcome in found} == {dict, mmreplay.IdError, mmreplay.EvictedError}


def test_an_eviction_is_not_taken_for_the_end_and_gets_out_of_a_worker(path):
    with counting(path, capacity=20) as buffer:
        dataset = StepDataset(buffer)
        count_on(buffer, 1)
        from_worker = iter(DataLoader(dataset, 4, num_workers=1))
        for items in (dataset, DataLoader(dataset, 4), from_worker):
            with pytest.raises(mmreplay.EvictedError, match="step 0 has been evicted"):
                list(items)
        assert [batch["ids"][0] for batch in from_worker] == [4, 8, 12, 16]


@pytest.mark.parametrize("change", ["restore", "restore and add", "compact", "replace"])
def test_ids_that_name_other_steps_now_are_refused(path, tmp_path, change):
    with counting(path) as buffer:
        buffer.snapshot(tmp_path / "snapshot")
        count_on(buffer, 20)
        buffer.drop(20)
        pickled = pickle.dumps(StepDataset(buffer))
    if change == "compact":
        mmreplay.compact(path)
    elif change == "replace":
        path.rename(tmp_path / "old")
    else:
        mmreplay.restore(tmp_path / "snapshot", path)
    if change in ("restore and add", "replace"):
        counting(path, 50).close()
    with pytest.raises(mmreplay.StateError, match="Make the dataset again"):
        pickle.loads(pickled)[10]


def test_ids_past_32_bits(path, tmp_path):
    counting(tmp_path / "example").close()
    with mmreplay.ReplayBuffer(path, None) as buffer:
        begin_at(buffer, 2**40, tmp_path / "example")
        count_on(buffer, 300, episode=1000)
        batch = whole(StepDataset(buffer, length=1, stride=2))
        assert batch["anchors"].tolist() == batch["obs"][:, 0].tolist() == list(range(2**40, 2**40 + 300, 2))


@pytest.mark.parametrize(("options", "most"), [({}, 0.1), ({"length": 4}, 0.1), ({"length": 4, "pad": None}, 8)])
def test_it_takes_at_most_8_bytes_a_step(path, options, most):
    steps = 400_000
    with counting(path, steps, episode=100) as buffer:
        buffer.commit()
        tracemalloc.start()
        try:
            dataset = StepDataset(buffer, **options)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert len(dataset) > 0.9 * steps and dataset[-1]["obs"].max() == steps - 1
        assert peak < most * steps and len(pickle.dumps(dataset)) < most * steps
