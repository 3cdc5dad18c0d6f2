"""Run-time conditions under which Numba's result differs from the interpreter's, and replacement functions.

Each predicate is compiled by Numba. It takes the result of an operation, and then its operands.
"""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

_INT64_MIN = -(2**63)


def has_zero_divisor(result: Any, left: Any, right: Any) -> Any:
    return right == 0


def overflows_addition(result: Any, left: Any, right: Any) -> Any:
    return (left ^ result) & (right ^ result) < 0


def overflows_subtraction(result: Any, left: Any, right: Any) -> Any:
    return (left ^ right) & (left ^ result) < 0


def overflows_multiplication(result: Any, left: Any, right: Any) -> Any:
    return abs(float(left) * float(right) - result) > 2.0**62


def overflows_division(result: Any, left: Any, right: Any) -> Any:
    return left == _INT64_MIN and right == -1


def overflows_negation(result: Any, value: Any) -> Any:
    return value == _INT64_MIN


def overflows_integer_power(result: Any, base: Any, exponent: Any) -> Any:
    return np.any(np.abs(np.power(base * 1.0, exponent)) >= 2.0**63)


def overflows_left_shift(result: Any, value: Any, count: Any) -> Any:
    return result >> count != value


def has_negative_right_operand(result: Any, left: Any, right: Any) -> Any:
    return np.any(right < 0)


def exceeds_shift_width(result: Any, value: Any, count: Any) -> Any:
    return np.any(count < 0) or np.any(count >= 8 * np.asarray(result).itemsize)


def inverts_zero(result: Any, base: Any, exponent: Any) -> Any:
    return base == 0 and -math.inf < exponent < 0


def has_complex_power(result: Any, base: Any, exponent: Any) -> Any:
    return -math.inf < base < 0 and math.isfinite(exponent) and exponent != np.floor(exponent)


def compares_rounded_integer(result: Any, left: Any, right: Any) -> Any:
    return float(left) == float(right) and 2.0**53 <= abs(float(left))


def creates_nan(result: Any, operands: Any) -> Any:
    for value in operands:
        if math.isnan(value):
            return False
    return math.isnan(result)


def creates_infinity(result: Any, operands: Any) -> Any:
    for value in operands:
        if not math.isfinite(value):
            return False
    return math.isinf(result)


def has_gamma_pole(result: Any, value: Any) -> Any:
    return -math.inf < value <= 0 and value == np.floor(value)


def has_nan_operand(result: Any, value: Any) -> Any:
    return math.isnan(value)


def has_infinite_operand(result: Any, value: Any) -> Any:
    return math.isinf(value)


def exceeds_int64(result: Any, value: Any) -> Any:
    return not -(2.0**63) <= value < 2.0**63


def overflows_sum(result: Any, values: Any) -> Any:
    total = 0.0
    for value in values:
        total += value
    return abs(total - result) > 2.0**62


def exceeds_range(value: Any, low: Any, high: Any) -> Any:
    return np.any(value < low) or np.any(value > high)


def has_invalid_index(result: Any, container: Any, index: Any) -> Any:
    return np.any(index < -len(container)) or np.any(index >= len(container))


def has_invalid_mask(result: Any, array: Any, mask: Any) -> Any:
    return len(mask) != len(array)


def is_empty(result: Any, values: Any) -> Any:
    return len(values) == 0


def cannot_broadcast(result: Any, output: Any, operand: Any) -> Any:
    if operand.ndim > output.ndim:
        return True
    output_shape, operand_shape = (1, *output.shape), (1, *operand.shape)  # An empty tuple cannot be indexed.
    for axis in range(1, operand.ndim + 1):
        if operand_shape[-axis] != 1 and operand_shape[-axis] != output_shape[-axis]:
            return True
    return False


@register_jitable
def _compute_address_range(array: Any) -> Any:
    low = high = np.int64(array.ctypes.data)
    for length, stride in zip((1, *array.shape), (0, *array.strides)):  # noqa: B905  # Numba's zip has no strict.
        low, high = low + min((length - 1) * stride, 0), high + max((length - 1) * stride, 0)
    return low, high


def copy_if_overlapping(output: Any, operand: Any) -> Any:
    output_low, output_high = _compute_address_range(output)
    operand_low, operand_high = _compute_address_range(operand)
    return operand.copy() if output_low <= operand_high and operand_low <= output_high else operand


def sum_values(values: Any) -> Any:
    return sum(values)


def floor_divide_floats(left: Any, right: Any) -> Any:
    """Compute NumPy's ``floor_divide``. Numba's is ``floor(left / right)``, which gives 10 for ``1.0 // 0.1``."""
    return left / right if right == 0 else left // right


def round_like_python(value: Any, digits: Any) -> Any:
    """Compute ``round(value, digits)`` for a ``float``. The error of the scaled value resolves an apparent tie."""
    scale = 10.0 ** abs(digits)
    scaled = value * scale if digits >= 0 else value / scale
    if not abs(scaled) < 2.0**52:
        return value
    rounded = np.rint(scaled)
    if abs(scaled - rounded) == 0.5:
        factor = value if digits >= 0 else scaled
        # Dekker's exact product: factor * scale == product + error.
        factor_high = 134217729.0 * factor - (134217729.0 * factor - factor)
        scale_high = 134217729.0 * scale - (134217729.0 * scale - scale)
        factor_low, scale_low, product = factor - factor_high, scale - scale_high, factor * scale
        error = factor_high * scale_high - product + factor_high * scale_low + factor_low * scale_high
        error += factor_low * scale_low
        error = error if digits >= 0 else value - product - error
        if error != 0:
            rounded = scaled + math.copysign(0.5, error)
    return rounded / scale if digits >= 0 else rounded * scale


def round_like_numpy(value: Any, digits: Any) -> Any:
    scale = 10.0 ** abs(digits)
    return np.rint(value * scale) / scale if digits >= 0 else np.rint(value / scale) * scale


def rounds_differently(result: Any, value: Any, digits: Any) -> Any:
    return result != np.round(value, digits) and not math.isnan(value)


def is_unbound(result: Any, is_assigned: Any) -> Any:
    return not is_assigned
