"""Print the suite's saved results as Markdown tables."""

from statistics import mean, median

from common import ResultStore, Row, filter_rows, format_number, print_table
from suite_tasks import (
    CLASSIC_CASES,
    COMPILED_TASKS,
    GYMNASIUM_SCORE_RANGES,
    HELD_OUT_TASKS,
    TARGET_RETURNS,
    UNTUNED_TIMESTEPS,
    get_score_range,
    normalize_score,
)

ALGORITHM_NAMES = ("REINFORCE", "ActorCritic", "DPG", "NPG")
BASELINES = ("PPO", "PPO+VecNormalize")
#: The normalized score at which a compiled task counts as solved.
SOLVED_THRESHOLD = 0.8


def print_gymnasium_table(rows: list[Row], times: ResultStore) -> None:
    table_rows = []
    for algo in (*ALGORITHM_NAMES, *BASELINES):
        runs = {
            task: task_rows
            for task in GYMNASIUM_SCORE_RANGES
            if (task_rows := filter_rows(rows, part="seven", algo=algo, task=task))
        }
        if not runs:
            continue
        scores = {task: [row["score"] for row in task_rows] for task, task_rows in runs.items()}
        cells = [format_median_and_worst(scores[task]) if task in scores else "-" for task in GYMNASIUM_SCORE_RANGES]
        mean_of_medians, mean_of_minima = (
            mean(normalize_score(task, aggregate(scores[task])) for task in scores) for aggregate in (median, min)
        )
        table_rows.append(
            [algo, *cells, f"{mean_of_medians:.2f}", f"{mean_of_minima:.2f}", format_relative_time(algo, runs, times)]
        )
    header = [task.rpartition("-")[0] for task in GYMNASIUM_SCORE_RANGES]
    print_table(["", *header, "Mean normalized score", "Of the worst seeds", "Time relative to PPO"], table_rows)


def format_median_and_worst(scores: list[float]) -> str:
    return format_number(median(scores)) + (f" ({format_number(min(scores))})" if len(scores) > 1 else "")


def format_relative_time(algo: str, runs: dict[str, list[Row]], times: ResultStore) -> str:
    """Format the algorithm's total time on its tasks, divided by PPO's time for 300,000 timesteps of each."""
    step_rates = {(row["algo"], row["task"]): row["rate"] for row in times.select_rows()}
    if not all((algo, task) in step_rates for task in runs):
        return "-"
    total_seconds = sum(task_rows[0]["steps"] / step_rates[algo, task] for task, task_rows in runs.items())
    return f"{total_seconds / sum(300_000 / step_rates['PPO', task] for task in runs):.2f}"


def format_normalized_scores(rows: list[Row]) -> str:
    """Format the median normalized score of ``rows``, and the number of seeds that solved the task."""
    if not rows:
        return "-"
    scores = [normalize_score(row["task"], row["score"]) for row in rows]
    return f"{median(scores):.2f} ({sum(score >= SOLVED_THRESHOLD for score in scores)}/{len(scores)})"


def print_compiled_table(rows: list[Row], part: str, tasks: list[str]) -> None:
    columns = [(algo, policy) for policy in ("mlp", "linear") for algo in ALGORITHM_NAMES]
    table_rows = [
        [
            task,
            *(
                format_normalized_scores(filter_rows(rows, part=part, task=task, algo=algo, policy=policy))
                for algo, policy in columns
            ),
        ]
        for task in tasks
    ]
    print_table([part, *(f"{algo}, {policy}" for algo, policy in columns)], table_rows)


def print_classic_table(rows: list[Row]) -> None:
    table_rows = []
    for algo, policy, task, steps in CLASSIC_CASES:
        if scores := [row["score"] for row in filter_rows(rows, part="classic", algo=algo, policy=policy, task=task)]:
            solved_cell = f"{sum(score >= TARGET_RETURNS[task] for score in scores)}/{len(scores)}"
            table_rows.append(
                [
                    f"{algo}, {policy}, {task}",
                    f"{steps:,}",
                    format_median_and_worst(scores),
                    TARGET_RETURNS[task],
                    solved_cell,
                ]
            )
    print_table(["Case", "Steps", "Score", "Target", "Seeds on target"], table_rows)


def print_untuned_table(rows: list[Row]) -> None:
    def format_cell(task: str, algo: str) -> str:
        task_rows = filter_rows(rows, part="untuned", algo=algo, task=task)
        return (
            f"{format_number(task_rows[0]['untrained'])} → {format_number(task_rows[0]['score'])}" if task_rows else "-"
        )

    print_table(
        ["Task", *ALGORITHM_NAMES, "PPO"],
        [[task, *(format_cell(task, algo) for algo in (*ALGORITHM_NAMES, "PPO"))] for task in UNTUNED_TIMESTEPS],
    )


def print_all_tables(results: ResultStore, times: ResultStore) -> None:
    rows = results.select_rows()
    print_gymnasium_table(rows, times)
    print_table(
        ["Task", "Best constant action", "Reference controller"],
        [[task, *get_score_range(task)] for task in COMPILED_TASKS],
    )
    print_compiled_table(rows, "compiled", [task for task in COMPILED_TASKS if task not in HELD_OUT_TASKS])
    print_compiled_table(rows, "aside", list(HELD_OUT_TASKS))
    print_compiled_table(rows, "long", list(COMPILED_TASKS))
    print_classic_table(rows)
    print_untuned_table(rows)
    warning_rows = [row for row in rows if row.get("warned")]
    print_table(
        ["Run with a warning", "Score", "Warning"],
        [[format_run_name(row), row["score"], row["warned"][0]] for row in warning_rows],
    )


def format_run_name(row: Row) -> str:
    return " ".join(str(row[field]) for field in ("part", "algo", "policy", "task", "seed"))
