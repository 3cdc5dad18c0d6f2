"""The options of ``ActorCritic``."""

import math
from dataclasses import dataclass
from typing import Any

from sb3_pg import checks
from sb3_pg.optimizers.step_rules import RMS_PROP_EPSILON, STEP_RULES
from sb3_pg.settings.options import Around, Between, Rate, Requirement, SameAs, changed, option, rate
from sb3_pg.settings.resolver import HyperparameterResolver
from sb3_pg.settings.shared import (
    RATE_RANGE,
    StochasticSettings,
    check_behavior,
    declare_restraint,
    declare_settling_steps,
)

#: The defaults of SB3's A2C.
_A2C_N_STEPS, _A2C_VF_COEF = 5, 0.5
_NEEDS_ROLLOUTS = Requirement(lambda settings: settings.n_steps, "n_steps")
_NEEDS_TRACES = Requirement(lambda settings: not settings.n_steps, "n_steps=None")


def _get_default_n_steps(resolver: HyperparameterResolver) -> int | None:
    """Return A2C's default if the rule or an argument needs rollouts, and otherwise None."""
    has_rollout_rule = getattr(resolver.custom_rule, "uses_rollouts", False)
    has_rollout_argument = "gae_lambda" in resolver.explicit_values or resolver.normalize_advantage
    return _A2C_N_STEPS if has_rollout_rule or has_rollout_argument or resolver.vf_coef != _A2C_VF_COEF else None


def _get_default_critic(resolver: HyperparameterResolver) -> str:
    return "gtd" if resolver.behavior_policy is not None else "compatible" if resolver.natural else "td"


def _supports_discount_updates(settings: Any) -> bool:
    return not (settings.average_reward or settings.critic == "gtd")


def _supports_intentional_steps(settings: Any) -> bool:
    return settings.critic == "td" and not (settings.average_reward or settings.n_steps)


def _get_default_step_rule(resolver: HyperparameterResolver) -> str:
    if resolver.use_rms_prop is not None or resolver.rms_prop_eps != RMS_PROP_EPSILON:
        return "adam" if resolver.use_rms_prop is False else "rmsprop"
    if resolver.textbook:
        return "sgd"
    if resolver.n_steps:
        return "bounded" if any(resolver.policy.linear.values()) else "adam"
    uses_networks = not (any(resolver.policy.linear.values()) or resolver.policy.uses_optimizer)
    is_untuned = resolver.custom_rule or resolver.policy.observations.is_image
    return "intentional" if uses_networks and _supports_intentional_steps(resolver) and not is_untuned else "bounded"


def _has_dense_linear_actor(resolver: HyperparameterResolver) -> bool:
    features = resolver.policy.actor_features
    return resolver.policy.linear["pi"] and not (features is not None and features.sparse)


def _get_default_restraint(resolver: HyperparameterResolver) -> float:
    if resolver.critic != "td":
        return 0.0
    return 0.5 if resolver.has_continuous_actions else 0.1 if _has_dense_linear_actor(resolver) else 0.05


def _compute_normalized_actor_rate(resolver: HyperparameterResolver) -> float:
    return resolver.compute_rate_per_feature(
        "pi", network=5e-4, dense=0.04 if resolver.has_continuous_actions else 0.06, sparse=0.15
    )


def _compute_rollout_factor(resolver: HyperparameterResolver) -> float:
    """Return the factor on a network's learning rate. A longer rollout has less noise, and means fewer updates."""
    return math.sqrt(min(max(resolver.n_envs * resolver.n_steps / _A2C_N_STEPS, 1), 9))


def _get_default_actor_rate(resolver: HyperparameterResolver) -> float:
    if resolver.step_rule == "intentional":  # Averaging over environments reduces the step's noise and norm.
        return 5e-4 * math.sqrt(min(resolver.n_envs, 16))
    if resolver.step_rule == "sgd":
        return 1e-3
    if resolver.natural:
        return 2e-3
    if resolver.n_steps and not resolver.policy.linear["pi"]:
        return 3e-4 * _compute_rollout_factor(resolver)
    return _compute_normalized_actor_rate(resolver)


def _get_default_critic_rate(resolver: HyperparameterResolver) -> float:
    if resolver.step_rule == "sgd":
        return 1e-2
    if resolver.n_steps and not resolver.policy.linear["vf"]:
        return 1e-3 * _compute_rollout_factor(resolver)
    return resolver.compute_rate_per_feature("vf", network=5e-4, dense=1.0, sparse=0.1)


def _get_default_auxiliary_rate(resolver: HyperparameterResolver) -> Any:
    if resolver.step_rule != "sgd" and resolver.critic == "compatible":
        return _compute_normalized_actor_rate(resolver) / 5
    return SameAs("critic_learning_rate")


