"""Argument validation, spaces and arithmetic that several environments use."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

StepResult = tuple[Any, float, bool, bool, dict[str, Any]]


def create_unbounded_action_space(size: int) -> spaces.Box:
    """Create a ``Box`` of shape (size,) that spans the float32 range, because SB3 rejects infinite action bounds."""
    high_bound = float(np.finfo(np.float32).max)
    return spaces.Box(-high_bound, high_bound, (size,), np.float32)


def to_finite_array(name: str, value: ArrayLike, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Return a read-only float64 copy of the argument ``name``. Raise ``ValueError`` if it is not finite.

    :param shape: The required shape, to which a scalar ``value`` is broadcast.
    """
    try:
        array = np.array(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error
    if shape is not None and array.ndim == 0:
        array = np.full(shape, array)
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, got {array[~np.isfinite(array)][0]}")
    array.flags.writeable = False
    return array


def create_write_once_property(name: str) -> property:
    """Create a property that raises on a second assignment, for a value from which the constructor derives others."""

    def get_value(env: Any) -> Any:
        if name not in vars(env):
            raise AttributeError(name)
        return vars(env)[name]

    def set_value(env: Any, value: Any) -> None:
        if name in vars(env):
            raise AttributeError(f"{type(env).__name__}.{name} is read-only. Pass the value to a new environment")
        vars(env)[name] = value

    return property(get_value, set_value)


def clip_scalar(value: float, low: float, high: float) -> float:
    """Clip ``value`` to [low, high]. NaN is returned unchanged."""
    return low if value < low else high if value > high else value


def add_matrix_vector_product(total: np.ndarray, matrix: np.ndarray, vector: np.ndarray) -> None:
    """Compute ``total += matrix @ vector`` for shapes (n,), (n, m) and (m,). For small n and m, BLAS is slower."""
    if matrix.shape != (len(total), len(vector)):
        raise ValueError("Each dynamics matrix must have shape (state size, size of the vector that it multiplies)")
    for i in range(len(total)):
        for j in range(len(vector)):
            total[i] += matrix[i, j] * vector[j]


def compute_quadratic_form(matrix: np.ndarray, vector: np.ndarray) -> float:
    """Return ``vector @ matrix @ vector`` for shapes (n, n) and (n,)."""
    if matrix.shape != (len(vector), len(vector)):
        raise ValueError("Each cost matrix must have shape (n, n), where n is the size of the state or action")
    total = 0.0
    for i in range(len(vector)):
        for j in range(len(vector)):
            total += vector[i] * matrix[i, j] * vector[j]
    return total
