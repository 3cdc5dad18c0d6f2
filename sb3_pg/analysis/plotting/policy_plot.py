"""Plot of a policy and its value function over one or two dimensions of the observation."""

import os
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import matplotlib
import numpy as np
import torch as th
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sb3_pg.analysis.plotting.figures import PLAIN_TEXT_RC_PARAMS, check_figure_suffix, save_figure, set_plain_title
from sb3_pg.analysis.plotting.grid_map import draw_grid_map, find_grid_layout
from sb3_pg.analysis.plotting.slices import VISITED_STD_COUNT, ObservationSlice, make_steady_state_obs, select_slice
from sb3_pg.analysis.plotting.visited_states import collect_visited_obs, recreate_env
from sb3_pg.inference.envs import make_raw_env
from sb3_pg.inference.loading import ModelOrPath, VecNormalizeSource, load_trained_policy
from sb3_pg.inference.signal_names import get_column_names, get_output_names
from sb3_pg.inference.trained_policy import TrainedPolicy
from sb3_pg.limits import check_count
from sb3_pg.policies.actions import BoxActions

MAX_ACTION_COMPONENTS, MAX_DISCRETE_ACTIONS, MAX_OBSERVATION_COLUMNS = 24, 20, 1000
#: The maximum number of visited states that are marked.
_MAX_MARKER_COUNT = 1000


