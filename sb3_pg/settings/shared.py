"""The options that algorithms share."""

from dataclasses import dataclass
from typing import Any

from sb3_pg import checks
from sb3_pg.optimizers.step_rules import STEP_RULES
from sb3_pg.settings.options import Around, Between, Rate, changed, option, rate
from sb3_pg.settings.resolver import HyperparameterResolver

#: The search range of a learning rate. It is relative, since good rates for tables and networks differ by 1000 times.
RATE_RANGE = Around(10)


def _get_default_critic_rate(resolver: HyperparameterResolver) -> float:
    return 1e-2 if resolver.step_rule == "sgd" else 1e-3


def declare_settling_steps(default: Any) -> Any:
    """Declare ``settling_steps`` with an algorithm's default."""
    return changed(Settings, "settling_steps", default=default, textbook=None, search=_get_settling_steps_range)


def _get_settling_steps_range(settings: Any) -> Around | None:
    return Around(10) if settings.settling_steps else None


def declare_restraint(default: Any, **kwargs: Any) -> Any:
    """Declare ``restraint``, the weight of the regularizer that ``Distribution`` applies to extreme policies."""
    return option(default, checks.number(0), textbook=0.0, sb3_defaults=(0.0,), search=Around(10), **kwargs)


def check_behavior(name: str, value: Any) -> Any:
    """Reject any string other than ``"uniform"``. Numeric values are checked once the action space is known."""
    if isinstance(value, str) and value != "uniform":
        raise ValueError(f"{name} must be 'uniform', probabilities, dict(mean=, std=) or a function, not {value!r}")
    return value


@dataclass
class Settings:
    """The options of every algorithm. A subclass adds options, and validates combinations in ``__post_init__``."""

    #: ``"textbook"`` changes the defaults so that the update is exactly the published one.
    preset: str | None = option(None, checks.choice(None, "textbook"), on_change="raise")
    learning_rate: Rate = option(lambda resolver: 1e-3, rate, search=RATE_RANGE)
    critic_learning_rate: Rate = option(_get_default_critic_rate, rate, search=RATE_RANGE)
    gamma: float = option(0.99, checks.fraction)
    step_rule: str = option("bounded", checks.choice(*STEP_RULES), textbook="sgd", on_change="raise")
    #: Clips the norm of each direction before the step rule.
    max_grad_norm: float | None = option(
        None, checks.optional(checks.positive), sb3_defaults=(0.5,), on_change="rebuild"
    )
    #: Whether rewards are divided by the running root mean square of the return.
    normalize_reward: bool = option(True, checks.flag, textbook=False)
    #: After n steps, the actor's learning rate is scaled by 1 / √(1 + n / settling_steps). None disables the decay.
    settling_steps: int | None = option(None, checks.optional(checks.whole(1)))


@dataclass
class StochasticSettings(Settings):
    """The options of stochastic policies. The collector applies both for a rule that updates at every step."""

    #: Whether the actor's update is weighted by γᵗ.
    discount_updates: bool = option(False, checks.flag, textbook=True)
    #: The weight of the entropy bonus.
    ent_coef: Rate = option(0.0, rate, search=Between(1e-5, 3e-2, log=True))
