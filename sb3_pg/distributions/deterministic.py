"""A deterministic policy with exploration noise."""

import math
from typing import Any

import numpy as np

from sb3_pg.checks import DivergenceError
from sb3_pg.distributions.base import Distribution
from sb3_pg.distributions.random import RandomGenerator
from sb3_pg.jit import Callback, Floats, Matrix, Table, kernel


class Deterministic(Distribution):
    """A deterministic policy μ = clip(y). A sample is clip(μ + noise), and its score is a − μ."""

    low: Floats
    high: Floats
    std: float
    #: If ``noise`` has rows, ``draw_noise`` fills them, and they replace the Gaussian noise.
    noise: Table
    draw_noise: Callback

    def __init__(self, low: np.ndarray, high: np.ndarray, std: float, dtype: Any):
        super().__init__(dtype, width=len(low), outputs=len(low), low=low, high=high, std=std, noise_scale=1)

    def clip_action(self, value: float, j: int) -> float:
        """Clip ``value`` to the bounds of action dimension ``j``."""
        return min(max(value, self.low[j]), self.high[j])

    @kernel
    def sample(self, y: Matrix, generator: RandomGenerator, actions: Table) -> None:
        self.draw_noise()
        for i in range(len(y)):
            for j in range(self.width):
                noise = self.noise[i, j] if len(self.noise) else self.noise_scale * self.std * generator.normal()
                if not abs(y[i, j] + noise) < math.inf:
                    raise DivergenceError("the policy's output is not finite")
                actions[i, j] = self.clip_action(self.clip_action(np.float64(y[i, j]), j) + noise, j)

    @kernel
    def mode(self, y: Matrix, actions: Table) -> None:
        for i in range(len(y)):
            for j in range(self.width):
                actions[i, j] = self.clip_action(np.float64(y[i, j]), j)

    @kernel
    def write_score(self, y: Matrix, actions: Table, score: Matrix, log_prob: Floats) -> None:
        for i in range(len(y)):
            log_prob[i] = 0
            for j in range(self.width):
                score[i, j] = actions[i, j] - self.clip_action(np.float64(y[i, j]), j)

    @kernel
    def add_smoothing_noise(self, actions: Table, generator: RandomGenerator, std: float, noise_clip: float) -> None:
        """Add Gaussian noise, clipped to ±``noise_clip``, to ``actions`` in place, and clip them to the bounds."""
        for i in range(len(actions)):
            for j in range(self.width):
                actions[i, j] = self.clip_action(
                    actions[i, j] + min(max(std * generator.normal(), -noise_clip), noise_clip), j
                )

    @kernel
    def project_gradient(self, y: Matrix, action_gradient: Matrix, restraint: float, result: Matrix) -> None:
        """Write ∇ₐQ to ``result``, with 0 where it points beyond a bound that μ has reached.

        ``restraint`` times the excess of ``y`` over its bound is then subtracted. All arrays have shape (n, width).
        """
        for i in range(len(y)):
            for j in range(self.width):
                points_outward = (action_gradient[i, j] > 0 and y[i, j] >= self.high[j]) or (
                    action_gradient[i, j] < 0 and y[i, j] <= self.low[j]
                )
                excess = y[i, j] - self.clip_action(np.float64(y[i, j]), j)
                result[i, j] = (0 if points_outward else action_gradient[i, j]) - restraint * excess
