"""Steps ``CompiledEnv`` instances with their time limits, monitors and histories, without returning to Python."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_pg.collection.backends.compiled import CompiledEnvBackend
from sb3_pg.collection.backends.history import CompiledHistory
from sb3_pg.collection.step_data import VecStepData
from sb3_pg.envs.compiler.dynamics import Dynamics
from sb3_pg.loop.compiled_wrappers import WrappedCompiledEnv, create_episode_info
from sb3_pg.policies import Policy

#: The maximum number of timesteps, over all environments, between two synchronisations of the wrappers.
_MAX_CHUNK_TIMESTEPS = 2**16


class CompiledEnvDriver:
    """Steps wrapped environments in compiled code, and then copies the resulting state to their Python wrappers."""

    def __init__(self, policy: Policy, step: VecStepData, example_dynamics: Dynamics):
        n_envs, codec, (component,) = len(step.obs), policy.actions, policy.observations.components
        low, high = policy.observations.get_bounds()
        columns = slice(None if policy.observations.is_discrete else 0)
        #: The maximum number of vector steps in one call of ``run_steps``.
        self.max_steps = max(_MAX_CHUNK_TIMESTEPS // n_envs, 1)
        self.backend = CompiledEnvBackend(
            step.dtype,
            step=step,
            addresses=np.zeros(n_envs, np.int64),
            dynamics_prototype=example_dynamics,
            scaling_constants=codec.constants,
            rounds_actions=codec.rounds,
            is_float32=codec.space.dtype == np.float32,
            actions=np.zeros(step.actions.shape),
            observation_offsets=(low if component.start is None else component.start.astype(np.float64))[columns],
            observation_sizes=(high + 1)[columns],
            histories=CompiledHistory(np.float64),
            **{name: np.zeros(n_envs, np.int64) for name in ("time_limits", "elapsed_steps", "episode_lengths")},
            episode_returns=np.zeros(n_envs),
            episode_log=np.empty((self.max_steps * n_envs, 4)),
            poll_interpreter=lambda: None,
        )

    def run_steps(self, wrapped_envs: list[WrappedCompiledEnv], function: Callable[..., Any], max_steps: int) -> None:
        """Call ``function(max_steps)``, which takes at most ``max_steps`` vector steps of ``backend``."""
        backend, dynamics = self.backend, [wrapped_env.env.compiled_dynamics() for wrapped_env in wrapped_envs]
        backend.addresses[:] = [env_dynamics.address for env_dynamics in dynamics]
        backend.time_limits[:] = [wrapped_env.get_step_limit() for wrapped_env in wrapped_envs]
        backend.elapsed_steps[:] = [wrapped_env.get_elapsed_steps() for wrapped_env in wrapped_envs]
        backend.episode_returns[:], backend.episode_lengths[:] = zip(
            *(wrapped_env.get_episode_progress() for wrapped_env in wrapped_envs), strict=True
        )
        backend.step_count = backend.episode_count = 0
        history_wrappers = [wrapped_env.history for wrapped_env in wrapped_envs if wrapped_env.history]
        backend.has_history = bool(history_wrappers)
        if history_wrappers:
            backend.histories.load_from_wrappers(history_wrappers)
        self._start_time = time.time()
        try:
            dynamics[0].call_compiled(function, max_steps)
        finally:
            self._elapsed_seconds = time.time() - self._start_time
            self._sync_wrappers(wrapped_envs, dynamics)
            if history_wrappers:
                backend.histories.store_to_wrappers(history_wrappers)

    def _interpolate_end_times(self, step_indices: np.ndarray) -> np.ndarray:
        """Convert step indices of the latest run to ``time.time()`` values, assuming a constant step rate."""
        return self._start_time + self._elapsed_seconds * step_indices / self.backend.step_count

    def _sync_wrappers(self, wrapped_envs: list[WrappedCompiledEnv], dynamics: list[Dynamics]) -> None:
        backend, log = self.backend, self.get_episode_log()
        episode_progress = (
            backend.elapsed_steps.tolist(),
            backend.episode_returns.tolist(),
            backend.episode_lengths.tolist(),
        )
        for wrapped_env, env_dynamics, *episode in zip(wrapped_envs, dynamics, *episode_progress, strict=True):
            wrapped_env.env.state = env_dynamics.copy_state()
            wrapped_env.sync_state(backend.step_count, *episode)
        log = log[np.argsort(log[:, 0], kind="stable")]
        for env_log in np.split(log, np.flatnonzero(np.diff(log[:, 0])) + 1) if len(log) else ():
            lengths = env_log[:, 2].astype(int).tolist()
            wrapped_envs[int(env_log[0, 0])].add_episodes(
                env_log[:, 1].tolist(), lengths, self._interpolate_end_times(env_log[:, 3])
            )

    def get_episode_log(self) -> np.ndarray:
        """Return the latest run's episodes, shape (n_episodes, 4): environment index, return, length, end step."""
        return self.backend.episode_log[: self.backend.episode_count]

    def create_episode_infos(self, wrapped_envs: list[WrappedCompiledEnv], max_count: int) -> list[dict[str, Any]]:
        """Return the infos that ``Monitor`` would report for the last ``max_count`` episodes of the latest run."""
        log = self.get_episode_log()[-max_count:]
        rows = zip(log.tolist(), self._interpolate_end_times(log[:, 3]).tolist(), strict=True)
        infos = []
        for (env_index, episode_return, length, _), end_time in rows:
            if monitors := wrapped_envs[int(env_index)].monitors:
                seconds = end_time - monitors[0].t_start
                infos.append({"episode": create_episode_info(episode_return, int(length), seconds)})
        return infos
