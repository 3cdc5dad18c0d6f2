"""
Compute digests of Python values that are equal across processes.

They cover state that is in no module file: closure values, and the classes of a notebook or of the main script. The
user's functions and classes are digested by content, and modules and library objects by name; ``sources`` tracks their
files. Pickles are unsuitable, because they contain line numbers and random class ids.
"""

import copyreg
import gc
import hashlib
import io
import logging
import os
import site
import sys
import threading
import weakref
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
import torch as th
from gymnasium import Space

from sb3_pg.compare.storage import inputs, sources

_SITE_DIRECTORIES = (*site.getsitepackages(), site.getusersitepackages())
# Python's own entries in a class, and the caches that it adds as the class is used
_IGNORED_CLASS_ATTRIBUTES = {
    "__dict__",
    "__doc__",
    "__firstlineno__",
    "__module__",
    "__slotnames__",
    "__weakref__",
    "_abc_impl",
}
_IGNORED_CLASS_ATTRIBUTES |= {"__annotate_func__", "__annotations_cache__"}
#: The attributes that a space sets when it is sampled or printed
_SPACE_CACHES = {"_np_random", "low_repr", "high_repr"}
#: Types that cannot be pickled, and hold no setting
_STATELESS_TYPES = (type(threading.Lock()), type(threading.RLock()), threading.local, threading.Thread, logging.Handler)
#: The type of a function that ``functools.cache`` or ``lru_cache`` decorates
CACHE_WRAPPER_TYPE: Any = type(cache(len))


def compute_fingerprint(value: Any) -> str:
    """Digest any value that can be pickled."""
    return ValueDigester().compute_digest([value])


def is_library(module: str) -> bool:
    """Return whether ``module`` names a module of Python, of sb3_pg or of an installed package."""
    package = module.partition(".")[0]
    if package == "sb3_pg" or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module), "__file__", None) or getattr(sys.modules.get(package), "__file__", None)
    if file is None and package != "__main__":
        # A namespace package, or a module that a library's loader generates. One made in a notebook has no spec.
        spec = getattr(sys.modules.get(package), "__spec__", None)
        paths = spec and spec.submodule_search_locations
        return any(path.startswith(_SITE_DIRECTORIES) for path in paths) if paths else spec is not None
    if file is None or module == "__main__":
        return False
    return bool(file.startswith(_SITE_DIRECTORIES) or sources.is_stdlib_file(file) or sources.find_dist_info(file))


def _iterate_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in ``code`` and its nested code objects."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def iterate_identifiers(code: CodeType) -> Iterator[str]:
    """Yield the names and string constants of ``code``, any of which may name a module that it imports."""
    yield from code.co_names
    yield from (constant for constant in code.co_consts if isinstance(constant, str))


class ValueDigester:
    """Digest object graphs, visiting each object once."""

    def __init__(self) -> None:
        #: Each visited object is kept beside its digest, so that its id is not reused.
        self._visited: dict[int, tuple[Any, str]] = {}
        #: The type names of the visited objects whose state cannot be read
        self.opaque_types: list[str] = []

    def compute_digest(self, value: Any) -> str:
        """Compute the digest of ``value``. An opaque object contributes only its type."""
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return repr(value)
        if id(value) not in self._visited:
            self._visited[id(value)] = value, "cycle"
            try:
                parts = [self.compute_digest(part) for part in _decompose_value(value)]
            except Exception:
                self.opaque_types.append(type(value).__name__)
                parts = []
            text = repr([type(value).__name__, sorted(parts) if type(value) in (set, frozenset) else parts])
            self._visited[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()[:16]
        return self._visited[id(value)][1]

    def collect_identifiers(self) -> set[str]:
        """Return the modules that define the visited objects, and the identifiers in the visited code."""
        identifiers: set[str] = set()
        for value, _ in self._visited.values():
            if type(value) is CodeType:
                identifiers.update(iterate_identifiers(value))
            elif type(value) is ModuleType:
                identifiers.add(value.__name__)
            elif issubclass(type(value), (type, FunctionType)):
                identifiers.add(str(value.__module__))
        return identifiers


def _decompose_value(value: Any) -> Any:
    """Return the components from which the digest of ``value`` is computed."""
    if type(value) in (list, tuple, set, frozenset):
        return value
    if type(value) in (dict, MappingProxyType):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, th.Tensor):
        return [value.detach().cpu().numpy()]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, PurePath):
        return [str(value)]
    if isinstance(value, Space):  # Any use of an environment seeds or draws from the spaces that its class holds.
        return [type(value), {name: part for name, part in vars(value).items() if name not in _SPACE_CACHES}]
    if isinstance(value, (logging.Logger, *_STATELESS_TYPES)) or value is os.environ:
        return []
    if isinstance(value, io.IOBase) and not isinstance(value, (io.BytesIO, io.StringIO)):
        if value.closed or not value.readable() or value in (sys.stdin, sys.stdout, sys.stderr):
            return []
        return [inputs.compute_stamp(f"{inputs.FILE} {os.fsdecode(value.name)}")]  # type: ignore[attr-defined]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, CACHE_WRAPPER_TYPE) and not is_library(value.__module__ or ""):
        return [value.__wrapped__, _get_cache_contents(value)]
    if isinstance(value, ModuleType):
        # A module that was loaded from a path and is not in ``sys.modules`` is tracked only here.
        file = None if value.__name__ in sys.modules else getattr(value, "__file__", None)
        variables = {name: part for name, part in vars(value).items() if not name.startswith("__")} if file else {}
        return [value.__name__, file and Path(file).read_bytes(), variables]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
    if isinstance(value, FunctionType):
        closure = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
        if is_library(value.__globals__.get("__name__", "")):
            return [value.__module__, value.__qualname__, closure]
        referenced_globals = {
            name: value.__globals__[name] for name in _iterate_names(value.__code__) if name in value.__globals__
        }
        return [value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), closure, referenced_globals]
    if isinstance(value, type):
        if is_library(value.__module__):
            return [value.__module__, value.__qualname__]
        return [
            value.__name__,
            value.__bases__,
            {k: v for k, v in vars(value).items() if k not in _IGNORED_CLASS_ATTRIBUTES},
        ]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    if hasattr(type(value), "__get__") and hasattr(value, "__wrapped__"):  # static, class, cached and jitted functions
        return [value.__wrapped__]
    if hasattr(type(value), "__get__") and is_library(type(value).__module__) and not hasattr(value, "__dict__"):
        if not hasattr(value, "__self__"):  # A descriptor of a builtin type, such as a field of a named tuple
            return [getattr(value, "__qualname__", None)]
    reduced = copyreg.dispatch_table.get(type(value), lambda value: value.__reduce_ex__(4))(value)
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _get_cache_contents(function: Any) -> list[Any]:
    """Return the keys and results in a ``functools`` cache, which only the garbage collector exposes."""
    referents = [item for item in gc.get_referents(function) if item is not vars(function) and type(item) is not type]
    if function.cache_parameters()["maxsize"] is None:
        return referents
    # A bounded cache refers to its results directly, and also has a dict of linked list nodes.
    return [
        item
        for item in referents
        if not (type(item) is dict and any(type(node).__name__ == "_lru_list_elem" for node in item.values()))
    ]
