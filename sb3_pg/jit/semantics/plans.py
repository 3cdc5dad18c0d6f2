"""The interpreter's rules for operators and built-in functions, as plans: operand casts and run-time checks."""

import math
import operator
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core import types
from numba.np.numpy_support import as_dtype

from sb3_pg.jit.semantics import conditions
from sb3_pg.jit.semantics.origins import Origin, get_result_origin, is_math_function

COMPARISONS = {
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.gt: np.greater,
    operator.ge: np.greater_equal,
    operator.eq: np.equal,
    operator.ne: np.not_equal,
}
UFUNCS: dict[Any, np.ufunc] = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.true_divide,
    operator.floordiv: np.floor_divide,
    operator.mod: np.remainder,
    operator.pow: np.power,
    operator.lshift: np.left_shift,
    operator.rshift: np.right_shift,
    operator.and_: np.bitwise_and,
    operator.or_: np.bitwise_or,
    operator.xor: np.bitwise_xor,
    operator.neg: np.negative,
    operator.pos: np.positive,
    operator.invert: np.invert,
    abs: np.absolute,
    pow: np.power,
    divmod: np.divmod,
    **COMPARISONS,
}
INTEGER_CONVERSIONS = (int, round, math.floor, math.ceil, math.trunc)
_BITWISE_UFUNCS = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
_DIVISIONS = (np.true_divide, np.floor_divide, np.remainder, np.divmod)
_SHIFTS = (np.left_shift, np.right_shift)
_OVERFLOW_PREDICATES = {
    np.add: conditions.overflows_addition,
    np.subtract: conditions.overflows_subtraction,
    np.multiply: conditions.overflows_multiplication,
    np.left_shift: conditions.overflows_left_shift,
    np.negative: conditions.overflows_negation,
    np.absolute: conditions.overflows_negation,
}
_UNCHECKED_MATH = ("isnan", "isinf", "isfinite", "hypot", "degrees", "radians", "nextafter", "frexp", "gcd", "isclose")
_MATH_WITH_POLES = ("log", "log2", "log10", "log1p", "atanh")
_OVERFLOW_MESSAGE = "the integer result does not fit in 64 bits. Use a float operand"
_AMBIGUITY_MESSAGE = (
    "Python and NumPy numbers differ here. Convert the operands with float(...), int(...) or np.float64(...)"
)


class RuntimeCheck(NamedTuple):
    """Raise ``exception(message)`` if ``predicate(result, *operands)`` holds."""

    predicate: Any
    exception: type[Exception]
    message: str


@dataclass
class OperationPlan:
    """How to compile one operation: cast the operands, call ``function``, cast the result, and run the checks."""

    function: Any
    operand_types: list[Any]
    result_type: Any = None
    checks: list[RuntimeCheck] = field(default_factory=list)
    #: Integer operands by index, or the result under None, that must fit in a narrower dtype.
    ranges: dict[int | None, np.dtype] = field(default_factory=dict)
    #: Whether ``function`` is a ufunc that takes the first operand as its output too.
    writes_first_operand: bool = False
    #: If set, the reason why the operation cannot be compiled.
    rejection_reason: str = ""


def get_dtype(numba_type: Any) -> np.dtype | None:
    """Return the dtype of a bool, integer or float scalar or array type, and otherwise None."""
    scalar = numba_type.dtype if isinstance(numba_type, types.Array) else numba_type
    is_real = isinstance(scalar, (types.Boolean, types.Integer, types.Float))
    return as_dtype(types.unliteral(scalar)) if is_real else None


def _replace_dtype(numba_type: Any, dtype: np.dtype) -> Any:
    scalar = numba.from_dtype(dtype)
    if isinstance(numba_type, types.Array):
        return numba_type if numba_type.dtype == scalar else types.Array(scalar, numba_type.ndim, "C")
    return scalar


