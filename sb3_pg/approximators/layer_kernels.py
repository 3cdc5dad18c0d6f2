"""The forward, reverse and tangent passes over a stack of dense layers.

``table`` has one row per layer: its kind, its input and output widths, the offsets of its weight and bias in the flat
weights, the offset of its output on the tape, and the first output to which its bias applies. An offset beyond the end
of a vector means that the parameter is absent or, in a vector of the trainable weights, frozen. The tape holds the
input, then each layer's output followed by the values that its derivative needs. Each of these is a contiguous block of
n rows, as BLAS requires.
"""

import math

import numpy as np

from sb3_pg.jit import add_product, subroutine, view_flat, view_matrix, view_slice
from sb3_pg.jit.series import exp, tanh

LINEAR, LOG_STD, SCALE, NORM, LEAKY_RELU, TANH, SIGMOID, SILU, ELU, GELU = range(10)
#: The minimum number of samples and of outputs for which a matrix product uses BLAS.
MIN_BLAS_SIZE = 4
_MIN_ROW_LOOP_WIDTH = 16


@subroutine
def _get_layer(table: np.ndarray, i: int) -> tuple[int, int, int, int, int, int, int]:
    """Return row ``i`` of ``table`` as a tuple."""
    return table[i, 0], table[i, 1], table[i, 2], table[i, 3], table[i, 4], table[i, 5], table[i, 6]


@subroutine
def _should_use_blas(kind: int, n: int, n_out: int) -> bool:
    return kind == LINEAR and min(n, n_out) >= MIN_BLAS_SIZE


@subroutine
def _add_scaled(factor: float, x: np.ndarray, y: np.ndarray) -> None:
    """Apply y += factor × x, over the length of ``y``."""
    for j in range(len(y)):
        y[j] += factor * x[j]


@subroutine
def _add_products(a: np.ndarray, b: np.ndarray, y: np.ndarray) -> None:
    """Apply y += a × b, over the length of ``y``."""
    for j in range(len(y)):
        y[j] += a[j] * b[j]


@subroutine
def _copy_vector(x: np.ndarray, y: np.ndarray) -> None:
    for j in range(len(y)):
        y[j] = x[j]


@subroutine
def _fill_zeros(y: np.ndarray) -> None:
    for j in range(len(y)):
        y[j] = 0


@subroutine
def _apply_activation(kind: int, constant: float, x: np.ndarray, y: np.ndarray, derivative: np.ndarray) -> None:
    """Write the activation function ``kind`` of ``x`` to ``y``, and its derivative to ``derivative``."""
    if kind == LEAKY_RELU:
        one, negative_slope = x.dtype.type(1), x.dtype.type(constant)
        for j in range(len(x)):
            derivative[j] = one if x[j] > 0 else negative_slope
            y[j] = derivative[j] * x[j]
    elif kind == TANH:
        for j in range(len(x)):
            t = tanh(x[j], x.dtype.type)
            y[j], derivative[j] = t, x.dtype.type(1) - t * t
    elif kind == GELU:
        for j in range(len(x)):
            cdf = 0.5 + 0.5 * math.erf(x[j] * math.sqrt(0.5))
            y[j], derivative[j] = x[j] * cdf, cdf + x[j] * exp(-0.5 * x[j] * x[j]) / math.sqrt(2 * math.pi)
    else:
        for j in range(len(x)):
            u = np.float64(x[j])
            e = exp(u)
            s = e / (1 + e)
            y[j] = s if kind == SIGMOID else u * s if kind == SILU else u if u > 0 else constant * (e - 1)
            elu_derivative = 1.0 if u > 0 else constant * e
            derivative[j] = (
                s * (1 - s) if kind == SIGMOID else s * (1 + u * (1 - s)) if kind == SILU else elu_derivative
            )


