"""Double DQN with 5-step returns on CartPole. Kill it at any time: the same command resumes it exactly.

python examples/dqn_cartpole.py runs/cartpole
"""

import copy

import gymnasium as gym
import torch
from checkpoints import Checkpoints, command_line
from torch import nn

import mmreplay

STEPS, WARM_UP = 20_000, 500


def q_network():
    return nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))


def td_errors(q, target, batch):
    with torch.no_grad():
        best = q(batch.next_obs).argmax(1, keepdim=True)
        wanted = batch.reward + batch.discounts * target(batch.next_obs).gather(1, best)[:, 0]
    return q(batch.obs).gather(1, batch.action[:, None])[:, 0] - wanted


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(run, steps=STEPS, seed=0, checkpoint_every=2_000, buffer_class=mmreplay.ReplayBuffer):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    env, q = gym.make("CartPole-v1"), q_network()
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), fused=True)
    checkpoints = Checkpoints(run, checkpoint_every, q=q, target=target, optimizer=optimizer)
    episodes = checkpoints.resume()

    with buffer_class(checkpoints.replay, capacity=50_000, seed=seed) as buffer:
        step = buffer.ids.stop
        while step < steps:
            checkpoints.save(buffer, step, episodes)
            (obs, _), total, done = env.reset(seed=seed * 10**6 + len(episodes)), 0.0, False
            while not done:
                with torch.no_grad():
                    explore = torch.rand(()) < max(0.02, 1 - step / 5_000)
                    action = int(torch.randint(2, ()) if explore else q(torch.from_numpy(obs)).argmax())
                next_obs, reward, terminated, truncated, _ = env.step(action)
                buffer.add(obs, action, reward, next_obs, terminated, truncated)
                obs, total, done, step = next_obs, total + reward, terminated or truncated, step + 1

                if step >= WARM_UP and step % 2 == 0:
                    batch = buffer.sample(128, n_step=5, gamma=0.995).to_torch()
                    optimizer.param_groups[0]["lr"] = 1e-3 * max(0.0, 1 - step / steps)
                    descend(optimizer, td_errors(q, target, batch).square().mean())
                if step % 100 == 0:
                    target.load_state_dict(q.state_dict())
            episodes.append((step, total))
        checkpoints.save(buffer, step, episodes, force=True)
    return episodes


if __name__ == "__main__":
    train(**command_line(__doc__))
