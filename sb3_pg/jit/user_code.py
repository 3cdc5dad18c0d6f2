"""Distinguishes user code from library code, and compiles the helper functions that user code calls."""

from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from sb3_pg.jit.bytecode import iterate_external_variables

#: Packages whose functions are passed to Numba unchanged, because it has its own implementations of them.
_LIBRARY_PREFIXES = ("numpy.", "math.", "random.", "operator.", "numba.", "scipy.", "sb3_pg.jit.")


def is_package_code(definition: Any) -> bool:
    """Return whether a class or function is defined in sb3_pg."""
    return (definition.__module__ or "").startswith("sb3_pg.")


def is_helper(value: Any) -> bool:
    """Return whether ``value`` is a Python function that must be compiled together with its caller."""
    return isinstance(value, FunctionType) and not f"{value.__module__}.".startswith(_LIBRARY_PREFIXES)


def find_helpers(function: Any) -> dict[str, Any]:
    """Return the helper functions that ``function`` reads from its globals and its closure, by name."""
    variables = iterate_external_variables(function)
    return {variable.name: variable.value for variable in variables if not variable.depth and is_helper(variable.value)}


def bind_compiled_helpers(function: Any, compile_helper: Callable[[Any], Any], callers: tuple[Any, ...] = ()) -> Any:
    """Return a copy of ``function`` in which each helper is replaced by ``compile_helper(helper)``, recursively.

    :param callers: The functions on the current call path. A recursive reference to one of them is left unchanged.
    """
    callers = (*callers, function)
    helpers = {
        name: compile_helper(bind_compiled_helpers(helper, compile_helper, callers))
        for name, helper in find_helpers(function).items()
        if helper not in callers
    }
    if not helpers:
        return function
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(CellType(helpers[name]) if name in helpers else cell for name, cell in cells)
    namespace = function.__globals__ | helpers
    result = FunctionType(
        function.__code__, namespace, function.__name__, function.__defaults__, closure, function.__kwdefaults__
    )
    result.__qualname__, result.__module__ = function.__qualname__, function.__module__
    return result
