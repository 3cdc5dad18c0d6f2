"""TD errors and critic features of a closed batch, in NumPy, for the rules that solve for the critic."""

from typing import Any

import numpy as np

from sb3_pg.estimators.batch import Batch
from sb3_pg.limits import MAX_SOLVE_WEIGHTS, check_bytes, check_count

_CHUNK_ROWS = 1024


def check_lstsq_size(weight_count: int, row_count: int, advice: str) -> None:
    """Raise ``ValueError`` if a least-squares critic would exceed the limit on weights or on memory."""
    check_count(weight_count, MAX_SOLVE_WEIGHTS, "weights in a least-squares critic", advice)
    check_bytes(
        8 * row_count * weight_count,
        f"The critic's features for a batch of {row_count:,} steps",
        "Use a smaller n_steps.",
    )


class TDErrors:
    """Evaluates the critic at S and S' of each row. S' is the next row's S, except at the end of a segment.

    :param value_bounds: The minimum and maximum value of a state. If given, v(S') at a truncation is clipped to them
        and is a constant of the fit. No transition starts at that state, so a solve would leave its value
        unconstrained.
    """

    def __init__(self, runtime: Any, batch: Batch, gamma: float, value_bounds: tuple[float, float] | None = None):
        self.value_bounds = value_bounds
        self.critic, self.row_count, self.rewards = runtime.critic, batch.count, batch.get_column("rewards")
        ends = np.flatnonzero(batch.get_column("ends"))
        self.inputs = runtime.encode_critic(
            np.concatenate([batch.get_column("observations"), batch.get_column("next_observations")[ends]])
        )
        self.successor_indices = np.arange(1, self.row_count + 1)
        self.successor_indices[ends] = self.row_count + np.arange(len(ends))
        self.discount = gamma * ~batch.get_column("terminated")
        self.tape = self.critic.get_shared_tape(min(len(self.inputs), _CHUNK_ROWS))

    def compute_errors(self, unit: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """Return v(S) and δ at the critic's current weights, each of shape (batch.count,), in the reward's units.

        :param unit: The unit of the critic's output.
        """
        values = np.empty(len(self.inputs))
        for start in range(0, len(values), _CHUNK_ROWS):
            values[start : start + _CHUNK_ROWS] = self.tape.run(self.inputs[start : start + _CHUNK_ROWS])[:, 0]
        values *= unit
        if self.value_bounds is not None:
            values[self.row_count :] = values[self.row_count :].clip(*self.value_bounds)
        return values[: self.row_count], self.rewards + self.discount * values[self.successor_indices] - values[
            : self.row_count
        ]

    def compute_features(self) -> tuple[np.ndarray, np.ndarray]:
        """Return ∇v(S) and γ ∇v(S'), each of shape (batch.count, weights). They are a linear critic's features."""
        values, tape = self.critic(self.inputs)
        jacobian = self.critic.compute_jacobian(tape, np.ones_like(values))
        if self.value_bounds is not None:
            jacobian[self.row_count :] = 0
        return jacobian[: self.row_count], self.discount.astype(jacobian.dtype)[:, None] * jacobian[
            self.successor_indices
        ]
