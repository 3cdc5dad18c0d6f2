"""Plot of a policy on a grid world, with action arrows and state values."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from sb3_pg.envs.reference.toy_text import get_missing_tables_reason

#: The maximum number of cells per side at which value labels fit in the cells.
_MAX_LABELED_SIZE = 16


@dataclass
class GridLayout:
    """The layout of a grid world. States are numbered in row-major order, from the top left."""

    shape: tuple[int, int]
    #: The dominant (row, column) displacement of each action, of shape (actions, 2).
    displacements: np.ndarray
    #: For each state, whether it is reachable and non-terminal, and whether it is an initial state.
    is_reachable: np.ndarray
    is_initial: np.ndarray
    cell_labels: list[str]


def find_grid_layout(env: gym.Env) -> GridLayout | None:
    """Return the layout of a toy-text environment whose states are the cells of ``desc`` or ``shape``, or else None."""
    base_env: Any = env.unwrapped
    if get_missing_tables_reason(base_env) or (env.observation_space, env.action_space) != (
        base_env.observation_space,
        base_env.action_space,
    ):
        return None
    desc = (
        None if getattr(base_env, "desc", None) is None else np.array([list(row) for row in base_env.desc]).astype(str)
    )
    shape: Any = getattr(base_env, "shape", None) if desc is None else desc.shape
    state_count = base_env.observation_space.n
    if np.shape(shape) != (2,) or np.prod(shape) != state_count:
        return None
    is_initial, is_terminal = np.asarray(base_env.initial_state_distrib) > 0, np.zeros(state_count, bool)
    is_reachable, pending_states = is_initial.copy(), np.flatnonzero(is_initial).tolist()
    displacement_sums = np.zeros((base_env.action_space.n, 2))
    while pending_states:
        state = pending_states.pop()
        for action in range(len(displacement_sums)):
            for probability, next_state, _, terminated in base_env.P[state][action]:
                offset = np.subtract(divmod(next_state, shape[1]), divmod(state, shape[1]))
                if np.abs(offset).max() == 1:  # Excludes jumps, such as a reset to the initial state.
                    displacement_sums[action] += probability * offset
                is_terminal[next_state] |= terminated and probability > 0
                if probability > 0 and not (terminated or is_reachable[next_state]):
                    is_reachable[next_state] = True
                    pending_states.append(next_state)
    displacements = np.rint(displacement_sums / np.maximum(np.abs(displacement_sums).max(axis=1, keepdims=True), 1e-9))
    cell_labels = np.where(is_initial, "S", np.where(is_terminal, "end", "")) if desc is None else desc.ravel()
    return GridLayout((int(shape[0]), int(shape[1])), displacements, is_reachable, is_initial, cell_labels.tolist())


def draw_grid_map(grid: GridLayout, probabilities: np.ndarray, values: np.ndarray | None) -> Figure:
    """Draw each cell with a color for its value, and an arrow per action whose length is proportional to π(a|s)."""
    height, width = grid.shape
    cell_size = min(0.9, 9 / max(grid.shape))
    figure = Figure((max(cell_size * width + 1.6, 5.2), cell_size * height + 1.1), layout="constrained")
    panel, states = figure.add_subplot(), np.flatnonzero(grid.is_reachable)
    rows, columns = np.divmod(np.arange(height * width), width)
    masked_values = np.ma.masked_array(np.zeros(len(rows)) if values is None else values, ~grid.is_reachable).reshape(
        grid.shape
    )
    # Only the light part of the colormap is used, so that black arrows and text are legible on every cell.
    colormap = matplotlib.colors.ListedColormap(matplotlib.colormaps["YlGn"](np.linspace(0, 0.65, 128)))
    edges = np.arange(width + 1) - 0.5, np.arange(height + 1) - 0.5
    mesh = panel.pcolormesh(*edges, masked_values, cmap=colormap, edgecolors="white", linewidth=cell_size)
    for action, (row_offset, column_offset) in enumerate(grid.displacements):
        arrow_states = states[probabilities[states, action] > 0.1]
        length = 0.42 * probabilities[arrow_states, action]
        arrow_kwargs: Any = {"angles": "xy", "units": "xy", "scale": 1, "width": 0.035, "headwidth": 4, "minlength": 2}
        panel.quiver(
            columns[arrow_states], rows[arrow_states], column_offset * length, row_offset * length, **arrow_kwargs
        )
    for state, (row, column) in enumerate(zip(rows, columns, strict=True)):
        if not grid.is_reachable[state]:
            panel.text(
                column, row, grid.cell_labels[state], ha="center", va="center", fontsize=14 * cell_size, weight="bold"
            )
        elif grid.is_initial[state]:
            panel.text(column - 0.44, row - 0.44, "start", ha="left", va="top", fontsize=9 * cell_size, weight="bold")
        if grid.is_reachable[state] and values is not None and max(grid.shape) <= _MAX_LABELED_SIZE:
            panel.text(
                column + 0.46, row + 0.46, f"{values[state]:.3g}", ha="right", va="bottom", fontsize=8 * cell_size
            )
    panel.set(aspect="equal", facecolor="#c8c8c8", ylim=(height - 0.5, -0.5), xlabel="column", ylabel="row")
    panel.locator_params(integer=True)
    panel.set_title("Policy: arrow length shows action probability", fontsize="medium")
    if values is not None:
        figure.colorbar(mesh, label="Critic's value")
    return figure
