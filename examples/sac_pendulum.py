"""Soft actor-critic on Pendulum. Kill it at any time: the same command resumes it exactly.

python examples/sac_pendulum.py runs/pendulum
"""

import copy
import math

import gymnasium as gym
import torch
from checkpoints import Checkpoints, command_line
from torch import nn

import mmreplay

STEPS, WARM_UP, TORQUE = 8_000, 400, 2.0


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critics = network(3, 2), nn.ModuleList([network(4, 1), network(4, 1)])
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_temperature = nn.Parameter(torch.zeros(()))

    def act(self, obs):
        """An action in [-1, 1], and its log density."""
        mean, log_std = self.actor(obs).chunk(2, -1)
        noise, log_std = torch.randn_like(mean), log_std.clamp(-10, 2)
        action = torch.tanh(mean + noise * log_std.exp())
        log_density = -(noise**2 + math.log(2 * math.pi)) / 2 - log_std - torch.log(1 - action**2 + 1e-6)
        return action, log_density.sum(-1)

    def update(self, batch, critic_optimizer, actor_optimizer):
        def values(critics, obs, action):
            both = torch.cat([obs, action], 1)
            return torch.stack([critic(both)[:, 0] for critic in critics])

        temperature = self.log_temperature.detach().exp()
        with torch.no_grad():
            action, log_density = self.act(batch.next_obs)
            ahead = values(self.targets, batch.next_obs, action).amin(0) - temperature * log_density
            wanted = batch.reward + batch.discounts * ahead  # A time limit keeps its discount; a termination has none.
        critic_optimizer.zero_grad()
        (values(self.critics, batch.obs, batch.action) - wanted).square().mean().backward()
        critic_optimizer.step()

        action, log_density = self.act(batch.obs)
        loss = temperature * log_density - values(self.critics, batch.obs, action).amin(0)
        actor_optimizer.zero_grad()
        (loss - self.log_temperature * (log_density.detach() - 1)).mean().backward()
        actor_optimizer.step()
        for target, critic in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
            target.lerp_(critic.detach(), 0.01)


def train(run, steps=STEPS, seed=0, checkpoint_every=1_000, buffer_class=mmreplay.ReplayBuffer):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    env, agent = gym.make("Pendulum-v1"), Agent()
    optimizers = {
        "critic_optimizer": torch.optim.Adam(agent.critics.parameters(), 2e-3, fused=True),
        "actor_optimizer": torch.optim.Adam([*agent.actor.parameters(), agent.log_temperature], 2e-3, fused=True),
    }
    checkpoints = Checkpoints(run, checkpoint_every, agent=agent, **optimizers)
    episodes = checkpoints.resume()

    with buffer_class(checkpoints.replay, capacity=50_000, seed=seed) as buffer:
        step = buffer.ids.stop
        while step < steps:
            checkpoints.save(buffer, step, episodes)
            (obs, _), total, done = env.reset(seed=seed * 10**6 + len(episodes)), 0.0, False
            while not done:
                with torch.no_grad():
                    action = (torch.rand(1) * 2 - 1 if step < WARM_UP else agent.act(torch.from_numpy(obs))[0]).numpy()
                next_obs, reward, terminated, truncated, _ = env.step(TORQUE * action)
                buffer.add(obs, action, reward, next_obs, terminated, truncated)
                obs, total, done, step = next_obs, total + float(reward), terminated or truncated, step + 1

                if step >= WARM_UP:
                    agent.update(buffer.sample(128, gamma=0.98).to_torch(), **optimizers)
            episodes.append((step, total))
        checkpoints.save(buffer, step, episodes, force=True)
    return episodes


if __name__ == "__main__":
    train(**command_line(__doc__))
