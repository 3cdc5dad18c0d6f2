"""The base class of the collectors, which connect environment steps to a rule. Each kind of rule has one.

A collector encodes observations, selects actions, updates the running statistics and scales rewards, so a rule contains
only its equations.
"""

import math
from typing import Any, ClassVar

import numpy as np

from sb3_pg.approximators.gradients import Gradient
from sb3_pg.collection.action_sampler import ActionSampler
from sb3_pg.collection.policy_interface import PolicyInterface
from sb3_pg.collection.reward_clipping import RewardClipper
from sb3_pg.collection.step_data import VecStepData
from sb3_pg.distributions.random import RandomGenerator
from sb3_pg.estimators.observation_statistics import ObservationStatistics
from sb3_pg.estimators.returns import ReturnScale
from sb3_pg.estimators.transition import Transition
from sb3_pg.features.encoding import ActorCriticEncoding
from sb3_pg.jit import BoolVector, Floats, Record, Table, kernel
from sb3_pg.rules.base import BaseRule
from sb3_pg.rules.fields import RuleBuildContext
from sb3_pg.settings.values import HyperparameterValues, ScheduleEvaluator, get_values_class

#: The timesteps over which a pretrained actor's learning rate rises from 0, while its new critic is trained.
ACTOR_WARMUP_STEPS = 20_000


class EpisodeVariables(Record):
    """Variables that are reset at the end of an episode. ``values`` has shape (variables, n_envs)."""

    supports_any_dtype = True
    values: Table
    initial_values: Floats
    variable_count: int

    def allocate(self, initial_value: float) -> np.ndarray:
        """Allocate a variable, and return a view of its values, of shape (n_envs,)."""
        self.values[self.variable_count] = self.initial_values[self.variable_count] = initial_value
        self.variable_count += 1
        return self.values[self.variable_count - 1]

    @kernel
    def reset_finished(self, dones: BoolVector) -> None:
        """Restore the initial values for each environment whose entry of ``dones`` is set."""
        for i in range(len(dones)):
            for row in range(self.variable_count if dones[i] else 0):
                self.values[row, i] = self.initial_values[row]


