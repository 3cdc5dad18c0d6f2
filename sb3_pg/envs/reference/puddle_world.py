"""Puddle world: the map of Degris, White & Sutton (2012), with continuous actions."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_pg.envs.base import clip_scalar
from sb3_pg.envs.compiled import CompiledEnv

#: The center (x, y) and the standard deviations (x, y) of each puddle.
PUDDLES = ((0.3, 0.6, 0.1, 0.03), (0.4, 0.5, 0.03, 0.1), (0.8, 0.9, 0.03, 0.1))
START_POSITION = (0.2, 0.4)
STEP_SIZE = 0.05
NOISE_AMPLITUDE = 0.025
GOAL_RADIUS = 0.1


def _move_coordinate(coordinate: float, action: float, rng: np.random.Generator) -> float:
    return clip_scalar(
        coordinate + STEP_SIZE * clip_scalar(action, -1.0, 1.0) + NOISE_AMPLITUDE * (2 * rng.random() - 1), 0.0, 1.0
    )


class PuddleWorldEnv(CompiledEnv):
    """
    Cross the unit square from (0.2, 0.4) to the corner (1, 1) while avoiding three puddles.

    An action in [-1, 1]² moves the agent by 0.05 times itself, plus noise that is uniform on ±0.025.
    The reward is -1 minus twice the sum of the puddles' Gaussian densities at the new position.
    The episode ends within an L1 distance of 0.1 from the corner.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0.0, 1.0, (2,), np.float32)
        self.action_space = spaces.Box(-1.0, 1.0, (2,), np.float32)
        self.state = np.array(START_POSITION)

    def start(self, rng: np.random.Generator) -> Any:
        return START_POSITION

    def transition(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, float, bool]:
        x, y = _move_coordinate(state[0], action[0], rng), _move_coordinate(state[1], action[1], rng)
        reward = -1.0
        for center_x, center_y, std_x, std_y in PUDDLES:
            squared_distance = ((x - center_x) / std_x) ** 2 + ((y - center_y) / std_y) ** 2
            reward -= 2 * math.exp(-squared_distance / 2) / (math.tau * std_x * std_y)
        return (x, y), reward, (1 - x) + (1 - y) < GOAL_RADIUS
