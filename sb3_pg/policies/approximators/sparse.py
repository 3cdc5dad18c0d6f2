"""The back end for linear maps of tiles and one-hot features. Its cost is proportional to the active features."""

import numpy as np
from torch import nn

from sb3_pg.approximators.linear import SparseTape
from sb3_pg.approximators.tape import Tape
from sb3_pg.policies.approximators.base import ModuleApproximator
from sb3_pg.policies.approximators.layers import LogStd, SparseLinear


class SparseApproximator(ModuleApproximator):
    """Runs a ``SparseLinear`` and an optional ``LogStd``. The inputs are the indices of the active features."""

    name = "sparse"
    sparse = True

    @staticmethod
    def supports_layers(layers: list[nn.Module]) -> bool:
        first_layer, last_layer = layers[0], layers[-1]
        if type(first_layer) is not SparseLinear or len(layers) == 1:
            return type(first_layer) is SparseLinear
        return (
            len(layers) == 2
            and type(last_layer) is LogStd
            and first_layer.weight.shape[1] in (last_layer.log_std_start, last_layer.output_count)
        )

    def __init__(self, module: nn.Module, layers: list[nn.Module], input_count: int):
        linear, last_layer = layers[0], layers[-1]
        assert isinstance(linear, SparseLinear)
        super().__init__(module, last_layer.buffers())
        log_std = last_layer.log_std if isinstance(last_layer, LogStd) else None
        self.input_count, (self.feature_count, self.width) = input_count, linear.weight.shape
        self.output_count = last_layer.output_count if isinstance(last_layer, LogStd) else self.width
        self.log_std_start = last_layer.log_std_start if isinstance(last_layer, LogStd) else self.width
        if linear.bias is not None and linear.bias.shape != (self.width,):
            raise ValueError(f"{linear} has {self.width} outputs, but a bias of shape {tuple(linear.bias.shape)}")
        if isinstance(last_layer, LogStd) and last_layer.log_std.shape != (last_layer.size,):
            raise ValueError(f"log_std has shape {tuple(last_layer.log_std.shape)}, expected {(last_layer.size,)}")
        tensors = {"matrix_offset": linear.weight, "bias_offset": linear.bias, "log_std_offset": log_std}
        self.offsets = {name: self._get_offset(tensor) for name, tensor in tensors.items()}

    def create_tape(self, capacity: int, weights: np.ndarray | None = None) -> Tape:
        return SparseTape(
            self.dtype,
            outputs=np.empty((capacity, self.output_count), self.dtype),
            input_size=self.input_count,
            size=self.size,
            active_offsets=np.empty((capacity, self.input_count), np.int64),
            weights=self.flat if weights is None else weights.reshape(self.flat.shape),
            feature_count=self.feature_count,
            width=self.width,
            log_std_start=self.log_std_start,
            **self.offsets,
        )
