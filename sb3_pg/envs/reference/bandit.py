"""The continuous bandit of Silver et al. (2014), section 5.1."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_pg.checks import whole
from sb3_pg.envs.base import compute_quadratic_form, create_unbounded_action_space
from sb3_pg.envs.compiled import CompiledEnv
from sb3_pg.limits import check_bytes


class QuadraticBanditEnv(CompiledEnv):
    """
    Episodes of one step with reward -(a - a*)ᵀC(a - a*), where a* = (4, ..., 4). The observation is always 0.

    :param dim: The dimension of the action.
    :param seed: The seed of the eigenvectors of C. The eigenvalues alternate between 1 and 0.1.
    """

    def __init__(self, dim: int = 10, seed: int = 0):
        dim = whole(1)("dim", dim)
        check_bytes(8 * dim**2, "The cost matrix", "Use a smaller dim.")
        basis, _ = np.linalg.qr(np.random.default_rng(seed).standard_normal((dim, dim)))
        self.C = (basis * np.resize([1.0, 0.1], dim)) @ basis.T
        self.best_action = np.full(dim, 4.0)
        self.observation_space = spaces.Discrete(1)
        self.action_space = create_unbounded_action_space(dim)
        self.state = 0

    def cost(self, action: ArrayLike) -> float:
        """Return the cost of ``action``, which is its negated reward.

        :param action: An array of shape (dim,).
        """
        error = np.asarray(action).reshape(self.best_action.shape) - self.best_action
        return float(error.dot(self.C.dot(error)))

    def start(self, rng: np.random.Generator) -> Any:
        return 0

    def transition(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, float, bool]:
        return 0, -compute_quadratic_form(self.C, action - self.best_action), True
