"""A synthetic algorithm whose score is a known function of its hyperparameters and seed, and its environment."""

import gymnasium as gym
import numpy as np
from stable_baselines3 import A2C


class ActionRewardEnv(gym.Env):
    """Three-step episodes with reward ``gain * action / 3``. The observation is a seeded value and the step index."""

    observation_space = gym.spaces.Box(0, 9, (2,))
    action_space = gym.spaces.Box(-99, 99, (1,))

    def __init__(self, gain=1.0, render_mode=None):
        self.gain = gain

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.float32([self.np_random.random(), 0])
        return self.state, {}

    def step(self, action):
        self.state[1] += 1  # Mutated in place, so a caller that stores an observation must copy it.
        return self.state, self.gain * float(action[0]) / 3, self.state[1] == 3, False, {}


def sample_seed_noise(seed):
    """Return a standard normal sample that is determined by ``seed``."""
    return np.random.default_rng(seed).normal()


class SyntheticAlgorithm(A2C):
    """Score ``-(peak - 2)**2 - abs(log10(learning_rate) + 3) + noise * seed noise``. A negative ``peak`` raises."""

    def __init__(self, policy, env, peak=2, noise=0.0, **kwargs):
        super().__init__(policy, env, **kwargs)
        self.peak, self.noise = peak, noise

    def learn(self, total_timesteps, callback=None):
        if self.peak < 0:
            raise FloatingPointError("diverged")
        return super().learn(total_timesteps, callback)

    def train(self):
        pass

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        score = -((self.peak - 2) ** 2) - abs(np.log10(self.lr_schedule(1)) + 3)
        return np.full(
            (len(observation), 1), score + self.noise * sample_seed_noise([self.seed or 0, abs(self.peak)])
        ), state


UNSCALED = {"normalize": False, "env_wrapper": None}


def make_synthetic_variant(**hyperparams):
    """Return an unscaled variant of ``SyntheticAlgorithm`` with the optimal learning rate by default."""
    return SyntheticAlgorithm, {"learning_rate": 1e-3, **UNSCALED, **hyperparams}
