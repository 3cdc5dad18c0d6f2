"""The linear-quadratic regulator."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_pg.envs.base import (
    add_matrix_vector_product,
    compute_quadratic_form,
    create_unbounded_action_space,
    create_write_once_property,
    to_finite_array,
)
from sb3_pg.envs.compiled import CompiledEnv


def _to_semidefinite_matrix(name: str, value: ArrayLike, size: int) -> np.ndarray:
    """Validate and return a positive semidefinite matrix of shape (size, size). A scalar scales the identity."""
    matrix = to_finite_array(name, value)
    matrix = to_finite_array(name, matrix * np.eye(size) if matrix.ndim == 0 else matrix, (size, size))
    tolerance = 1e-6 * np.abs(matrix).max()
    if np.abs(matrix - matrix.T).max() > tolerance or np.linalg.eigvalsh(matrix)[0] < -tolerance:
        raise ValueError(
            f"{name} must be symmetric and positive semidefinite, got {np.array2string(matrix, threshold=16)}"
        )
    return to_finite_array(name, (matrix + matrix.T) / 2)


def _factor_covariance(covariance: np.ndarray) -> np.ndarray:
    """Return L such that L Lᵀ equals ``covariance``, which may be singular. Both have shape (n, n)."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return eigenvectors * np.sqrt(eigenvalues.clip(min=0))


class LQREnv(CompiledEnv):
    """Linear dynamics x' = Ax + Ba + noise, with reward -(xᵀQx + aᵀRa). The observation is x; actions are unbounded.

    Episodes never terminate: ``gym.make`` adds a time limit. For ``Q``, ``R`` and the covariances, a scalar means that
    multiple of the identity.

    :param A: The state matrix, of shape (n, n). Pass both ``A`` and ``B``, or neither for a damped cart whose state is
        its position and velocity.
    :param B: The input matrix, of shape (n, m).
    :param Q: The state cost matrix, of shape (n, n).
    :param R: The action cost matrix, of shape (m, m).
    :param noise_cov: The covariance of the Gaussian noise that is added at each step, of shape (n, n).
    :param initial_mean: The mean of the Gaussian initial state, of shape (n,).
    :param initial_cov: The covariance of the initial state, of shape (n, n).
    """

    noise_cov = create_write_once_property("noise_cov")
    initial_cov = create_write_once_property("initial_cov")

    def __init__(
        self,
        A: ArrayLike | None = None,
        B: ArrayLike | None = None,
        Q: ArrayLike = 1.0,
        R: ArrayLike = 1.0,
        noise_cov: ArrayLike = 0.01,
        initial_mean: ArrayLike = 0.0,
        initial_cov: ArrayLike = 1.0,
    ):
        if A is None and B is None:
            A, B = [[0.9, 0.2], [0.0, 0.9]], [[0.0], [0.5]]
        if A is None or B is None:
            raise ValueError(f"Expected both A and B or neither, got only {'B' if A is None else 'A'}")
        self.A, self.B = np.atleast_2d(to_finite_array("A", A), to_finite_array("B", B))
        if self.B.ndim != 2 or self.B.size == 0 or self.A.shape != (len(self.B), len(self.B)):
            raise ValueError(f"A and B must have shapes (n, n) and (n, m), got {np.shape(A)} and {np.shape(B)}")
        n, m = self.B.shape
        self.Q = _to_semidefinite_matrix("Q", Q, n)
        self.R = _to_semidefinite_matrix("R", R, m)
        self.noise_cov = _to_semidefinite_matrix("noise_cov", noise_cov, n)
        self.initial_mean = to_finite_array("initial_mean", initial_mean, (n,))
        self.initial_cov = _to_semidefinite_matrix("initial_cov", initial_cov, n)
        self.observation_space = spaces.Box(-np.inf, np.inf, (n,), np.float64)
        self.action_space = create_unbounded_action_space(m)
        self._noise_factor = _factor_covariance(self.noise_cov)
        self._initial_factor = _factor_covariance(self.initial_cov)
        self.state = np.zeros(n)

    def start(self, rng: np.random.Generator) -> Any:
        state = np.zeros(len(self.A))
        add_matrix_vector_product(state, self._initial_factor, rng.standard_normal(len(state)))
        return state + self.initial_mean

    def transition(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, float, bool]:
        next_state = np.zeros(len(state))
        add_matrix_vector_product(next_state, self.A, state)
        add_matrix_vector_product(next_state, self.B, action)
        add_matrix_vector_product(next_state, self._noise_factor, rng.standard_normal(len(state)))
        return next_state, -compute_quadratic_form(self.Q, state) - compute_quadratic_form(self.R, action), False
