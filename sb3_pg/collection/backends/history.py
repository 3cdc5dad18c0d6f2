"""A compiled implementation of the ``History`` wrapper."""

import numpy as np

from sb3_pg.envs import History
from sb3_pg.envs.history_buffer import RESET_ROW, STEP_ROW, compute_history_value
from sb3_pg.jit import Floats, IndexMatrix, Record, Table, copy, kernel, view_matrix, view_slice
from sb3_pg.jit.compiler import create_dispatcher

_compute_history_value = create_dispatcher(
    compute_history_value,
    checks_bounds=False,
    use_refcounting=False,
    exact_rounding=True,
    python_callable=False,
    inlined=True,
)


class CompiledHistory(Record):
    """The state of each environment's ``History`` wrapper, and their shared tables. It is initially empty."""

    supports_any_dtype = rounds_exactly = True
    states: Table
    initial_state: Floats
    sources: IndexMatrix
    #: ``HistoryTables.coefficients``, with each of its two tables as one row.
    terms: Table
    #: Whether the observation is of float32.
    is_float32: bool
    #: The result of the latest ``update_history``.
    observation: Floats

    @kernel
    def update_history(self, env_index: int, signals: Floats, action: Floats, is_episode_start: bool) -> None:
        """Apply ``HistoryTables.update_state`` to one environment's state, and write the result to ``observation``."""
        state, result, width = self.states[env_index], self.observation, len(self.observation)
        if is_episode_start:
            copy(self.initial_state, state)
        else:
            copy(action, view_slice(state, width + len(signals), len(action)))
        copy(signals, view_slice(state, width, len(signals)))
        row = RESET_ROW if is_episode_start else STEP_ROW
        sources, terms = self.sources[row], view_matrix(self.terms[row], 4)
        for k in range(width):
            result[k] = _compute_history_value(
                state[k], state[sources[k]], terms[0, k], terms[1, k], terms[2, k], terms[3, k]
            )
        for k in range(width):
            state[k] = result[k]
            if self.is_float32:
                result[k] = np.float32(result[k])

    def load_from_wrappers(self, wrappers: list[History]) -> None:
        """Copy the state and the tables from ``wrappers``, which must have identical arguments."""
        tables = wrappers[0].tables
        self.states = np.array([wrapper.memory_state for wrapper in wrappers])
        self.initial_state, self.sources, self.terms = (
            tables.initial_state,
            tables.source_indices,
            tables.coefficients.reshape(2, -1),
        )
        self.is_float32, self.observation = wrappers[0].observation_space.dtype == np.float32, np.zeros(tables.width)

    def store_to_wrappers(self, wrappers: list[History]) -> None:
        """Copy each environment's state back to its wrapper."""
        for wrapper, state in zip(wrappers, self.states, strict=True):
            wrapper.memory_state[:] = state
