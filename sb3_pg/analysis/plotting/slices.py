"""Selection of the 1D or 2D slice of the observation space that a policy plot shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from sb3_pg import checks
from sb3_pg.inference.history import get_start_values
from sb3_pg.inference.trained_policy import TrainedPolicy
from sb3_pg.limits import UNBOUNDED

#: The number of grid points on a continuous axis, and the maximum number on an integer axis.
_CONTINUOUS_POINT_COUNT, _MAX_INTEGER_POINT_COUNT = 101, 500
#: The maximum distance from a visited state at which a point counts as visited, as a fraction of the axis length.
_VISITED_RADIUS = 0.06
#: Without visited states, points within this many standard deviations of the training mean count as visited.
VISITED_STD_COUNT = 2


@dataclass
class ObservationSlice:
    """A grid of raw observations in the environment's units, in which only the columns ``dims`` vary."""

    dims: list[int]
    #: The coordinates of the grid along each of ``dims``.
    axis_values: list[np.ndarray]
    #: The raw observation that sets the other columns.
    base_obs: np.ndarray
    #: For each raw column, whether its dtype is an integer type.
    is_integer: np.ndarray
    #: The policy's flat observation at each grid point, with the first axis varying fastest.
    flat_obs: np.ndarray
    #: The policy's flat observations in the visited states, and their coordinates along ``dims``, if known.
    visited_obs: np.ndarray | None
    visited_points: np.ndarray | None
    #: For each grid point, whether it is far from the visited states. None if the user passed ``at`` or ``ranges``.
    unvisited_mask: np.ndarray | None


def _parse_finite_array(name: str, value: Any, shape: tuple[int, ...], description: str) -> np.ndarray:
    array = np.asarray(value, np.float64)
    if array.size != np.prod(shape) or not np.isfinite(array).all():
        raise ValueError(f"{name} must be {np.prod(shape)} finite numbers, {description}, got {value!r}")
    return array.reshape(shape)


def _make_axis_values(name: str, low: float, high: float, is_integer: bool) -> np.ndarray:
    if np.isnan(low + high):
        raise ValueError(f"{name} has no bounds, and the model has no statistics for it. Pass ranges (--ranges).")
    if low > high or (low == high and not is_integer):
        raise ValueError(f"The range of {name} must have low < high, got low={low:g} and high={high:g}")
    if is_integer:
        return np.unique(np.rint(np.linspace(low, high, min(int(high - low) + 1, _MAX_INTEGER_POINT_COUNT))))
    return np.linspace(low, high, _CONTINUOUS_POINT_COUNT)


def _compute_default_ranges(
    trained_policy: TrainedPolicy, visited_states: np.ndarray | None, is_integer: np.ndarray
) -> np.ndarray:
    """Return the lower limit, center and upper limit of each raw column, of shape (3, columns); NaN if unknown."""
    policy, (mean, std) = trained_policy.policy, trained_policy.get_raw_obs_statistics()
    start_values = get_start_values(trained_policy.raw_layout)
    bounds = np.array(trained_policy.raw_layout.get_bounds()) + start_values
    feature_buffers = dict(policy.actor_features.named_buffers()) if policy.actor_features is not None else {}
    if "low" in feature_buffers and trained_policy.get_normalization() is None and trained_policy.history is None:
        # The features are constant outside these bounds.
        bounds = np.array([feature_buffers["low"], feature_buffers["high"]]) + start_values
    training_range = mean + np.array([[-VISITED_STD_COUNT], [VISITED_STD_COUNT]]) * np.where(std > 0, std, 1)
    bounded_range = np.where(std > 0, np.clip(training_range, *bounds), bounds)
    limits = np.where(np.abs(bounds) < UNBOUNDED, bounded_range, training_range)
    if visited_states is not None:
        mean, visited_width = visited_states.mean(axis=0), np.ptp(visited_states, axis=0)
        margin = np.where(visited_width > 0, 0.05 * visited_width, 1.0)
        visited_range = np.clip([visited_states.min(axis=0) - margin, visited_states.max(axis=0) + margin], *bounds)
        is_usable = (visited_range[0] < visited_range[1]) & ((visited_width > 0) | np.isnan(limits).any(axis=0))
        limits = np.where(is_usable, np.where(is_integer, np.rint(visited_range), visited_range), limits)
    center = np.where(np.isnan(mean), limits.mean(axis=0), mean)
    center = np.where(np.isnan(center), np.clip(0, *bounds), center)
    return np.array([limits[0], np.where(is_integer, np.rint(center), center), limits[1]])


