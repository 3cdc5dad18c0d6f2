"""Creates a replay buffer from a model's settings, and validates a buffer against a model."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.collection.replay_tables import TABLE_DTYPES
from sb3_pg.garbage_collection import pause_garbage_collection
from sb3_pg.limits import MAX_REPLAY_BYTES, check_bytes
from sb3_pg.loop.replay import hindsight, layout
from sb3_pg.policies import Policy
from sb3_pg.settings import DPGSettings


def create_stock_buffer(policy: Policy, buffer_size: int, n_envs: int) -> Any:
    """Create a ``ReplayBuffer`` or a ``DictReplayBuffer`` for ``buffer_size`` transitions, on the CPU."""
    observation_space, action_space = layout.get_buffer_spaces(policy)
    buffer = _get_stock_class(observation_space)(buffer_size, observation_space, action_space, "cpu", n_envs)
    _widen_observation_arrays(buffer)
    return buffer


def create_replay_buffer(
    policy: Policy, settings: DPGSettings, n_envs: int, env: VecEnv | None, device: th.device
) -> ReplayBuffer:
    """Construct the buffer as SB3 does. Raise a ``ValueError`` that names the cause if that is not possible."""
    observation_space, action_space = layout.get_buffer_spaces(policy)
    buffer_class = settings.replay_buffer_class or _get_stock_class(observation_space)
    kwargs = dict(settings.replay_buffer_kwargs or {})
    if issubclass(buffer_class, HerReplayBuffer):
        kwargs = {**hindsight.check_arguments(kwargs, policy.observation_space), "env": env}
    if issubclass(buffer_class, NStepReplayBuffer):
        kwargs.setdefault("gamma", settings.gamma)
    if issubclass(buffer_class, DictReplayBuffer) != isinstance(observation_space, spaces.Dict):
        raise ValueError(
            f"replay_buffer_class {buffer_class.__name__} cannot store observations of {policy.observation_space}: "
            f"expected {_get_stock_class(observation_space).__name__} or a subclass for that kind of space"
        )
    components = policy.observations.components
    observation_bytes = sum(part.width * np.dtype(part.space.dtype).itemsize for part in components)
    check_bytes(
        (1 if settings.optimize_memory_usage else 2) * settings.buffer_size * observation_bytes,
        f"A replay buffer of {settings.buffer_size:,} steps",
        "Use a smaller buffer_size.",
        MAX_REPLAY_BYTES,
    )
    common_kwargs = dict(device=device, n_envs=n_envs, optimize_memory_usage=settings.optimize_memory_usage)
    try:
        with pause_garbage_collection():  # It would triple the time in which HER creates a dict for each row.
            return buffer_class(settings.buffer_size, observation_space, action_space, **common_kwargs, **kwargs)
    except (AssertionError, NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot construct {buffer_class.__name__} with replay_buffer_kwargs={settings.replay_buffer_kwargs} and "
            f"optimize_memory_usage={settings.optimize_memory_usage}: {error}"
        ) from error


def _get_stock_class(observation_space: spaces.Space) -> Any:
    return DictReplayBuffer if isinstance(observation_space, spaces.Dict) else ReplayBuffer


def check_replay_buffer(buffer: Any, policy: Policy, n_envs: int, source: Any) -> None:
    """Raise ``ValueError`` unless ``buffer`` fits the model and, if it is a stock buffer, the kernels.

    A stock buffer's observations are converted to a wider dtype if the kernels lack the space's dtype.

    :param source: The origin of ``buffer``, for the error message.
    """
    if not isinstance(buffer, ReplayBuffer):
        raise ValueError(f"{source} is not a replay buffer: expected a ReplayBuffer, got {type(buffer).__name__}")
    observation_space, action_space = layout.get_buffer_spaces(policy)
    expected_shapes = n_envs, get_obs_shape(observation_space), policy.actions.width
    actual_shapes = buffer.n_envs, buffer.obs_shape, buffer.action_dim
    if actual_shapes != expected_shapes:
        raise ValueError(
            f"{source} is not a replay buffer for this DPG: expected (n_envs, observation shape, action size) = "
            f"{expected_shapes}, got {actual_shapes}"
        )
    if (buffer.observation_space, buffer.action_space) != (observation_space, action_space):
        raise ValueError(
            f"{source} is not a replay buffer for this DPG: expected the spaces {observation_space} and "
            f"{action_space}, got {buffer.observation_space} and {buffer.action_space}"
        )
    if not layout.is_stock_buffer(buffer):
        return
    _widen_observation_arrays(buffer)
    codec, leading_shape = policy.observations, (buffer.buffer_size, n_envs)
    for name in layout.OBSERVATION_ARRAY_NAMES:
        arrays, shapes = (layout.split_components(codec, item) for item in (getattr(buffer, name), buffer.obs_shape))
        for array, shape in zip(arrays, shapes, strict=True):
            _check_array(name, array, (*leading_shape, *shape), TABLE_DTYPES)
    for name in layout.FLOAT_ARRAY_NAMES:
        shape = (*leading_shape, buffer.action_dim) if name == "actions" else leading_shape
        _check_array(name, getattr(buffer, name), shape, (np.dtype(np.float32),))


def _widen_observation_arrays(buffer: Any) -> None:
    """Convert each array whose dtype is not in ``TABLE_DTYPES``, such as int16, to the narrowest that can hold it."""

    def widen_array(array: Any) -> Any:
        if not isinstance(array, np.ndarray) or array.dtype in TABLE_DTYPES:
            return array
        return next((array.astype(dtype) for dtype in TABLE_DTYPES if np.can_cast(array.dtype, dtype)), array)

    for name in layout.OBSERVATION_ARRAY_NAMES:
        value = getattr(buffer, name)
        if isinstance(value, dict):
            value.update({key: widen_array(array) for key, array in value.items()})
        else:
            setattr(buffer, name, widen_array(value))


def _check_array(name: str, array: Any, shape: tuple[int, ...], dtypes: tuple[np.dtype, ...]) -> None:
    if not (isinstance(array, np.ndarray) and array.shape == shape and array.dtype in dtypes and array.flags.carray):
        actual = f"{array.dtype} of shape {array.shape}" if isinstance(array, np.ndarray) else type(array).__name__
        raise ValueError(
            f"The replay buffer's {name} must be a writable, contiguous array of shape {shape} and dtype "
            f"{' or '.join(dtype.name for dtype in dtypes)}, got {actual}"
        )
