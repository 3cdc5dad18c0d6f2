"""Conversion of a linear policy to gains and offsets in the environment's units."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, product

import numpy as np
from gymnasium import spaces

from sb3_pg.inference.history import HistoryTransform
from sb3_pg.inference.loading import ModelOrPath, VecNormalizeSource, load_trained_policy
from sb3_pg.inference.policy_structure import find_nonlinearity, get_input_columns
from sb3_pg.inference.signal_names import get_column_names, get_output_names
from sb3_pg.inference.trained_policy import TrainedPolicy
from sb3_pg.limits import MAX_FEATURES, check_count
from sb3_pg.policies import Policy
from sb3_pg.policies.actions import BoxActions
from sb3_pg.policies.approximators.layers import SparseLinear
from sb3_pg.policies.features import OneHot


@dataclass
class Gains:
    """``gains @ observation + offsets`` is the action before clipping, or the preference for each discrete action.

    A discrete observation has one input for each of its values. ``str`` formats the gains as a table.
    """

    #: Shape (outputs, inputs).
    gains: np.ndarray
    offsets: np.ndarray
    inputs: list[str]
    outputs: list[str]
    #: Explanatory lines that are printed below the table.
    notes: list[str]

    def __str__(self) -> str:
        coefficients = np.vstack([self.gains.T, self.offsets]) + 0.0  # Adding 0.0 converts -0.0 to 0.0.
        rows = [["", *self.outputs]]
        for name, values in zip([*self.inputs, "offset"], coefficients, strict=True):
            rows.append([name, *(f"{value:.6g}" for value in values)])
        rows = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]) for row in rows
        ]
        return "\n".join([*lines, "", *self.notes])


def _get_input_names(policy: Policy, observation_names: Sequence[str] | None) -> list[str]:
    """Return the name of each actor input. A discrete column has one input, ``name=value``, per value."""
    column_names, names_by_column = iter(get_column_names(policy.observations, observation_names)), []
    for part in policy.observations.components:
        for index in range(part.width):
            name = next(column_names)
            if part.sizes is not None and part.start is not None:
                names_by_column.append([f"{name}={part.start[index] + value}" for value in range(part.sizes[index])])
            elif isinstance(part.space, spaces.MultiBinary) and policy.actor_features is not None:
                names_by_column.append([f"{name}=0", f"{name}=1"])
            else:
                names_by_column.append([name])
    features = policy.actor_features
    if isinstance(features, OneHot) and features.active_count == 1:  # One feature per combination of column values.
        return [", ".join(names) for names in product(*names_by_column)]
    return [name for names in names_by_column for name in names]


def _get_history_input_names(
    history: HistoryTransform, observation_names: Sequence[str] | None, action_column_names: list[str]
) -> list[str]:
    """Return the name of each history column: its signal, followed by its lag or its trace decay."""
    signal_names, action_names = get_column_names(history.raw_layout, observation_names), iter(action_column_names)
    input_names = []
    for signal_index, value, lag, decay in history.tables.columns:
        if signal_index >= len(signal_names):
            name = next(action_names)
        else:
            name = signal_names[signal_index] + ("" if value is None else f"={value}")
        input_names.append(f"{name} (trace {decay:g})" if decay else f"{name} (t-{lag})" if lag else f"{name} (t)")
    return input_names


def compute_gains(
    trained_policy: TrainedPolicy, observation_names: Sequence[str] | None, action_names: Sequence[str] | None
) -> Gains:
    """Combine the actor's weights with the observation normalization and the action scaling."""
    policy, normalization = trained_policy.policy, trained_policy.get_normalization()
    if nonlinearity := find_nonlinearity(policy):
        raise ValueError(f"Gains require a linear policy, but {nonlinearity}. plot_policy supports any policy.")
    layer, encoder, codec = policy.actor[0], policy.actor_encoder, policy.actions
    check_count(encoder.size, MAX_FEATURES, "rows in a table of gains", "Use plot_policy.")
    parameters = {name: value.cpu().double().numpy().copy() for name, value in layer.state_dict().items()}
    gains = (parameters["weight"].T if isinstance(layer, SparseLinear) else parameters["weight"])[: codec.outputs]
    offsets = parameters.get("bias", np.zeros(codec.outputs))[: codec.outputs]
    if encoder.normalizer is not None:
        gains = gains * encoder.normalizer.compute_gain().numpy()
        offsets = offsets - gains @ encoder.normalizer.mean.numpy()
    if encoder.expansion is not None:
        gains = gains * encoder.expansion.get_buffer("gain").numpy()
    for _, part_codec, _, rows in codec.parts:
        if isinstance(part_codec, BoxActions):
            gains[rows] *= part_codec.half_range[:, None]
            offsets[rows] = offsets[rows] * part_codec.half_range + part_codec.center
    row_order = np.r_[tuple(part.outputs for part in codec.parts)]
    gains, offsets, notes = gains[row_order], offsets[row_order], []
    if codec.box_width:
        notes.append("Action = offset + sum of gain x observation, clipped to the action's bounds.")
    if codec.mask_size:
        notes.append("Preference = offset + sum of gain x observation. The action with the largest one is taken.")
    if normalization is not None:
        mean, std, clip = normalization[:, get_input_columns(policy)]
        gains = gains / std
        offsets = offsets - gains @ mean
        notes.append(f"VecNormalize first clips each observation to {clip.min():g} standard deviations from its mean.")
    names_by_part, history = get_output_names(policy, action_names), trained_policy.history
    output_names = list(chain(*names_by_part))
    if history is None:
        return Gains(gains, offsets, _get_input_names(policy, observation_names), output_names, notes)
    notes.append("(t) is the current value of a signal, and (t-k) is its value k steps ago.")
    if any(column.decay for column in history.tables.columns):
        notes.append("(trace d) is its running average z, updated at each step as z = d z + (1 - d) x.")
    # A MultiBinary component has two outputs, but one history column.
    action_column_names = [
        name
        for part, names in zip(codec.parts, names_by_part, strict=True)
        for name in (names[1::2] if isinstance(part.codec.space, spaces.MultiBinary) else names)
    ]
    input_names = _get_history_input_names(history, observation_names, action_column_names)
    return Gains(gains, offsets, input_names, output_names, notes)


def linear_gains(
    model: ModelOrPath,
    observation_names: Sequence[str] | None = None,
    action_names: Sequence[str] | None = None,
    *,
    vec_normalize: VecNormalizeSource = None,
) -> Gains:
    """Return the gains of a linear policy on raw or one-hot observations, in the environment's units.

    :param model: A model, or the path of a saved one.
    :param observation_names: One name for each column of the flat observation, excluding history.
    :param action_names: One name for each component of a Box action, or for each value of a discrete action.
    :param vec_normalize: As for ``export_policy``.
    """
    return compute_gains(load_trained_policy(model, vec_normalize), observation_names, action_names)
