"""Expand a hyperparameter grid into candidate experiments, and select the best candidate of each algorithm."""

import difflib
import inspect
import itertools
import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_pg.algorithms import PolicyGradient
from sb3_pg.compare.execution.experiment import dry_run_experiment
from sb3_pg.compare.execution.runner import JobRunner
from sb3_pg.compare.names import convert_to_builtin, format_sweep_values, format_value, join_with_and, make_slug
from sb3_pg.compare.planning.hyperparams import validate_hyperparams
from sb3_pg.compare.planning.plan import check_unique_directories, compute_experiment_fingerprint, prepare_experiment
from sb3_pg.compare.records import (
    FAILED,
    SEARCH_SEED_OFFSET,
    UNFINISHED,
    ExperimentConfig,
    SearchResult,
    TrainingJob,
    format_error,
)
from sb3_pg.compare.reporting.tables import COLUMNS, build_tables
from sb3_pg.zoo.tuned_config import merge_kwargs

#: Entry keys that the Zoo handles for every algorithm
_ZOO_KEYS = {"policy", "n_envs", "normalize", "frame_stack", "env_wrapper", "vec_env_wrapper", "callback"}
#: Constructor arguments that the comparison sets
_RESERVED_ARGUMENTS = {"self", "env", "seed", "device", "verbose", "tensorboard_log"}
_POLICY_PREFIX = "policy_kwargs."


class GridSweep:
    """
    A grid search. Each candidate is built once, so that an invalid one raises before any run starts.

    :param grid: The values of each hyperparameter
    """

    def __init__(
        self,
        experiments: list[ExperimentConfig],
        grid: dict[str, list[Any]],
        seed_count: int,
        targets: dict[str, float],
    ) -> None:
        self.experiments, self.seed_count, self.targets = experiments, seed_count, targets
        self.grid = {key: _sort_unique_values(key, values) for key, values in grid.items()}
        runnable = [experiment for experiment in experiments if not experiment.skip_reason]
        key_sets = [_get_sweepable_keys(dry_run_experiment(experiment)[0]) for experiment in runnable]
        known_keys = set().union(*key_sets) - {"best", "stage", *" ".join(COLUMNS.values()).split()}
        for key in grid:
            if key not in known_keys:
                close_matches = difflib.get_close_matches(key, known_keys, n=1)
                hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
                raise ValueError(f"Cannot sweep {key!r}: no algorithm has this hyperparameter.{hint}")

        self.candidates: list[ExperimentConfig] = []
        omission_reasons: dict[str, str] = {}
        for experiment, sweepable_keys in zip(runnable, key_sets, strict=True):
            self.candidates += _build_candidates(
                experiment,
                {key: values for key, values in self.grid.items() if key in sweepable_keys},
                omission_reasons,
            )
        for key in grid:
            if not any(key in candidate.sweep_values for candidate in self.candidates):
                raise ValueError(f"Cannot sweep {key!r}: it has no effect in {omission_reasons[key]}.")
        check_unique_directories(self.candidates)

    def run_search(self, runner: JobRunner) -> SearchResult:
        """Run every candidate on every seed, and select the best one for each algorithm and environment."""
        jobs = [TrainingJob(candidate, index + 1) for index in range(self.seed_count) for candidate in self.candidates]
        results = runner.run_jobs(jobs, "Sweep")
        tables = build_tables(self.candidates, results, self.targets, list(self.grid), include_pairwise=False)
        # Break ties in the final IQM by the mean of the learning curve.
        ranking_keys = [
            (_replace_nonfinite(iqm), _replace_nonfinite(curve_mean))
            for iqm, curve_mean in zip(tables.summary.iqm, tables.curve_means, strict=True)
        ]
        row_indices: dict[tuple[str, str], list[int]] = {}
        for row, candidate in enumerate(self.candidates):
            row_indices.setdefault((candidate.env_config.name, candidate.name), []).append(row)
        best_rows = {key: max(indices, key=ranking_keys.__getitem__) for key, indices in row_indices.items()}

        best_experiments: list[ExperimentConfig] = []
        notes: list[str] = []
        for experiment in self.experiments:
            key = experiment.env_config.name, experiment.name
            best_experiments.append(
                _build_final_experiment(experiment, self.candidates[best_rows[key]], len(row_indices[key]))
                if key in best_rows
                else experiment
            )
            if key in best_rows and math.isfinite(ranking_keys[best_rows[key]][0]):
                notes += self._describe_boundary_values(best_experiments[-1])
        for env in dict.fromkeys(experiment.env_config.name for experiment in self.experiments):
            algo_names = [
                experiment.name
                for experiment in self.experiments
                if experiment.env_config.name == env and not experiment.skip_reason
            ]
            if unswept_names := [name for name in algo_names if (env, name) not in best_rows]:
                notes.append(
                    f"On {env}, no swept key applies to {join_with_and(unswept_names)}, so only the others were "
                    "searched."
                )
        table = tables.summary.drop(columns=["settings", "origin", "target_source", "skipped"])
        table["best"] = table.index.isin(list(best_rows.values()))
        notes += _describe_incomplete_runs(table[FAILED].sum(), table[UNFINISHED].sum(), len(results))
        return SearchResult(
            best_experiments, results, table, notes, self.grid, self.candidates, tables.runs, tables.curves
        )

    def _describe_boundary_values(self, best_experiment: ExperimentConfig) -> Iterator[str]:
        """Yield a note if a numeric value of ``best_experiment`` is the minimum or maximum of its grid axis."""
        boundary_values = []
        for key, value in best_experiment.sweep_values.items():
            values = self.grid[key]
            if len(values) > 1 and None not in map(_parse_numeric_value, values) and value in (values[0], values[-1]):
                boundary_values.append(
                    f"{key}={format_value(value)} is the {'lowest' if value == values[0] else 'highest'} value tried"
                )
        if boundary_values:
            yield (
                f"The best setting of {best_experiment.name} on {best_experiment.env_config.name} lies on the edge of "
                f"the grid: {join_with_and(boundary_values)}. A wider grid may contain a better setting."
            )


