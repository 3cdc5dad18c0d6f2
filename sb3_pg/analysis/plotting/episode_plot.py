"""Plots of the observations, actions and rewards of episodes against time."""

import os
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from sb3_pg import checks
from sb3_pg.analysis.plotting.figures import COLOR_PALETTE, PLAIN_TEXT_RC_PARAMS, check_figure_suffix, save_figure
from sb3_pg.inference.controllers import make_controller
from sb3_pg.inference.envs import make_raw_env
from sb3_pg.inference.episode import Episode, record_controller_episode
from sb3_pg.inference.signal_names import resolve_names

#: The maximum number of observation signals and of action signals in a figure.
MAX_OBSERVATION_SIGNALS, MAX_ACTION_SIGNALS = 15, 8
#: Different dash patterns keep overlapping lines visible.
_LINE_STYLES = ["-", "--", "-.", ":", (0, (6, 1))]
_RC_PARAMS: Any = {"font.size": 8.5, **PLAIN_TEXT_RC_PARAMS}


def _group_by_signal(names: list[list[str]], arrays: list[np.ndarray]) -> dict[str, dict[int, np.ndarray]]:
    """Return ``{signal name: {episode index: values}}``, from each episode's names and (steps, signals) array."""
    signals: dict[str, dict[int, np.ndarray]] = {}
    for episode_index, (column_names, array) in enumerate(zip(names, arrays, strict=True)):
        for name, values in zip(column_names, array.T, strict=True):
            signals.setdefault(name, {})[episode_index] = values
    return signals


def _draw_signal(
    panel: Axes, title: str, values_by_episode: dict[int, np.ndarray], line_kwargs: list[Any], is_per_step: bool
) -> None:
    """Draw one line per episode on ``panel``.

    :param is_per_step: Whether each value applies until the next step, as an action or a reward does.
    """
    is_integer = all((values == np.rint(values)).all() for values in values_by_episode.values())
    drawstyle = "steps-post" if is_per_step or is_integer else "default"
    for episode_index, values in values_by_episode.items():
        y_values = np.append(values, values[-1]) if is_per_step else values
        marker = "o" if len(values) <= 2 and not is_per_step else ""
        panel.plot(y_values, drawstyle=drawstyle, marker=marker, **line_kwargs[episode_index])
    panel.set_title(textwrap.fill(title, 32), loc="left", fontsize="medium")
    panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    y_locator = MaxNLocator(4, steps=[1, 2, 5, 10], integer=is_integer, min_n_ticks=1 if is_integer else 2)
    panel.yaxis.set_major_locator(y_locator)
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.3)


def _format_legend_label(name: str, episode: Episode) -> str:
    episode_return = episode.rewards.sum()
    format_spec = ",.0f" if abs(episode_return) >= 100 else ".3g"
    return textwrap.fill(f"{name}: return {episode_return:{format_spec}}" + ", truncated" * episode.cut, 44)


def draw_episodes(
    episodes_by_name: Mapping[str, Episode],
    *,
    observation_names: Sequence[str] | None = None,
    action_names: Sequence[str] | None = None,
    colours: Sequence[Any] | None = None,
) -> Figure:
    """Draw a panel for each observation signal, each action signal and the reward, with one line per episode.

    :param observation_names: One name for each signal of the observation.
    :param action_names: One name for each component of the action.
    :param colours: One Matplotlib color for each episode.
    """
    episodes, colours = list(episodes_by_name.values()), colours or COLOR_PALETTE
    if not episodes:
        raise ValueError(f"episodes_by_name must contain at least one episode, got {episodes_by_name!r}")
    observation_signals = _group_by_signal(
        [episode.observation_names for episode in episodes], [episode.observations for episode in episodes]
    )
    action_signals = _group_by_signal(
        [episode.action_names for episode in episodes], [episode.actions for episode in episodes]
    )
    panel_specs, truncation_notes = [], []
    for kind, signals, user_names, max_count in (
        ("observation", observation_signals, observation_names, MAX_OBSERVATION_SIGNALS),
        ("action", action_signals, action_names, MAX_ACTION_SIGNALS),
    ):
        titles = resolve_names(f"{kind}_names", user_names, list(signals))
        panel_specs += [(*entry, kind == "action") for entry in zip(titles[:max_count], signals.values(), strict=False)]
        if len(titles) > max_count:
            truncation_notes.append(f"the first {max_count} of {len(titles):,} {kind} signals")
    panel_specs.append(("reward", {index: episode.rewards for index, episode in enumerate(episodes)}, True))
    line_kwargs: list[Any] = [
        {"color": colours[index % len(colours)], "linestyle": _LINE_STYLES[index % len(_LINE_STYLES)], "linewidth": 1.2}
        for index in range(len(episodes))
    ]
    labels = [_format_legend_label(name, episode) for name, episode in episodes_by_name.items()]
    column_count = 1 if len(panel_specs) <= 5 else 2 if len(panel_specs) <= 12 else 3
    row_count = -(-len(panel_specs) // column_count)
    legend_column_count = min(len(labels), 3 if max(map(len, labels)) < 32 else 2)
    legend_line_count = -(-len(labels) // legend_column_count) * max(label.count("\n") + 1 for label in labels)
    with matplotlib.rc_context(_RC_PARAMS):
        figure = Figure((7.2, 0.6 + 1.25 * row_count + 0.19 * legend_line_count), layout="constrained")
        for index, (title, values_by_episode, is_per_step) in enumerate(panel_specs):
            panel = figure.add_subplot(row_count, column_count, index + 1, sharex=figure.axes[0] if index else None)
            _draw_signal(panel, title, values_by_episode, line_kwargs, is_per_step)
            is_bottom_panel = index + column_count >= len(panel_specs)
            panel.tick_params(labelbottom=is_bottom_panel)
            panel.set_xlabel("Step" * is_bottom_panel)
        handles = [Line2D([], [], **kwargs) for kwargs in line_kwargs]
        figure.legend(handles, labels, loc="outside lower center", ncols=legend_column_count, frameon=False)
        if truncation_notes:
            figure.suptitle(f"Showing {' and '.join(truncation_notes)}", fontsize="medium")
    return figure


def plot_episode(
    controllers: Any,
    env: gym.Env | str,
    path: str | os.PathLike | None = None,
    *,
    seed: int = 0,
    observation_names: Sequence[str] | None = None,
    action_names: Sequence[str] | None = None,
) -> Figure:
    """Run one episode of each controller, and plot its observations, actions and rewards against time.

    :param controllers: One controller, as for ``mean_return``, or a dict from names to controllers.
    :param path: A ``.png``, ``.pdf`` or ``.svg`` file to write.
    :param observation_names: One name for each column of the raw observation.
    :param action_names: One name for each component of the action.
    """
    check_figure_suffix(path)
    env, seed = make_raw_env(env), checks.whole(0)("seed", seed)
    sources = controllers if isinstance(controllers, Mapping) else {"controller": controllers}
    controllers_by_name = {name: make_controller(source, env) for name, source in sources.items()}
    episodes = {name: record_controller_episode(item, env, seed) for name, item in controllers_by_name.items()}
    figure = draw_episodes(episodes, observation_names=observation_names, action_names=action_names)
    save_figure(figure, path)
    return figure
