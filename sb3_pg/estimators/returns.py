"""Discounted returns and their running scale."""

import math

import numpy as np

from sb3_pg.jit import BoolVector, Floats, Record, copy, function, kernel, subroutine, view_flat


@function
def compute_discounted_sums(values: np.ndarray, ends: BoolVector, discount: float) -> np.ndarray:
    """Return Sₜ = valuesₜ + discount × Sₜ₊₁, where Sₜ₊₁ counts as 0 if ``ends[t]`` is set.

    For rewards and γ this is the return. For TD errors and γλ it is GAE (Schulman et al. 2016).

    :param values: Shape (T, ...), C-contiguous.
    :param ends: Shape (T,).
    """
    result = np.empty(values.shape)
    copy(values, result)
    sums, width = view_flat(result), values.size // max(len(values), 1)
    for t in range(len(values) - 2, -1, -1):
        if not ends[t]:
            _add_discounted(discount, sums[(t + 1) * width :], sums[t * width : (t + 1) * width])
    return result


@subroutine
def _add_discounted(discount: float, next_sums: Floats, sums: Floats) -> None:
    """Add ``discount`` × ``next_sums`` to ``sums`` in place."""
    for j in range(len(sums)):
        sums[j] += discount * next_sums[j]


class ReturnScale(Record):
    """Tracks the root mean square of the return, which is the unit of the critic's output."""

    supports_any_dtype = True
    #: The number of returns seen, and their mean square.
    moments: Floats

    def has_samples(self) -> bool:
        return self.moments[0] > 0

    def get_unit(self) -> float:
        """Return the root mean square of the returns, or 1 while every reward has been 0."""
        return math.sqrt(self.moments[1]) if self.moments[1] > 0 else 1.0

    def add_return(self, value: float) -> None:
        """Add one return to the running mean square."""
        self.moments[0] += 1
        self.moments[1] += (value * value - self.moments[1]) / self.moments[0]

    @kernel
    def add_returns(self, returns: Floats) -> None:
        """Add each of ``returns`` to the running mean square."""
        for value in returns:
            self.add_return(value)

    @kernel
    def add_rewards(
        self, rewards: Floats, offset: float, valid_mask: Floats, gamma: float, running_returns: Floats
    ) -> None:
        """Add the discounted sum of past rewards, which approximates the magnitude of the return.

        :param offset: Subtracted from each reward.
        :param running_returns: That sum for each environment, of shape (n_envs,). It is updated in place.
        """
        for i in range(len(rewards)):
            if valid_mask[i]:
                running_returns[i] = gamma * running_returns[i] + rewards[i] - offset
                self.add_return(running_returns[i])
