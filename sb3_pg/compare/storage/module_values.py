"""Snapshots of the global variables and class attributes of modules, which a script can set after importing them."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np

from sb3_pg.compare.storage.fingerprint import CACHE_WRAPPER_TYPE, ValueDigester, is_library

#: The value of an attribute that does not exist
ABSENT: Any = object()


@dataclass
class ModuleSnapshot:
    """The values of one module. A key is ``"NAME"`` or ``"Class.NAME"``."""

    module: ModuleType
    digests: dict[str, str] = field(default_factory=dict)
    #: Each value, with a shallow copy of its contents if it is a container
    values: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    #: The modules and identifiers that the values refer to
    identifiers: set[str] = field(default_factory=set)
    #: The keys of values whose state cannot be read, such as a database connection
    opaque_keys: set[str] = field(default_factory=set)

    def restore_value(self, key: str) -> None:
        """Reset the module's attribute ``key`` to this snapshot, as far as a shallow copy can."""
        value, contents = self.values.get(key, (ABSENT, None))
        if isinstance(value, CACHE_WRAPPER_TYPE):
            if contents == 0:
                value.cache_clear()
        elif contents is not None:
            copy_contents(contents, value)
        set_value(self.module, key, value)


def take_snapshot(module: ModuleType) -> ModuleSnapshot:
    """Digest the values of ``module``. Of a library's module, only the public constants are included."""
    snapshot, digester = ModuleSnapshot(module), ValueDigester()
    constants_only = is_library(module.__name__)
    for key, value in sorted(_iterate_values(module), key=lambda item: item[0]):
        if constants_only and (key.rpartition(".")[2].startswith("_") or not _is_constant(value)):
            continue
        opaque_count = len(digester.opaque_types)
        snapshot.digests[key] = digester.compute_digest(value)
        if len(digester.opaque_types) > opaque_count:
            snapshot.opaque_keys.add(key)
        if isinstance(value, CACHE_WRAPPER_TYPE):
            snapshot.values[key] = value, value.cache_info().currsize
        else:
            snapshot.values[key] = value, copy.copy(value) if type(value) in (dict, list, set) else None
    snapshot.identifiers = digester.collect_identifiers()
    return snapshot


def _iterate_values(module: ModuleType) -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(module).items()):
        if name.startswith("__"):
            continue
        yield name, value
        if issubclass(type(value), type) and value.__module__ == module.__name__:
            attributes = list(vars(value).items())
            yield from ((f"{name}.{key}", item) for key, item in attributes if not key.startswith(("__", "_abc_")))


def _is_constant(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_constant, value))
    if type(value) is dict:
        return all(map(_is_constant, value.values()))
    return value is None or issubclass(type(value), (int, float, complex, str, np.number, np.ndarray))


def set_value(module: ModuleType, key: str, value: Any) -> None:
    """Set the attribute ``key`` of ``module``, or delete it if ``value`` is ``ABSENT``."""
    class_name, _, name = key.rpartition(".")
    owner = getattr(module, class_name) if class_name else module
    if value is ABSENT:
        with contextlib.suppress(AttributeError):
            delattr(owner, name)
    elif vars(owner).get(name, ABSENT) is not value:
        setattr(owner, name, value)


def copy_contents(source: Any, target: Any) -> bool:
    """
    Update ``target`` in place, so that its aliases see the contents of ``source``.

    :return: Whether the types support an in-place update
    """
    if source is target or type(source) is not type(target):
        return source is target
    if type(source) in (dict, set):
        target.clear()
        target.update(source)
    elif type(source) is list:
        target[:] = source
    elif not is_library(type(source).__module__) and hasattr(source, "__dict__") and type(source).__base__ is object:
        return copy_contents(vars(source), vars(target))
    else:
        return False
    return True
