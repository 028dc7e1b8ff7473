"""Stand-ins for batched simulators. Each steps some ``Counting`` environments, which keep the true transitions."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from tests.integrations.envs import TORQUE, VECTOR, Counting

GROUPS = spaces.Dict(policy=VECTOR, critic=spaces.Dict(contacts=VECTOR))


class Lab(gym.Env):
    """As Isaac Lab's: an Env with batched spaces, which resets in the step that ends an episode.

    It returns the same tensors and the same dict of extras each time. With a ``final_key``, a step that ends some
    episode leaves every environment's observation from before the resets there.
    """

    is_vector_env = True

    def __init__(self, count, final_key=None):
        self.envs = [Counting(number, GROUPS, TORQUE) for number in range(count)]
        self.num_envs, self.final_key = count, final_key
        self.single_observation_space, self.single_action_space = GROUPS, TORQUE
        self.observation_space, self.action_space = batch_space(VECTOR, count), batch_space(TORQUE, count)
        self.policy, self.contacts = torch.zeros(count, 3), torch.zeros(count, 3)
        self.rewards = torch.zeros(count, dtype=torch.float64)
        self.terminated, self.truncated = torch.zeros(count, dtype=bool), torch.zeros(count, dtype=bool)
        self.extras, self.closed = {}, False

    def show(self, row, obs):
        self.policy[row] = torch.from_numpy(obs["policy"])
        self.contacts[row] = torch.from_numpy(obs["critic"]["contacts"])

    def reset(self, *, seed=None, options=None):
        for row, env in enumerate(self.envs):
            self.show(row, env.reset()[0])
        return {"policy": self.policy, "critic": {"contacts": self.contacts}}, self.extras

    def step(self, actions):
        for row, env in enumerate(self.envs):
            obs, self.rewards[row], self.terminated[row], self.truncated[row], _ = env.step(actions[row].numpy())
            self.show(row, obs)
        ended = (self.terminated | self.truncated).nonzero()[:, 0].tolist()
        if ended and self.final_key:
            self.extras[self.final_key] = {"policy": self.policy.clone(), "critic": {"contacts": self.contacts.clone()}}
        for row in ended:
            self.show(row, self.envs[row].reset()[0])
        obs = {"policy": self.policy, "critic": {"contacts": self.contacts}}
        return obs, self.rewards, self.terminated, self.truncated, self.extras

    def close(self):
        self.closed = True


class EarlyPool(gym.Env):
    """As EnvPool 0.8's: the spaces are those of one environment, and the step after an episode's end is a reset.

    ``recv`` gives the results of any ``batch_size`` environments that have one waiting.
    """

    def __init__(self, count, batch_size=None, players=1):
        self.envs = [Counting(number) for number in range(count)]
        self.config = {"num_envs": count, "batch_size": batch_size or count, "max_num_players": players}
        self.observation_space, self.action_space = self.envs[0].observation_space, self.envs[0].action_space
        self.waiting, self.ended, self.rng = [], [False] * count, np.random.default_rng(0)

    @property
    def all_env_ids(self):
        return np.arange(len(self.envs), dtype=np.int32)

    def start(self, number):
        self.ended[number] = False
        self.waiting.append((self.envs[number].reset()[0], 0.0, False, False, number))

    def async_reset(self):
        for number in self.all_env_ids:
            self.start(number)

    def reset(self, env_id=None):
        for number in self.all_env_ids if env_id is None else env_id:
            self.start(number)
        obs, *_, info = self.recv()
        return obs, info

    def send(self, action, env_id=None):
        for number, one in zip(self.all_env_ids if env_id is None else env_id, action, strict=True):
            if self.ended[number]:
                self.start(number)
                continue
            obs, reward, terminated, truncated, _ = self.envs[number].step(one)
            self.ended[number] = terminated or truncated
            self.waiting.append((obs, reward, terminated, truncated, number))

    def recv(self):
        size = self.config["batch_size"]
        if size < len(self.envs):
            self.rng.shuffle(self.waiting)
        ready, self.waiting = self.waiting[:size], self.waiting[size:]
        *result, numbers = map(np.array, zip(*ready, strict=True))
        return *result, {"env_id": numbers.astype(np.int32)}

    def step(self, action, env_id=None):
        self.send(action, env_id)
        return self.recv()


class Pool(EarlyPool, VectorEnv):
    """As EnvPool 1.2's, which is a VectorEnv too."""
