"""Ape-X on CartPole: explorers fill a store each on Ray, and one learner samples across them by priority.

python examples/apex_ray.py runs/apex                  # on a cluster of its own, on this machine
python examples/apex_ray.py /mnt/apex --address auto   # on a running cluster; /mnt is shared by its nodes
"""

import argparse
import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import ray
import torch
from dqn_cartpole import descend, q_network, td_errors
from local_ray import local_cluster

from mmreplay.integrations.ray import ReplayBuffer

GAMMA, ROLLOUT, UPDATES = 0.995, 200, 50


@ray.remote(num_cpus=1, max_task_retries=0)  # An explore that Ray ran again might add its rollout a second time.
class Explorer:
    def __init__(self, writer, epsilon, seed):
        torch.set_num_threads(1)
        self.writer, self.epsilon, self.rng = writer, epsilon, np.random.default_rng(seed)
        self.env = gym.make("CartPole-v1")
        (self.obs, _), self.total = self.env.reset(seed=seed), 0.0

    @torch.no_grad()
    def explore(self, q):
        """Store a rollout with its TD errors as priorities, and return the returns of the episodes that ended."""
        steps, returns = [], []
        for _ in range(ROLLOUT):
            greedy = self.rng.random() >= self.epsilon
            action = int(q(torch.from_numpy(self.obs)).argmax() if greedy else self.rng.integers(2))
            next_obs, reward, terminated, truncated, _ = self.env.step(action)
            steps.append((self.obs, action, reward, next_obs, terminated, truncated))
            self.obs, self.total = next_obs, self.total + reward
            if terminated or truncated:
                returns.append(self.total)
                (self.obs, _), self.total = self.env.reset(), 0.0
        columns = [torch.from_numpy(np.array(column)) for column in zip(*steps, strict=True)]
        obs, action, reward, next_obs, terminated, _ = columns
        errors = reward + GAMMA * ~terminated * q(next_obs).amax(1) - q(obs).gather(1, action[:, None])[:, 0]
        self.writer.extend(*(column.numpy() for column in columns), priority=errors.abs().numpy() + 1e-3)
        return returns


def train(run, explorers, rounds):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    q = q_network()
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), 1e-3)
    with ReplayBuffer([run / f"store-{i}" for i in range(explorers)], 50_000, alpha=0.6, seed=0) as buffer:
        epsilons = np.geomspace(0.4, 0.01, explorers)
        actors = [Explorer.remote(buffer.writer(i), epsilons[i], i) for i in range(explorers)]
        returns = ray.get([actor.explore.remote(q) for actor in actors])[-1]
        for done in range(1, rounds + 1):
            rollouts = [actor.explore.remote(q) for actor in actors]  # These run while the learner does.
            for _ in range(UPDATES):
                batch = buffer.sample(128, n_step=5, gamma=GAMMA).to_torch()
                errors = td_errors(q, target, batch)
                descend(optimizer, (batch.weights * errors.square()).mean())
                buffer.update_priorities(batch, errors.detach().abs() + 1e-3)
            target.load_state_dict(q.state_dict())
            returns += ray.get(rollouts)[-1]
            if done % 10 == 0 or done == rounds:
                print(f"{len(buffer):,} steps stored; greediest explorer's return {np.mean(returns[-5:]):.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder for the stores")
    parser.add_argument("--explorers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--address", help="of a running cluster")
    args = parser.parse_args()
    with ray.init(args.address) if args.address else local_cluster(args.explorers):
        train(args.run, args.explorers, args.rounds)
