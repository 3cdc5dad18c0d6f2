"""Conversion between environment actions and flat policy actions, which are zero-based indices or scaled reals."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3

from sb3_pg.distributions.action_scaling import unscale_actions
from sb3_pg.distributions.softmax import MASKED_LOGIT
from sb3_pg.limits import UNBOUNDED


class ActionPart(NamedTuple):
    """A subspace of a ``Tuple`` or ``Dict`` action space. Any other space is its own only part, with the key None."""

    key: Any
    codec: BoxActions | DiscreteActions
    #: Its columns in a policy action.
    columns: slice
    #: Its logits or its μ in the actor's output. A mask has the same columns as the logits.
    outputs: slice


class ActionCodec:
    """The base class of the converters between policy actions and environment actions."""

    space: Any
    shape: tuple[int, ...]
    #: The number of components of an action.
    width: int
    #: The number of actor outputs, excluding log σ.
    outputs: int
    #: The arguments of ``unscale_actions``.
    constants: np.ndarray
    rounds: bool

    @cached_property
    def parts(self) -> list[ActionPart]:
        """The parts, in the order of the space."""
        assert isinstance(self, (BoxActions, DiscreteActions))
        return [ActionPart(None, self, slice(0, self.width), slice(0, self.outputs))]

    @cached_property
    def box_width(self) -> int:
        """The number of continuous components of an action."""
        return sum(part.codec.width for part in self.parts if isinstance(part.codec, BoxActions))

    @cached_property
    def mask_size(self) -> int:
        """The number of logits, which is the size of an action mask."""
        return self.outputs - self.box_width

    def get_head_sizes(self) -> np.ndarray:
        """Return the number of values of each discrete component."""
        sizes = [size for part in self.parts if isinstance(part.codec, DiscreteActions) for size in part.codec.sizes]
        return np.array(sizes, np.int64)

    def create_batch_reader(self, rows: np.ndarray) -> Callable[[], np.ndarray]:
        """Create a function that copies the current values of ``rows`` to a batch of environment actions.

        :param rows: A contiguous buffer of shape (n, width), in the environment's units.
        """
        return partial(rows.reshape(len(rows), *self.shape).astype, self.space.dtype)

    def split_batch(self, actions: Sequence[Any] | np.ndarray) -> list[np.ndarray]:
        """Convert n environment ``actions`` to one array of shape (n, *part's shape) for each part."""
        return [np.asarray(actions)]

    def compute_actor_actions(self, y: th.Tensor, deterministic: bool) -> Any:
        """Compute the result of ``policy.actor`` from the network's output ``y``."""
        raise NotImplementedError

    def convert_to_env(self, actions: np.ndarray) -> np.ndarray:
        """Convert policy actions of shape (n, width) to the dtype, units and shape of the action space."""
        result = np.empty(actions.shape)
        unscale_actions(np.ascontiguousarray(actions, np.float64), self.constants, self.rounds, result)
        return self.create_batch_reader(result)()


class DiscreteActions(ActionCodec):
    """Discrete, MultiDiscrete and MultiBinary actions: one softmax per component, with sb3-contrib's mask layout."""

    def __init__(self, space: spaces.Space):
        self.space, self.shape = space, tuple(space.shape or ())
        if isinstance(space, spaces.MultiBinary):
            sizes = np.full(self.shape, 2)
        else:
            sizes = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)  # type: ignore[attr-defined]
        self.start = np.ravel(getattr(space, "start", 0)).astype(np.int64)
        #: The number of actions of each component.
        self.sizes = sizes.ravel().astype(np.int64)
        self.width, self.outputs = sizes.size, int(sizes.sum())
        self._batch_shape = (-1, *self.shape)
        first_actions = np.broadcast_to(self.start, self.width)
        self.constants = np.array(
            [first_actions, np.ones(self.width), first_actions, first_actions + self.sizes - 1], np.float64
        )
        self.rounds = False

    def create_torch_distribution(self, y: th.Tensor, masks: Any = None) -> sb3.Distribution:
        """Create SB3's distribution over zero-based actions from the preferences ``y``, of shape (n, outputs)."""
        if masks is not None:
            y = th.where(th.as_tensor(masks, device=y.device).bool().reshape(-1, self.outputs), y, MASKED_LOGIT)
        if isinstance(self.space, spaces.MultiBinary):
            return sb3.BernoulliDistribution(self.width).proba_distribution(y[:, 1::2] - y[:, ::2])
        if isinstance(self.space, spaces.Discrete):
            return sb3.CategoricalDistribution(self.outputs).proba_distribution(y)
        return sb3.MultiCategoricalDistribution(self.sizes.tolist()).proba_distribution(y)

    def compute_actor_actions(self, y: th.Tensor, deterministic: bool) -> th.Tensor:
        return self.convert_tensor_to_env(self.create_torch_distribution(y).get_actions(deterministic))

    def convert_tensor_to_env(self, actions: th.Tensor) -> th.Tensor:
        """Add the space's ``start`` to zero-based ``actions``, and reshape them to (n, *space.shape)."""
        start = th.as_tensor(self.start, device=actions.device)
        return (actions.reshape(-1, self.width).long() + start).reshape(self._batch_shape)

    def convert_tensor_from_env(self, actions: th.Tensor) -> th.Tensor:
        """Convert environment ``actions`` to the zero-based form that the distribution's ``log_prob`` takes."""
        rows = actions.reshape(-1, self.width) - th.as_tensor(self.start, device=actions.device)
        if isinstance(self.space, spaces.MultiBinary):
            return rows.float()
        return rows[:, 0] if isinstance(self.space, spaces.Discrete) else rows


