"""Numba's compiler lock, and memoization under it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

#: The re-entrant lock that Numba holds while it compiles a function or loads one from the cache.
COMPILER_LOCK = global_compiler_lock
#: A subclass implements ``on_start(event)`` and ``on_end(event)``.
CompilerListener = event.Listener


def install_compiler_listener(listener: event.Listener) -> AbstractContextManager[None]:
    """Return a context in which ``listener`` is notified whenever ``COMPILER_LOCK`` is acquired or released."""
    return event.install_listener("numba:compiler_lock", listener)


def compute_once[Function: Callable[..., Any]](function: Function) -> Function:
    """Cache the results of ``function`` by argument tuple, with one call for each tuple across all threads.

    A miss holds Numba's re-entrant compiler lock, so a cached function may compile without a lock-order inversion.
    """
    results: dict[tuple[Any, ...], Any] = {}

    @wraps(function)
    def get_result(*arguments: Any) -> Any:
        if arguments not in results:
            with COMPILER_LOCK:
                if arguments not in results:
                    results[arguments] = function(*arguments)
        return results[arguments]

    return get_result  # type: ignore[return-value]
