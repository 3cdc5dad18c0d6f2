"""Storage for the transitions of the rules that update from batches."""

import math
import weakref
from typing import Any

import numpy as np

from sb3_pg.estimators.episodes import broadcast_episode_end, broadcast_episode_start, compute_discounts
from sb3_pg.estimators.returns import compute_discounted_sums
from sb3_pg.jit import (
    BoolMatrix,
    BoolVector,
    ByteMatrix,
    Callback,
    Float32Matrix,
    Floats,
    Indices,
    Record,
    Table,
    copy,
    function,
    kernel,
    mark_allocating,
    view_flat,
)
from sb3_pg.limits import check_bytes

#: The columns that are written during collection. The others are computed after the batch is closed.
COLUMNS = (
    *("observations", "next_observations", "actions", "masks", "rewards"),
    *("log_probs", "values", "terminated", "ends", "times", "envs"),
)
#: The initial allocation, in bytes. One reallocation costs as much as hundreds of compiled steps.
_INITIAL_BYTES = 2**16


class ObservationTable(Record):
    """Stores flat observations, one per row, in a dtype that is independent of the weights' dtype."""

    supports_any_dtype = True
    values: Float32Matrix

    @kernel
    def write_row(self, row: int, observation: Floats) -> None:
        """Store ``observation`` at index ``row``."""
        copy(observation, self.values[row])

    @kernel
    def read_row(self, row: int, observation: Floats) -> None:
        """Copy the row at index ``row`` to ``observation``."""
        copy(self.values[row], observation)

    @kernel
    def row_equals(self, row: int, observation: Floats) -> bool:
        """Return whether the row at index ``row`` equals ``observation``."""
        is_equal = True
        for j in range(len(observation)):
            is_equal &= self.values[row, j] == observation[j]
        return is_equal

    @kernel
    def reorder_rows(self, order: Indices) -> None:
        """Permute the first ``len(order)`` rows by ``order``."""
        _reorder_column(self.values, order)


class _Float64ObservationTable(ObservationTable):
    values: Table


class _Uint8ObservationTable(ObservationTable):
    values: ByteMatrix


def create_observation_table(values: np.ndarray, dtype: np.dtype) -> ObservationTable:
    """Wrap ``values`` in the ``ObservationTable`` subclass for its dtype. ``dtype`` is that of the weights."""
    classes = {"float32": ObservationTable, "float64": _Float64ObservationTable, "uint8": _Uint8ObservationTable}
    return classes[values.dtype.name](dtype, values=values)


@function
@mark_allocating
def _reorder_column(column: np.ndarray, order: Indices) -> None:
    """Assign ``column[: len(order)] = column[order]``."""
    width = column.size // len(column)
    values, sorted_values = view_flat(column), np.empty(len(order) * width, column.dtype)
    for row in range(len(order)):
        for j in range(width):
            sorted_values[row * width + j] = values[order[row] * width + j]
    for j in range(len(sorted_values)):
        values[j] = sorted_values[j]


