"""Silver et al.'s figure 2: COPDAC-Q, the stochastic actor-critic and Off-PAC, with tile coding."""

from functools import partial
from itertools import product

import numpy as np
from matplotlib.figure import Figure
from scipy.integrate import trapezoid

from published.control_runs import TILING_COUNT, ControlTask, run_control
from published.plotting import COLORS, compute_mean_and_error, create_panels, format_table, plot_mean_with_error
from published.runner import CachedJobRunner

TASKS = {
    "Mountain car": ControlTask("mountain_car", 0.99, 100_000, 5000, 500, 5),
    "Pendulum": ControlTask("pendulum", 0.99, 1_000_000, 200, 200, 20),
    "Puddle world": ControlTask("puddle_world", 0.999, 100_000, 5000, 200, 5),
}
METHODS = {"copdac": "COPDAC-Q", "sac": "SAC", "offpac": "Off-PAC", "sac_fixed": "SAC, fixed σ"}
EVALUATION_COUNT = 20

#: An actor that also learns σ needs smaller learning rates.
SMALL_RATES = (0.00003, 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03)
LARGE_RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1)
VALUE_RATES = (0.01, 0.03, 0.1, 0.3, 1)
ADVANTAGE_RATES = (0.003, 0.03, 0.3)
GRIDS: dict[str, list[tuple[float, ...]]] = {
    "copdac": list(product(LARGE_RATES, VALUE_RATES, ADVANTAGE_RATES)),
    "sac": list(product(SMALL_RATES, VALUE_RATES)),
    "offpac": list(product(SMALL_RATES, VALUE_RATES)),
    "sac_fixed": list(product(LARGE_RATES, VALUE_RATES)),
}
#: The full grid runs on the first seed, and its best FINALIST_COUNT settings run on all seeds.
SWEEP_SEEDS, FINALIST_COUNT = range(5), 4
#: The result of the sweep, which --quick uses instead of running it.
TUNED_RATES: dict[str, dict[str, tuple[float, ...]]] = {
    "mountain_car": {"copdac": (1, 1, 0.03), "sac": (0.01, 1), "offpac": (0.003, 0.3), "sac_fixed": (0.03, 1)},
    "pendulum": {"copdac": (0.3, 1, 0.03), "sac": (0.001, 0.3), "offpac": (0.0003, 0.03), "sac_fixed": (0.03, 1)},
    "puddle_world": {"copdac": (0.3, 1, 0.03), "sac": (0.003, 1), "offpac": (0.001, 0.1), "sac_fixed": (0.03, 1)},
}


def _compute_checkpoints(task: ControlTask) -> list[int]:
    """Return the evaluation timesteps. They are log-spaced, because the methods' learning speeds differ widely."""
    return np.geomspace(task.total_timesteps / 500, task.total_timesteps, EVALUATION_COUNT).round().astype(int).tolist()


def _run_grid(
    runner: CachedJobRunner, method: str, task: ControlTask, grid: list, seeds: range, label: str
) -> np.ndarray:
    """Run each setting of ``grid`` on each seed, and return the returns with shape (settings, seeds, evaluations)."""
    common_kwargs = {"method": method, "task": task, "checkpoints": _compute_checkpoints(task)}
    jobs = [{**common_kwargs, "rates": rates, "seed": seed} for rates, seed in product(grid, seeds)]
    return runner.run_jobs(run_control, jobs, label).reshape(len(grid), len(seeds), -1)


def _average_over_timesteps(task: ControlTask, curves: np.ndarray) -> np.ndarray:
    timesteps = _compute_checkpoints(task)
    return trapezoid(curves, timesteps) / (timesteps[-1] - timesteps[0])


def _rank_settings(task: ControlTask, grid: list, curves: np.ndarray) -> list:
    """Sort ``grid`` by descending mean return. A setting that diverged on any seed has a NaN score and sorts last."""
    scores = _average_over_timesteps(task, curves).mean(axis=1)
    return [grid[i] for i in np.argsort(-scores, kind="stable")]


def _run_sweep(runner: CachedJobRunner, label: str, method: str, task: ControlTask) -> tuple[float, ...]:
    """Return the learning rates with the highest mean return over the run."""
    run_grid, grid = partial(_run_grid, runner, method, task), GRIDS[method]
    finalists = _rank_settings(task, grid, run_grid(grid, SWEEP_SEEDS[:1], f"{label}, sweep"))[:FINALIST_COUNT]
    return _rank_settings(task, finalists, run_grid(finalists, SWEEP_SEEDS, f"{label}, finalists"))[0]


def reproduce_figure(runner: CachedJobRunner, run_count: int) -> tuple[Figure, str]:
    """Run the experiment with ``run_count`` seeds per curve, and return the figure and its Markdown table."""
    figure, axes = create_panels(list(TASKS), "Steps", f"Return of the mean action, {run_count} runs", share_y=False)
    seeds = range(SWEEP_SEEDS.stop, SWEEP_SEEDS.stop + run_count)  # Disjoint from the seeds of the sweep.
    rows = []
    for ax, (title, task) in zip(axes, TASKS.items(), strict=True):
        for (method, name), color in zip(METHODS.items(), COLORS, strict=True):
            label = f"{title}, {name}"
            rates = TUNED_RATES[task.env][method] if runner.quick else _run_sweep(runner, label, method, task)
            (curves,) = _run_grid(runner, method, task, [rates], seeds, label)
            finite_curves = curves[~np.isnan(curves[:, -1])]
            cells = ["", ""]
            if len(finite_curves):
                plot_mean_with_error(ax, np.array(_compute_checkpoints(task)), finite_curves, color, name)
                scores = _average_over_timesteps(task, finite_curves), finite_curves[:, -1]
                cells = ["{:.1f} ± {:.1f}".format(*compute_mean_and_error(score)) for score in scores]
            rates_cell = ", ".join(np.format_float_positional(rate, trim="-") for rate in rates)
            rows.append([title, name, rates_cell, *cells, f"{run_count - len(finite_curves)} of {run_count}"])
        ax.set_xscale("log")
        ax.set_ylim(top=0)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure, format_table(
        ["Task", "Method", f"Rates × {TILING_COUNT}", "Mean over the run", "Last evaluation", "Diverged"], rows
    )
