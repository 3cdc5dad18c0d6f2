"""Build and validate the experiments of a comparison before any run starts."""

import re
import sys
from dataclasses import asdict, replace
from typing import Any

import cloudpickle
from rl_zoo3.utils import get_callback_list, get_class_by_name, get_wrapper_class
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_pg import zoo
from sb3_pg.compare.execution.experiment import dry_run_experiment
from sb3_pg.compare.names import index_by_name
from sb3_pg.compare.planning.environments import build_env_config
from sb3_pg.compare.planning.hyperparams import build_experiment, resolve_algorithms, select_policy_name
from sb3_pg.compare.planning.scaling import add_scaling
from sb3_pg.compare.records import EvaluationConfig, ExperimentConfig, format_error
from sb3_pg.compare.storage.dependencies import get_tracker
from sb3_pg.compare.storage.fingerprint import compute_fingerprint


def plan_experiments(
    algos: Any, envs: Any, evaluation: EvaluationConfig, conf_file: Any = None, env_kwargs: dict[str, Any] | None = None
) -> list[ExperimentConfig]:
    """Build an experiment for each algorithm and environment, and mark those that cannot run as skipped."""
    zoo.register()
    envs, env_kwargs = index_by_name("envs", envs), env_kwargs or {}
    algorithms = resolve_algorithms(algos, conf_file, list(envs))
    experiments = []
    for name, env in envs.items():
        env_config = build_env_config(name, env, env_kwargs)
        env_experiments = [build_experiment(algorithm, env_config, evaluation, env_kwargs) for algorithm in algorithms]
        deterministic_flags = [_prepare_or_skip(experiment) for experiment in env_experiments]
        for experiment in env_experiments:
            if evaluation.deterministic is None:
                experiment.evaluation = replace(evaluation, deterministic=all(deterministic_flags))
            experiment.fingerprint = "" if experiment.skip_reason else compute_experiment_fingerprint(experiment)
        experiments += env_experiments
    check_unique_directories(experiments)
    if all(experiment.skip_reason for experiment in experiments):
        raise ValueError(
            "No experiment can run. "
            + " ".join(f"{experiment.display_name}: {experiment.skip_reason}." for experiment in experiments)
        )
    return experiments


def check_unique_directories(experiments: list[ExperimentConfig]) -> None:
    """Raise ``ValueError`` if two experiments would share a directory on a case-insensitive file system."""
    by_directory: dict[str, ExperimentConfig] = {}
    for experiment in experiments:
        other = by_directory.setdefault(
            str(experiment.directory / experiment.env_config.directory_name).casefold(), experiment
        )
        if other is not experiment:
            raise ValueError(
                f"{other.display_name} and {experiment.display_name} would share the directory "
                f"{experiment.directory}. Rename one of them."
            )


def prepare_experiment(experiment: ExperimentConfig) -> tuple[BaseAlgorithm, bool]:
    """Add scaling to an untuned experiment in place, and return the result of :func:`dry_run_experiment`."""
    dry_run_result = dry_run_experiment(experiment)
    experiment.unscaled_hyperparams, experiment.scaled_quantities = experiment.hyperparams, []
    if experiment.uses_default_entry:
        experiment.hyperparams, experiment.scaled_quantities = add_scaling(experiment.hyperparams, dry_run_result[0])
    return dry_run_experiment(experiment) if experiment.scaled_quantities else dry_run_result


def _prepare_or_skip(experiment: ExperimentConfig) -> bool:
    """
    Prepare ``experiment``. On an error, raise ``ValueError`` if the user's hyperparameters caused it, and otherwise set
    ``skip_reason``.

    :return: Whether the Zoo would evaluate it with deterministic actions
    """
    try:
        cloudpickle.dumps(experiment)
    except Exception as error:
        raise ValueError(f"{experiment.display_name} cannot be pickled for a worker: {format_error(error)}") from error
    try:
        return prepare_experiment(experiment)[1]
    except Exception as error:
        cause = error
    experiment.scaled_quantities = []
    minimal_hyperparams = {
        "policy": select_policy_name(experiment.algo_class, experiment.env_config.policy),
        "env_kwargs": experiment.env_config.kwargs,
    }
    try:
        dry_run_experiment(replace(experiment, hyperparams=minimal_hyperparams))
    except Exception as error:
        cause = error  # The error is independent of the hyperparameters.
    else:
        if experiment.overrides or experiment.uses_conf_file:
            raise ValueError(
                f"Cannot set up {experiment.display_name} from {experiment.origin}: {format_error(cause)}"
            ) from cause
    reason = str(cause) if isinstance(cause, AssertionError) and cause.args else format_error(cause)
    # SB3's messages contain the repr of a space class. Shorten it to the class name.
    experiment.skip_reason = re.sub(r"\(?<class '[\w.]*?(\w+)'>(,?\))?", r"\1", reason)
    return True


def compute_experiment_fingerprint(experiment: ExperimentConfig) -> str:
    """Digest everything that a run depends on, except its run number and the files that it loads."""
    # Resolve the policy, wrappers and callbacks that are given by name, so that their code is digested.
    policy = experiment.hyperparams["policy"]
    policy = get_class_by_name(policy) if isinstance(policy, str) and "." in policy else None
    wrappers = [get_wrapper_class(experiment.hyperparams, key) for key in ("env_wrapper", "vec_env_wrapper")]
    callbacks = [type(callback) for callback in get_callback_list(experiment.hyperparams)]
    settings = [
        experiment.hyperparams,
        policy,
        wrappers,
        callbacks,
        asdict(experiment.evaluation),
        experiment.first_seed,
    ]
    get_tracker().add_roots([experiment.algo_class, settings])
    return compute_fingerprint(
        [experiment.env_config.fingerprint, experiment.algo_class, settings, sys.version_info[:2]]
    )
