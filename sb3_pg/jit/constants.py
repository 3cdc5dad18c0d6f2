"""Detects changes of the values that Numba compiles into user code as constants."""

import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from sb3_pg.jit.bytecode import UNDEFINED, find_names, iterate_external_variables
from sb3_pg.jit.errors import CompilationError, format_location
from sb3_pg.jit.user_code import is_helper, is_package_code

#: For each rule class, the fingerprint of each constant by file, line and name, as of its compilation.
_SNAPSHOTS: WeakKeyDictionary[type, dict[tuple[str, int, str], Any]] = WeakKeyDictionary()


def compute_fingerprint(value: Any, fallback: Callable[[Any], Any]) -> Any:
    """Return a hashable snapshot of a number, string, array or tuple. ``fallback`` handles any other object."""
    if isinstance(value, tuple):
        return getattr(value, "_fields", None), *(compute_fingerprint(item, fallback) for item in value)
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    return repr(value) if isinstance(value, (int, float, str, np.generic)) else fallback(value)


def _compute_code_fingerprint(value: Any) -> Any:
    """Return a snapshot of the bytecode of a helper function or code object, and None for any other object."""
    code = value.__code__ if is_helper(value) else value
    if not isinstance(code, CodeType):
        return None
    return code.co_code, code.co_names, compute_fingerprint(code.co_consts, _compute_code_fingerprint)


def check_rule_constants(cls: type) -> None:
    """Raise ``CompilationError`` if a constant that ``cls.learn`` reads differs from its value at the first call."""
    functions = [cls.learn] if hasattr(cls, "learn") and cls.get_user_functions() else []  # type: ignore[attr-defined]
    snapshot = {}
    for function in functions:  # The list grows as callees are found.
        callees = [inspect.getattr_static(cls, name, None) for name in sorted(find_names(function.__code__))]
        for variable in () if is_package_code(function) else iterate_external_variables(function):
            if variable.value is not UNDEFINED:
                name = ".".join(variable.reference.path[: variable.depth + 1])
                key = function.__code__.co_filename, variable.reference.line_number, name
                snapshot[key] = compute_fingerprint(variable.value, _compute_code_fingerprint)
                callees.append(variable.value)
        functions.extend(callee for callee in dict.fromkeys(filter(is_helper, callees)) if callee not in functions)
    for (file, line_number, name), fingerprint in _SNAPSHOTS.setdefault(cls, snapshot).items():
        if snapshot.get((file, line_number, name), fingerprint) != fingerprint:
            raise CompilationError(
                f"{name} has changed since {cls.__name__} was compiled{format_location(file, line_number)}\n"
                "Make it a field of the settings, or redefine the class."
            )
