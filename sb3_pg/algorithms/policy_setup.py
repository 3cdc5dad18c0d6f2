"""Validates a model's policy arguments, and builds its policy."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common import policies as sb3_policies
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.td3 import policies as td3_policies

from sb3_pg.algorithms.arguments import copy_containers
from sb3_pg.policies import CnnPolicy, LinearPolicy, MlpPolicy, MultiInputPolicy, Policy
from sb3_pg.policies.encoders import uses_space_bounds
from sb3_pg.settings.resolver import HyperparameterResolver

#: Maps each of SB3's stock policy classes, which a script may pass, to the equivalent class of this package.
SB3_POLICY_REPLACEMENTS = {
    sb3_policies.ActorCriticPolicy: MlpPolicy,
    sb3_policies.ActorCriticCnnPolicy: CnnPolicy,
    sb3_policies.MultiInputActorCriticPolicy: MultiInputPolicy,
    td3_policies.MlpPolicy: MlpPolicy,
    td3_policies.CnnPolicy: CnnPolicy,
    td3_policies.MultiInputPolicy: MultiInputPolicy,
}
_ARCHITECTURE_ARGUMENTS = ("net_arch", "activation_fn", "layer_norm", "features", "features_extractor_class")


def check_policy_arguments(model: Any) -> None:
    """Raise a ``ValueError`` if the model's policy class or ``policy_kwargs`` has the wrong type."""
    if not (isinstance(model.policy_class, type) and issubclass(model.policy_class, Policy)):
        raise ValueError(f"policy must be one of {list(model.policy_aliases)} or a subclass, not {model.policy_class}")
    if not isinstance(model.policy_kwargs, dict):
        raise ValueError(f"policy_kwargs must be a dict, not {model.policy_kwargs!r}")


def prepare_new_policy(model: Any) -> None:
    """Copy ``policy_kwargs``, and replace a default MLP on ``Discrete`` observations with a table.

    A state index has no structure to generalise over. With shared weights, the policy would learn to avoid an action
    that is bad in most states before it finds the one state in which that action is good.
    """
    model.policy_kwargs = copy_containers(model.policy_kwargs)
    has_architecture = any(model.policy_kwargs.get(name) is not None for name in _ARCHITECTURE_ARGUMENTS)
    is_discrete = isinstance(model.observation_space, spaces.Discrete)
    if model.policy_class is MlpPolicy and is_discrete and not has_architecture:
        model.policy_class = LinearPolicy


def get_or_build_policy(model: Any, resolver: HyperparameterResolver) -> Policy:
    """Return ``model.policy``, and build it on the first call."""
    if "policy" not in vars(model):
        if "policy_defaults" not in vars(model):  # They are saved, so that a new default changes no saved model.
            model.policy_defaults = model.get_default_policy_kwargs(resolver)
        model.policy_role = model.get_policy_role(resolver)
        arguments = {**model.policy_defaults, **model.policy_kwargs, "role": model.policy_role}
        model.policy = model.policy_class(model.observation_space, model.action_space, None, **arguments)
        model.policy.set_training_mode(False)
    return model.policy


def check_feature_bounds(policy: Policy, vec_normalize: VecNormalize | None) -> None:
    """Raise a ``ValueError`` if features use the bounds of the observation space, and ``VecNormalize`` rescales it."""
    for name in ("features", "critic_features"):
        if vec_normalize is not None and vec_normalize.norm_obs and uses_space_bounds(policy.arguments[name]):
            raise ValueError(
                f"{name} covers the range of the observation space, but VecNormalize(norm_obs=True) rescales the "
                f"observations. Use norm_obs=False, or pass the normalised range: {name}=dict(kind=..., low=-3, "
                "high=3)."
            )
