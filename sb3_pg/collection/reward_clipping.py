"""Clips an outlying reward before it reaches the return statistics or the weights."""

import math

import numpy as np

from sb3_pg.collection.step_data import VecStepData
from sb3_pg.estimators.outliers import ConfirmedRange
from sb3_pg.estimators.returns import ReturnScale
from sb3_pg.jit import Record, kernel

#: In multiples of the range's width. It is large because a goal or a crash is often worth many ordinary steps.
REWARD_MARGIN = 100.0


class RewardClipper(Record):
    """Rewrites ``step.rewards`` in place. The logs keep the unclipped rewards."""

    supports_any_dtype = True
    step: VecStepData
    reward_range: ConfirmedRange
    persistent_fields = ("reward_range",)

    def __init__(self, step: VecStepData):
        reward_range = ConfirmedRange(np.zeros(1), REWARD_MARGIN, initial_value=0.0)
        super().__init__(step.dtype, step=step, reward_range=reward_range)

    @kernel
    def clip_rewards(self, return_scale: ReturnScale) -> None:
        """Clip the step's rewards. While the range has no width, a known ``return_scale`` sets the limits instead."""
        rewards, reward_range = self.step.rewards, self.reward_range
        lowest = highest = 0.0
        for i in range(len(rewards)):
            if self.step.valid_mask[i]:
                lowest, highest = min(lowest, rewards[i]), max(highest, rewards[i])
        if reward_range.contains(0, lowest) and reward_range.contains(0, highest):
            return
        reward_range.add_simultaneous_values(0, lowest, highest, REWARD_MARGIN)
        low, high = reward_range.get_limits(0)
        if low == high:
            high = REWARD_MARGIN * math.sqrt(return_scale.moments[1])
            low = -high
        for i in range(len(rewards)):
            rewards[i] = min(max(rewards[i], low), high)
