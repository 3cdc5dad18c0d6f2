"""Represents a user's object in compiled code, as a record of the methods and parameters that the code uses."""

import hashlib
import inspect
from operator import is_
from types import FunctionType
from typing import Annotated, Any, ClassVar

import gymnasium as gym
import numpy as np

from sb3_pg.jit import Record, user_code
from sb3_pg.jit.arrays import ArraySpec
from sb3_pg.jit.bytecode import find_names, iterate_external_variables
from sb3_pg.jit.compiler_lock import compute_once
from sb3_pg.jit.constants import compute_fingerprint
from sb3_pg.jit.semantics.origins import Origin, get_value_origin

#: Gymnasium's attributes are not parameters, except for the spaces. The state is passed as an argument.
_EXCLUDED_ENV_ATTRIBUTES = {*dir(gym.Env), "state", "action_masks"} - {"action_space", "observation_space"}
#: The maximum nesting depth of parameter objects, as in ``self.motor.coil.resistance``.
_MAX_NESTING_DEPTH = 3
#: Types whose attributes are not searched for parameters.
_LEAF_TYPES = (str, dict, list, tuple, np.ndarray, complex, type(None))


class ProxyRecord(Record):
    """The base class of the records that ``CompiledObjectProxy`` generates."""

    supports_any_dtype = rounds_exactly = True
    attribute_prefix = "user_"  # Avoids collisions between the user's names and those of Record.
    #: The interpreter type of each parameter. It is empty if no user's function reads the parameters.
    parameter_origins: ClassVar[dict[str, Origin]] = {}


def _to_field_value(value: Any) -> Any:
    """Convert ``value`` to a Python scalar or a C-contiguous numeric array. Return None if that is impossible."""
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
        value = value.item()
    if isinstance(value, (bool, int, float)):
        return value
    if not isinstance(value, (np.ndarray, list, tuple)):
        return None
    try:
        array = np.ascontiguousarray(value)
    except ValueError:  # The sequence is ragged.
        return None
    return array if array.dtype.kind in "biuf" and array.dtype != np.float16 else None


def _requires_copy(value: Any) -> bool:
    """Return whether ``value`` is mutable and its field is a copy, which an in-place change would not update."""
    if isinstance(value, tuple):
        return any(isinstance(item, (list, np.ndarray)) or _requires_copy(item) for item in value)
    return isinstance(value, (list, np.ndarray)) and _to_field_value(value) is not value


def _infer_annotation(field_value: Any) -> Any:
    if isinstance(field_value, np.ndarray):
        return Annotated[np.ndarray, ArraySpec(field_value.dtype, field_value.ndim, read_only=True)]
    return next(scalar_type for scalar_type in (bool, int, float) if isinstance(field_value, scalar_type))


def _collect_functions(function: Any, functions: dict[Any, None]) -> None:
    """Add ``function`` and its transitive helper functions to the ordered set ``functions``."""
    if function not in functions:
        functions[function] = None
        for variable in iterate_external_variables(function):
            if user_code.is_helper(variable.value):
                _collect_functions(variable.value, functions)


def _get_method(owner: Any, name: str) -> Any:
    """Return the method ``name`` of ``owner`` as a function that takes ``self``, or None if it is not a method."""
    member = None if isinstance(owner, gym.Space) else inspect.getattr_static(owner, name, None)
    if isinstance(member, staticmethod):
        return _wrap_static_method(member.__func__)
    return member if isinstance(member, FunctionType) and name not in getattr(owner, "__dict__", ()) else None


@compute_once
def _wrap_static_method(function: Any) -> Any:
    def call_static_method(self: Any, *arguments: Any) -> Any:  # OriginAnalysis matches this name.
        return function(*arguments)

    return call_static_method


