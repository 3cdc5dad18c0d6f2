"""Draw the learning curves, final scores and episodes of one environment, at full page width."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FixedLocator, FuncFormatter, MaxNLocator

from sb3_pg.analysis.plotting.episode_plot import draw_episodes
from sb3_pg.analysis.plotting.figures import set_plain_title
from sb3_pg.compare.names import format_sweep_values
from sb3_pg.compare.records import CONTROLLER, FAILED, FINISHED, ExperimentConfig
from sb3_pg.compare.reporting.formatting import format_incomplete_runs
from sb3_pg.compare.reporting.style import PAGE_WIDTH_INCHES, compute_legend_shape, get_color, get_line_style
from sb3_pg.compare.reporting.tables import ResultTables
from sb3_pg.inference.episode import Episode


def draw_figures(
    tables: ResultTables, experiments: list[ExperimentConfig], episodes: dict[str, Episode]
) -> dict[str, Figure]:
    """Draw the figures of one environment, keyed by kind. Return an empty dict if no run finished."""
    env = experiments[0].env_config.name
    summary = tables.summary[tables.summary.env == env].reset_index()
    if not summary.finished.any():
        return {}
    sweep_labels = {experiment.name: format_sweep_values(experiment.sweep_values) for experiment in experiments}
    labels = [_format_label(row, sweep_labels.get(row.algo, "")) for row in summary.itertuples()]
    figures = {
        "curves": _draw_learning_curves(env, summary, labels, tables.curves[tables.curves.env == env]),
        "scores": _draw_final_scores(env, summary, labels, tables.runs[tables.runs.env == env]),
    }
    if color_indices := {name: index for index, name in enumerate(summary.algo) if name in episodes}:
        colors = [get_color(index) for index in color_indices.values()]
        figures["episode"] = draw_episodes({name: episodes[name] for name in color_indices}, colours=colors)
    return figures


def _format_label(row: Any, sweep_label: str) -> str:
    """Format an algorithm's name with its swept values and its counts of failed and unfinished runs."""
    annotation = "skipped" if row.skipped else "; ".join(filter(None, [sweep_label, format_incomplete_runs(row)]))
    return textwrap.fill(f"{row.algo} ({annotation})" if annotation else row.algo, 32)


def _draw_learning_curves(env: str, summary: pd.DataFrame, labels: list[str], curves: pd.DataFrame) -> Figure:
    """Plot the IQM return against environment steps and against training seconds."""
    labels = labels + (["target"] if summary.target.notna().any() else [])
    column_count, row_count = compute_legend_shape(labels, width_chars=110, min_columns=2)
    figure = Figure((PAGE_WIDTH_INCHES, 2.9 + 0.17 * row_count), layout="constrained")
    for axes, unit in zip(figure.subplots(1, 2, sharey=True), ("steps", "seconds"), strict=True):
        final_values = summary[unit].dropna()
        # On a linear axis a much faster algorithm would be a vertical line.
        is_logarithmic = final_values.min() > 0 and final_values.max() > 5 * final_values.min()
        handles: list[Line2D] = []
        for index, algo in enumerate(summary.algo):
            if summary.settings[index] == CONTROLLER:
                handles.append(axes.axhline(summary.iqm[index], color=get_color(index), lw=1.4, ls=(0, (1, 1))))
                continue
            curve = curves[curves.algo == algo]
            marker_indices = list(range(len(curve)))[:: -max(1, len(curve) // 5)]
            handles += axes.plot(curve[unit], curve.iqm, markevery=marker_indices, **get_line_style(index))
            axes.fill_between(curve[unit], curve.iqm_low, curve.iqm_high, color=get_color(index), alpha=0.11, lw=0)
        handles.append(axes.axhline(summary.target[0], color="#444444", ls=(0, (4, 3)), lw=0.8, zorder=1.5))
        if is_logarithmic:
            _set_log_scale_with_zero(axes, curves[unit][curves[unit] > 0])
        else:
            axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if unit == "steps" else FuncFormatter("{:g}".format))
        name = "Environment steps" if unit == "steps" else "Training time (s)"
        axes.set_xlabel(f"{name}, log scale" if is_logarithmic else name)
    figure.axes[0].set_ylabel("Evaluation return (IQM)")
    set_plain_title(figure, env, 10)
    figure.legend(handles[: len(labels)], labels, loc="outside lower center", ncols=column_count, columnspacing=1.4)
    return figure


def _set_log_scale_with_zero(axes: Any, positive_values: pd.Series) -> None:
    """Make the x axis logarithmic from the power of ten below ``positive_values``, and linear down to 0."""
    first_exponent, last_exponent = np.floor(np.log10([positive_values.min(), positive_values.max()]))
    axes.set_xscale("symlog", linthresh=10**first_exponent, linscale=0.4)
    multiples = (1, 3) if last_exponent - first_exponent < 3 else (1,)
    ticks = np.outer(10 ** np.arange(first_exponent, last_exponent + 1), multiples).ravel()
    axes.xaxis.set_major_locator(FixedLocator([0, *ticks]))
    axes.set_xlim(right=1.4 * positive_values.max())


def _draw_final_scores(env: str, summary: pd.DataFrame, labels: list[str], runs: pd.DataFrame) -> Figure:
    """Plot the final return of each run, with the IQM and its interval for each algorithm."""
    line_count = max(label.count("\n") + 1 for label in labels)
    figure = Figure((PAGE_WIDTH_INCHES, 1.05 + (0.17 + 0.13 * line_count) * len(summary)), layout="constrained")
    axes = figure.subplots()
    for index, row in enumerate(summary.itertuples()):
        axes.barh(index, row.iqm_high - row.iqm_low, 0.62, left=row.iqm_low, color=get_color(index), alpha=0.25)
        axes.vlines(row.iqm, index - 0.36, index + 0.36, color="black", lw=1.5, zorder=3)
        if row.settings == CONTROLLER:
            axes.axvline(row.iqm, color=get_color(index), lw=1.2, ls=(0, (1, 1)))
        algo_runs = runs[runs.algo == row.algo]
        y_positions = index + np.linspace(-0.28, 0.28, len(algo_runs) + 2)[1:-1]
        for status, marker in ((FINISHED, "o"), (FAILED, "x")):
            status_mask = (algo_runs.status == status).to_numpy()
            axes.plot(
                algo_runs.score[status_mask],
                y_positions[status_mask],
                marker,
                color=get_color(index),
                ms=3 if marker == "o" else 5,
            )
    axes.use_sticky_edges = False
    axes.autoscale_view()
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.45, -0.55)
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")
    axes.set_xlabel("Final evaluation return")
    set_plain_title(figure, env, 10)
    legend_handles = {"run": Line2D([], [], color="grey", marker="o", ms=3, ls="")}
    legend_handles["IQM"] = Line2D([], [], color="black", marker="|", ms=9, mew=1.5, ls="")
    if summary.iqm_low.notna().any():
        legend_handles["95% interval"] = Line2D([], [], color="grey", alpha=0.3, lw=8, solid_capstyle="butt")
    if summary.failed.any():
        legend_handles["failed run"] = Line2D([], [], color="grey", marker="x", ms=5, ls="")
    figure.legend(legend_handles.values(), legend_handles.keys(), loc="outside lower center", ncols=len(legend_handles))
    return figure
