"""The part of the cache key that covers user code: its bytecode, and every constant and helper that it reaches.

A fingerprint is the same in every process. If a value can affect the machine code but has no such description, there
is no fingerprint, and the code is not cached.
"""

import enum
import inspect
import re
import sys
from itertools import chain
from types import CodeType, FunctionType, ModuleType
from typing import Annotated, Any, get_args, get_origin
from weakref import WeakKeyDictionary

import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.core.typing import templates

from sb3_pg.jit.bytecode import UNDEFINED, iterate_external_variables
from sb3_pg.jit.caching.storage import compute_digest
from sb3_pg.jit.user_code import is_helper, is_package_code

#: The packages whose objects are identified by name. The rest of the key covers their versions.
_LIBRARY_NAMES = {"numpy", "numba", "sb3_pg", *sys.stdlib_module_names}
_LITERAL_TYPES = (type(None), bool, int, float, complex, str, bytes, slice, range, type(...))
#: The directory of a notebook's cells contains the kernel's process id. The name of each cell is a hash of its text.
_NOTEBOOK_DIRECTORY_PATTERN = re.compile(r"ipykernel_\d+")
#: The first fingerprint of each class or function, or None once it has changed.
_first_fingerprints: WeakKeyDictionary[Any, bytes | None] = WeakKeyDictionary()


class _OpaqueValueError(Exception):
    """Raised for a value that has no description."""


def is_stock_definition(definition: Any) -> bool:
    """Return whether a class or function is defined at the top level of a module of sb3_pg."""
    member = getattr(sys.modules.get(definition.__module__), definition.__qualname__, None)
    return is_package_code(definition) and getattr(member, "py_func", member) is definition


def compute_fingerprint(definition: Any) -> bytes | None:
    """Return the fingerprint of a record class or a function, or None if its machine code must not be cached.

    Numba reuses a method that it compiled earlier in the process, with the constants of that time. A definition
    therefore has no fingerprint once its code or constants have changed.
    """
    try:
        if isinstance(definition, type):
            description = _describe_record_class(definition)
        elif is_stock_definition(definition):
            description = definition.__qualname__
        else:
            description = _describe_value(definition, [])
        fingerprint = compute_digest(ascii((definition.__module__, description)).encode())
    except _OpaqueValueError:
        fingerprint = None
    if _first_fingerprints.setdefault(definition, fingerprint) != fingerprint:
        _first_fingerprints[definition] = None
    return _first_fingerprints[definition]


def _list_foreign_overloads() -> list[Any]:
    """List each function or type for which a user or another library has given Numba an implementation."""
    registry = templates.builtin_registry
    overloads = [each for each in chain(registry.functions, registry.attributes) if hasattr(each, "_overload_func")]
    # Numba generates some of its own with exec, and they have no module.
    return [each.key for each in overloads if not _is_library_module(each._overload_func.__module__ or "numba")]


def has_foreign_overloads() -> bool:
    """Return whether a library's function or an operator has such an implementation, which no fingerprint covers."""
    return not all(map(is_helper, _list_foreign_overloads()))


def _is_library_module(name: str | None) -> bool:
    return (name or "").partition(".")[0] in _LIBRARY_NAMES


def _has_patched_stock_method(root: Any) -> bool:
    """Return whether user code has replaced a method of a stock class that ``root`` inherits from or contains."""
    classes = list(root.__mro__[:-1])
    for cls in classes:  # The list grows as the classes of fields are found.
        functions = [member for member in vars(cls).values() if isinstance(member, FunctionType)]
        if is_stock_definition(cls) and not all(map(is_package_code, functions)):
            return True
        for field in vars(cls).get("fields", {}).values():
            if hasattr(field.annotation, "kernel_names"):
                classes += [base for base in field.annotation.__mro__[:-1] if base not in classes]
    return False


def _describe_record_class(cls: Any) -> Any:
    """Describe the layout, compiler options and methods of ``cls``. The name suffices for a stock class."""
    if _has_patched_stock_method(cls):
        raise _OpaqueValueError
    if is_stock_definition(cls):
        return cls.__qualname__
    fields = [(name, field.word_offset, _describe_annotation(field.annotation)) for name, field in cls.fields.items()]
    options = cls.checks_bounds, cls.rounds_exactly, cls.supports_any_dtype, cls.attribute_prefix, cls.kernel_names
    bases: list[Any] = []
    functions: list[Any] = []
    for base in cls.__mro__[:-1]:
        bases.append((base.__module__, base.__qualname__))
        for name in () if is_stock_definition(base) else vars(base):
            if not name.startswith("__") and isinstance(member := getattr(base, name), FunctionType):
                source = inspect.unwrap(member) if name in cls.kernel_names else member
                annotations = source.__annotations__.values() if name in cls.kernel_names else ()
                signature = [_describe_annotation(each) for each in annotations if each is not cls]
                bases.append((name, signature, _describe_value(source, functions), sorted(vars(source))))
    return fields, options, getattr(cls, "parameter_origins", None), bases