@dataclass
class ActorCriticSettings(StochasticSettings):
    learning_rate: Rate = changed(StochasticSettings, "learning_rate", default=_get_default_actor_rate)
    critic_learning_rate: Rate = changed(StochasticSettings, "critic_learning_rate", default=_get_default_critic_rate)
    step_rule: str = changed(
        StochasticSettings,
        "step_rule",
        default=_get_default_step_rule,
        textbook=_get_default_step_rule,
        check=checks.choice(*STEP_RULES, "intentional"),
    )
    settling_steps: int | None = declare_settling_steps(25_000)
    restraint: float = declare_restraint(
        _get_default_restraint, requirement=Requirement(lambda settings: settings.critic == "td", "critic='td'")
    )
    discount_updates: bool = changed(StochasticSettings, "discount_updates", textbook=_supports_discount_updates)
    ent_coef: Rate = changed(
        StochasticSettings, "ent_coef", requirement=Requirement(lambda settings: not settings.natural, "natural=False")
    )
    trace_lambda: float = option(
        lambda resolver: 0.9 if resolver.step_rule == "intentional" else 0.8,
        checks.fraction,
        textbook=0.0,
        requirement=_NEEDS_TRACES,
        search=Between(0.0, 0.95),
    )
    critic_trace_lambda: float = option(SameAs("trace_lambda"), checks.fraction, requirement=_NEEDS_TRACES)
    n_steps: int | None = option(
        _get_default_n_steps,
        checks.optional(checks.whole(1)),
        search=lambda settings: Around(4) if settings.n_steps else None,
        on_change="rebuild",
    )
    gae_lambda: float = option(
        lambda resolver: 1.0,
        checks.fraction,
        requirement=_NEEDS_ROLLOUTS,
        sb3_defaults=(1.0,),
        search=Between(0.8, 1.0),
    )
    vf_coef: float = option(_A2C_VF_COEF, checks.number(0), requirement=_NEEDS_ROLLOUTS)
    normalize_advantage: bool = option(False, checks.flag, requirement=_NEEDS_ROLLOUTS)
    use_rms_prop: bool | None = option(None, checks.optional(checks.flag), on_change="raise")
    rms_prop_eps: float = option(
        RMS_PROP_EPSILON,
        checks.positive,
        requirement=Requirement(lambda settings: settings.step_rule == "rmsprop", "step_rule='rmsprop'"),
        on_change="rebuild",
    )
    critic: str = option(_get_default_critic, checks.choice("td", "compatible", "gtd"), on_change="raise")
    natural: bool = option(False, checks.flag, on_change="raise")
    average_reward: bool = option(False, checks.flag, on_change="raise")
    behavior_policy: Any = option(None, check_behavior, on_change="rebuild")
    auxiliary_learning_rate: Rate = option(
        _get_default_auxiliary_rate,
        rate,
        requirement=Requirement(lambda settings: settings.critic != "td", "critic='compatible' or 'gtd'"),
        search=RATE_RANGE,
    )
    reward_learning_rate: float = option(
        0.01, checks.fraction, requirement=Requirement(lambda settings: settings.average_reward, "average_reward=True")
    )

    def __post_init__(self) -> None:
        if self.n_steps and (self.critic != "td" or self.average_reward):
            raise ValueError(
                f"n_steps={self.n_steps} needs critic='td' and average_reward=False, "
                f"got critic={self.critic!r} and average_reward={self.average_reward}"
            )
        if self.use_rms_prop is not None and self.use_rms_prop != (self.step_rule == "rmsprop"):
            raise ValueError(f"use_rms_prop={self.use_rms_prop} contradicts step_rule={self.step_rule!r}. Omit one")
        if self.step_rule == "intentional" and not _supports_intentional_steps(self):
            raise ValueError(
                "step_rule='intentional' needs critic='td' and average_reward=False, and n_steps=None; got "
                f"critic={self.critic!r}, average_reward={self.average_reward} and n_steps={self.n_steps}"
            )
        if self.natural and self.critic != "compatible":
            raise ValueError(
                f"natural=True needs critic='compatible', whose weights are the natural gradient, not {self.critic!r}"
            )
        if self.behavior_policy is not None and self.critic != "gtd":
            raise ValueError(f"behavior_policy needs critic='gtd', not {self.critic!r}, which can diverge off-policy")
        if self.average_reward and self.critic == "gtd":
            raise ValueError("average_reward=True is incompatible with critic='gtd': Off-PAC is a discounted method")
        if self.discount_updates and not _supports_discount_updates(self):
            raise ValueError("discount_updates=True does not apply: average reward and Off-PAC have no γᵗ factor")
