"""Stores and samples transitions, in the arrays of a replay buffer or through its Python methods."""

import math

import numpy as np

from sb3_pg.collection.step_data import VecStepData
from sb3_pg.distributions.random import RandomGenerator
from sb3_pg.estimators.batch import ObservationTable
from sb3_pg.estimators.transition import Transition
from sb3_pg.jit import Callback, Float32Matrix, Floats, Indices, Record, Table, kernel, mark_allocating


class ReplayStorage(Record):
    """The arrays of a ``ReplayBuffer``, with a row for each transition."""

    observations: ObservationTable
    next_observations: ObservationTable
    #: As in SB3, the bounds of a stored action are ±1. The policy's action is ``action_center + action_unit`` times it.
    actions: Float32Matrix
    action_center: Floats
    action_unit: Floats
    #: ``rewards``, ``dones`` and ``timeouts`` have shape (buffer size, n_envs). A time limit sets both flags.
    rewards: Float32Matrix
    dones: Float32Matrix
    timeouts: Float32Matrix
    #: If False, ``timeouts`` is not written, so a time limit counts as a termination.
    handles_timeouts: bool
    pos: int
    full: bool
    #: The arrays that ``add`` stores: the step's own, or buffers that ``unnormalize`` fills.
    step_obs: Table
    step_next_obs: Table
    step_rewards: Floats
    unnormalize: Callback
    #: For each environment, the index of the environment whose transition the latest ``add`` stored for it.
    source_envs: Indices
    #: The latest minibatch, which ``normalize`` may rewrite.
    sampled_obs: Table
    sampled_next_obs: Table
    #: Up to ``n_steps`` rewards for each sample, of which ``reward_counts`` are in use.
    sampled_rewards: Table
    reward_counts: Indices
    normalize: Callback
    #: Whether sampled observations may differ from the stored ones, as relabelled goals do.
    may_alter_samples: bool

    @kernel
    def add(self, step: VecStepData) -> None:
        """Store one step of all environments."""
        self.write_step(step)

    def write_step(self, step: VecStepData) -> bool:
        """Write one step at ``pos``, and return False if it has no transition.

        An environment that only reset stores a copy of another's transition, as an episode of one step.
        """
        self.unnormalize()
        n_envs, fallback_env = len(step.dones), -1
        for env in range(n_envs):
            fallback_env = env if step.valid_mask[env] else fallback_env
        if fallback_env < 0:
            return False
        for env in range(n_envs):
            i, row = env if step.valid_mask[env] else fallback_env, self.pos * n_envs + env
            self.source_envs[env] = i
            self.observations.write_row(row, self.step_obs[i])
            self.next_observations.write_row(row, self.step_next_obs[i])
            for j in range(len(self.action_unit)):
                self.actions[row, j] = (step.actions[i, j] - self.action_center[j]) / self.action_unit[j]
            is_done = step.dones[i] or i != env
            self.rewards[self.pos, env], self.dones[self.pos, env] = self.step_rewards[i], is_done
            if self.handles_timeouts:
                self.timeouts[self.pos, env] = is_done and not step.terminated[i]
        self.full |= self.pos + 1 == len(self.rewards)
        self.pos = (self.pos + 1) % len(self.rewards)
        return True

    @kernel
    def size(self) -> int:
        """Return the number of stored steps per environment."""
        return len(self.rewards) if self.full else self.pos

    @kernel
    def is_full(self) -> bool:
        """Return whether each new step overwrites an old one."""
        return self.full

    @kernel
    def request_minibatches(self, count: int) -> None:
        """Announce that ``sample`` is about to be called ``count`` times, with no ``add`` in between."""

    def get_window_size(self, step_count: int, fraction: float) -> int:
        """Return the number of recent steps to sample from: ``fraction`` of ``step_count``, both per environment."""
        if self.size() > step_count:  # The buffer was loaded, or was filled by a warm start.
            return self.size()
        return min(math.ceil(fraction * step_count), self.size())

    @kernel
    @mark_allocating
    def sample(self, generator: RandomGenerator, transition: Transition, gamma: float, window_size: int) -> None:
        """Sample a minibatch from the latest ``window_size`` steps into ``transition`` and the ``sampled_*`` arrays.

        Over k steps, the reward is their discounted sum, and ``transition.continues`` is γᵏ⁻¹ or 0.
        """
        n_envs, positions = self.rewards.shape[1], np.empty(len(transition.action), np.int64)
        first_position = 0 if window_size == self.size() else self.pos - window_size
        for k in range(len(positions)):
            positions[k] = (first_position + generator.sample_integer(window_size)) % len(self.rewards)
        for k in range(len(positions)):
            env = generator.sample_integer(n_envs)
            self.observations.read_row(positions[k] * n_envs + env, self.sampled_obs[k])
            for j in range(len(self.action_unit)):
                transition.action[k, j] = self.unscale_action(self.actions[positions[k] * n_envs + env, j], j)
            last_position = self.read_n_step_sequence(k, positions[k], env)
            transition.continues[k] = not self.is_terminal(last_position, env)
        self.normalize()
        for k in range(len(positions)):
            total, discount = self.sampled_rewards[k, 0], 1.0
            for i in range(1, self.reward_counts[k]):
                discount *= gamma
                total += discount * self.sampled_rewards[k, i]
            transition.reward[k], transition.continues[k] = total / transition.unit, discount * transition.continues[k]

    def is_terminal(self, position: int, env: int) -> bool:
        """Return whether the episode ended at this step for a reason other than a time limit."""
        return self.dones[position, env] != 0 and self.timeouts[position, env] == 0

    def unscale_action(self, value: float, j: int) -> float:
        """Convert component ``j`` of a stored action to the policy's units."""
        return self.action_center[j] + self.action_unit[j] * value

    def read_n_step_sequence(self, k: int, position: int, env: int) -> int:
        """Read up to ``n_steps`` rewards from ``position`` on, and the observation after them, into sample ``k``.

        Reading stops at a termination, or where a step's observation differs from the previous step's next observation,
        as after a time limit.

        :return: The position of the last step read.
        """
        n_envs, n_steps = self.rewards.shape[1], self.sampled_rewards.shape[1]
        for i in range(n_steps):
            self.sampled_rewards[k, i], self.reward_counts[k] = self.rewards[position, env], i + 1
            self.next_observations.read_row(position * n_envs + env, self.sampled_next_obs[k])
            next_position = (position + 1) % len(self.rewards)
            if i + 1 == n_steps or self.is_terminal(position, env) or next_position == self.pos:
                break
            if not self.observations.row_equals(next_position * n_envs + env, self.sampled_next_obs[k]):
                break
            position = next_position
        return position


