"""Validate display names, and format names and hyperparameters as text."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sb3_pg.compare.records import Variant

MAX_NAME_LENGTH = 100


def index_by_name(argument: str, items: Any) -> dict[str, Any]:
    """Return ``items`` as a dict keyed by display name. ``argument`` is the parameter name for error messages."""
    if isinstance(items, Mapping):
        named_items = list(items.items())
    else:
        items = items if isinstance(items, Iterable) and not isinstance(items, (str, Variant)) else [items]
        named_items = [(getattr(item, "__name__", item), item) for item in items]
    if not named_items:
        raise ValueError(f"{argument} must have at least one item, got {items!r}.")
    names = [name for name, _ in named_items]
    for name in names:
        if not isinstance(name, str) or name == "<lambda>":
            raise ValueError(f"{name} in {argument} needs a name: pass {argument}={{'a name': ...}}.")
        if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
            raise ValueError(f"A name in {argument} must be 1 to {MAX_NAME_LENGTH} printable characters, got {name!r}.")
        if names.count(name) > 1:
            raise ValueError(f"Names in {argument} must be unique, got {name!r} twice.")
    return dict(named_items)


def make_slug(name: str) -> str:
    """Convert ``name`` to a safe file name. Append a hash if that changes it, so that distinct names stay distinct."""
    sanitized = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")
    return (
        name if sanitized == name else f"{sanitized[:40]}-{hashlib.sha256(name.encode()).hexdigest()[:6]}".lstrip("-")
    )


def convert_to_builtin(value: Any) -> Any:
    """Convert ``value`` to YAML-compatible types: a class or function to its path, another object to its repr."""
    if isinstance(value, dict):
        return {convert_to_builtin(key): convert_to_builtin(item) for key, item in value.items()}
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, (list, tuple)):
        return [convert_to_builtin(item) for item in value]
    if value is None or isinstance(value, (str, int, float)):
        return value
    return f"{value.__module__}.{value.__qualname__}" if hasattr(value, "__qualname__") else repr(value)


def format_value(value: Any) -> str:
    """Format a hyperparameter value for a label."""
    return f"{value:.4g}" if isinstance(value, float) else str(getattr(value, "__name__", convert_to_builtin(value)))


def format_sweep_values(sweep_values: dict[str, Any]) -> str:
    """Format one grid point of a sweep as ``key=value, key=value``."""
    return ", ".join(f"{key}={format_value(value)}" for key, value in sweep_values.items())


def join_with_and(items: list[str]) -> str:
    """Join ``items`` as ``a, b and c``."""
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def get_config_file_name(algorithm_name: str) -> str:
    """Return the name of the file of an algorithm's best hyperparameters, which has one entry per environment."""
    return f"best_{make_slug(algorithm_name)}.yml"
