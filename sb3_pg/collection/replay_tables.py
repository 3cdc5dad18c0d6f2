"""Presents the observation arrays of a replay buffer, one for each component, as one table of flat rows."""

from typing import Annotated

import numpy as np

from sb3_pg.estimators.batch import ObservationTable, create_observation_table
from sb3_pg.jit import Floats, IndexMatrix, kernel
from sb3_pg.jit.arrays import ArraySpec

#: The dtypes that a table can have, from the narrowest to the widest.
TABLE_DTYPES = tuple(map(np.dtype, ("uint8", "int8", "int32", "float32", "int64", "float64")))


class _Int8Table(ObservationTable):
    values: Annotated[np.ndarray, ArraySpec(np.int8, 2)]


class _Int32Table(ObservationTable):
    values: Annotated[np.ndarray, ArraySpec(np.int32, 2)]


class _Int64Table(ObservationTable):
    values: IndexMatrix


class _ShiftedTable(ObservationTable):
    """Stores zero-based discrete values with the space's ``start`` added."""

    table: ObservationTable
    start: Floats
    shifted_row: Floats

    def shift_row(self, observation: Floats) -> Floats:
        for j in range(len(observation)):
            self.shifted_row[j] = observation[j] + self.start[j]
        return self.shifted_row

    @kernel
    def write_row(self, row: int, observation: Floats) -> None:
        self.table.write_row(row, self.shift_row(observation))

    @kernel
    def read_row(self, row: int, observation: Floats) -> None:
        self.table.read_row(row, observation)
        for j in range(len(observation)):
            observation[j] -= self.start[j]

    @kernel
    def row_equals(self, row: int, observation: Floats) -> bool:
        return self.table.row_equals(row, self.shift_row(observation))


class _ConcatenatedTable(ObservationTable):
    """Stores the first ``left_width`` columns in ``left``, and the other columns in ``right``."""

    left: ObservationTable
    right: ObservationTable
    left_width: int

    @kernel
    def write_row(self, row: int, observation: Floats) -> None:
        self.left.write_row(row, observation[: self.left_width])
        self.right.write_row(row, observation[self.left_width :])

    @kernel
    def read_row(self, row: int, observation: Floats) -> None:
        self.left.read_row(row, observation[: self.left_width])
        self.right.read_row(row, observation[self.left_width :])

    @kernel
    def row_equals(self, row: int, observation: Floats) -> bool:
        is_left_equal = self.left.row_equals(row, observation[: self.left_width])
        return is_left_equal and self.right.row_equals(row, observation[self.left_width :])


def create_replay_table(arrays: list[np.ndarray], starts: list[np.ndarray | None], dtype: np.dtype) -> ObservationTable:
    """Return a table whose row i is the concatenation of row i of each array. It shares the arrays' memory.

    :param arrays: For each component, an array of shape (rows, width) with a dtype in ``TABLE_DTYPES``.
    :param starts: For each component, the first value of each discrete column, or None.
    :param dtype: The dtype of the weights.
    """
    values, start = arrays[0], starts[0]
    table_class = {"int8": _Int8Table, "int32": _Int32Table, "int64": _Int64Table}.get(values.dtype.name)
    table = table_class(dtype, values=values) if table_class else create_observation_table(values, dtype)
    if start is not None and start.any():
        table = _ShiftedTable(dtype, table=table, start=start.astype(np.float64), shifted_row=np.zeros(len(start)))
    if len(arrays) == 1:
        return table
    right = create_replay_table(arrays[1:], starts[1:], dtype)
    return _ConcatenatedTable(dtype, left=table, right=right, left_width=values.shape[1])
