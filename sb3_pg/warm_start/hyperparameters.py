"""Exploration noise, learning rates and other hyperparameters for fine-tuning a cloned controller."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch as th

from sb3_pg.algorithms import DPG, NPG, REINFORCE, ActorCritic, PolicyGradient
from sb3_pg.algorithms.hyperparameters import create_resolver
from sb3_pg.settings import AUTO
from sb3_pg.warm_start.cloning import compute_action_std

#: σ as a fraction of the std of the controller's actions. REINFORCE needs more, because its returns are noisier.
NOISE_FRACTION, REINFORCE_NOISE_FRACTION = 0.5, 1.0
#: The maximum learning rate of an online DPG actor and the minimum of an online critic, before division by the
#: number of features.
MAX_DPG_ACTOR_LR, MIN_CRITIC_LR = 0.001, 1.0
#: The factor on REINFORCE's default learning rate. At the full rate, gradient noise cancels the improvement.
REINFORCE_LR_FACTOR = 0.3
#: Overrides that reduce bias, which can exceed the small improvement left for a good controller. Bias comes from
#: ``restraint``, from a critic that cannot observe the full state, and from persistent exploration noise.
FINE_TUNING_OVERRIDES: dict[type, dict[str, float]] = {
    REINFORCE: {"restraint": 0.0},
    ActorCritic: {"restraint": 0.0, "trace_lambda": 0.97},
    DPG: {"settling_steps": 2000},
}
_LEARNING_RATE_NAMES = "learning_rate", "critic_learning_rate", "auxiliary_learning_rate"


def configure_fine_tuning(model: PolicyGradient, actions: np.ndarray) -> None:
    """Scale the default noise and learning rates to the std of ``actions``, and apply the fine-tuning overrides.

    :param actions: The controller's Box actions in the policy's units, of shape (rows, action size).
    """
    policy, action_std = model.policy, compute_action_std(actions)
    action_scale = float(np.exp(np.log(action_std).mean()))
    if "log_std_init" not in model.policy_kwargs:
        noise_fraction = REINFORCE_NOISE_FRACTION if isinstance(model, REINFORCE) else NOISE_FRACTION
        # DPG has one σ for all components, which a saved model stores in the policy's arguments.
        policy.log_std_init = float(np.log(noise_fraction * action_scale))
        policy.arguments["log_std_init"] = policy.log_std_init
        model.policy_defaults["log_std_init"] = policy.log_std_init
        if not isinstance(model, DPG):
            policy.actor[-1].state_dict()["log_std"].copy_(th.from_numpy(np.log(noise_fraction * action_std)))
    step_scales_with_std = isinstance(model, NPG) or model.step_rule == "intentional"
    if not (model.textbook or step_scales_with_std):
        _scale_learning_rates(model, min(action_scale, 1.0))
    if not model.textbook:
        _apply_fine_tuning_overrides(model)


def _apply_fine_tuning_overrides(model: PolicyGradient) -> None:
    """Apply ``FINE_TUNING_OVERRIDES`` to the options that are at their defaults."""
    overrides = next((overrides for cls, overrides in FINE_TUNING_OVERRIDES.items() if isinstance(model, cls)), {})
    if getattr(model, "average_reward", False) or getattr(model, "critic", None) == "gtd":
        # With these options, a trace with λ near 1 would decay too slowly.
        overrides = {name: value for name, value in overrides.items() if name != "trace_lambda"}
    _override_defaults(model, overrides)


def _get_default_settings(model: PolicyGradient, names: Iterable[str]) -> Any:
    """Return the model's settings with the options ``names`` reset to their defaults."""
    return create_resolver(model, {**vars(model.settings), **dict.fromkeys(names, AUTO)})


def _override_defaults(model: PolicyGradient, overrides: dict[str, float]) -> None:
    """Set each option in ``overrides`` that applies to the model and is at its default value."""
    settings, defaults = model.settings, _get_default_settings(model, overrides)
    for name, value in overrides.items():
        if getattr(settings, name) == getattr(defaults, name) and not model.get_options()[name].get_unmet_requirement(
            settings
        ):
            setattr(model, name, value)


def _scale_learning_rates(model: PolicyGradient, action_scale: float) -> None:
    """Scale the learning rates that are at their defaults for actions whose std is ``action_scale``."""
    names = [name for name in _LEARNING_RATE_NAMES if name in model.get_options()]
    policy, defaults = model.policy, _get_default_settings(model, names)
    actor_lr, critic_lr, auxiliary_lr = (getattr(defaults, name, 0.0) for name in _LEARNING_RATE_NAMES)
    if isinstance(model, REINFORCE):
        actor_lr *= REINFORCE_LR_FACTOR
    elif model.rollout_buffer is None:
        # An online actor diverges unless its critic learns much faster.
        if isinstance(model, DPG):
            max_actor_lr = MAX_DPG_ACTOR_LR / policy.actor_encoder.size
            actor_lr = max_actor_lr if policy.linear["pi"] and not model.natural else min(actor_lr, max_actor_lr)
        if policy.linear["vf"] and model.step_rule == "bounded":
            critic_lr = max(critic_lr, MIN_CRITIC_LR / policy.critic_encoder.active_count)
    # The actor's weights, and the w of an advantage w·∇ln π, are proportional to action_scale.
    # ∇ₐQ and every gradient are inversely proportional to it.
    lr_scale = action_scale**2 if model.step_rule == "sgd" else action_scale
    if isinstance(model, DPG):
        actor_lr, auxiliary_lr = actor_lr * (action_scale**2 if model.natural else lr_scale), auxiliary_lr / lr_scale
    elif isinstance(model, ActorCritic) and model.critic == "compatible":
        actor_lr, auxiliary_lr = actor_lr * (1 if model.natural else lr_scale), auxiliary_lr * lr_scale
    else:
        actor_lr *= lr_scale
    _override_defaults(model, dict(zip(names, (actor_lr, critic_lr, auxiliary_lr), strict=False)))
