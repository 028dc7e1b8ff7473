"""Prioritized DQN on CartPole in JAX. A batch goes into the jitted update as it is.

python examples/dqn_jax.py runs/jax
"""

import argparse
from itertools import pairwise

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import mmreplay
import mmreplay.integrations.jax


@jax.jit
def q_values(layers, obs):
    for weights, bias in layers[:-1]:
        obs = jax.nn.relu(obs @ weights + bias)
    return obs @ layers[-1][0] + layers[-1][1]


@jax.jit
def update(layers, squares, target, batch):
    def loss(layers):
        rows, best = jnp.arange(len(batch.action)), q_values(layers, batch.next_obs).argmax(1)
        wanted = batch.reward + batch.discounts * q_values(target, batch.next_obs)[rows, best]
        errors = q_values(layers, batch.obs)[rows, batch.action] - wanted
        return (batch.weights * errors**2).mean(), jnp.abs(errors)

    gradients, errors = jax.grad(loss, has_aux=True)(layers)
    squares = jax.tree.map(lambda mean, new: 0.99 * mean + 0.01 * new**2, squares, gradients)  # RMSProp
    return jax.tree.map(lambda x, g, s: x - 5e-4 * g / jnp.sqrt(s + 1e-8), layers, gradients, squares), squares, errors


def train(run, steps):
    env, rng = gym.make("CartPole-v1"), np.random.default_rng(0)
    layers = [(rng.normal(0, a**-0.5, (a, b)).astype("f4"), np.zeros(b, "f4")) for a, b in pairwise([4, 64, 64, 2])]
    target, squares, (obs, _) = layers, jax.tree.map(np.zeros_like, layers), env.reset(seed=0)
    with mmreplay.ReplayBuffer(run, 50_000, alpha=0.6, seed=0) as buffer:
        for step in range(1, steps + 1):
            explore = rng.random() < max(0.02, 1 - step / 5_000)
            action = int(rng.integers(2) if explore else np.argmax(q_values(layers, obs)))
            next_obs, reward, terminated, truncated, _ = env.step(action)
            buffer.add(obs, action, reward, next_obs, terminated, truncated)
            obs = env.reset()[0] if terminated or truncated else next_obs
            if step >= 200 and step % 2 == 0:
                batch = buffer.sample(128, n_step=5, gamma=0.995)
                layers, squares, errors = update(layers, squares, target, batch)
                buffer.update_priorities(batch.ids, np.asarray(errors) + 1e-3)
            if step % 100 == 0:
                target = layers
            if step % 2_000 == 0 or step == steps:
                print(f"step {step:,}: mean return {np.mean([e.total_reward for e in buffer.episodes()[-10:]]):.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="the folder for the store")
    parser.add_argument("--steps", type=int, default=16_000)
    train(**vars(parser.parse_args()))
