"""An edit is wholly made or not at all, whichever of its lines an interrupt, or a signal handler's commit, comes at."""

import shutil

import pytest

import mmreplay
from tests.durability.processes import share_out
from tests.durability.test_interrupts import Trap
from tests.durability.workloads import some
from tests.model import ADDED, EDITABLE, ListBuffer, World, both, new_values, play

pytestmark = [pytest.mark.usefixtures("tiny_chunks", "no_fsync"), pytest.mark.soak_part("edits")]
IDS = [38, 12, 25, 31]
CALLS = {
    "first update": lambda model: ("update", IDS, new_values(model, IDS, EDITABLE, 1)),
    "later update": lambda model: ("update", IDS, new_values(model, IDS, EDITABLE, 2)),
    "add_field": lambda model: ("add_field", "memory", ADDED["memory"]),
    "label": lambda model: ("label", 39, {"a": 1}),
    "drop": lambda model: ("drop", [39, 12]),
}


def which(buffer, models):
    try:
        models[0].check(buffer)
    except AssertionError:
        models[1].check(buffer)
        return models[1]
    return models[0]


def run(root, name, trap_for):
    shutil.rmtree(root, ignore_errors=True)
    model, world = ListBuffer(32), World(wide=True, text=True)
    with mmreplay.ReplayBuffer(root, 32, alpha=1.0, commit_interval=None) as buffer:
        play(buffer, model, world, 40, envs=2)
        for turn in range(6 if name == "later update" else 0):  # so that old rows have to be moved
            both(buffer, model, "update", model.ids[turn::2], new_values(model, model.ids[turn::2], EDITABLE, turn))
        buffer.commit()
        (call, *arguments), models = CALLS[name](model), (model.copy(), model)
        getattr(model, call)(*arguments)

        def commit():
            buffer.commit()
            with mmreplay.open(root) as reader:
                which(reader, models)

        (trap := trap_for(commit)).run(getattr(buffer, call), *arguments)
        model = which(buffer, models)
        assert set(buffer.sample(999).ids) == set(model.ids)
        play(buffer, model, world, 5, envs=2)
        buffer.commit()
        model.check(mmreplay.open(root))
    assert mmreplay.verify(root) == []
    return trap, model is models[1]


@pytest.mark.parametrize("how", ["interrupt", "commit"])
@pytest.mark.parametrize("name", CALLS)
def test_at_each_line(name, how, tmp_path, path, depth):
    places = run(path, name, lambda commit: Trap())[0].places(depth(1, 3))

    def check(folder, place):
        trap_for = (lambda commit: Trap(*place)) if how == "interrupt" else (lambda commit: Trap(*place, commit))
        _, made = run(folder / "store", name, trap_for)
        assert made or how == "interrupt"

    share_out(check, some(places, depth(8, None)), tmp_path)
    depth.report(f"{name}, with a {how} inside", places=len(places))
