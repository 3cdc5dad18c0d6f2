"""
Tune every algorithm with the same number of Optuna trials.

A trial is a stored run. The sampler is seeded and the trials run in rounds of fixed sizes, so equal scores produce
equal subsequent trials. Resuming therefore needs no journal: the search is replayed from the stored runs.
"""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import pandas as pd
from optuna.trial import TrialState
from rl_zoo3 import ALGOS
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
from stable_baselines3 import HerReplayBuffer

from sb3_pg.algorithms import PolicyGradient
from sb3_pg.compare.execution.experiment import dry_run_experiment
from sb3_pg.compare.execution.runner import JobRunner
from sb3_pg.compare.names import convert_to_builtin, make_slug
from sb3_pg.compare.planning.plan import compute_experiment_fingerprint
from sb3_pg.compare.records import (
    FAILED,
    FINISHED,
    SEARCH_SEED_OFFSET,
    SEED_SPACING,
    UNFINISHED,
    ExperimentConfig,
    RunResult,
    SearchResult,
    TrainingJob,
)
from sb3_pg.zoo import search
from sb3_pg.zoo.tuned_config import apply_trial_params

#: One trial with the initial hyperparameters, followed by randomly sampled trials
FIRST_ROUND_SIZE = 10
_MIN_ROUND_SIZE = 4


class OptunaTuner:
    """One Optuna study per runnable experiment. An algorithm without a search space raises ``ValueError``."""

    def __init__(self, experiments: list[ExperimentConfig], trial_count: int) -> None:
        self.experiments, self.trial_count = experiments, trial_count
        with _silence_optuna():
            self.studies = {
                id(experiment): _ExperimentStudy(experiment) for experiment in experiments if not experiment.skip_reason
            }

    def run_search(self, runner: JobRunner) -> SearchResult:
        """Run the trials, and select the best one for each algorithm and environment."""
        studies = list(self.studies.values())
        for trial_numbers in _split_into_rounds(self.trial_count):
            with _silence_optuna():
                pending_trials = [
                    (study, *study.create_trial(trial_number)) for trial_number in trial_numbers for study in studies
                ]
            results = runner.run_jobs(
                [TrainingJob(experiment, 1) for _, _, experiment in pending_trials],
                f"Trials {trial_numbers[0]} to {trial_numbers[-1]}",
            )
            with _silence_optuna():
                for (study, trial, _), (job, run_search) in zip(pending_trials, results, strict=True):
                    study.record_result(trial, job, run_search)
            if runner.is_interrupted:
                break

        results = [result for study in studies for result in study.results]
        best_experiments = [
            experiment if experiment.skip_reason else self.studies[id(experiment)].build_final_experiment()
            for experiment in self.experiments
        ]
        table = pd.DataFrame([row for study in studies for row in study.generate_rows()])
        total_count = self.trial_count * len(studies)
        unfinished_count = total_count - sum(run_search.status != UNFINISHED for _, run_search in results)
        notes = [f"{unfinished_count} of the {total_count} trials are unfinished, so the best settings may change."] * (
            unfinished_count > 0
        )
        return SearchResult(best_experiments, results, table, notes)


