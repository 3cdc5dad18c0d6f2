"""Silver et al.'s figure 1: deterministic and stochastic gradients on a quadratic bandit."""

import copy
import math
from itertools import product
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from stable_baselines3.common.vec_env import DummyVecEnv

from published.plotting import COLORS, create_panels, format_table
from published.runner import CachedJobRunner, continue_training
from sb3_pg import DPG, REINFORCE
from sb3_pg.checks import DivergenceError
from sb3_pg.envs import QuadraticBanditEnv

DIMENSIONS = (10, 25, 50)
LEARNING_RATES = [2.0**power for power in range(-8, 0)]
STDS = (0.1, 1, 3, 10)
#: The timesteps at which the cost is recorded. Each is a multiple of every batch size.
CHECKPOINTS = (100 * np.unique(np.geomspace(1, 100, 20).round())).astype(int).tolist()
#: SAC-B steps along Σ ψ Q(a), with Q regressed on ψ and a bias in the same batch. The residuals are orthogonal to ψ,
#: so that is exactly Σ ψ r: REINFORCE with no baseline.
METHODS = {"dpg": "COPDAC-B", "none": "SAC-B", "leave_one_out": "SAC-B with a baseline"}
#: A run whose cost exceeds this has diverged. The initial cost is below 1,000.
DIVERGENCE_THRESHOLD = 1e6


def run_bandit(method: str, dim: int, rate: float, std: float, checkpoints: list[int], seed: int) -> list[float]:
    """Train one model, and return the cost of its mean action at each checkpoint. A batch is 2 × ``dim`` samples."""
    bandit: Any = QuadraticBanditEnv(dim)
    env = DummyVecEnv([lambda: copy.copy(bandit)] * 2 * dim)
    common_kwargs: dict[str, Any] = {
        "preset": "textbook",
        "seed": seed,
        "policy_kwargs": {"log_std_init": math.log(std)},
    }
    model = (
        DPG("LinearPolicy", env, rate, critic="lstsq", n_steps=1, **common_kwargs)
        if method == "dpg"
        else REINFORCE("LinearPolicy", env, rate, baseline=method, n_episodes=2 * dim, batch_size=None, **common_kwargs)
    )
    costs = [math.inf] * len(checkpoints)
    for i, timestep in enumerate(checkpoints):
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                continue_training(model, timestep - model.num_timesteps)
        except DivergenceError:
            break
        if (cost := bandit.cost(model.predict(0, deterministic=True)[0])) > DIVERGENCE_THRESHOLD:
            break
        costs[i] = cost
    return costs


def _run_sweep(
    runner: CachedJobRunner, method: str, dim: int, run_count: int
) -> tuple[dict[str, Any], np.ndarray, np.ndarray]:
    """Return the job with the lowest final cost on seed 0, its mean curve on other seeds, and the lowest cost per σ."""
    label, common_kwargs = (
        f"Bandit, m = {dim}, {METHODS[method]}",
        {"method": method, "dim": dim, "checkpoints": CHECKPOINTS},
    )
    grid = [{**common_kwargs, "std": std, "rate": rate, "seed": 0} for std, rate in product(STDS, LEARNING_RATES)]
    final_costs = runner.run_jobs(run_bandit, grid, f"{label}, sweep")[:, -1]
    best_job = grid[final_costs.argmin()]
    curves = runner.run_jobs(run_bandit, [{**best_job, "seed": 1 + run_index} for run_index in range(run_count)], label)
    return best_job, curves.mean(axis=0), final_costs.reshape(len(STDS), -1).min(axis=1)


def _format_cost(value: float) -> str:
    return f"{value:.3g}" if math.isfinite(value) else "diverged"


def reproduce_figure(runner: CachedJobRunner, run_count: int) -> tuple[Figure, str]:
    """Run the experiment with ``run_count`` seeds per curve, and return the figure and its Markdown tables."""
    titles = [f"m = {dim}" for dim in DIMENSIONS]
    figure, axes = create_panels(titles, "Steps", f"Cost of the mean action, {run_count} runs", share_y=True)
    result_rows, sweep_rows = [], []
    for ax, dim in zip(axes, DIMENSIONS, strict=True):
        final_costs = {}
        for color, (method, name) in zip(COLORS, METHODS.items(), strict=False):
            best_job, curve, cost_by_std = _run_sweep(runner, method, dim, run_count)
            ax.loglog(CHECKPOINTS, curve, color=color, label=name)
            final_costs[method] = curve[-1]
            setting_cells = f"1/{1 / best_job['rate']:g}", f"{best_job['std']:g}"
            result_rows.append(
                [str(dim), name, *setting_cells, _format_cost(curve[-1]), _format_cost(curve[-1] / final_costs["dpg"])]
            )
            sweep_rows.append([str(dim), name, *map(_format_cost, cost_by_std)])
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    result_table = format_table(["m", "Method", "α", "σ", "Final cost", "Ratio to COPDAC-B"], result_rows)
    sweep_table = format_table(["m", "Method", *(f"σ = {std:g}" for std in STDS)], sweep_rows)
    return figure, f"{result_table}\nThe lowest final cost of the sweep at each σ:\n\n{sweep_table}"
