"""Datasets in a distributed job: two real ranks, each with two workers."""

import contextlib
import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import mmreplay
from mmreplay.integrations.torch import ReplayDataset, StepDataset
from tests.integrations import ranks
from tests.snippets import run_page

pytestmark = [
    pytest.mark.usefixtures("no_fsync"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital' is deprecated"),
]

STEPS = 1006
EPISODE = 50
LENGTH = 4
BATCH = 32
KILLED_AFTER = 5  # batches, of a rank's 16


def add_steps(buffer, count):
    ids = np.arange(buffer.ids.stop, buffer.ids.stop + count)
    extras = {"task": [f"step {i}" for i in ids]}
    buffer.extend({"arm": {"number": ids}}, terminated=ids % EPISODE == EPISODE - 1, extras=extras)


@pytest.fixture
def filled(path):
    with mmreplay.ReplayBuffer(path, None) as buffer:
        add_steps(buffer, STEPS)
    return path


def checked_anchors(batch):
    for row, anchor in enumerate(batch["anchors"].tolist()):
        stop = min(anchor + LENGTH, (anchor // EPISODE + 1) * EPISODE, STEPS)
        ids = list(range(anchor, stop))
        padding = LENGTH - len(ids)
        assert batch["obs"]["arm"]["number"][row].tolist() == ids + [0] * padding
        assert batch["task"][row] == [f"step {i}" for i in ids] + [""] * padding
        assert batch["valid"][row].sum() == len(ids)
    return batch["anchors"].tolist()


def start_methods(*names):
    """Workers from a fork server get the dataset as spawned ones do, so that is left to the soak."""
    return [*names, pytest.param("forkserver", marks=pytest.mark.soak)]


@pytest.mark.parametrize("start", start_methods("fork", "spawn"))
def test_ranks_see_every_window_once_and_go_on_after_a_kill(filled, tmp_path, start):
    def job(rank, meeting):
        """As a user's script: it resumes if it finds a checkpoint."""
        dataset = StepDataset(filled, length=LENGTH)
        ranks.join_group(tmp_path / meeting, rank)
        sampler = StatefulDistributedSampler(dataset, seed=7)
        workers = {"num_workers": 2, "multiprocessing_context": start, "persistent_workers": True}
        loader = StatefulDataLoader(dataset, BATCH, sampler=sampler, **workers)
        checkpoint = tmp_path / f"rank-{rank}.pt"
        is_resumed = checkpoint.exists()
        first_epoch = 0
        seen = [[], [], []]
        if is_resumed:
            saved = torch.load(checkpoint)
            loader.load_state_dict(saved["loader"])
            first_epoch = saved["epoch"]
            seen = saved["seen"]
        for epoch in range(first_epoch, 3):
            sampler.set_epoch(epoch)
            for batch in loader:
                seen[epoch] += checked_anchors(batch)
                torch.distributed.barrier()  # as the gradients would be
                if not is_resumed and len(seen[1]) == KILLED_AFTER * BATCH:
                    torch.save({"loader": loader.state_dict(), "epoch": epoch, "seen": seen}, checkpoint)
                    wait_until_all_have_saved()
                    ranks.die()
        torch.distributed.destroy_process_group()
        return seen

    def wait_until_all_have_saved():
        with contextlib.suppress(RuntimeError):  # The other rank has passed this, and died.
            torch.distributed.barrier()

    assert ranks.on_each_rank(lambda rank: job(rank, "first")) == [None, None]
    seen = ranks.on_each_rank(lambda rank: job(rank, "second"))
    for epoch in range(3):
        assert sorted(seen[0][epoch] + seen[1][epoch]) == list(range(STEPS))
        for rank in range(ranks.RANKS):
            unbroken = torch.utils.data.DistributedSampler(range(STEPS), ranks.RANKS, rank, seed=7)
            unbroken.set_epoch(epoch)
            assert seen[rank][epoch] == list(unbroken)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_worker_has_the_same_items_though_the_store_has_grown(path, start):
    with mmreplay.ReplayBuffer(path, None) as buffer:
        add_steps(buffer, STEPS)
        dataset = StepDataset(buffer, length=LENGTH, recent=STEPS - EPISODE)
        add_steps(buffer, 100)
        loader = DataLoader(dataset, BATCH, num_workers=1, multiprocessing_context=start)
        assert [anchor for batch in loader for anchor in checked_anchors(batch)] == list(range(EPISODE, STEPS))


class SlicesOfAnEpoch(torch.utils.data.IterableDataset):
    """What a user might write in place of a StepDataset."""

    def __init__(self, make_view):
        self.make_view = make_view

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for batch in itertools.islice(self.make_view().epoch(BATCH), worker.id, None, worker.num_workers):
            yield batch.ids


def test_a_seed_holds_in_forked_workers_only_if_it_is_given_there(filled):
    def distinct_steps(make_view):
        loader = DataLoader(SlicesOfAnEpoch(make_view), batch_size=None, num_workers=2, multiprocessing_context="fork")
        return len(torch.cat(list(loader)).unique())

    with mmreplay.open(filled) as buffer:
        seeded_before = buffer.view(seed=0)
        assert distinct_steps(lambda: seeded_before) < STEPS
        assert distinct_steps(lambda: buffer.view(seed=0)) == STEPS


def test_resuming_with_other_items_warns(filled):
    def loader(**options):
        return StatefulDataLoader(StepDataset(filled, **options), BATCH, shuffle=True)

    def resumed(state, **options):
        later = loader(**options)
        later.load_state_dict(copy.deepcopy(state))
        return [batch["ids"].tolist() for batch in later]

    first = loader(recent=500)
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    assert resumed(state, recent=500) == [batch["ids"].tolist() for batch in batches]
    with mmreplay.open(filled, "r+") as buffer:
        add_steps(buffer, 1)
    with pytest.warns(mmreplay.MMReplayWarning, match=r"other items \(500 then, 500 now\)"):
        resumed(state, recent=500)


@pytest.mark.parametrize("start", start_methods("none", "fork", "spawn"))
def test_ranks_draw_apart_though_the_dataset_is_older_than_their_group(filled, tmp_path, start):
    dataset = ReplayDataset(filled, 16, batches=4)

    def job(rank):
        ranks.join_group(tmp_path / "meeting", rank)
        torch.manual_seed(0)
        workers = {} if start == "none" else {"num_workers": 1, "multiprocessing_context": start}
        drawn = [tuple(batch.ids.tolist()) for batch in DataLoader(dataset, batch_size=None, **workers)]
        torch.distributed.barrier()
        return drawn

    assert len(set(itertools.chain(*ranks.on_each_rank(job)))) == 8


def test_ranks_with_no_group_yet_go_by_their_launchers_variable(filled, monkeypatch):
    dataset = pickle.loads(pickle.dumps(ReplayDataset(filled, 16)))
    drawn = []
    for rank in ("", "0", "1"):
        monkeypatch.setenv("RANK", rank)
        torch.manual_seed(0)
        drawn.append(next(iter(dataset)).ids.tolist())
    assert drawn[0] == drawn[1] != drawn[2]


def test_the_pytorch_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(run_page("pytorch.md")["unbroken"]) == 4
