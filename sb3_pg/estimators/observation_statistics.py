"""The compiled side of observation normalisation. docs/defaults.md states the design."""

import math

from sb3_pg.estimators.outliers import ConfirmedRange
from sb3_pg.features.encoding import Preprocessor
from sb3_pg.jit import BoolVector, Floats, Indices, Record, Table, kernel

#: A standardised observation is clipped to ± this before a network or a polynomial. Within it, no value is an outlier.
OBSERVATION_CLIP = 10.0
#: How far outside its confirmed range an observation may lie, in multiples of the range's width.
OBSERVATION_MARGIN = 3.0
#: The n-th observation widens a confirmed range by at most max(_MIN_GROWTH, _INITIAL_GROWTH / n) times its width.
_MIN_GROWTH, _INITIAL_GROWTH = 1 / 64, 200.0
#: A column is attenuated while its standard deviation exceeds its own average over the run by more than this factor.
_MAX_STD_RATIO = 2.0


class ObservationStatistics(Record):
    """Updates the buffers of a ``Normalizer`` from flat observations of shape (n, width)."""

    supports_any_dtype = True
    #: The index of each standardised column in the flat observation, and in the normalizer's buffers.
    source_columns: Indices
    columns: Indices
    #: One column for each entry of ``columns``.
    ranges: ConfirmedRange
    #: The number of observations that ``ranges`` has seen.
    range_count: int
    mean: Floats
    var: Floats
    sample_var: Floats
    mean_std: Floats
    count: Floats
    frozen: BoolVector
    #: The normalizer's buffers are saved with the policy.
    persistent_fields = ("ranges", "range_count")

    @kernel
    def update_ranges(self, observations: Table) -> None:
        """Add one step's observations to the confirmed ranges, also while the normalizer is frozen."""
        ranges, source_columns = self.ranges, self.source_columns
        self.range_count += len(observations)
        for k in range(len(source_columns)):
            lowest = highest = observations[0, source_columns[k]]
            for row in range(1, len(observations)):
                lowest = min(lowest, observations[row, source_columns[k]])
                highest = max(highest, observations[row, source_columns[k]])
            if not (ranges.low[k] <= lowest and highest <= ranges.high[k]):
                max_growth = max(_MIN_GROWTH, _INITIAL_GROWTH / self.range_count)
                ranges.add_simultaneous_values(k, lowest, highest, max_growth)

    @kernel
    def update_moments(self, observations: Table) -> None:
        """Add observations that ``update_ranges`` has seen to the mean and the variance."""
        if self.frozen[0] or not len(self.columns):
            return
        mean, sample_var, mean_std, ranges = self.mean, self.sample_var, self.mean_std, self.ranges
        for row in range(len(observations)):
            self.count[0] += 1
            weight = 1 / self.count[0]
            for k in range(len(self.columns)):
                j, value = self.columns[k], observations[row, self.source_columns[k]]
                if not ranges.contains(k, value):
                    value = self.clip_outlier(k, value, math.sqrt(sample_var[j]))
                if weight == 1 or (sample_var[j] == 0 and ranges.get_width(k) == 0):
                    mean[j], self.var[j] = value, 0.0
                    continue
                if sample_var[j] == 0:  # The mean is a single value, which may have been an outlier.
                    mean[j] = self.clip_outlier(k, mean[j], 0.0)
                error = value - mean[j]
                mean[j] += weight * error
                sample_var[j] = (1 - weight) * (sample_var[j] + weight * error * error)
                std = math.sqrt(sample_var[j])
                mean_std[j] += weight * (std - mean_std[j])
                max_std = _MAX_STD_RATIO * mean_std[j]
                self.var[j] = sample_var[j] * (std / max_std) ** 4 if std > max_std else sample_var[j]

    def clip_outlier(self, k: int, value: float, std: float) -> float:
        """Clip a value of column ``k`` to its range's limits, or to mean ± ``OBSERVATION_CLIP`` × ``std`` if wider."""
        low, high = self.ranges.get_limits(k)
        if std > 0:
            mean = self.mean[self.columns[k]]
            low, high = min(low, mean - OBSERVATION_CLIP * std), max(high, mean + OBSERVATION_CLIP * std)
        return min(max(value, low), high) if low <= high else value


class Standardization(Preprocessor):
    """Computes (x − mean) / √var in double precision, and clips it to ±``clip``. A variance of 0 gives 0."""

    statistics: ObservationStatistics
    clip: float
    #: Whether outliers are clipped too. Training needs this where ``clip`` is infinite.
    clips_outliers: bool
    checks_bounds = False

    @kernel
    def apply(self, x: Floats, result: Floats) -> None:
        statistics, clip = self.statistics, self.clip
        mean, var = statistics.mean, statistics.var
        if not len(x) == len(result) == len(mean) == len(var):
            raise ValueError("Expected an observation with one column for each entry of the normalizer's mean")
        is_extreme = False
        for j in range(len(x)):
            gain = 1 / math.sqrt(var[j]) if var[j] > 0 else 0.0
            result[j] = min(max((x[j] - mean[j]) * gain, -clip), clip)
            is_extreme |= abs(result[j]) > OBSERVATION_CLIP
        for k in range(len(statistics.columns) if is_extreme and self.clips_outliers else 0):
            j = statistics.columns[k]
            if abs(result[j]) > OBSERVATION_CLIP:
                std = math.sqrt(var[j])
                result[j] = (statistics.clip_outlier(k, x[j], std) - mean[j]) / std
