"""Exact solvers and diagnostics. Each name is imported when it is first used."""

from importlib import import_module
from typing import Any

_MODULE_BY_NAME = {
    "Estimate": "sb3_pg.analysis.gradient_estimation.report",
    "Estimator": "sb3_pg.analysis.gradient_estimation.report",
    "GradientReport": "sb3_pg.analysis.gradient_estimation.report",
    "LQRSolution": "sb3_pg.analysis.exact.lqr",
    "MDPSolution": "sb3_pg.analysis.exact.mdp",
    "NoExactSolution": "sb3_pg.analysis.exact.problem",
    "Solution": "sb3_pg.analysis.exact.problem",
    "exact_solution": "sb3_pg.analysis.exact.solution",
    "fisher_matrix": "sb3_pg.analysis.exact.mdp",
    "gradient_report": "sb3_pg.analysis.gradient_estimation.report",
    "optimal_gain": "sb3_pg.analysis.exact.lqr",
    "optimal_return": "sb3_pg.analysis.exact.mdp",
    "solve_lqr": "sb3_pg.analysis.exact.lqr",
    "solve_mdp": "sb3_pg.analysis.exact.mdp",
    "Episode": "sb3_pg.inference.episode",
    "draw_episodes": "sb3_pg.analysis.plotting.episode_plot",
    "record_episode": "sb3_pg.inference.episode",
    "mean_return": "sb3_pg.analysis.evaluation",
    "plot_episode": "sb3_pg.analysis.plotting.episode_plot",
    "Gains": "sb3_pg.analysis.gains",
    "export_policy": "sb3_pg.export.api",
    "linear_gains": "sb3_pg.analysis.gains",
    "plot_policy": "sb3_pg.analysis.plotting.policy_plot",
    "warm_start": "sb3_pg.warm_start.api",
}

__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return __all__
