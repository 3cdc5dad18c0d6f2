"""Predicts from bytecode which kernels a call needs, and how long each takes to compile. An error only costs time."""

import inspect
from collections.abc import Iterator
from typing import Any

from sb3_pg.jit.bytecode import find_names, iterate_external_variables
from sb3_pg.jit.user_code import is_package_code


def _iterate_reachable_functions(root: Any, classes: list[Any], follows_kernels: bool) -> Iterator[Any]:
    """Yield ``root``, the package's functions that it may call, and each method of ``classes`` with a name in them."""
    functions = [inspect.unwrap(root)]
    visited_names: set[str] = set()
    for function in functions:  # The list grows as callees are found.
        yield function
        names = find_names(function.__code__) - visited_names
        visited_names |= names
        candidates = [getattr(cls, name, None) for name in names for cls in classes]
        candidates += [variable.value for variable in iterate_external_variables(function)]
        for candidate in candidates:
            if callable(candidate) and (follows_kernels or not hasattr(candidate, "is_kernel")):
                callee = inspect.unwrap(candidate)
                if inspect.isfunction(callee) and is_package_code(callee) and callee not in functions:
                    functions.append(callee)


def find_reachable_names(method: Any, classes: list[Any]) -> set[str]:
    """Return a superset of the names of the methods of ``classes`` that ``method`` calls, directly or not."""
    functions = _iterate_reachable_functions(method, classes, follows_kernels=True)
    return {name for function in functions for name in find_names(function.__code__)}


def estimate_code_size(cls: Any, kernel_name: str) -> int:
    """Return the length of the bytecode of a kernel, and of the functions and own methods that are compiled into it."""
    functions = _iterate_reachable_functions(getattr(cls, kernel_name), [cls], follows_kernels=False)
    return sum(len(function.__code__.co_code) for function in functions)
