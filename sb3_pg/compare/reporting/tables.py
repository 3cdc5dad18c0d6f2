"""Build the runs, summary, pairwise and curves tables from run results."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations, product
from typing import Any

import numpy as np
import pandas as pd

from sb3_pg.compare.names import convert_to_builtin
from sb3_pg.compare.records import (
    CONTROLLER,
    FAILED,
    FINISHED,
    SKIPPED,
    UNFINISHED,
    ControllerResult,
    ExperimentConfig,
    JobResults,
    RunResult,
    SearchResult,
    TrainingJob,
)
from sb3_pg.compare.reporting import stats
from sb3_pg.compare.reporting.notes import collect_notes

#: The default target, as a fraction of the distance from the untrained score to the best final score
TARGET_FRACTION = 0.9

COLUMNS = {
    "runs": "env algo seed status reason settings score steps seconds target steps_to_target seconds_to_target folder",
    "summary": "env algo settings finished failed unfinished iqm iqm_low iqm_high steps seconds "
    "target target_source reached steps_to_target seconds_to_target skipped origin",
    "pairwise": "env algo other probability low high",
    "curves": "env algo steps seconds iqm iqm_low iqm_high",
}


@dataclass
class ResultTables:
    """The tables of :class:`Comparison`, and the notes that accompany them."""

    runs: pd.DataFrame
    summary: pd.DataFrame
    pairwise: pd.DataFrame
    curves: pd.DataFrame
    notes: list[str]
    #: The mean IQM over the learning curve, for each row of the summary
    curve_means: list[float]


def build_tables(
    experiments: list[ExperimentConfig],
    results: JobResults,
    targets: dict[str, float],
    swept_keys: Sequence[str] = (),
    controller_results: Sequence[ControllerResult] = (),
    include_pairwise: bool = True,
) -> ResultTables:
    """
    Compute the statistics of a comparison. Scores of different environments are never pooled.

    :param swept_keys: The swept hyperparameters, each of which gets a column
    :param include_pairwise: Whether to fill the pairwise table
    """
    results_by_experiment: dict[int, JobResults] = {id(experiment): [] for experiment in experiments}
    for job, run in results:
        results_by_experiment[id(job.experiment)].append((job, run))
    rows: dict[str, list[dict[str, Any]]] = {table: [] for table in COLUMNS}
    for env in dict.fromkeys(experiment.env_config.name for experiment in experiments):
        experiment_results = [
            (experiment, results_by_experiment[id(experiment)])
            for experiment in experiments
            if experiment.env_config.name == env
        ]
        for table, row in _generate_env_rows(
            experiment_results,
            targets.get(env),
            [result for result in controller_results if result.env == env],
            include_pairwise,
        ):
            rows[table].append({"env": env, **row})
    frames = {
        table: pd.DataFrame(rows[table], columns=["env", "algo", *swept_keys, *columns.split()[2:]])
        for table, columns in COLUMNS.items()
    }
    frames["runs"] = frames["runs"].astype({"seed": "Int64", "steps": "Int64"})
    curve_means = [row.get("curve_mean", math.nan) for row in rows["summary"]]
    return ResultTables(
        **frames,
        notes=collect_notes(frames["summary"], experiments, [run for _, run in results]),
        curve_means=curve_means,
    )


def _get_key_columns(experiment: ExperimentConfig) -> dict[str, Any]:
    """Return the algorithm name and swept values that identify the rows of ``experiment``."""
    values = {key: convert_to_builtin(value) for key, value in experiment.sweep_values.items()}
    columns = {key: value if isinstance(value, (str, int, float)) else str(value) for key, value in values.items()}
    return {"algo": experiment.name, **columns}


def _generate_env_rows(
    experiment_results: list[tuple[ExperimentConfig, JobResults]],
    target: float | None,
    controller_results: list[ControllerResult],
    include_pairwise: bool,
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield ``(table name, row)`` for the experiments and controllers of one environment."""
    # Omitting failed runs would favour unstable algorithms, so their missing scores are set to the minimum.
    min_score = min(
        (score for _, results in experiment_results for _, run in results for score in run.scores), default=math.nan
    )
    experiments, scored_runs, scores = [experiment for experiment, _ in experiment_results], {}, {}
    for index, (_, results) in enumerate(experiment_results):
        scored_runs[index] = runs = [run for _, run in results if run.status != UNFINISHED]
        if any(run.status == FINISHED for run in runs):
            point_count = max(len(run.scores) for run in runs)
            scores[index] = np.array([run.scores + [min_score] * (point_count - len(run.scores)) for run in runs])

    target_source = "given"
    if target is None and experiments[0].env_config.reward_threshold is not None:
        target, target_source = experiments[0].env_config.reward_threshold, "the environment's reward threshold"
    elif target is None and scores:
        untrained_score = float(stats.compute_iqm(np.concatenate([matrix[:, 0] for matrix in scores.values()])))
        best_score = max(float(stats.compute_iqm(matrix[:, -1])) for matrix in scores.values())
        if best_score > untrained_score:
            target = untrained_score + TARGET_FRACTION * (best_score - untrained_score)
            target_source = f"{TARGET_FRACTION:.0%} of the way from the untrained score to the best final one"
    if target is None:
        target, target_source = math.nan, ""

    for index, (experiment, results) in enumerate(experiment_results):
        shared_columns: dict[str, Any] = {
            **_get_key_columns(experiment),
            "settings": experiment.settings_label,
            "target": target,
        }
        if experiment.skip_reason:
            yield "runs", {**shared_columns, "status": SKIPPED, "reason": experiment.skip_reason}
        rows = [_build_run_row(job, run, min_score, target) for job, run in results]
        yield from (("runs", {**shared_columns, **row}) for row in rows)

        summary = {
            **shared_columns,
            "target_source": target_source,
            "skipped": experiment.skip_reason,
            "origin": experiment.origin,
        }
        summary |= {status: sum(row["status"] == status for row in rows) for status in (FINISHED, FAILED, UNFINISHED)}
        summary["reached"] = sum(row.get("steps_to_target", math.inf) < math.inf for row in rows)
        if index in scores:
            curve = list(_generate_curve_points(scored_runs[index], scores[index]))
            yield from (("curves", {**_get_key_columns(experiment), **point}) for point in curve)
            summary |= {**curve[-1], "curve_mean": np.mean([point["iqm"] for point in curve])}
            for column in ("steps_to_target", "seconds_to_target"):
                # The lower median is finite when half of the runs reached the target.
                summary[column] = np.quantile([row[column] for row in rows if column in row], 0.5, method="lower")
        yield "summary", summary

    for controller in controller_results:
        shared_columns = {"algo": controller.name, "settings": CONTROLLER, "target": target}
        status = SKIPPED if controller.skip_reason else FINISHED
        yield "runs", {**shared_columns, "status": status, "reason": controller.skip_reason, "score": controller.score}
        shared_columns |= dict.fromkeys((FINISHED, FAILED, UNFINISHED, "reached"), 0) | {"target_source": target_source}
        yield (
            "summary",
            {**shared_columns, "origin": controller.origin, "iqm": controller.score, "skipped": controller.skip_reason},
        )
    if include_pairwise:
        final_scores = [(experiments[index], matrix[:, -1]) for index, matrix in scores.items()]
        scored_controllers = [result for result in controller_results if not result.skip_reason]
        yield from (("pairwise", row) for row in _generate_pairwise_rows(final_scores, scored_controllers))