def _replace_nonfinite(score: float) -> float:
    """Return ``score`` if it is finite, and otherwise negative infinity."""
    return score if math.isfinite(score) else -math.inf


def _describe_incomplete_runs(failed_count: int, unfinished_count: int, run_count: int) -> Iterator[str]:
    """Yield notes on the failed and unfinished runs of the sweep."""
    if failed_count:
        yield f"{failed_count} of the sweep's {run_count} runs failed. They count with the lowest score in the sweep."
    if unfinished_count:
        yield f"{unfinished_count} of the sweep's {run_count} runs are unfinished, so the best settings may change."


def _parse_numeric_value(value: Any) -> float | None:
    """Return the value of a number or the initial value of a ``lin_`` schedule, or else None."""
    if isinstance(value, str) and re.fullmatch(r"lin_\d*\.?\d+([eE][-+]?\d+)?", value):
        return float(value.removeprefix("lin_"))
    return value if isinstance(value, (int, float)) and not isinstance(value, bool) else None


def _sort_unique_values(key: str, values: list[Any]) -> list[Any]:
    """Sort ``values`` if all are numeric. Raise ``ValueError`` for a duplicate."""
    texts = [str(convert_to_builtin(value)) for value in values]
    for index, text in enumerate(texts):
        if text in texts[:index]:
            raise ValueError(
                f"sweep[{key!r}] must have unique values, got {text} twice. Functions must have distinct names."
            )
    numeric_values = [_parse_numeric_value(value) for value in values]
    return values if None in numeric_values else sorted(values, key=lambda value: _parse_numeric_value(value) or 0)


def _get_constructor_arguments(cls: type) -> set[str]:
    """Return the constructor argument names of ``cls``, and of its base classes while ``**kwargs`` is forwarded."""
    names: set[str] = set()
    for parent in (parent for parent in cls.__mro__ if "__init__" in vars(parent) and parent is not object):
        parameters = inspect.signature(vars(parent)["__init__"]).parameters.values()
        names |= {
            parameter.name
            for parameter in parameters
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        }
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
            break
    return names - _RESERVED_ARGUMENTS


