"""The compiled port of ``Pendulum-v1``."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_pg.checks import number
from sb3_pg.envs.base import clip_scalar
from sb3_pg.envs.classic_control.base import ClassicControlEnv, create_render_metadata, sample_uniform


class PendulumEnv(ClassicControlEnv):
    """Swing up and balance a pendulum with limited torque.

    The state is the angle from upright and the angular velocity. They start within ±``x_init`` and ±``y_init``, which
    are options of ``reset``. The observation is the angle's cosine and sine, and the angular velocity.

    :param g: The gravitational acceleration in m/s².
    """

    gymnasium_id = "Pendulum-v1"
    metadata = create_render_metadata(30)
    render_attributes = ("state", "last_u")

    def __init__(self, render_mode: str | None = None, g: float = 10.0):
        super().__init__(render_mode)
        self.g, self.m, self.l = number()("g", g), 1.0, 1.0
        self.max_speed, self.max_torque = 8.0, 2.0
        self.dt = 0.05
        self.x_init, self.y_init = math.pi, 1.0
        high_bound = np.array([1, 1, self.max_speed], np.float32)
        self.observation_space = spaces.Box(-high_bound, high_bound)
        self.action_space = spaces.Box(-self.max_torque, self.max_torque, (1,))

    @property
    def last_u(self) -> float:
        """The latest clipped torque of this episode, which ``render`` shows as an arrow."""
        return clip_scalar(self.compiled_dynamics().action[0], -self.max_torque, self.max_torque)

    def start(self, rng: np.random.Generator) -> Any:
        return sample_uniform(rng, -self.x_init, self.x_init), sample_uniform(rng, -self.y_init, self.y_init)

    def transition(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, float, bool]:
        angle, angular_velocity = state[0], state[1]
        # Gymnasium computes the torque terms in float32. Rounding differences grow quickly near the upright position.
        torque = np.float32(clip_scalar(action[0], -self.max_torque, self.max_torque))
        motor_acceleration = np.float32(3 / (self.m * self.l**2)) * torque
        torque_cost = np.float32(0.001) * (torque * torque)

        wrapped_angle = (angle + math.pi) % math.tau - math.pi
        cost = wrapped_angle**2 + 0.1 * angular_velocity**2 + torque_cost
        gravity_acceleration = 1.5 * self.g / self.l * math.sin(angle)
        angular_velocity += self.dt * (gravity_acceleration + np.float64(motor_acceleration))
        angular_velocity = clip_scalar(angular_velocity, -self.max_speed, self.max_speed)
        return (angle + self.dt * angular_velocity, angular_velocity), -cost, False

    def observe(self, state: Any, rng: np.random.Generator) -> Any:
        return math.cos(state[0]), math.sin(state[0]), state[1]
