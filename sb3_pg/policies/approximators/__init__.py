"""Adapters that expose a torch module to the kernels, with three back ends."""

from torch import nn

from sb3_pg.policies.approximators.autograd import AutogradApproximator
from sb3_pg.policies.approximators.base import ModuleApproximator
from sb3_pg.policies.approximators.dense import CompiledApproximator
from sb3_pg.policies.approximators.layers import get_applied_layers, get_plain_layers
from sb3_pg.policies.approximators.sparse import SparseApproximator

__all__ = [
    "AutogradApproximator",
    "CompiledApproximator",
    "ModuleApproximator",
    "SparseApproximator",
    "make_approximator",
]


def make_approximator(module: nn.Module, input_count: int) -> ModuleApproximator:
    """Wrap ``module``, whose input has ``input_count`` columns, in the fastest back end that supports it."""
    layers = get_plain_layers(module)
    if layers and SparseApproximator.supports_layers(layers):
        return SparseApproximator(module, layers, input_count)
    if layers and CompiledApproximator.supports_layers(layers):
        return CompiledApproximator(module, layers)
    approximator, layers = AutogradApproximator(module), get_applied_layers(module)
    approximator.has_supported_layers = bool(layers) and (
        SparseApproximator.supports_layers(layers) or CompiledApproximator.supports_layers(layers)
    )
    return approximator
