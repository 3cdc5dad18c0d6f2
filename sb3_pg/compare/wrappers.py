"""Scaling wrappers for untuned algorithms. Stored runs refer to these classes by import path."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_pg.limits import UNBOUNDED


def make_unit_box(box: spaces.Box) -> spaces.Box:
    """Return a copy of ``box`` with each bounded component rescaled to [-1, 1]."""
    bounded = _compute_bounded_mask(box)
    low, high = np.where(bounded, -1, box.low), np.where(bounded, 1, box.high)
    dtype: Any = box.dtype if np.issubdtype(box.dtype, np.floating) else np.float32
    return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)


def _compute_bounded_mask(box: spaces.Box) -> np.ndarray:
    """Return a mask, of the shape of ``box``, of the components with finite and distinct bounds."""
    return (box.low > -UNBOUNDED) & (box.high < UNBOUNDED) & (box.low < box.high)


class UnitActions(gym.ActionWrapper):
    """
    Map each bounded action component from [-1, 1] to the environment's range.

    Unlike Gymnasium's ``RescaleAction``, it preserves fixed and unbounded components, and rounds integer actions.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        box = env.action_space
        assert isinstance(box, spaces.Box), f"UnitActions expected env.action_space to be a Box, got {box}"
        low = np.where(_compute_bounded_mask(box), box.low.astype(np.float64), -1)
        high = np.where(_compute_bounded_mask(box), box.high.astype(np.float64), 1)
        self._box, self._center, self._half_range = box, (high + low) / 2, (high - low) / 2
        self._is_integer = not np.issubdtype(box.dtype, np.floating)
        self.action_space = make_unit_box(box)

    def action(self, action: np.ndarray) -> np.ndarray:
        rescaled = np.minimum(np.maximum(self._center + self._half_range * action, self._box.low), self._box.high)
        return (np.rint(rescaled) if self._is_integer else rescaled).astype(self._box.dtype)


def is_numeric_space(space: spaces.Space) -> bool:
    """Return whether ``space`` is a non-image ``Box``. SB3 itself scales images and one-hot encodes categories."""
    return isinstance(space, spaces.Box) and not is_image_space(space)


def is_integer_space(space: spaces.Space) -> bool:
    """Return whether ``space`` is a non-image ``Box`` with an integer dtype."""
    return is_numeric_space(space) and not np.issubdtype(space.dtype, np.floating)


class FloatObservations(gym.ObservationWrapper):
    """Cast integer observations to float32. SB3's buffers would truncate their normalised values to integers."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space = env.observation_space
        if isinstance(space, spaces.Dict):
            self._integer_keys = [key for key, subspace in space.items() if is_integer_space(subspace)]
            subspaces = [
                (key, _make_float_box(subspace) if key in self._integer_keys else subspace)
                for key, subspace in space.items()
            ]
            self.observation_space = spaces.Dict(subspaces)
        else:
            self.observation_space = _make_float_box(space)

    def observation(self, observation: Any) -> Any:
        if isinstance(observation, dict):
            return {**observation, **{key: np.asarray(observation[key], np.float32) for key in self._integer_keys}}
        return np.asarray(observation, np.float32)


def _make_float_box(box: Any) -> spaces.Box:
    return spaces.Box(box.low.astype(np.float32), box.high.astype(np.float32))
