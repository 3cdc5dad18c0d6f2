"""The collector for rules that update at every step."""

from typing import Any

import numpy as np

from sb3_pg.approximators.gradients import Gradient
from sb3_pg.collection.behavior_policy import compute_effective_sample_size
from sb3_pg.collection.collector import ACTOR_WARMUP_STEPS, Collector, create_transition
from sb3_pg.collection.policy_interface import PolicyInterface
from sb3_pg.estimators.transition import Transition
from sb3_pg.jit import BoolVector, Floats, copy, function, kernel
from sb3_pg.rules import Rule


@function
def _write_rewards_and_continues(
    rewards: Floats, unit: float, terminated: BoolVector, scaled_rewards: Floats, continues: Floats
) -> None:
    """Write ``rewards`` / ``unit`` to ``scaled_rewards``, and 1 − ``terminated`` to ``continues``."""
    for i in range(len(rewards)):
        scaled_rewards[i], continues[i] = rewards[i] / unit, not terminated[i]


@function
def _scale_masked(values: Floats, mask: Floats, factor: float) -> None:
    """Multiply ``values`` by ``factor`` in place, and set them to 0 where ``mask`` is 0."""
    for i in range(len(values)):
        values[i] = values[i] * factor if mask[i] else 0.0


class OnlineCollector(Collector):
    """Builds a ``Transition`` from each step, and runs the rule's update on it."""

    rule: Rule
    transition: Transition
    entropy_gradient: Gradient
    #: Whether the rule has a state-value critic, which the collector then evaluates.
    has_value_critic: bool
    #: Whether ``transition`` already holds the encoding of ``step.obs``, from the previous step.
    is_obs_encoded: bool
    discount: Floats
    running_return: Floats
    persistent_fields = (*Collector.persistent_fields, "discount", "running_return")

    def __init__(self, rule_class: type[Rule], policy: PolicyInterface, settings: Any, n_envs: int, rng: Any):
        fields = self.create_common_fields(rule_class, policy, settings, n_envs, rng)
        step, sampler, discount = fields["step"], fields["sampler"], self.context.allocate_episode_variable(1.0)
        action_fields = {"actor_x": sampler.x, "action": step.actions, "score": sampler.score, "ratio": sampler.ratios}
        self.context.step_transition = create_transition(
            self.runtime, step.valid_mask, self.codec.width, discount=discount, **action_fields
        )
        super().__init__(
            step.dtype,
            **fields,
            rule=rule_class(self.context),
            transition=self.context.transition,
            entropy_gradient=Gradient(sampler.score.tape, np.zeros_like(sampler.score.c), step.valid_mask),
            has_value_critic="critic" in rule_class.fields and not policy.critic_reads_action,
            discount=discount,
            running_return=self.context.allocate_episode_variable(0.0),
        )

    def apply_settings(self, settings: Any) -> None:
        super().apply_settings(settings)
        if not self.config.discount_updates:
            self.discount[:] = 1

    def start_actor_warmup(self) -> None:
        self.actor_warmup_end_step = self.actor_step_count + ACTOR_WARMUP_STEPS

    def reset_episodes(self) -> None:
        super().reset_episodes()
        self.statistics.update_moments(self.step.obs)

    def invalidate_cached_inputs(self) -> None:
        self.is_obs_encoded = False

    @kernel
    def select_actions(self) -> None:
        if not self.is_obs_encoded:
            self.encodings.encode(self.step.obs, self.transition.actor_x, self.transition.x)
        self.sampler.select_actions()

    @kernel
    def process_step(self) -> bool:
        step, transition, config = self.step, self.transition, self.config
        self.schedules.set_progress(step.progress_remaining)
        self.statistics.update_moments(step.post_reset_obs)
        self.encodings.encode(step.next_obs, transition.next_actor_x, transition.next_x)
        if config.normalize_reward:
            self.return_scale.add_rewards(
                step.rewards, self.rule.reward_offset(), step.valid_mask, config.gamma, self.running_return
            )
        transition.unit = self.return_scale.get_unit()
        _write_rewards_and_continues(
            step.rewards, transition.unit, step.terminated, transition.reward, transition.continues
        )
        if self.has_value_critic:
            transition.value_gradient.evaluate(transition.x, transition.value)
            transition.next_value_gradient.evaluate(transition.next_x, transition.next_value)
            _scale_masked(transition.next_value, transition.continues, 1.0)
        if config.ent_coef:
            self.sampler.distribution.write_entropy_gradient(transition.score.tape.outputs, self.entropy_gradient.c)
            self.rule.actor.add_sum(
                self.entropy_gradient, transition.discount, config.ent_coef / len(transition.discount)
            )

        self.rule.run_update(transition)

        if config.discount_updates:
            _scale_masked(transition.discount, transition.continues, config.gamma)
        self.is_obs_encoded = not step.any_done
        if step.any_done:
            self.episode_variables.reset_finished(step.dones)
        else:
            copy(transition.next_actor_x, transition.actor_x)
            copy(transition.next_x, transition.x)
        return True

    def get_explained_variance(self) -> float:
        return self.transition.explained_variance()

    def collect_metrics(self) -> dict[str, Any]:
        metrics, ratio_moments = (
            {**super().collect_metrics(), **self.transition.figures()},
            self.sampler.behavior.ratio_moments,
        )
        if ratio_moments[0]:
            metrics["effective_sample_size"] = compute_effective_sample_size(*ratio_moments)
            ratio_moments[:] = 0
        return metrics