def make_steady_state_obs(
    trained_policy: TrainedPolicy, raw_obs: np.ndarray, visited_obs: np.ndarray | None
) -> np.ndarray:
    """Return the policy's flat observation for each row of ``raw_obs``, with that row repeated throughout the history.

    The action columns of the history take their mean in ``visited_obs``, or else in training.
    """
    history = trained_policy.history
    if history is None:
        return raw_obs - get_start_values(trained_policy.raw_layout)
    mean_obs = (
        np.nan_to_num(trained_policy.get_obs_statistics()[0]) if visited_obs is None else visited_obs.mean(axis=0)
    )
    flat_obs = np.tile(mean_obs, (len(raw_obs), 1))
    for column_index, (signal_index, value, _, _) in enumerate(history.tables.columns):
        if signal_index < history.raw_layout.width:
            signal_values = raw_obs[:, signal_index]
            flat_obs[:, column_index] = signal_values if value is None else signal_values == value
    return flat_obs


def _compute_unvisited_mask(
    trained_policy: TrainedPolicy, dims: list[int], grid_points: np.ndarray, visited_points: np.ndarray | None
) -> np.ndarray:
    """Return whether each of ``grid_points`` is far from ``visited_points``, or else from the training mean."""
    if visited_points is not None:
        axis_lengths = np.where(np.ptp(grid_points, axis=0) > 0, np.ptp(grid_points, axis=0), 1.0)
        return KDTree(visited_points / axis_lengths).query(grid_points / axis_lengths)[0] > _VISITED_RADIUS
    mean, std = trained_policy.get_raw_obs_statistics()[:, dims]
    z_scores = (grid_points - mean) / np.where(std > 0, std, np.nan)
    return np.nansum(z_scores**2, axis=1) > 1.001 * VISITED_STD_COUNT**2


def select_slice(
    trained_policy: TrainedPolicy,
    visited_obs: np.ndarray | None,
    column_names: list[str],
    dims: Sequence[int] | None,
    at: Any,
    ranges: Any,
) -> ObservationSlice:
    """Validate ``dims``, ``at`` and ``ranges`` of ``plot_policy``, fill in their defaults, and build the grid.

    :param visited_obs: The policy's flat observations in some episodes, or None if there is no environment.
    """
    layout, history = trained_policy.raw_layout, trained_policy.history
    column_count = layout.width
    requested_dims = np.ravel(range(min(column_count, 2)) if dims is None else dims).tolist()
    dims = [checks.whole(0)("dims", dim) for dim in requested_dims]
    if len(dims) not in (1, 2) or len(set(dims)) < len(dims) or max(dims) >= column_count:
        raise ValueError(f"dims must be one or two distinct integers from 0 to {column_count - 1}, got {dims}")
    is_integer = np.concatenate(
        [np.full(part.width, not np.issubdtype(part.space.dtype, np.floating)) for part in layout.components]
    )
    visited_states = None
    if visited_obs is not None:
        visited_raw_obs = visited_obs if history is None else history.extract_raw_obs(visited_obs)
        visited_states = visited_raw_obs + get_start_values(layout)
    low, base_obs, high = _compute_default_ranges(trained_policy, visited_states, is_integer)
    if at is not None:
        base_obs = _parse_finite_array("at", at, (column_count,), "one for each column of the observation")
    if ranges is not None:
        low[dims], high[dims] = _parse_finite_array("ranges", ranges, (len(dims), 2), "two for each of dims").T
    axis_values = [_make_axis_values(column_names[dim], low[dim], high[dim], is_integer[dim]) for dim in dims]
    grid_points = np.stack([coordinate.ravel() for coordinate in np.meshgrid(*axis_values)], axis=1)
    raw_obs = np.tile(base_obs, (len(grid_points), 1))
    raw_obs[:, dims] = grid_points
    visited_points = None if visited_states is None else visited_states[:, dims]
    unvisited_mask = None
    if at is None and ranges is None:
        unvisited_mask = _compute_unvisited_mask(trained_policy, dims, grid_points, visited_points)
    flat_obs = make_steady_state_obs(trained_policy, raw_obs, visited_obs)
    return ObservationSlice(
        dims, axis_values, base_obs, is_integer, flat_obs, visited_obs, visited_points, unvisited_mask
    )