@subroutine
def _get_four_rows(matrix: np.ndarray, i: int, width: int) -> tuple[np.ndarray, ...]:
    """Return views of rows ``i`` to ``i + 3`` of the flat ``matrix``."""
    first, second = view_slice(matrix, i * width, width), view_slice(matrix, (i + 1) * width, width)
    return first, second, view_slice(matrix, (i + 2) * width, width), view_slice(matrix, (i + 3) * width, width)


@subroutine
def _add_matrix_product(matrix: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    """Apply y += W x for one sample. It processes four rows at a time, to reuse the loads of x and overlap the sums."""
    width, i = len(x), 0
    while i + 4 <= len(y):
        first, second, third, fourth = _get_four_rows(matrix, i, width)
        a = b = c = d = y.dtype.type(0)
        for j in range(width):
            a, b, c, d = a + first[j] * x[j], b + second[j] * x[j], c + third[j] * x[j], d + fourth[j] * x[j]
        y[i], y[i + 1], y[i + 2], y[i + 3] = y[i] + a, y[i + 1] + b, y[i + 2] + c, y[i + 3] + d
        i += 4
    for k in range(i, len(y)):
        row, total = view_slice(matrix, k * width, width), y.dtype.type(0)
        for j in range(width):
            total += row[j] * x[j]
        y[k] += total


@subroutine
def _add_transposed_product(matrix: np.ndarray, c: np.ndarray, y: np.ndarray) -> None:
    """Apply y += Wᵀc for one sample, four rows at a time."""
    width, i = len(y), 0
    while i + 4 <= len(c):
        first, second, third, fourth = _get_four_rows(matrix, i, width)
        c0, c1, c2, c3 = c[i], c[i + 1], c[i + 2], c[i + 3]
        for j in range(width):
            y[j] += c0 * first[j] + c1 * second[j] + c2 * third[j] + c3 * fourth[j]
        i += 4
    for k in range(i, len(c)):
        _add_scaled(c[k], view_slice(matrix, k * width, width), y)


@subroutine
def _add_outer_product(c: np.ndarray, x: np.ndarray, matrix: np.ndarray) -> None:
    """Apply W += c xᵀ. For short rows, the inner loop runs over a column, which reduces the loop overhead."""
    width = len(x)
    if width < _MIN_ROW_LOOP_WIDTH:
        for j in range(width):
            value, column = x[j], view_slice(matrix, j, len(matrix) - j)
            for k in range(len(c)):
                column[np.uint64(k * width)] += value * c[k]
    else:
        for k in range(len(c)):
            _add_scaled(c[k], x, view_slice(matrix, k * width, width))


@subroutine
def _add_affine(
    kind: int,
    n: int,
    x: np.ndarray,
    weights: np.ndarray,
    weight_offset: int,
    bias_offset: int,
    first_biased_output: int,
    y: np.ndarray,
) -> None:
    """Apply y += W x + b, where W is a matrix (LINEAR), a diagonal (SCALE) or the padded identity (LOG_STD)."""
    n_in, n_out, one = len(x) // n, len(y) // n, y.dtype.type(1)
    uses_blas = _should_use_blas(kind, n, n_out)
    if uses_blas and weight_offset < len(weights):
        add_product(
            view_matrix(x, n),
            False,
            view_matrix(view_slice(weights, weight_offset, n_out * n_in), n_out),
            True,
            view_matrix(y, n),
        )
    for s in range(n):
        x_row, y_row = view_slice(x, s * n_in, n_in), view_slice(y, s * n_out, n_out)
        if weight_offset < len(weights) and not uses_blas:
            if kind == LINEAR:
                _add_matrix_product(view_slice(weights, weight_offset, n_out * n_in), x_row, y_row)
            elif kind == SCALE:
                _add_products(view_slice(weights, weight_offset, n_out), x_row, y_row)
            else:
                _add_scaled(one, x_row, view_slice(y_row, 0, n_in))
        if bias_offset < len(weights):
            _add_scaled(
                one,
                view_slice(weights, bias_offset, n_out - first_biased_output),
                view_slice(y_row, first_biased_output, n_out - first_biased_output),
            )


@subroutine
def _apply_layer_norm(epsilon: float, x: np.ndarray, y: np.ndarray) -> float:
    """Write the layer normalisation of one sample ``x`` to ``y``, and return its inverse standard deviation."""
    float_type, mean, variance = y.dtype.type, 0.0, 0.0
    for j in range(len(x)):
        mean += x[j]
    center = float_type(mean / len(x))
    for j in range(len(x)):
        y[j] = x[j] - center
        variance += y[j] * y[j]
    inverse_std = float_type(1 / math.sqrt(variance / len(x) + epsilon))
    for j in range(len(x)):
        y[j] *= inverse_std
    return inverse_std


@subroutine
def _add_symmetric_product(
    kind: int, n: int, tape: np.ndarray, tape_offset: int, v: np.ndarray, result: np.ndarray
) -> None:
    """Apply result += J v for a layer without weights. J is symmetric, so the pullback and the pushforward share it."""
    width, float_type = len(v) // n, v.dtype.type
    if kind != NORM:
        _add_products(view_slice(tape, n * (tape_offset + width), len(v)), v, result)
        return
    for s in range(n):
        y, u, out = (
            view_slice(tape, n * tape_offset + s * width, width),
            view_slice(v, s * width, width),
            view_slice(result, s * width, width),
        )
        mean = projection = float_type(0)
        for j in range(width):
            mean += u[j]
            projection += u[j] * y[j]
        mean, projection, inverse_std = (
            float_type(mean / width),
            float_type(projection / width),
            tape[n * (tape_offset + width) + s],
        )
        for j in range(width):
            out[j] += inverse_std * (u[j] - mean - projection * y[j])


@subroutine
def forward(
    weights: np.ndarray,
    table: np.ndarray,
    constants: np.ndarray,
    n: int,
    inputs: np.ndarray,
    tape: np.ndarray,
    outputs: np.ndarray,
) -> None:
    """Run the layers on the flat ``inputs`` of ``n`` samples, and write ``tape`` and ``outputs``."""
    x = view_slice(tape, 0, len(inputs))
    _copy_vector(inputs, x)
    for i in range(len(table) if n else 0):
        kind, n_in, n_out, weight_offset, bias_offset, tape_offset, first_biased_output = _get_layer(table, i)
        y = view_slice(tape, n * tape_offset, n * n_out)
        if kind < NORM:
            _fill_zeros(y)
            _add_affine(kind, n, x, weights, weight_offset, bias_offset, first_biased_output, y)
        elif kind == NORM:
            for s in range(n):
                inverse_std = _apply_layer_norm(
                    constants[i], view_slice(x, s * n_in, n_in), view_slice(y, s * n_in, n_in)
                )
                tape[n * (tape_offset + n_out) + s] = inverse_std
        else:
            _apply_activation(kind, constants[i], x, y, view_slice(tape, n * (tape_offset + n_out), n * n_out))
        x = y
    _copy_vector(x, view_slice(outputs, 0, len(x)))


@subroutine
def _add_weight_gradient(
    kind: int,
    n: int,
    x: np.ndarray,
    c: np.ndarray,
    weight_offset: int,
    bias_offset: int,
    first_biased_output: int,
    out: np.ndarray,
) -> None:
    """Add the gradient of one layer's weight and bias to ``out``. Each row sums a consecutive group of samples."""
    n_in, n_out, size, one = len(x) // n, len(c) // n, out.shape[1], c.dtype.type(1)
    uses_blas = _should_use_blas(kind, n, n_out) and len(out) == 1
    if uses_blas and weight_offset < size:
        add_product(
            view_matrix(c, n),
            True,
            view_matrix(x, n),
            False,
            view_matrix(view_slice(view_flat(out), weight_offset, n_out * n_in), n_out),
        )
    samples_per_row = n // len(out)
    for s in range(n):
        x_row, c_row = view_slice(x, s * n_in, n_in), view_slice(c, s * n_out, n_out)
        row = view_slice(view_flat(out), s // samples_per_row * size, size)
        if kind == LINEAR and weight_offset < size and not uses_blas:
            _add_outer_product(c_row, x_row, view_slice(row, weight_offset, n_out * n_in))
        elif kind == SCALE and weight_offset < size:
            _add_products(c_row, x_row, view_slice(row, weight_offset, n_out))
        if bias_offset < size:
            _add_scaled(
                one,
                view_slice(c_row, first_biased_output, n_out - first_biased_output),
                view_slice(row, bias_offset, n_out - first_biased_output),
            )


@subroutine
def _add_input_gradient(
    kind: int, n: int, c: np.ndarray, weights: np.ndarray, weight_offset: int, input_gradient: np.ndarray
) -> None:
    """Apply input_gradient += Wᵀc for ``n`` samples."""
    n_in, n_out = len(input_gradient) // n, len(c) // n
    if _should_use_blas(kind, n, n_out):
        add_product(
            view_matrix(c, n),
            False,
            view_matrix(view_slice(weights, weight_offset, n_out * n_in), n_out),
            False,
            view_matrix(input_gradient, n),
        )
        return
    for s in range(n):
        gradient_row, c_row = view_slice(input_gradient, s * n_in, n_in), view_slice(c, s * n_out, n_out)
        if kind == LINEAR:
            _add_transposed_product(view_slice(weights, weight_offset, n_out * n_in), c_row, gradient_row)
        elif kind == SCALE:
            _add_products(c_row, view_slice(weights, weight_offset, n_in), gradient_row)
        else:
            _add_scaled(c.dtype.type(1), c_row, gradient_row)


@subroutine
def pullback(
    weights: np.ndarray,
    table: np.ndarray,
    n: int,
    tape: np.ndarray,
    c: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
    to_input: bool,
) -> None:
    """Add cᵀ ∂f/∂θ to ``out`` or, if ``to_input``, write cᵀ ∂f/∂x to it."""
    for i in range(len(table) - 1 if n else -1, -1, -1):
        kind, n_in, _, weight_offset, bias_offset, tape_offset, first_biased_output = _get_layer(table, i)
        if kind < NORM and not to_input:
            _add_weight_gradient(
                kind,
                n,
                view_slice(tape, n * table[i - 1, 5] if i else 0, n * n_in),
                c,
                weight_offset,
                bias_offset,
                first_biased_output,
                out,
            )
        if i == 0 and not to_input:
            return
        input_gradient = view_slice(view_flat(scratch), i % 2 * scratch.shape[1], n * n_in) if i else view_flat(out)
        _fill_zeros(input_gradient)
        if kind < NORM:
            _add_input_gradient(kind, n, c, weights, weight_offset, input_gradient)
        else:
            _add_symmetric_product(kind, n, tape, tape_offset, c, input_gradient)
        c = input_gradient


@subroutine
def pushforward(
    weights: np.ndarray,
    table: np.ndarray,
    n: int,
    tape: np.ndarray,
    v: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write (∂f/∂θ) v to ``out``. The first layer is always LINEAR."""
    tangent, absent_offset = view_slice(out, 0, 0), len(weights)
    for i in range(len(table) if n else 0):
        kind, n_in, n_out, weight_offset, bias_offset, tape_offset, first_biased_output = _get_layer(table, i)
        result = view_slice(view_flat(scratch), i % 2 * scratch.shape[1], n * n_out)
        _fill_zeros(result)
        if kind < NORM:  # d(W x + b) = dW x + db + W dx
            x = view_slice(tape, n * table[i - 1, 5] if i else 0, n * n_in)
            direction_offset = absent_offset if kind == LOG_STD else weight_offset
            _add_affine(kind, n, x, v, direction_offset, bias_offset, first_biased_output, result)
            if i:
                _add_affine(kind, n, tangent, weights, weight_offset, absent_offset, first_biased_output, result)
        else:
            _add_symmetric_product(kind, n, tape, tape_offset, tangent, result)
        tangent = result
    _copy_vector(tangent, out)
