"""Connects a Numba dispatcher to the cache directories."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.core.typing import Signature
from scipy.linalg import cython_blas

from sb3_pg.jit.caching import storage
from sb3_pg.jit.caching.fingerprint import compute_fingerprint, has_foreign_overloads, is_stock_definition
from sb3_pg.jit.caching.sources import get_source_digest
from sb3_pg.jit.caching.targets import Target, get_native_target, get_portable_target
from sb3_pg.jit.compiler_lock import COMPILER_LOCK

#: The size in bytes of an integer argument of SciPy's BLAS: 4, or 8 in an ILP64 build.
BLAS_INTEGER_SIZE: int = cython_blas._blas_int_size()
#: The settings of Numba that change the machine code, other than the target.
_CONFIG_NAMES = ("BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT", "USING_SVML")
#: For each enclosing ``defer_cache_writes``, the arguments of the pending calls of ``write_entry``.
_deferred_entries: list[list[tuple[str, bytes, bytes]]] = []


@contextmanager
def defer_cache_writes() -> Iterator[None]:
    """Hold the compiler lock, and store the kernels that the block compiles only if it does not raise."""
    with COMPILER_LOCK:
        _deferred_entries.append([])
        try:
            yield
        finally:
            entries = _deferred_entries.pop()
        for entry in entries:
            storage.write_entry(*entry)


class KernelCache(NullCache):
    """Stores one entry for each function, signature and target.

    :param function: The Python function of the dispatcher.
    :param definition: The record class of a kernel, or else ``function``. Its fingerprint is part of the key.
    :param has_user_code: Whether the machine code includes functions from outside sb3_pg.
    """

    def __init__(self, function: Any, definition: Any, has_user_code: bool):
        self.function, self.definition, self.has_user_code = function, definition, has_user_code

    def locate_entry(self, signature: Any, target: Target) -> tuple[str, bytes] | None:
        """Return the file name of an entry and the key that its contents must match, or None if it is not cacheable."""
        fingerprint = compute_fingerprint(self.definition)
        if fingerprint is None or (self.has_user_code and has_foreign_overloads()):
            return None
        runtime = sys.implementation.cache_tag, getattr(sys, "abiflags", ""), BLAS_INTEGER_SIZE
        # Numba implements some functions according to NumPy's version. sb3_pg's own code does not depend on that.
        versions = numba.__version__, llvmlite.__version__, self.has_user_code and np.__version__
        config = [getattr(numba.config, name) for name in _CONFIG_NAMES]
        variant = storage.compute_digest(f"{signature} {target} {runtime} {versions} {config}".encode(), fingerprint)
        directory = f"{storage.USER_SUBDIRECTORY}/" if self.has_user_code else ""
        label = self.function.__name__.strip("<>")[:60]
        # The name omits the source digest, so that an entry of edited code replaces the previous one.
        return f"{directory}{label}-{variant.hex()[:24]}.kernel", variant + label.encode() + get_source_digest()

    def read_payload(self, signature: Any) -> bytes | None:
        """Return the stored code for this CPU, or else for the portable target that this CPU supports, or None."""
        native_target = get_native_target()
        fallback_targets = [] if storage.is_cache_isolated() else [get_portable_target(native_target)]
        for target in (native_target, *fallback_targets):
            if (entry := self.locate_entry(signature, target)) and (payload := storage.read_entry(*entry)):
                return payload
        return None

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        if (payload := self.read_payload(sig)) is None:
            return None
        # A full refresh imports all of Numba's implementations, some of which define symbols that user code may need.
        if self.has_user_code:
            target_context.refresh()
        rtsys.initialize(target_context)
        with suppress(KeyError, ImportError):  # The entry refers to a class or module that this process lacks.
            result = CompileResult._rebuild(target_context, *pickle.loads(payload))
            # Record types are unpickled by name, which a redefined class shares with its predecessor.
            return result._replace(signature=sig) if isinstance(sig, Signature) else result
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        # Dynamic globals are addresses in this process, such as those of arrays of over a megabyte.
        is_relocatable = not (data.library.has_dynamic_globals or data.lifted)
        if is_relocatable and (entry := self.locate_entry(sig, get_native_target())):
            payload = dumps(data._reduce())
            if _deferred_entries:
                _deferred_entries[-1].append((*entry, payload))
            else:
                storage.write_entry(*entry, payload)


def enable_disk_cache(dispatcher: Any, record_class: Any = None) -> Any:
    """Attach a ``KernelCache`` to the dispatcher of a function, or of a kernel of ``record_class``, and return it."""
    function = dispatcher.py_func
    if record_class is None:
        dispatcher._cache = KernelCache(function, function, not function.__module__.startswith("sb3_pg."))
    else:
        has_user_code = not is_stock_definition(record_class) and bool(record_class.get_user_functions())
        dispatcher._cache = KernelCache(function, record_class, has_user_code)
    return dispatcher
