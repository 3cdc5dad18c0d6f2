"""The Numba pipeline for users' functions, which makes compiled code agree with the interpreter or raise."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from numba.core import ir, types
from numba.core.compiler import DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.ir_utils import build_definitions, mk_unique_var
from numba.core.typed_passes import NopythonTypeInference
from numba.core.untyped_passes import IRProcessing, LiteralPropagationSubPipelinePass

from sb3_pg.jit.bytecode import list_instructions
from sb3_pg.jit.libraries import KernelCompiler
from sb3_pg.jit.semantics import conditions, plans
from sb3_pg.jit.semantics.operations import CheckedOperation
from sb3_pg.jit.semantics.origins import METADATA_KEY, OriginAnalysis, is_math_function
from sb3_pg.jit.semantics.plans import OperationPlan, RuntimeCheck, get_dtype

_WIDE_DTYPES = (np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64))
_RING_OPERATORS = (operator.add, operator.sub, operator.mul, operator.neg, abs)
PlanFactory = Callable[[list[Any]], OperationPlan]


def _append_value(body: list[Any], scope: Any, value: Any) -> Any:
    """Assign ``value`` to a new variable at the end of ``body``, and return that variable."""
    variable = scope.define(mk_unique_var("$checked"), value.loc)
    body.append(ir.Assign(value, variable, value.loc))
    return variable


def _append_operation(body: list[Any], scope: Any, create_plan: PlanFactory, operands: list[Any], location: Any) -> Any:
    function = CheckedOperation(create_plan, location).create_intrinsic(len(operands))
    callee = _append_value(body, scope, ir.Global("operation", function, location))
    return _append_value(body, scope, ir.Expr.call(callee, operands, (), location))


def _plan_unbound_check(name: str, operand_types: list[Any]) -> OperationPlan:
    message = f"cannot access local variable {name!r} where it is not associated with a value"
    return OperationPlan(None, operand_types, checks=[RuntimeCheck(conditions.is_unbound, UnboundLocalError, message)])


@register_pass(mutates_CFG=False, analysis_only=False)
class CheckUnboundLocals(FunctionPass):
    """Raise ``UnboundLocalError`` where Numba would read an unassigned variable as zero."""

    _name = "sb3_pg_check_unbound_locals"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        instructions = list_instructions(state.func_id.code)
        checked_reads = {
            (each.argval, line_number) for each, line_number in instructions if each.opname == "LOAD_FAST_CHECK"
        }
        if not checked_reads:
            return False
        blocks = state.func_ir.blocks
        entry = blocks[min(blocks)]
        scope = entry.scope
        assignment_flags = {name: scope.define(f"{name}_is_assigned_", entry.loc) for name, _ in sorted(checked_reads)}
        for block in blocks.values():
            body = [
                ir.Assign(ir.Const(False, block.loc), flag, block.loc)
                for flag in assignment_flags.values()
                if block is entry
            ]
            for statement in block.body:
                target = statement.target if isinstance(statement, ir.Assign) else None
                for variable in statement.list_vars():
                    name = variable.unversioned_name
                    if variable is not target and (name, statement.loc.line) in checked_reads:
                        _append_operation(
                            body, scope, partial(_plan_unbound_check, name), [assignment_flags[name]], statement.loc
                        )
                body.append(statement)
                if target is not None and target.unversioned_name in assignment_flags:
                    is_assigned = not (getattr(statement.value, "op", None) == "undef")
                    body.append(
                        ir.Assign(
                            ir.Const(is_assigned, target.loc), assignment_flags[target.unversioned_name], target.loc
                        )
                    )
            block.body = body
        state.func_ir._definitions = build_definitions(blocks)
        state.typingctx.refresh()
        return True


class _OperationRewriter:
    """Replaces each operation whose result could differ from the interpreter's by a ``CheckedOperation``."""

    def __init__(self, analysis: OriginAnalysis, widens_float_arrays: bool):
        self.widens_float_arrays = widens_float_arrays
        self.analysis, self.typemap, self.origins = analysis, analysis.typemap, analysis.infer_origins()
        dtypes = {get_dtype(each) for each in self.typemap.values()} - {None}
        attributes = [value for _, value in analysis.assignments if getattr(value, "op", None) == "getattr"]
        #: If set, the rewrite may narrow any variable, so no operation is exempt because of its present types.
        self.has_narrow_dtype = not dtypes <= set(_WIDE_DTYPES) or any(map(self._get_field_dtype, attributes))

    def rewrite_block(self, block: Any) -> None:
        self.body: list[Any] = []
        self.scope = block.scope
        for statement in block.body:
            if isinstance(statement, (ir.SetItem, ir.StaticSetItem)):
                self._check_store(statement)
            elif isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Expr):
                statement.value = self._rewrite_expression(statement.value) or statement.value
            self.body.append(statement)
        block.body = self.body

    def _append_checked_operation(self, create_plan: PlanFactory, operands: list[Any], location: Any) -> Any:
        return _append_operation(self.body, self.scope, create_plan, operands, location)

    def _get_field_dtype(self, expression: Any) -> str:
        origin = self.analysis.get_field_origin(expression)
        return origin.dtype if origin else ""

    def _check_index(self, container: Any, access: Any) -> None:
        index = access.index if isinstance(access.index, ir.Var) else access.index_var
        if index is not None and plans.plan_index_check(self.typemap[container.name], self.typemap[index.name]):
            self._append_checked_operation(
                lambda operand_types: plans.plan_index_check(*operand_types) or OperationPlan(None, operand_types),
                [container, index],
                access.loc,
            )

    def _check_store(self, store: Any) -> None:
        self._check_index(store.target, store)
        dtype, value_type = get_dtype(self.typemap[store.target.name]), self.typemap[store.value.name]
        if dtype is not None and dtype.kind in "iu" and dtype != np.int64 and isinstance(value_type, types.Integer):
            self._append_checked_operation(
                lambda operand_types: OperationPlan(None, operand_types, ranges={0: dtype}), [store.value], store.loc
            )

    def _rewrite_expression(self, expression: Any) -> Any:
        """Emit a replacement for ``expression`` and return its result variable, or return None to keep it."""
        if expression.op in ("getitem", "static_getitem"):
            self._check_index(expression.value, expression)
        elif expression.op == "getattr" and (dtype := self._get_field_dtype(expression)):
            scalar_type, value = numba.from_dtype(np.dtype(dtype)), _append_value(self.body, self.scope, expression)
            return self._append_checked_operation(
                lambda _: OperationPlan(operator.pos, [scalar_type], scalar_type), [value], expression.loc
            )
        elif expression.op == "unary":
            return self._rewrite_operation(expression.fn, [expression.value], expression)
        elif expression.op in ("binop", "inplace_binop"):
            function = expression.fn if expression.op == "binop" else expression.immutable_fn
            return self._rewrite_operation(function, [expression.lhs, expression.rhs], expression)
        elif expression.op == "call" and 1 <= len(expression.args) <= 2 and not (expression.kws or expression.vararg):
            function = self.analysis.get_callee(expression)
            return self._rewrite_operation(function, list(expression.args), expression) if callable(function) else None
        return None

    def _rewrite_operation(self, function: Any, operands: list[Any], expression: Any) -> Any:
        operand_types = [self.typemap[each.name] for each in operands]
        origins, location = [self.origins[each.name] for each in operands], expression.loc
        if function is sum and len(operands) == 1 and isinstance(getattr(operand_types[0], "dtype", 0), types.Integer):
            return self._append_checked_operation(partial(plans.plan_sum, origins=origins), operands, location)
        if function in (min, max) and len(operands) == 1 and isinstance(operand_types[0], (types.Array, types.List)):
            self._append_checked_operation(plans.plan_nonempty_check, operands, location)
        if function is operator.contains and self.has_narrow_dtype and hasattr(operand_types[0], "dtype"):
            return self._append_checked_operation(plans.plan_membership, operands, location)
        if any(get_dtype(each) is None for each in operand_types):
            return None
        has_array = any(isinstance(each, types.Array) for each in operand_types)
        if not has_array and (function in plans.INTEGER_CONVERSIONS or is_math_function(function)):
            return self._append_checked_operation(
                partial(plans.plan_scalar_call, function, origins=origins), operands, location
            )
        if function is float and not has_array:
            return self._append_checked_operation(lambda _: OperationPlan(float, [types.float64]), operands, location)
        ufunc = plans.UFUNCS.get(function, function)
        if not isinstance(ufunc, np.ufunc) or ufunc.nin != len(operands) or ufunc.signature:
            return None
        if function in (operator.pow, pow) and not has_array and self._is_negated(operands[1]):
            return self._append_checked_operation(
                partial(plans.plan_negative_power, origins=origins), operands, location
            )
        is_inplace = expression.op == "inplace_binop"
        if is_inplace and all(isinstance(each, types.Array) for each in operand_types):
            operands[1] = expression.rhs = self._append_checked_operation(
                plans.plan_inplace_operand, list(operands), location
            )
            self.typemap[operands[1].name] = operand_types[1]
        keeps_numba_dtype = not self.has_narrow_dtype or (self.widens_float_arrays and has_array)
        if keeps_numba_dtype and self._is_equivalent(function, operand_types, has_array, is_inplace):
            return None
        create_plan = partial(plans.plan_arithmetic, function, origins=origins, is_inplace=is_inplace)
        return self._append_checked_operation(create_plan, operands, location)

    @staticmethod
    def _is_equivalent(function: Any, operand_types: list[Any], has_array: bool, is_inplace: bool) -> bool:
        """Return whether Numba's own operation matches the interpreter. Keeping it lets Numba fuse array loops."""
        is_float = [get_dtype(each) == np.float64 for each in operand_types]
        if function in plans.COMPARISONS:
            return has_array or all(is_float) or not any(is_float)
        if function in (operator.floordiv, np.floor_divide):
            return False
        is_total = has_array or function in _RING_OPERATORS or isinstance(function, np.ufunc)
        return is_total and (is_float[0] if is_inplace and has_array else any(is_float))

    def _is_negated(self, variable: Any) -> bool:
        definition = self.analysis.definitions.get(variable.name)
        if isinstance(definition, ir.Const):
            return bool(definition.value < 0)
        return isinstance(definition, ir.Expr) and definition.op == "unary" and definition.fn is operator.neg