class CompiledObjectProxy:
    """Maintains ``record``, which exposes the methods and current parameter values of ``owner`` to compiled code.

    :param names: The attribute names to include. Every name that their code references is included too.
    :param previous: The proxy that this one replaces. A field that was a float there stays a float.
    :param depth: The number of further levels of nested objects to include.
    :param has_user_code: Whether a user's function reads ``owner`` through an enclosing object.
    """

    annotations: dict[str, Any]
    record: Any

    def __init__(
        self,
        owner: Any,
        names: set[str],
        previous: CompiledObjectProxy | None = None,
        depth: int = _MAX_NESTING_DEPTH,
        has_user_code: bool = False,
    ):
        methods, functions, names = self._find_reachable_code(owner, names)
        user_functions = [function for function in functions if not user_code.is_package_code(function)]
        has_user_code = has_user_code or bool(user_functions)
        #: IPython's autoreload replaces the code and defaults of a function in place.
        self._definitions = [(each, each.__code__, each.__defaults__) for each in user_functions]
        self._origins: dict[str, Origin] = {}
        code, self.methods = _CodeKey(methods, functions), methods
        self.children: dict[str, CompiledObjectProxy] = {}
        annotations, values = {}, {}
        self.names = sorted(name for name in names - set(methods) if hasattr(owner, name))
        self._values = [getattr(owner, name) for name in self.names]
        for name, value in zip(self.names, self._values, strict=True):
            is_named_tuple = not names.isdisjoint(getattr(value, "_fields", ()))
            if not is_named_tuple and (field_value := _to_field_value(value)) is not None:
                was_float = previous is not None and previous.annotations.get(name) is float
                annotations[name] = float if was_float and type(field_value) is int else _infer_annotation(field_value)
                values[name] = field_value
                if has_user_code:
                    self._origins[name] = get_value_origin(value)
            elif depth and (is_named_tuple or not (callable(value) or isinstance(value, _LEAF_TYPES))):
                child = self.children[name] = CompiledObjectProxy(
                    value, names, previous and previous.children.get(name), depth - 1, has_user_code
                )
                annotations[name], values[name] = type(child.record), child.record
        self.annotations, self._class_members = annotations, {name: getattr(type(owner), name) for name in methods}
        #: The external variables, which Numba compiles as constants. Arrays among them can also change in place.
        variables = [variable for function in functions for variable in iterate_external_variables(function)]
        self._constants = list({(id(variable.namespace), variable.name): variable for variable in variables}.values())
        self._array_fingerprints = [
            (each.value, compute_fingerprint(each.value, _IdentityKey))
            for each in self._constants
            if _has_array(each.value)
        ]
        #: Lists and non-contiguous arrays are copied, so each synchronization must copy them again.
        self._has_copied_values = any(map(_requires_copy, self._values))
        cls, compiled_functions = _create_record_class(
            type(owner).__name__, code, tuple(annotations.items()), tuple(self._origins.items())
        )
        self.functions: list[Any] = [
            *compiled_functions,
            *(function for child in self.children.values() for function in child.functions),
        ]
        self.record = cls(np.float64, **{cls.attribute_prefix + name: value for name, value in values.items()})

    @staticmethod
    def _find_reachable_code(owner: Any, names: set[str]) -> tuple[dict[str, Any], list[Any], set[str]]:
        """Return the methods reachable from ``names``, those methods with their helpers, and the names they use."""
        methods: dict[str, Any] = {}
        functions: dict[Any, None] = {}
        excluded_names = _EXCLUDED_ENV_ATTRIBUTES if isinstance(owner, gym.Env) else set()
        visited_names = set(excluded_names)
        while new_methods := {
            name: method for name in sorted(names - visited_names) if (method := _get_method(owner, name))
        }:
            visited_names |= names
            methods.update(new_methods)
            for method in new_methods.values():
                _collect_functions(method, functions)
            names = names | {name for function in functions for name in find_names(function.__code__)}
        return methods, list(functions), names - excluded_names

    def sync_values(self, owner: Any) -> bool:
        """Copy the changed parameters of ``owner`` to ``record``. Return False if code or types have changed."""
        for name, function in self._class_members.items():
            if getattr(type(owner), name, None) is not function or name in getattr(owner, "__dict__", ()):
                return False
        for function, code, defaults in self._definitions:
            if function.__code__ is not code or function.__defaults__ is not defaults:
                return False
        for variable in self._constants:
            if variable.read_value() is not variable.value:
                return False
        for value, fingerprint in self._array_fingerprints:
            if compute_fingerprint(value, _IdentityKey) != fingerprint:
                return False
        values = [getattr(owner, name, None) for name in self.names]
        if self._has_copied_values or not all(map(is_, values, self._values, strict=True)):
            for name, value in zip(self.names, values, strict=True):
                if name not in self.children and not self._write_field(name, value):
                    return False
            self._values = values
        return all(child.sync_values(getattr(owner, name, None)) for name, child in self.children.items())

    def _write_field(self, name: str, value: Any) -> bool:
        """Write ``value`` to the field ``name``. Return False if its type differs from the compiled one."""
        field_value, annotation = _to_field_value(value), self.annotations.get(name)
        if field_value is None or annotation is None:
            return field_value is None and annotation is None
        if _infer_annotation(field_value) != annotation and not (annotation is float and type(field_value) is int):
            return False
        if name in self._origins and get_value_origin(value) != self._origins[name]:
            return False
        self._has_copied_values |= _requires_copy(value)
        setattr(self.record, self.record.attribute_prefix + name, field_value)
        return True


