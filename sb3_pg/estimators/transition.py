"""The input of the rules that update from single transitions or from replayed minibatches."""

from typing import Any

import numpy as np

from sb3_pg.approximators.gradients import Gradient
from sb3_pg.distributions.base import Distribution
from sb3_pg.jit import Floats, Matrix, Record, Table, function


class Transition(Record):
    """S, A, R and S' of every environment, or of a sampled minibatch. Each array has one row or entry per sample.

    All fields are computed with the weights from before the update.
    """

    #: S and S', encoded for the critic and for the actor. After a time limit, S' is the final observation.
    x: Matrix
    next_x: Matrix
    actor_x: Matrix
    next_actor_x: Matrix
    #: A, in the policy's units.
    action: Table
    #: R divided by ``unit``, the running scale of the return. ``unit`` is 1 unless ``normalize_reward`` is set.
    reward: Floats
    unit: float
    #: 0 if the episode terminated, otherwise 1.
    continues: Floats
    #: γᵗ if ``discount_updates`` is set, otherwise 1.
    discount: Floats
    #: ρ = π(A|S) / b(A|S) under a behaviour policy, otherwise 1.
    ratio: Floats
    #: ψ = ∇ln π(A|S). For a deterministic policy, φ = ∇μ(S) (A − μ(S)).
    score: Gradient
    distribution: Distribution
    #: v(S), v(S') and their gradients, if the rule has a state-value ``critic``. v(S') is 0 after termination.
    value: Floats
    next_value: Floats
    value_gradient: Gradient
    next_value_gradient: Gradient
    #: 1, or 0 for an environment that only reset in this step. Gradients and ``mean`` weight those samples by 0.
    counted: Floats
    #: The count, and the sums of δ, δ², the target and its square, since the last log.
    sums: Floats

    def mean(self, values: Floats) -> float:
        """Return the mean of ``values``, of shape (samples,), counting invalid samples as 0."""
        return _compute_masked_mean(values, self.counted)

    def restrain(self, weight: float, delta: Floats) -> None:
        """Apply ``Distribution.add_restraint_gradient`` to ``score``, for a step along δ ψ."""
        if weight:
            self.distribution.add_restraint_gradient(self.score.tape.outputs, self.action, weight, delta, self.score.c)

    def log_error(self, delta: Floats, estimate: Floats) -> None:
        """Record δ = target − estimate, of shape (samples,), for ``train/td_error`` and the explained variance."""
        _accumulate_error_moments(delta, estimate, self.unit, self.counted, self.sums)

    def explained_variance(self) -> float:
        """Return the fraction of the target's variance that the critic has explained since the last log."""
        count, *error_moments = self.sums.tolist()
        error, error_square, target, target_square = (total / max(count, 1) for total in error_moments)
        variance = target_square - target**2
        return 1 - (error_square - error**2) / variance if variance > 0 else np.nan

    def figures(self) -> dict[str, Any]:
        """Return the root mean square of δ and the explained variance since the last call, and reset their sums."""
        count, _, error_square, *_ = self.sums.tolist()
        explained_variance = self.explained_variance()
        self.sums[:] = 0
        return {"td_error": (error_square / count) ** 0.5, "explained_variance": explained_variance} if count else {}


@function
def _compute_masked_mean(values: Floats, valid_mask: Floats) -> float:
    if len(values) != len(valid_mask):
        raise ValueError("Expected values with one entry per sample of the transition")
    total = 0.0
    for i in range(len(valid_mask)):
        total += valid_mask[i] * values[i]
    return total / len(valid_mask)


@function
def _accumulate_error_moments(
    delta: Floats, estimate: Floats, unit: float, valid_mask: Floats, error_moments: Floats
) -> None:
    """Add the valid samples to ``error_moments``, in the reward's units."""
    for i in range(len(valid_mask)):
        error, target = valid_mask[i] * unit * delta[i], valid_mask[i] * unit * (delta[i] + estimate[i])
        error_moments[0] += valid_mask[i]
        error_moments[1] += error
        error_moments[2] += error * error
        error_moments[3] += target
        error_moments[4] += target * target
