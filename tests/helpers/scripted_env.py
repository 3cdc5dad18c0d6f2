"""A deterministic environment whose observations and rewards are functions that the test supplies."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class ScriptedEnv(gym.Env):
    """Records the observation, action and reward of every step.

    :param episode_length: The number of steps in an episode. With -1 the episode never ends.
    :param reward_fn: Maps the time index t and the action to the reward.
    :param observation_fn: Maps the time index t to the observation vector.
    :param action_space: Defaults to ``Discrete(2)``.
    :param terminates: The value of ``terminated`` at the last step of an episode.
    :param truncates: The value of ``truncated`` at the last step of an episode.
    """

    def __init__(
        self,
        episode_length,
        reward_fn,
        observation_fn=lambda t: [1.0],
        action_space=None,
        terminates=True,
        truncates=False,
    ):
        self.episode_length, self.reward_fn, self.observation_fn = episode_length, reward_fn, observation_fn
        self.terminates, self.truncates = terminates, truncates
        self.observation_space = spaces.Box(-np.inf, np.inf, (len(observation_fn(0)),))
        self.action_space = action_space or spaces.Discrete(2)
        self.observation_history, self.action_history, self.reward_history = [], [], []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.array(self.observation_fn(0), np.float32), {}

    def step(self, action):
        self.observation_history.append(np.array(self.observation_fn(self.t), float))
        self.action_history.append(np.copy(action))
        self.reward_history.append(self.reward_fn(self.t, action))
        self.t += 1
        done = self.t == self.episode_length
        observation = np.array(self.observation_fn(self.t), np.float32)
        return observation, self.reward_history[-1], done and self.terminates, done and self.truncates, {}


def get_weight_matrix(module):
    """Return a copy of the weight matrix of a linear actor or critic, of shape (outputs, features)."""
    return module[0].weight.detach().numpy().copy()