class BoxActions(ActionCodec):
    """Box actions. The environment receives ``center + half_range × action``, clipped to its bounds.

    :param scale: Whether policy actions of ±1 map to the bounds of ``space``.
    """

    def __init__(self, space: spaces.Box, scale: bool):
        self.space, self.shape = space, space.shape
        self.env_low, self.env_high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
        self.width = self.outputs = len(self.env_low)
        is_bounded = (self.env_low > -UNBOUNDED) & (self.env_high < UNBOUNDED) & (self.env_low < self.env_high)
        low, high = np.where(is_bounded, self.env_low, -1), np.where(is_bounded, self.env_high, 1)
        #: The unit of SB3's action noise, in the policy's units.
        self.noise_unit = np.ones(self.width) if scale else (high - low) / 2
        self.center = (high + low) / 2 if scale else np.zeros(self.width)
        self.half_range = (high - low) / 2 if scale else np.ones(self.width)
        #: The midpoint and the bounds of the range, in the policy's units.
        self.midpoint = (high + low) / 2 - self.center
        self.low, self.high = ((bound - self.center) / self.half_range for bound in (self.env_low, self.env_high))
        self._batch_shape = (-1, *self.shape)
        self.constants = np.array([self.center, self.half_range, self.env_low, self.env_high])
        self.rounds = not np.issubdtype(space.dtype, np.floating)

    def compute_tensor_mean(self, y: th.Tensor) -> th.Tensor:
        """Compute the unclipped μ, of shape (n, width), in the environment's units from the actor's output ``y``."""
        return y[:, : self.width] * y.new_tensor(self.half_range) + y.new_tensor(self.center)

    def create_torch_distribution(self, y: th.Tensor, masks: Any = None) -> sb3.Distribution:
        """Create SB3's Gaussian, in the environment's units, from ``y`` = [μ, log σ] of shape (n, 2 × width)."""
        log_std = y[:, self.width :] + y.new_tensor(np.log(self.half_range))
        return sb3.DiagGaussianDistribution(self.width).proba_distribution(self.compute_tensor_mean(y), log_std)

    def compute_actor_actions(self, y: th.Tensor, deterministic: bool) -> th.Tensor:
        actions = y[:, : self.width]
        if not deterministic:
            actions = actions + y[:, self.width :].exp() * th.randn_like(actions)
        actions = actions.clamp(y.new_tensor(self.low), y.new_tensor(self.high))
        return self.convert_tensor_to_env((actions - y.new_tensor(self.midpoint)) / y.new_tensor(self.noise_unit))

    def convert_tensor_to_env(self, actions: th.Tensor) -> th.Tensor:
        """Reshape ``actions`` to (n, *space.shape)."""
        return actions.reshape(self._batch_shape)

    def convert_tensor_from_env(self, actions: th.Tensor) -> th.Tensor:
        """Reshape ``actions`` to (n, width)."""
        return actions.reshape(-1, self.width)
