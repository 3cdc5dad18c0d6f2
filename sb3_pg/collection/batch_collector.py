"""The base class of the collectors that fill a batch, and the writer that they share."""

from typing import Any

import numpy as np

from sb3_pg.collection.collector import Collector
from sb3_pg.collection.policy_interface import PolicyInterface
from sb3_pg.collection.step_data import VecStepData
from sb3_pg.estimators.batch import Batch
from sb3_pg.estimators.observation_statistics import ObservationStatistics
from sb3_pg.jit import Floats, Indices, Record, Table, copy, kernel


class BatchWriter(Record):
    """Appends steps to a batch, and adds a closed batch's observations to the running statistics."""

    supports_any_dtype = True
    step: VecStepData
    batch: Batch
    statistics: ObservationStatistics
    observation_row: Table
    #: The episodes that each environment has added to this batch; −1 while it finishes one that began earlier.
    episode_counts: Indices
    #: The episodes required of each environment, or 0 for no limit. A shared count would favour short episodes.
    episode_quota: int
    #: The quota of the next batch. Changing the quota within a batch would admit a partial episode.
    next_episode_quota: int
    max_episode_length: int
    persistent_fields = ("episode_quota",)

    @kernel
    def add_step(self, log_probs: Floats) -> bool:
        """Append the current step, and return whether every environment has met its quota.

        :param log_probs: ln b(A|S) of the policy that acted, of shape (n_envs,).
        """
        step, batch, is_complete = self.step, self.batch, True
        for i in range(len(step.dones)):
            if step.valid_mask[i] and (self.episode_quota == 0 or 0 <= self.episode_counts[i] < self.episode_quota):
                row = batch.append_row(i)
                batch.observations.write_row(row, step.obs[i])
                if batch.bootstraps:
                    batch.next_observations.write_row(row, step.next_obs[i])
                copy(step.actions[i], batch.actions[row])
                copy(step.masks[i], batch.masks[row])
                batch.rewards[row], batch.log_probs[row] = step.rewards[i], log_probs[i]
                batch.ends[row], batch.terminated[row] = step.dones[i], step.terminated[i]
                self.max_episode_length = max(self.max_episode_length, batch.episode_times[i] + 1)
            batch.episode_times[i] = 0 if step.dones[i] else batch.episode_times[i] + 1
            self.episode_counts[i] += self.episode_quota > 0 and step.dones[i] and step.valid_mask[i] > 0
            is_complete &= self.episode_counts[i] >= self.episode_quota
        return is_complete

    @kernel
    def update_statistics(self) -> None:
        """Add the batch's observations to the running mean and variance."""
        for row in range(self.batch.count):
            self.batch.observations.read_row(row, self.observation_row[0])
            self.statistics.update_moments(self.observation_row)

    @kernel
    def close_batch(self) -> bool:
        """Close the batch for an update, and return whether ``update_statistics`` must be called after the update.

        The statistics are part of the policy, so they must not change between acting and updating. The first batch is
        the exception: an untrained policy ignores its input, and its first update needs that input's scale.
        """
        self.batch.close()
        is_first_batch = self.statistics.count[0] == 0
        if is_first_batch:
            self.update_statistics()
        return not is_first_batch

    @kernel
    def start_next_batch(self, can_reset: bool) -> bool:
        """Reset the episode counts, and return whether the environments must be reset to end unfinished episodes."""
        self.episode_quota, has_unfinished_episode = self.next_episode_quota, False
        for i in range(len(self.episode_counts)):
            has_unfinished_episode |= not self.step.dones[i]
            self.episode_counts[i] = 0 if can_reset or self.step.dones[i] else -1
            self.batch.episode_times[i] = 0 if can_reset else self.batch.episode_times[i]
        return has_unfinished_episode and can_reset


class BatchCollector(Collector):
    """The base class of collectors that fill a ``Batch``, which the model exposes as its ``rollout_buffer``."""

    batch: Batch
    batch_writer: BatchWriter

    def create_batch_fields(self, fields: dict[str, Any], policy: PolicyInterface, bootstraps: bool) -> dict[str, Any]:
        """Return ``fields`` extended with a new batch and its writer.

        :param bootstraps: Whether the batch stores next observations.
        """
        step = fields["step"]
        (n_envs, observation_size), storage_dtype = (
            step.obs.shape,
            np.uint8 if policy.observations.is_image else self.runtime.flat_dtype,
        )
        empty_columns = {
            "observations": np.zeros((0, observation_size), storage_dtype),
            "next_observations": np.zeros((0, observation_size * bootstraps), storage_dtype),
            "actions": step.actions[:0],
            "masks": step.masks[:0],
        }
        batch, observation_row, episode_counts = (
            Batch(empty_columns, n_envs, step.dtype),
            step.obs[:1].copy(),
            np.zeros(n_envs, np.int64),
        )
        batch_writer = BatchWriter(
            step.dtype,
            step=step,
            batch=batch,
            statistics=fields["statistics"],
            observation_row=observation_row,
            episode_counts=episode_counts,
        )
        self.context.batch = batch
        return {**fields, "batch": batch, "batch_writer": batch_writer}

    def reset_episodes(self) -> None:
        super().reset_episodes()
        self.batch.truncate_episodes()
