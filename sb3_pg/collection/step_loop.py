"""The training loop of all algorithms: select actions, step the environments, update."""

from functools import partial

from sb3_pg.collection.backends.base import EnvBackend
from sb3_pg.collection.collector import Collector
from sb3_pg.collection.step_data import VecStepData, raise_invalid_step
from sb3_pg.jit import Callback, Record, kernel


class StepLoop(Record):
    """Runs as compiled code if its collector is compiled, and then calls Python only for callbacks and environments."""

    collector: Collector
    environment: EnvBackend
    step: VecStepData
    #: The value of ``step.num_timesteps`` at which the run ends.
    total_timesteps: float
    update_count: int
    #: Whether the latest step completed an update.
    has_updated: bool
    #: Whether to stop after the step in progress.
    stop_requested: bool
    raise_invalid_step: Callback

    def __init__(self, collector: Collector, environment: EnvBackend, total_timesteps: float):
        step = collector.step
        super().__init__(
            step.dtype,
            collector=collector,
            environment=environment,
            step=step,
            total_timesteps=total_timesteps,
            raise_invalid_step=partial(raise_invalid_step, step),
        )

    @kernel
    def run(self, step_count: int) -> None:
        """Take ``step_count`` steps of every environment, or fewer if ``stop_requested`` is set."""
        collector, environment, step = self.collector, self.environment, self.step
        for _ in range(step_count):
            step.progress_remaining = 1 - step.num_timesteps / self.total_timesteps
            if step.uses_masks:
                environment.read_masks()
            collector.update_lr_decay()
            collector.select_actions()
            if collector.config.restraint:
                collector.rule.actor.pace *= collector.sampler.distribution.compute_rate_factor(
                    collector.sampler.score.tape.outputs
                )
            environment.step_envs()
            if not step.finalize_step():
                self.raise_invalid_step()
            if len(collector.statistics.columns):
                collector.statistics.update_ranges(step.post_reset_obs)
            if collector.config.normalize_reward:
                collector.reward_clipper.clip_rewards(collector.return_scale)
            self.has_updated = collector.process_step()
            self.update_count += self.has_updated
            step.prepare_next_step()
            if collector.needs_reset:
                collector.needs_reset = False
                environment.reset()
                collector.statistics.update_ranges(step.obs)
            if self.stop_requested:
                break
