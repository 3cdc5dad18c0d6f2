"""Contextual bandits and wrappers whose optimal policy is known in closed form."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_pg.envs import CompiledEnv

SIGNAL_GRID = np.linspace(-1, 1, 100)[:, None]


class SignOfSignal(gym.Env):
    """Rewards the sign of a uniform x in [-1, 1], which is observed as ``offset + amplitude * x``.

    :param idle_step_count: x and the reward are 0 for this many initial steps.
    :param observation_outlier_step: The step at which the observation is 1e9.
    :param reward_outlier_step: The step at which the reward is 1e9.
    """

    action_space = spaces.Discrete(2)

    def __init__(
        self,
        offset=0.0,
        amplitude=1.0,
        idle_step_count=0,
        observation_outlier_step=None,
        reward_outlier_step=None,
        dtype=np.float64,
    ):
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), dtype)
        self.offset, self.amplitude, self.idle_step_count = offset, amplitude, idle_step_count
        self.observation_outlier_step, self.reward_outlier_step = observation_outlier_step, reward_outlier_step
        self.step_count = 0

    def sample_observation(self):
        self.x = self.np_random.uniform(-1, 1) if self.step_count >= self.idle_step_count else 0.0
        value = 1e9 if self.step_count == self.observation_outlier_step else self.offset + self.amplitude * self.x
        return np.array([value], self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_observation(), {}

    def step(self, action):
        is_correct = self.step_count >= self.idle_step_count and np.all(action == (self.x > 0))
        reward = 1e9 if self.step_count == self.reward_outlier_step else float(is_correct)
        self.step_count += 1
        return self.sample_observation(), reward, False, self.step_count % 50 == 0, {}

    def compute_accuracy(self, model):
        observations = (self.offset + self.amplitude * SIGNAL_GRID).astype(self.observation_space.dtype)
        return np.mean(model.predict(observations, deterministic=True)[0] == (SIGNAL_GRID[:, 0] > 0))


class Tracking(CompiledEnv):
    """The optimal action is 0.8 x, with reward 0. Over 100 steps the zero action has return -21."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))

    def start(self, rng):
        return np.array([rng.uniform(-1, 1)])

    def transition(self, state, action, rng):
        return self.start(rng), -((action[0] - 0.8 * state[0]) ** 2), False

    @staticmethod
    def compute_return(model):
        """Return the deterministic policy's expected return over 100 steps."""
        return -100 * np.mean((model.predict(SIGNAL_GRID, deterministic=True)[0] - 0.8 * SIGNAL_GRID) ** 2)


class ObservedParameter(gym.ObservationWrapper):
    """Appends the attribute ``parameter``, with Gaussian noise, to the observation. The dynamics ignore it."""

    def __init__(self, env, parameter=10.0, noise_std=0.0):
        super().__init__(env)
        self.parameter, self.noise_std, self.noise_rng = parameter, noise_std, np.random.default_rng(0)
        self.observation_space = spaces.Box(-np.inf, np.inf, (env.observation_space.shape[0] + 1,))

    def observation(self, observation):
        return np.float32([*observation, self.parameter + self.noise_std * self.noise_rng.normal()])