def _describe_annotation(annotation: Any) -> Any:
    if get_origin(annotation) is Annotated:
        return get_args(annotation)[1:]
    if not hasattr(annotation, "kernel_names"):
        return repr(annotation)
    if (fingerprint := compute_fingerprint(annotation)) is None:
        raise _OpaqueValueError
    return fingerprint


def _describe_code(code: CodeType, has_location: bool) -> Any:
    """Describe bytecode. With ``has_location``, add the file and the lines, which error messages contain."""
    constants = [
        _describe_code(each, has_location) if isinstance(each, CodeType) else _describe_value(each, [])
        for each in code.co_consts
    ]
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    location = _NOTEBOOK_DIRECTORY_PATTERN.sub("", code.co_filename), code.co_firstlineno, code.co_linetable
    return code.co_code, code.co_exceptiontable, constants, names, signature, has_location and location


def _describe_function(function: Any, functions: list[Any]) -> Any:
    """Describe ``function`` and what it reads. ``functions`` lists those described so far, which ends a recursion."""
    if function in functions:
        return functions.index(function)
    if any(function is overloaded for overloaded in _list_foreign_overloads()):
        raise _OpaqueValueError
    functions.append(function)
    variables = []
    for variable in iterate_external_variables(function):
        if variable.value is UNDEFINED and variable.depth:  # A module's __getattr__ may compute the attribute.
            raise _OpaqueValueError
        # The next variable is the attribute that is read from this module.
        is_followed = isinstance(variable.value, ModuleType) and variable.depth + 1 < len(variable.reference.path)
        variables.append((variable.name, is_followed or _describe_value(variable.value, functions)))
    defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
    code = _describe_code(function.__code__, has_location=not is_package_code(function))
    return function.__module__, function.__qualname__, code, variables, _describe_value(defaults, functions)


def _describe_value(value: Any, functions: list[Any]) -> Any:
    """Describe a value that Numba may compile as a constant. Raise ``_OpaqueValueError`` if that is impossible."""
    value_type = type(value)
    if value_type in _LITERAL_TYPES:
        return repr(value)
    if isinstance(value, (np.ndarray, np.generic)):
        layout = value.dtype.descr, value.shape, value.strides
        return value_type.__name__, layout, compute_digest(value.tobytes())
    if isinstance(value, (tuple, frozenset)):
        items = [ascii(_describe_value(item, functions)) for item in value]
        return (
            value_type.__name__,
            getattr(value, "_fields", None),
            items if isinstance(value, tuple) else sorted(items),
        )
    if isinstance(value, enum.Enum):
        return value.name, _describe_value(value_type, functions)
    if isinstance(value, enum.EnumType):
        members = tuple((name, member.value) for name, member in value.__members__.items())  # type: ignore[var-annotated]
        return value.__qualname__, value.__base__.__name__, _describe_value(members, functions)  # type: ignore[union-attr]
    if isinstance(value, np.dtype):
        return value.descr
    if is_helper(value):
        return _describe_function(value, functions)
    if isinstance(value, ModuleType) and _is_library_module(value.__name__):
        return value.__name__
    if (name := _find_library_name(value)) is not None:
        return name
    # An unbound name is a builtin. Numba rejects a mutable container, so only code that is not compiled can read one.
    if value is UNDEFINED or value_type in (list, set, dict):
        return value_type.__name__
    raise _OpaqueValueError


def _find_library_name(value: Any) -> str | None:
    """Return the qualified name under which a library defines ``value``, or None."""
    if isinstance(value, Dispatcher):  # Another one may have been compiled with constants that have changed since.
        return value.py_func.__qualname__ if is_stock_definition(value.py_func) else None
    module_name, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if isinstance(module_name, str) and isinstance(name, str) and _is_library_module(module_name):
        if getattr(sys.modules.get(module_name), name, None) is value:
            return f"{module_name}.{name}"
    return None
