"""Diagnoses the code of a ``CompiledEnv``: constructs that would compile incorrectly, and causes of compile errors."""

import copy
import inspect
import random
import traceback
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from sb3_pg.envs.compiler.proxy import CompiledObjectProxy
from sb3_pg.jit.bytecode import UNDEFINED, NameReference, find_references, iterate_external_variables, list_instructions
from sb3_pg.jit.errors import CompilationError, create_compilation_error, format_location
from sb3_pg.jit.lowering import get_method_dispatcher
from sb3_pg.jit.semantics.truncation import find_truncating_stores
from sb3_pg.jit.user_code import is_helper

#: The reason for an error, the function that causes it, and the line number.
Diagnostic = tuple[str, Any, int]

_GENERATOR_TYPES = (np.random.RandomState, np.random.Generator, random.Random)
_RETURN_MESSAGE = "transition must return a tuple of 3 values: the next state, the reward and the termination flag"
_RNG_ADVICE = "Sample from the argument rng, so that the seed determines the result"
_READ_ONLY_MESSAGE = "parameters are read-only. Store mutable values in the state"
_RNG_LIMITS_MESSAGE = (
    "In compiled code, rng has no choice method, rng.integers requires both low and high, "
    "and the parameters of a distribution must be scalars."
)
_TRUNCATION_MESSAGE = (
    "it stores a float in an integer array, which truncates the value. "
    "For a float array, write 0.0, not 0. To truncate explicitly, write int(...)"
)


def _create_error(env: Any, reason: str, function: Any, line_number: int) -> CompilationError:
    location = format_location(function.__code__.co_filename, line_number)
    return create_compilation_error(type(env).__name__, reason, location)


def _iterate_proxies(proxy: CompiledObjectProxy, owner: Any) -> Iterator[tuple[CompiledObjectProxy, Any]]:
    """Yield ``proxy`` and its descendants, each with the object that it represents."""
    yield proxy, owner
    for name, child in proxy.children.items():
        yield from _iterate_proxies(child, getattr(owner, name))


def _find_self_references(method: Any) -> list[NameReference]:
    """Return the attribute accesses on the first parameter of ``method``."""
    code = method.__code__
    self_name = code.co_varnames[0] if code.co_argcount else None
    return [reference for reference in find_references(code) if reference.path[0] == self_name and reference.path[1:]]


# Code that would compile incorrectly


def _find_unseeded_generators(proxy: CompiledObjectProxy) -> Iterator[Diagnostic]:
    """Report uses of global random generators. Numba would replace them by its own, which ``reset`` cannot seed."""
    for function in proxy.functions:
        for variable in iterate_external_variables(function):
            value, reference = variable.value, variable.reference
            if value is np.random or value is random or isinstance(getattr(value, "__self__", value), _GENERATOR_TYPES):
                yield f"it uses {reference.dotted_name}. {_RNG_ADVICE}", function, reference.line_number


def _find_state_dependent_properties(env: Any, names: list[str], visited_names: set[str]) -> Iterator[Diagnostic]:
    """Report properties that read the state or the generator. The compiled loop does not re-evaluate properties."""
    for name in sorted(set(names) - visited_names):
        visited_names.add(name)
        member = inspect.getattr_static(env, name, None)
        function = member.fget if isinstance(member, property) else member
        for reference in _find_self_references(function) if inspect.isfunction(function) else ():
            if (attribute := reference.path[1]) in ("state", "np_random"):
                reason = f"a property uses self.{attribute}, but is not evaluated at every step. Use a method instead"
                yield reason, function, reference.line_number
            yield from _find_state_dependent_properties(env, [attribute], visited_names)


def check_before_compilation(env: Any, proxy: CompiledObjectProxy) -> None:
    """Raise ``CompilationError`` if ``env`` uses a global random generator or a state-dependent property."""
    for diagnostic in (*_find_unseeded_generators(proxy), *_find_state_dependent_properties(env, proxy.names, set())):
        raise _create_error(env, *diagnostic)


def check_after_compilation(env: Any, proxy: CompiledObjectProxy) -> None:
    """Raise ``CompilationError`` if a compiled method of ``env`` stores a float in an integer array."""
    for nested_proxy, _ in _iterate_proxies(proxy, env):
        record_class = nested_proxy.record.__class__
        for name in nested_proxy.methods:
            method_dispatcher = get_method_dispatcher(record_class, record_class.attribute_prefix + name)
            for function, line_number in find_truncating_stores(method_dispatcher):
                raise _create_error(env, _TRUNCATION_MESSAGE, function, line_number)


# Code that failed to compile


def _diagnose_attribute(reference: NameReference, proxy: CompiledObjectProxy, owner: Any) -> str | None:
    """Return why compiled code cannot use this attribute of ``self``, or None if it can."""
    if reference.is_assignment:
        return f"it sets {reference.dotted_name}, but {_READ_ONLY_MESSAGE}"
    for depth, name in enumerate(reference.path[1:], 2):
        if name not in proxy.children:
            dotted_name, value = ".".join(reference.path[:depth]), getattr(owner, name, UNDEFINED)
            if name in proxy.annotations or name in proxy.methods:
                return None
            if name in ("np_random", "sample") or isinstance(owner, _GENERATOR_TYPES):
                return f"it uses {dotted_name}. {_RNG_ADVICE}"
            if name == "state":
                return f"it uses {dotted_name}. Use the argument state"
            if value is UNDEFINED:
                return f"{dotted_name} does not exist"
            expected = "a number, an array, or an object with such attributes"
            return f"{dotted_name} is a {type(value).__name__}, but a parameter must be {expected}"
        proxy, owner = proxy.children[name], getattr(owner, name)
    return None


