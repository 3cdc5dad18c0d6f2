"""Evaluate controllers (functions and saved models), and record one episode of each algorithm for the report."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sb3_pg.compare.execution.episodes import ObservationMismatchError, record_model_episodes, use_evaluation_seed
from sb3_pg.compare.execution.loading import load_controller
from sb3_pg.compare.names import MAX_NAME_LENGTH, index_by_name
from sb3_pg.compare.records import EVAL_SEED, FINISHED, ControllerResult, ExperimentConfig, JobResults, format_error
from sb3_pg.envs.history import HistorySpace
from sb3_pg.inference.controllers import make_controller
from sb3_pg.inference.envs import make_raw_env
from sb3_pg.inference.episode import Episode, record_controller_episode
from sb3_pg.inference.loading import LoadedModel, load_trained_policy
from sb3_pg.limits import EVAL_STEP_LIMIT


def score_controllers(controllers: Any, experiments: list[ExperimentConfig]) -> list[ControllerResult]:
    """Evaluate each controller on each environment. Raise ``ValueError`` if a controller fails on all of them."""
    if not isinstance(controllers, Mapping):
        items = controllers if isinstance(controllers, (list, tuple)) else [controllers]
        controllers = [_NamedController(item) for item in items]
    experiment_by_env: dict[str, ExperimentConfig] = {}
    for experiment in sorted(experiments, key=lambda experiment: bool(experiment.skip_reason)):
        experiment_by_env.setdefault(experiment.env_config.name, experiment)
    results = []
    for name, source in index_by_name("controllers", controllers).items():
        source = source.item if isinstance(source, _NamedController) else source
        if any(experiment.name == name for experiment in experiments):
            raise ValueError(f"{name!r} is the name of both an algorithm and a controller.")
        try:
            controller = load_controller(source)
        except Exception as error:
            raise ValueError(f"Cannot load the controller {name!r}: {_format_reason(error)}") from error
        env_results = [
            _evaluate_controller(name, _describe_origin(source), controller, experiment)
            for experiment in experiment_by_env.values()
        ]
        if all(result.skip_reason for result in env_results):
            reasons = " ".join(f"On {result.env}: {result.skip_reason}" for result in env_results)
            raise ValueError(f"The controller {name!r} cannot act. {reasons}")
        results += env_results
    return results


class _NamedController:
    """An item of a list of controllers. ``__name__`` is its path, its own name or its class name."""

    def __init__(self, item: Any) -> None:
        self.item = item
        if isinstance(item, (str, os.PathLike)):
            self.__name__ = os.fspath(item)[-MAX_NAME_LENGTH:]
        else:
            self.__name__ = getattr(item, "__name__", type(item).__name__)

    def __str__(self) -> str:
        return self.__name__


def _describe_origin(source: Any) -> str:
    """Describe the source of a controller, for the column ``origin``."""
    if isinstance(source, (str, os.PathLike)):
        return f"a controller, loaded from {os.fspath(source)}"
    return f"a controller, given from Python as {_NamedController(source)}"


def _format_reason(error: Exception) -> str:
    """Format ``error`` as one line, without the type name if it is a ``ValueError``."""
    return format_error(error).removeprefix("ValueError: ")


def _evaluate_controller(name: str, origin: str, controller: Any, experiment: ExperimentConfig) -> ControllerResult:
    """Score ``controller`` on the environment of ``experiment``. An exception sets ``skip_reason``."""
    try:
        episodes = (
            _run_loaded_model(controller, experiment)
            if isinstance(controller, LoadedModel)
            else _run_without_wrappers(controller, experiment)
        )
        score = float(np.mean([episode.rewards.sum() for episode in episodes]))
        if not np.isfinite(score):
            raise ValueError(f"expected a finite mean return, got {score}")
    except Exception as error:
        return ControllerResult(name, experiment.env_config.name, origin, skip_reason=_format_reason(error))
    return ControllerResult(name, experiment.env_config.name, origin, score, episodes[0])


def _run_loaded_model(loaded_model: LoadedModel, experiment: ExperimentConfig) -> list[Episode]:
    """Run the evaluation episodes of a loaded model under the wrappers that it was trained with."""
    entry = {"policy": "MlpPolicy", "env_kwargs": experiment.hyperparams.get("env_kwargs", {}), **loaded_model.wrappers}
    try:
        return record_model_episodes(
            loaded_model.model,
            replace(experiment, hyperparams=entry),
            loaded_model.vec_normalize_pickle,
            experiment.evaluation.eval_episodes,
        )
    except ObservationMismatchError:
        # The model may have been trained on an observation history. An sb3_pg model can maintain that history itself.
        space = loaded_model.model.observation_space
        if loaded_model.sb3_pg_source is not None:
            if (controller := load_trained_policy(loaded_model.sb3_pg_source)).history is not None:
                return _run_without_wrappers(
                    controller, experiment, None if experiment.evaluation.deterministic else EVAL_SEED
                )
        if loaded_model.wrappers or not isinstance(space, HistorySpace):
            raise
    history = {"sb3_pg.envs.History": {"frames": space.frames, "traces": space.traces, "actions": space.actions}}
    return _run_loaded_model(replace(loaded_model, wrappers={"env_wrapper": [history]}), experiment)


def _run_without_wrappers(
    controller: Any, experiment: ExperimentConfig, sampling_seed: int | None = None
) -> list[Episode]:
    """Run the evaluation episodes of ``controller`` without any algorithm's wrappers."""
    step_limit = experiment.evaluation.eval_max_steps or experiment.env_config.time_limit or EVAL_STEP_LIMIT
    seeds = range(EVAL_SEED, EVAL_SEED + experiment.evaluation.eval_episodes)
    kwargs = {**experiment.hyperparams.get("env_kwargs", {}), "max_episode_steps": step_limit}
    with use_evaluation_seed(), experiment.env_config.spec.make(**kwargs) as env:
        base_env = make_raw_env(env)
        runnable_controller = make_controller(controller, base_env, sampling_seed)
        episodes = [record_controller_episode(runnable_controller, base_env, seed, step_limit) for seed in seeds]
    return episodes


def record_median_episodes(
    results: JobResults, output_directory: Path
) -> tuple[dict[tuple[str, str], Episode], list[str]]:
    """
    Record the first evaluation episode of each algorithm's median run.

    :return: The episodes by environment and algorithm name, and a note for each episode that raised an error
    """
    results_by_experiment: dict[tuple[str, str], JobResults] = {}
    for job, run in results:
        if run.status == FINISHED:
            key = job.experiment.env_config.name, job.experiment.name
            results_by_experiment.setdefault(key, []).append((job, run))
    episodes, notes = {}, []
    for key, finished_results in results_by_experiment.items():
        job = sorted(finished_results, key=lambda result: result[1].scores[-1])[(len(finished_results) - 1) // 2][0]
        experiment, directory = job.experiment, output_directory / job.directory
        statistics_path = directory / experiment.env_config.directory_name / "vecnormalize.pkl"
        try:
            with use_evaluation_seed():
                model = experiment.algo_class.load(
                    directory / f"{experiment.env_config.directory_name}.zip", device="cpu"
                )
            episodes[key] = record_model_episodes(
                model, experiment, statistics_path.read_bytes() if statistics_path.exists() else None, 1
            )[0]
        except Exception as error:  # A missing figure must not prevent the report.
            notes.append(f"Cannot record an episode of {experiment.display_name}: {format_error(error)}")
    return episodes, notes
