"""Conversion between observations of any supported space and flat arrays of shape (n, width)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, maybe_transpose

from sb3_pg.envs.spaces import get_subspaces, join_parts
from sb3_pg.features.encoding import all_finite

#: Values that differ by fewer than this many multiples of their dtype's epsilon may differ by rounding alone.
_ROUNDING_EPSILONS = 16


@dataclass
class ObservationComponent:
    """A leaf of the observation space, and the ``columns`` that it occupies in a flat observation."""

    key: Any
    space: spaces.Space
    columns: slice
    #: For Discrete and MultiDiscrete, each column's number of values and first value. Flat values are zero-based.
    sizes: np.ndarray | None = None
    start: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.space.shape or ())

    @property
    def width(self) -> int:
        return self.columns.stop - self.columns.start

    @property
    def input_counts(self) -> np.ndarray:
        """The number of network inputs for each column, after one-hot encoding of the discrete columns."""
        return np.ones(self.width, np.int64) if self.sizes is None else self.sizes


class ObservationCodec:
    """Converts between a space's observations and flat rows."""

    def __init__(self, space: spaces.Space):
        self.space = space
        self.components: list[ObservationComponent] = []
        self.width = 0
        for key, subspace in get_subspaces(space).items():
            if not isinstance(subspace, (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)):
                raise NotImplementedError(f"Observations of {subspace} are not supported; wrap them into a Box")
            component = ObservationComponent(
                key, subspace, slice(self.width, self.width + int(np.prod(subspace.shape or ())))
            )
            if isinstance(subspace, (spaces.Discrete, spaces.MultiDiscrete)):
                component.sizes = np.ravel(
                    subspace.n if isinstance(subspace, spaces.Discrete) else subspace.nvec
                ).astype(np.int64)
                component.start = np.ravel(subspace.start).astype(np.int64)
            self.components.append(component)
            self.width += component.width
        if not self.width:
            raise ValueError(f"The observation space {space} is empty")
        #: Whether every component is an image. Images are stored as uint8, to reduce the memory of a batch.
        self.is_image = all(is_image_space(component.space) for component in self.components)
        self.is_discrete = not any(isinstance(component.space, spaces.Box) for component in self.components)
        #: Whether the space is a non-image Box, so that flattening changes only the shape and the dtype.
        self.is_plain_box = isinstance(space, spaces.Box) and not self.is_image
        #: Whether float32 cannot hold every observation exactly.
        self.needs_float64 = any(
            isinstance(component.space, spaces.Box) and not np.can_cast(component.space.dtype, np.float32)
            for component in self.components
        )
        self._flat_shape = space.shape if self.is_plain_box and space.shape == (self.width,) else None

    def get_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and the upper bounds of the columns, each of shape (width,)."""
        low, high = np.zeros(self.width), np.ones(self.width)
        for component in self.components:
            if isinstance(component.space, spaces.Box):
                low[component.columns] = component.space.low.ravel()
                high[component.columns] = component.space.high.ravel()
            elif component.sizes is not None:
                high[component.columns] = component.sizes - 1
        return low, high

    def get_flat_dtype(self, weight_dtype: np.dtype) -> np.dtype:
        """Return the floating-point dtype of flat observations. It loses no precision of the space or the weights."""
        return np.dtype(np.float64 if self.needs_float64 else weight_dtype)

    def find_continuous_columns(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the Box columns that are not pixels, and the relative resolution of each."""
        resolution = np.full(self.width, np.nan)
        for component in self.components:
            if isinstance(component.space, spaces.Box) and not is_image_space(component.space):
                dtype: Any = component.space.dtype
                resolution[component.columns] = (
                    _ROUNDING_EPSILONS * float(np.finfo(dtype).eps) if dtype.kind == "f" else 0
                )
        columns = np.flatnonzero(~np.isnan(resolution))
        return columns, resolution[columns]

    def _split_components(self, observations: Any) -> list[Any]:
        return [observations if component.key is None else observations[component.key] for component in self.components]

    def flatten(self, observations: Any, dtype: np.dtype) -> np.ndarray:
        """Flatten one observation or a batch into a new array of shape (n, width)."""
        if self.is_plain_box:
            return np.array(observations, dtype, order="C").reshape(-1, self.width)
        columns = []
        for component, array in zip(self.components, self._split_components(observations), strict=True):
            array = np.asarray(array).reshape(-1, component.width)
            if component.sizes is not None:
                array = array - component.start
                if not ((array >= 0) & (array < component.sizes)).all():  # Kernels use the value as an index.
                    raise ValueError(
                        f"The observation {(array + component.start).squeeze()} is outside {component.space}"
                    )
            elif isinstance(component.space, spaces.MultiBinary) and not ((array == 0) | (array == 1)).all():
                raise ValueError(f"The observation {array.squeeze()} is outside {component.space}")
            columns.append(array)
        as_bytes = self.is_image and all(array.dtype == np.uint8 for array in columns)
        return np.ascontiguousarray(np.concatenate(columns, 1, dtype=np.uint8 if as_bytes else dtype, casting="unsafe"))

    def flatten_tensors(self, observations: Any, dtype: th.dtype) -> th.Tensor:
        """Flatten a batch of observation tensors into a CPU tensor of shape (n, width)."""
        columns = []
        for component, tensor in zip(self.components, self._split_components(observations), strict=True):
            tensor = tensor.reshape(-1, component.width).cpu()
            columns.append((tensor if component.start is None else tensor - th.from_numpy(component.start)).to(dtype))
        return th.cat(columns, dim=1)

    def unflatten(self, flat: np.ndarray) -> Any:
        """Convert ``flat``, of shape (width,) or (n, width), to the structure and dtypes of the observation space."""
        arrays = []
        for component in self.components:
            array = flat[..., component.columns]
            array = array if component.start is None else array + component.start
            converted = array.astype(component.space.dtype)
            if component.start is None and converted.dtype.kind != "f" and (converted != array).any():
                converted = array  # Normalised integers stay floating-point.
            arrays.append(converted.reshape(flat.shape[:-1] + component.shape)[()])
        return join_parts(self.space, arrays)

    def is_flat(self, observation: Any) -> bool:
        """Return whether ``observation`` is a single array of shape (width,), which needs no flattening."""
        return type(observation) is np.ndarray and observation.shape == self._flat_shape

    def parse_observation(self, observation: Any, dtype: np.dtype) -> tuple[np.ndarray, bool]:
        """Validate and flatten a user's observation or batch.

        :return: An array of shape (n, width), and whether ``observation`` is a batch.
        """
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError("predict got the (observation, info) pair of `env.reset()`; pass the observation alone")
        try:
            arrays = [np.asarray(array) for array in self._split_components(observation)]
        except (KeyError, IndexError, TypeError) as error:
            raise ValueError(
                f"The observation does not have the components of {self.space}: got {type(observation).__name__}"
            ) from error
        is_batch = False
        for i, component in enumerate(self.components):
            if arrays[i].shape != component.shape:
                array = arrays[i] = maybe_transpose(arrays[i], component.space) if arrays[i].ndim > 2 else arrays[i]
                if array.shape != component.shape and (not array.ndim or array.shape[1:] != component.shape):
                    raise ValueError(
                        f"Unexpected observation shape {array.shape}: expected {component.shape} or a batch"
                    )
                is_batch |= array.shape != component.shape
        flat = self.flatten(join_parts(self.space, arrays), dtype)
        if not all_finite(flat):
            raise ValueError("The observation is not finite: it contains NaN or infinity")
        return flat, is_batch

    def create_example(self) -> np.ndarray:
        """Create a flat observation of shape (width,) that is within the bounds."""
        low, high = self.get_bounds()
        return np.clip(np.zeros(self.width), low, high)

    def to_tensors(self, flat: np.ndarray, device: th.device) -> Any:
        """Convert a flat batch to tensors on ``device``, in the structure of the observation space."""
        return join_parts(
            self.space, [th.as_tensor(array, device=device) for array in self._split_components(self.unflatten(flat))]
        )
