"""Calls that break into one another: signal handlers, forks, finalizers and the caller's own functions."""

import gc
import os
import signal
import threading
import time
import weakref

import numpy as np
import pytest

import mmreplay
from mmreplay.disk import memory_maps
from mmreplay.disk.codecs import Codec
from mmreplay.disk.reading import Reading
from mmreplay.runtime import interruptions
from mmreplay.sampling.samplers import Uniform
from mmreplay.store import manifest
from mmreplay.store.core import core_of
from tests.durability.processes import Child, in_child
from tests.durability.test_interrupts import Trap

pytestmark = pytest.mark.usefixtures("no_fsync")


def goal_store(path, **options):
    def observe(t):
        return {"achieved_goal": t[:, None], "desired_goal": 0 * t[:, None]}

    buffer, t = mmreplay.ReplayBuffer(path, 1000, **options), np.arange(500.0)
    buffer.extend(observe(t), t, t, observe(t + 1), t < 0, t < 0)
    buffer.commit()
    return buffer


def under_lock(monkeypatch, action):
    """Have ``action`` called once in the next sample, while that holds its store's lock."""
    draw = Uniform.draw

    def drawing(*arguments):
        monkeypatch.setattr(Uniform, "draw", draw)
        assert interruptions.holds_any_lock()
        action()
        return draw(*arguments)

    monkeypatch.setattr(Uniform, "draw", drawing)


def test_dropping_maps_leaves_staged_rows_and_planned_reads_alone(path, both_paths, tiny_chunks, monkeypatch):
    monkeypatch.setattr(memory_maps, "MOST_MAPS", 0)
    frames = np.arange(400, dtype=np.uint16)[:, None, None] + np.zeros((24, 24), np.uint16)
    with mmreplay.ReplayBuffer(path, 64) as buffer, buffer.prefetch(8, depth=4) as batches:
        for frame in frames:
            buffer.add(frame)
            np.testing.assert_array_equal((batch := next(batches)).obs, frames[batch.ids])


def test_commits_from_inside_add_delete_nothing_that_is_still_needed(path, both_paths):
    with mmreplay.ReplayBuffer(path, 16, commit_interval=None) as buffer:
        for step in range(200):
            with core_of(buffer._store).lock:  # as a signal handler finds it
                buffer.commit()
            buffer.extend(np.zeros((7, 4)), extras={"latent": np.full((7, 32), step)})
    assert mmreplay.verify(path) == []
    assert mmreplay.open(path).get([1384, 1399])["latent"][:, 0].tolist() == [197, 199]


def test_a_handlers_commit_is_not_undone_by_the_one_that_it_broke_into(path):
    with mmreplay.ReplayBuffer(path, 16, commit_interval=None) as buffer:
        buffer.add(1)
        (survey := Trap()).run(buffer.commit)
        for number, place in enumerate(survey.places(1)):
            (trap := Trap(*place, lambda number=number: buffer.commit({"from": number}))).run(buffer.commit)
            assert not trap.sprung or manifest.read(path).meta == {"from": number}
        assert manifest.read(path).meta


@pytest.mark.parametrize("call", [lambda b: b.add(2), lambda b: b.update_priorities([0], 1), lambda b: b.refresh()])
def test_a_handler_cannot_move_the_store_under_a_call(call, path, monkeypatch):
    with mmreplay.ReplayBuffer(path, 1) as buffer:
        buffer.add(1)
        under_lock(monkeypatch, lambda: call(buffer))
        with pytest.raises(mmreplay.StateError, match="signal handler"):
            buffer.sample(1)
        assert buffer.sample(1).obs.tolist() == [1]


def test_no_lock_is_held_by_decoding_or_by_the_callers_code(path, both_paths, monkeypatch):
    seen = {}

    def watched(name, function):
        def call(*arguments, **options):
            if threading.current_thread() is threading.main_thread():
                seen.setdefault(name, set()).add(interruptions.holds_any_lock())
            return function(*arguments, **options)

        return call

    class Value:
        __array__ = watched("__array__", lambda *arguments, **options: np.zeros(()))

    monkeypatch.setattr(Reading, "decode", watched("batch", Reading.decode))
    with goal_store(path) as buffer, mmreplay.open(path) as reader:
        goals = {"achieved_goal": [500.0], "desired_goal": [0.0]}
        buffer.add(goals, Value(), 0.0, goals, False, False)
        reward, ended = watched("reward", lambda a, d: a[:, 0]), watched("terminated", lambda a, d: a[:, 0] > 9)
        options = {"n_step": 2, "gamma": 1, "hindsight": mmreplay.Hindsight(reward, terminated=ended)}
        with buffer.prefetch(8, beta=watched("beta", lambda: 0.5), **options) as batches:
            next(batches)
        buffer.sample(8, **options), buffer.get(3), buffer.episodes()[0].read(), list(buffer.epoch(200))
        mmreplay.export(buffer, path.with_name("out.npz"), progress=watched("progress", lambda done, total: None))
        buffer.commit()
        monkeypatch.setattr(Codec, "decode", watched("refresh", Codec.decode))
        reader.refresh()
    assert seen.keys() == {"__array__", "reward", "terminated", "beta", "batch", "progress", "refresh"}
    assert seen == {name: {False} for name in seen}


