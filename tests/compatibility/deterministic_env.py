"""A deterministic environment whose state is two counters. The fixture models were trained on it."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv


class DeterministicEnv(gym.Env):
    """Terminates when ``total_steps`` is a multiple of 11, and truncates an episode after seven steps."""

    def __init__(self, kind="box", total_steps=0, time=0):
        self.kind, self.total_steps, self.time = kind, total_steps, time
        self.observation_space = spaces.Discrete(6) if kind == "table" else spaces.Box(-1, 1, (3,))
        self.action_space = spaces.Box(-2, 3, (2,)) if kind == "box" else spaces.Discrete(3)
        if kind == "masked":
            self.action_masks = lambda: np.arange(3) != self.total_steps % 3

    def get_observation(self):
        return (
            self.total_steps * 5 % 6
            if self.kind == "table"
            else np.sin(self.total_steps * np.array([1, 2.3, 3.7])).astype("f")
        )

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.get_observation(), {}

    def step(self, action):
        self.total_steps, self.time = self.total_steps + 1, self.time + 1
        reward = float(np.tanh(np.mean(action, dtype=np.float64)) + 0.3 * np.cos(self.total_steps))
        return self.get_observation(), reward, self.total_steps % 11 == 0, self.time == 7, {}


def make_mid_episode_vec_env(kind, states):
    """Create a ``DummyVecEnv`` with one environment for each ``(total_steps, time)`` in ``states``."""

    def make_env(total_steps, time):
        env = Monitor(DeterministicEnv(kind, int(total_steps), int(time)))
        env.needs_reset = False
        return env

    return DummyVecEnv([lambda state=state: make_env(*state) for state in states])


def make_recorded_observations(kind):
    """Return the 12 observations on which predictions were recorded."""
    return np.array([DeterministicEnv(kind, total_steps).get_observation() for total_steps in range(100, 112)])