def _resolve_dtypes(ufunc: np.ufunc, dtypes: list[Any], is_python: tuple[bool, ...], is_operator: bool) -> Any:
    """Return the dtypes of the operands and the result, given which operands are Python numbers (NEP 50)."""
    if is_operator and all(is_python):
        is_logical = ufunc in _BITWISE_UFUNCS and all(dtype.kind == "b" for dtype in dtypes)
        dtypes = [np.dtype(float if dtype.kind == "f" else bool if is_logical else int) for dtype in dtypes]
    else:
        weak_types = {"i": int, "f": float}
        dtypes = [weak_types.get(d.kind, d) if weak else d for d, weak in zip(dtypes, is_python, strict=True)]
    return ufunc.resolve_dtypes((*dtypes, *[None] * ufunc.nout))


@cache
def _create_floor_divide(dtype: np.dtype) -> Any:
    """Create a ufunc for the floor division of arrays of ``dtype``. Requires Numba's compiler lock."""
    return numba.vectorize([f"{dtype}({dtype}, {dtype})"])(conditions.floor_divide_floats)


def plan_arithmetic(function: Any, operand_types: list[Any], origins: list[Origin], is_inplace: bool) -> OperationPlan:
    """Return the plan for an operator in ``UFUNCS``, or for a ufunc."""
    ufunc, dtypes = UFUNCS.get(function, function), [get_dtype(each) for each in operand_types]
    has_array = any(isinstance(each, types.Array) for each in operand_types)
    alternatives = [
        [weak for weak, possible in ((False, origin.numpy), (True, origin.python)) if possible]
        if dtype in (np.dtype(bool), np.dtype(int), np.dtype(float)) and not isinstance(each, types.Array)
        else [False]
        for each, dtype, origin in zip(operand_types, dtypes, origins, strict=True)
    ]
    combinations = list(product(*(each or [False, True] for each in alternatives)))
    try:
        loops = [_resolve_dtypes(ufunc, dtypes, each, function is not ufunc) for each in combinations]
    except TypeError:
        names = " and ".join(map(str, dtypes))
        return OperationPlan(
            function, operand_types, rejection_reason=f"NumPy has no {ufunc.__name__} for {names}. Use int(...)"
        )
    loop = max(loops, key=lambda each: each[0].itemsize)
    narrowest = min(loops, key=lambda each: each[0].itemsize)[-1]
    if np.dtype(np.float16) in loop:
        return OperationPlan(
            function, operand_types, rejection_reason=f"{ufunc.__name__} gives float16 here. Convert to float first"
        )
    if ufunc in COMPARISONS.values() and loop[0].kind != "f":
        return OperationPlan(function, operand_types)
    plan = OperationPlan(function, [_replace_dtype(*pair) for pair in zip(operand_types, loop, strict=False)])
    is_python = function is not ufunc and any(map(all, combinations))
    is_ambiguous = is_python and len(combinations) > 1
    if narrowest != loop[-1] and narrowest.kind == "b" and ufunc in (np.add, np.invert):
        plan.rejection_reason = (
            f"{ufunc.__name__} is logical for np.bool and arithmetic for bool. Use int(...), or, or not"
        )
    if narrowest != loop[-1] and narrowest.kind in "iu":
        plan.ranges[None] = narrowest
    for index, dtype in enumerate(dtypes):
        if loop[index].kind in "iu" and not np.can_cast(dtype, loop[index]):  # type: ignore[arg-type]
            plan.ranges[index] = loop[index]
    if is_inplace and isinstance(operand_types[0], types.Array):
        plan.function, plan.operand_types[0] = getattr(operator, f"i{function.__name__.rstrip('_')}"), operand_types[0]
        if not np.can_cast(loop[-1], dtypes[0], "same_kind"):  # type: ignore[arg-type]
            plan.rejection_reason = (
                f"it stores {loop[-1]} in an array of {dtypes[0]}, which drops the fraction or the sign"
            )
    elif not has_array and ufunc.nout == 1:
        plan.result_type = numba.from_dtype(loop[-1])
        if ufunc in _DIVISIONS and not is_python:
            plan.function = ufunc
    if ufunc is np.floor_divide and loop[0].kind == "f":
        plan.function = _create_floor_divide(loop[0]) if has_array else conditions.floor_divide_floats
        plan.writes_first_operand = is_inplace and isinstance(operand_types[0], types.Array)
    plan.checks = _list_arithmetic_checks(ufunc, loop[0].kind, is_python)
    if is_python and ufunc in COMPARISONS.values() and any(dtype.kind == "i" for dtype in dtypes if dtype):
        plan.checks = [
            RuntimeCheck(conditions.compares_rounded_integer, TypeError, "the integer is not exact as a float")
        ]
    if is_ambiguous:
        plan.checks = [
            RuntimeCheck(check.predicate, TypeError, f"{check.message}. {_AMBIGUITY_MESSAGE}") for check in plan.checks
        ]
    if not has_array and loop[0] == np.int64 and ufunc in (np.floor_divide, np.divmod):
        plan.checks.append(RuntimeCheck(conditions.overflows_division, TypeError, _OVERFLOW_MESSAGE))
    return plan


