"""The joint distribution over discrete and continuous actions."""

import numpy as np

from sb3_pg.distributions.base import Distribution
from sb3_pg.distributions.gaussian import Gaussian
from sb3_pg.distributions.random import RandomGenerator
from sb3_pg.distributions.softmax import Softmax
from sb3_pg.jit import BoolMatrix, Floats, Matrix, Table, kernel, view_matrix

#: The softmax's restraint as a fraction of the Gaussian's. The defaults for the separate spaces have about this ratio.
DISCRETE_RESTRAINT_RATIO = 0.1


class Mixed(Distribution):
    """The product of a softmax and a Gaussian, with y = [logits, μ, log σ] and actions [indices, reals].

    The factors are independent given y, so ln π, the entropy and the KL are sums, and the Fisher matrix is block
    diagonal. The softmax's kernels access only the leading columns of their arguments. The Gaussian's receive views of
    the other columns, one row at a time.
    """

    softmax: Softmax
    gaussian: Gaussian
    #: The Gaussian's ln π for one row.
    gaussian_log_prob: Floats

    def __init__(self, softmax: Softmax, gaussian: Gaussian):
        super().__init__(
            softmax.dtype,
            width=softmax.width + gaussian.width,
            outputs=softmax.outputs + gaussian.outputs,
            softmax=softmax,
            gaussian=gaussian,
            gaussian_log_prob=np.zeros(1),
        )

    @kernel
    def sample(self, y: Matrix, generator: RandomGenerator, actions: Table) -> None:
        logit_count, head_count = self.softmax.outputs, self.softmax.width
        self.softmax.sample(y, generator, actions)
        for i in range(len(y)):
            self.gaussian.sample(view_matrix(y[i, logit_count:], 1), generator, view_matrix(actions[i, head_count:], 1))

    @kernel
    def mode(self, y: Matrix, actions: Table) -> None:
        logit_count, head_count = self.softmax.outputs, self.softmax.width
        self.softmax.mode(y, actions)
        for i in range(len(y)):
            self.gaussian.mode(view_matrix(y[i, logit_count:], 1), view_matrix(actions[i, head_count:], 1))

    @kernel
    def write_score(self, y: Matrix, actions: Table, score: Matrix, log_prob: Floats) -> None:
        logit_count, head_count = self.softmax.outputs, self.softmax.width
        self.softmax.write_score(y, actions, score, log_prob)
        for i in range(len(y)):
            self.gaussian.write_score(
                view_matrix(y[i, logit_count:], 1),
                view_matrix(actions[i, head_count:], 1),
                view_matrix(score[i, logit_count:], 1),
                self.gaussian_log_prob,
            )
            log_prob[i] += self.gaussian_log_prob[0]

    @kernel
    def write_entropy_gradient(self, y: Matrix, gradient: Matrix) -> None:
        logit_count = self.softmax.outputs
        self.softmax.write_entropy_gradient(y, gradient)
        for i in range(len(y)):
            self.gaussian.write_entropy_gradient(
                view_matrix(y[i, logit_count:], 1), view_matrix(gradient[i, logit_count:], 1)
            )

    @kernel
    def add_restraint_gradient(self, y: Matrix, actions: Table, weight: float, delta: Floats, score: Matrix) -> None:
        logit_count, head_count = self.softmax.outputs, self.softmax.width
        self.softmax.add_restraint_gradient(y, actions, DISCRETE_RESTRAINT_RATIO * weight, delta, score)
        for i in range(len(y)):
            self.gaussian.add_restraint_gradient(
                view_matrix(y[i, logit_count:], 1),
                view_matrix(actions[i, head_count:], 1),
                weight,
                delta[i : i + 1],
                view_matrix(score[i, logit_count:], 1),
            )

    @kernel
    def compute_rate_factor(self, y: Matrix) -> float:
        factor = 1.0
        for i in range(len(y)):
            factor = min(factor, self.gaussian.compute_rate_factor(view_matrix(y[i, self.softmax.outputs :], 1)))
        return factor

    @kernel
    def apply_mask(self, y: Matrix, allowed: BoolMatrix) -> None:
        self.softmax.apply_mask(y, allowed)

    def split_outputs(self, y: np.ndarray) -> list[tuple[Distribution, np.ndarray]]:
        logit_count = self.softmax.outputs
        return [(self.softmax, y[:, :logit_count]), (self.gaussian, y[:, logit_count:])]

    def _apply_to_factors(self, method_name: str, *arrays: np.ndarray) -> list[np.ndarray]:
        """Call a method of each factor with contiguous copies of its columns of ``arrays``, and return the results."""
        return [
            getattr(splits[0][0], method_name)(*(np.ascontiguousarray(columns) for _, columns in splits))
            for splits in zip(*map(self.split_outputs, arrays), strict=True)
        ]

    def entropy(self, y: np.ndarray) -> np.ndarray:
        return np.add(*self._apply_to_factors("entropy", y))

    def compute_fisher_product(self, y: np.ndarray, u: np.ndarray) -> np.ndarray:
        return np.hstack(self._apply_to_factors("compute_fisher_product", y, u))

    def compute_kl(self, y: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.add(*self._apply_to_factors("compute_kl", y, other))