def _generate_pairwise_rows(
    final_scores: list[tuple[ExperimentConfig, np.ndarray]], controller_results: list[ControllerResult]
) -> Iterator[dict[str, Any]]:
    """Yield the win probability for each ordered pair of algorithms, and between algorithms and controllers."""
    for (experiment, scores), (other, other_scores) in permutations(final_scores, 2):
        probability, low, high = stats.estimate_win_probability(scores, other_scores)
        yield {
            **_get_key_columns(experiment),
            "other": other.name,
            "probability": probability,
            "low": low,
            "high": high,
        }
    for (experiment, scores), controller in product(final_scores, controller_results):
        probability, low, high = stats.estimate_exceedance_probability(scores, controller.score)
        yield {
            **_get_key_columns(experiment),
            "other": controller.name,
            "probability": probability,
            "low": low,
            "high": high,
        }
        yield {
            "algo": controller.name,
            "other": experiment.name,
            "probability": 1 - probability,
            "low": 1 - high,
            "high": 1 - low,
        }


def _build_run_row(job: TrainingJob, run: RunResult, min_score: float, target: float) -> dict[str, Any]:
    """Build a row of the runs table. A failed run scores ``min_score``."""
    row: dict[str, Any] = {"seed": job.seed, "status": run.status, "reason": run.reason}
    if run.status != UNFINISHED:
        row["score"] = run.scores[-1] if run.status == FINISHED else min_score
        row["steps"], row["seconds"] = max(run.steps, default=0), max(run.seconds, default=0.0)
        row["steps_to_target"] = stats.find_time_to_target(target, run.scores, run.steps)
        row["seconds_to_target"] = stats.find_time_to_target(target, run.scores, run.seconds)
        row["folder"] = job.directory.as_posix()
    return row


def _generate_curve_points(runs: list[RunResult], scores: np.ndarray) -> Iterator[dict[str, float]]:
    """
    Yield one point per evaluation, at the median steps and seconds of the finished runs.

    :param scores: Shape ``(n_runs, n_evaluations)``
    """
    finished = [run for run in runs if run.status == FINISHED]
    steps = np.median([run.steps for run in finished], axis=0)
    seconds = np.median([run.seconds for run in finished], axis=0)
    for point in zip(steps, seconds, stats.compute_iqm(scores), *stats.compute_iqm_interval(scores), strict=True):
        yield dict(zip(("steps", "seconds", "iqm", "iqm_low", "iqm_high"), point, strict=True))


def collect_output_tables(tables: ResultTables, search: SearchResult | None) -> dict[str, pd.DataFrame]:
    """Return the tables of :class:`Comparison` by name. After a sweep, ``stage`` is "sweep" or "final"."""
    frames = {name: getattr(tables, name) for name in COLUMNS}
    if search is None:
        return frames
    if not search.grid:
        return frames | {"trials": search.table}
    for name in ("runs", "curves"):
        stages = {"sweep": getattr(search, name), "final": frames[name]}
        nonempty_frames = [frame.assign(stage=stage) for stage, frame in stages.items() if len(frame)]
        frames[name] = (
            pd.concat(nonempty_frames, ignore_index=True) if nonempty_frames else frames[name].assign(stage="final")
        )
    return frames | {"sweep": search.table}


def format_csv(table: pd.DataFrame) -> bytes:
    """Encode ``table`` as CSV. Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""

    def escape_formula(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    return table.astype(object).map(escape_formula).to_csv(index=False, lineterminator="\n").encode()
