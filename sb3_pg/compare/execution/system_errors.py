"""Distinguish system errors, after which a run is retried, from algorithm failures, which are stored as results."""

import pickle
import traceback
import zipfile
from concurrent.futures import BrokenExecutor

import torch as th

#: Exception types that indicate a missing, exhausted or corrupt resource
_SYSTEM_ERROR_TYPES = (
    MemoryError,
    th.cuda.OutOfMemoryError,
    OSError,
    ImportError,
    EOFError,
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    BrokenExecutor,
)
#: torch and Python raise a plain RuntimeError when they run out of memory, disk or threads.
_SYSTEM_ERROR_MESSAGES = (
    "DefaultCPUAllocator",
    "bad_alloc",
    "out of memory",
    "No space left on device",
    "PytorchStream",
    "inline_container",
    "can't start new thread",
)


def is_system_error(error: BaseException) -> bool:
    """Return whether ``error``, or an exception in its cause chain, is a system error."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return any(_matches_system_error(exception) for exception in chain)


def _matches_system_error(error: BaseException) -> bool:
    """Test the type, message and traceback of ``error``, ignoring its causes."""
    if isinstance(error, _SYSTEM_ERROR_TYPES) or any(message in str(error) for message in _SYSTEM_ERROR_MESSAGES):
        return True
    # Loading a corrupt kernel cache can raise an exception of any type.
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == "numba.core.caching" for frame, _ in frames)
