"""Actor processes on one machine feed one prioritized learner, with no Ray.

python examples/local_actors.py runs/actors

The learner is the store's one writer, so it sees each rollout at once and can set priorities.

Each actor has a pipe of its own. An actor that is killed in the middle of a large message then spoils only that pipe,
where it would leave a shared queue locked, and the learner waiting for ever.
"""

import argparse
import copy
from multiprocessing.connection import wait

import gymnasium as gym
import numpy as np
import torch
from dqn_cartpole import descend, q_network, td_errors

import mmreplay

ROLLOUT, UPDATES = 100, 25


@torch.no_grad()
def act(number, epsilon, q, pipe):
    torch.set_num_threads(1)
    env, rng = gym.make("CartPole-v1"), np.random.default_rng(number)
    obs, _ = env.reset(seed=number)
    while True:
        steps = []
        for _ in range(ROLLOUT):
            action = int(rng.integers(2) if rng.random() < epsilon else q(torch.from_numpy(obs)).argmax())
            next_obs, reward, terminated, truncated, _ = env.step(action)
            steps.append((obs, action, reward, next_obs, terminated, truncated))
            obs = env.reset()[0] if terminated or truncated else next_obs
        pipe.send([np.array(column) for column in zip(*steps, strict=True)])  # Waits if the learner lags.


def start(context, target, *args):
    """Run ``target(*args, pipe)`` in a new process. Returns that, and the end of the pipe to read from."""
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=target, args=(*args, theirs), daemon=True)
    process.start()
    theirs.close()  # The actor now has the only copy, so the pipe ends when it dies.
    return process, ours


def receive(pipes):
    """Yield each rollout with its actor's number, for as long as any actor lives."""
    living = {pipe: number for number, pipe in enumerate(pipes)}
    while living:
        for pipe in wait(list(living)):
            try:
                rollout = pipe.recv()
            except (EOFError, OSError):  # It died between two messages, or within one.
                print(f"actor {living.pop(pipe)} has died", flush=True)
            else:
                yield living[pipe], rollout
    raise RuntimeError("every actor has died")


def train(run, actors, rounds):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    q = q_network().share_memory()  # The actors always have the newest weights.
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), 1e-3)
    context = torch.multiprocessing.get_context("spawn")
    epsilons = np.geomspace(0.4, 0.01, actors)
    started = [start(context, act, number, epsilon, q) for number, epsilon in enumerate(epsilons)]
    rollouts = receive([pipe for _, pipe in started])

    with mmreplay.ReplayBuffer(run, 50_000, alpha=0.6) as buffer:
        for done in range(1, rounds + 1):
            number, rollout = next(rollouts)
            buffer.extend(*rollout, env=number)
            for _ in range(UPDATES):
                batch = buffer.sample(128, n_step=5, gamma=0.995).to_torch()
                errors = td_errors(q, target, batch)
                descend(optimizer, (batch.weights * errors.square()).mean())
                buffer.update_priorities(batch.ids, errors.detach().abs() + 1e-3)
            target.load_state_dict(q.state_dict())
            if done % 40 == 0 or done == rounds:
                returns = [episode.total_reward for episode in buffer.episodes()[-10:]]
                print(f"{len(buffer):,} steps stored; mean return {np.mean(returns):.0f}")
    for process, _ in started:
        process.terminate()  # Before their pipes close under them.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="the folder for the store")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=200)
    train(**vars(parser.parse_args()))