def test_a_buffer_that_is_collected_inside_another_call_is_committed_and_let_go(tmp_path, monkeypatch):
    dropped = [mmreplay.ReplayBuffer(tmp_path / "dropped", 8)]
    dropped[0].add(1)
    with goal_store(tmp_path / "busy") as busy:
        under_lock(monkeypatch, dropped.clear)
        busy.sample(1)
    with mmreplay.open(tmp_path / "dropped", "r+") as again:
        assert len(again) == 1


def keep_busy(work):
    threading.Thread(target=lambda: [work() for _ in iter(int, 1)], daemon=True).start()


@pytest.mark.parametrize("busy_with", ["mix", "prefetcher", "two locks"])
def test_forks_beside_a_busy_thread(busy_with, tmp_path):
    def parent():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(120)
        a, b = goal_store(tmp_path / "a"), goal_store(tmp_path / "b")
        mix, batches = mmreplay.mix([a, b]), a.prefetch(256)

        def nest(size):
            for one, other in ((a, b), (b, a)):
                with core_of(one._store).lock:  # as in a signal handler
                    batch = other.sample(size)
            time.sleep(0.001)
            return batch

        def child():
            signal.alarm(60)
            batch = draw(256)
            assert (batch.obs["achieved_goal"][:, 0] == batch.action).all()
            return tuple(batch.ids.tolist())

        draw = {"mix": mix.sample, "prefetcher": lambda size: next(batches), "two locks": nest}[busy_with]
        keep_busy(lambda: draw(20_000))
        return {in_child(child) for _ in range(15)}

    assert len(in_child(parent)) == 15


def refuses_to_write(buffer):
    with pytest.raises(mmreplay.StateError, match="fork"):
        buffer.extend(np.zeros(10_000, int))
    with pytest.raises(mmreplay.StateError, match="fork"):
        buffer.commit()
    buffer.close()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("hook", ["before", "in the child", "in the child, every time"])
def test_the_child_is_no_writer_even_if_a_fork_hook_is_interrupted(hook, path, monkeypatch):
    name = "_all_locks" if hook == "before" else "_release_taken"
    original, parent = getattr(interruptions, name), os.getpid()

    def interrupted():
        result = original()
        if hook != "before" and os.getpid() == parent:
            return result
        if hook != "in the child, every time":
            setattr(interruptions, name, original)
        raise KeyboardInterrupt

    with mmreplay.ReplayBuffer(path, 8) as buffer:
        buffer.add(1)
        monkeypatch.setattr(interruptions, name, interrupted)
        in_child(lambda: refuses_to_write(buffer))
        assert buffer.add(2) == 1
    assert mmreplay.open(path).get([0, 1]).obs.tolist() == [1, 2]


def test_a_store_that_is_opened_during_the_fork_hook_is_no_writer_in_the_child(path, monkeypatch):
    opened, all_locks = [], interruptions._all_locks

    def overtaken():
        monkeypatch.setattr(interruptions, "_all_locks", all_locks)
        locks = all_locks()
        (thread := threading.Thread(target=lambda: opened.append(mmreplay.ReplayBuffer(path, 8)))).start()
        thread.join()
        return locks

    monkeypatch.setattr(interruptions, "_all_locks", overtaken)
    with Child(lambda: refuses_to_write(opened[0])) as child, opened[0] as buffer:
        child.result()
        assert buffer.add(1) == 0


def test_a_mix_with_a_store_that_has_nothing_to_draw_keeps_no_batches(tmp_path, monkeypatch):
    readings, pin = weakref.WeakSet(), Reading.pin

    class Marker:
        pass

    def marking(reading):
        readings.add(marker := Marker())
        reading.afterwards(lambda: marker)
        pin(reading)

    monkeypatch.setattr(Reading, "pin", marking)
    with goal_store(tmp_path / "a") as full, mmreplay.ReplayBuffer(tmp_path / "b", 100) as short:
        short.add(**full.get(0))
        with mmreplay.mix([full, short], [1, 1]).prefetch(8, length=4, pad=None) as batches:
            for _ in range(50):
                assert next(batches).valid.all()
            gc.collect()
            assert len(readings) <= 3
