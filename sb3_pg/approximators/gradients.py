"""Per-sample gradients, such as ψ and ∇v, and their eligibility traces."""

from typing import Any

import numpy as np

from sb3_pg.approximators import Approximator, GradientBuffer, Tape
from sb3_pg.jit import Floats, Matrix, Record, Vector, function, kernel


@function
def _scale_rows(c: Matrix, weights: Floats, valid_mask: Floats, scale: float, factors: Floats, result: Matrix) -> None:
    """Write each row of ``c`` times scale × weight × valid_mask / factor to ``result``."""
    if len(weights) != len(result):
        raise ValueError("Expected weights with one entry per sample of the gradient")
    for i in range(len(result)):
        weight = scale * weights[i] * valid_mask[i] / factors[i if len(factors) > 1 else 0]
        for j in range(c.shape[1]):
            result[i, j] = weight * c[i, j]


@function
def _write_row_products(c: Matrix, y: Matrix, result: Floats) -> None:
    """Write the inner product of each row of ``c`` and ``y`` to ``result``."""
    for i in range(len(y)):
        result[i] = 0
        for j in range(y.shape[1]):
            result[i] += c[i, j] * y[i, j]


class Gradient(Record):
    """Represents ∇θ (c·f(x; θ)) for each input x of a tape: ∇v if c = 1 and f = v, and ψ if c = ∂ ln π / ∂y.

    It is evaluated lazily, and the per-sample vectors are stored only by a trace.
    """

    tape: Tape
    c: Matrix
    #: 1 for each sample, or 0 for one that is not a transition.
    counted: Floats
    scratch: Matrix

    def __init__(self, tape: Tape, c: np.ndarray, counted: np.ndarray | None = None):
        counted = np.ones(len(c)) if counted is None else counted
        super().__init__(c.dtype, tape=tape, c=c, counted=counted, scratch=np.empty_like(c))

    def get_sample_count(self) -> int:
        return self.tape.count

    @kernel
    def evaluate(self, x: Matrix, result: Floats) -> None:
        """Run the tape on ``x``, and write c·f(x) to ``result``, of shape (n,)."""
        _write_row_products(self.c, self.tape.run(x), result)

    def at(self, x: Matrix) -> Floats:
        """Run the tape on ``x``, and return c·f(x), of shape (n,)."""
        result = np.empty(len(x))
        self.evaluate(x, result)
        return result

    def dot(self, w: np.ndarray) -> Floats:
        """Return the inner product of each gradient with the float32 or float64 vector ``w``, with shape (n,)."""
        return self.compute_dot_products(np.ascontiguousarray(np.asarray(w, self.c.dtype)))

    @kernel
    def compute_dot_products(self, w: Vector) -> Floats:
        """Return ``dot(w)`` for a contiguous ``w`` of the weights' dtype."""
        result = np.empty(self.tape.count)
        _write_row_products(self.c, self.tape.pushforward(w), result)
        return result

    @kernel
    def add_to(self, total: GradientBuffer, weights: Floats, scale: float) -> None:
        """Add ``scale`` × weightᵢ × gradientᵢ to row i of ``total``, or their sum if ``total`` has one row."""
        c = self.scratch[: self.tape.count]
        _scale_rows(self.c, weights, self.counted, scale, total.factors, c)
        self.tape.pullback(c, total)

    def get_unit_weights(self) -> Floats:
        """Return the default weights, of shape (n,): 1 for a valid sample, otherwise 0."""
        return self.counted[: self.tape.count]

    def formed(self, otherwise: GradientBuffer) -> GradientBuffer:
        """Return the buffer that stores the per-sample vectors, or ``otherwise`` if there is none."""
        return otherwise


class Trace(Record):
    """An eligibility trace z for each environment. It is reset to zero when that environment's episode ends.

    :param factors: The ``GradientBuffer.factors`` to use, of shape (n_envs,). The collector zeroes an entry at the end
        of an episode.
    :param current_gradient: A gradient on the approximator's tape at the current step.
    :param stored: If False, the decay must be 0. z is then the latest gradient, and needs no buffer.
    """

    stored: bool
    buffer: GradientBuffer
    latest_gradient: Gradient

    def __init__(self, approximator: Approximator, factors: np.ndarray, current_gradient: Gradient, stored: bool):
        buffer = approximator.create_gradient_buffer(len(factors) if stored else 0)
        buffer.factors = factors[: len(buffer.data)]
        latest_gradient = Gradient(current_gradient.tape, np.zeros_like(current_gradient.c))
        super().__init__(approximator.dtype, stored=stored, buffer=buffer, latest_gradient=latest_gradient)

    def update(self, decay: float, gradient: Gradient, weights: Any = None) -> None:
        """Apply z ← decay × z + weight × gradient. ``weights`` has shape (n_envs,), and defaults to ones."""
        self.accumulate_gradient(decay, gradient, gradient.get_unit_weights() if weights is None else weights)

    @kernel
    def accumulate_gradient(self, decay: float, gradient: Gradient, weights: Floats) -> None:
        """Apply ``update`` with explicit ``weights``."""
        if self.stored:
            self.buffer.decay(decay)
            gradient.add_to(self.buffer, weights, 1.0)
        else:
            _scale_rows(
                gradient.c, weights, gradient.counted, 1.0, self.latest_gradient.counted, self.latest_gradient.c
            )

    @kernel
    def scale(self, factors: Floats) -> None:
        """Apply z ← factor × z. ``factors`` has shape (n_envs,)."""
        if self.stored:
            _multiply_in_place(self.buffer.factors, factors)
        else:
            _scale_rows(
                self.latest_gradient.c,
                factors,
                self.latest_gradient.counted,
                1.0,
                self.latest_gradient.counted,
                self.latest_gradient.c,
            )

    def dot(self, w: np.ndarray) -> Floats:
        """Return z·w, of shape (n_envs,), for a float32 or float64 vector ``w``."""
        vector = np.ascontiguousarray(np.asarray(w, self.latest_gradient.c.dtype))
        return self.buffer.dot(vector) if self.stored else self.latest_gradient.compute_dot_products(vector)

    def dense(self) -> np.ndarray:
        """Return z as a new array of shape (n_envs, number of weights)."""
        if not self.stored:
            raise ValueError("dense() requires a stored trace: declare it without decays_by")
        return self.buffer.dense()

    def get_sample_count(self) -> int:
        return len(self.latest_gradient.c)

    def get_unit_weights(self) -> Floats:
        return self.latest_gradient.counted

    def add_to(self, total: GradientBuffer, weights: Floats, scale: float) -> None:
        if self.stored:
            self.buffer.add_to(total, weights, scale)
        else:
            self.latest_gradient.add_to(total, weights, scale)

    def formed(self, otherwise: GradientBuffer) -> GradientBuffer:
        return self.buffer

    def state_dict(self) -> dict[str, np.ndarray]:
        return self.buffer.state_dict()

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        self.buffer.load_state_dict(state)


@function
def _multiply_in_place(values: Floats, factors: Floats) -> None:
    if len(factors) != len(values):
        raise ValueError("Expected factors with one entry per environment")
    for i in range(len(values)):
        values[i] *= factors[i]
