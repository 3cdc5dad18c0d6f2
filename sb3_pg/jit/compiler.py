"""Numba's compiler options, and the decorators that apply them."""

import inspect
from collections.abc import Callable
from typing import Any, get_args

import numba
import numpy as np
from numba.core.registry import CPUDispatcher

from sb3_pg.jit.caching.kernel_cache import enable_disk_cache
from sb3_pg.jit.libraries import KernelCompiler
from sb3_pg.jit.semantics.pipeline import UserCodeCompiler
from sb3_pg.jit.user_code import is_package_code

#: Reassociation lets sums vectorize. The flags that assume no NaN or infinity would remove the divergence checks.
_FAST_MATH_FLAGS = {"reassoc", "contract"}


def mark_allocating[Function: Callable[..., Any]](source: Function) -> Function:
    """Mark a kernel or function that allocates or receives a new array, but does not return one."""
    inspect.unwrap(source).requires_refcounting = True
    return source


def requires_refcounting(source: Callable[..., Any]) -> bool:
    """Return whether ``source`` is annotated to return an array, or is decorated with ``mark_allocating``."""
    return_annotation = source.__annotations__.get("return")
    return (
        hasattr(source, "requires_refcounting")
        or return_annotation is np.ndarray
        or np.ndarray in get_args(return_annotation)
    )


def create_dispatcher(
    source: Any,
    *,
    checks_bounds: bool,
    use_refcounting: bool,
    exact_rounding: bool = False,
    python_callable: bool = True,
    inlined: bool = False,
) -> Any:
    """Create the Numba dispatcher that compiles ``source``.

    :param checks_bounds: Whether an index that is out of bounds raises ``IndexError``.
    :param use_refcounting: Whether to count references to arrays, which allocation requires. Without it, a small
        function takes a third less time.
    :param exact_rounding: Whether to disable fast math, so that every operation rounds as in NumPy.
    :param python_callable: Whether to generate the wrapper through which Python calls the function.
    :param inlined: Whether to inline the function into each caller, which avoids passing array descriptors.
    """
    options: dict[str, Any] = {
        "error_model": "numpy",
        "no_cfunc_wrapper": True,
        "no_cpython_wrapper": not python_callable,
    }
    options |= {"fastmath": False if exact_rounding else _FAST_MATH_FLAGS, "_nrt": use_refcounting}
    options["pipeline_class"] = KernelCompiler if is_package_code(source) else UserCodeCompiler
    return numba.njit(boundscheck=checks_bounds, forceinline=inlined, **options)(source)


class _PythonCallableDispatcher(CPUDispatcher):
    """A dispatcher for calls from Python. Compiled callers get ``linked_dispatcher``, which compiles much faster."""

    linked_dispatcher: Any

    @property
    def _numba_type_(self) -> Any:
        return self.linked_dispatcher._numba_type_


def create_function_dispatcher(source: Any, checks_bounds: bool) -> Any:
    """Create a dispatcher that both Python and compiled code can call. Python's calls use the disk cache."""
    allocates = requires_refcounting(source)
    dispatcher, linked_dispatcher = (
        create_dispatcher(
            source,
            checks_bounds=checks_bounds,
            use_refcounting=allocates,
            python_callable=python_callable,
            inlined=not allocates,
        )
        for python_callable in (True, False)
    )
    dispatcher.__class__, dispatcher.linked_dispatcher = _PythonCallableDispatcher, linked_dispatcher
    return enable_disk_cache(dispatcher)


def function[Function: Callable[..., Any]](source: Function) -> Function:
    """Compile a function that both Python and compiled code can call, with bounds checks."""
    return create_function_dispatcher(source, checks_bounds=True)


def subroutine[Function: Callable[..., Any]](source: Function) -> Function:
    """Compile a function that only compiled code calls. It has no bounds checks, so callers must validate shapes."""
    return create_dispatcher(source, checks_bounds=False, use_refcounting=False, python_callable=False)


def intrinsic(typing_function: Callable[..., Any]) -> Callable[..., Any]:
    """Apply Numba's ``intrinsic`` to a function that emits LLVM IR. Callers omit its ``typing_context`` argument."""
    return numba.extending.intrinsic(typing_function)
