"""Draw the figures of a sweep or of tuning on one environment, at single-column width."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from sb3_pg.analysis.plotting.figures import set_plain_title
from sb3_pg.compare.names import convert_to_builtin, format_value, make_slug
from sb3_pg.compare.records import FAILED, ExperimentConfig, SearchResult
from sb3_pg.compare.reporting import style

#: The maximum number of tick labels. With more values, intervals are drawn as a band.
_MAX_TICK_LABELS = 10


def draw_figures(search: SearchResult, best_experiments: list[ExperimentConfig]) -> dict[str, Figure]:
    """Draw the search figures for the environment of ``best_experiments``, keyed by kind."""
    table = search.table[search.table.env == best_experiments[0].env_config.name]
    if not search.grid:
        return {"trials": _draw_trials(table, best_experiments)} if table.score.notna().any() else {}
    if table.iqm.isna().all():
        return {}
    keys = [key for key in search.grid if any(key in search.candidates[row].sweep_values for row in table.index)]
    return {
        f"sweep_{make_slug(key.removeprefix('policy_kwargs.'))}": _draw_sweep(search, table, best_experiments, key)
        for key in keys
    }


def _create_axes(env: str, x_label: str, y_label: str, legend_handles: dict[str, Line2D]) -> tuple[Figure, Axes]:
    """Create a figure with a title, axis labels and a legend."""
    labels = [textwrap.fill(label, 40) for label in legend_handles]
    column_count, row_count = style.compute_legend_shape(labels, width_chars=54, min_columns=1)
    figure = Figure((style.PAGE_WIDTH_INCHES / 2, 2.7 + 0.17 * row_count), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    set_plain_title(figure, env, 9.5)
    figure.legend(legend_handles.values(), labels, loc="outside lower center", ncols=column_count, columnspacing=1.2)
    return figure, axes


def _format_other_values(sweep_values: dict[str, Any], excluded_key: str) -> dict[str, str]:
    """Format ``sweep_values`` as strings, omitting ``excluded_key``."""
    return {key: str(convert_to_builtin(value)) for key, value in sweep_values.items() if key != excluded_key}


def _draw_sweep(
    search: SearchResult, table: pd.DataFrame, best_experiments: list[ExperimentConfig], key: str
) -> Figure:
    """Plot the IQM against ``key``, as a line through each algorithm's best grid point and as dots elsewhere."""
    values = search.grid[key]
    value_indices = {str(convert_to_builtin(value)): value_index for value_index, value in enumerate(values)}
    table = table[[key in search.candidates[row].sweep_values for row in table.index]]
    table = table.assign(
        value_index=[
            value_indices[str(convert_to_builtin(search.candidates[row].sweep_values[key]))] for row in table.index
        ]
    )
    plotted = [
        (index, experiment)
        for index, experiment in enumerate(best_experiments)
        if (table.algo == experiment.name).any()
    ]
    legend = {experiment.name: Line2D([], [], **style.get_line_style(index)) for index, experiment in plotted}
    legend["best setting"] = Line2D([], [], ls="", marker="o", ms=9, mfc="none", color="black")
    if table.iqm.isna().any():
        legend["no run finished"] = Line2D([], [], ls="", marker="x", color="grey")
    figure, axes = _create_axes(best_experiments[0].env_config.name, key, "Final return (IQM)", legend)

    for order, (index, experiment) in enumerate(plotted):
        algo_rows, color = table[table.algo == experiment.name], style.get_color(index)
        algo_rows = algo_rows.assign(x=algo_rows.value_index + 0.3 * (order - (len(plotted) - 1) / 2) / len(plotted))
        # If this key has no effect at the best grid point, use the best point that has the key.
        best_values = search.candidates[algo_rows.sort_values(["best", "iqm"], ascending=False).index[0]].sweep_values
        line_mask = np.array(
            [
                _format_other_values(search.candidates[row].sweep_values, key) == _format_other_values(best_values, key)
                for row in algo_rows.index
            ]
        )
        line_rows, other_rows = algo_rows[line_mask].sort_values("x"), algo_rows[~line_mask]
        axes.plot(other_rows.x, other_rows.iqm, ".", color=color, alpha=0.3, ms=4, mew=0)
        if len(values) > _MAX_TICK_LABELS:
            axes.fill_between(line_rows.x, line_rows.iqm_low, line_rows.iqm_high, color=color, alpha=0.15, lw=0)
        else:
            axes.vlines(line_rows.x, line_rows.iqm_low, line_rows.iqm_high, color=color, lw=1.1)
        axes.plot(line_rows.x, line_rows.iqm, **style.get_line_style(index))
        axes.plot(
            algo_rows.x[algo_rows.best], algo_rows.iqm[algo_rows.best], "o", ms=9, mfc="none", color="black", mew=0.9
        )
        _mark_missing_scores(axes, algo_rows.x[algo_rows.iqm.isna()], color)

    ticks = range(0, len(values), -(-len(values) // _MAX_TICK_LABELS))
    labels = [textwrap.fill(format_value(values[tick]), 18, max_lines=2, placeholder="…") for tick in ticks]
    labels_overlap = max(map(len, labels)) * len(labels) > 36
    rotation_options: Any = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if labels_overlap else {}
    axes.set_xticks(ticks, labels, **rotation_options)
    axes.set_xlim(-0.4 - len(values) / 50, len(values) - 0.6 + len(values) / 50)
    axes.margins(y=0.08)
    return figure


def _mark_missing_scores(axes: Axes, x_positions: pd.Series, color: str) -> None:
    """Draw a cross above the x axis at each of ``x_positions``."""
    axes.plot(
        x_positions, np.full(len(x_positions), 0.03), "x", color=color, ms=5, transform=axes.get_xaxis_transform()
    )


def _draw_trials(table: pd.DataFrame, best_experiments: list[ExperimentConfig]) -> Figure:
    """Plot the score of each trial and the running maximum."""
    plotted = [(index, experiment) for index, experiment in enumerate(best_experiments) if not experiment.skip_reason]
    legend = {experiment.name: Line2D([], [], **style.get_line_style(index)) for index, experiment in plotted}
    if (table.status == FAILED).any():
        legend["failed trial"] = Line2D([], [], ls="", marker="x", color="grey")
    figure, axes = _create_axes(best_experiments[0].env_config.name, "Trial", "Final return", legend)
    for index, experiment in plotted:
        algo_rows, color = table[table.algo == experiment.name], style.get_color(index)
        axes.plot(algo_rows.trial, algo_rows.score, ls="", alpha=0.55, mew=0, **style.get_line_style(index))
        axes.step(algo_rows.trial, algo_rows.score.cummax().ffill(), where="post", color=color, lw=1.4)
        _mark_missing_scores(axes, algo_rows.trial[algo_rows.status == FAILED], color)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure
