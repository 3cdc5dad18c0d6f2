"""The data of one step of all environments, which the backend and the collector share."""

import math
from typing import Any

import numpy as np

from sb3_pg.features.encoding import all_finite
from sb3_pg.jit import BoolMatrix, BoolVector, Floats, Record, Table, copy, kernel


class VecStepData(Record):
    """One step of all environments. Observations are flat float64 rows, and actions are in the policy's units."""

    supports_any_dtype = True
    obs: Table
    #: Whether each observation is the first of its episode.
    episode_starts: BoolVector
    #: Which actions are allowed. Every entry is True unless ``uses_masks`` is set.
    masks: BoolMatrix
    uses_masks: bool
    actions: Table
    rewards: Floats
    #: The next observation. At the end of an episode, it is the final observation.
    next_obs: Table
    #: The observation of the next step, after any automatic reset.
    post_reset_obs: Table
    dones: BoolVector
    #: Whether the episode terminated. A time limit alone does not set it.
    terminated: BoolVector
    #: 1, or 0 for an environment that spent the step on a reset.
    valid_mask: Floats
    #: Whether any of ``dones`` is set.
    any_done: bool
    #: The total number of timesteps, and the fraction of the run that remained before this step.
    num_timesteps: int
    progress_remaining: float
    episode_count: int
    #: The number and the sum of the rewards since the last log.
    reward_moments: Floats

    def __init__(self, n_envs: int, obs_width: int, action_width: int, mask_width: int, dtype: Any):
        obs, next_obs, post_reset_obs = np.zeros((3, n_envs, obs_width))
        episode_starts, dones, terminated = np.zeros((3, n_envs), bool)
        super().__init__(
            dtype,
            obs=obs,
            episode_starts=episode_starts,
            masks=np.ones((n_envs, mask_width), bool),
            actions=np.zeros((n_envs, action_width)),
            rewards=np.zeros(n_envs),
            next_obs=next_obs,
            post_reset_obs=post_reset_obs,
            dones=dones,
            terminated=terminated,
            valid_mask=np.ones(n_envs),
            reward_moments=np.zeros(2),
        )

    @kernel
    def finalize_step(self) -> bool:
        """Update the counters and ``next_obs`` after the backend's step, and return whether all values are finite."""
        self.num_timesteps += len(self.dones)
        self.any_done, reward_sum, is_finite = False, 0.0, True
        for i in range(len(self.dones)):
            is_finite &= all_finite(self.post_reset_obs[i])
            if self.dones[i]:
                self.any_done = True
                self.episode_count += self.valid_mask[i] > 0
                is_finite &= all_finite(self.next_obs[i])
            else:
                copy(self.post_reset_obs[i], self.next_obs[i])
            reward_sum += self.rewards[i]
        if not (is_finite and abs(reward_sum) < math.inf):
            return False
        for i in range(len(self.dones)):
            self.reward_moments[0] += self.valid_mask[i]
            self.reward_moments[1] += self.valid_mask[i] * self.rewards[i]
        return True

    @kernel
    def prepare_next_step(self) -> None:
        """Copy ``post_reset_obs`` to ``obs``, and clear the flags of the completed step."""
        copy(self.post_reset_obs, self.obs)
        for i in range(len(self.dones)):
            self.episode_starts[i] = self.dones[i]
            self.dones[i], self.terminated[i], self.valid_mask[i] = False, False, 1


class NonFiniteValueError(ValueError):
    """An environment returned NaN or infinity."""


def require_finite(values: np.ndarray, description: str) -> np.ndarray:
    """Return ``values``, of shape (n_envs, ...), or raise ``NonFiniteValueError`` if any is NaN or infinite."""
    if not np.isfinite(values).all():
        env_index = np.argwhere(~np.isfinite(values))[0, 0]
        raise NonFiniteValueError(
            f"environment {env_index} returned {description} that is not finite: {values[env_index]}"
        )
    return values


def raise_invalid_step(step: VecStepData) -> None:
    """Raise a ``NonFiniteValueError`` that identifies the non-finite value in ``step``."""
    require_finite(step.rewards, "a reward")
    require_finite(step.post_reset_obs, "an observation")
    require_finite(step.next_obs, "a final observation")
    raise NonFiniteValueError(f"the sum of the rewards is not finite: {step.rewards}")
