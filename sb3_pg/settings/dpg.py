"""The options of ``DPG``."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from gymnasium import spaces

from sb3_pg import checks
from sb3_pg.settings.options import Around, Between, Rate, Requirement, SameAs, changed, option, rate
from sb3_pg.settings.policy_arguments import parse_net_arch
from sb3_pg.settings.resolver import HyperparameterResolver
from sb3_pg.settings.shared import RATE_RANGE, Settings, declare_restraint, declare_settling_steps

_COMPATIBLE_CRITICS = ("compatible", "gq", "lstsq")
#: Passing any of these options enables replay.
_REPLAY_OPTIONS = (
    *("learning_starts", "batch_size", "tau", "train_freq", "gradient_steps"),
    *("policy_delay", "target_policy_noise", "target_noise_clip", "warm_up_hold", "replay_share"),
)
#: The options that construct the buffer. Any value other than the default enables replay.
_BUFFER_OPTIONS = ("replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage")
#: The classes whose arrays compiled code writes and samples directly.
_STOCK_BUFFER_PATHS = tuple(f"stable_baselines3.common.buffers.{name}" for name in ("ReplayBuffer", "DictReplayBuffer"))
#: The default number of transitions between training phases with a custom buffer. A phase calls its ``sample`` once.
_CUSTOM_BUFFER_PHASE_STEPS = 64
#: The default buffer holds DDPG's million steps, unless their observations would exceed this many bytes.
_MAX_DEFAULT_BUFFER_BYTES = 2**31


def uses_replay(settings: Any) -> bool:
    """Return whether ``settings``, or a resolver, select the replay variant."""
    return settings.critic == "q" and settings.buffer_size > 0


def is_stock_buffer_class(buffer_class: type) -> bool:
    """Return whether ``buffer_class`` is SB3's ``ReplayBuffer`` or ``DictReplayBuffer``, and not a subclass."""
    return f"{buffer_class.__module__}.{buffer_class.__qualname__}" in _STOCK_BUFFER_PATHS


def uses_custom_buffer(settings: Any) -> bool:
    """Return whether ``settings``, or a resolver, select a buffer that is accessed through its Python methods."""
    buffer_class = settings.replay_buffer_class
    return settings.optimize_memory_usage or not (buffer_class is None or is_stock_buffer_class(buffer_class))


def _uses_stock_buffer(settings: Any) -> bool:
    return uses_replay(settings) and not uses_custom_buffer(settings)


class EpisodeFrequency(NamedTuple):
    """A ``train_freq`` that is counted in episodes. A rule's ``config`` receives it as an integer."""

    frequency: int
    unit: str = "episode"

    def __int__(self) -> int:
        return self.frequency


_REQUIRES_REPLAY = Requirement(uses_replay, "critic='q' and a buffer_size")
_STOCK_BUFFER_TEXT = "critic='q' and a buffer_size, without a custom replay_buffer_class or optimize_memory_usage"


def _declare_replay_option(default: Any, ddpg_default: Any, check: checks.Check, **kwargs: Any) -> Any:
    """Declare a replay option with DDPG's textbook value. Signatures show ``"auto"``, as passing it enables replay."""
    kwargs.setdefault("requirement", _REQUIRES_REPLAY)
    return option(default, check, textbook=ddpg_default, sb3_defaults=(ddpg_default,), **kwargs)


def _has_base_named(value_class: type, base_name: str) -> bool:
    """Return whether ``value_class`` derives from a class called ``base_name``. This package cannot import SB3."""
    return base_name in [base.__name__ for base in value_class.__mro__]


def _check_action_noise(name: str, value: Any) -> Any:
    if value is not None and not _has_base_named(type(value), "ActionNoise"):
        raise ValueError(f"{name} must be an SB3 ActionNoise, not {value!r}")
    return value


def _check_buffer_class(name: str, value: Any) -> Any:
    if value is not None and not (isinstance(value, type) and _has_base_named(value, "ReplayBuffer")):
        raise ValueError(f"{name} must be a subclass of SB3's ReplayBuffer, such as HerReplayBuffer, not {value!r}")
    return value


def _check_buffer_kwargs(name: str, value: Any) -> dict[str, Any] | None:
    if value is not None and not isinstance(value, dict):
        raise ValueError(f"{name} must be a dict, not {value!r}")
    return None if value is None else dict(value)


