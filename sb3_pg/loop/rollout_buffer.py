"""Exposes a collector's batch through SB3's ``RolloutBuffer`` interface."""

from collections.abc import Generator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, RolloutBuffer
from stable_baselines3.common.type_aliases import RolloutBufferSamples

from sb3_pg.estimators.batch import COLUMNS, Batch
from sb3_pg.estimators.returns import compute_discounted_sums
from sb3_pg.policies import Policy

_ARRAY_NAMES = (*COLUMNS, "returns", "advantages")


def get_flat_spaces(policy: Policy) -> tuple[spaces.Box, spaces.Box]:
    """Return the ``Box`` spaces of flat observations and of actions in the policy's units, for SB3's buffers."""
    shape = (policy.observations.width,)
    dtype: Any = policy.runtime().flat_dtype
    observation_space = (
        spaces.Box(0, 255, shape, np.uint8)
        if policy.observations.is_image
        else spaces.Box(-np.inf, np.inf, shape, dtype)
    )
    return observation_space, spaces.Box(-np.inf, np.inf, (policy.actions.width,), np.float64)


class BatchBuffer(RolloutBuffer):
    """A flattened ``RolloutBuffer`` with one row per transition, whose size is the number of rows added so far.

    Observations are flat, and actions are in the policy's units. When the buffer is ``full``, the rows are grouped by
    environment, and remain valid until the next row is added.
    """

    batch: Batch

    def __init__(self, policy: Policy, batch: Batch):
        self.observation_codec, self.batch = policy.observations, batch
        self.action_counts = policy.actions.get_head_sizes()
        self.gamma = self.gae_lambda = 1.0
        BaseBuffer.__init__(self, 0, *get_flat_spaces(policy), device="cpu")

    def __getattr__(self, name: str) -> Any:
        if name not in _ARRAY_NAMES:
            raise AttributeError(name)
        return self.batch.get_column(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ARRAY_NAMES:  # As in ``buffer.advantages += bonus``.
            self.batch.get_column(name)[...] = value
        else:
            super().__setattr__(name, value)

    # SB3's constructor assigns these three attributes. Here they are derived from the batch, so that is ignored.
    pos = buffer_size = property(lambda self: self.batch.count, lambda self, value: None)  # type: ignore[assignment]
    full = property(lambda self: self.batch.closed, lambda self, value: None)  # type: ignore[assignment]

    @property
    def episode_starts(self) -> np.ndarray:  # type: ignore[override]
        return self.times == 0

    def size(self) -> int:
        return self.pos

    def reset(self) -> None:
        self.batch.count, self.batch.closed = 0, False
        if not self.batch.bootstraps:  # The earlier rows of an unfinished episode are gone, so its time restarts.
            self.batch.episode_times[:] = 0

    def add(  # type: ignore[override]
        self,
        obs: np.ndarray,
        action: np.ndarray,
        reward: np.ndarray,
        episode_start: np.ndarray,
        value: th.Tensor,
        log_prob: th.Tensor,
    ) -> None:
        """Add a step of each environment, as in SB3."""
        batch, n_envs = self.batch, len(self.batch.episode_times)
        flat_obs = self.observation_codec.flatten(obs, np.dtype(np.float64)).astype(np.float64)
        scalar_columns = [
            np.ravel(th.as_tensor(column).numpy(force=True)) for column in (reward, value, log_prob, episode_start)
        ]
        if (
            any(len(column) != n_envs for column in (flat_obs, *scalar_columns))
            or np.size(action) != n_envs * self.action_dim
        ):
            lengths = [len(column) for column in (flat_obs, *scalar_columns)]
            raise ValueError(
                f"Expected obs, reward, value, log_prob and episode_start of length {n_envs} and action of size "
                f"{n_envs * self.action_dim}, got lengths {lengths} and size {np.size(action)}"
            )
        actions = np.reshape(action, (n_envs, -1))
        indices = actions[:, : len(self.action_counts)]
        if not ((indices >= 0) & (indices < self.action_counts)).all():
            raise ValueError(f"Expected action indices in [0, {self.action_counts}), got {action}")
        rewards, values, log_probs, starts = scalar_columns
        for env_index in range(n_envs):
            self._prepare_next_row(env_index, bool(starts[env_index]))
            row = batch.append_row(env_index)
            batch.episode_times[env_index] += 1
            batch.observations.write_row(row, flat_obs[env_index])
            batch.actions[row], batch.masks[row] = actions[env_index], True
            batch.ends[row] = batch.terminated[row] = False
            batch.rewards[row], batch.values[row], batch.log_probs[row] = (
                rewards[env_index],
                values[env_index],
                log_probs[env_index],
            )
            if batch.bootstraps:  # The next observation is unknown, so use the current one as a placeholder.
                batch.next_observations.write_row(row, flat_obs[env_index])

    def _prepare_next_row(self, env_index: int, is_episode_start: bool) -> None:
        """Close the environment's previous episode if the next row starts one, and reset its episode time."""
        batch = self.batch
        last_row = [] if batch.closed else np.flatnonzero(self.envs == env_index)[-1:].tolist()
        continues_episode = bool(last_row) and not batch.ends[last_row[0]]
        if is_episode_start and continues_episode:
            batch.ends[last_row] = batch.terminated[last_row] = True
        # In a batch of complete episodes, each episode starts at time 0.
        if is_episode_start or not (continues_episode or batch.bootstraps):
            batch.episode_times[env_index] = 0

    def _get_env_major_order(self) -> np.ndarray:
        """Return the row indices sorted by environment, which is the order of SB3's flattened buffer."""
        return np.argsort(self.envs, kind="stable")

    def compute_returns_and_advantage(self, last_values: th.Tensor, dones: np.ndarray) -> None:
        """Fill in GAE from the batch's ``values``, as in SB3. An unfinished batch stays open."""
        if not self.pos:
            return
        order = self._get_env_major_order()
        env_indices, values = self.envs[order], self.values[order]
        is_last = np.append(np.diff(env_indices) != 0, True)
        ends = self.ends[order] | is_last
        next_values = np.append(values[1:], 0) * ~ends
        bootstrap_values = (last_values.numpy(force=True).ravel() * ~np.asarray(dones, bool))[env_indices[is_last]]
        # ``last_values`` belongs to a later episode if the environment has completed its episode quota.
        next_values[is_last] = (
            bootstrap_values if self.batch.bootstraps else bootstrap_values * ~self.ends[order][is_last]
        )
        delta = self.rewards[order] + self.gamma * next_values - values
        self.advantages[order] = compute_discounted_sums(delta, ends, self.gamma * self.gae_lambda)
        self.returns[:] = self.advantages + self.values

    def get(self, batch_size: int | None = None) -> Generator[RolloutBufferSamples]:
        """Yield shuffled minibatches of the current rows, as in SB3."""
        rows = self._get_env_major_order()[np.random.permutation(self.pos)]
        size = batch_size or max(self.pos, 1)
        for start in range(0, len(rows), size):
            samples = self._get_samples(rows[start : start + size])
            yield RolloutBufferSamples(samples.observations, *(tensor.float() for tensor in samples[1:]))
