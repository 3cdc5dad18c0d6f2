"""Outlier detection that is independent of units and offsets."""

import math
from typing import Any

import numpy as np

from sb3_pg.jit import Floats, Record


class ConfirmedRange(Record):
    """For each column, the interval from its second-lowest value to its second-highest.

    A single value cannot move either end, so one outlier never enters the range, even if it is the first value.

    :param resolution: Shape (columns,). A width below this fraction of the values' magnitude is rounding error, and
        counts as 0.
    :param margin: How far outside the range a value may lie before it is an outlier, in multiples of the width.
    :param initial_value: A value that the range contains from the start. By default the range starts empty.
    """

    supports_any_dtype = True
    #: The lowest and the highest value so far.
    minimum: Floats
    maximum: Floats
    #: The ends of the range. It is empty while ``low > high``.
    low: Floats
    high: Floats
    resolution: Floats
    margin: float
    persistent_fields = ("minimum", "maximum", "low", "high")

    def __init__(self, resolution: np.ndarray, margin: float, initial_value: float | None = None):
        low, high = (math.inf, -math.inf) if initial_value is None else (initial_value, initial_value)
        ends: dict[str, Any] = {"minimum": low, "maximum": high, "low": low, "high": high}
        arrays = {name: np.full(len(resolution), value, np.float64) for name, value in ends.items()}
        super().__init__(np.float64, **arrays, resolution=resolution, margin=margin)

    def contains(self, column: int, value: float) -> bool:
        """Return whether ``value`` lies in the range of ``column``."""
        return self.low[column] <= value <= self.high[column]

    def get_width(self, column: int) -> float:
        """Return the width of the range, which is 0 while the column is constant."""
        width = self.high[column] - self.low[column]
        return width if width > 0 and width > self.resolution[column] * abs(self.high[column]) else 0.0

    def add_value(self, column: int, value: float, max_growth: float) -> None:
        """Extend the range to the second-most extreme value, by at most ``max_growth`` times a nonzero width."""
        width = self.get_width(column)
        max_step = max_growth * width
        low, high = max(self.minimum[column], value), min(self.maximum[column], value)
        if low < self.low[column]:
            self.low[column] = max(low, self.low[column] - max_step) if width else low
        if high > self.high[column]:
            self.high[column] = min(high, self.high[column] + max_step) if width else high
        self.minimum[column] = min(self.minimum[column], value)
        self.maximum[column] = max(self.maximum[column], value)

    def add_simultaneous_values(self, column: int, lowest: float, highest: float, max_growth: float) -> None:
        """Add the extremes of one step of all environments, so that a fault which they share cannot confirm itself."""
        if not self.contains(column, lowest):
            self.add_value(column, lowest, max_growth)
        if highest != lowest and not self.contains(column, highest):
            self.add_value(column, highest, max_growth)

    def get_limits(self, column: int) -> tuple[float, float]:
        """Return the lowest and the highest value that is not an outlier."""
        margin = self.margin * self.get_width(column)
        return self.low[column] - margin, self.high[column] + margin


def clip_outliers(rows: np.ndarray, resolution: np.ndarray, margin: float) -> tuple[np.ndarray, np.ndarray]:
    """Clip each column of ``rows`` to the limits of its ``ConfirmedRange``.

    :return: The clipped rows in double precision, and whether each column is constant.
    """
    ranges, columns = ConfirmedRange(resolution, margin), range(rows.shape[1])
    sorted_rows = np.sort(rows, axis=0).astype(np.float64)
    # The range depends only on the two lowest and the two highest values.
    for row in sorted_rows[[0, 1, -2, -1] if len(rows) > 3 else [0, 0, -1, -1]]:
        for column in columns:
            ranges.add_value(column, float(row[column]), math.inf)
    low, high = np.transpose([ranges.get_limits(column) for column in columns])
    return np.clip(rows, low, high), np.array([ranges.get_width(column) == 0 for column in columns])
