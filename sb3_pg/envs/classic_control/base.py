"""The base class and helper functions of the compiled classic-control environments."""

from typing import Any

import gymnasium as gym
import numpy as np

from sb3_pg.envs.compiled import CompiledEnv


def sample_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Sample a float uniformly from [low, high)."""
    if not low <= high:
        raise ValueError("The lower bound of the initial state (low) must not exceed its upper bound (high)")
    return low + (high - low) * rng.random()


class ClassicControlEnv(CompiledEnv):
    """A compiled port of a Gymnasium environment, with the same behavior and parameter names."""

    #: The id of the original environment.
    gymnasium_id: str
    #: The attributes that ``render`` copies to the original environment.
    render_attributes: tuple[str, ...] = ("state",)
    _renderer: Any = None

    def __init__(self, render_mode: str | None = None):
        self.render_mode = render_mode

    def render(self) -> Any:
        """Render the current state with an instance of the original environment."""
        if self._renderer is None:
            self._renderer = gym.make(self.gymnasium_id).unwrapped
        for name in ("render_mode", *self.render_attributes):
            setattr(self._renderer, name, getattr(self, name))
        return self._renderer.render()

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_renderer": None}


def create_render_metadata(render_fps: int) -> dict[str, Any]:
    """Create the ``metadata`` of an environment that renders ``render_fps`` frames per second."""
    return {"render_modes": ["human", "rgb_array"], "render_fps": render_fps}
