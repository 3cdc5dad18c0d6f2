"""Generate the caveats that accompany the tables."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd

from sb3_pg.compare.names import convert_to_builtin, join_with_and
from sb3_pg.compare.records import FINISHED, ExperimentConfig, JobResults, RunResult, normalize_warning
from sb3_pg.compare.reporting import stats


def collect_notes(summary: pd.DataFrame, experiments: list[ExperimentConfig], runs: list[RunResult]) -> list[str]:
    """Return the notes on runs, scaling and ``env_kwargs`` for the top of the report."""
    return [*_describe_runs(summary, runs), *_describe_scaling(experiments), *_describe_env_kwargs(experiments)]


def describe_warnings(results: JobResults) -> Iterator[str]:
    """Yield one note per kind of warning, algorithm and environment."""
    run_counts = Counter((job.experiment.name, job.experiment.env_config.name) for job, _ in results)
    messages_by_kind: dict[tuple[str, str, str], list[str]] = {}
    for job, run in results:
        for message in run.warnings:
            messages_by_kind.setdefault(
                (job.experiment.name, job.experiment.env_config.name, normalize_warning(message)), []
            ).append(message)
    for (algo, env, _), messages in messages_by_kind.items():
        yield f"{len(messages)} of the {run_counts[algo, env]} runs of {algo} on {env} warned: {messages[0]}"


def _describe_runs(summary: pd.DataFrame, runs: list[RunResult]) -> Iterator[str]:
    """Yield notes on small samples, incomplete runs, truncated episodes and unreliable timings."""
    sample_sizes = (summary.finished + summary.failed)[summary.finished > 0]
    min_sample_size = min(sample_sizes, default=stats.RECOMMENDED_RUNS)
    if min_sample_size < stats.MIN_INTERVAL_RUNS:
        yield (
            f"Too few seeds ({min_sample_size}): with fewer than {stats.MIN_INTERVAL_RUNS} there are no intervals, "
            "and the order of "
            f"the algorithms may be due to chance. Use {stats.RECOMMENDED_RUNS} or more."
        )
    elif min_sample_size < stats.RECOMMENDED_RUNS:
        yield (
            f"Too few seeds ({min_sample_size}): the intervals are approximate, and may contain the true value less "
            "than 95% of the time. "
            f"Use {stats.RECOMMENDED_RUNS} or more."
        )
    if failed_count := summary.failed.sum():
        yield (
            f"{failed_count} of {len(runs)} runs failed. From its failure on, such a run counts with the lowest score "
            "that any evaluation had on its environment."
        )
    if unfinished_count := summary.unfinished.sum():
        yield (
            f"{unfinished_count} of {len(runs)} runs are unfinished and have no score. Run the comparison again to "
            "resume."
        )
    if truncated_count := sum(run.cut_episodes for run in runs):
        yield f"{truncated_count} episodes of the final evaluations were truncated at the evaluation's step limit."
    cpu_fractions = [run.cpu_share for run in runs if run.status == FINISHED]
    if cpu_fractions and np.median(cpu_fractions) < 0.85:
        yield (
            f"The median run had only {np.median(cpu_fractions):.0%} of a core, because the machine was busy or the "
            "environment waits. Seconds include that wait."
        )
    if len({run.platform["Processor"] for run in runs if run.platform}) > 1:
        yield "The runs were executed on different processors, so their seconds are not comparable."


def _describe_scaling(experiments: list[ExperimentConfig]) -> Iterator[str]:
    """Yield notes on the scaling that was added to untuned algorithms."""
    groups: dict[tuple[str, str], list[str]] = {}
    for experiment in experiments:
        if experiment.scaled_quantities and not experiment.skip_reason:
            groups.setdefault((experiment.env_config.name, join_with_and(experiment.scaled_quantities)), []).append(
                experiment.name
            )
    for (env, quantities), names in groups.items():
        yield (
            f"On {env}, the {quantities} were scaled for {join_with_and(names)}, which had no entry for that "
            "environment. "
            "sb3_pg's own algorithms have that scaling built in."
        )


def _describe_env_kwargs(experiments: list[ExperimentConfig]) -> Iterator[str]:
    """Yield a note for each environment on which the algorithms have different ``env_kwargs``."""
    groups: dict[str, dict[str, list[str]]] = {}
    for experiment in (experiment for experiment in experiments if not experiment.skip_reason):
        env_kwargs = dict(sorted(convert_to_builtin(experiment.hyperparams.get("env_kwargs") or {}).items()))
        groups.setdefault(experiment.env_config.name, {}).setdefault(str(env_kwargs or "none"), []).append(
            experiment.name
        )
    for env, group in groups.items():
        if len(group) > 1:
            details = "; ".join(f"{join_with_and(names)} had {env_kwargs}" for env_kwargs, names in group.items())
            yield f"On {env}, the algorithms did not have the same env_kwargs, so their tasks may differ: {details}."
