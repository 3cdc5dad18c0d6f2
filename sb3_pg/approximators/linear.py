"""Tapes of one linear layer with an optional ``LogStd``. For few weights, ``DenseTape``'s overhead would dominate."""

import numpy as np

from sb3_pg.approximators.gradient_buffer import GradientBuffer
from sb3_pg.approximators.tape import Tape
from sb3_pg.jit import IndexMatrix, Matrix, Vector, copy, kernel


class _OneLayerTape(Tape):
    """The base class of the tapes of a single linear layer."""

    weights: Vector
    #: The number of outputs of the linear layer.
    width: int
    #: The offset of each parameter in the weights. A parameter at or beyond the end of a vector counts as zero.
    matrix_offset: int
    bias_offset: int
    log_std_offset: int
    #: The index of the first output that is a log σ.
    log_std_start: int
    checks_bounds = False

    def store_inputs(self, x: Matrix) -> None:
        """Store the inputs ``x`` for the derivatives."""
        raise NotImplementedError

    def compute_output(self, weights: Vector, i: int, j: int) -> float:
        """Return output ``j`` of sample ``i``, without its bias."""
        raise NotImplementedError

    def add_gradient(self, out: GradientBuffer, row: int, i: int, j: int, c: float) -> None:
        """Add ``c`` times the gradient of output ``j`` of sample ``i``, with respect to the matrix, to
        ``out.data[row]``.
        """
        raise NotImplementedError

    @kernel
    def forward(self, x: Matrix) -> None:
        self.start_forward(x)
        self.store_inputs(x)
        self.write_outputs(self.weights, self.outputs)

    @kernel
    def pushforward(self, w: Vector) -> Matrix:
        self.check_direction(w)
        result = np.empty((self.count, self.outputs.shape[1]), w.dtype)
        self.write_outputs(w, result)  # The map is linear in its weights.
        return result

    def write_outputs(self, weights: Vector, y: Matrix) -> None:
        """Write the outputs for the stored inputs and the given ``weights`` to ``y``."""
        width, log_std_start, bias_offset, log_std_offset = (
            self.width,
            self.log_std_start,
            self.bias_offset,
            self.log_std_offset,
        )
        for i in range(self.count):
            for j in range(y.shape[1]):
                total = weights.dtype.type(0)
                if j < width and self.matrix_offset < len(weights):
                    total += self.compute_output(weights, i, j)
                if j < width and bias_offset < len(weights):
                    total += weights[np.uint64(bias_offset + j)]
                if j >= log_std_start and log_std_offset < len(weights):
                    total += weights[np.uint64(log_std_offset + j - log_std_start)]
                y[i, j] = total

    @kernel
    def pullback(self, c: Matrix, out: GradientBuffer) -> None:
        self.check_cotangent(c)
        self.check_buffer(out)
        width, log_std_start, size = self.width, self.log_std_start, self.size
        for i in range(self.count):
            row = i if len(out.data) > 1 else 0
            for j in range(c.shape[1]):
                if j < width and self.matrix_offset < size:
                    self.add_gradient(out, row, i, j, c[i, j])
                if j < width and self.bias_offset < size:
                    out.add_entry(row, self.bias_offset + j, c[i, j])
                if j >= log_std_start and self.log_std_offset < size:
                    out.add_entry(row, self.log_std_offset + j - log_std_start, c[i, j])


class LinearTape(_OneLayerTape):
    """The tape of an ``nn.Linear``, whose matrix has one row per output."""

    x: Matrix

    def store_inputs(self, x: Matrix) -> None:
        copy(x, self.x[: len(x)])

    def compute_output(self, weights: Vector, i: int, j: int) -> float:
        x, start, total = self.x, np.uint64(self.matrix_offset + j * self.input_size), weights.dtype.type(0)
        for k in range(x.shape[1]):
            total += weights[start + np.uint64(k)] * x[i, k]
        return total

    def add_gradient(self, out: GradientBuffer, row: int, i: int, j: int, c: float) -> None:
        if out.sparse:
            raise ValueError("Expected a dense buffer for the gradient of a dense layer, got a sparse one")
        x, data, start = self.x, out.data, np.uint64(self.matrix_offset + j * self.input_size)
        for k in range(x.shape[1]):
            data[np.uint64(row), start + np.uint64(k)] += c * x[i, k]

    @kernel
    def compute_input_gradient(self, c: Matrix) -> Matrix:
        self.check_cotangent(c)
        result = np.zeros((self.count, self.input_size), c.dtype)
        for i in range(self.count):
            for j in range(self.width):
                for k in range(self.input_size):
                    result[i, k] += c[i, j] * self.weights[self.matrix_offset + j * self.input_size + k]
        return result


class SparseTape(_OneLayerTape):
    """The tape of a ``SparseLinear``, whose matrix has one row per feature. The inputs are active feature indices."""

    feature_count: int
    #: For each sample, the offset in the weights of each active feature's row.
    active_offsets: IndexMatrix

    def store_inputs(self, x: Matrix) -> None:
        active_offsets, feature_count, matrix_offset, width = (
            self.active_offsets,
            self.feature_count,
            self.matrix_offset,
            self.width,
        )
        for i in range(len(x)):
            for k in range(x.shape[1]):
                if not 0 <= x[i, k] < feature_count:
                    raise ValueError(
                        "A feature index is outside the weight matrix: expected 0 <= index < feature_count"
                    )
                active_offsets[i, k] = matrix_offset + np.int64(x[i, k]) * width

    def compute_output(self, weights: Vector, i: int, j: int) -> float:
        active_offsets, total = self.active_offsets, weights.dtype.type(0)
        for k in range(active_offsets.shape[1]):
            total += weights[np.uint64(active_offsets[i, k] + j)]
        return total

    def add_gradient(self, out: GradientBuffer, row: int, i: int, j: int, c: float) -> None:
        active_offsets = self.active_offsets
        for k in range(active_offsets.shape[1]):
            out.add_entry(row, active_offsets[i, k] + j, c)
