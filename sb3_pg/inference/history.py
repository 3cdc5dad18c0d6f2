"""Reconstruction of the observation history that a policy was trained with: ``History`` or ``VecFrameStack``.

``layers`` is always the description of an environment's wrappers, from the outermost to the unwrapped environment.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_pg.envs.history import HistorySpace
from sb3_pg.envs.history_buffer import HistoryColumn, HistoryTables
from sb3_pg.loop.vector_envs.description import WrapperRecord
from sb3_pg.policies import Policy
from sb3_pg.policies.observations import ObservationCodec

#: Class paths of wrappers that change neither observations nor actions, or whose effect a policy reproduces.
PASS_THROUGH_WRAPPER_PATTERN = re.compile(
    r"(gymnasium|stable_baselines3|sb3_contrib|rl_zoo3)\.(\w+\.)*((Patched)?TimeLimit|(Vec)?Monitor|Record\w+|\w+Reward|"
    r"OrderEnforcing|PassiveEnvChecker|VecVideoRecorder|VecCheckNan|VecTransposeImage|ActionMasker|"
    r"TruncatedOnSuccessWrapper|DictInfoToList)"
)
#: The class paths of ``History`` in saved models and Zoo configurations.
HISTORY_WRAPPER_PATTERN = re.compile(r"sb3_pg\.envs\.(history\.)?History")


@dataclass
class HistoryTransform:
    """The mapping from a sequence of raw observations to the policy's observation."""

    raw_layout: ObservationCodec
    tables: HistoryTables
    #: Whether a ``VecNormalize`` normalized each frame before it was stacked.
    normalizes_frames: bool = False

    def extract_raw_obs(self, flat_obs: np.ndarray) -> np.ndarray:
        """Return the latest flat raw observation in each row of the policy's ``flat_obs``."""
        return self.tables.extract_latest_observations(flat_obs) - get_start_values(self.raw_layout)

    def get_signal_indices(self) -> list[int]:
        """Return the raw signal index of each policy column. Action signals are numbered after observation signals."""
        return [column.signal for column in self.tables.columns]

    def get_latest_columns(self) -> dict[int, int]:
        """Map the index of each non-categorical raw signal to the policy column that contains its latest value."""
        columns = enumerate(self.tables.columns)
        return {column.signal: index for index, column in columns if column == HistoryColumn(column.signal)}


def get_start_values(layout: ObservationCodec) -> np.ndarray:
    """Return the ``start`` of each discrete column of a flat observation, and 0 for each other column."""
    return np.concatenate([np.zeros(part.width) if part.start is None else part.start for part in layout.components])


def _has_class_name(layer: WrapperRecord, class_name: str) -> bool:
    return layer["name"].endswith(f".{class_name}")


def is_history_layer(layer: WrapperRecord) -> bool:
    """Return whether ``layer`` is a ``History`` or stacks more than one frame."""
    return layer.get("frames", 1) > 1 or bool(HISTORY_WRAPPER_PATTERN.fullmatch(layer["name"]))


def is_supported_layer(layer: WrapperRecord) -> bool:
    """Return whether ``layer`` is a ``VecNormalize`` or leaves observations and actions unchanged."""
    return (
        _has_class_name(layer, "VecNormalize")
        or layer.get("frames") == 1
        or bool(PASS_THROUGH_WRAPPER_PATTERN.fullmatch(layer["name"]))
    )


def find_unsupported_wrappers(policy: Policy, layers: list[WrapperRecord]) -> list[str]:
    """Return the names of the wrappers between the history layer and ``policy`` whose effect cannot be reproduced."""
    space = policy.observation_space
    history_indices = [index for index, layer in enumerate(layers) if is_history_layer(layer)]
    if not (history_indices or isinstance(space, HistorySpace)):
        return []
    outer_layers = layers[: history_indices[-1] if history_indices else -1]
    names = [layer["name"] for layer in outer_layers if not is_supported_layer(layer)]
    if isinstance(space, HistorySpace) and space.action_space != policy.action_space:
        return names or ["an action wrapper outside its History"]
    return names


def has_unknown_wrappers(policy: Policy, layers: list[WrapperRecord]) -> bool:
    """Return whether ``policy`` reads a ``History`` that is inside the innermost of ``layers``."""
    uses_history = isinstance(policy.observation_space, HistorySpace)
    return uses_history and bool(layers) and not any(map(is_history_layer, layers))


def find_history_transform(policy: Policy, layers: list[WrapperRecord]) -> HistoryTransform | None:
    """Return the history transform of ``policy``, or None if it has none or an unsupported wrapper follows it."""
    space = policy.observation_space
    if find_unsupported_wrappers(policy, layers):
        return None
    if isinstance(space, HistorySpace):
        return HistoryTransform(ObservationCodec(space.raw), space.create_tables())
    for index, layer in enumerate(layers):
        if layer.get("frames", 1) > 1:
            is_transposed = any(_has_class_name(outer, "VecTransposeImage") for outer in layers[:index])
            raw_layout, tables = _build_frame_stack(policy, layer["frames"], layer["channels_first"], is_transposed)
            normalizes_frames = any(_has_class_name(inner, "VecNormalize") for inner in layers[index:])
            return HistoryTransform(raw_layout, tables, normalizes_frames)
    return None


def _build_frame_stack(
    policy: Policy, frame_count: int, channels_first: list[bool], is_transposed: bool
) -> tuple[ObservationCodec, HistoryTables]:
    """Return the raw observation layout and the history buffer that reproduce a ``VecFrameStack``.

    It concatenates frames along one axis, oldest first, and pads the start of an episode with zeros.
    """
    frame_spaces: dict[Any, spaces.Space] = {}
    columns: list[HistoryColumn] = []
    for part, is_channels_first in zip(policy.observations.components, channels_first, strict=True):
        stacked_space: Any = part.space
        axis = 0 if is_channels_first else len(part.shape) - 1
        if is_transposed and is_image_space(stacked_space):
            axis = (axis + 1) % 3
        frame_indices = range(0, part.shape[axis], frame_count)
        low, high = (np.take(bound, frame_indices, axis) for bound in (stacked_space.low, stacked_space.high))
        frame_spaces[part.key] = spaces.Box(low, high, dtype=stacked_space.dtype)
        signal_indices = len(columns) // frame_count + np.arange(low.size).reshape(low.shape)
        signals = np.concatenate([signal_indices] * frame_count, axis).ravel()
        lags = np.concatenate([np.full(low.shape, lag) for lag in reversed(range(frame_count))], axis).ravel()
        columns += [HistoryColumn(int(signal), lag=int(lag)) for signal, lag in zip(signals, lags, strict=True)]
    layout = ObservationCodec(frame_spaces[None] if None in frame_spaces else spaces.Dict(list(frame_spaces.items())))
    return layout, HistoryTables.from_columns(
        columns, layout.width, np.zeros(policy.actions.width), padding=np.zeros(layout.width)
    )
