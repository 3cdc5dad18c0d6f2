"""The collectors for rules that update from a fixed number of steps."""

from functools import partial
from typing import Any, ClassVar

from sb3_pg.collection.batch_collector import BatchCollector
from sb3_pg.collection.collector import ACTOR_WARMUP_STEPS, Collector
from sb3_pg.collection.policy_interface import PolicyInterface
from sb3_pg.jit import Callback, Floats, kernel
from sb3_pg.limits import check_bytes
from sb3_pg.rules.base import BaseRule, RolloutRule


class _FixedSizeCollector(BatchCollector):
    """The base class of the collectors that update after ``n_steps`` of each environment."""

    rollout_size: int
    persistent_fields: ClassVar[tuple[str, ...]] = (*Collector.persistent_fields, "batch")

    def create_rollout_fields(
        self, rule_class: type[BaseRule], policy: PolicyInterface, settings: Any, n_envs: int, rng: Any
    ) -> dict[str, Any]:
        """Return the fields of this base class."""
        fields = self.create_batch_fields(
            self.create_common_fields(rule_class, policy, settings, n_envs, rng), policy, bootstraps=True
        )
        rollout_size, advice = settings.n_steps * n_envs, "Use a smaller n_steps."
        fields["batch"].check_capacity(rollout_size, advice)
        check_bytes(rollout_size * policy.input_bytes(), f"The features of a batch of {rollout_size:,} steps", advice)
        return {**fields, "rule": rule_class(self.context), "rollout_size": rollout_size}

    def add_step(self) -> None:
        self.batch_writer.add_step(self.sampler.log_b)

    def apply_rule(self) -> None:
        raise NotImplementedError

    @kernel
    def process_step(self) -> bool:
        self.add_step()
        if self.batch.count < self.rollout_size or self.batch.closed:
            return False
        needs_statistics_update = self.batch_writer.close_batch()
        self.schedules.set_progress(self.step.progress_remaining)
        self.apply_rule()
        if needs_statistics_update:
            self.batch_writer.update_statistics()
        return True

    def describe_pending_update(self) -> str:
        return f"a batch of {self.rollout_size:,} steps, of which {self.batch.count:,} are collected."


class RolloutCollector(_FixedSizeCollector):
    """Collects the steps in compiled code, then calls a ``BatchRule`` in Python."""

    run_update: Callback

    def __init__(self, *arguments: Any):
        fields = self.create_rollout_fields(*arguments)
        rule = fields["rule"]
        super().__init__(rule.dtype, **fields, run_update=partial(rule.run_update, fields["batch"]))

    def apply_rule(self) -> None:
        self.run_update()


class CompiledRolloutCollector(_FixedSizeCollector):
    """Runs a ``RolloutRule``. A rollout may be too short to contain a return, so this tracks the return scale."""

    rule: RolloutRule
    running_return: Floats
    persistent_fields = (*_FixedSizeCollector.persistent_fields, "running_return")

    def __init__(self, *arguments: Any):
        fields = self.create_rollout_fields(*arguments)
        super().__init__(fields["rule"].dtype, **fields, running_return=self.context.allocate_episode_variable(0.0))

    def start_actor_warmup(self) -> None:
        self.actor_warmup_end_step = self.actor_step_count + ACTOR_WARMUP_STEPS

    def add_step(self) -> None:
        step = self.step
        self.batch_writer.add_step(self.sampler.log_b)
        if self.config.normalize_reward:
            self.return_scale.add_rewards(step.rewards, 0.0, step.valid_mask, self.config.gamma, self.running_return)
        if step.any_done:
            self.episode_variables.reset_finished(step.dones)

    def apply_rule(self) -> None:
        self.rule.run_update(self.batch)
