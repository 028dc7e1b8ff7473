"""Everything at once, on data that identifies itself: nothing waits for the worker, or for anything else.

python -m tests.durability.stress FOLDER SEED SECONDS [a build of the kernel]
"""

import faulthandler
import json
import os
import random
import signal
import sys
import threading
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

import mmreplay
from mmreplay.disk import fs, memory_maps, staging
from mmreplay.disk.codecs import Lz4, Raw
from mmreplay.fields import sizing
from mmreplay.fields.updatable import garbage
from tests.durability.fuzzing import use_library
from tests.model import Camera, Keys, Stacking

KIND = Keys(
    pixels=Stacking(4, shape=(64, 64)), camera=Camera(shape=(16, 24)), state=Stacking(shape=(5,), dtype=np.float32)
)
EPISODE_STEPS = 23
KINDS_OF_WORK = ("adds", "samples", "prefetched", "mixed", "refreshes", "signal commits", "forks", "edits")


def step(env, number):
    """``who`` says which step this is, and everything else follows from it."""
    episode, t = divmod(number, EPISODE_STEPS)
    return {
        "obs": KIND.observe(env, episode, t),
        "reward": float(number),
        "next_obs": KIND.observe(env, episode, t + 1),
        "terminated": t == EPISODE_STEPS - 1,
        "extras": {
            "who": np.array([env, number]),
            "wide": np.full(40, env * 10**6 + number, np.float64),
            "task": str(episode),
        },
    }


def check(batch):
    rows = np.argwhere(batch.ids >= 0)
    for row in map(tuple, rows[:: 1 + len(rows) // 16]):
        expected = step(*batch["who"][row].tolist())
        assert batch.reward[row] == expected["reward"] and (batch["wide"][row] == expected["extras"]["wide"]).all()
        assert batch["task"][row] == expected["extras"]["task"]
        assert (batch["memory"][row] == batch["edit"][row]).all()  # One update changes both.
        for name in ("obs", "next_obs"):
            assert all((batch[name][key][row] == expected[name][key]).all() for key in KIND), (name, row)


class Stress:
    def __init__(self, folder, seed, seconds):
        options = {**KIND.settings, "codecs": {"obs/camera": "jpeg:100"}, "seed": seed}
        self.buffers = [
            mmreplay.ReplayBuffer(folder / "prioritized", 300, **options, alpha=0.6, commit_interval=0.05),
            mmreplay.ReplayBuffer(folder / "uniform", 150, **options, commit_interval=None),
        ]
        for buffer in self.buffers:
            buffer.add(**step(9, 0), env=9)
            buffer.add_field("edit", 0.0)
            buffer.add_field("memory", np.zeros(40))
            buffer.commit()
        self.mix, self.reader = mmreplay.mix(self.buffers, seed=seed), mmreplay.open(folder / "prioritized")
        self.ahead, self.mixed_ahead = self.buffers[0].prefetch(64, depth=4), self.mix.prefetch(16)
        self.seed, self.end, self.done, self.failures = seed, time.monotonic() + seconds, Counter(), []
        self.added = Counter()

    def repeat(self, name, work, rng):
        """Works until the time is up, and until every kind of work has had some turns."""
        try:
            while not self.failures and (
                time.monotonic() < self.end or min(map(self.done.__getitem__, KINDS_OF_WORK)) < 3
            ):
                work(rng)
                self.done[name] += 1
                if name != "main":  # Or the main thread, where the signals land, would hardly get a turn.
                    time.sleep(rng.random() ** 4 / 20)
        except BaseException:
            self.failures.append(traceback.format_exc())

    def add(self, rng, env=0):
        self.buffers[env % 2].add(**step(env, self.added[env]), env=env)
        self.added[env] += 1

    def sample(self, rng):
        buffer = rng.choice(self.buffers)
        check(batch := buffer.sample_sequences(8, 6) if rng.random() < 0.3 else buffer.sample(rng.choice([1, 64])))
        if buffer is self.buffers[0]:
            buffer.update_priorities(batch.ids, rng.random())

    def edit(self, rng):
        batch, number = self.mix.sample(32, fields=["wide"]), rng.random()
        self.mix.update(batch.ids, {"edit": np.full(32, number), "memory": np.full((32, 40), number), **batch})
        with suppress(mmreplay.EvictedError):
            self.buffers[0].label(self.buffers[0].ids[-1], {"number": number})

    def refresh(self, rng):
        self.reader.refresh()
        with suppress(mmreplay.EvictedError):  # With so few maps, a reader cannot hold on to deleted files.
            check(self.reader.sample(32))

    def commit_from_a_handler(self, *signal_and_frame):
        self.buffers[self.done["signal commits"] % 2].commit()
        self.done["signal commits"] += 1
        signal.setitimer(signal.ITIMER_REAL, 0.02)

    def fork(self, rng):
        time.sleep(rng.random() / 10)
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                for draw in (lambda: self.mix.sample(16), self.ahead.__next__, self.mixed_ahead.__next__):
                    with suppress(mmreplay.EvictedError):
                        check(draw())
                with suppress(mmreplay.StateError):
                    self.add(rng)
                    os._exit(2)
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0, "a forked child failed, hung or could write"

    def on_the_main_thread(self, rng):
        """Signals land here: inside adds, edits, samples and prefetches."""
        self.add(rng, 2)
        self.add(rng, 3)
        if rng.random() < 0.2:
            self.edit(rng)
        check(next(self.ahead) if rng.random() < 0.5 else self.buffers[0].sample(4))

    def run(self):
        jobs = [
            ("adds", self.add),
            ("adds", lambda rng: self.add(rng, 1)),
            ("samples", self.sample),
            ("prefetched", lambda rng: check(next(self.ahead))),
            ("mixed", lambda rng: check(next(self.mixed_ahead) if rng.random() < 0.5 else self.mix.sample(32))),
            ("refreshes", self.refresh),
            ("edits", self.edit),
            ("forks", self.fork),
        ]
        rngs = (random.Random(self.seed * 100 + number) for number in range(100))
        threads = [threading.Thread(target=self.repeat, args=(*job, next(rngs))) for job in jobs]
        signal.signal(signal.SIGALRM, self.commit_from_a_handler)
        for thread in threads:
            thread.start()
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        self.repeat("main", self.on_the_main_thread, next(rngs))
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        for thread in threads:
            thread.join()
        assert not self.failures, "\n".join(self.failures)
        for number, buffer in enumerate(self.buffers):
            buffer.close()
            assert mmreplay.verify(buffer.path) == []
            reader = mmreplay.open(buffer.path)
            assert reader.ids.stop == 1 + self.added[number] + self.added[number + 2]
            for batch in reader.epoch(8):
                check(batch)
        return self.done


def main(folder, seed, seconds, library=None):
    faulthandler.enable()
    faulthandler.dump_traceback_later(float(seconds) + 240, exit=True)
    warnings.simplefilter("ignore", DeprecationWarning)  # Newer Pythons warn of forks beside threads.
    if library:
        use_library(library)
    sys.setswitchinterval(1e-4)
    fs._sync, memory_maps.MOST_MAPS = lambda descriptor: None, (8, 40, 10_000)[int(seed) % 3]
    Raw.chunk_bytes, Lz4.chunk_bytes = 640, 8192
    garbage._LARGE_BYTES = 0
    sizing._COLUMN_CHUNK_ROWS, staging._BLOCK_BYTES = (8, 8), 32768
    print(json.dumps(Stress(Path(folder), int(seed), float(seconds)).run()))


if __name__ == "__main__":
    main(*sys.argv[1:])