class Batch(Record):
    """A growable table with one row per transition. Its first ``count`` rows are in use.

    ``close`` groups the rows by environment, in order of time. The closed batch can be read until the next row is
    added.
    """

    supports_any_dtype = True
    observations: ObservationTable
    #: It has no columns if the rule does not bootstrap. Only complete episodes are then usable.
    next_observations: ObservationTable
    bootstraps: bool
    actions: Table
    masks: BoolMatrix
    rewards: Floats
    #: ln b(A|S), where b is the policy that acted.
    log_probs: Floats
    values: Floats
    terminated: BoolVector
    #: Whether the row ends a segment of consecutive steps, at the end of an episode or of the batch.
    ends: BoolVector
    #: Steps since the episode began.
    times: Indices
    envs: Indices
    #: Π π/b from the start of the episode; 1 on-policy.
    ratios: Floats
    returns: Floats
    advantages: Floats
    #: The critic is fitted so that ``value_weights`` × v(S) approximates ``value_targets``.
    value_targets: Floats
    value_weights: Floats
    count: int
    closed: bool
    #: The number of segments in the closed batch.
    episodes: int
    #: The number of steps in each environment's current episode.
    episode_times: Indices
    request_capacity: Callback

    def __init__(self, empty_columns: dict[str, np.ndarray], n_envs: int, dtype: np.dtype):
        """Create an empty batch.

        :param empty_columns: Zero-row arrays that set the shape and dtype of the observations, next observations,
            actions and masks.
        """
        tables = {name: create_observation_table(empty_columns[name], dtype) for name in COLUMNS[:2]}
        fields = {**empty_columns, **tables, "bootstraps": empty_columns["next_observations"].shape[1] > 0}
        weak_self = weakref.proxy(self)  # A reference cycle would delay freeing a deleted model's memory.
        super().__init__(
            dtype,
            **fields,
            episode_times=np.zeros(n_envs, np.int64),
            request_capacity=lambda: weak_self.grow_capacity(),
        )

    def get_column(self, name: str) -> np.ndarray:
        """Return a view of the first ``count`` rows of the column ``name``."""
        return getattr(getattr(self, name), "values", getattr(self, name))[: self.count]

    def compute_discounts(self, gamma: float) -> Floats:
        """Return γᵗ for each row, where t is the row's step within its episode."""
        return compute_discounts(gamma, self.times[: self.count])

    def compute_returns(self, gamma: float) -> Floats:
        """Return G for each row: the discounted sum of the rewards from that step to the end of its episode."""
        return compute_discounted_sums(self.rewards[: self.count], self.ends[: self.count], gamma)

    def compute_weighted_returns(self, gamma: float, reward_to_go: bool = True) -> Floats:
        """Return G for each row, corrected by the importance ratios. On-policy, they are all 1.

        :param reward_to_go: If False, G is the return of the whole episode.
        """
        count = self.count
        if reward_to_go:
            return compute_discounted_sums(self.ratios[:count] * self.rewards[:count], self.ends[:count], gamma)
        return self.apply_ratios(broadcast_episode_start(self.compute_returns(gamma), self.times[:count]), False)

    def apply_ratios(self, values: Floats, reward_to_go: bool) -> Floats:
        """Multiply each row's value by its importance ratio, or by its episode's if ``reward_to_go`` is False."""
        ratios = self.ratios[: self.count]
        return values * (ratios if reward_to_go else broadcast_episode_end(ratios, self.ends[: self.count]))

    def store_estimates(self, returns: Floats, advantages: Floats) -> None:
        """Store ``returns`` and ``advantages``, of shape (count,), which ``model.rollout_buffer`` exposes."""
        copy(returns, self.returns[: self.count])
        copy(advantages, self.advantages[: self.count])

    def get_row_bytes(self) -> int:
        """Return the size in bytes of one row of ``COLUMNS``."""
        return sum(column.itemsize * math.prod(column.shape[1:]) for column in map(self.get_column, COLUMNS))

    def check_capacity(self, row_count: int, advice: str) -> None:
        """Raise ``ValueError``, with ``advice`` in its message, if ``row_count`` rows would exceed the memory limit."""
        check_bytes(row_count * self.get_row_bytes(), f"A batch of {row_count:,} steps", advice)

    def grow_capacity(self) -> None:
        """Reallocate the columns with spare capacity, keeping their rows."""
        self.set_columns({name: self.get_column(name) for name in COLUMNS})

    def set_columns(self, columns: dict[str, np.ndarray]) -> None:
        """Replace the rows with ``columns``, and allocate spare capacity."""
        count = len(columns["rewards"])
        self.check_capacity(count, "Use fewer or shorter episodes per update, or ActorCritic.")
        capacity = max(64, _INITIAL_BYTES // self.get_row_bytes(), count + count // 2)
        for name in (*COLUMNS, "ratios", "returns", "advantages", "value_targets", "value_weights"):
            old_column = self.get_column(name)
            new_column = np.zeros((capacity, *old_column.shape[1:]), old_column.dtype)
            new_column[:count] = columns.get(name, name in ("ratios", "value_weights"))
            setattr(self, name, create_observation_table(new_column, self.dtype) if name in COLUMNS[:2] else new_column)
        self.count, self.closed = count, False

    @kernel
    def append_row(self, env: int) -> int:
        """Append a row for the current step of environment ``env``, and return its index."""
        if self.closed:
            self.count, self.closed = 0, False
        if self.count == len(self.rewards):
            self.request_capacity()
        row = self.count
        self.envs[row], self.times[row], self.values[row] = env, self.episode_times[env], 0
        self.ratios[row], self.returns[row], self.advantages[row], self.value_weights[row] = 1, 0, 0, 1
        self.count += 1
        return row

    @kernel
    @mark_allocating
    def group_rows_by_env(self) -> None:
        """Sort the rows by environment index, with a stable counting sort."""
        starts, order = np.zeros(len(self.episode_times) + 1, np.int64), np.empty(self.count, np.int64)
        for row in range(self.count):
            starts[self.envs[row] + 1] += 1
        for env in range(len(self.episode_times)):
            starts[env + 1] += starts[env]
        for row in range(self.count):
            order[starts[self.envs[row]]] = row
            starts[self.envs[row]] += 1
        self.observations.reorder_rows(order)
        self.next_observations.reorder_rows(order)
        _reorder_column(self.actions, order)
        _reorder_column(self.masks, order)
        for float_column in (self.rewards, self.log_probs, self.values):
            _reorder_column(float_column, order)
        for flag_column in (self.terminated, self.ends):
            _reorder_column(flag_column, order)
        for index_column in (self.times, self.envs):
            _reorder_column(index_column, order)

    @kernel
    def close(self) -> None:
        """Group the rows by environment, mark the end of each segment, and count the segments."""
        if len(self.episode_times) > 1 and self.count:
            self.group_rows_by_env()
        self.episodes = 0
        for row in range(self.count):
            self.ends[row] |= row == self.count - 1 or self.envs[row] != self.envs[row + 1]
            self.episodes += self.ends[row]
        self.closed = True

    def truncate_episodes(self) -> None:
        """Truncate the unfinished episodes after a reset, or discard them if the batch does not bootstrap."""
        if self.count and not self.closed:
            order = np.argsort(self.get_column("envs"), kind="stable")
            columns = {name: self.get_column(name)[order] for name in COLUMNS}
            ends = columns["ends"] | np.append(np.diff(columns["envs"]) != 0, True)
            keep_mask = columns["ends"][ends][np.cumsum(ends) - ends] | self.bootstraps
            columns.update(ends=ends, envs=np.minimum(columns["envs"], len(self.episode_times) - 1))
            self.set_columns({name: column[keep_mask] for name, column in columns.items()})
        self.episode_times[:] = 0

    def state_dict(self) -> dict[str, Any]:
        """Return the columns of the unfinished batch, which are empty if it is closed."""
        return {
            **{name: self.get_column(name)[: 0 if self.closed else None] for name in COLUMNS},
            "episode_times": self.episode_times,
        }

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        if not state:
            return
        self.set_columns(state)
        if state["episode_times"].shape == self.episode_times.shape:
            self.episode_times[:] = state["episode_times"]
        else:
            self.truncate_episodes()
