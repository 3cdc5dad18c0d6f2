"""The softmax distribution over discrete actions."""

import math
from typing import Any

import numpy as np

from sb3_pg.checks import DivergenceError
from sb3_pg.distributions.base import Distribution
from sb3_pg.distributions.random import RandomGenerator
from sb3_pg.jit import BoolMatrix, Floats, Indices, Matrix, Table, kernel

#: The logit of a masked action. Its probability is exactly 0, and it is finite, so 0 times it is not NaN.
MASKED_LOGIT = -1e30


class Softmax(Distribution):
    """Independent softmax heads over consecutive slices of the logits. The score is one-hot(a) − π.

    :param sizes: The number of actions of each head.
    """

    head_offsets: Indices
    #: The result of the latest ``write_probabilities``.
    p: Floats

    def __init__(self, sizes: np.ndarray, dtype: Any):
        head_offsets = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)
        super().__init__(
            dtype, width=len(sizes), outputs=head_offsets[-1], head_offsets=head_offsets, p=np.empty(head_offsets[-1])
        )

    def write_probabilities(self, y: Matrix, i: int, head: int) -> tuple[float, float]:
        """Write the probabilities of ``head`` in row ``i`` to ``p``, and return its maximum logit m and Σ exp(logit −
        m).
        """
        start, stop, p = self.head_offsets[head], self.head_offsets[head + 1], self.p
        max_logit, total = -math.inf, 0.0
        for j in range(start, stop):
            max_logit = max(max_logit, y[i, j])
        for j in range(start, stop):
            p[j] = 1.0 if y[i, j] - max_logit == 0 else math.exp(y[i, j] - max_logit)
            total += p[j]
        if not total < math.inf:
            raise DivergenceError("the policy's output is not finite")
        for j in range(start, stop):
            p[j] /= total
        return max_logit, total

    @kernel
    def sample(self, y: Matrix, generator: RandomGenerator, actions: Table) -> None:
        for i in range(len(y)):
            for head in range(self.width):
                self.write_probabilities(y, i, head)
                remaining_mass = generator.uniform()
                for j in range(self.head_offsets[head], self.head_offsets[head + 1]):
                    if self.p[j] > 0 and remaining_mass >= 0:
                        actions[i, head] = j - self.head_offsets[head]
                        remaining_mass -= self.p[j]

    @kernel
    def mode(self, y: Matrix, actions: Table) -> None:
        for i in range(len(y)):
            for head in range(self.width):
                best_index = self.head_offsets[head]
                for j in range(best_index, self.head_offsets[head + 1]):
                    best_index = j if y[i, j] > y[i, best_index] else best_index
                actions[i, head] = best_index - self.head_offsets[head]

    @kernel
    def write_score(self, y: Matrix, actions: Table, score: Matrix, log_prob: Floats) -> None:
        for i in range(len(y)):
            log_prob[i] = 0
            for head in range(self.width):
                max_logit, total = self.write_probabilities(y, i, head)
                action_index = self.head_offsets[head] + np.int64(actions[i, head])
                log_prob[i] += y[i, action_index] - max_logit - math.log(total)
                for j in range(self.head_offsets[head], self.head_offsets[head + 1]):
                    score[i, j] = (j == action_index) - self.p[j]

    @kernel
    def write_entropy_gradient(self, y: Matrix, gradient: Matrix) -> None:
        for i in range(len(y)):
            for head in range(self.width):
                max_logit, mean = self.write_probabilities(y, i, head)[0], 0.0
                for j in range(self.head_offsets[head], self.head_offsets[head + 1]):
                    mean += self.p[j] * (y[i, j] - max_logit)
                for j in range(self.head_offsets[head], self.head_offsets[head + 1]):
                    gradient[i, j] = -self.p[j] * (y[i, j] - max_logit - mean)

    @kernel
    def add_restraint_gradient(self, y: Matrix, actions: Table, weight: float, delta: Floats, score: Matrix) -> None:
        """Add the gradient of K, the mean of ln π over the allowed actions.

        Unlike the entropy's gradient, it does not vanish when π is nearly deterministic.
        """
        for i in range(len(y)):
            for head in range(self.width):
                self.write_probabilities(y, i, head)
                allowed_count = 0
                for j in range(self.head_offsets[head], self.head_offsets[head + 1]):
                    allowed_count += y[i, j] > MASKED_LOGIT / 2
                for j in range(self.head_offsets[head], self.head_offsets[head + 1]):
                    score[i, j] += (
                        np.sign(delta[i]) * weight * ((y[i, j] > MASKED_LOGIT / 2) / allowed_count - self.p[j])
                    )

    @kernel
    def apply_mask(self, y: Matrix, allowed: BoolMatrix) -> None:
        for i in range(len(y)):
            for head in range(self.width):
                has_allowed_action = False
                for j in range(self.head_offsets[head], self.head_offsets[head + 1]):
                    has_allowed_action |= allowed[i, j]
                    y[i, j] = y[i, j] if allowed[i, j] else MASKED_LOGIT
                if not has_allowed_action:
                    raise ValueError("An action mask allows no action: expected at least one True entry for each head")

    def _reduce_per_head(self, reduction: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Reduce each head's columns of ``values``, and broadcast the result back to those columns."""
        return np.repeat(reduction.reduceat(values, self.head_offsets[:-1], axis=1), np.diff(self.head_offsets), axis=1)

    def compute_log_probs(self, y: np.ndarray) -> np.ndarray:
        """Return ln π of every action, of the shape of ``y``."""
        shifted = y.astype(np.float64) - self._reduce_per_head(np.maximum, y)
        return shifted - np.log(self._reduce_per_head(np.add, np.exp(shifted)))

    def entropy(self, y: np.ndarray) -> np.ndarray:
        log_p = self.compute_log_probs(y)
        return -(np.exp(log_p) * log_p).sum(axis=1)

    def compute_fisher_product(self, y: np.ndarray, u: np.ndarray) -> np.ndarray:
        result = np.empty_like(y)
        self.write_fisher_product(y, u, result)
        return result

    @kernel
    def write_fisher_product(self, y: Matrix, u: Matrix, result: Matrix) -> None:
        """Write the Fisher-vector product (diag(π) − π πᵀ) u of each row to ``result``."""
        for i in range(len(y)):
            for head in range(self.width):
                self.write_probabilities(y, i, head)
                mean = 0.0
                for j in range(self.head_offsets[head], self.head_offsets[head + 1]):
                    mean += self.p[j] * u[i, j]
                for j in range(self.head_offsets[head], self.head_offsets[head + 1]):
                    result[i, j] = self.p[j] * (u[i, j] - mean)

    def compute_kl(self, y: np.ndarray, other: np.ndarray) -> np.ndarray:
        log_p = self.compute_log_probs(y)
        return (np.exp(log_p) * (log_p - self.compute_log_probs(other))).sum(axis=1)
