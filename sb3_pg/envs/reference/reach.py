"""A goal environment with a sparse reward, for hindsight experience replay."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

#: The distance from the goal within which a position is a success.
_GOAL_RADIUS = 0.1


class ReachEnv(gym.Env):
    """Move a point in the cube [−1, 1]³ to a random goal. The reward is 0 within 0.1 of the goal, and otherwise −1.

    The observation is a ``Dict`` of the velocity (``observation``), the position (``achieved_goal``) and the goal
    (``desired_goal``). An episode never terminates. The environment is not compiled.
    """

    def __init__(self) -> None:
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = spaces.Dict({key: spaces.Box(-1, 1, (3,)) for key in keys})
        self.action_space = spaces.Box(-1, 1, (3,))

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        """Return the reward of each pair of goals, whose last axis is the coordinate."""
        distance = np.linalg.norm(achieved_goal - desired_goal, axis=-1)
        return np.where(distance > _GOAL_RADIUS, np.float32(-1), np.float32(0))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-0.8, 0.8, (2, 3))
        self.velocity = np.zeros(3)
        return self._get_observation(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.velocity = (self.velocity + action) / 2
        self.position = np.clip(self.position + 0.1 * self.velocity, -1, 1)
        reward = float(self.compute_reward(self.position, self.goal, None))
        return self._get_observation(), reward, False, False, {"is_success": reward == 0}

    def _get_observation(self) -> dict[str, np.ndarray]:
        return {
            "observation": self.velocity.astype(np.float32),
            "achieved_goal": self.position.astype(np.float32),
            "desired_goal": self.goal.astype(np.float32),
        }
