"""Sutton & Barto's figures 13.1 and 13.2: REINFORCE on the short corridor."""

from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view
from stable_baselines3.common.monitor import Monitor

from published.corridor_reference import simulate_run
from published.plotting import COLORS, compute_mean_and_error, create_panels, format_table, plot_mean_with_error
from published.runner import CachedJobRunner, continue_training
from sb3_pg import REINFORCE

EPISODE_COUNT, WINDOW_SIZE = 1000, 20
CHECKPOINTS = (100, 200, 500, 1000)
OPTIMAL_RETURN = -6 - 4 * 2**0.5
#: α and α_w of each curve. α_w is None for no baseline.
SETTINGS = {
    "α = 2⁻¹²": (2**-12, None),
    "α = 2⁻¹³": (2**-13, None),
    "α = 2⁻¹⁴": (2**-14, None),
    "baseline, α = 2⁻⁹, α_w = 2⁻⁶": (2**-9, 2**-6),
}
#: The number of reference runs per sb3_pg run.
REFERENCE_FACTOR = 10
#: A run whose mean return is at most this value has collapsed.
COLLAPSE_THRESHOLD = -500
#: The indices in SETTINGS of each figure's curves.
FIGURES = {"Figure 13.1: REINFORCE": (0, 1, 2), "Figure 13.2: with a baseline": (1, 3)}


def run_corridor(rate: float, baseline_rate: float | None, episode_count: int, seed: int) -> list[float]:
    """Train REINFORCE from P(right) = 0.05, and return the return of each episode."""
    env = Monitor(gym.make("sb3_pg/ShortCorridor-v0"))
    baseline: dict[str, Any] = {"baseline": "none"}
    if baseline_rate is not None:
        baseline = {"baseline": "value", "critic_learning_rate": baseline_rate}
    model = REINFORCE(
        "LinearPolicy",
        env,
        preset="textbook",
        gamma=1,
        learning_rate=rate,
        policy_kwargs={"initial_weights": np.log([[0.95], [0.05]])},
        seed=seed,
        **baseline,
    )
    while (remaining_episodes := episode_count - len(env.get_episode_rewards())) > 0:
        continue_training(
            model, max(10 * remaining_episodes, 1000)
        )  # The time limit is 1,000 steps, so each call completes an episode.
    return env.get_episode_rewards()[:episode_count]


def run_reference(
    rate: float, baseline_rate: float | None, episode_count: int, window_ends: list[int], window: int, run_count: int
) -> list[list[float]]:
    """Return each simulated run's mean return over the ``window`` episodes before each index in ``window_ends``."""
    rng = np.random.default_rng(0)
    curves = (simulate_run(rate, baseline_rate or 0.0, episode_count, rng) for _ in range(run_count))
    return [[returns[end - window : end].mean() for end in window_ends] for returns in curves]


def _format_comparison_row(actual: np.ndarray, reference: np.ndarray) -> list[str]:
    """Format one table row. Collapsed runs would dominate the mean and its error, so they are counted separately."""
    cells, z_scores = [], []
    for pair in zip(actual.T, reference.T, strict=True):
        (mean, error), (expected, expected_error) = (
            compute_mean_and_error(returns[returns > COLLAPSE_THRESHOLD]) for returns in pair
        )
        cells.append(f"{mean:.2f} ± {error:.2f} ({expected:.2f})")
        z_scores.append(abs(mean - expected) / np.hypot(error, expected_error))
    collapsed_count, expected_collapsed_count = (
        np.sum(curves[:, -1] <= COLLAPSE_THRESHOLD) * len(actual) / len(curves) for curves in (actual, reference)
    )
    return [*cells, f"{max(z_scores):.1f}", f"{collapsed_count:.0f} ({expected_collapsed_count:.1f})"]


def reproduce_figure(runner: CachedJobRunner, run_count: int) -> tuple[Figure, str]:
    """Run the experiment with ``run_count`` seeds per curve, and return the figure and its Markdown table."""
    label = f"Return (mean of {run_count:,} runs × {WINDOW_SIZE} episodes)"
    figure, axes = create_panels(list(FIGURES), "Episode", label, share_y=True)
    rows = []
    for index, (name, (rate, baseline_rate)) in enumerate(SETTINGS.items()):
        setting = {"rate": rate, "baseline_rate": baseline_rate, "episode_count": EPISODE_COUNT}
        returns = runner.run_jobs(
            run_corridor, [{**setting, "seed": seed} for seed in range(run_count)], f"Corridor, {name}"
        )
        smoothed_returns = sliding_window_view(returns, WINDOW_SIZE, axis=1).mean(axis=2)
        job = {**setting, "window_ends": CHECKPOINTS, "window": WINDOW_SIZE, "run_count": REFERENCE_FACTOR * run_count}
        (reference,) = runner.run_jobs(run_reference, [job], f"Corridor, {name}, reference")
        for ax, indices in zip(axes, FIGURES.values(), strict=True):
            if index in indices:
                plot_mean_with_error(
                    ax, np.arange(WINDOW_SIZE, EPISODE_COUNT + 1), smoothed_returns, COLORS[index], name
                )
                ax.plot(CHECKPOINTS, reference.mean(axis=0), "o", color=COLORS[index], markerfacecolor="white")
        rows.append(
            [name, *_format_comparison_row(smoothed_returns[:, np.subtract(CHECKPOINTS, WINDOW_SIZE)], reference)]
        )
    for ax in axes:
        ax.axhline(OPTIMAL_RETURN, color="grey", linestyle="--", label="best possible")
        ax.plot([], [], "o", color="grey", markerfacecolor="white", label="reference")
        ax.legend(loc="lower right", frameon=False, ncols=2)
    axes[0].set_ylim(-90, -8)
    header = [
        "Setting",
        *(f"Episode {n}" for n in CHECKPOINTS),
        "Largest difference, in standard errors",
        "Collapsed runs",
    ]
    return figure, format_table(header, rows)
