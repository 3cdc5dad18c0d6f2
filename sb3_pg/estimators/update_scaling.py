"""The scaling that the default REINFORCE adds to the published update. The textbook preset disables all of it."""

import math
from typing import Any

import numpy as np

from sb3_pg.estimators.batch import Batch
from sb3_pg.estimators.returns import ReturnScale
from sb3_pg.jit import Floats, Record

#: The weight of the latest batch in each running mean.
_SMOOTHING = 0.1


class UpdateScaling(Record):
    """Running statistics of the batches, and the factors that depend on them."""

    return_scale: ReturnScale
    #: The running mean of the number of steps in a batch.
    mean_batch_size: float
    #: The running mean of |G − b|, in the reward's units.
    mean_abs_advantage: float
    persistent_fields = ("mean_batch_size", "mean_abs_advantage")

    def update_advantage_gain(self, config: Any, batch: Batch, advantages: Floats, is_actor_frozen: bool) -> float:
        """Update the statistics, and return the factor that makes ``advantages`` independent of the reward's unit.

        Without ``normalize_advantage``, the first batches' large advantages would dominate Adam's second moment.
        """
        if config.normalize_reward:
            self.return_scale.add_returns(batch.compute_weighted_returns(config.gamma))
        if is_actor_frozen or not config.normalize_advantage:
            return 1 / self.return_scale.get_unit()
        weight = _SMOOTHING if self.mean_abs_advantage else 1.0
        self.mean_abs_advantage += weight * (np.abs(advantages).mean() - self.mean_abs_advantage)
        return 1 / (self.mean_abs_advantage if self.mean_abs_advantage else self.return_scale.get_unit())

    def update_learning_rate(self, config: Any, batch: Batch) -> float:
        """Update the mean batch size, and return the learning rate, which is lower for short batches.

        Adam's step does not shrink with the number of samples. The rate depends on earlier batches only, because a rate
        that depended on this batch's length would favour long episodes.
        """
        batch_size = self.mean_batch_size if self.mean_batch_size else batch.count
        self.mean_batch_size = batch_size + _SMOOTHING * (batch.count - batch_size)
        factor = min(1.0, math.sqrt(batch_size / config.full_rate_steps)) if config.full_rate_steps else 1.0
        return config.learning_rate * factor

    def compute_entropy_weights(self, config: Any, batch: Batch, gain: float) -> Floats:
        """Return the weight of each row's entropy gradient, given the result of ``update_advantage_gain``."""
        discounts = batch.compute_discounts(config.gamma if config.discount_updates else 1.0)
        return config.ent_coef * gain * self.return_scale.get_unit() * discounts * batch.ratios[: batch.count]
