"""Code generation for an ``OperationPlan``: an intrinsic that replaces one operation of a user's function."""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba.core import cgutils, errors, types
from numba.extending import intrinsic

from sb3_pg.jit.errors import format_location
from sb3_pg.jit.libraries import KernelCompiler
from sb3_pg.jit.semantics import conditions
from sb3_pg.jit.semantics.plans import OperationPlan

#: Predicates that take the operands as one tuple.
_VARIADIC_PREDICATES = (conditions.creates_nan, conditions.creates_infinity)


@cache
def _create_dispatcher(function: Any) -> Any:
    """Create a dispatcher that does not inherit its caller's ``fastmath``. Requires Numba's compiler lock."""
    options: dict[str, Any] = {"fastmath": False, "error_model": "numpy", "no_cpython_wrapper": True}
    return numba.njit(forceinline=True, pipeline_class=KernelCompiler, **options)(function)


def _convert_array(array: Any, dtype: Any) -> Any:
    return array.astype(dtype)


def _resolve_call(typing_context: Any, function: Any, argument_types: list[Any]) -> tuple[Any, Any]:
    if isinstance(function, FunctionType) and function.__module__ in (conditions.__name__, __name__):
        function = _create_dispatcher(function)
    function_type = typing_context.resolve_value_type(function)
    signature = typing_context.resolve_function_type(function_type, tuple(argument_types), {})
    if signature is None:
        raise errors.TypingError(f"Numba has no implementation of {function} for {argument_types}")
    return function_type, signature


def _emit_call(context: Any, builder: Any, function: Any, argument_types: list[Any], values: list[Any]) -> Any:
    """Emit a call of ``function`` on ``values``, and return the result and its Numba type."""
    function_type, signature = _resolve_call(context.typing_context, function, argument_types)
    values = [context.cast(builder, *each) for each in zip(values, argument_types, signature.args, strict=True)]
    implementation = context.get_function(function_type, signature)
    context.add_linking_libs(getattr(implementation, "libs", ()))
    return implementation(builder, values), signature.return_type


class CheckedOperation:
    """One operation at ``location``. Its plan is chosen from the operand types during type inference."""

    def __init__(self, create_plan: Callable[[list[Any]], OperationPlan], location: Any):
        self.create_plan, self.location = create_plan, location

    def create_intrinsic(self, operand_count: int) -> Any:
        def infer_unary_signature(typing_context: Any, value: Any) -> Any:
            return self._infer_signature(typing_context, value)

        def infer_binary_signature(typing_context: Any, left: Any, right: Any) -> Any:
            return self._infer_signature(typing_context, left, right)

        return intrinsic(infer_unary_signature if operand_count == 1 else infer_binary_signature)

    def _infer_signature(self, typing_context: Any, *argument_types: Any) -> Any:
        operand_types = [types.unliteral(each) for each in argument_types]
        plan = self.create_plan(operand_types)
        result_type = types.none if plan.function is None else plan.result_type
        if plan.writes_first_operand:
            result_type = operand_types[0]
        elif result_type is None:
            result_type = _resolve_call(typing_context, plan.function, plan.operand_types)[1].return_type
        return result_type(*operand_types), self._emit_operation

    def _emit_operation(self, context: Any, builder: Any, signature: Any, operand_values: Any) -> Any:
        # Types are provisional during inference, so a plan is rejected only here.
        plan = self.create_plan(list(signature.args))
        if plan.rejection_reason:
            raise errors.TypingError(plan.rejection_reason, loc=self.location)
        values, temporaries = [], []
        for index, (value, source, target) in enumerate(
            zip(operand_values, signature.args, plan.operand_types, strict=True)
        ):
            if index in plan.ranges:
                self._emit_range_check(context, builder, value, source, plan.ranges[index])
            if isinstance(source, types.Array) and source != target:
                argument_types = [source, types.NumberClass(target.dtype)]
                value, source = _emit_call(
                    context, builder, _convert_array, argument_types, [value, context.get_dummy_value()]
                )
                temporaries.append((source, value))
                plan.operand_types[index] = target = source
            values.append(context.cast(builder, value, source, target))
        result, result_type = context.get_dummy_value(), types.none
        if plan.function is not None:
            argument_types, arguments = plan.operand_types, values
            if plan.writes_first_operand:
                argument_types, arguments = [*argument_types, argument_types[0]], [*values, values[0]]
            result, result_type = _emit_call(context, builder, plan.function, argument_types, arguments)
            result, result_type = (
                context.cast(builder, result, result_type, signature.return_type),
                signature.return_type,
            )
        for predicate, exception, message in plan.checks:
            argument_types, arguments = plan.operand_types, values
            if predicate in _VARIADIC_PREDICATES:
                tuple_type = types.BaseTuple.from_types(argument_types)
                argument_types, arguments = [tuple_type], [context.make_tuple(builder, tuple_type, values)]
            failed, _ = _emit_call(context, builder, predicate, [result_type, *argument_types], [result, *arguments])
            self._emit_raise(context, builder, failed, exception, message)
        if None in plan.ranges:
            self._emit_range_check(context, builder, result, result_type, plan.ranges[None])
        for temporary in temporaries:
            context.nrt.decref(builder, *temporary)
        return result

    def _emit_range_check(self, context: Any, builder: Any, value: Any, value_type: Any, dtype: np.dtype) -> None:
        limits = np.iinfo(dtype)
        bounds = [context.get_constant(types.int64, each) for each in (limits.min, min(limits.max, 2**63 - 1))]
        argument_types = [value_type, types.int64, types.int64]
        failed, _ = _emit_call(context, builder, conditions.exceeds_range, argument_types, [value, *bounds])
        self._emit_raise(context, builder, failed, TypeError, f"an integer is out of bounds for {dtype}")

    def _emit_raise(self, context: Any, builder: Any, failed: Any, exception: type[Exception], message: str) -> None:
        message += format_location(self.location.filename, self.location.line)
        with cgutils.if_unlikely(builder, failed):
            context.call_conv.return_user_exc(builder, exception, (message,))