def _split_into_rounds(trial_count: int) -> Iterator[range]:
    """Yield the trial numbers of each parallel round. Later rounds are larger, so that they can occupy a cluster."""
    start, round_size = 0, FIRST_ROUND_SIZE
    while start < trial_count:
        yield range(start, min(start + round_size, trial_count))
        start += round_size
        round_size = max(_MIN_ROUND_SIZE, start // 4)


@contextlib.contextmanager
def _silence_optuna() -> Iterator[None]:
    """Suppress Optuna's log messages and experimental warnings in the block."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def _find_search_space(experiment: ExperimentConfig) -> str:
    """Return the Zoo name of the search space of the algorithm or of its nearest base class."""
    if issubclass(experiment.algo_class, PolicyGradient):
        return "ac"  # sb3_pg's algorithms share one converter, and sample the options that a model declares.
    names = [
        name for parent in experiment.algo_class.__mro__ for name, zoo_class in ALGOS.items() if zoo_class is parent
    ]
    names += ["ppo"] if experiment.algo == "maskableppo" else []
    for name in names:
        if name in HYPERPARAMS_SAMPLER:
            return name
    raise ValueError(f"Cannot tune {experiment.name!r}: the RL Zoo has no search space for it. Use sweep instead.")


class _ExperimentStudy:
    """The Optuna study of one algorithm on one environment."""

    def __init__(self, experiment: ExperimentConfig) -> None:
        self.experiment, self.search_space = experiment, _find_search_space(experiment)
        self.model: Any = dry_run_experiment(experiment)[0]
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=FIRST_ROUND_SIZE - 1, seed=0, multivariate=True, constant_liar=True
        )
        self.study = optuna.create_study(sampler=sampler, direction="maximize")
        self.results: list[tuple[TrainingJob, RunResult]] = []

    def create_trial(self, trial_number: int) -> tuple[optuna.Trial | None, ExperimentConfig]:
        """Return trial ``trial_number`` and its experiment. Trial 0 has the initial hyperparameters, as a baseline."""
        trial = self.study.ask() if trial_number else None
        experiment = replace(
            self.experiment,
            hyperparams=self._sample_hyperparams(trial) if trial else self.experiment.hyperparams,
            directory=Path("trials", make_slug(self.experiment.name), str(trial_number)),
            first_seed=SEARCH_SEED_OFFSET + SEED_SPACING * trial_number,
        )
        experiment.fingerprint = compute_experiment_fingerprint(experiment)
        return trial, experiment

    def _sample_hyperparams(self, trial: optuna.Trial) -> dict[str, Any]:
        """Sample a Zoo entry for ``trial``."""
        model, overrides = self.model, self.experiment.overrides
        if isinstance(model, PolicyGradient):
            search.sample_hyperparameters(model, trial)
        else:
            uses_her = getattr(model, "replay_buffer_class", None) is HerReplayBuffer
            context = {"using_her_replay_buffer": uses_her, "her_kwargs": {}}
            HYPERPARAMS_SAMPLER[self.search_space](trial, int(np.prod(model.action_space.shape)), model.n_envs, context)
        entry = apply_trial_params(self.search_space, self.experiment.hyperparams, trial.params)
        # Preserve the variant's overrides, so that tuning does not undo an ablation.
        for key in overrides.keys() & self.experiment.hyperparams.keys():
            override = self.experiment.hyperparams[key]
            entry[key] = (
                {**entry[key], **override} if isinstance(override, dict) and isinstance(entry[key], dict) else override
            )
        return entry

    def record_result(self, trial: optuna.Trial | None, job: TrainingJob, run_search: RunResult) -> None:
        """Report ``run`` to Optuna, which ranks a pruned trial among the worst and ignores the state ``FAIL``."""
        self.results.append((job, run_search))
        if trial and run_search.status == FINISHED:
            self.study.tell(trial, run_search.scores[-1])
        elif trial:
            self.study.tell(trial, state=TrialState.PRUNED if run_search.status == FAILED else TrialState.FAIL)

    def find_best_trial(self) -> int:
        """Return the number of the trial with the highest final score. Break ties by the mean score."""
        runs = {
            trial_number: run_search
            for trial_number, (_, run_search) in enumerate(self.results)
            if run_search.status == FINISHED
        }
        return max(
            runs,
            key=lambda trial_number: (runs[trial_number].scores[-1], np.mean(runs[trial_number].scores)),
            default=0,
        )

    def build_final_experiment(self) -> ExperimentConfig:
        """Convert the best trial to an experiment that runs on the final seeds."""
        best_number, completed_count = (
            self.find_best_trial(),
            sum(run_search.status != UNFINISHED for _, run_search in self.results),
        )
        description = f"trial {best_number}" if best_number else "trial 0, which changes nothing"
        best_experiment = replace(
            self.experiment,
            hyperparams=self.results[best_number][0].experiment.hyperparams,
            source_label=f"best of {completed_count}",
            origin=f"{self.experiment.origin}; then the best of {completed_count} trials, which was {description}",
        )
        best_experiment.fingerprint = compute_experiment_fingerprint(best_experiment)
        return best_experiment

    def generate_rows(self) -> Iterator[dict[str, Any]]:
        """Yield one row per trial, with a column for each hyperparameter that varies between trials."""
        entries, best_number = (
            [convert_to_builtin(job.experiment.hyperparams) for job, _ in self.results],
            self.find_best_trial(),
        )
        keys = dict.fromkeys(key for entry in entries for key in entry if entry[key] != entries[0].get(key))
        for trial_number, ((job, run_search), entry) in enumerate(zip(self.results, entries, strict=True)):
            row = {
                "env": self.experiment.env_config.name,
                "algo": self.experiment.name,
                "trial": trial_number,
                "seed": job.seed,
            }
            row |= {"status": run_search.status, "reason": run_search.reason, "best": trial_number == best_number}
            row["score"] = run_search.scores[-1] if run_search.status == FINISHED else np.nan
            yield row | {key: entry[key] for key in keys if key in entry}
