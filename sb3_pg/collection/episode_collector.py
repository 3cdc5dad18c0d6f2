"""The collector for rules that update from complete episodes."""

import math
from typing import Any

import numpy as np

from sb3_pg.collection.batch_collector import BatchCollector
from sb3_pg.collection.behavior_policy import compute_effective_sample_size
from sb3_pg.collection.collector import Collector
from sb3_pg.collection.policy_interface import PolicyInterface
from sb3_pg.estimators.batch_functions import BatchPolicy
from sb3_pg.estimators.episodes import write_ratios
from sb3_pg.jit import Callback, Floats, Indices, function, kernel, mark_allocating
from sb3_pg.limits import MAX_EPISODE_STEPS
from sb3_pg.rules.base import EpisodeRule
from sb3_pg.rules.fields import batch_policy

ENDLESS_EPISODE_ADVICE = "If episodes do not end, add a TimeLimit or use ActorCritic."


def _raise_episode_too_long() -> None:
    raise ValueError(f"An episode exceeded REINFORCE's limit of {MAX_EPISODE_STEPS:,} steps. {ENDLESS_EPISODE_ADVICE}")


@function
def _accumulate_episode_ratios(ratios: Floats, ends: np.ndarray, moments: Floats) -> None:
    """Decay ``moments``, then add the count, the sum and the sum of squares of the ratios at the episodes' ends."""
    for power in range(3):
        moments[power] *= 0.99
        for row in range(len(ends)):
            moments[power] += ratios[row] ** power if ends[row] else 0.0


class EpisodeCollector(BatchCollector):
    """Collects whole episodes, up to a quota for each environment. Steps beyond the quota are discarded."""

    rule: EpisodeRule
    pi: BatchPolicy
    episode_counts: Indices
    ratio_moments: Floats
    #: Whether the environments may be reset in mid-episode. If not, such an episode runs to its end and is discarded.
    can_reset: bool
    max_episode_steps: int
    raise_episode_too_long: Callback
    persistent_fields = (*Collector.persistent_fields, "batch", "batch_writer", "episode_counts", "ratio_moments")

    def __init__(self, rule_class: type[EpisodeRule], policy: PolicyInterface, settings: Any, n_envs: int, rng: Any):
        fields = self.create_batch_fields(
            self.create_common_fields(rule_class, policy, settings, n_envs, rng), policy, bootstraps=False
        )
        rule = rule_class(self.context)
        pi = self.context.built_fields.get("pi")
        super().__init__(
            rule.dtype,
            **fields,
            rule=rule,
            pi=pi if isinstance(pi, BatchPolicy) else batch_policy().build(self.context, "pi"),
            episode_counts=fields["batch_writer"].episode_counts,
            ratio_moments=np.zeros(3),
            can_reset=True,
            raise_episode_too_long=_raise_episode_too_long,
        )

    def apply_settings(self, settings: Any) -> None:
        super().apply_settings(settings)
        batch_writer, self.n_episodes = self.batch_writer, settings.n_episodes
        batch_writer.next_episode_quota = math.ceil(settings.n_episodes / len(self.step.obs))
        if not batch_writer.episode_quota or self.batch.closed or not self.batch.count:
            batch_writer.episode_quota = batch_writer.next_episode_quota

    def reset_episodes(self) -> None:
        super().reset_episodes()
        self.episode_counts[:] = np.maximum(self.episode_counts, 0)
        self.batch_writer.episode_quota = self.batch_writer.next_episode_quota

    def invalidate_cached_inputs(self) -> None:
        self.max_episode_steps = MAX_EPISODE_STEPS

    @kernel
    @mark_allocating
    def process_step(self) -> bool:
        batch, batch_writer = self.batch, self.batch_writer
        batch_writer.max_episode_length = 0
        is_complete = batch_writer.add_step(self.sampler.log_b)
        if batch_writer.max_episode_length > self.max_episode_steps:
            self.raise_episode_too_long()
        if not is_complete:
            return False
        needs_statistics_update = batch_writer.close_batch()
        if self.sampler.off_policy:
            write_ratios(self.pi.compute_log_probs(), batch.log_probs, batch.times, batch.ratios)
            _accumulate_episode_ratios(batch.ratios, batch.ends[: batch.count], self.ratio_moments)
        self.schedules.set_progress(self.step.progress_remaining)
        self.needs_reset = batch_writer.start_next_batch(self.can_reset)
        self.rule.run_update(batch)
        if needs_statistics_update:
            batch_writer.update_statistics()
        return True

    def describe_pending_update(self) -> str:
        return f"{self.n_episodes} whole episodes, and a reset discards the unfinished ones. {ENDLESS_EPISODE_ADVICE}"

    def collect_metrics(self) -> dict[str, Any]:
        off_policy_metrics = (
            {"effective_sample_size": compute_effective_sample_size(*self.ratio_moments)}
            if self.ratio_moments[0]
            else {}
        )
        return {**super().collect_metrics(), **off_policy_metrics}
