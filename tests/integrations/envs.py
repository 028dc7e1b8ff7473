"""An environment whose observations identify themselves, and which keeps a list of its own transitions."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

VECTOR = spaces.Box(-1e4, 1e4, (3,), np.float32)
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
SPACES = {
    "vector": VECTOR,
    "float64": spaces.Box(-1e4, 1e4, (3,), np.float64),
    "image": IMAGE,
    "discrete": spaces.Discrete(50),
    "multi-discrete": spaces.MultiDiscrete([50, 50]),
    "multi-binary": spaces.MultiBinary(5),
    "dict": spaces.Dict(pixels=IMAGE, state=VECTOR, mode=spaces.Discrete(50)),
}
TORQUE = spaces.Box(-1, 1, (2,), np.float32)


def observe(space, number):
    if isinstance(space, spaces.Dict):
        return {key: observe(part, number) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(observe(part, number) for part in space)
    high = 2 if isinstance(space, spaces.MultiBinary) else 50
    return np.random.default_rng(number).integers(high, size=space.shape).astype(space.dtype)[()]


class Counting(gym.Env):
    """Episodes last from 1 to 7 steps, and end by termination and truncation in turn."""

    def __init__(self, number=0, observation_space=VECTOR, action_space=None):
        self.number, self.episode, self.t = number, 0, 0
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(3)
        self.transitions, self.lengths = [], []

    def _observe(self):
        return observe(self.observation_space, (self.number * 1000 + self.episode) * 10 + self.t)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return self._observe(), {}

    def step(self, action):
        obs = self._observe()
        self.t += 1
        self.lengths[len(self.lengths) - (self.t > 1) :] = [self.t]
        ended = self.t > (3 * self.episode + self.number) % 7
        step = {
            "obs": obs,
            "action": action,
            "reward": self.t * 1.1 - self.number,
            "next_obs": self._observe(),
            "terminated": ended and self.episode % 2 == 0,
            "truncated": ended and self.episode % 2 == 1,
        }
        self.transitions.append(step)
        return self._observe(), step["reward"], step["terminated"], step["truncated"], {}
