"""Linear solvers for least-squares critics and the natural gradient."""

from collections.abc import Callable

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from sb3_pg.approximators import Approximator, Tape
from sb3_pg.checks import DivergenceError
from sb3_pg.distributions.base import Distribution
from sb3_pg.estimators.returns import compute_discounted_sums

#: The largest weights × outputs for which the Fisher matrix is formed. Above it, conjugate gradients are cheaper.
MAX_DIRECT_SOLVE_SIZE = 600


def _solve_damped_system(matrix: np.ndarray, vector: np.ndarray, damping: float) -> np.ndarray:
    """Return (matrix + damping I)⁻¹ vector, or the minimum-norm least-squares solution if ``damping`` is 0."""
    matrix, vector = matrix.astype(np.float64), vector.astype(np.float64)
    if not (np.isfinite(matrix).all() and np.isfinite(vector).all()):
        raise DivergenceError("the matrix or the right-hand side of a linear system is not finite")
    if damping == 0:
        return np.linalg.lstsq(matrix, vector, rcond=None)[0]
    matrix[np.diag_indices_from(matrix)] += damping
    return np.linalg.solve(matrix, vector)


def solve_lstd(
    features: np.ndarray,
    next_features: np.ndarray,
    errors: np.ndarray,
    ends: np.ndarray,
    trace_decay: float,
    ridge: float,
    accumulated_matrix: np.ndarray | None = None,
) -> np.ndarray:
    """Return the weight change, of shape (size,), that solves LSTD(λ) (Boyan 2002): Σ zₜ δₜ = 0, zₜ = γλ zₜ₋₁ + xₜ.

    :param features: xₜ, of shape (T, size), in order of time.
    :param next_features: γ xₜ₊₁, of shape (T, size), with zeros after termination.
    :param errors: δₜ at the current weights, of shape (T,).
    :param ends: Whether each step ends a segment of consecutive steps.
    :param trace_decay: γλ.
    :param ridge: The penalty on the weight change, relative to the mean diagonal entry of the system.
    :param accumulated_matrix: The matrix of earlier batches, whose system the current weights solve. This batch's
        matrix is added to it in place.
    """
    weight_change = np.zeros(features.shape[1])
    is_active = features.any(axis=0)
    if not is_active.any():
        return weight_change
    if not is_active.all():
        features, next_features = features[:, is_active], next_features[:, is_active]
    # Σ zₜ dₜᵀ = Σ xₜ (the discounted sum of d from t on)ᵀ, which needs no traces.
    differences = features - next_features
    if trace_decay:
        differences = compute_discounted_sums(np.ascontiguousarray(differences), ends, trace_decay)
        errors = compute_discounted_sums(errors, ends, trace_decay)
    transposed = features.T.astype(np.float64)
    if accumulated_matrix is None and ridge and len(transposed) > len(errors):
        # With more weights than steps, solve over the steps: (XᵀD + εI)⁻¹Xᵀ = Xᵀ(DXᵀ + εI)⁻¹.
        diagonal = np.einsum("it,ti->i", transposed, differences)
        is_symmetric = (differences == features).all(axis=0)  # These columns' part of DXᵀ is symmetric: half the cost.
        symmetric = transposed[is_symmetric]
        matrix = symmetric.T @ symmetric + differences[:, ~is_symmetric] @ transposed[~is_symmetric]
        weight_change[is_active] = transposed @ _solve_damped_system(matrix, errors, ridge * np.abs(diagonal).mean())
        return weight_change
    matrix = transposed @ differences
    if accumulated_matrix is not None:
        block = np.ix_(is_active, is_active) if not is_active.all() else ...
        accumulated_matrix[block] += matrix
        matrix = accumulated_matrix[block]
    weight_change[is_active] = _solve_damped_system(
        matrix, transposed @ errors, ridge * np.abs(matrix.diagonal()).mean()
    )
    return weight_change


def create_fisher_product(
    approximator: Approximator, tape: Tape, y: np.ndarray, distribution: Distribution, weights: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function v ↦ F v, where F = Σₛ weightsₛ E[ψ ψᵀ] over the samples on ``tape``."""
    weight_column = weights.astype(approximator.dtype)[:, None]

    def apply_fisher_matrix(v: np.ndarray) -> np.ndarray:
        result = approximator.create_gradient_buffer()
        tape.pullback(
            weight_column * distribution.compute_fisher_product(y, tape.pushforward(v.astype(approximator.dtype))),
            result,
        )
        return result.data[0].astype(np.float64)

    return apply_fisher_matrix


def compute_natural_direction(
    approximator: Approximator,
    tape: Tape,
    y: np.ndarray,
    distribution: Distribution,
    weights: np.ndarray,
    gradient: np.ndarray,
    damping: float,
    max_iterations: int,
) -> np.ndarray:
    """Return (F + damping I)⁻¹ gradient, by a direct solve if θ is small and by conjugate gradients otherwise."""
    apply_fisher_matrix = create_fisher_product(approximator, tape, y, distribution, weights)
    if approximator.has_supported_layers and approximator.size * y.shape[1] <= MAX_DIRECT_SOLVE_SIZE:
        if approximator.name == "autograd":  # Its Jacobian would need one backward pass per sample.
            return _solve_damped_system(
                np.array([apply_fisher_matrix(basis_vector) for basis_vector in np.eye(approximator.size)]),
                gradient,
                damping,
            )
        fisher = np.zeros((approximator.size, approximator.size))
        for k in range(y.shape[1]):
            basis_vector = np.zeros_like(y)
            basis_vector[:, k] = 1
            column = (weights[:, None] * distribution.compute_fisher_product(y, basis_vector)).astype(
                approximator.dtype
            )
            fisher += approximator.compute_jacobian(tape, basis_vector).T.astype(
                np.float64
            ) @ approximator.compute_jacobian(tape, column)
        return _solve_damped_system(fisher, gradient, damping)
    operator = LinearOperator(
        (approximator.size, approximator.size), lambda v: apply_fisher_matrix(v) + damping * v, dtype=np.float64
    )
    return cg(operator, gradient, rtol=1e-4, maxiter=max_iterations)[0]


def compute_natural_step(
    approximator: Approximator,
    tape: Tape,
    y: np.ndarray,
    distribution: Distribution,
    weights: np.ndarray,
    gradient: np.ndarray,
    damping: float,
    max_iterations: int,
) -> np.ndarray:
    """Return F⁻¹g, scaled so that ½ stepᵀ F step = 1, or zeros if no finite step satisfies that."""
    max_abs_gradient = np.abs(gradient).max(initial=0)
    if not np.isfinite(max_abs_gradient):
        raise DivergenceError("the actor's gradient is not finite")
    if max_abs_gradient == 0:
        return gradient
    with np.errstate(all="ignore"):
        direction = compute_natural_direction(
            approximator, tape, y, distribution, weights, gradient / max_abs_gradient, damping, max_iterations
        )
        u = tape.pushforward(direction.astype(approximator.dtype))
        step = direction * np.sqrt(2 / (weights @ (u * distribution.compute_fisher_product(y, u)).sum(axis=1)))
    return step if (np.abs(step) < 1e30).all() else np.zeros_like(gradient)