def _list_arithmetic_checks(ufunc: np.ufunc, kind: str, is_python: bool) -> list[RuntimeCheck]:
    checks = []
    if is_python and ufunc in _DIVISIONS:
        checks.append(RuntimeCheck(conditions.has_zero_divisor, ZeroDivisionError, "division by zero"))
    if ufunc in _SHIFTS:
        checks.append(
            RuntimeCheck(conditions.exceeds_shift_width, TypeError, "the shift count is negative or too large")
        )
    if is_python and kind == "i" and ufunc in _OVERFLOW_PREDICATES:
        checks.append(RuntimeCheck(_OVERFLOW_PREDICATES[ufunc], TypeError, _OVERFLOW_MESSAGE))
    if ufunc is np.power and kind != "f":
        message = "an integer is raised to a negative integer power. Use a float base, as in 10.0 ** n"
        checks.append(RuntimeCheck(conditions.has_negative_right_operand, TypeError, message))
        checks.append(RuntimeCheck(conditions.overflows_integer_power, TypeError, _OVERFLOW_MESSAGE))
    elif ufunc is np.power and is_python:
        checks.append(RuntimeCheck(conditions.inverts_zero, ZeroDivisionError, "zero to a negative power"))
        checks.append(RuntimeCheck(conditions.has_complex_power, TypeError, "a negative base gives a complex power"))
        checks.append(RuntimeCheck(conditions.creates_infinity, OverflowError, "the power is out of range"))
    return checks


def plan_negative_power(operand_types: list[Any], origins: list[Origin]) -> OperationPlan:
    """Return the plan for ``base ** -n``, which is a float if both operands are Python integers."""
    if not get_result_origin(origins).numpy:
        operand_types = [types.float64, operand_types[1]]
    return plan_arithmetic(operator.pow, operand_types, origins, is_inplace=False)


