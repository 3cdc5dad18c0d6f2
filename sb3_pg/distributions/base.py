"""Action distributions, as functions of an approximator's output ``y`` of shape (n, outputs).

Their derivatives are with respect to ``y``, and a tape converts them to derivatives with respect to θ. Methods that run
at every step are kernels that write into their last arguments. Methods that run on a batch use NumPy.
"""

import numpy as np

from sb3_pg.distributions.random import RandomGenerator
from sb3_pg.jit import BoolMatrix, Floats, Matrix, Record, Table, kernel


class Distribution(Record):
    """The base class. Actions are float64 arrays of shape (n, ``width``), and a discrete action is a 0-based index."""

    width: int
    outputs: int
    #: The factor on a deterministic policy's exploration noise. The collector lowers it under ``settling_steps``.
    noise_scale: float

    @kernel
    def sample(self, y: Matrix, generator: RandomGenerator, actions: Table) -> None:
        """Write one sampled action for each row of ``y`` to ``actions``."""
        raise NotImplementedError

    @kernel
    def mode(self, y: Matrix, actions: Table) -> None:
        """Write the most likely actions. By default they are the first ``width`` columns of ``y``."""
        for i in range(len(y)):
            for j in range(self.width):
                actions[i, j] = y[i, j]

    @kernel
    def write_score(self, y: Matrix, actions: Table, score: Matrix, log_prob: Floats) -> None:
        """Write ∂ ln π(a) / ∂y to ``score``, of the shape of ``y``, and ln π(a) to ``log_prob``, of shape (n,)."""
        raise NotImplementedError

    @kernel
    def write_entropy_gradient(self, y: Matrix, gradient: Matrix) -> None:
        """Write ∂H / ∂y to ``gradient``, of the shape of ``y``."""
        raise TypeError("The entropy gradient requires a stochastic policy, got a deterministic one")

    @kernel
    def add_restraint_gradient(self, y: Matrix, actions: Table, weight: float, delta: Floats, score: Matrix) -> None:
        """Add weight × sign(δ) × ∂K / ∂y to ``score``, where K is a regulariser that penalises a saturated policy.

        A step along δ × score then increases K in proportion to |δ|, so the effect is independent of the reward's unit.
        """
        raise TypeError("The restraint on the score requires a stochastic policy, got a deterministic one")

    @kernel
    def compute_rate_factor(self, y: Matrix) -> float:
        """Return the factor, at most 1, by which a restrained actor's learning rate is multiplied."""
        return 1.0

    @kernel
    def apply_mask(self, y: Matrix, allowed: BoolMatrix) -> None:
        """Set the probability of each action that is not ``allowed`` to 0, by modifying ``y`` in place."""
        raise ValueError("Action masks require a discrete action space, got a continuous one")

    def split_outputs(self, y: np.ndarray) -> list[tuple[Distribution, np.ndarray]]:
        """Return each independent factor of the distribution, with a view of its columns of ``y``."""
        return [(self, y)]

    def compute_score(self, y: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return ∂ ln π(a) / ∂y, of the shape of ``y``, and ln π(a), of shape (n,)."""
        score, log_prob = np.empty_like(y), np.empty(len(y))
        self.write_score(y, actions, score, log_prob)
        return score, log_prob

    def compute_entropy_gradient(self, y: np.ndarray) -> np.ndarray:
        """Return ∂H / ∂y, of the shape of ``y``."""
        gradient = np.empty_like(y)
        self.write_entropy_gradient(y, gradient)
        return gradient

    def entropy(self, y: np.ndarray) -> np.ndarray:
        """Return the entropy H(π) in nats, of shape (n,)."""
        raise NotImplementedError

    def compute_fisher_product(self, y: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Return the Fisher-vector product E[score scoreᵀ] u for each row. ``u`` and the result have the shape of
        ``y``.
        """
        raise NotImplementedError

    def compute_kl(self, y: np.ndarray, other: np.ndarray) -> np.ndarray:
        """Return KL(π(y) ‖ π(other)) in nats, of shape (n,)."""
        raise NotImplementedError
