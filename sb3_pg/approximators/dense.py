"""The tape of a stack of dense layers."""

import numpy as np

from sb3_pg.approximators import layer_kernels as kernels
from sb3_pg.approximators.gradient_buffer import GradientBuffer
from sb3_pg.approximators.tape import Tape
from sb3_pg.jit import Floats, IndexMatrix, Matrix, Vector, kernel, view_flat


class DenseTape(Tape):
    """The tape of an MLP. ``layer_kernels`` documents the layout of ``layer_table`` and ``activations``."""

    weights: Vector
    layer_table: IndexMatrix
    layer_constants: Floats
    rows_per_sample: int
    activations: Vector
    #: Two buffers that alternately hold the derivatives of consecutive layers.
    scratch: Matrix
    checks_bounds = False

    @kernel
    def forward(self, x: Matrix) -> None:
        self.start_forward(x)
        row_count = self.count * self.rows_per_sample
        kernels.forward(
            self.weights,
            self.layer_table,
            self.layer_constants,
            row_count,
            view_flat(x),
            self.activations,
            view_flat(self.outputs),
        )

    @kernel
    def pullback(self, c: Matrix, out: GradientBuffer) -> None:
        self.check_cotangent(c)
        self.check_buffer(out)
        if out.sparse:
            raise ValueError("Expected a dense buffer for the gradient of a dense layer, got a sparse one")
        self.backward(c, out.data, False)

    @kernel
    def compute_input_gradient(self, c: Matrix) -> Matrix:
        self.check_cotangent(c)
        result = np.empty((self.count, self.input_size), c.dtype)
        self.backward(c, result, True)
        return result

    @kernel
    def backward(self, c: Matrix, out: Matrix, to_input: bool) -> None:
        """Add cᵀ ∂f/∂θ to ``out`` or, if ``to_input``, write cᵀ ∂f/∂x to it."""
        row_count = self.count * self.rows_per_sample
        kernels.pullback(
            self.weights, self.layer_table, row_count, self.activations, view_flat(c), self.scratch, out, to_input
        )

    @kernel
    def pushforward(self, w: Vector) -> Matrix:
        self.check_direction(w)
        result = np.empty((self.count, self.outputs.shape[1]), w.dtype)
        kernels.pushforward(
            self.weights,
            self.layer_table,
            self.count * self.rows_per_sample,
            self.activations,
            w,
            self.scratch,
            view_flat(result),
        )
        return result