def plan_scalar_call(function: Any, operand_types: list[Any], origins: list[Origin]) -> OperationPlan:
    """Return the plan for a function in ``INTEGER_CONVERSIONS`` or in ``math``."""
    if function is round and len(operand_types) == 2:
        if not isinstance(operand_types[0], types.Float):
            return OperationPlan(
                round, operand_types, rejection_reason="round(n, digits) needs a float. Write round(float(n), digits)"
            )
        if not origins[0].python:
            return OperationPlan(conditions.round_like_numpy, operand_types, operand_types[0])
        checks = (
            [RuntimeCheck(conditions.rounds_differently, TypeError, _AMBIGUITY_MESSAGE)] if origins[0].numpy else []
        )
        return OperationPlan(conditions.round_like_python, [types.float64, types.int64], types.float64, checks)
    if function in INTEGER_CONVERSIONS:
        if not isinstance(operand_types[0], types.Float):
            checks = [RuntimeCheck(conditions.exceeds_int64, TypeError, _OVERFLOW_MESSAGE)] * (
                operand_types[0] == types.uint64
            )
            return OperationPlan(int, operand_types, types.int64, checks)
        checks = [
            RuntimeCheck(conditions.has_nan_operand, ValueError, "cannot convert float NaN to integer"),
            RuntimeCheck(conditions.has_infinite_operand, OverflowError, "cannot convert float infinity to integer"),
            RuntimeCheck(conditions.exceeds_int64, TypeError, _OVERFLOW_MESSAGE),
        ]
        return OperationPlan(function, [types.float64], types.int64, checks)
    assert is_math_function(function)
    name = function.__name__
    if name in ("gcd", "ldexp"):
        return OperationPlan(function, operand_types)
    plan = OperationPlan(function, [types.float64] * len(operand_types))
    domain_error = ValueError, f"the argument of math.{name} is outside its domain"
    range_error = OverflowError, f"the result of math.{name} is out of range"
    if name in ("pow", "gamma", "lgamma"):
        plan.checks.append(
            RuntimeCheck(conditions.inverts_zero if name == "pow" else conditions.has_gamma_pole, *domain_error)
        )
    if name not in _UNCHECKED_MATH:
        plan.checks.append(RuntimeCheck(conditions.creates_nan, *domain_error))
        plan.checks.append(
            RuntimeCheck(conditions.creates_infinity, *(domain_error if name in _MATH_WITH_POLES else range_error))
        )
    return plan


def plan_inplace_operand(operand_types: list[Any]) -> OperationPlan:
    """Return the plan that checks the shape and overlap of ``b`` in ``a += b``. Numba checks neither."""
    check = RuntimeCheck(
        conditions.cannot_broadcast, ValueError, "the operand cannot be broadcast to the output's shape"
    )
    return OperationPlan(conditions.copy_if_overlapping, operand_types, checks=[check])


def plan_nonempty_check(operand_types: list[Any]) -> OperationPlan:
    """Return the plan that validates the argument of ``min`` or ``max``."""
    return OperationPlan(
        None, operand_types, checks=[RuntimeCheck(conditions.is_empty, ValueError, "the iterable argument is empty")]
    )


def plan_membership(operand_types: list[Any]) -> OperationPlan:
    """Return the plan for ``value in container``. Numba would compare a float32 with a Python float in 64 bits."""
    plan = OperationPlan(operator.contains, operand_types, types.boolean)
    if {operand_types[0].dtype, operand_types[1]} == {types.float32, types.float64}:
        plan.rejection_reason = "`in` compares float32 with float64. Convert one operand to the other's dtype"
    return plan


def plan_sum(operand_types: list[Any], origins: list[Origin]) -> OperationPlan:
    """Return the plan for the built-in ``sum`` of integers, which raises if the result overflows its dtype."""
    plan, dtype = OperationPlan(conditions.sum_values, operand_types), get_dtype(operand_types[0].dtype)
    if dtype is not None and dtype.kind in "iu" and dtype != np.int64:
        plan.ranges[None] = dtype
    elif dtype == np.int64 and origins[0].python and getattr(operand_types[0], "ndim", 1) == 1:
        plan.checks.append(RuntimeCheck(conditions.overflows_sum, TypeError, _OVERFLOW_MESSAGE))
    return plan


def plan_index_check(container_type: Any, index_type: Any) -> OperationPlan | None:
    """Return the plan that validates a list index or an index array, or None if Numba's bounds check suffices."""
    plan, dtype = OperationPlan(None, [container_type, index_type]), get_dtype(index_type)
    is_array, is_advanced = isinstance(container_type, types.Array), isinstance(index_type, types.Array)
    if dtype is None or not (is_array or isinstance(container_type, types.List)):
        return None
    if dtype.kind == "b" and is_advanced:
        plan.checks.append(
            RuntimeCheck(conditions.has_invalid_mask, IndexError, "the mask and the array differ in length")
        )
    elif dtype.kind == "b":
        plan.rejection_reason = "it uses a bool as an index. Use int(...)"
    elif is_advanced or not is_array:
        plan.checks.append(RuntimeCheck(conditions.has_invalid_index, IndexError, "index is out of bounds"))
    else:
        return None
    return plan