def _check_train_freq(name: str, value: Any) -> int | EpisodeFrequency:
    """Check a number of steps, ``(n, "step")``, ``(n, "episode")`` or SB3's ``TrainFreq``."""
    if not isinstance(value, (tuple, list)):
        return checks.whole(1)(name, value)
    if len(value) != 2 or (unit := getattr(value[1], "value", value[1])) not in ("step", "episode"):
        raise ValueError(f"{name} must be an integer, (n, 'step') or (n, 'episode'), not {value}")
    frequency = checks.whole(1)(name, value[0])
    return frequency if unit == "step" else EpisodeFrequency(frequency)


def _list_buffer_options(settings: Any) -> list[str]:
    """List the names in ``_BUFFER_OPTIONS`` that ``settings``, or a resolver, do not leave at their defaults."""
    return [name for name in _BUFFER_OPTIONS if getattr(settings, name)]


def _selects_replay(resolver: HyperparameterResolver) -> bool:
    """Return whether the arguments select replay, explicitly or by default."""
    if resolver.custom_rule:
        return resolver.custom_rule.uses_replay
    if resolver.explicit_values.get("critic", "q") != "q":
        return False
    if any(name in resolver.explicit_values for name in _REPLAY_OPTIONS) or _list_buffer_options(resolver):
        return True
    is_linear = resolver.has_linear_policy or [] in parse_net_arch(resolver.policy_kwargs.get("net_arch"))
    return not (
        is_linear or resolver.textbook or resolver.natural or "auxiliary_learning_rate" in resolver.explicit_values
    )


