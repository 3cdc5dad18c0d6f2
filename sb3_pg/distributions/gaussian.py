"""The diagonal Gaussian distribution over continuous actions."""

import math
from typing import Any

import numpy as np

from sb3_pg.checks import DivergenceError
from sb3_pg.distributions.base import Distribution
from sb3_pg.distributions.random import RandomGenerator
from sb3_pg.jit import Floats, Matrix, Table, kernel
from sb3_pg.limits import UNBOUNDED

#: Offsets from the initial log σ. Below the first, a restrained actor's learning rate is proportional to σ. Below the
#: second, the restraint increases log σ, with this penalty coefficient.
_RATE_LOG_STD, _MIN_LOG_STD, _MIN_STD_PENALTY = -1.5, -4.0, 10.0


class Gaussian(Distribution):
    """A diagonal Gaussian with y = [μ, log σ]. The score is [(a − μ)/σ², (a − μ)²/σ² − 1]."""

    #: The bounds that the environment's action is clipped to.
    low: Floats
    high: Floats
    #: The reference of ``_RATE_LOG_STD`` and ``_MIN_LOG_STD``.
    log_std_init: float

    def __init__(self, low: np.ndarray, high: np.ndarray, dtype: Any, log_std_init: float = 0.0):
        super().__init__(dtype, width=len(low), outputs=2 * len(low), low=low, high=high, log_std_init=log_std_init)

    @kernel
    def sample(self, y: Matrix, generator: RandomGenerator, actions: Table) -> None:
        for i in range(len(y)):
            for j in range(self.width):
                actions[i, j] = y[i, j] + math.exp(y[i, self.width + j]) * generator.normal()
                if not abs(actions[i, j]) < 1e38:
                    raise DivergenceError("the policy's output is not finite")

    @kernel
    def write_score(self, y: Matrix, actions: Table, score: Matrix, log_prob: Floats) -> None:
        width = self.width
        for i in range(len(y)):
            log_prob[i] = 0
            for j in range(width):
                std = math.exp(y[i, width + j])
                z = (actions[i, j] - y[i, j]) / std
                score[i, j], score[i, width + j] = z / std, z * z - 1
                log_prob[i] -= 0.5 * z * z + y[i, width + j] + 0.5 * math.log(2 * math.pi)

    @kernel
    def write_entropy_gradient(self, y: Matrix, gradient: Matrix) -> None:
        for i in range(len(y)):
            for j in range(self.width):
                gradient[i, j], gradient[i, self.width + j] = 0, 1

    @kernel
    def add_restraint_gradient(self, y: Matrix, actions: Table, weight: float, delta: Floats, score: Matrix) -> None:
        """Add the gradient of K = −½ d², where d is the distance of the sample a = μ + σε beyond its bound.

        d is in half widths of the action range, if that is finite. Clipping makes the reward independent of d, so no
        other gradient would return μ to the range or reduce σ. K also penalises the square of log σ's distance below
        its minimum.
        """
        for i in range(len(y)):
            for j in range(self.width):
                excess = actions[i, j] - min(max(actions[i, j], self.low[j]), self.high[j])
                half_width = (self.high[j] - self.low[j]) / 2
                penalty_gradient = (
                    np.sign(delta[i])
                    * weight
                    * excess
                    / (half_width * half_width if 0 < half_width < UNBOUNDED / 2 else 1.0)
                )
                score[i, j] -= penalty_gradient
                score[i, self.width + j] -= penalty_gradient * (actions[i, j] - y[i, j])
                deficit = max(self.log_std_init + _MIN_LOG_STD - y[i, self.width + j], 0.0)
                score[i, self.width + j] += np.sign(delta[i]) * weight * _MIN_STD_PENALTY * deficit

    @kernel
    def compute_rate_factor(self, y: Matrix) -> float:
        """Return min(1, σ / threshold) for the smallest σ in ``y``.

        The step rules do not scale with σ. If steps move μ by much more than σ, the gradient estimate is almost all
        noise, and μ diverges as a random walk.
        """
        min_log_std = threshold = self.log_std_init + _RATE_LOG_STD
        for i in range(len(y)):
            for j in range(self.width):
                min_log_std = min(min_log_std, y[i, self.width + j])
        return math.exp(min_log_std - threshold) if min_log_std < threshold else 1.0

    def get_log_std(self, y: np.ndarray) -> np.ndarray:
        """Return log σ as float64, of shape (n, width)."""
        return y[:, self.width :].astype(np.float64)

    def entropy(self, y: np.ndarray) -> np.ndarray:
        return (self.get_log_std(y) + 0.5 * math.log(2 * math.pi * math.e)).sum(axis=1)

    def compute_fisher_product(self, y: np.ndarray, u: np.ndarray) -> np.ndarray:
        result = 2 * u
        result[:, : self.width] = u[:, : self.width] * np.exp(-2 * y[:, self.width :])
        return result

    def compute_kl(self, y: np.ndarray, other: np.ndarray) -> np.ndarray:
        log_ratio = self.get_log_std(y) - self.get_log_std(other)
        shift = (y.astype(np.float64) - other)[:, : self.width] * np.exp(-self.get_log_std(other))
        return (0.5 * (np.expm1(2 * log_ratio) + shift**2) - log_ratio).sum(axis=1)