class Collector(Record):
    """Selects actions for a ``StepLoop``, and passes the completed steps to a rule."""

    step: VecStepData
    config: HyperparameterValues
    schedules: ScheduleEvaluator
    reward_clipper: RewardClipper
    sampler: ActionSampler
    encodings: ActorCriticEncoding
    statistics: ObservationStatistics
    return_scale: ReturnScale
    episode_variables: EpisodeVariables
    #: Set after an update if every environment must start a new episode.
    needs_reset: bool
    rule: BaseRule
    #: The timesteps during which the actor was not frozen, over all calls of ``learn``.
    actor_step_count: int
    #: The ``actor_step_count`` at which a pretrained actor reaches its full learning rate, or 0 if there is no warm-up.
    actor_warmup_end_step: int
    persistent_fields: ClassVar[tuple[str, ...]] = (
        "rule",
        "statistics",
        "reward_clipper",
        "actor_step_count",
        "actor_warmup_end_step",
    )

    def create_common_fields(
        self, rule_class: type[BaseRule], policy: PolicyInterface, settings: Any, n_envs: int, rng: Any
    ) -> dict[str, Any]:
        """Return the fields that all collectors share, except ``rule``, and create the ``context`` that builds it."""
        runtime, codec, dtype = policy.runtime(), policy.actions, policy.runtime().dtype
        step = VecStepData(n_envs, policy.observations.width, codec.width, codec.mask_size, dtype)
        generator = RandomGenerator(dtype, rng=rng)
        config, max_variable_count = get_values_class(rule_class.settings_class)(dtype), len(rule_class.fields) + 2
        episode_variables = EpisodeVariables(
            dtype, values=np.zeros((max_variable_count, n_envs)), initial_values=np.zeros(max_variable_count)
        )
        self.context = RuleBuildContext(runtime, settings, config, n_envs, generator, episode_variables.allocate)
        self.runtime, self.codec = runtime, codec
        return {
            "step": step,
            "config": config,
            "schedules": ScheduleEvaluator(config, rule_class.find_referenced_names()),
            "reward_clipper": RewardClipper(step),
            "sampler": ActionSampler(policy, step, generator, getattr(settings, "behavior_policy", None)),
            "encodings": runtime.encodings,
            "statistics": runtime.statistics,
            "return_scale": runtime.return_scale,
            "episode_variables": episode_variables,
        }

    @property
    def needs_infos(self) -> bool:
        """Whether ``process_step`` reads the ``info`` dicts of each step, which only a Python environment returns."""
        return False

    def apply_settings(self, settings: Any) -> None:
        """Apply the settings that do not require the collector to be rebuilt."""
        self.schedules.apply_settings(settings)

    def reset_episodes(self) -> None:
        """Discard the state of unfinished episodes. Called after the environments were reset to ``step.obs``."""
        self.episode_variables.reset_finished(np.ones(len(self.step.obs), bool))
        self.statistics.update_ranges(self.step.obs)

    def invalidate_cached_inputs(self) -> None:
        """Discard cached values. Called after Python code, which may have changed the statistics, has run."""

    @kernel
    def select_actions(self) -> None:
        """Write the actions for ``step.obs``."""
        self.encodings.actor.encode(self.step.obs, self.sampler.x)
        self.sampler.select_actions()

    @kernel
    def process_step(self) -> bool:
        """Process the completed step, and return whether it triggered an update."""
        raise NotImplementedError

    def start_actor_warmup(self) -> None:
        """Ramp the actor's learning rate from 0 over ``ACTOR_WARMUP_STEPS`` timesteps.

        Called when the actor is pretrained and the critic is not. Only the online and replay collectors need it.
        """

    def update_lr_decay(self) -> None:
        """Count one step, and update the actor's ``pace`` and DPG's ``noise_scale`` from ``settling_steps``."""
        actor = self.rule.actor
        actor.pace = (
            1 / math.sqrt(1 + self.actor_step_count / self.config.settling_steps) if self.config.settling_steps else 1.0
        )
        self.sampler.distribution.noise_scale = actor.pace
        if self.actor_step_count < self.actor_warmup_end_step:
            actor.pace *= (1 - (self.actor_warmup_end_step - self.actor_step_count) / ACTOR_WARMUP_STEPS) ** 2
        if not actor.held:
            self.actor_step_count += len(self.step.dones)

    def describe_pending_update(self) -> str:
        """Return a description of the data that the next update requires, for a warning."""
        return "a step"

    def is_refilling(self) -> bool:
        """Return whether updates are suspended because data that was collected earlier has been discarded."""
        return False

    def get_explained_variance(self) -> float:
        """Return the fraction of the targets' variance that the critic recently explained, or NaN if it is unknown."""
        return self.rule.figures().get("explained_variance", math.nan)

    def collect_metrics(self) -> dict[str, Any]:
        """Return the metrics that are logged under ``train/``."""
        step_norms = {name: learner.length for name, learner in self.rule.get_learners().items()}
        auxiliary_names = [name for name in step_norms if name not in ("actor", "critic")]
        if auxiliary_names:
            step_norms["auxiliary"] = step_norms.pop(auxiliary_names[0])
        step_metrics = {f"{name}_step": norm for name, norm in step_norms.items()}
        return {**self.sampler.collect_metrics(), **step_metrics, **self.rule.figures()}


def create_transition(runtime: Any, valid_mask: np.ndarray, action_width: int, **overrides: Any) -> Transition:
    """Return a transition of ``len(valid_mask)`` samples, allocating each field that is not in ``overrides``."""
    sample_count, dtype = len(valid_mask), runtime.dtype
    fields: dict[str, Any] = {
        name: np.zeros((sample_count, runtime.encode_critic.size), dtype) for name in ("x", "next_x")
    }
    fields.update(
        {name: np.zeros((sample_count, runtime.encode_actor.size), dtype) for name in ("actor_x", "next_actor_x")}
    )
    fields.update({name: np.zeros(sample_count) for name in ("reward", "value", "next_value")})
    fields.update({name: np.ones(sample_count) for name in ("continues", "discount", "ratio")})
    for name in ("value_gradient", "next_value_gradient"):
        fields[name] = Gradient(runtime.critic.create_tape(sample_count), np.ones((sample_count, 1), dtype), valid_mask)
    fields.update(
        action=np.zeros((sample_count, action_width)),
        distribution=runtime.distribution,
        unit=1.0,
        counted=valid_mask,
        sums=np.zeros(5),
    )
    return Transition(dtype, **{**fields, **overrides})
