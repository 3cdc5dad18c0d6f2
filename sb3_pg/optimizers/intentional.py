"""Intentional updates (Sharifnassab et al. 2026), which size a step by its effect on the output.

The step is η α δ ρ z, where ρ is the reciprocal of each coordinate's root mean square gradient. ``IntentionalStepSize``
computes the α for which this changes the output at the current state by about η δ.
"""

import math
from typing import Any

import numpy as np

from sb3_pg.approximators.gradient_buffer import FLUSH_TO_ZERO_THRESHOLD, GradientBuffer
from sb3_pg.approximators.gradients import Gradient, Trace
from sb3_pg.jit import Floats, Matrix, Record, Vector, kernel
from sb3_pg.optimizers.step_rules import StepRule

_EPSILON = 1e-8
#: The window of each exponential moving average, in samples. Until that many are seen, it is an arithmetic mean.
_GRADIENT_WINDOW, _ERROR_WINDOW, _SCORE_WINDOW = 1000, 5000, 100
#: The actor's δ is clipped to this multiple of its root mean square.
_MAX_ERROR_RATIO = 20
#: Added to the root mean square of δ, in return units, so that a solved task's residual error is not amplified.
_ERROR_EPSILON = 1e-3


class IntentionalStep(StepRule):
    """Applies θ += α ρ g, where ρ = 1 / √ν. ``IntentionalStepSize`` updates ν."""

    state_names = ("exp_avg_sq",)

    def compute_coordinate_step(self, state_vectors: Matrix, j: Any, g: Any) -> Any:
        return g / (np.sqrt(state_vectors[0, j]) + state_vectors.dtype.type(_EPSILON))


class IntentionalStepSize(Record):
    """Computes the step size α of one network."""

    #: ν, the mean square of each coordinate of the gradient g. It belongs to the network's ``IntentionalStep``.
    exp_avg_sq: Vector
    #: A buffer for each environment's g.
    gradient_buffer: GradientBuffer
    #: The mean of Σ ρ g², over about the length of a trace.
    mean_squared_norm: float
    count: int
    persistent_fields = ("mean_squared_norm", "count")
    checks_bounds = False

    @kernel
    def update(self, z: Trace, decay: float, gradient: Gradient, weights: Floats) -> Floats:
        """Apply z ← decay × z + weight × g, and return α = 1 / √(``mean_squared_norm`` × Σ ρ z²) for each z."""
        z.buffer.decay(decay)
        gradient.add_to(self.gradient_buffer, weights, 1.0)
        return self.accumulate_gradients(z.buffer, decay, gradient.counted)

    @kernel
    def accumulate_gradients(self, z: GradientBuffer, decay: float, valid_mask: Floats) -> Floats:
        """Add each buffered g to its trace, clear it, and return α. It takes no tape, so it compiles under autograd
        too.
        """
        g, data, exp_avg_sq, float_type = self.gradient_buffer.data, z.data, self.exp_avg_sq, self.exp_avg_sq.dtype.type
        if g.shape != data.shape or g.shape != (len(valid_mask), len(exp_avg_sq)) or z.sparse:
            raise ValueError("Expected z to be a stored, dense trace of shape (n_envs, number of weights)")
        alpha = np.zeros(len(g))
        for i in range(len(g)):
            if not valid_mask[i]:
                continue
            self.count += 1
            smoothing, factor = float_type(max(1 / self.count, 1 / _GRADIENT_WINDOW)), z.factors[i]
            g_squared_norm, z_squared_norm, inverse_factor = float_type(0), float_type(0), float_type(1 / factor)
            for j in range(len(exp_avg_sq)):
                square = g[i, j] * g[i, j]
                data[i, j] += inverse_factor * g[i, j]
                exp_avg_sq[j] += smoothing * (square + float_type(FLUSH_TO_ZERO_THRESHOLD) - exp_avg_sq[j])
                rho = float_type(1) / (np.sqrt(exp_avg_sq[j]) + float_type(_EPSILON))
                g_squared_norm += rho * square
                z_squared_norm += rho * data[i, j] * data[i, j]
                g[i, j] = 0
            if g_squared_norm > 0:
                self.mean_squared_norm += max(1 / self.count, 1 - decay, 1 / _GRADIENT_WINDOW) * (
                    g_squared_norm - self.mean_squared_norm
                )
                alpha[i] = 1 / (abs(factor) * math.sqrt(self.mean_squared_norm * z_squared_norm) + _EPSILON)
            elif self.mean_squared_norm > 0:  # A mask left one action. α must not grow as the trace decays.
                alpha[i] = 1 / (
                    math.sqrt(self.mean_squared_norm * max(factor**2 * z_squared_norm, self.mean_squared_norm))
                    + _EPSILON
                )
        return alpha


class TdErrorNormalizer(Record):
    """Tracks the running mean squares of δ and of the score that it multiplies."""

    mean_square: float
    #: The mean of |∂ ln π / ∂y|², where y is the actor's output.
    score_square: float
    count: int
    persistent_fields = ("mean_square", "score_square", "count")

    @kernel
    def clip(self, delta: Floats, score: Gradient) -> Floats:
        """Update the statistics, and return ``delta``, of shape (n_envs,), clipped to a multiple of its root mean
        square.
        """
        clipped = np.zeros(len(delta))
        for i in range(len(delta)):
            if score.counted[i]:
                self.count += 1
                square = 0.0
                for j in range(score.c.shape[1]):
                    square += score.c[i, j] ** 2
                self.score_square += max(1 / self.count, 1 / _SCORE_WINDOW) * (square - self.score_square)
                self.mean_square += max(1 / self.count, 1 / _ERROR_WINDOW) * (delta[i] ** 2 - self.mean_square)
                max_error = _MAX_ERROR_RATIO * math.sqrt(self.mean_square)
                clipped[i] = min(max(delta[i], -max_error), max_error)
        return clipped

    def compute_gain(self) -> float:
        """Return the reciprocal of δ's root mean square, reduced for a nearly deterministic softmax.

        Its score is then close to 0, so changing ln π by a fixed amount would require a very large change of the
        logits.
        """
        return min(1.0, self.score_square) / (math.sqrt(self.mean_square) + _ERROR_EPSILON)
