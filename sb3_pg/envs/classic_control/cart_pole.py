"""The compiled port of ``CartPole-v1``."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_pg.envs.classic_control.base import ClassicControlEnv, create_render_metadata, sample_uniform


class CartPoleEnv(ClassicControlEnv):
    """Balance a pole on a cart by pushing the cart left (action 0) or right (action 1).

    The state is the cart's position and velocity, then the pole's angle and angular velocity. Each starts uniformly
    between ``low`` and ``high``, which are options of ``reset``.

    :param sutton_barto_reward: Whether the reward is -1 at termination and otherwise 0, instead of 1 per step.
    """

    gymnasium_id = "CartPole-v1"
    metadata = create_render_metadata(50)
    render_attributes = ("state", "length", "x_threshold")

    def __init__(self, sutton_barto_reward: bool = False, render_mode: str | None = None):
        super().__init__(render_mode)
        self.sutton_barto_reward = bool(sutton_barto_reward)
        self.gravity, self.force_mag = 9.8, 10.0
        self.masscart, self.masspole = 1.0, 0.1
        self.length = 0.5  # Half of the pole's length.
        self.tau = 0.02  # The time step in seconds.
        self.x_threshold, self.theta_threshold_radians = 2.4, math.pi / 15
        self.low, self.high = -0.05, 0.05
        high_bound = np.array([2 * self.x_threshold, np.inf, 2 * self.theta_threshold_radians, np.inf], np.float32)
        self.observation_space = spaces.Box(-high_bound, high_bound)
        self.action_space = spaces.Discrete(2)

    def start(self, rng: np.random.Generator) -> Any:
        low, high = self.low, self.high
        return (
            sample_uniform(rng, low, high),
            sample_uniform(rng, low, high),
            sample_uniform(rng, low, high),
            sample_uniform(rng, low, high),
        )

    def transition(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, float, bool]:
        position, velocity, angle, angular_velocity = state[0], state[1], state[2], state[3]
        sin, cos = math.sin(angle), math.cos(angle)
        total_mass, pole_moment = self.masscart + self.masspole, self.masspole * self.length
        force = self.force_mag if action == 1 else -self.force_mag

        # base_acceleration is the cart's acceleration without the reaction to the pole's angular acceleration.
        base_acceleration = (force + pole_moment * angular_velocity**2 * sin) / total_mass
        effective_length = self.length * (4 / 3 - self.masspole * cos**2 / total_mass)
        angular_acceleration = (self.gravity * sin - cos * base_acceleration) / effective_length
        acceleration = base_acceleration - pole_moment * angular_acceleration * cos / total_mass

        position, angle = position + self.tau * velocity, angle + self.tau * angular_velocity
        velocity += self.tau * acceleration
        angular_velocity += self.tau * angular_acceleration
        terminated = abs(position) > self.x_threshold or abs(angle) > self.theta_threshold_radians
        reward = (-1.0 if terminated else 0.0) if self.sutton_barto_reward else 1.0
        return (position, velocity, angle, angular_velocity), reward, terminated
