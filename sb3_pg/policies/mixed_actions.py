"""The codec of a ``Tuple`` or ``Dict`` action space, which combines one codec for each part."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3

from sb3_pg.envs.spaces import DISCRETE_SPACES, get_subspaces, join_parts, split_parts
from sb3_pg.policies.actions import ActionCodec, ActionPart, BoxActions, DiscreteActions
from sb3_pg.policies.product_distribution import ProductDistribution


def zip_action_parts(batches: list[np.ndarray], is_scalar: list[bool], dict_keys: list[Any] | None) -> np.ndarray:
    """Convert one batch per part to an object array with one action per row: a dict, or a tuple if there are no keys.

    Where ``is_scalar`` is False, a value of shape () is an array.
    """
    columns = [
        batch if is_scalar[index] else [batch[row, ...] for row in range(len(batch))]
        for index, batch in enumerate(batches)
    ]
    rows = zip(*columns, strict=True)
    return np.fromiter(rows if dict_keys is None else (dict(zip(dict_keys, row, strict=True)) for row in rows), object)


def _create_part_codec(key: Any, space: spaces.Space, scale: bool) -> BoxActions | DiscreteActions:
    name = "The action space" if key is None else f"Part {key!r} of the action space"
    if not isinstance(space, (spaces.Box, *DISCRETE_SPACES)):
        advice = ". Move its parts to the top level" * isinstance(space, (spaces.Dict, spaces.Tuple))
        raise ValueError(f"{name} must be a Box, Discrete, MultiDiscrete or MultiBinary, got {space}{advice}")
    if 0 in (space.shape or ()):
        raise ValueError(f"{name} must have at least one component, got {space}")
    return BoxActions(space, scale) if isinstance(space, spaces.Box) else DiscreteActions(space)


class MixedActions(ActionCodec):
    """The actions of a ``Tuple`` or ``Dict`` of Box and discrete parts.

    In policy actions and in the actor's output, the discrete parts precede the Box parts, and each group has the order
    of the space. A batch of environment actions is an object array with one tuple or dict per row, because a ``VecEnv``
    indexes it by environment. A batch of tensors is a tuple or dict with one tensor per part.

    :param scale: Whether policy actions of ±1 map to the bounds of each Box.
    """

    def __init__(self, space: spaces.Dict | spaces.Tuple, scale: bool):
        codecs = {key: _create_part_codec(key, subspace, scale) for key, subspace in get_subspaces(space).items()}
        if not codecs:
            raise ValueError(f"The action space must have at least one part, got {space}")
        self.space, self.rounds = space, False  # Each part is rounded when it is converted to its dtype.
        self.width = sum(codec.width for codec in codecs.values())
        self.outputs = sum(codec.outputs for codec in codecs.values())
        keys_by_column = sorted(codecs, key=lambda key: isinstance(codecs[key], BoxActions))
        self.constants = np.hstack([codecs[key].constants for key in keys_by_column])
        parts, column, output = {}, 0, 0
        for key in keys_by_column:
            codec = codecs[key]
            parts[key] = ActionPart(
                key, codec, slice(column, column + codec.width), slice(output, output + codec.outputs)
            )
            column, output = column + codec.width, output + codec.outputs
        self.parts = [parts[key] for key in codecs]
        #: The arguments of ``zip_action_parts``.
        self.is_scalar = [isinstance(codec.space, spaces.Discrete) for codec in codecs.values()]
        self.dict_keys = list(codecs) if isinstance(space, spaces.Dict) else None

    def get_parameter_indices(self, part: ActionPart) -> list[int]:
        """Return the actor's output columns that parameterize ``part``: its logits, or its μ and then its log σ."""
        indices = list(range(part.outputs.start, part.outputs.stop))
        has_log_std = isinstance(part.codec, BoxActions)
        return indices + [index + self.box_width for index in indices if has_log_std]

    def create_batch_reader(self, rows: np.ndarray) -> Callable[[], np.ndarray]:
        return partial(self._read_batch, rows)

    def _read_batch(self, rows: np.ndarray) -> np.ndarray:
        batches = []
        for _, codec, columns, _ in self.parts:
            values = np.rint(rows[:, columns]) if codec.rounds else rows[:, columns]
            batches.append(values.astype(codec.space.dtype).reshape(len(rows), *codec.shape))
        return zip_action_parts(batches, self.is_scalar, self.dict_keys)

    def split_batch(self, actions: Sequence[Any] | np.ndarray) -> list[np.ndarray]:
        return [np.array([action[part.key] for action in actions]) for part in self.parts]

    def create_torch_distribution(self, y: th.Tensor, masks: Any = None) -> sb3.Distribution:
        """Create the product of SB3's distribution for each part, from ``y`` = [logits, μ, log σ]."""
        if masks is not None and self.mask_size:
            masks = th.as_tensor(masks, device=y.device).reshape(-1, self.mask_size)
        factors = [
            part.codec.create_torch_distribution(
                y[:, self.get_parameter_indices(part)],
                masks[:, part.outputs] if masks is not None and part.codec.mask_size else None,
            )
            for part in self.parts
        ]
        return ProductDistribution(self.space, factors)

    def compute_actor_actions(self, y: th.Tensor, deterministic: bool) -> Any:
        actions = [
            part.codec.compute_actor_actions(y[:, self.get_parameter_indices(part)], deterministic)
            for part in self.parts
        ]
        return join_parts(self.space, actions)

    def convert_tensor_to_env(self, actions: Any) -> Any:
        """Convert each part of ``actions``, as ``ProductDistribution`` returns them, to the environment's form."""
        pairs = zip(self.parts, split_parts(self.space, actions), strict=True)
        return join_parts(self.space, [part.codec.convert_tensor_to_env(tensor) for part, tensor in pairs])

    def convert_tensor_from_env(self, actions: Any) -> Any:
        """Convert each part of ``actions`` to the form that its distribution's ``log_prob`` takes."""
        pairs = zip(self.parts, split_parts(self.space, actions), strict=True)
        return join_parts(self.space, [part.codec.convert_tensor_from_env(tensor) for part, tensor in pairs])


def create_action_codec(space: spaces.Space, scale: bool) -> BoxActions | DiscreteActions | MixedActions:
    """Create the codec of ``space``, or raise ``ValueError`` if it is unsupported."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return MixedActions(space, scale)
    return _create_part_codec(None, space, scale)
