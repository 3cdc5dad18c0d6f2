"""The outer training loop of ``learn``: callbacks, logs and diagnostics, between calls of the compiled step loop."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from sb3_pg.blas_threads import limit_blas_threads
from sb3_pg.checks import DivergenceError, warn_caller
from sb3_pg.collection.replay_collector import ReplayCollector
from sb3_pg.collection.step_data import NonFiniteValueError
from sb3_pg.loop import callbacks
from sb3_pg.loop.diagnostics import LearningWarning, TrainingDiagnostics
from sb3_pg.loop.env_stepper import EnvStepper
from sb3_pg.loop.interrupts import DeferredInterrupt
from sb3_pg.loop.replay.connection import sync_replay_buffer

#: The unit of ``log_interval``, in steps. SB3 counts updates, but an update here may be one step or many episodes.
LOG_INTERVAL_STEPS = 1000


class TrainingRunner:
    """Runs one call of ``learn``, and keeps the model's counters up to date.

    :param model: A ``PolicyGradient`` after ``_setup_learn``.
    :param envs_were_reset: Whether ``_setup_learn`` reset the environments.
    :param log_interval: Thousands of steps between logs, or None for no logs.
    """

    def __init__(self, model: Any, envs_were_reset: bool, log_interval: int | None):
        self.model, self.envs_were_reset, self.log_interval = model, envs_were_reset, log_interval
        with self._report_divergence():
            self.stepper = self._create_stepper(envs_were_reset)
        self.diagnostics = model._diagnostics or TrainingDiagnostics(self.stepper.collector.actor_step_count)
        model._diagnostics = self.diagnostics

    def run_training(self, callback: BaseCallback, callback_locals: dict[str, Any]) -> None:
        """Train until ``model._total_timesteps``, or until a callback or Ctrl-C stops training."""
        model = self.model
        initial_updates, initial_timesteps = model._n_updates, model.num_timesteps
        with self._report_divergence():
            callback_locals = callback_locals | dict(
                callback=callback, env=model.env, rollout_buffer=model.rollout_buffer
            )
            callback.on_training_start(callback_locals, globals())
            if model.verbose >= 1:
                print(self.stepper.describe_backend(records_locals=not callbacks.can_skip_steps(callback)))
            with limit_blas_threads(), DeferredInterrupt() as interrupt:
                is_complete = self._run_steps(callback, interrupt)
        callback.on_training_end()
        callback_locals.pop("callback", None)  # It is a reference cycle, which would delay freeing a deleted model.
        if is_complete and model.num_timesteps > initial_timesteps and model._n_updates == initial_updates:
            self._warn_about_no_update(model.num_timesteps - initial_timesteps)

    def _run_steps(self, callback: BaseCallback, interrupt: DeferredInterrupt) -> bool:
        """Alternate between steps and callbacks. Return False if a callback stopped training."""
        model, diagnostics = self.model, self.diagnostics
        n_envs, total_timesteps = model.n_envs, model._total_timesteps
        has_no_output = type(model.logger) is Logger and not model.logger.output_formats
        log_period = sys.maxsize if has_no_output or not self.log_interval else self.log_interval * LOG_INTERVAL_STEPS
        last_log_step, starts_rollout, continue_training = model.num_timesteps, True, True
        while continue_training and model.num_timesteps < total_timesteps and not interrupt.is_pending:
            idle_steps = callbacks.count_idle_steps(callback, n_envs)
            if starts_rollout and not idle_steps:
                callback.on_rollout_start()
            stepper = self._refresh_stepper()
            interrupt.on_interrupt = stepper.request_stop
            if idle_steps:
                next_log_step = (last_log_step // log_period + 1) * log_period
                steps_to_check = max(diagnostics.next_check_step - stepper.collector.actor_step_count, 1)
                step_limit = min(min(total_timesteps, next_log_step) - model.num_timesteps, steps_to_check)
                step_count, episode_count = self._collect_steps(int(min(idle_steps, math.ceil(step_limit / n_envs))))
                callbacks.skip_steps(callback, step_count, n_envs, episode_count)
            else:
                continue_training = self._run_callback_step(callback)
            starts_rollout = stepper.loop.has_updated
            self._run_diagnostics(is_last_step=model.num_timesteps >= total_timesteps)
            if model.num_timesteps // log_period > last_log_step // log_period:
                last_log_step = model.num_timesteps
                model.dump_logs()
        if self.log_interval is not None and model.num_timesteps > last_log_step:
            model.dump_logs()
        return continue_training

    def _run_callback_step(self, callback: BaseCallback) -> bool:
        """Take one step and pass it to the callback. Return whether training continues."""
        acting_inputs = {name: getattr(self.model, name) for name in ("_last_obs", "_last_episode_starts")}
        self._collect_steps(1, records_locals=True)
        step_locals = self.stepper.get_step_locals()
        callback.update_locals({**step_locals, "clipped_actions": step_locals["actions"]})
        with self._expose_acting_inputs(acting_inputs):
            continue_training = bool(callback.on_step())
        if self.stepper.loop.has_updated:
            callback.on_rollout_end()
        return continue_training

    @contextmanager
    def _expose_acting_inputs(self, acting_inputs: dict[str, Any]) -> Iterator[None]:
        """Set the model's ``_last_obs`` and ``_last_episode_starts`` to those for which the last action was chosen.

        SB3 updates them after ``on_step``. A model that the callback saves or copies gets the next step's values.
        """
        attributes = vars(self.model)
        attributes.update(acting_inputs, _next_inputs={name: attributes[name] for name in acting_inputs})
        try:
            yield
        finally:
            attributes.update(attributes.pop("_next_inputs"))

    def _collect_steps(self, max_steps: int, records_locals: bool = False) -> tuple[int, int]:
        """Take and learn from at most ``max_steps`` vector steps. Return their number, and that of ended episodes."""
        model, stepper = self.model, self.stepper
        collector, initial_timesteps = stepper.collector, model.num_timesteps
        step, replay_collector = collector.step, collector if isinstance(collector, ReplayCollector) else None
        with sync_replay_buffer(model, stepper) if replay_collector else nullcontext():
            step.num_timesteps, step.episode_count, stepper.loop.update_count = initial_timesteps, 0, 0
            model._last_obs = None  # After an exception, the next call of learn must reset the environments.
            try:
                stepper.take_steps(max_steps, records_locals)
            finally:
                model.num_timesteps, model._current_progress_remaining = step.num_timesteps, step.progress_remaining
                model._episode_num += step.episode_count
                model._n_updates += (replay_collector or stepper.loop).update_count
        model._last_obs, model._last_episode_starts = stepper.get_last_obs(), step.episode_starts.copy()
        return (step.num_timesteps - initial_timesteps) // model.n_envs, step.episode_count

    def _create_stepper(self, envs_were_reset: bool) -> EnvStepper:
        model = self.model
        collector = model.collector
        is_trained = isinstance(collector, ReplayCollector) and collector.has_trained_actor
        if is_trained and collector.actor_step_count and not model.replay_buffer.size():
            collector.start_actor_warmup()  # A critic that is fitted to a few recent episodes would mislead the actor.
        arguments = model._total_timesteps, model._update_info_buffer, model._stats_window_size
        stepper = EnvStepper(collector, model.env, model.policy, *arguments)
        stepper.set_observations(model._last_obs, envs_were_reset or model._last_episode_starts)
        if envs_were_reset:
            collector.reset_episodes()
        return stepper

    def _refresh_stepper(self) -> EnvStepper:
        """Return the stepper. It is rebuilt if a callback made a change that replaced the collector."""
        if self.model.env is not self.stepper.env:
            raise ValueError(
                "A callback replaced model.env during learn. Stop training, call set_env, and call learn again."
            )
        if self.model.collector is not self.stepper.collector:
            self.stepper = self._create_stepper(envs_were_reset=False)
        return self.stepper

    def _run_diagnostics(self, is_last_step: bool) -> None:
        model, collector = self.model, self.stepper.collector
        if self.diagnostics.is_check_due(collector.actor_step_count, is_last_step):
            for message in self.diagnostics.run_checks(collector, [info["r"] for info in model.ep_info_buffer or ()]):
                warn_caller(f"{type(model).__name__}, at step {model.num_timesteps:,}: {message}", LearningWarning)

    def _warn_about_no_update(self, step_count: int) -> None:
        """Warn unless the missing update is expected, as when training continues in short calls."""
        model = self.model
        is_unexpected = self.envs_were_reset or not model._n_updates or model.collector.is_refilling()
        if is_unexpected and not model.rule.actor.held and getattr(model, "gradient_steps", 1):
            warn_caller(
                f"{type(model).__name__} has made no update in these {step_count:,} steps: it waits for "
                f"{model.collector.describe_pending_update()} Increase total_timesteps, or continue with "
                "reset_num_timesteps=False."
            )

    @contextmanager
    def _report_divergence(self) -> Iterator[None]:
        """Add the algorithm and the step to an error about a non-finite value."""
        try:
            yield
        except (DivergenceError, NonFiniteValueError) as error:
            model = self.model
            model._last_obs = None
            raise DivergenceError(f"{type(model).__name__} stopped at step {model.num_timesteps}: {error}") from None
