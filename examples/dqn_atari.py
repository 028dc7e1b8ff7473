"""Double DQN on Atari with prioritized 3-step replay. Kill it at any time: the same command resumes it.

python examples/dqn_atari.py runs/pong --game Pong
"""

import argparse
import copy

import ale_py
import gymnasium as gym
import numpy as np
import torch
from checkpoints import Checkpoints
from dqn_cartpole import descend, td_errors
from torch import nn

import mmreplay


def make_env(game, episode_steps):
    gym.register_envs(ale_py)
    env = gym.wrappers.AtariPreprocessing(gym.make(f"ALE/{game}-v5", frameskip=1))
    return gym.wrappers.TimeLimit(gym.wrappers.FrameStackObservation(env, 4), episode_steps)


class QNetwork(nn.Sequential):
    def __init__(self, actions):
        layers = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3), nn.Flatten()]
        layers += [nn.Linear(3136, 512)]
        super().__init__(*(part for layer in layers for part in (layer, nn.ReLU())), nn.Linear(512, actions))

    def forward(self, obs):
        return super().forward(obs / 255)


def train(run, game, steps, warm_up, episode_steps, checkpoint_every, seed, threads, device):
    torch.set_num_threads(threads)
    torch.manual_seed(seed)
    env = make_env(game, episode_steps)
    q = QNetwork(int(env.action_space.n)).to(device)
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), 6.25e-5, eps=1.5e-4)
    checkpoints = Checkpoints(run, checkpoint_every, q=q, target=target, optimizer=optimizer)
    episodes = checkpoints.resume()

    with mmreplay.ReplayBuffer(checkpoints.replay, 1_000_000, frame_stack=4, alpha=0.5, seed=seed) as buffer:
        step = buffer.ids.stop
        while step < steps:
            checkpoints.save(buffer, step, episodes)
            (obs, _), total, done = env.reset(seed=seed * 10**6 + len(episodes)), 0.0, False
            while not done:
                if torch.rand(()) < max(0.01, 1 - max(0, step - warm_up) / 250_000):
                    action = int(torch.randint(int(env.action_space.n), ()))
                else:
                    with torch.no_grad():
                        action = int(q(torch.as_tensor(obs[None], device=device)).argmax())
                next_obs, reward, terminated, truncated, _ = env.step(action)
                buffer.add(obs, action, np.sign(reward), next_obs, terminated, truncated)
                obs, total, done, step = next_obs, total + float(reward), terminated or truncated, step + 1

                if step >= warm_up and step % 4 == 0:
                    beta = min(1.0, 0.4 + 0.6 * step / steps)
                    batch = buffer.sample(32, n_step=3, gamma=0.99, beta=beta).to_torch(device)
                    errors = td_errors(q, target, batch)
                    losses = nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
                    descend(optimizer, (batch.weights * losses).mean())
                    buffer.update_priorities(batch.ids, errors.abs() + 1e-6)
                if step % 8_000 == 0:
                    target.load_state_dict(q.state_dict())
            episodes.append((step, total))
        checkpoints.save(buffer, step, episodes, force=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="the folder for the replay buffer and the checkpoints")
    parser.add_argument("--game", default="Pong")
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--warm-up", type=int, default=20_000)
    parser.add_argument("--episode-steps", type=int, default=27_000)
    parser.add_argument("--checkpoint-every", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    train(**vars(parser.parse_args()))
