"""Data-flow analysis of Numba IR: whether each value is a Python object or a NumPy object in the interpreter.

Numba has one type for ``float`` and ``np.float64``, and a list parameter is stored as an array. Their operators differ.
"""

import math
import operator
from collections import defaultdict
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numba.core import errors, ir, types


class Origin(NamedTuple):
    """The possible interpreter types of a number, or of the numbers in a container."""

    python: bool = False
    numpy: bool = False
    #: The number of leading array axes that are lists or tuples in the interpreter.
    sequence_depth: int = 0
    is_tuple: bool = False
    #: The dtype of a NumPy scalar parameter that its record stores in 64 bits.
    dtype: str = ""

    def merge(self, other: Origin) -> Origin:
        return Origin(*map(max, self[:-1], other[:-1], strict=True))  # type: ignore[arg-type]


PYTHON, NUMPY, UNKNOWN = Origin(python=True), Origin(numpy=True), Origin(python=True, numpy=True)
#: The key of a function's ``OriginAnalysis`` in the metadata of its compile result.
METADATA_KEY = "sb3_pg_origins"
_PYTHON_RESULTS = (int, float, bool, len, range, isinstance, operator.not_, operator.contains, operator.is_)
_ELEMENT_RESULTS = (min, max, sorted, list, tuple, zip, enumerate, reversed, iter, next)
_ARITHMETIC_RESULTS = (abs, pow, divmod, sum, round)
_SEQUENCE_ADVICE = "Convert it with np.asarray(...), or store an array on self"


def get_value_origin(value: Any) -> Origin:
    """Return the origin of the value of a parameter or constant."""
    if isinstance(value, (list, tuple)):
        items = value if any(isinstance(item, (list, tuple)) for item in value[:1]) else _select_by_type(value)
        item_origin = reduce(Origin.merge, map(get_value_origin, items), Origin())
        return item_origin._replace(sequence_depth=item_origin.sequence_depth + 1, is_tuple=isinstance(value, tuple))
    if isinstance(value, (np.generic, np.ndarray)):
        is_narrow = not value.ndim and value.dtype.kind in "iuf" and value.dtype not in (np.int64, np.float64)
        return Origin(numpy=True, dtype=value.dtype.name if is_narrow and value.dtype != np.float16 else "")
    return PYTHON


def _select_by_type(values: Any) -> Any:
    return dict(zip(map(type, values), values, strict=True)).values()


def is_math_function(function: Any) -> bool:
    return getattr(function, "__self__", None) is math


def get_result_origin(operands: list[Origin]) -> Origin:
    """Return the origin of an arithmetic result, which is a NumPy object if any operand is one."""
    return Origin(all(each.python for each in operands), any(each.numpy for each in operands))


