"""The table through which a record's kernels are called. Each kernel is loaded or compiled at its first call."""

import inspect
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sb3_pg.garbage_collection import pause_garbage_collection
from sb3_pg.jit import errors, lowering, parallel, prediction
from sb3_pg.jit.caching.fingerprint import compute_fingerprint, is_stock_definition
from sb3_pg.jit.caching.kernel_cache import enable_disk_cache
from sb3_pg.jit.caching.targets import get_native_target
from sb3_pg.jit.compiler import create_dispatcher, requires_refcounting
from sb3_pg.jit.compiler_lock import COMPILER_LOCK, compute_once


class KernelSpec(NamedTuple):
    """Identifies the kernel ``name`` of the record class ``cls``, for weights of ``dtype``."""

    cls: Any
    name: str
    dtype: np.dtype

    def get_signature(self) -> Any:
        return lowering.get_kernel_signature(*self)

    def get_entry_name(self) -> str:
        """Return the name of the cache file that compiling this kernel of a stock class writes."""
        return _get_dispatcher(*self)._cache.locate_entry(self.get_signature(), get_native_target())[0]

    def is_available(self) -> bool:
        """Return whether the kernel is in memory or in the cache."""
        dispatcher = _get_dispatcher(*self)
        return bool(dispatcher.overloads) or dispatcher._cache.read_payload(self.get_signature()) is not None

    def compile(self) -> Any:
        """Load or compile the kernel in this process, and return Numba's ``CompileResult``."""
        dispatcher, signature, cls = _get_dispatcher(*self), self.get_signature(), self.cls
        try:
            if not dispatcher.overloads:
                with pause_garbage_collection():
                    dispatcher.compile(signature)
        except (*errors.COMPILER_ERRORS, lowering.NestedCompilationError) as error:
            if not cls.get_user_functions():
                raise
            cause: Any = error.__cause__ if isinstance(error, lowering.NestedCompilationError) else error
            raise errors.translate_numba_error(cause, cls.__name__, cls.get_user_functions()) from None
        dispatcher.disable_compile()
        return dispatcher.overloads[signature.args]


def _is_shared(cls: Any) -> bool:
    """Return whether another process would compile the same kernels for ``cls``, and could cache them."""
    return is_stock_definition(cls) and compute_fingerprint(cls) is not None


@compute_once
def _get_dispatcher(cls: Any, name: str, dtype: np.dtype) -> Any:
    """Return the dispatcher of a kernel. It is never freed, since Numba would free the machine code with it."""
    declarations = [inspect.unwrap(vars(base)[name]) for base in cls.__mro__ if name in vars(base)]
    dispatcher = create_dispatcher(
        declarations[0],
        checks_bounds=cls.checks_bounds,
        use_refcounting=any(map(requires_refcounting, declarations)),
        exact_rounding=cls.rounds_exactly,
    )
    return enable_disk_cache(dispatcher, cls)


class KernelTable(dict[str, Any]):
    """Maps the name of each kernel of ``cls`` to its Python entry point.

    For compiled callers, ``slots`` has a row for each kernel: its address, which is 0 until it is loaded, and the
    address of a Python function that loads it.
    """

    def __init__(self, cls: Any, dtype: np.dtype):
        self.cls, self.dtype = cls, dtype
        self._loaders = [partial(self.__getitem__, name) for name in cls.kernel_names]
        self.slots = np.array([(0, id(loader)) for loader in self._loaders], np.uint64)
        if not is_stock_definition(cls):  # An error in user code is raised before training starts.
            for loader in self._loaders:
                loader()

    def __missing__(self, name: str) -> Any:
        spec = KernelSpec(self.cls, name, self.dtype)
        with COMPILER_LOCK:
            if _is_shared(self.cls) and not spec.is_available():
                parallel.compile_with_workers(spec, _list_likely_calls(spec))
            result = spec.compile()
            address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)
            self.slots[self.cls.kernel_names.index(name), 0] = address
            # A dispatcher's type check takes longer than a small kernel. Scalar arguments do not need it.
            skips_type_check = lowering.has_only_scalar_arguments(spec.get_signature())
            self[name] = result.entry_point if skips_type_check else _get_dispatcher(*spec)
        return self[name]


_tables: list[KernelTable] = []


@compute_once
def get_kernel_table(cls: Any, dtype: np.dtype) -> KernelTable:
    """Return the table that all records of class ``cls`` and weights of ``dtype`` share."""
    _tables.append(KernelTable(cls, dtype))
    return _tables[-1]


def _list_likely_calls(root: KernelSpec) -> list[KernelSpec]:
    """List the stock kernels of the linked classes that ``root`` may call, from the smallest to the largest."""
    tables = [table for table in _tables if table.dtype == root.dtype or table.cls.supports_any_dtype]
    names = prediction.find_reachable_names(getattr(root.cls, root.name), [table.cls for table in tables])
    specs = [
        KernelSpec(table.cls, name, table.dtype)
        for table in tables
        for name in table.cls.kernel_names
        if name in names and _is_shared(table.cls)
    ]
    return sorted(specs, key=lambda spec: prediction.estimate_code_size(spec.cls, spec.name))
