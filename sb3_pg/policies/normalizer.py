"""The running statistics of observations and returns. They are part of the policy, and are saved with it."""

import math
from typing import Any

import numpy as np
import torch as th

from sb3_pg.estimators.observation_statistics import OBSERVATION_MARGIN, ObservationStatistics
from sb3_pg.estimators.outliers import ConfirmedRange
from sb3_pg.policies.features import HostModule
from sb3_pg.policies.observations import ObservationCodec


class Normalizer(HostModule):
    """The mean and variance of the observations, and the magnitude of the returns.

    There is no epsilon, so the units of an observation have no effect. A column whose variance is 0 is mapped to 0.

    :param column_mask: True for each expanded column to standardise. The others keep mean 0 and variance 1.
    """

    mean: th.Tensor
    #: The square of the divisor. It equals ``sample_var``, except while the gain of a newly varying column ramps up.
    var: th.Tensor
    count: th.Tensor
    #: Set it to 1 to stop updating the statistics of the observations.
    frozen: th.Tensor
    #: The actor's checksum when its model was built.
    initial_actor_checksum: th.Tensor
    #: The number of returns seen, and their mean square.
    return_moments: th.Tensor
    sample_var: th.Tensor
    #: The average of √``sample_var`` over all updates.
    mean_std: th.Tensor

    def __init__(self, column_mask: np.ndarray):
        super().__init__()
        self.columns = np.flatnonzero(column_mask)
        width = len(column_mask) if self.enabled else 0
        self.register_buffer("mean", th.zeros(width, dtype=th.float64))
        self.register_buffer("var", th.ones(width, dtype=th.float64))
        self.register_buffer("count", th.zeros(1, dtype=th.float64))
        self.register_buffer("frozen", th.zeros(1, dtype=th.bool))
        self.register_buffer("initial_actor_checksum", th.zeros(1, dtype=th.float64))
        self.register_buffer("return_moments", th.zeros(2, dtype=th.float64))
        self.register_buffer("sample_var", th.zeros(width, dtype=th.float64))
        self.register_buffer("mean_std", th.zeros(width, dtype=th.float64))

    @property
    def enabled(self) -> bool:
        """Whether any column is standardised."""
        return len(self.columns) > 0

    @property
    def value_scale(self) -> float:
        """The unit of the critic's output."""
        return math.sqrt(self.return_moments[1]) or 1.0

    def compute_gain(self) -> th.Tensor:
        """Return the reciprocal of each column's standard deviation, or 0 where the variance is 0."""
        return th.where(self.var > 0, self.var.rsqrt(), 0.0)

    def forward(self, x: th.Tensor, clip: float) -> th.Tensor:
        return ((x.double() - self.mean) * self.compute_gain()).clamp(-clip, clip)

    def set_moments(self, mean: np.ndarray, std: np.ndarray, count: int) -> None:
        """Replace the statistics of the standardised columns with those of ``count`` observations."""
        self.mean[self.columns] = th.from_numpy(mean)
        self.var[self.columns] = self.sample_var[self.columns] = th.from_numpy(std**2)
        self.mean_std[self.columns] = th.from_numpy(std)
        self.count.fill_(count)

    def create_statistics(self, observations: ObservationCodec) -> ObservationStatistics:
        """Create the compiled updater of this module's buffers, with empty confirmed ranges."""
        source_columns, resolution = observations.find_continuous_columns()
        selection = slice(None if self.enabled else 0)
        names = "mean", "var", "sample_var", "mean_std", "count", "frozen"
        return ObservationStatistics(
            np.float64,
            source_columns=source_columns[selection],
            columns=self.columns,
            ranges=ConfirmedRange(resolution[selection], OBSERVATION_MARGIN),
            **{name: getattr(self, name).numpy() for name in names},
        )

    def freeze_return_scale(self) -> None:
        """Freeze the return scale at its current value, by setting the count of returns to infinity."""
        self.return_moments.copy_(th.tensor([math.inf, self.value_scale**2], dtype=th.float64))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Migrate the state dict of format 1 or 2, which ends before ``sample_var``, and then load it.

        A file from ``policy.save`` has no format version, so the length identifies the layout.
        """
        key, width = f"{prefix}values", len(self.mean)
        values = state_dict.get(key)
        if values is not None and width and values.shape == (2 * width + 5,):
            sample_var = th.zeros(width, dtype=values.dtype, device=values.device)
            if values[2 * width] > 0:  # The count. Before the first observation, ``var`` is a placeholder.
                sample_var[self.columns] = values[width : 2 * width][self.columns]
            state_dict[key] = th.cat([values, sample_var, sample_var.sqrt()])
        super()._load_from_state_dict(state_dict, prefix, *args)
