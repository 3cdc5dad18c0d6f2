"""Steps compiled environments, with their time limits, monitors and histories, without returning to Python."""

import numpy as np

from sb3_pg.collection.backends.base import EnvBackend
from sb3_pg.collection.backends.history import CompiledHistory
from sb3_pg.distributions.action_scaling import unscale_actions
from sb3_pg.envs.compiler.dynamics import Dynamics
from sb3_pg.jit import Callback, Floats, Indices, Table, copy, get_record_at, kernel

#: The number of steps between calls into Python, which handle Ctrl-C and let other threads run.
_POLL_INTERVAL = 16


class CompiledEnvBackend(EnvBackend):
    """Steps ``CompiledEnv`` instances through their ``Dynamics`` records."""

    #: The address of each environment's ``Dynamics``, and one instance that determines their type.
    addresses: Indices
    dynamics_prototype: Dynamics
    #: The arguments of ``unscale_actions``, and whether the action space is of float32.
    scaling_constants: Table
    rounds_actions: bool
    is_float32: bool
    actions: Table
    #: For discrete observations, each column's lowest value and its number of values.
    observation_offsets: Floats
    observation_sizes: Floats
    #: Whether the environments are under ``History`` wrappers.
    has_history: bool
    histories: CompiledHistory
    #: For each environment: its time limit, and the elapsed steps, length and return of its current episode.
    time_limits: Indices
    elapsed_steps: Indices
    episode_lengths: Indices
    episode_returns: Floats
    #: Rows of (environment index, return, length, step). The first ``episode_count`` describe finished episodes.
    episode_log: Table
    episode_count: int
    step_count: int
    poll_interpreter: Callback

    def get_dynamics(self, env_index: int) -> Dynamics:
        """Return the ``Dynamics`` of the environment at ``env_index``."""
        return get_record_at(self.dynamics_prototype, self.addresses[env_index])

    def write_observation(self, env_index: int, row: Floats, is_episode_start: bool) -> bool:
        """Write an environment's flat observation to ``row``, and return whether its discrete values are in range."""
        observation, is_valid = self.get_dynamics(env_index).observation, True
        if self.has_history:
            self.histories.update_history(env_index, observation, self.get_dynamics(env_index).action, is_episode_start)
            observation = self.histories.observation
        copy(observation, row)
        for k in range(len(self.observation_sizes)):
            row[k] = observation[k] - self.observation_offsets[k]
            is_valid &= 0 <= row[k] < self.observation_sizes[k]
        return is_valid

    def reset_env(self, env_index: int, row: Floats) -> None:
        """Reset one environment, and write its first flat observation to ``row``."""
        self.elapsed_steps[env_index], self.episode_lengths[env_index], self.episode_returns[env_index] = 0, 0, 0.0
        self.get_dynamics(env_index).start_episode()
        if not self.write_observation(env_index, row, True):
            raise ValueError("Expected an episode's first observation in observation_space, got one outside it")

    @kernel
    def read_masks(self) -> None:
        for i in range(len(self.addresses)):
            self.get_dynamics(i).write_mask()
            copy(self.get_dynamics(i).action_mask, self.step.masks[i])

    @kernel
    def step_envs(self) -> None:
        step, actions = self.step, self.actions
        unscale_actions(step.actions, self.scaling_constants, self.rounds_actions, actions)
        self.step_count += 1
        for i in range(len(self.addresses)):
            env = self.get_dynamics(i)
            for j in range(actions.shape[1]):
                env.action[j] = np.float32(actions[i, j]) if self.is_float32 else actions[i, j]
            env.take_step()
            step.rewards[i] = env.reward
            self.episode_returns[i] += env.reward
            self.episode_lengths[i] += 1
            self.elapsed_steps[i] += 1
            done = env.terminated or self.elapsed_steps[i] >= self.time_limits[i]
            if not self.write_observation(i, step.next_obs[i] if done else step.post_reset_obs[i], False):
                if not env.terminated:
                    raise ValueError("Expected an observation in observation_space, got one outside it")
                copy(step.obs[i], step.next_obs[i])  # A terminal observation's value is not used.
            if done:
                step.dones[i], step.terminated[i] = True, env.terminated
                entry = self.episode_log[self.episode_count]
                entry[0], entry[1], entry[2], entry[3] = (
                    i,
                    self.episode_returns[i],
                    self.episode_lengths[i],
                    self.step_count,
                )
                self.episode_count += 1
                self.reset_env(i, step.post_reset_obs[i])
        if self.step_count % _POLL_INTERVAL == 0:
            self.poll_interpreter()

    @kernel
    def reset(self) -> None:
        for i in range(len(self.addresses)):
            self.reset_env(i, self.step.obs[i])
            self.step.episode_starts[i] = True
