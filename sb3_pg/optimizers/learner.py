"""Learners, which accumulate an update direction and apply it to a weight vector."""

from functools import partial
from typing import Any, ClassVar

import numpy as np

from sb3_pg.approximators import GradientBuffer
from sb3_pg.checks import DivergenceError
from sb3_pg.jit import Callback, Floats, Matrix, Record, Vector, function, kernel
from sb3_pg.optimizers.step_rules import StepRule


def _raise_divergence(name: str) -> None:
    """Raise ``DivergenceError`` for the learner called ``name``."""
    raise DivergenceError(f"the {name}'s step is not finite; its learning rate may be too high")


@function
def _scale_first_row(data: Matrix, factor: float) -> None:
    """Multiply the first row of ``data`` by ``factor`` in place."""
    for j in range(data.shape[1]):
        data[0, j] *= factor


class Learner(Record):
    """A weight vector with its step rule. It accumulates a direction, and steps along it.

    Every ``gradient`` argument also accepts a ``Trace``. The direction is a mean over the samples.

    :param name: The name used in error messages, such as ``"actor"``.
    """

    weights: Vector
    direction: GradientBuffer
    step_rule: StepRule
    #: Whether anything was added to ``direction`` since the last step.
    pending: bool
    #: The factor on the learning rate. The collector lowers the actor's under ``settling_steps``.
    pace: float
    #: The Euclidean norm of the last step.
    length: float
    #: If set, the weights do not change, and the directions are summed in ``direction_sum``.
    held: bool
    direction_sum: GradientBuffer
    direction_count: int
    raise_divergence: Callback
    persistent_fields: ClassVar[tuple[str, ...]] = ("step_rule",)

    def __init__(self, name: str, weights: np.ndarray, step_rule: Any, sparse: bool):
        direction, direction_sum = (GradientBuffer(rows, len(weights), weights.dtype, sparse) for rows in (1, 0))
        raise_divergence = partial(_raise_divergence, name)
        super().__init__(
            weights.dtype,
            weights=weights,
            direction=direction,
            step_rule=step_rule,
            direction_sum=direction_sum,
            raise_divergence=raise_divergence,
            pace=1,
        )

    def add(self, gradient: Any, weights: Any = None) -> None:
        """Add the mean of weight × gradient to the direction. ``weights`` has shape (samples,), and is 1 by default."""
        self.add_sum(
            gradient, gradient.get_unit_weights() if weights is None else weights, 1 / gradient.get_sample_count()
        )

    def add_sum(self, gradient: Any, weights: Floats, scale: float) -> None:
        """Add ``scale`` × Σ weight × gradient over the samples to the direction. ``weights`` has shape (samples,)."""
        gradient.add_to(self.direction, weights, scale)
        self.pending = True

    def scale_direction(self, factor: float) -> None:
        """Multiply the direction accumulated since the last step by ``factor``."""
        if self.pending:
            _scale_first_row(self.direction.data, factor)

    def ascend(self, rate: float, gradient: Any, weights: Any = None) -> None:
        """Call ``add(gradient, weights)``, then ``step(rate)``."""
        sample_weights = gradient.get_unit_weights() if weights is None else weights
        buffer = gradient.formed(self.direction_sum)
        if self.held or self.pending or not len(buffer.data) == len(sample_weights) == 1:
            self.add(gradient, sample_weights)
            self.step(rate)
        else:  # A single stored trace is the direction, so it needs no copy.
            self.apply_step(buffer, sample_weights[0], rate)

    def ascend_along(self, rate: float, vector: np.ndarray) -> None:
        """Step along ``vector``, a float32 or float64 array of the shape of ``weights``."""
        self.direction.assign_vector(np.ascontiguousarray(np.asarray(vector, self.weights.dtype)))
        self.step(rate)

    @kernel
    def step(self, rate: float) -> None:
        """Step along the direction, and clear it. A non-finite step raises ``DivergenceError`` and is not applied."""
        if self.held:
            self.direction.add_to(self.direction_sum, self.direction.factors, 1.0)
            self.direction_count += 1
        self.apply_step(self.direction, 1.0, 0.0 if self.held else rate)
        self.direction.clear()
        self.pending = False

    @kernel
    def apply_step(self, direction: GradientBuffer, weight: float, rate: float) -> None:
        """Apply the step rule to ``weight`` × ``direction`` at ``pace`` × ``rate``, and record the step's norm."""
        step_norm = self.step_rule.apply(direction, weight, self.pace * rate)
        if step_norm != step_norm:
            self.raise_divergence()
        self.length = step_norm

    def hold(self, held: bool = True) -> None:
        """Freeze the weights, or unfreeze them if ``held`` is False, and reset ``direction_sum``."""
        self.held, self.direction_count = held, 0
        self.direction_sum = GradientBuffer(int(held), len(self.weights), self.dtype)

    def take_report(self) -> tuple[np.ndarray, int]:
        """Return the sum of the directions since the last call and their count, and reset both."""
        total, count, self.direction_count = self.direction_sum.dense()[0], self.direction_count, 0
        self.direction_sum.clear()
        return total, count


class CoefficientLearner(Learner):
    """A learner whose weights belong to no network, such as the w of a compatible critic."""

    persistent_fields = ("weights", "step_rule")
