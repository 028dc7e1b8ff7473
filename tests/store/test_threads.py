import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mmreplay
from mmreplay.runtime.threads import Role
from tests.model import ATARI, World


def test_threads_add_sample_update_and_commit_at_once(path, both_paths, tiny_chunks, no_fsync):
    with mmreplay.ReplayBuffer(path, 200, frame_stack=4, alpha=0.5, commit_interval=0.005) as buffer:
        buffer.add(**World(ATARI).step(9), env=9)

        def act(env):
            world = World(ATARI)
            return [buffer.add(**world.step(env, "terminated" if t % 17 == 16 else None), env=env) for t in range(300)]

        def learn(batches):
            for _, batch in zip(range(100), batches, strict=False):
                for (env, episode, t), obs, next_obs in zip(batch.action, batch.obs, batch.next_obs, strict=True):
                    np.testing.assert_array_equal(obs, ATARI.observe(env, episode, t))
                    np.testing.assert_array_equal(next_obs, ATARI.observe(env, episode, t + 1))
                buffer.update_priorities(batch.ids, batch.reward)

        with ThreadPoolExecutor(5) as pool, buffer.prefetch(4) as ahead:
            learners = [pool.submit(learn, ahead), pool.submit(learn, (buffer.sample(4) for _ in range(100)))]
            ids = np.concatenate(list(pool.map(act, range(3))))
            for learner in learners:
                learner.result()
    assert sorted(ids) == list(range(1, 901))
    assert mmreplay.verify(path) == []


@pytest.mark.parametrize("role", Role)
def test_the_name_of_a_callers_thread_means_nothing(role, path):
    seen = []

    def work():
        buffer = mmreplay.ReplayBuffer(path, 10)
        buffer.add(1.0)
        buffer.commit()
        seen.append(len(mmreplay.open(path)))
        buffer.add(2.0)
        buffer.close()
        seen.append(len(mmreplay.open(path)))

    thread = threading.Thread(target=work, name=f"mmreplay {role.value}")
    thread.start()
    thread.join()
    assert seen == [1, 2]