class OriginAnalysis:
    """The origins of the variables of one typed function."""

    def __init__(self, state: Any):
        self.typemap, self.calltypes = state.typemap, state.calltypes
        statements = [statement for block in state.func_ir.blocks.values() for statement in block.body]
        self.assignments = [(each.target.name, each.value) for each in statements if isinstance(each, ir.Assign)]
        self.definitions = dict(self.assignments)
        self.stores = [each for each in statements if isinstance(each, (ir.SetItem, ir.StaticSetItem))]
        self.returned_names = [each.value.name for each in statements if isinstance(each, ir.Return)]
        self._results: dict[tuple[Origin, ...], dict[str, Origin]] = {}

    def infer_origins(self, arguments: tuple[Origin, ...] = ()) -> dict[str, Origin]:
        """Propagate ``arguments`` to a fixed point. Raises ``TypingError`` where a list is used as an array."""
        if arguments in self._results:
            return self._results[arguments]
        origins: dict[str, Origin] = defaultdict(Origin)
        previous = None
        while previous != origins:
            previous = dict(origins)
            for name, value in self.assignments:
                origin = self._evaluate_value(value, origins, arguments)
                if isinstance(self.typemap.get(name), types.Array) and not origin.sequence_depth:
                    origin = NUMPY
                origins[name] = origins[name].merge(origin)
        for _, value in self.assignments:
            if isinstance(value, ir.Expr) and self._misuses_sequence(value, origins):
                raise errors.TypingError(f"it uses a list or tuple as an array. {_SEQUENCE_ADVICE}", loc=value.loc)
        self._results[arguments] = origins
        return origins

    def get_callee(self, call: Any) -> Any:
        """Return the object that ``call`` calls if it is a global or a module attribute, and otherwise None."""
        definition = self.definitions.get(call.func.name)
        while isinstance(definition, ir.Var):
            definition = self.definitions.get(definition.name)
        if isinstance(definition, (ir.Global, ir.FreeVar)):
            return definition.value
        if isinstance(definition, ir.Expr) and definition.op == "getattr":
            module = getattr(self.typemap[definition.value.name], "pymod", None)
            return getattr(module, definition.attr, None) if module else None
        return None

    def get_field_origin(self, expression: Any) -> Origin | None:
        """Return the origin of ``record.name``, or None if ``expression`` does not access a record."""
        record_class = getattr(self.typemap[expression.value.name], "cls", None)
        return record_class and getattr(record_class, "parameter_origins", {}).get(expression.attr, PYTHON)

    def _evaluate_value(self, value: Any, origins: dict[str, Origin], arguments: tuple[Origin, ...]) -> Origin:
        if isinstance(value, ir.Arg):
            return arguments[value.index] if value.index < len(arguments) else UNKNOWN
        if isinstance(value, (ir.Const, ir.Global, ir.FreeVar)):
            return Origin(*get_value_origin(value.value)[:2])
        if isinstance(value, ir.Var):
            return origins[value.name]
        if not isinstance(value, ir.Expr):
            return UNKNOWN
        if value.op == "call":
            return self._evaluate_call(value, origins)
        if value.op == "getattr":
            if value.attr in ("shape", "size", "ndim"):
                return self.get_field_origin(value) or PYTHON
            if module := getattr(self.typemap[value.value.name], "pymod", None):
                return Origin(*get_value_origin(getattr(module, value.attr, None))[:2])
            return self.get_field_origin(value) or origins[value.value.name]
        if value.op in ("getitem", "static_getitem", "getiter", "exhaust_iter"):
            index = self._get_index_type(value)
            return self._get_element_origin(value.value, origins, is_slice=isinstance(index, types.SliceType))
        operands = [origins[each.name] for each in value.list_vars()]
        if value.op in ("binop", "inplace_binop", "unary"):
            if value.fn in _PYTHON_RESULTS:
                return PYTHON
            if not isinstance(self.typemap[value.list_vars()[0].name], (types.BaseTuple, types.List)):
                return get_result_origin(operands)
        # A list is mutable through aliases, so its elements may come from anywhere.
        is_mutable = value.op in ("build_map", "build_set") or (value.op == "build_list" and self._mutates_lists())
        return reduce(Origin.merge, operands, UNKNOWN if is_mutable else Origin())

    def _mutates_lists(self) -> bool:
        targets = [store.target for store in self.stores]
        targets += [value.value for _, value in self.assignments if getattr(value, "op", None) == "getattr"]
        targets += [value.lhs for _, value in self.assignments if getattr(value, "op", None) == "inplace_binop"]
        return any(isinstance(self.typemap[target.name], types.List) for target in targets)

    def _get_index_type(self, expression: Any) -> Any:
        if expression.op not in ("getitem", "static_getitem"):
            return None
        index = expression.index if expression.op == "getitem" else expression.index_var
        return self.typemap[index.name] if isinstance(index, ir.Var) else None

    def _get_element_origin(self, variable: Any, origins: dict[str, Origin], is_slice: bool = False) -> Origin:
        origin = origins[variable.name]
        if is_slice or not isinstance(self.typemap[variable.name], types.Array):
            return origin
        return origin._replace(sequence_depth=max(origin.sequence_depth - 1, 0))

    def _evaluate_call(self, call: Any, origins: dict[str, Origin]) -> Origin:
        function, function_type = self.get_callee(call), self.typemap[call.func.name]
        receiver = getattr(function_type, "this", None)
        if isinstance(function_type, types.Dispatcher) or hasattr(receiver, "cls"):
            return self._evaluate_user_call(call, origins)
        if isinstance(receiver, types.NumPyRandomGeneratorType):
            return NUMPY if self.definitions[call.func.name].attr == "integers" else PYTHON
        if isinstance(receiver, types.Array):
            return PYTHON if self.definitions[call.func.name].attr == "item" else NUMPY
        if function in _PYTHON_RESULTS or is_math_function(function) or (function is round and len(call.args) == 1):
            return PYTHON
        elements = [self._get_element_origin(each, origins) for each in call.args]
        if function in _ELEMENT_RESULTS:
            return reduce(Origin.merge, elements, PYTHON if function is enumerate else Origin())
        if function in _ARITHMETIC_RESULTS:
            return get_result_origin(elements[:1] if function is round else elements)
        if function in (np.shape, np.size, np.ndim):
            return PYTHON
        is_numpy = isinstance(function, np.ufunc) or str(getattr(function, "__module__", "")).startswith("numpy")
        return NUMPY if is_numpy else UNKNOWN

    def _evaluate_user_call(self, call: Any, origins: dict[str, Origin]) -> Origin:
        """Return the origin of a call's result, by analyzing the callee with the origins of the arguments."""
        function_type, argument_types = self.typemap[call.func.name], self.calltypes[call].args
        arguments, keywords = [origins[each.name] for each in call.args], dict(call.kws)
        if isinstance(function_type, types.Dispatcher):
            dispatcher = function_type.dispatcher
        else:
            record_type, name = function_type.typing_key
            if name in record_type.cls.fields or name in record_type.cls.kernel_names:
                return UNKNOWN
            dispatcher = record_type.get_method_dispatcher(name)
            if dispatcher.py_func.__code__.co_name == "call_static_method":
                dispatcher = dispatcher.py_func.__closure__[0].cell_contents
                argument_types = tuple(argument_types[0]) if argument_types else ()
            else:
                arguments, argument_types = [PYTHON, *arguments], (record_type, *argument_types)
        result = getattr(dispatcher, "overloads", {}).get(tuple(argument_types))
        analysis = (result.metadata or {}).get(METADATA_KEY) if result else None
        if analysis is None or call.vararg:
            if any(origins[each.name].sequence_depth for each in call.list_vars() if each is not call.func):
                message = f"it passes a list or tuple to a function that reads it as an array. {_SEQUENCE_ADVICE}"
                raise errors.TypingError(message, loc=call.loc)
            return UNKNOWN
        code = dispatcher.py_func.__code__
        for name in code.co_varnames[len(arguments) : code.co_argcount]:
            arguments.append(origins[keywords[name].name] if name in keywords else UNKNOWN)
        callee_origins = analysis.infer_origins(tuple(arguments))
        return reduce(Origin.merge, (callee_origins[name] for name in analysis.returned_names), Origin())

    def _misuses_sequence(self, expression: Any, origins: dict[str, Origin]) -> bool:
        """Return whether ``expression`` has different semantics for a list or tuple and the array that stores it."""
        depths = {
            each.name: origins[each.name].sequence_depth
            for each in expression.list_vars()
            if isinstance(self.typemap.get(each.name), types.Array) and origins[each.name].sequence_depth
        }
        if not depths:
            return False
        if expression.op in ("getitem", "static_getitem"):
            if expression.value.name not in depths:
                return any(origins[name].is_tuple for name in depths)
            return not isinstance(self._get_index_type(expression), (types.Integer, types.SliceType, type(None)))
        if expression.op == "call":
            function = self.get_callee(expression)
            is_reduction = function in (min, max, sum, sorted)
            return function in (bool, abs, pow, divmod) or (is_reduction and max(depths.values()) > 1)
        if expression.op in ("binop", "inplace_binop"):
            if expression.fn is operator.contains:
                return max(depths.values()) > 1
            others = [each.name for each in (expression.lhs, expression.rhs) if each.name not in depths]
            if not others or (expression.op == "inplace_binop" and expression.lhs.name in depths):
                return True
            is_repetition = expression.fn in (operator.mul, operator.imul)
            is_array = isinstance(self.typemap[others[0]], types.Array)
            return not is_array and (origins[others[0]].python or is_repetition)
        return expression.op == "unary" or (expression.op == "getattr" and expression.attr != "copy")
