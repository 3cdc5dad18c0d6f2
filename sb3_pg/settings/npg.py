"""The options of ``NPG``."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gymnasium import spaces

from sb3_pg import checks
from sb3_pg.settings.options import Around, Between, Rate, Requirement, SameAs, changed, option, rate
from sb3_pg.settings.policy_arguments import MAX_SHARED_LSTSQ_FEATURES, get_feature_kind
from sb3_pg.settings.resolver import HyperparameterResolver
from sb3_pg.settings.shared import RATE_RANGE, StochasticSettings, declare_settling_steps

_REQUIRES_NETWORK_CRITIC = Requirement(
    lambda settings: settings.critic == "network", "critic='network' (target_kl sizes the actor's step)"
)
_REQUIRES_LSTSQ_CRITIC = Requirement(lambda settings: settings.critic == "lstsq", "critic='lstsq'")


def _select_by_policy_type(linear: float, network: float) -> Callable[[HyperparameterResolver], float]:
    """Create a default that is ``linear`` for a linear policy, and ``network`` otherwise."""
    return lambda resolver: linear if resolver.has_linear_policy else network


def _get_default_critic(resolver: HyperparameterResolver) -> str:
    return "lstsq" if resolver.has_linear_policy and not resolver.policy_kwargs.get("net_arch") else "network"


def _get_default_n_steps(resolver: HyperparameterResolver) -> int:
    return math.ceil((1024 if resolver.textbook else 2048) / resolver.n_envs)


def _has_tabular_lstsq_critic(resolver: HyperparameterResolver) -> bool:
    state_count = resolver.observation_space.n if isinstance(resolver.observation_space, spaces.Discrete) else 0
    specs = [resolver.policy_kwargs.get(name) for name in ("features", "critic_features", "action_features")]
    is_one_hot = all(get_feature_kind(spec) in (None, "raw", "onehot", "same") for spec in specs)
    return resolver.critic == "lstsq" and 1 < state_count <= MAX_SHARED_LSTSQ_FEATURES and is_one_hot


def _get_default_gae_lambda(resolver: HyperparameterResolver) -> float:
    """Return the default λ. A tabular critic has no approximation error, so a larger λ would only add variance."""
    return 0.3 if _has_tabular_lstsq_critic(resolver) else 0.97 if resolver.has_linear_policy else 0.95


def _get_default_critic_memory(resolver: HyperparameterResolver) -> float:
    """Return the default memory: longer for a table, whose states are visited rarely.

    Other features depend on the observation statistics, so older batches become inaccurate as those change.
    """
    return 0.5 if _has_tabular_lstsq_critic(resolver) else 0.25


@dataclass
class NPGSettings(StochasticSettings):
    learning_rate: Rate = changed(
        StochasticSettings,
        "learning_rate",
        default=3e-3,
        textbook=1e-3,
        requirement=_REQUIRES_NETWORK_CRITIC,
        sb3_defaults=(1e-3, 3e-3),
        search=None,
    )
    critic_learning_rate: Rate = changed(
        StochasticSettings,
        "critic_learning_rate",
        default=SameAs("learning_rate"),
        requirement=_REQUIRES_NETWORK_CRITIC,
    )
    gamma: float = changed(
        StochasticSettings, "gamma", default=_select_by_policy_type(linear=0.99, network=0.993), textbook=0.99
    )
    step_rule: str = changed(StochasticSettings, "step_rule", default="adam", requirement=_REQUIRES_NETWORK_CRITIC)
    max_grad_norm: float | None = changed(StochasticSettings, "max_grad_norm", requirement=_REQUIRES_NETWORK_CRITIC)
    discount_updates: bool = option(False, checks.flag)
    ent_coef: Rate = changed(StochasticSettings, "ent_coef", search=None)
    settling_steps: int | None = declare_settling_steps(200_000)
    n_steps: int = option(_get_default_n_steps, checks.whole(1), search=Around(4), on_change="rebuild")
    target_kl: Rate = option(0.04, rate, textbook=0.01, search=RATE_RANGE)
    gae_lambda: float = option(
        _get_default_gae_lambda,
        checks.fraction,
        textbook=0.9,
        search=lambda settings: Between(0.5 if settings.gae_lambda > 0.5 else 0.0, 1.0),
    )
    critic: str = option(_get_default_critic, checks.choice("lstsq", "network"), on_change="raise")
    critic_ridge: float = option(1e-3, checks.number(0), requirement=_REQUIRES_LSTSQ_CRITIC)
    critic_memory: float = option(
        _get_default_critic_memory, checks.fraction, textbook=0.0, requirement=_REQUIRES_LSTSQ_CRITIC
    )
    critic_anchor: bool = option(True, checks.flag, textbook=False, requirement=_REQUIRES_LSTSQ_CRITIC)
    batch_size: int = option(128, checks.whole(1), requirement=_REQUIRES_NETWORK_CRITIC, sb3_defaults=(64,))
    n_critic_updates: int = option(
        5, checks.whole(1), textbook=10, requirement=_REQUIRES_NETWORK_CRITIC, sb3_defaults=(10,)
    )
    cg_damping: float = option(
        _select_by_policy_type(linear=0.01, network=0.1), checks.number(0), textbook=1e-6, search=Around(10)
    )
    cg_max_steps: int = option(10, checks.whole(1))
    normalize_advantage: bool = option(True, checks.flag, textbook=False)
    std_weight: float = option(
        _select_by_policy_type(linear=1.0, network=0.25), checks.number(0, 1, above=True), textbook=1.0
    )
