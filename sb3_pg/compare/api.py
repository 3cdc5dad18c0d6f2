"""Validate the arguments of :func:`compare` and start the comparison."""

import importlib
import math
import os
from collections.abc import Callable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

from sb3_pg import checks
from sb3_pg.compare.records import Comparison, ComparisonRequest, EvaluationConfig
from sb3_pg.compare.reporting import command_line
from sb3_pg.compare.storage import store

MAX_SEEDS = MAX_EVALUATIONS = MAX_EVAL_EPISODES = MAX_SETTINGS = MAX_TRIALS = 1000
MAX_SWEEP_RUNS = 100_000


def compare(
    algos: Sequence[str | type] | Mapping[str, Any],
    envs: Sequence[str | Callable[[], Any]] | Mapping[str, str | Callable[[], Any]],
    *,
    out: str | os.PathLike[str],
    n_timesteps: int | None = None,
    seconds: float | None = None,
    seeds: int = 10,
    conf_file: Mapping[str, str | os.PathLike[str]] | str | os.PathLike[str] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    tune: int | None = None,
    controllers: Sequence[Any] | Mapping[str, Any] | None = None,
    evaluations: int = 20,
    eval_episodes: int = 10,
    eval_max_steps: int | None = None,
    deterministic: bool | None = None,
    target: float | Mapping[str, float] | None = None,
    gym_packages: Sequence[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    verbose: int = 1,
) -> Comparison:
    """
    Train every algorithm on every environment with several seeds, and write tables, figures and a report.

    Runs that ``out`` already holds with the same settings, code and inputs are reused.

    :param algos: Zoo names or SB3 algorithm classes, or a dict from the name in the report to one of those
        or to a :class:`Variant`
    :param envs: Gymnasium ids, or a dict from the name in the report to an id or to a function that makes
        the environment
    :param out: The output directory for the runs and the report: new, empty, or that of an earlier comparison
    :param n_timesteps: The budget of a run in environment steps
    :param seconds: The budget of a run in seconds of training, in place of ``n_timesteps``
    :param seeds: The number of runs of each algorithm on each environment
    :param conf_file: A hyperparameter file, as ``sb3-pg train`` takes it, or a dict of them by algorithm. It
        replaces the algorithm's Zoo file.
    :param env_kwargs: Arguments for every environment
    :param sweep: The values to try, by hyperparameter name. Every combination runs on every seed, and each
        algorithm's best one is then scored on new seeds.
    :param tune: The number of Optuna trials that each algorithm gets on each environment. Its best trial is then
        scored on new seeds.
    :param controllers: Fixed policies to score on the same start states, or a dict of them by name. Each is a function
        from an observation to an action, a class or an object with ``act`` and ``reset``, a model, the path of a saved
        or exported one, or ``"module:name"``.
    :param evaluations: The number of evaluations in a run, after the one before training
    :param eval_episodes: The number of episodes in an evaluation
    :param eval_max_steps: The time limit of an evaluation episode. By default the environment's own, or 10,000
        if it has none.
    :param deterministic: Evaluate the most likely actions; if False, sampled ones. By default they
        are sampled on an environment where the Zoo would sample them for any of the algorithms.
    :param target: The return for "time to target", or a dict of them by environment. By default the environment's
        reward threshold, or else 90% of the way from the untrained score to the best final one.
    :param gym_packages: Modules to import, which register environments
    :param workers: The number of processes; by default one per core
    :param scheduler: The address of a Dask scheduler, whose workers execute the runs
    :param verbose: 0 prints nothing; 1 prints the progress and the table
    :return: The tables, and the path of the report
    """
    if (n_timesteps is None) == (seconds is None):
        raise ValueError(f"Expected exactly one budget, got n_timesteps={n_timesteps!r} and seconds={seconds!r}.")
    if workers is not None and scheduler is not None:
        raise ValueError(
            f"workers must be None with scheduler={scheduler!r}, which has its own workers, got {workers!r}."
        )
    if sweep is not None and tune is not None:
        raise ValueError(f"Expected either sweep or tune, got both: sweep={sweep!r}, tune={tune!r}.")
    check_optional_count = checks.optional(checks.whole(1))
    evaluation = EvaluationConfig(
        check_optional_count("n_timesteps", n_timesteps),
        checks.optional(checks.positive)("seconds", seconds),
        _validate_count(MAX_EVALUATIONS, "evaluations", evaluations),
        _validate_count(MAX_EVAL_EPISODES, "eval_episodes", eval_episodes),
        check_optional_count("eval_max_steps", eval_max_steps),
        checks.optional(checks.flag)("deterministic", deterministic),
    )
    seeds, workers, out = (
        _validate_count(MAX_SEEDS, "seeds", seeds),
        check_optional_count("workers", workers),
        Path(out).expanduser(),
    )
    tune = None if tune is None else _validate_count(MAX_TRIALS, "tune", tune)
    env_kwargs, grid = (
        _validate_env_kwargs(env_kwargs),
        _validate_sweep(sweep, _count_items(algos) * _count_items(envs) * seeds),
    )
    store.check_output_directory(out)
    for module in gym_packages or []:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise ValueError(f"Cannot import {module!r} of gym_packages: {error}") from error

    # These imports take seconds, so they follow the argument checks.
    from sb3_pg.compare.pipeline import run_comparison
    from sb3_pg.compare.storage.dependencies import track_dependencies

    experiment_options = {
        "conf_file": conf_file,
        "env_kwargs": env_kwargs,
        "sweep": grid,
        "tune": tune,
        "controllers": controllers,
    }
    options: dict[str, Any] = {
        "seeds": seeds,
        **experiment_options,
        "target": target,
        "gym_packages": list(gym_packages or []),
    }
    command = command_line.format_command(algos, envs, {**vars(evaluation), **options, "out": str(out)})
    execution_options: dict[str, Any] = {
        "workers": workers,
        "scheduler": scheduler,
        "verbose": verbose,
        "command": command,
    }
    with store.explain_write_errors(out), track_dependencies():
        return run_comparison(ComparisonRequest(algos, envs, evaluation, out, **options, **execution_options))


def _validate_count(limit: int, name: str, value: Any) -> int:
    """Return the argument ``name`` as an integer in ``[1, limit]``, or raise ``ValueError``."""
    return int(checks.number(1, limit)(name, checks.whole(1)(name, value)))


def _validate_env_kwargs(env_kwargs: Any) -> dict[str, Any]:
    """Return a copy of ``env_kwargs``, or raise ``ValueError`` unless it is None or has string keys."""
    if not (env_kwargs is None or (isinstance(env_kwargs, Mapping) and all(isinstance(k, str) for k in env_kwargs))):
        raise ValueError(f"env_kwargs must be a dict with string keys, got {env_kwargs!r}.")
    return dict(env_kwargs or {})


def _validate_sweep(sweep: Any, runs_per_setting: int) -> dict[str, list[Any]]:
    """Convert the values of ``sweep`` to lists. Check the grid size first, so that a huge range is never expanded."""
    if sweep is None:
        return {}
    if not (isinstance(sweep, Mapping) and sweep and all(isinstance(key, str) for key in sweep)):
        raise ValueError(f"sweep must be a dict from hyperparameter names to lists of values, got {sweep!r}.")
    for key, values in sweep.items():
        if isinstance(values, (str, Mapping)) or not isinstance(values, Sized) or len(values) == 0:
            raise ValueError(f"sweep[{key!r}] must be a non-empty list of values, got {values!r}.")
    setting_count = math.prod(len(values) for values in sweep.values())
    if setting_count > MAX_SETTINGS:
        raise ValueError(
            f"The sweep has {setting_count:,} settings, and the limit is {MAX_SETTINGS:,}. Use tune instead."
        )
    if setting_count * runs_per_setting > MAX_SWEEP_RUNS:
        raise ValueError(
            f"The sweep has {setting_count * runs_per_setting:,} runs (settings × algorithms × environments × seeds), "
            f"and the limit is {MAX_SWEEP_RUNS:,}."
        )
    return {
        key: [value.tolist() if hasattr(value, "tolist") else value for value in values]
        for key, values in sweep.items()
    }


def _count_items(items: Any) -> int:
    """Return the length of a collection, or 1 for a single item such as a string."""
    return len(items) if isinstance(items, Sized) and not isinstance(items, str) else 1
