"""How a policy's observations and actions are laid out in the arrays of SB3's replay buffers."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_pg.policies import Policy
from sb3_pg.policies.observations import ObservationCodec
from sb3_pg.settings.dpg import is_stock_buffer_class

#: The methods that compiled code replaces in a stock buffer.
STORAGE_METHODS = ("add", "sample", "_get_samples", "size")
OBSERVATION_ARRAY_NAMES = ("observations", "next_observations")
FLOAT_ARRAY_NAMES = ("actions", "rewards", "dones", "timeouts")


def get_buffer_spaces(policy: Policy) -> tuple[Any, spaces.Box]:
    """Return the observation space and the action space of the policy's replay buffer.

    They are the policy's own, except where SB3's buffers cannot store those: a ``Tuple`` becomes a ``Dict`` with the
    keys "0", "1" and so on, a scalar ``Box`` or a ``MultiDiscrete`` becomes a vector, and an integer action space
    becomes float32.
    """
    codec, action_space = policy.observations, policy.actions.space
    subspaces = [_make_storable(component.space) for component in codec.components]
    observation_space = join_components(codec, subspaces)
    if action_space.dtype not in (np.float32, np.float64):
        action_space = spaces.Box(action_space.low.astype(np.float32), action_space.high.astype(np.float32))
    return spaces.Dict(observation_space) if isinstance(observation_space, dict) else observation_space, action_space


def _make_storable(space: spaces.Space) -> spaces.Space:
    if isinstance(space, spaces.Box) and not space.shape:
        return spaces.Box(space.low.ravel(), space.high.ravel(), dtype=space.dtype)  # type: ignore[arg-type]
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim != 1:
        return spaces.MultiDiscrete(space.nvec.ravel(), space.dtype, start=space.start.ravel())  # type: ignore[arg-type]
    return space


def _list_keys(codec: ObservationCodec) -> list[Any]:
    is_tuple = isinstance(codec.space, spaces.Tuple)
    return [str(component.key) if is_tuple else component.key for component in codec.components]


def split_components(codec: ObservationCodec, observations: Any) -> list[Any]:
    """List the entries of a buffer's array or dict of arrays in the order of ``codec.components``."""
    return [observations if key is None else observations[key] for key in _list_keys(codec)]


def join_components(codec: ObservationCodec, components: list[Any]) -> Any:
    """Return the buffer's array or dict of arrays for ``components``. This is the inverse of ``split_components``."""
    keys = _list_keys(codec)
    return components[0] if keys == [None] else dict(zip(keys, components, strict=True))


def is_stock_buffer(buffer: Any) -> bool:
    """Return whether compiled code may access the arrays of ``buffer`` instead of calling its methods."""
    return (
        is_stock_buffer_class(type(buffer))
        and not buffer.optimize_memory_usage
        and vars(buffer).keys().isdisjoint(STORAGE_METHODS)
    )


def list_arrays(buffer: Any, name: str) -> list[Any]:
    """List the arrays in the attribute ``name``, which is an array or a dict of arrays. A missing one is None."""
    value = getattr(buffer, name, None)
    return list(value.values()) if isinstance(value, dict) else [value]
