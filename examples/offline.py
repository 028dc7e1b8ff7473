"""Conservative Q-learning on CartPole from an imported dataset, with episodes held out for validation.

python examples/offline.py runs/offline                      # makes a dataset from a clumsy controller
python examples/offline.py runs/offline --dataset data.npz   # or any CartPole dataset that mmreplay imports
"""

import argparse
import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from dqn_cartpole import descend, q_network, td_errors

import mmreplay

TARGETS = {"n_step": 3, "gamma": 0.99}


def play(policy, seed):
    """The steps of one episode."""
    env, done = gym.make("CartPole-v1"), False
    obs, _ = env.reset(seed=seed)
    while not done:
        action = int(policy(obs))
        next_obs, reward, terminated, truncated, _ = env.step(action)
        yield obs, action, reward, next_obs, terminated, truncated
        obs, done = next_obs, terminated or truncated


def make_dataset(file, episodes):
    rng = np.random.default_rng(0)

    def clumsy(obs):
        return rng.integers(2) if rng.random() < 0.6 else obs @ [0.1, 0.5, 10, 2] > 0

    steps = [step for seed in range(episodes) for step in play(clumsy, seed)]
    names = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    np.savez(file, **dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True)))


def loss(q, target, batch):
    """The TD error, and a penalty for valuing actions above the dataset's."""
    batch = batch.to_torch(dtypes={"obs": torch.float32, "action": torch.int64})
    return td_errors(q, target, batch).square().mean() + torch.nn.functional.cross_entropy(q(batch.obs), batch.action)


def train(run, dataset, episodes, epochs):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    run.mkdir(parents=True, exist_ok=True)
    if dataset is None:
        make_dataset(dataset := run / "dataset.npz", episodes)
    mmreplay.import_from(dataset, run / "replay", force=True)

    q = q_network()
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), 1e-3)
    with mmreplay.open(run / "replay") as buffer:
        stored = buffer.episodes()
        print(f"dataset: {len(buffer):,} steps, mean return {np.mean([e.total_reward for e in stored]):.0f}")
        validation = buffer.view(stored[::10], seed=0)
        training = buffer.view([episode for i, episode in enumerate(stored) if i % 10], seed=0)
        for epoch in range(1, epochs + 1):
            for batch in training.epoch(128, **TARGETS):
                descend(optimizer, loss(q, target, batch))
            with torch.no_grad():
                held_out = np.mean([loss(q, target, batch).item() for batch in validation.epoch(1024, **TARGETS)])
            target.load_state_dict(q.state_dict())
            print(f"epoch {epoch}: validation loss {held_out:.3f}")

    episodes = [list(play(lambda obs: q(torch.from_numpy(obs)).argmax(), 10**6 + seed)) for seed in range(10)]
    print(f"learned policy: mean return {np.mean([len(steps) for steps in episodes]):.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder for the store")
    parser.add_argument("--dataset", type=Path)
    parser.add_argument("--episodes", type=int, default=100, help="of the dataset to make, if none is given")
    parser.add_argument("--epochs", type=int, default=15)
    train(**vars(parser.parse_args()))
