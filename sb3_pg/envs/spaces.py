"""Access to the parts of a ``Dict`` or ``Tuple`` space. Any other space is its own only part, with the key None."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

DISCRETE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def get_subspaces(space: spaces.Space) -> dict[Any, Any]:
    """Return the subspaces of a ``Dict`` or ``Tuple`` by key, and ``{None: space}`` for any other space."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else {None: space}


def has_discrete_part(space: spaces.Space) -> bool:
    """Return whether ``space`` or one of its parts is discrete."""
    return any(isinstance(part, DISCRETE_SPACES) for part in get_subspaces(space).values())


def count_box_components(space: spaces.Space) -> int:
    """Return the total size of the Box parts of ``space``."""
    return sum(part.low.size for part in get_subspaces(space).values() if isinstance(part, spaces.Box))


def split_parts(space: spaces.Space, value: Any) -> list[Any]:
    """Return the parts of ``value``, in the order of ``space``. Raise ``ValueError`` if its structure differs."""
    if isinstance(space, spaces.Dict):
        if not (isinstance(value, dict) and value.keys() == space.keys()):
            raise ValueError(f"Expected a dict with the keys {list(space.keys())}, got {value!r}")
        return [value[key] for key in space.keys()]
    if isinstance(space, spaces.Tuple):
        is_sequence = isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.ndim > 0)
        if not (is_sequence and len(value) == len(space)):
            raise ValueError(f"Expected a tuple of {len(space)} parts, got {value!r}")
        return list(value)
    return [value]


def join_parts(space: spaces.Space, parts: list[Any]) -> Any:
    """Return ``parts``, which are in the order of ``space``, in the structure of ``space``."""
    if isinstance(space, spaces.Dict):
        return dict(zip(space.keys(), parts, strict=True))
    return tuple(parts) if isinstance(space, spaces.Tuple) else parts[0]


def flatten_parts(value: Any, keys: Iterable[Any]) -> np.ndarray:
    """Concatenate the parts of ``value`` at ``keys`` into a new float64 vector."""
    return np.concatenate([value if key is None else value[key] for key in keys], axis=None, dtype=np.float64)