def _compute_outputs(trained_policy: TrainedPolicy, flat_obs: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the probabilities and the Box actions, of shape (rows, outputs), and the critic's values or None."""
    policy, vec_normalize = trained_policy.policy, trained_policy.vec_normalize
    with th.no_grad():
        obs_tensor = policy.obs_to_tensor(trained_policy.preprocess_obs(flat_obs))[0]
        codec, columns = policy.actions, []
        if codec.mask_size:
            logits = policy.actor_output(obs_tensor)[:, : codec.mask_size]
            columns += [head.softmax(dim=1).cpu().numpy() for head in logits.split(codec.get_head_sizes().tolist(), 1)]
        if codec.box_width:
            batches = zip(codec.parts, codec.split_batch(trained_policy.predict_actions(flat_obs)), strict=True)
            columns += [batch.reshape(len(flat_obs), -1) for part, batch in batches if part.codec.box_width]
        outputs = np.hstack(columns)
        if not trained_policy.has_trained_critic:
            return outputs, None
        values = policy.predict_values(obs_tensor).cpu().numpy()[:, 0]
    if vec_normalize is not None and vec_normalize.norm_reward:
        values = vec_normalize.unnormalize_reward(values)
    return outputs, values


def _draw_panel(
    panel: Axes, axis_values: list[np.ndarray], title: str, outputs: np.ndarray, labels: list[str], cmap: str
) -> None:
    """Draw one quantity over the slice or, if ``labels`` is not empty, the probabilities of those actions."""
    figure = panel.get_figure()
    assert figure is not None
    panel.set_title(title)
    if len(axis_values) == 1:
        lines = panel.plot(axis_values[0], outputs, "o" if (np.diff(axis_values[0]) == 1).all() else "-", markersize=4)
        panel.grid(alpha=0.3)
        if labels:
            panel.set(ylim=(-0.03, 1.03), title=f"{title}probability")
            panel.legend(lines, labels)
        return
    grid_values = outputs.reshape(len(axis_values[1]), len(axis_values[0]), -1)
    if len(labels) > 2:
        colors = matplotlib.colormaps["tab10" if len(labels) <= 10 else "tab20"]
        norm = BoundaryNorm(np.arange(len(labels) + 1) - 0.5, len(labels))
        mesh = panel.pcolormesh(*axis_values, grid_values.argmax(axis=2), cmap=colors, norm=norm, rasterized=True)
        figure.colorbar(mesh).set_ticks(range(len(labels)), labels=labels)
        panel.set_title(f"{title}most likely action")
    elif labels:
        figure.colorbar(
            panel.pcolormesh(*axis_values, grid_values[..., -1], cmap=cmap, vmin=0, vmax=1, rasterized=True)
        )
        panel.set_title(f"{title}probability of {labels[-1]}")
    else:
        figure.colorbar(panel.pcolormesh(*axis_values, grid_values[..., 0], cmap=cmap, rasterized=True))


def _mask_unvisited_values(
    trained_policy: TrainedPolicy, obs_slice: ObservationSlice, values: np.ndarray
) -> np.ndarray:
    """Mask the ``values`` of unvisited states, where the critic's output is arbitrary."""
    if obs_slice.unvisited_mask is None:
        return values
    if obs_slice.visited_obs is None:
        return np.ma.masked_array(values, obs_slice.unvisited_mask)
    # A point can be near a visited state only in the plotted columns, so values outside the visited range are masked.
    visited_values = _compute_outputs(trained_policy, obs_slice.visited_obs)[1]
    assert visited_values is not None
    margin = 0.1 * np.ptp(visited_values)
    return np.ma.masked_array(
        values,
        obs_slice.unvisited_mask | (values < visited_values.min() - margin) | (values > visited_values.max() + margin),
    )


def _mark_visited_states(panel: Axes, obs_slice: ObservationSlice) -> None:
    """Mark the visited states with dots on a 2D slice, or with ticks on a 1D slice."""
    if obs_slice.visited_points is None:
        return
    indices = np.random.default_rng(0).permutation(len(obs_slice.visited_points))[:_MAX_MARKER_COUNT]
    points = obs_slice.visited_points[indices]
    panel.autoscale_view()
    panel.set_autoscale_on(False)
    if len(obs_slice.dims) == 1:
        panel.vlines(points[:, 0], 0, 0.04, "black", alpha=0.2, transform=panel.get_xaxis_transform())
    else:
        panel.scatter(points[:, 0], points[:, 1], s=5, c="black", alpha=0.55, edgecolors="white", linewidths=0.25)


def _format_caption(
    trained_policy: TrainedPolicy, obs_slice: ObservationSlice, column_names: list[str], has_masked_values: bool
) -> str:
    fixed_columns = [
        f"{name} = {obs_slice.base_obs[dim]:.4g}" for dim, name in enumerate(column_names) if dim not in obs_slice.dims
    ]
    sentences = ["At " + ", ".join(fixed_columns[:12] + ["…"] * (len(fixed_columns) > 12)) + "."] * bool(fixed_columns)
    sentences += ["The history is that of a steady state."] * (trained_policy.history is not None)
    if obs_slice.visited_points is not None:
        suffix = "; values far from them are hidden" if has_masked_values else ""
        sentences.append(f"The markers are states that the policy visits{suffix}.")
    elif has_masked_values:
        sentences.append(f"The value is shown within {VISITED_STD_COUNT} standard deviations of the training mean.")
    return " ".join(sentences)


def _draw_slice(
    trained_policy: TrainedPolicy, obs_slice: ObservationSlice, column_names: list[str], action_labels: list[list[str]]
) -> Figure:
    all_outputs, values = _compute_outputs(trained_policy, obs_slice.flat_obs)
    panel_specs: list[tuple[str, np.ndarray, list[str], str]] = []
    for part, labels in zip(trained_policy.policy.actions.parts, action_labels, strict=True):
        codec, outputs = part.codec, all_outputs[:, part.outputs]
        if isinstance(codec, BoxActions):
            panel_specs += [
                (f"Policy: {name}", outputs[:, [index]], [], "coolwarm") for index, name in enumerate(labels)
            ]
        else:
            heads = np.split(np.arange(codec.outputs), np.cumsum(codec.sizes)[:-1])
            panel_specs += [
                ("Policy: ", outputs[:, head], [labels[index] for index in head], "coolwarm") for head in heads
            ]
    masked_values = None if values is None else _mask_unvisited_values(trained_policy, obs_slice, values)
    panel_specs += [] if masked_values is None else [("Critic's value", masked_values[:, None], [], "viridis")]
    column_count = min(len(panel_specs), 2 if len(panel_specs) == 4 else 3)
    row_count = -(-len(panel_specs) // column_count)
    figure = Figure((4.8 * column_count, 3.8 * row_count + 0.3), layout="constrained")
    for panel_number, panel_spec in enumerate(panel_specs, 1):
        panel = figure.add_subplot(row_count, column_count, panel_number)
        _draw_panel(panel, obs_slice.axis_values, *panel_spec)
        _mark_visited_states(panel, obs_slice)
        for dim, axis in zip(obs_slice.dims, (panel.xaxis, panel.yaxis), strict=False):
            axis.set_label_text(column_names[dim])
            if obs_slice.is_integer[dim]:
                axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if caption := _format_caption(trained_policy, obs_slice, column_names, np.ma.is_masked(masked_values)):
        set_plain_title(figure, caption, "medium")
    return figure


def plot_trained_policy(
    trained_policy: TrainedPolicy,
    path: str | os.PathLike | None,
    env: gym.Env | str | None,
    dims: Sequence[int] | None,
    at: Any,
    ranges: Any,
    observation_names: Sequence[str] | None,
    action_names: Sequence[str] | None,
) -> Figure:
    """Implement ``plot_policy`` for a loaded policy. The parameters are documented there."""
    check_figure_suffix(path)
    policy = trained_policy.policy
    codec = trained_policy.policy.actions
    obs_size = trained_policy.policy.observations.width
    check_count(
        obs_size,
        MAX_OBSERVATION_COLUMNS,
        "observation columns in a policy plot",
        "A 2D slice would not be informative.",
    )
    check_count(codec.width, MAX_ACTION_COMPONENTS, "action components in a policy plot", "Use linear_gains.")
    if codec.mask_size:
        check_count(
            int(codec.get_head_sizes().max()),
            MAX_DISCRETE_ACTIONS,
            "discrete actions in a policy plot",
            "Use linear_gains.",
        )
    column_names = get_column_names(trained_policy.raw_layout, observation_names)
    action_labels = get_output_names(policy, action_names)
    env = recreate_env(trained_policy) if env is None else make_raw_env(env)
    grid = find_grid_layout(env) if env is not None and dims is None and ranges is None else None
    with matplotlib.rc_context(PLAIN_TEXT_RC_PARAMS):
        if (
            env is not None
            and grid
            and (env.observation_space, env.action_space) == (trained_policy.raw_layout.space, codec.space)
        ):
            cell_states = np.arange(len(grid.is_reachable), dtype=np.float64)[:, None]
            figure = draw_grid_map(
                grid, *_compute_outputs(trained_policy, make_steady_state_obs(trained_policy, cell_states, None))
            )
        else:
            # Every discrete observation is drawn, because a tabular policy has a separate entry for each.
            visited_obs = (
                None
                if env is None or trained_policy.raw_layout.is_discrete
                else collect_visited_obs(trained_policy, env)
            )
            figure = _draw_slice(
                trained_policy,
                select_slice(trained_policy, visited_obs, column_names, dims, at, ranges),
                column_names,
                action_labels,
            )
    save_figure(figure, path)
    return figure


def plot_policy(
    model: ModelOrPath,
    path: str | os.PathLike | None = None,
    *,
    env: gym.Env | str | None = None,
    dims: Sequence[int] | None = None,
    at: Any = None,
    ranges: Any = None,
    observation_names: Sequence[str] | None = None,
    action_names: Sequence[str] | None = None,
    vec_normalize: VecNormalizeSource = None,
) -> Figure:
    """Draw the policy and the critic's value, over the states that the policy visits. A grid world is drawn as a map.

    :param model: A model, or the path of a saved one.
    :param path: A ``.png``, ``.pdf`` or ``.svg`` file to write.
    :param env: An environment or its id, in which the policy is run to find those states. By default it is a copy of
        the model's. Without one, the training statistics determine the ranges.
    :param dims: One or two columns of the flat observation, to vary. By default, the first two.
    :param at: A flat observation, which sets the other columns. By default, the mean of the visited states.
    :param ranges: A lower and an upper limit for each of ``dims``. By default, they span the visited states.
    :param observation_names: One name for each column of the flat observation, excluding history.
    :param action_names: One name for each component of a Box action, or for each value of a discrete action.
    :param vec_normalize: As for ``export_policy``.
    """
    trained_policy = load_trained_policy(model, vec_normalize)
    return plot_trained_policy(trained_policy, path, env, dims, at, ranges, observation_names, action_names)