@register_pass(mutates_CFG=False, analysis_only=False)
class ApplyPythonSemantics(FunctionPass):
    """Infer types and origins, and rewrite the operations. The pipeline then infers the types again."""

    _name = "sb3_pg_apply_python_semantics"
    widens_float_arrays = False

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        blocks, return_type = state.func_ir.blocks, state.return_type
        for block in blocks.values():
            for statement in block.find_insts(ir.Assign):
                # Numba has wrapped each nested function that it did not inline in a dispatcher of its own.
                value: Any = statement.value.value if isinstance(statement.value, ir.Global) else None
                if hasattr(value, "py_func") and value.py_func.__code__ in state.func_id.code.co_consts:
                    value._compiler.pipeline_class = UserCodeCompiler
        NopythonTypeInference().run_pass(state)
        analysis = state.metadata[METADATA_KEY] = OriginAnalysis(state)
        rewriter = _OperationRewriter(analysis, self.widens_float_arrays)
        for block in blocks.values():
            rewriter.rewrite_block(block)
        state.typemap, state.calltypes, state.return_type = None, None, return_type
        state.func_ir._definitions = build_definitions(blocks)
        state.typingctx.refresh()
        return True


@register_pass(mutates_CFG=False, analysis_only=False)
class ApplyWideningSemantics(ApplyPythonSemantics):
    """The same, except that a float32 array and a Python float give a float64 array.

    Numba needs equal dtypes in a matrix product, and in the values that a variable gets on different paths.
    """

    _name = "sb3_pg_apply_widening_semantics"
    widens_float_arrays = True

    def run_pass(self, state: Any) -> bool:
        state.status.fail_reason = None  # Otherwise the dispatcher raises the first pipeline's error after a success.
        return super().run_pass(state)


class UserCodeCompiler(KernelCompiler):
    """Numba's nopython pipeline, extended by ``CheckUnboundLocals`` and ``ApplyPythonSemantics``."""

    def define_pipelines(self) -> list[Any]:
        """Return the pipelines. Numba tries the second only if the first fails."""
        managers = []
        for semantics_pass in (ApplyPythonSemantics, ApplyWideningSemantics):
            manager = DefaultPassBuilder.define_nopython_pipeline(self.state)
            manager.add_pass_after(CheckUnboundLocals, IRProcessing)
            manager.add_pass_after(semantics_pass, LiteralPropagationSubPipelinePass)
            manager.finalize()
            managers.append(manager)
        return managers
