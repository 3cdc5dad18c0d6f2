"""Series approximations of exp, sin and tanh. Unlike calls of the C library, they let a loop vectorize."""

import math

import numpy as np

from sb3_pg.jit.compiler import subroutine

#: The Taylor coefficients of sin(r) / r, in descending order from r¹⁶.
_SINE_COEFFICIENTS = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(8, -1, -1))


@subroutine
def exp(x: float) -> float:
    """Compute eˣ as (e^(x/256))²⁵⁶ to 13 digits, with ``x`` clipped to [-40, 40]."""
    t = (40.0 if x > 40.0 else -40.0 if x < -40.0 else x) * (1 / 256)
    y = 1 / 720 + t * (1 / 5040 + t * (1 / 40320 + t * (1 / 362880 + t * (1 / 3628800))))
    y = 1 + t * (1 + t * (1 / 2 + t * (1 / 6 + t * (1 / 24 + t * (1 / 120 + t * y)))))
    for _ in range(8):
        y *= y
    return y


@subroutine
def sin(x: float, float_type: type) -> float:
    """Compute sin x to 13 digits, or to the precision of ``float_type`` if that is lower."""
    half_periods = np.rint(x * (1 / math.pi))
    r = float_type(min(max(x - half_periods * math.pi, -2.0), 2.0))
    series = float_type(0)
    for coefficient in _SINE_COEFFICIENTS:
        series = float_type(coefficient) + r * r * series
    return r * series if half_periods == 2 * np.rint(half_periods / 2) else -r * series


@subroutine
def tanh(x: float, float_type: type) -> float:
    """Compute tanh x to 12 digits, or to the precision of ``float_type`` if that is lower.

    It evaluates Lambert's continued fraction at x/16, and applies the double-angle formula four times.
    """
    t = (float_type(20) if x > 20 else float_type(-20) if x < -20 else x) * float_type(1 / 16)
    s = t * t
    p = t * (float_type(1) + s * (float_type(2 / 15) + s * (float_type(2 / 585) + s * float_type(4 / 225225))))
    q = float_type(1) + s * (
        float_type(7 / 15) + s * (float_type(1 / 39) + s * (float_type(2 / 6435) + s * float_type(1 / 2027025)))
    )
    for _ in range(4):
        p, q = float_type(2) * p * q, p * p + q * q
    return p / q
