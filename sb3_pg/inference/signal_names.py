"""Display names for the components of observations and actions."""

import math
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_pg.policies import Policy
from sb3_pg.policies.actions import BoxActions
from sb3_pg.policies.observations import ObservationCodec, ObservationComponent


def resolve_names(parameter_name: str, user_names: Sequence[str] | None, default_names: list[str]) -> list[str]:
    """Return ``user_names``, or ``default_names`` if it is None. Raise ``ValueError`` if their lengths differ."""
    if user_names is None:
        return default_names
    names = [user_names] if isinstance(user_names, str) else list(map(str, user_names))
    if len(names) != len(default_names):
        raise ValueError(f"{parameter_name} must have {len(default_names)} entries, got {len(names)}")
    return names


def make_indexed_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """Return ``name[i, j]`` for each element of an array of ``shape``, or ``name`` alone for a scalar."""
    return [f"{name}[{', '.join(map(str, index))}]" if index else name for index in np.ndindex(shape)]


def _get_part_name(prefix: str, key: Any) -> str:
    return prefix if key is None else key if isinstance(key, str) else f"{prefix}[{key}]"


def get_component_names(part: ObservationComponent) -> list[str]:
    """Return the default name of each column of one observation subspace."""
    return make_indexed_names(_get_part_name("obs", part.key), part.shape)


def get_column_names(layout: ObservationCodec, observation_names: Sequence[str] | None) -> list[str]:
    """Return the name of each column of the flat observation."""
    default_names = [name for part in layout.components for name in get_component_names(part)]
    return resolve_names("observation_names", observation_names, default_names)


def get_action_names(key: Any, space: spaces.Space) -> list[str]:
    """Return the default name of each component of the action subspace ``space``, whose key is ``key``."""
    shape = space.shape or ()
    return make_indexed_names(_get_part_name("action", key), shape if math.prod(shape) > 1 else ())


def get_output_names(policy: Policy, action_names: Sequence[str] | None) -> list[list[str]]:
    """Return, for each part of the action, the name of each component of a Box or of each discrete value."""
    names_by_part = []
    for key, codec, *_ in policy.actions.parts:
        names = get_action_names(key, codec.space)
        if not isinstance(codec, BoxActions):
            heads = zip(names, np.broadcast_to(codec.start, codec.width), codec.sizes, strict=True)
            names = [f"{name}={value}" for name, start, size in heads for value in range(start, start + size)]
        names_by_part.append(names)
    resolved_names = iter(resolve_names("action_names", action_names, list(chain(*names_by_part))))
    return [list(islice(resolved_names, len(names))) for names in names_by_part]
