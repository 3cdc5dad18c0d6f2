"""Plotting and table helpers for the published experiments."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

#: A colorblind-safe palette.
COLORS = ["#D55E00", "#0072B2", "#009E73", "#CC79A7"]


def create_panels(titles: Sequence[str], x_label: str, y_label: str, share_y: bool) -> tuple[Figure, list[Axes]]:
    """Create a figure with one row of axes, one for each of ``titles``."""
    figure = Figure(figsize=(10, 3.9), layout="constrained")
    axes = list(figure.subplots(1, len(titles), sharey=share_y, squeeze=False)[0])
    for ax, title in zip(axes, titles, strict=True):
        ax.set(title=title, xlabel=x_label)
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(color="#e8e8e8")
    axes[0].set_ylabel(y_label)
    return figure, axes


def compute_mean_and_error(samples: np.ndarray) -> tuple[Any, Any]:
    """Return the mean of ``samples`` over axis 0 and its standard error, which is NaN for a single sample."""
    mean = samples.mean(axis=0)
    return mean, samples.std(axis=0, ddof=1) / np.sqrt(len(samples)) if len(samples) > 1 else mean * np.nan


def plot_mean_with_error(ax: Axes, x: np.ndarray, samples: np.ndarray, color: str, label: str) -> None:
    """Plot the mean of ``samples``, of shape (runs, len(x)), with a band of one standard error."""
    mean, error = compute_mean_and_error(samples)
    ax.plot(x, mean, color=color, label=label)
    ax.fill_between(x, mean - error, mean + error, color=color, alpha=0.18, linewidth=0)


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format ``header`` and ``rows`` as a Markdown table."""
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
