"""The compiled port of ``Acrobot-v1``."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_pg.envs.base import clip_scalar
from sb3_pg.envs.classic_control.base import ClassicControlEnv, create_render_metadata, sample_uniform

_GRAVITY = 9.8
StateTuple = tuple[float, float, float, float]


def _apply_euler_step(state: Any, derivative: StateTuple, dt: float) -> StateTuple:
    return (
        state[0] + dt * derivative[0],
        state[1] + dt * derivative[1],
        state[2] + dt * derivative[2],
        state[3] + dt * derivative[3],
    )


def _wrap_angle(angle: float) -> float:
    return angle - math.tau * np.rint(angle / math.tau)


class AcrobotEnv(ClassicControlEnv):
    """Swing the tip of a two-link pendulum one link length above its pivot, with a reward of -1 per step.

    The actions apply a torque of -1, 0 or 1 at the joint between the links. The state is the angle of the first link
    from the downward vertical, the angle of the second link relative to the first, and their angular velocities. Each
    starts uniformly between ``low`` and ``high``, which are options of ``reset``. The observation is the cosine and
    sine of each angle, and the angular velocities.
    """

    gymnasium_id = "Acrobot-v1"
    metadata = create_render_metadata(15)
    render_attributes = ("state", "LINK_LENGTH_1", "LINK_LENGTH_2")

    def __init__(self, render_mode: str | None = None):
        super().__init__(render_mode)
        self.LINK_LENGTH_1 = self.LINK_LENGTH_2 = 1.0
        self.LINK_MASS_1 = self.LINK_MASS_2 = 1.0
        self.LINK_COM_POS_1 = self.LINK_COM_POS_2 = 0.5  # From each link's joint to its centre of mass.
        self.LINK_MOI = 1.0  # Each link's moment of inertia about that centre.
        self.MAX_VEL_1, self.MAX_VEL_2 = 4 * math.pi, 9 * math.pi
        self.AVAIL_TORQUE = np.array([-1.0, 0.0, 1.0])
        self.torque_noise_max = 0.0
        self.dt = 0.2
        self.low, self.high = -0.1, 0.1
        high_bound = np.array([1, 1, 1, 1, self.MAX_VEL_1, self.MAX_VEL_2], np.float32)
        self.observation_space = spaces.Box(-high_bound, high_bound)
        self.action_space = spaces.Discrete(3)

    def start(self, rng: np.random.Generator) -> Any:
        state = np.empty(4, np.float32)  # Gymnasium rounds the first state to single precision.
        for k in range(4):
            state[k] = sample_uniform(rng, self.low, self.high)
        return state

    def _compute_derivative(self, state: Any, torque: float) -> StateTuple:
        """Return the time derivative of ``state``. The accelerations a solve M a = f, with the inertia matrix M."""
        theta1, theta2, dtheta1, dtheta2 = state[0], state[1], state[2], state[3]
        upper_moment = self.LINK_MASS_1 * self.LINK_COM_POS_1 + self.LINK_MASS_2 * self.LINK_LENGTH_1
        lower_moment = self.LINK_MASS_2 * self.LINK_COM_POS_2
        upper_inertia = self.LINK_MASS_1 * self.LINK_COM_POS_1**2 + self.LINK_MASS_2 * self.LINK_LENGTH_1**2
        coupling = lower_moment * self.LINK_LENGTH_1
        coupling_cos, coupling_sin = coupling * math.cos(theta2), coupling * math.sin(theta2)

        m22 = self.LINK_MOI + lower_moment * self.LINK_COM_POS_2
        m12 = m22 + coupling_cos
        m11 = self.LINK_MOI + upper_inertia + m22 + 2 * coupling_cos
        upper_gravity_torque = _GRAVITY * upper_moment * math.sin(theta1)
        lower_gravity_torque = _GRAVITY * lower_moment * math.sin(theta1 + theta2)
        f1 = coupling_sin * dtheta2 * (dtheta2 + 2 * dtheta1) - upper_gravity_torque - lower_gravity_torque
        f2 = torque - coupling_sin * dtheta1**2 - lower_gravity_torque
        determinant = m11 * m22 - m12**2
        return dtheta1, dtheta2, (m22 * f1 - m12 * f2) / determinant, (m11 * f2 - m12 * f1) / determinant

    def _integrate_rk4(self, state: Any, torque: float) -> StateTuple:
        k1 = self._compute_derivative(state, torque)
        k2 = self._compute_derivative(_apply_euler_step(state, k1, self.dt / 2), torque)
        k3 = self._compute_derivative(_apply_euler_step(state, k2, self.dt / 2), torque)
        k4 = self._compute_derivative(_apply_euler_step(state, k3, self.dt), torque)
        partial_sum = _apply_euler_step(_apply_euler_step(state, k1, self.dt / 6), k2, self.dt / 3)
        return _apply_euler_step(_apply_euler_step(partial_sum, k3, self.dt / 3), k4, self.dt / 6)

    def transition(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, float, bool]:
        torque = self.AVAIL_TORQUE[action]
        if self.torque_noise_max > 0:
            torque += sample_uniform(rng, -self.torque_noise_max, self.torque_noise_max)
        theta1, theta2, dtheta1, dtheta2 = self._integrate_rk4(state, torque)
        theta1, theta2 = _wrap_angle(theta1), _wrap_angle(theta2)
        dtheta1 = clip_scalar(dtheta1, -self.MAX_VEL_1, self.MAX_VEL_1)
        dtheta2 = clip_scalar(dtheta2, -self.MAX_VEL_2, self.MAX_VEL_2)
        terminated = math.cos(theta1) + math.cos(theta1 + theta2) < -1
        return (theta1, theta2, dtheta1, dtheta2), 0.0 if terminated else -1.0, terminated

    def observe(self, state: Any, rng: np.random.Generator) -> Any:
        return math.cos(state[0]), math.sin(state[0]), math.cos(state[1]), math.sin(state[1]), state[2], state[3]