def _has_array(value: Any) -> bool:
    return any(map(_has_array, value)) if isinstance(value, tuple) else isinstance(value, np.ndarray)


class _IdentityKey:
    """A hashable wrapper that compares a module, function or other object by identity."""

    def __init__(self, value: Any):
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityKey) and other.value is self.value

    def __repr__(self) -> str:
        return getattr(self.value, "__name__", "")


class _CodeKey:
    """A cache key that compares methods and their helpers by bytecode and constants.

    A worker unpickles a notebook's class for each run. Its functions are new objects, but need no recompilation.
    """

    def __init__(self, methods: dict[str, Any], functions: list[Any]):
        self.methods, self.functions = methods, functions
        names = [(function.__module__, function.__qualname__) for function in functions]
        constants = [tuple(map(self._get_value_key, _list_constants(function))) for function in functions]
        #: The part of the key whose ``repr`` is the same in every process.
        self.description = (
            *((name, functions.index(function)) for name, function in sorted(methods.items())),
            *names,
            *constants,
        )
        self._key = self.description, tuple(function.__code__ for function in functions)

    def _get_value_key(self, value: Any) -> Any:
        is_helper = isinstance(value, FunctionType) and value in self.functions
        return self.functions.index(value) if is_helper else compute_fingerprint(value, _IdentityKey)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _CodeKey) and other._key == self._key


def _list_constants(function: Any) -> list[Any]:
    """Return the external values and default arguments that are compiled into ``function``."""
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return [*(variable.value for variable in iterate_external_variables(function)), *defaults]


@compute_once
def _create_record_class(
    class_name: str, code: _CodeKey, annotations: tuple[Any, ...], origins: tuple[Any, ...]
) -> tuple[Any, list[Any]]:
    """Create the record class for ``code`` and a field layout. Return it and the functions that it is compiled from.

    The class name contains a digest, which distinguishes its entries in the disk cache.
    """
    members = {ProxyRecord.attribute_prefix + name: method for name, method in code.methods.items()}
    members |= {
        "__annotations__": {ProxyRecord.attribute_prefix + name: annotation for name, annotation in annotations},
        "__module__": __name__,
    }
    members["parameter_origins"] = dict(origins)
    digest = hashlib.sha256(repr((code.description, annotations, origins)).encode()).hexdigest()[:12]
    return type(f"{class_name}_{digest}", (ProxyRecord,), members), code.functions
