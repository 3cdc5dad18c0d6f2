"""The back end for sequences of Linear, LayerNorm and standard activation layers on the CPU."""

from typing import Any

import numpy as np
from torch import nn

from sb3_pg.approximators import layer_kernels as kernels
from sb3_pg.approximators.dense import DenseTape
from sb3_pg.approximators.linear import LinearTape
from sb3_pg.approximators.tape import Tape
from sb3_pg.policies.approximators.base import ModuleApproximator
from sb3_pg.policies.approximators.layers import LogStd, SharedLinear

_ACTIVATIONS = {
    nn.ReLU: kernels.LEAKY_RELU,
    nn.LeakyReLU: kernels.LEAKY_RELU,
    nn.Tanh: kernels.TANH,
    nn.Sigmoid: kernels.SIGMOID,
    nn.SiLU: kernels.SILU,
    nn.ELU: kernels.ELU,
    nn.GELU: kernels.GELU,
}


def _is_supported_layer(layer: nn.Module) -> bool:
    if type(layer) is nn.LayerNorm:
        return len(layer.normalized_shape) == 1
    if type(layer) is nn.GELU:
        return layer.approximate == "none"
    if type(layer) is nn.Linear:
        return layer.weight.ndim == 2
    return type(layer) is LogStd or type(layer) in _ACTIVATIONS


def _check_vector_shapes(layer: nn.Module, width: int, *tensors: Any) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.shape != (width,):
            raise ValueError(f"{layer} has a weight of shape {tuple(tensor.shape)}, expected {(width,)}")


class CompiledApproximator(ModuleApproximator):
    """Runs the layers in compiled kernels, on the torch parameters' own memory."""

    name = "compiled"

    @staticmethod
    def supports_layers(layers: list[nn.Module]) -> bool:
        if type(layers[0]) is SharedLinear:
            return len(layers) == 1 and layers[0].in_features % layers[0].out_features == 0
        return type(layers[0]) is nn.Linear and all(map(_is_supported_layer, layers))

    def __init__(self, module: nn.Module, layers: list[nn.Module]):
        super().__init__(module, [buffer for layer in layers if type(layer) is LogStd for buffer in layer.buffers()])
        first_layer = layers[0]
        assert isinstance(first_layer, (nn.Linear, SharedLinear))
        self.input_count = first_layer.in_features
        #: The number of rows per sample: ``SharedLinear`` processes each action as a separate row.
        self.rows_per_sample = first_layer.out_features if isinstance(first_layer, SharedLinear) else 1
        self._table_rows: list[list[int]] = []
        self._constants: list[float] = []
        self._width = self._tape_width = self.input_count // self.rows_per_sample
        for layer in layers:
            self._append_layer(layer)
        self.table = np.array(self._table_rows, np.int64)
        self.constants = np.array(self._constants, np.float64)
        self._max_width = int(self.table[:, 2].max())
        self.output_count = self._width * self.rows_per_sample
        if not self.table[:, 1:3].all():
            raise ValueError(f"{module} has a layer of no units, expected at least 1")

    def _append_layer(self, layer: nn.Module) -> None:
        """Append the rows of the layer table that implement ``layer``."""
        get_offset, width = self._get_offset, self._width
        if isinstance(layer, (nn.Linear, SharedLinear)):
            self._check_input_width(layer, layer.weight.shape[1])
            _check_vector_shapes(layer, len(layer.weight), getattr(layer, "bias", None))
            self._append_operation(
                kernels.LINEAR, len(layer.weight), 0, get_offset(layer.weight), get_offset(getattr(layer, "bias", None))
            )
        elif isinstance(layer, LogStd):
            self._check_input_width(layer, layer.log_std_start, layer.output_count)
            _check_vector_shapes(layer, layer.size, layer.log_std)
            self._append_operation(
                kernels.LOG_STD,
                layer.output_count,
                0,
                0,
                get_offset(layer.log_std),
                first_biased_output=layer.log_std_start,
            )
        elif isinstance(layer, nn.LayerNorm):
            self._check_input_width(layer, layer.normalized_shape[0])
            _check_vector_shapes(layer, width, layer.weight, layer.bias)
            self._append_operation(kernels.NORM, width, 1, constant=layer.eps)
            if layer.weight is not None:
                self._append_operation(kernels.SCALE, width, 0, get_offset(layer.weight), get_offset(layer.bias))
        else:
            constant = getattr(layer, "negative_slope", getattr(layer, "alpha", 0.0))
            self._append_operation(_ACTIVATIONS[type(layer)], width, width, constant=constant)

    def _check_input_width(self, layer: nn.Module, *widths: int) -> None:
        if self._width not in widths:
            raise ValueError(f"{layer} cannot follow a layer with {self._width} outputs: it expects {widths[0]} inputs")

    def _append_operation(
        self,
        kind: int,
        output_count: int,
        cached_count: int,
        weight_offset: int = 0,
        bias_offset: int = 0,
        constant: float = 0.0,
        first_biased_output: int = 0,
    ) -> None:
        """Append one operation to the layer table.

        :param cached_count: The number of extra tape values per row that the operation stores for its derivative.
        :param weight_offset: The index of its weights in ``flat``.
        :param bias_offset: The index of its bias in ``flat``.
        :param first_biased_output: The index of the first output to which the bias is added.
        """
        self._table_rows.append(
            [kind, self._width, output_count, weight_offset, bias_offset, self._tape_width, first_biased_output]
        )
        self._constants.append(constant)
        self._width = output_count
        self._tape_width += output_count + cached_count

    def create_tape(self, capacity: int, weights: np.ndarray | None = None) -> Tape:
        row_count, (first_row, *other_rows) = capacity * self.rows_per_sample, self._table_rows
        fields = {
            "outputs": np.empty((capacity, self.output_count), self.dtype),
            "input_size": self.input_count,
            "size": self.size,
            "weights": self.flat if weights is None else weights.reshape(self.flat.shape),
        }
        is_single_layer = self.rows_per_sample == 1 and [row[0] for row in other_rows] in ([], [kernels.LOG_STD])
        if is_single_layer and min(capacity, first_row[2]) < kernels.MIN_BLAS_SIZE:
            offsets = {
                "matrix_offset": first_row[3],
                "bias_offset": first_row[4],
                "log_std_offset": other_rows[0][4] if other_rows else len(self.flat),
                "log_std_start": other_rows[0][6] if other_rows else self.output_count,
            }
            x = np.empty((capacity, self.input_count), self.dtype)
            return LinearTape(self.dtype, **fields, **offsets, width=first_row[2], x=x)
        return DenseTape(
            self.dtype,
            **fields,
            layer_table=self.table,
            layer_constants=self.constants,
            rows_per_sample=self.rows_per_sample,
            activations=np.empty(row_count * self._tape_width, self.dtype),
            scratch=np.empty((2, row_count * self._max_width), self.dtype),
        )