def _get_default_buffer_size(resolver: HyperparameterResolver) -> int:
    if not _selects_replay(resolver):
        return 0
    observations = resolver.observations
    step_bytes = 2 * observations.width * (1 if observations.is_image else 8 if observations.needs_float64 else 4)
    return min(1_000_000, max(_MAX_DEFAULT_BUFFER_BYTES // step_bytes, 1000))


def _get_default_n_steps(resolver: HyperparameterResolver) -> int:
    if resolver.critic == "lstsq":
        return math.ceil(512 / resolver.n_envs)
    if _uses_stock_buffer(resolver) and not resolver.textbook:
        return 3
    return 1


def _get_default_warm_up_hold(resolver: HyperparameterResolver) -> int:
    """Return the default number of steps for which a random warm-up action is repeated.

    Repetition improves exploration with a scalar action, but drives a body with several joints into extreme poses.
    """
    return 10 if spaces.flatdim(resolver.action_space) == 1 else 1


def _get_default_train_freq(resolver: HyperparameterResolver) -> int:
    return math.ceil((_CUSTOM_BUFFER_PHASE_STEPS if uses_custom_buffer(resolver) else 2) / resolver.n_envs)


def _get_default_gradient_steps(resolver: HyperparameterResolver) -> int:
    """Return the count that gives one update per two transitions with the default ``train_freq``, for any n_envs."""
    return 1 if "train_freq" in resolver.explicit_values else resolver.train_freq * resolver.n_envs // 2


def _get_default_critic(resolver: HyperparameterResolver) -> str:
    if resolver.buffer_size:
        return "q"
    if resolver.has_linear_policy or resolver.natural or resolver.textbook:
        return "compatible"
    return "gradient"


def _get_default_actor_rate(resolver: HyperparameterResolver) -> float:
    if resolver.step_rule == "sgd":
        return 1e-3
    if uses_replay(resolver):
        return 1e-3 if resolver.textbook else 7e-4
    if resolver.critic == "lstsq":
        if resolver.natural:
            return 0.03
        return resolver.compute_rate_per_feature("pi", network=5e-4, dense=0.1, sparse=0.3)
    if resolver.natural:
        return 3e-4
    return resolver.compute_rate_per_feature("pi", network=1e-4, dense=0.0015, sparse=0.06)


def _get_default_critic_rate(resolver: HyperparameterResolver) -> Any:
    if uses_replay(resolver):
        return SameAs("learning_rate") if resolver.textbook or "learning_rate" in resolver.explicit_values else 2e-3
    if resolver.step_rule == "sgd":
        return 1e-2
    return resolver.compute_rate_per_feature("vf", network=2e-3, dense=1.2, sparse=0.2)


def _get_default_auxiliary_rate(resolver: HyperparameterResolver) -> Any:
    if uses_replay(resolver) or resolver.step_rule == "sgd":
        return SameAs("critic_learning_rate")
    if resolver.critic == "gradient":
        critic_rate = resolver.critic_learning_rate
        return (critic_rate(1.0) if callable(critic_rate) else critic_rate) / 4
    return resolver.compute_rate_per_feature("pi", network=1e-4, dense=0.06, sparse=0.03)


@dataclass
class DPGSettings(Settings):
    learning_rate: Rate = changed(Settings, "learning_rate", default=_get_default_actor_rate)
    critic_learning_rate: Rate = changed(
        Settings,
        "critic_learning_rate",
        default=_get_default_critic_rate,
        requirement=Requirement(lambda settings: settings.critic != "lstsq", "a critic other than 'lstsq'"),
    )
    step_rule: str = changed(
        Settings,
        "step_rule",
        default=lambda resolver: "adam" if uses_replay(resolver) or resolver.critic == "lstsq" else "bounded",
    )
    settling_steps: int | None = declare_settling_steps(lambda resolver: 100_000 if uses_replay(resolver) else 20_000)
    critic: str = option(_get_default_critic, checks.choice(*_COMPATIBLE_CRITICS, "gradient", "q"), on_change="raise")
    natural: bool = option(False, checks.flag, on_change="raise")
    action_noise: Any = option(None, _check_action_noise)
    auxiliary_learning_rate: Rate = option(
        _get_default_auxiliary_rate,
        rate,
        requirement=Requirement(
            lambda settings: settings.critic not in ("lstsq", "q"), "critic='compatible', 'gq' or 'gradient'"
        ),
        search=RATE_RANGE,
    )
    correction_learning_rate: Rate = option(
        SameAs("critic_learning_rate"),
        rate,
        requirement=Requirement(lambda settings: settings.critic == "gq", "critic='gq'"),
        search=RATE_RANGE,
    )
    n_steps: int = option(
        _get_default_n_steps,
        checks.whole(1),
        requirement=Requirement(
            lambda settings: settings.critic == "lstsq" or _uses_stock_buffer(settings),
            f"critic='lstsq', or {_STOCK_BUFFER_TEXT}",
        ),
        sb3_defaults=(1,),
        search=lambda settings: Around(4, least=1),
        on_change="rebuild",
    )
    buffer_size: int = option(
        _get_default_buffer_size,
        checks.whole(0),
        requirement=Requirement(lambda settings: settings.critic == "q", "critic='q'"),
        sb3_defaults=(0, 1_000_000),
        on_change="raise",
    )
    replay_buffer_class: Any = option(None, _check_buffer_class, on_change="raise")
    replay_buffer_kwargs: Any = option(None, _check_buffer_kwargs, on_change="raise")
    optimize_memory_usage: bool = option(False, checks.flag, on_change="raise")
    learning_starts: int = _declare_replay_option(2000, 100, checks.whole(0))
    batch_size: int = _declare_replay_option(64, 256, checks.whole(1), search=Around(4), on_change="rebuild")
    tau: float = _declare_replay_option(
        0.02, 0.005, checks.number(0, 1, above=True), search=Between(1e-3, 0.1, log=True)
    )
    train_freq: int = _declare_replay_option(_get_default_train_freq, 1, _check_train_freq)
    gradient_steps: int = _declare_replay_option(_get_default_gradient_steps, 1, checks.whole(-1))
    policy_delay: int = _declare_replay_option(1, 1, checks.whole(1))
    target_policy_noise: float = _declare_replay_option(0.2, 0.0, checks.number(0))
    target_noise_clip: float = _declare_replay_option(0.5, 0.5, checks.number(0))
    warm_up_hold: int = _declare_replay_option(_get_default_warm_up_hold, 1, checks.whole(1))
    replay_share: float = _declare_replay_option(
        0.75, 1.0, checks.number(0, 1, above=True), requirement=Requirement(_uses_stock_buffer, _STOCK_BUFFER_TEXT)
    )
    restraint: float = declare_restraint(0.01, requirement=_REQUIRES_REPLAY)

    def __post_init__(self) -> None:
        if (names := _list_buffer_options(self)) and not uses_replay(self):
            raise ValueError(
                f"{names[0]} needs critic='q' and a buffer_size above 0, got critic={self.critic!r} and "
                f"buffer_size={self.buffer_size}"
            )
        if self.natural and self.critic not in _COMPATIBLE_CRITICS:
            raise ValueError(
                f"natural=True needs a critic of {_COMPATIBLE_CRITICS}, not {self.critic!r}: "
                "only their weights are the natural gradient"
            )
