"""Connects a collector to the environments for one call of ``learn``."""

from collections.abc import Callable
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.collection.collector import Collector
from sb3_pg.collection.episode_collector import EpisodeCollector
from sb3_pg.collection.step_loop import StepLoop
from sb3_pg.loop.compiled_envs import CompiledEnvDriver
from sb3_pg.loop.compiled_wrappers import NotCompilableError, WrappedCompiledEnv, unwrap_compiled_envs
from sb3_pg.loop.env_drivers import DirectDriver, VecEnvDriver, allows_early_resets
from sb3_pg.policies import Policy


class EnvStepper:
    """Steps the environments in compiled code if possible, and otherwise through Python, with identical results.

    :param log_episodes: Called with the infos and the dones of each step in which an episode ends.
    :param stats_window_size: The number of recent episodes that ``log_episodes`` retains.
    """

    def __init__(
        self,
        collector: Collector,
        env: VecEnv,
        policy: Policy,
        total_timesteps: float,
        log_episodes: Callable[..., None],
        stats_window_size: int,
    ):
        self.collector, self.env, self.policy, self.stats_window_size = collector, env, policy, stats_window_size
        driver_class = DirectDriver if DirectDriver.supports_env(env) else VecEnvDriver
        self.driver = driver_class(env, policy, collector.step, log_episodes)
        self._python_backend = self.driver.create_backend()
        self._compiled_driver: CompiledEnvDriver | None = None
        self.loop = StepLoop(collector, self._python_backend, total_timesteps)
        self._device_approximators = [
            approximator for approximator in collector.runtime.approximators if not approximator.on_host
        ]
        if isinstance(collector, EpisodeCollector):
            collector.can_reset = env.num_envs == 1 or allows_early_resets(env)

    def _unwrap_envs(self) -> list[WrappedCompiledEnv]:
        """Unwrap the sub-environments. Raise ``NotCompilableError`` if they cannot be stepped in compiled code now."""
        wrapped_envs, env = unwrap_compiled_envs(self.env), self.env
        if self.collector.needs_infos:
            raise NotCompilableError("the replay buffer's add method receives its infos")
        if not all(wrapped_env.is_ready() for wrapped_env in wrapped_envs):
            raise NotCompilableError("it has not been reset")
        may_reset_envs = isinstance(self.collector, EpisodeCollector) and env.num_envs > 1
        if may_reset_envs and (any(env._options) or any(seed is not None for seed in env._seeds)):
            raise NotCompilableError("a seed or options are pending for its next reset")
        return wrapped_envs

    def describe_backend(self, records_locals: bool) -> str:
        """Return a message that says how the environments will be stepped, and why.

        :param records_locals: Whether a callback must be called at every step.
        """
        try:
            self._unwrap_envs()
        except NotCompilableError as reason:
            return f"Stepping the environment through Python, since {reason}"
        if records_locals:
            return "Stepping the environment through Python, since a callback runs at every step"
        if not self.loop.is_native:
            return "Stepping the compiled environment from Python, since a network, optimizer or rule is not compiled"
        return "Stepping the environment in the compiled loop"

    def set_observations(self, observations: Any, episode_starts: Any) -> None:
        """Set the observations and the episode start flags of the next step."""
        self.collector.step.prepare_next_step()  # An exception may have interrupted the previous step.
        self.driver.set_observations(observations, episode_starts)

    def take_steps(self, max_steps: int, records_locals: bool) -> None:
        """Take at most ``max_steps`` vector steps. With ``records_locals``, record the last for ``get_step_locals``."""
        for approximator in self._device_approximators:  # A callback may have changed the weights on their device.
            approximator.get_weights()
        self.collector.invalidate_cached_inputs()
        try:  # A callback may have changed a wrapper since the previous call.
            wrapped_envs = [] if records_locals else self._unwrap_envs()
        except NotCompilableError:
            wrapped_envs = []
        if wrapped_envs:
            self._take_compiled_steps(wrapped_envs, max_steps)
        else:
            if self.loop.environment is not self._python_backend:
                self.loop.environment = self._python_backend
            self.driver.records_locals = records_locals or self.collector.needs_infos
            self.driver.run_steps(self.loop, max_steps)

    def _take_compiled_steps(self, wrapped_envs: list[WrappedCompiledEnv], max_steps: int) -> None:
        compiled_driver = self._compiled_driver = self._compiled_driver or CompiledEnvDriver(
            self.policy, self.collector.step, wrapped_envs[0].env.compiled_dynamics()
        )
        self.loop.environment = compiled_driver.backend
        compiled_driver.run_steps(wrapped_envs, self.loop.run, min(max_steps, compiled_driver.max_steps))
        self.driver.log_episodes(compiled_driver.create_episode_infos(wrapped_envs, self.stats_window_size), None)
        self.driver.set_observations(
            self.policy.observations.unflatten(self.collector.step.obs), self.collector.step.episode_starts
        )

    def request_stop(self) -> None:
        """Make ``take_steps`` return after the current step."""
        self.loop.stop_requested = True

    def get_step_locals(self) -> dict[str, Any]:
        return self.driver.step_locals

    def get_last_obs(self) -> Any:
        return self.driver.get_last_obs()
