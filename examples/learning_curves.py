"""Train the CartPole and Pendulum agents on mmreplay and on Stable-Baselines3's buffer, and plot both.

python examples/learning_curves.py runs/curves docs/images/learning-curves.png

Finished runs are kept in the folder, so the command can be stopped and started again.
"""

import argparse
import json
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import dqn_cartpole
import gymnasium as gym
import numpy as np
import sac_pendulum
from matplotlib.figure import Figure
from stable_baselines3.common.buffers import NStepReplayBuffer

import mmreplay

# The example, its environment, and the n_step and gamma that it samples with.
TASKS = {
    "DQN on CartPole": (dqn_cartpole, "CartPole-v1", 5, 0.995),
    "SAC on Pendulum": (sac_pendulum, "Pendulum-v1", 1, 0.98),
}


class InRam(AbstractContextManager):
    """Stable-Baselines3's buffer behind the few calls that the examples make."""

    ids = range(0)

    def __init__(self, env, n_step, gamma, path, capacity, seed):
        np.random.seed(seed)
        spaces, self.options = (env.observation_space, env.action_space), (n_step, gamma)
        self.buffer = NStepReplayBuffer(capacity, *spaces, "cpu", n_steps=n_step, gamma=gamma)

    def add(self, obs, action, reward, next_obs, terminated, truncated):
        infos = [{"TimeLimit.truncated": truncated and not terminated}]
        self.buffer.add(obs, next_obs, np.asarray(action), reward, terminated or truncated, infos)

    def sample(self, batch_size, *, gamma, n_step=1):
        if (n_step, gamma) != self.options:
            raise ValueError(f"the example samples with {n_step, gamma}, but TASKS has {self.options}")
        obs, action, next_obs, done, reward, discount = self.buffer.sample(batch_size)
        action = action.reshape(batch_size, *self.buffer.action_space.shape)
        batch = SimpleNamespace(obs=obs, action=action, next_obs=next_obs, reward=reward[:, 0])
        batch.discounts = (discount * (1 - done))[:, 0]
        return SimpleNamespace(to_torch=lambda: batch)

    def snapshot(self, path):
        """These runs are never resumed, so the steps are not saved."""

    def __exit__(self, *exception):
        self.buffer = None


def episodes_of(folder, example, buffer_class, steps, seed):
    """One run's (step, return) for each episode."""
    result = folder / f"{steps}-steps-seed-{seed}.json"
    if not result.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder) as run:
            result.write_text(json.dumps(example.train(run, steps, seed, steps, buffer_class)))
    return np.array(json.loads(result.read_text()))


def main(runs, image, seeds, fraction):
    figure, table = Figure(figsize=(9, 3.2), layout="constrained"), []
    for axes, (title, (example, name, n_step, gamma)) in zip(figure.subplots(1, 2), TASKS.items(), strict=True):
        steps = int(example.STEPS * fraction)
        grid = np.linspace(0, steps, 100)
        classes = {"mmreplay": mmreplay.ReplayBuffer, "SB3": partial(InRam, gym.make(name), n_step, gamma)}
        for label, buffer_class in classes.items():
            curves, last = [], []
            for seed in range(seeds):
                ends, returns = episodes_of(runs / name / label, example, buffer_class, steps, seed).T
                smooth = [returns[max(0, i - 4) : i + 1].mean() for i in range(len(returns))]
                curves.append(np.interp(grid, ends, smooth))
                last.append(f"{returns[-10:].mean():.0f}")
            axes.plot(grid, np.mean(curves, 0), label=label)
            axes.fill_between(grid, np.min(curves, 0), np.max(curves, 0), alpha=0.2)
            table.append(f"{title}, {label}: mean return of the last 10 episodes, by seed: {', '.join(last)}")
        axes.set(title=title, xlabel="environment steps", ylabel="return (mean of 5 episodes)")
        axes.legend(title="replay buffer", loc="lower right")
    figure.savefig(image, dpi=110)
    print(*table, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="the folder for the results")
    parser.add_argument("image", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--fraction", type=float, default=1.0, help="of each example's steps")
    main(**vars(parser.parse_args()))