class DelegatingStorage(ReplayStorage):
    """Calls the Python methods of a buffer. The inherited arrays hold only the latest step, for ``call_add``."""

    call_add: Callback
    #: Writes the next minibatch to the ``sampled_*`` arrays.
    call_sample: Callback
    #: The number of steps per environment that can be sampled, and whether the buffer is full. ``call_add`` sets both.
    fill_state: Indices
    #: The number of minibatches that were requested and not yet read, and the number of those that are already sampled.
    minibatch_counts: Indices
    #: The actions of the latest minibatch as the buffer stores them, its terminations, and its discounts or NaN.
    sampled_actions: Table
    sampled_dones: Floats
    sampled_discounts: Floats

    @kernel
    def add(self, step: VecStepData) -> None:
        if self.write_step(step):
            self.call_add()

    @kernel
    def size(self) -> int:
        return self.fill_state[0]

    @kernel
    def is_full(self) -> bool:
        return self.fill_state[1] != 0

    @kernel
    def request_minibatches(self, count: int) -> None:
        self.minibatch_counts[0], self.minibatch_counts[1] = count, 0

    @kernel
    def sample(self, generator: RandomGenerator, transition: Transition, gamma: float, window_size: int) -> None:
        self.call_sample()
        self.normalize()
        for k in range(len(transition.action)):
            for j in range(len(self.action_unit)):
                transition.action[k, j] = self.unscale_action(self.sampled_actions[k, j], j)
            transition.reward[k] = self.sampled_rewards[k, 0] / transition.unit
            transition.continues[k] = 1 - self.sampled_dones[k]
            if gamma > 0 and not math.isnan(self.sampled_discounts[k]):
                transition.continues[k] *= self.sampled_discounts[k] / gamma  # The rule multiplies by γ.