def _get_sweepable_keys(model: BaseAlgorithm) -> set[str]:
    """Return the hyperparameter names that can be swept for the algorithm of ``model``."""
    keys = (
        _ZOO_KEYS
        | _get_constructor_arguments(type(model))
        | {_POLICY_PREFIX + name for name in _get_constructor_arguments(type(model.policy))}
    )
    keys |= set(model.get_options()) if isinstance(model, PolicyGradient) else set()
    return keys | ({"noise_type", "noise_std"} if "action_noise" in keys else set())


def _build_candidates(
    experiment: ExperimentConfig, grid: dict[str, list[Any]], omission_reasons: dict[str, str]
) -> list[ExperimentConfig]:
    """
    Build the candidates of one experiment. Keys without effect are omitted, so that no run is duplicated.

    :param omission_reasons: Updated with the reason for each omitted key
    """
    candidates: dict[Path, ExperimentConfig] = {}
    for values in itertools.product(*grid.values()):
        candidate, model = _build_candidate(experiment, dict(zip(grid, values, strict=True)))
        options = model.get_options() if isinstance(model, PolicyGradient) else {}
        inactive_keys = {
            key: requirement
            for key in grid
            if key in options and (requirement := options[key].get_unmet_requirement(model.settings))
        }
        if inactive_keys:
            omission_reasons |= {
                key: f"{experiment.name}, where it needs {requirement}" for key, requirement in inactive_keys.items()
            }
            candidate = _build_candidate(
                experiment, {key: value for key, value in candidate.sweep_values.items() if key not in inactive_keys}
            )[0]
        candidates[candidate.directory] = candidate
    return list(candidates.values()) if any(candidate.sweep_values for candidate in candidates.values()) else []


def _build_candidate(experiment: ExperimentConfig, values: dict[str, Any]) -> tuple[ExperimentConfig, Any]:
    """Return a copy of ``experiment`` with the hyperparameters ``values``, and its dry-run model."""
    entry = {
        **experiment.unscaled_hyperparams,
        **{key: value for key, value in values.items() if not key.startswith(_POLICY_PREFIX)},
    }
    if policy_kwargs := {
        key.removeprefix(_POLICY_PREFIX): value for key, value in values.items() if key.startswith(_POLICY_PREFIX)
    }:
        entry["policy_kwargs"] = merge_kwargs(entry.get("policy_kwargs"), policy_kwargs)
    name = ",".join(f"{key}={convert_to_builtin(value)}" for key, value in sorted(values.items()))
    directory_name = name if re.fullmatch(r"[\w=.,+-]{1,100}", name, re.ASCII) else make_slug(name or "unchanged")
    validate_hyperparams(entry, "the sweep")
    candidate = replace(experiment, hyperparams=entry, sweep_values=values, first_seed=SEARCH_SEED_OFFSET)
    candidate.directory = Path("sweep", make_slug(experiment.name), directory_name)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* has no effect in this ")
            model = prepare_experiment(candidate)[0]
    except Exception as error:
        raise ValueError(
            f"Cannot set up {experiment.display_name} with {format_sweep_values(values)}: {format_error(error)}"
        ) from error
    candidate.fingerprint = compute_experiment_fingerprint(candidate)
    return candidate, model


def _build_final_experiment(
    experiment: ExperimentConfig, candidate: ExperimentConfig, candidate_count: int
) -> ExperimentConfig:
    """Convert the best candidate to an experiment that runs on the final seeds."""
    best_values = format_sweep_values(candidate.sweep_values) or "unchanged"
    origin = f"{experiment.origin}; then the best of a sweep of {candidate_count}, which was {best_values}"
    best_experiment = replace(
        candidate,
        source_label=f"best of {candidate_count}",
        origin=origin,
        directory=experiment.directory,
        first_seed=0,
    )
    best_experiment.fingerprint = compute_experiment_fingerprint(best_experiment)
    return best_experiment
