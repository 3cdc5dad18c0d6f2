"""The update of an observation history, expressed as index and coefficient tables.

``History``, the compiled loop and the exporters all apply ``compute_history_value`` to the same tables. A *signal* is
one scalar of the flattened raw observation or action.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_pg.envs.spaces import get_subspaces

#: The row of each table that applies at a reset, and the row that applies at a step.
RESET_ROW, STEP_ROW = 0, 1


def compute_history_value(
    old: Any, new: Any, old_weight: Any, new_weight: Any, indicator_weight: Any, category: Any
) -> Any:
    """Return the weighted sum of ``old``, ``new`` and the indicator of ``new == category``, elementwise."""
    return old_weight * old + new_weight * new + indicator_weight * (new == category)


class HistoryColumn(NamedTuple):
    """The description of one element of the history."""

    #: The index in the concatenation of the flattened raw observation and action.
    signal: int
    #: For a discrete signal, the category that this one-hot column indicates.
    value: int | None = None
    #: The delay in steps.
    lag: int = 0
    #: For a trace, the decay factor per step.
    decay: float = 0.0


def list_signal_categories(space: spaces.Space) -> list[Sequence[int | None]]:
    """Return the possible values of each discrete signal of ``space``, and ``(None,)`` for each other signal."""
    categories: list[Sequence[int | None]] = []
    for subspace in get_subspaces(space).values():
        if isinstance(subspace, (spaces.Discrete, spaces.MultiDiscrete)):
            sizes = np.ravel(subspace.n if isinstance(subspace, spaces.Discrete) else subspace.nvec)
            categories += [
                range(start, start + size) for start, size in zip(np.ravel(subspace.start), sizes, strict=True)
            ]
        elif isinstance(subspace, (spaces.Box, spaces.MultiBinary)):
            categories += [(None,)] * int(np.prod(subspace.shape))
        else:
            raise ValueError(f"History requires Box, Discrete, MultiDiscrete or MultiBinary spaces, got {subspace}")
    return categories


@dataclass(eq=False)
class HistoryTables:
    """The tables that update a state vector: the history, then the raw observation, then the preceding action."""

    columns: list[HistoryColumn]
    #: The size of a flattened raw observation.
    n_signals: int
    #: The state vector before the first observation of an episode.
    initial_state: np.ndarray
    #: The index in the state vector of each column's new value, with shape (2, width).
    source_indices: np.ndarray
    #: The last four arguments of ``compute_history_value``, with shape (2, 4, width).
    coefficients: np.ndarray

    @classmethod
    def from_columns(
        cls, columns: list[HistoryColumn], n_signals: int, initial_action: np.ndarray, padding: np.ndarray | None = None
    ) -> HistoryTables:
        """Create the tables that compute ``columns``.

        :param initial_action: The value of the last action at the start of an episode, with shape (action size,).
        :param padding: The value of the frames before the first observation, with shape (n_signals,). By default they
            repeat the first observation.
        """
        width, column_indices = len(columns), {column: k for k, column in enumerate(columns)}
        initial_state = np.concatenate([np.zeros(width + n_signals), initial_action])
        source_indices, coefficients = np.zeros((2, width), np.int64), np.zeros((2, 4, width))
        for k, column in enumerate(columns):
            source_indices[:, k] = width + column.signal
            for row, old_weight in ((RESET_ROW, 0.0), (STEP_ROW, column.decay)):
                coefficients[row, :, k] = (
                    (old_weight, 1 - old_weight, 0, 0)
                    if column.value is None
                    else (old_weight, 0, 1 - old_weight, column.value)
                )
            if column.lag and column.signal < n_signals:
                rows = [STEP_ROW] if padding is None else [RESET_ROW, STEP_ROW]
                source_indices[STEP_ROW, k] = column_indices[column._replace(lag=column.lag - 1)]
                coefficients[rows, :, k] = 0, 1, 0, 0
                if padding is not None:
                    source_indices[RESET_ROW, k], initial_state[k] = k, padding[column.signal]
        return cls(columns, n_signals, initial_state, source_indices, coefficients)

    @property
    def width(self) -> int:
        """The number of elements in the history."""
        return len(self.columns)

    def update_state(self, state: np.ndarray, signals: np.ndarray, action: np.ndarray | None) -> np.ndarray:
        """Update ``state`` in place with a raw observation, and return a view of the history, with shape (width,).

        :param signals: The flattened raw observation, with shape (n_signals,).
        :param action: The flattened action that preceded it, or None at the start of an episode.
        """
        width, row = self.width, RESET_ROW if action is None else STEP_ROW
        if action is None:
            state[:] = self.initial_state
        else:
            state[width + self.n_signals :] = action
        state[width : width + self.n_signals] = signals
        state[:width] = compute_history_value(state[:width], state[self.source_indices[row]], *self.coefficients[row])
        return state[:width]

    def extract_latest_observations(self, histories: np.ndarray) -> np.ndarray:
        """Return the latest raw observation in each row of ``histories``: shape (n, width) to (n, n_signals)."""
        is_current = np.array([not (column.lag or column.decay) for column in self.columns])
        _, new_weight, _, category = self.coefficients[RESET_ROW][:, is_current]
        signals = np.zeros((self.n_signals, len(histories)))
        np.add.at(
            signals,
            self.source_indices[RESET_ROW, is_current] - self.width,
            (histories[:, is_current] * (new_weight + category)).T,
        )
        return signals.T
