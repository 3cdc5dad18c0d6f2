"""The compiled ports of ``MountainCar-v0`` and ``MountainCarContinuous-v0``."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_pg.checks import number
from sb3_pg.envs.base import clip_scalar
from sb3_pg.envs.classic_control.base import ClassicControlEnv, create_render_metadata, sample_uniform


class _MountainCarBase(ClassicControlEnv):
    """The state is the position and velocity. The car starts at rest, between the options ``low`` and ``high``."""

    metadata = create_render_metadata(30)
    render_attributes = ("state", "min_position", "max_position", "goal_position")

    def __init__(self, render_mode: str | None, goal_position: float, goal_velocity: float):
        super().__init__(render_mode)
        self.min_position, self.max_position, self.max_speed = -1.2, 0.6, 0.07
        self.goal_position, self.goal_velocity = goal_position, number()("goal_velocity", goal_velocity)
        self.gravity = 0.0025
        self.low, self.high = -0.6, -0.4
        self.observation_space = spaces.Box(
            np.array([self.min_position, -self.max_speed], np.float32),
            np.array([self.max_position, self.max_speed], np.float32),
        )

    def start(self, rng: np.random.Generator) -> Any:
        return sample_uniform(rng, self.low, self.high), 0.0

    def _move_car(self, position: float, velocity: float) -> tuple[float, float, bool]:
        """Return the next position and velocity, and whether the goal is reached. The left boundary is inelastic."""
        velocity = clip_scalar(velocity, -self.max_speed, self.max_speed)
        position = clip_scalar(position + velocity, self.min_position, self.max_position)
        if position == self.min_position:
            velocity = max(velocity, 0.0)
        return position, velocity, position >= self.goal_position and velocity >= self.goal_velocity


class MountainCarEnv(_MountainCarBase):
    """Drive an underpowered car out of a valley, with a reward of -1 per step.

    The actions accelerate left (0), not at all (1) and right (2).

    :param goal_velocity: The minimum velocity at the goal.
    """

    gymnasium_id = "MountainCar-v0"

    def __init__(self, render_mode: str | None = None, goal_velocity: float = 0.0):
        super().__init__(render_mode, 0.5, goal_velocity)
        self.force = 0.001
        self.action_space = spaces.Discrete(3)

    def transition(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, float, bool]:
        acceleration = self.force * (action - 1) - self.gravity * math.cos(3 * state[0])
        position, velocity, terminated = self._move_car(state[0], state[1] + acceleration)
        return (position, velocity), -1.0, terminated


class MountainCarContinuousEnv(_MountainCarBase):
    """Drive an underpowered car out of a valley with an action a in [-1, 1].

    The reward is -0.1 a² per step, plus 100 at the goal.

    :param goal_velocity: The minimum velocity at the goal.
    """

    gymnasium_id = "MountainCarContinuous-v0"

    def __init__(self, render_mode: str | None = None, goal_velocity: float = 0.0):
        super().__init__(render_mode, 0.45, goal_velocity)
        self.power = 0.0015
        self.action_space = spaces.Box(-1.0, 1.0, (1,))

    def transition(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, float, bool]:
        # Gymnasium computes this step in float32.
        engine_acceleration = np.float32(self.power) * np.float32(clip_scalar(action[0], -1.0, 1.0))
        gravity_acceleration = np.float32(self.gravity * math.cos(np.float64(np.float32(3 * state[0]))))
        position, velocity, terminated = self._move_car(
            state[0], np.float64(np.float32(state[1]) + (engine_acceleration - gravity_acceleration))
        )
        reward = (100.0 if terminated else 0.0) - 0.1 * action[0] ** 2  # The cost uses the unclipped action.
        return (np.float32(position), np.float32(velocity)), reward, terminated
