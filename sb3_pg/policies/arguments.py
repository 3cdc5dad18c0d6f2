"""Validation of the policy arguments that SB3 defines: unsupported options, class names and the optimizer."""

import inspect
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_pg import checks

_NO_SDE_REASON = "there is no gSDE; std='state' gives a state-dependent σ, and DPG takes correlated action_noise"
_UNSUPPORTED_REASONS = {
    **dict.fromkeys(["use_sde", "full_std", "use_expln"], _NO_SDE_REASON),
    "squash_output": "actions are clipped to their bounds, and the score uses the raw sample",
    "share_features_extractor": "the actor and the critic have separate step rules, so they share no parameters",
}
#: SB3 arguments that are accepted only at the value that matches sb3_pg's fixed behaviour.
_ACCEPTED_SB3_VALUES = {
    "use_sde": False,
    "squash_output": False,
    "share_features_extractor": False,
}
#: The methods that a subclass of an SB3 policy overrides to build its networks. sb3_pg never calls them.
_SB3_BUILD_METHODS = ("_build_mlp_extractor", "make_actor", "make_critic")


def reject_unsupported_arguments(extra_kwargs: dict[str, Any], supported_names: Iterable[str]) -> None:
    """Raise ``ValueError`` for any entry of ``extra_kwargs`` that is not an SB3 argument at its accepted value."""
    unsupported_names = [
        name
        for name, value in extra_kwargs.items()
        if name not in _ACCEPTED_SB3_VALUES or _ACCEPTED_SB3_VALUES[name] != value
    ]
    checks.reject_unknown_names(unsupported_names, supported_names, "policy_kwargs", _UNSUPPORTED_REASONS)


def reject_sb3_build_methods(policy_class: type) -> None:
    """Raise ``ValueError`` if ``policy_class`` defines a method with which SB3's policies build their networks."""
    for name in _SB3_BUILD_METHODS:
        if hasattr(policy_class, name):
            raise ValueError(f"{policy_class.__name__}.{name} would never be called: override make_layers instead")


def resolve_class(name: str, value: Any, module: ModuleType | None, base_class: type) -> Any:
    """Return the subclass of ``base_class`` that the argument ``name`` specifies.

    :param value: The class, or its case-insensitive name in ``module``. For ``nn.Module``, a factory is also accepted.
    """
    if isinstance(value, str):
        class_names = (member for member in dir(module) if member.lower() == value.lower() and member[0].isupper())
        value = next((getattr(module, class_name) for class_name in class_names), value)
    if isinstance(value, type):
        is_valid = issubclass(value, base_class)
    else:
        is_valid = base_class is nn.Module and callable(value) and not isinstance(value, base_class)
    if not is_valid:
        raise ValueError(f"{name} must be a subclass of {base_class.__name__}, not {value!r}")
    return value


def create_optimizer(
    optimizer_class: type[th.optim.Optimizer], optimizer_kwargs: dict[str, Any], networks: Iterable[nn.Module]
) -> th.optim.Optimizer:
    """Create a torch optimizer with one parameter group for each of ``networks``."""
    closure = inspect.signature(optimizer_class.step).parameters.get("closure")
    if optimizer_class is th.optim.SparseAdam or (closure is not None and closure.default is closure.empty):
        raise ValueError(f"optimizer_class {optimizer_class.__name__} must be dense and need no closure")
    if "lr" in optimizer_kwargs:
        raise ValueError(
            f"optimizer_kwargs cannot set lr (got {optimizer_kwargs['lr']!r}): "
            "pass learning_rate and critic_learning_rate"
        )
    kwargs = {name: _convert_numpy_values(value) for name, value in optimizer_kwargs.items()}
    groups = [{"params": list(network.parameters())} for network in networks]
    return optimizer_class(groups, **{"lr": 1e-3, **kwargs})


def _convert_numpy_values(value: Any) -> Any:
    """Replace the NumPy values in ``value`` with Python's, because ``torch.load`` rejects NumPy's."""
    if isinstance(value, (tuple, list)):
        return tuple(map(_convert_numpy_values, value))
    return value.tolist() if isinstance(value, (np.generic, np.ndarray)) else value
