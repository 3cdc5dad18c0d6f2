"""Custom torch layers, and functions that decompose a module into a sequence of layers."""

import torch as th
from torch import nn


class SparseLinear(nn.Module):
    """A linear map of binary features, given as the indices of the active ones. ``weight`` has one row per feature."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True):
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(th.zeros(in_features, out_features))
        self.bias = nn.Parameter(th.zeros(out_features)) if bias else None

    def forward(self, indices: th.Tensor) -> th.Tensor:
        output = self.weight[indices.long()].sum(dim=1)
        return output if self.bias is None else output + self.bias


class SharedLinear(nn.Module):
    """Computes preferences θ·x(s, a) with one θ for all actions. The input concatenates x(s, a) over the actions."""

    def __init__(self, n_features: int, n_actions: int):
        super().__init__()
        self.in_features, self.out_features = n_features * n_actions, n_actions
        self.weight = nn.Parameter(th.zeros(1, n_features))

    def forward(self, features: th.Tensor) -> th.Tensor:
        return features.reshape(features.shape[0], self.out_features, -1) @ self.weight[0]


class LogStd(nn.Module):
    """Outputs a Gaussian's [μ, log σ]: appends ``log_std`` to μ, or adds it to a state-dependent log σ.

    :param logit_count: The number of columns before μ, which are passed through.
    """

    logit_count = 0  # The value for a pickled layer that lacks the attribute.

    def __init__(self, size: int, log_std_init: float, learned: bool, logit_count: int = 0):
        super().__init__()
        self.size, self.logit_count = size, logit_count
        initial_values = th.full((size,), float(log_std_init))
        self.log_std: th.Tensor = nn.Parameter(initial_values) if learned else nn.Buffer(initial_values)

    @property
    def log_std_start(self) -> int:
        """The index of the first output that is a log σ."""
        return self.logit_count + self.size

    @property
    def output_count(self) -> int:
        return self.log_std_start + self.size

    def forward(self, output: th.Tensor) -> th.Tensor:
        leading_columns, state_log_std = output[:, : self.log_std_start], output[:, self.log_std_start :]
        if not state_log_std.shape[1]:
            state_log_std = th.zeros_like(leading_columns[:, self.logit_count :])
        return th.cat([leading_columns, self.log_std + state_log_std], dim=1)


def get_hooks(module: nn.Module) -> list[dict]:
    """Return the registries of the hooks that can change the output or the gradient of ``module``."""
    return [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks]


def _flatten_sequential(module: nn.Module) -> list[nn.Module]:
    return (
        [leaf for child in module for leaf in _flatten_sequential(child)] if type(module) is nn.Sequential else [module]
    )


def get_applied_layers(module: nn.Module) -> list[nn.Module]:
    """Return the layers of nested ``Sequential`` modules, except those that are the identity in eval mode."""
    return [layer for layer in _flatten_sequential(module) if type(layer) not in (nn.Identity, nn.Dropout)]


def get_plain_layers(module: nn.Module) -> list[nn.Module] | None:
    """Return the layers that ``module`` applies in eval mode, or None if the kernels cannot reproduce it.

    Hooks, a patched ``forward``, tied weights, mixed dtypes and a GPU all give None.
    """
    if any(any(get_hooks(submodule)) or "forward" in vars(submodule) for submodule in module.modules()):
        return None
    layers = get_applied_layers(module)
    parameters = [parameter for layer in layers for parameter in layer.parameters(recurse=False)]
    if list(map(id, parameters)) != list(map(id, module.parameters())):  # Tied or external parameters.
        return None
    if any(
        parameter.device.type != "cpu" or parameter.dtype != parameters[0].dtype or parameter._backward_hooks
        for parameter in parameters
    ):
        return None
    return layers
