"""Limits every BLAS library to one thread during training.

Small matrix products gain nothing from threads, and several runs on one machine would compete for the cores.
"""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from threadpoolctl import OpenBLASController, ThreadpoolController

_ACCELERATE_PATH = "/System/Library/Frameworks/Accelerate.framework/Accelerate"
_ACCELERATE_SINGLE_THREADED = 1


@cache
def _get_controllers() -> tuple[ThreadpoolController, ThreadpoolController]:
    """Return the loaded BLAS libraries whose thread limit is process-wide, and those whose limit is thread-local."""
    controller = ThreadpoolController().select(user_api="blas")
    process_wide: list[str] = []
    thread_local: list[str] = []
    for library in controller.info():
        is_thread_local = library["internal_api"] == "mkl" or (
            library["internal_api"] == "openblas" and library["threading_layer"] == "openmp"
        )
        (thread_local if is_thread_local else process_wide).append(library["filepath"])
    return controller.select(filepath=process_wide), controller.select(filepath=thread_local)


@cache
def _load_accelerate() -> Any:
    """Return Apple's Accelerate, which threadpoolctl does not control, or None if it has no thread limit to set."""
    library = ctypes.CDLL(_ACCELERATE_PATH) if sys.platform == "darwin" else None
    return library if hasattr(library, "BLASSetThreading") else None


class _ProcessWideLimit:
    """A limit that the first training thread sets and the last one removes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count = 0

    def __enter__(self) -> None:
        with self._lock:
            if self._user_count == 0:
                self._limiter = _get_controllers()[0].limit(limits=1)
                OpenBLASController.clear_controlling_thread()  # Otherwise only this thread could remove the limit.
            self._user_count += 1

    def __exit__(self, *exception_info: Any) -> None:
        with self._lock:
            self._user_count -= 1
            if self._user_count == 0:
                self._limiter.restore_original_limits()
                OpenBLASController.clear_controlling_thread()


_PROCESS_WIDE_LIMIT = _ProcessWideLimit()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run the body with single-threaded BLAS. Several threads may be inside this context at once."""
    with ExitStack() as stack:
        stack.enter_context(_PROCESS_WIDE_LIMIT)
        stack.callback(_get_controllers()[1].limit(limits=1).restore_original_limits)
        if accelerate := _load_accelerate():
            stack.callback(accelerate.BLASSetThreading, accelerate.BLASGetThreading())
            accelerate.BLASSetThreading(_ACCELERATE_SINGLE_THREADED)
        yield