def _find_unsupported_attributes(env: Any, proxy: CompiledObjectProxy) -> Iterator[Diagnostic]:
    for nested_proxy, owner in _iterate_proxies(proxy, env):
        for method in nested_proxy.methods.values():
            for reference in _find_self_references(method):
                if reason := _diagnose_attribute(reference, nested_proxy, owner):
                    yield reason, method, reference.line_number


def _find_unsupported_globals(proxy: CompiledObjectProxy) -> Iterator[Diagnostic]:
    for function in proxy.functions:
        for variable in iterate_external_variables(function):
            value, path, reason = variable.value, variable.reference.path, None
            if path[0] == "super" or (isinstance(value, type) and hasattr(value, "transition") and len(path) > 1):
                reason = "it calls a base class method. Bind that in the class body, as in plain = Base.transition"
            elif path[0] == "breakpoint" or path[-1] == "set_trace":
                reason = f"it calls {variable.reference.dotted_name}, but compiled code does not support a debugger"
            elif isinstance(value, (dict, list, set)):
                reason = f"{variable.name} is a {type(value).__name__}, but must be an array or a tuple"
            elif getattr(value, "__module__", None) and value.__module__.startswith("scipy."):
                reason = f"it uses SciPy's {variable.name}. Implement that with NumPy and math"
            elif is_helper(value) and variable.name != path[0]:
                reason = f"it calls {variable.reference.dotted_name} through its module. Import that function by name"
            if reason:
                yield reason, function, variable.reference.line_number


def _find_generator_expressions(proxy: CompiledObjectProxy) -> Iterator[Diagnostic]:
    reason = "it uses a generator expression. Instead, write a list comprehension, as in sum([x for x in xs])"
    for function in proxy.functions:
        for constant in function.__code__.co_consts:
            if inspect.iscode(constant) and constant.co_name == "<genexpr>":
                yield reason, function, constant.co_firstlineno


def _find_invalid_returns(transition: Any) -> Iterator[Diagnostic]:
    for (previous, line_number), (instruction, _) in pairwise(list_instructions(transition.__code__)):
        if instruction.opname == "RETURN_VALUE" and previous.opname == "BUILD_TUPLE" and previous.argval != 3:
            yield f"{_RETURN_MESSAGE}, got {previous.argval} values", transition, line_number


def _find_runtime_errors(env: Any, proxy: CompiledObjectProxy, action: Any) -> Iterator[Diagnostic]:
    """Run the methods once in the interpreter, and report exceptions and invalid return values."""
    env, rng = copy.copy(env), np.random.default_rng(0)
    state = np.array(env.start(rng))[()]
    for name, arguments in {"observe": (state, rng), "mask": (state,), "transition": (state, action, rng)}.items():
        if not (function := proxy.methods.get(name)):
            continue
        line_number = function.__code__.co_firstlineno
        try:
            result = getattr(env, name)(*arguments)
        except Exception as error:
            functions_by_code = {each.__code__: each for each in proxy.functions}
            for frame, frame_line_number in traceback.walk_tb(error.__traceback__):
                if frame.f_code in functions_by_code:
                    function, line_number = functions_by_code[frame.f_code], frame_line_number
            yield f"{type(error).__name__}: {error}", function, line_number
            return
        if name == "transition" and not (isinstance(result, tuple) and len(result) == 3):
            yield f"{_RETURN_MESSAGE}, got {result!r:.80}", function, line_number
        elif any(np.asarray(item).dtype.kind not in "biuf" for item in (result if name == "transition" else [result])):
            yield f"{name} must return only numbers and arrays of numbers, got {result!r:.80}", function, line_number


def diagnose_compilation_error(env: Any, proxy: CompiledObjectProxy, action: Any, error: Exception) -> Exception:
    """Return the most specific exception for ``error``, which compiling the methods of ``env`` raised.

    :param action: A valid action, with the shape and dtype that ``transition`` receives.
    """
    for diagnostic in (
        *_find_unsupported_attributes(env, proxy),
        *_find_unsupported_globals(proxy),
        *_find_generator_expressions(proxy),
        *_find_invalid_returns(proxy.methods["transition"]),
    ):
        return _create_error(env, *diagnostic)
    message = str(error)
    if not (isinstance(error, CompilationError) and '\n  File "' in message):
        return next((_create_error(env, *diagnostic) for diagnostic in _find_runtime_errors(env, proxy, action)), error)
    if "setitem(readonly" in message:
        return CompilationError(f"{message}\nIt writes to an array, but {_READ_ONLY_MESSAGE}.")
    return CompilationError(f"{message}\n{_RNG_LIMITS_MESSAGE}") if "rng." in message else error
