"""The options of ``REINFORCE``."""

from dataclasses import dataclass
from typing import Any

from sb3_pg import checks
from sb3_pg.settings.options import Around, Rate, Requirement, changed, option
from sb3_pg.settings.resolver import HyperparameterResolver
from sb3_pg.settings.shared import StochasticSettings, check_behavior, declare_restraint, declare_settling_steps

_REQUIRES_VALUE_BASELINE = Requirement(lambda settings: settings.baseline == "value", "baseline='value'")
_check_optional_size = checks.optional(checks.whole(1))


def _check_baseline(name: str, value: Any) -> str:
    return checks.choice("none", "mean", "leave_one_out", "value")(name, "none" if value is None else value)


def _is_tabular(resolver: HyperparameterResolver) -> bool:
    """Return whether the actor and the critic are linear, with one-hot actor features.

    They need lower learning rates: one episode applies the full rate to each row that it visits, without averaging.
    """
    return all(resolver.policy.linear.values()) and getattr(resolver.policy.actor_features, "is_one_hot", False)


def _get_default_actor_rate(resolver: HyperparameterResolver) -> float:
    if resolver.step_rule == "sgd":
        return 1e-3
    dense_rate = (
        0.04 if resolver.has_continuous_actions else 0.12
    )  # Preferences span a wider range than a bounded mean.
    if _is_tabular(resolver):
        return 0.03
    return resolver.compute_rate_per_feature("pi", network=1.5e-3, dense=dense_rate, sparse=0.1)


def _get_default_settling_steps(resolver: HyperparameterResolver) -> int:
    return 25_000 if resolver.policy.linear["pi"] and not _is_tabular(resolver) else 100_000


def _get_default_critic_rate(resolver: HyperparameterResolver) -> float:
    if resolver.step_rule == "sgd":
        return 1e-2
    if _is_tabular(resolver):
        return 0.02
    return resolver.compute_rate_per_feature("vf", network=2e-3, dense=0.2, sparse=0.2)


@dataclass
class ReinforceSettings(StochasticSettings):
    learning_rate: Rate = changed(StochasticSettings, "learning_rate", default=_get_default_actor_rate)
    critic_learning_rate: Rate = changed(
        StochasticSettings,
        "critic_learning_rate",
        default=_get_default_critic_rate,
        requirement=_REQUIRES_VALUE_BASELINE,
    )
    step_rule: str = changed(StochasticSettings, "step_rule", default="adam")
    settling_steps: int | None = declare_settling_steps(_get_default_settling_steps)
    restraint: float = declare_restraint(lambda resolver: 0.3 if resolver.has_continuous_actions else 0.02)
    full_rate_steps: int | None = option(
        lambda resolver: None if resolver.step_rule == "sgd" else 100, _check_optional_size, textbook=None
    )
    normalize_advantage: bool = option(lambda resolver: resolver.step_rule != "sgd", checks.flag, textbook=False)
    horizon_baseline: bool = option(True, checks.flag, textbook=False, requirement=_REQUIRES_VALUE_BASELINE)
    n_episodes: int = option(
        lambda resolver: 4 if resolver.baseline == "leave_one_out" else 1,
        checks.whole(1),
        search=lambda settings: Around(4, least=2 if settings.baseline == "leave_one_out" else 1),
    )
    baseline: str = option("value", _check_baseline, textbook="none", on_change="raise")
    reward_to_go: bool = option(True, checks.flag)
    batch_size: int | None = option(None, _check_optional_size, textbook=1)
    critic_batch_size: int | None = option(
        64, _check_optional_size, textbook=None, requirement=_REQUIRES_VALUE_BASELINE
    )
    behavior_policy: Any = option(None, check_behavior, on_change="rebuild")
