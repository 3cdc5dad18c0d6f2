"""Validates and copies the keyword arguments of the constructors and of ``load``."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_pg import checks
from sb3_pg.settings.options import get_declared_options

_SB3_ARGUMENTS = ["policy_kwargs", "stats_window_size", "tensorboard_log", "verbose", "seed", "device"]
TEXTBOOK_POLICY_KWARGS = {
    "normalize_observations": False,
    "scale_actions": False,
    "bias": False,
    "std": "fixed",
}
#: The policy arguments that stabilise a network which is updated from single samples.
STREAMING_POLICY_KWARGS = {"layer_norm": True, "activation_fn": "LeakyReLU"}

_NO_CLIPPING = "there is no clipped objective; NPG bounds its step with target_kl"
_NO_REPLAY = "only DPG with critic='q' replays experience"
_NO_SDE = "there is no gSDE; policy_kwargs=dict(std='state') gives a state-dependent σ"
#: Maps an argument of another algorithm to the reason why it is not supported.
_UNSUPPORTED_REASONS = {
    **dict.fromkeys(["clip_range", "clip_range_vf"], _NO_CLIPPING),
    **dict.fromkeys(["buffer_size", "learning_starts", "tau", "train_freq", "gradient_steps"], _NO_REPLAY),
    **dict.fromkeys(["policy_delay", "target_policy_noise", "target_noise_clip"], _NO_REPLAY),
    **dict.fromkeys(["use_sde", "sde_sample_freq", "use_sde_at_warmup"], _NO_SDE),
    **dict.fromkeys(
        ["rollout_buffer_class", "rollout_buffer_kwargs"],
        "the compiled loop fills model.rollout_buffer; to change the update, write a rule",
    ),
    **dict.fromkeys(["replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage"], _NO_REPLAY),
    **dict.fromkeys(
        ["use_rms_prop", "rms_prop_eps"], "choose step_rule='rmsprop', or optimizer_class in policy_kwargs"
    ),
    "n_epochs": "the actor uses each sample once",
    "vf_coef": "the critic has a separate learning rate, critic_learning_rate",
    "normalize_advantage": "DPG has no advantages; normalize_reward sets the scale",
    "gae_lambda": "only NPG and ActorCritic use GAE",
    "target_kl": "only NPG sizes its step by the KL divergence",
    "n_steps": "REINFORCE updates after n_episodes; ActorCritic and NPG take n_steps",
    "batch_size": "ActorCritic updates from each transition, or from each rollout of n_steps",
    "ent_coef": "a deterministic policy has no entropy; action_noise sets its exploration",
    "action_noise": "a stochastic policy explores by sampling; only DPG adds noise",
}
#: The SB3 defaults at which an unsupported argument disables its feature, and is therefore accepted.
_NEUTRAL_DEFAULTS = {
    **dict.fromkeys(["use_sde", "use_sde_at_warmup", "optimize_memory_usage"], False),
    **dict.fromkeys(["replay_buffer_class", "replay_buffer_kwargs", "action_noise", "target_kl"], None),
    **dict.fromkeys(["rollout_buffer_class", "rollout_buffer_kwargs", "clip_range_vf"], None),
    "sde_sample_freq": -1,
    "ent_coef": 0.0,
}
#: Other values that describe the buffer which ``model.rollout_buffer`` provides.
_STOCK_BUFFER_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "rollout_buffer_class": (RolloutBuffer, DictRolloutBuffer),
    "rollout_buffer_kwargs": ({},),
}


def _is_equal_scalar(value: Any, constant: Any) -> bool:
    scalar_types = (type(None), str, int, float, np.generic)
    return isinstance(value, scalar_types) and isinstance(constant, scalar_types) and value == constant


def _is_neutral(name: str, value: Any) -> bool:
    if name in _STOCK_BUFFER_ARGUMENTS and value in _STOCK_BUFFER_ARGUMENTS[name]:
        return True
    return name in _NEUTRAL_DEFAULTS and _is_equal_scalar(value, _NEUTRAL_DEFAULTS[name])


def filter_supported_arguments(arguments: dict[str, Any], settings_class: type, algorithm_name: str) -> dict[str, Any]:
    """Drop the unsupported SB3 arguments that are at a neutral default. Raise ``ValueError`` for any other."""
    known_names = [*get_declared_options(settings_class), *_SB3_ARGUMENTS]
    neutral_names = {name for name, value in arguments.items() if _is_neutral(name, value)} - set(known_names)
    supported_arguments = {name: value for name, value in arguments.items() if name not in neutral_names}
    checks.reject_unknown_names(supported_arguments, known_names, algorithm_name, _UNSUPPORTED_REASONS)
    return supported_arguments


def warn_about_unused_options(names: Iterable[str], settings: Any, algorithm_name: str) -> None:
    """Warn about each option in ``names`` that the variant does not use, unless it has a default value."""
    for name in names:
        option, value = get_declared_options(settings.__class__)[name], getattr(settings, name)
        requirement = option.get_unmet_requirement(settings)
        if requirement and not any(
            _is_equal_scalar(value, default) for default in (option.signature_default, *option.sb3_defaults)
        ):
            checks.warn_caller(f"{name} has no effect in this {algorithm_name}: it needs {requirement}")


def has_changed(value: Any, other: Any) -> bool:
    """Return whether the two values are neither the same object nor equal scalars."""
    return value is not other and not _is_equal_scalar(value, other)


def collect_constructor_arguments(local_variables: dict[str, Any]) -> dict[str, Any]:
    """Convert a constructor's ``locals()`` to keyword arguments for the constructor of its base class."""
    named_arguments = {
        name: value for name, value in local_variables.items() if name not in ("self", "__class__", "kwargs")
    }
    return named_arguments | local_variables["kwargs"]


def copy_containers(value: Any) -> Any:
    """Copy nested dicts, lists, tuples and arrays, so that later mutation by the caller does not affect the model."""
    if type(value) is dict:
        return {name: copy_containers(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copy_containers, value))
    return value.copy() if isinstance(value, np.ndarray) else value
