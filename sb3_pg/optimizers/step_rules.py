"""Step rules, which convert a direction g and a learning rate α into a change of weights.

A step rule changes only the coordinates whose g is nonzero, so the cost of a sparse step is proportional to its active
entries. To add one, override ``compute_coordinate_step`` and register the class in ``STEP_RULES``.
"""

import math
from typing import Any, ClassVar

import numpy as np

from sb3_pg.approximators.gradient_buffer import FLUSH_TO_ZERO_THRESHOLD, GradientBuffer
from sb3_pg.jit import Matrix, Record, Vector, aligned_zeros, kernel

_MAX_STEP_NORM = 1e15
#: The default of ``rms_prop_eps``, as in SB3's A2C.
RMS_PROP_EPSILON = 1e-5


class StepRule(Record):
    """Applies plain gradient ascent: θ += α g.

    :param max_norm: If given, g is first clipped to this norm.
    """

    #: The names of the rows of ``state_vectors``.
    state_names: ClassVar[tuple[str, ...]] = ()
    theta: Vector
    max_norm: float
    state_vectors: Matrix
    count: int
    checks_bounds = False

    def __init__(self, theta: np.ndarray, max_norm: float | None):
        state_vectors = aligned_zeros((len(self.state_names), len(theta)), theta.dtype)
        super().__init__(theta.dtype, theta=theta, max_norm=max_norm or math.inf, state_vectors=state_vectors)

    def compute_coordinate_step(self, state_vectors: Matrix, j: Any, g: Any) -> Any:
        """Update the state of coordinate ``j`` from its gradient ``g``, and return its step for α = 1."""
        return g

    def get_corrected_rate(self, rate: float) -> float:
        """Return ``rate`` with any bias correction. Called once for each step."""
        return rate

    @kernel
    def apply(self, direction: GradientBuffer, weight: float, rate: float) -> float:
        """Step along ``weight`` × ``direction``, which has shape (1, len(theta)).

        :return: The step's norm, or NaN if the step would not be finite, in which case nothing is written.
        """
        theta, state_vectors, float_type = self.theta, self.state_vectors, self.theta.dtype.type
        data, active_indices = direction.data, direction.active_indices
        if data.shape != (1, len(theta)):
            raise ValueError("Expected direction of shape (1, number of weights)")
        squared_norm = squared_step_norm = float_type(0)
        if direction.sparse:
            for k in range(direction.active_counts[0]):
                g = data[0, np.uint64(active_indices[0, k])]
                squared_norm += g * g
        else:
            for k in range(len(theta)):
                squared_norm += data[0, k] * data[0, k]
        gain = weight * direction.factors[0]
        norm = abs(gain) * math.sqrt(squared_norm)
        clip_factor = self.max_norm / norm if norm > self.max_norm else 1.0
        if not (rate * clip_factor * norm < _MAX_STEP_NORM and float_type(norm * norm) < math.inf):
            return math.nan
        alpha, scale = float_type(self.get_corrected_rate(rate)), float_type(gain * clip_factor)
        if direction.sparse:
            for k in range(direction.active_counts[0]):
                j = np.uint64(active_indices[0, k])
                step = alpha * self.compute_coordinate_step(state_vectors, j, scale * data[0, j])
                theta[j] += step
                squared_step_norm += step * step
        else:
            for k in range(len(theta)):
                step = alpha * self.compute_coordinate_step(state_vectors, np.uint64(k), scale * data[0, k])
                theta[k] += step
                squared_step_norm += step * step
        return math.sqrt(squared_step_norm)

    def state_dict(self) -> dict[str, np.ndarray]:
        return {**dict(zip(self.state_names, self.state_vectors, strict=True)), "count": np.asarray(self.count)}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        if all(name in state and state[name].shape == self.theta.shape for name in self.state_names):
            for row, name in enumerate(self.state_names):
                self.state_vectors[row] = state[name]
            self.count = state["count"].item() if "count" in state else 0


class BoundedStep(StepRule):
    """Applies m ← max(0.99995 m, |g|); θ += α g / m (Elsayed, Lupu, Vasan & Mahmood, in their 2026 revision).

    No weight moves by more than α, which keeps a network stable at one sample per update.
    """

    state_names = ("max_abs_gradient",)

    def compute_coordinate_step(self, state_vectors: Matrix, j: Any, g: Any) -> Any:
        float_type = state_vectors.dtype.type
        max_abs_gradient = max(float_type(0.99995) * state_vectors[0, j], abs(g), float_type(FLUSH_TO_ZERO_THRESHOLD))
        state_vectors[0, j] = max_abs_gradient if g != 0 else state_vectors[0, j]
        return g / (max_abs_gradient + float_type(1e-8))


class AdamStep(StepRule):
    """Applies Adam (Kingma & Ba) with β = (0.9, 0.999) and ε = 1e-9, which is added before the bias correction."""

    state_names = ("exp_avg", "exp_avg_sq")

    def get_corrected_rate(self, rate: float) -> float:
        self.count += 1
        return rate * math.sqrt(1 - 0.999 ** float(self.count)) / (1 - 0.9 ** float(self.count))

    def compute_coordinate_step(self, state_vectors: Matrix, j: Any, g: Any) -> Any:
        float_type = state_vectors.dtype.type
        exp_avg = float_type(0.9) * state_vectors[0, j] + float_type(0.1) * g
        exp_avg_sq = (
            float_type(0.999) * state_vectors[1, j] + float_type(0.001) * g * g + float_type(FLUSH_TO_ZERO_THRESHOLD)
        )
        state_vectors[0, j] = exp_avg if g != 0 else state_vectors[0, j]
        state_vectors[1, j] = exp_avg_sq if g != 0 else state_vectors[1, j]
        return exp_avg / (np.sqrt(exp_avg_sq) + float_type(1e-9)) if g != 0 else float_type(0)


class RmsPropStep(StepRule):
    """Applies RMSprop as SB3's A2C does: ν ← 0.99 ν + 0.01 g²; θ += α g / (√ν + ε)."""

    state_names = ("exp_avg_sq",)
    epsilon: float

    def compute_coordinate_step(self, state_vectors: Matrix, j: Any, g: Any) -> Any:
        float_type = state_vectors.dtype.type
        exp_avg_sq = (
            float_type(0.99) * state_vectors[0, j] + float_type(0.01) * g * g + float_type(FLUSH_TO_ZERO_THRESHOLD)
        )
        state_vectors[0, j] = exp_avg_sq if g != 0 else state_vectors[0, j]
        return g / (np.sqrt(exp_avg_sq) + float_type(self.epsilon))


STEP_RULES: dict[str, type[StepRule]] = {
    "sgd": StepRule,
    "bounded": BoundedStep,
    "adam": AdamStep,
    "rmsprop": RmsPropStep,
}
