"""
Measure the training time until the deterministic policy reaches a task's target return.

    python benchmarks/time_to_target.py run [--algo ...] [--env ...] [--redo]    train sb3_pg and the baselines
    python benchmarks/time_to_target.py time [--algo ...] [--env ...] [--redo]   time the median runs again
    python benchmarks/time_to_target.py table                                    print the saved times

The target must be reached on 20 evaluation seeds and confirmed on 20 others. Evaluations are not timed. They occur at
500 timesteps, whenever the timestep count has grown by 25%, and at the end. A run ends at its entry's ``n_timesteps``
or after 600 s. An unsolved run counts as 600 s for sb3_pg, and as its duration for a baseline. Saved runs are skipped.

Runs are deterministic given their seed, so ``run`` may share the machine. The table's times come from ``time``, which
needs an idle machine. It repeats each algorithm's median run, and checks that the final score is unchanged.
"""

import argparse
from collections.abc import Iterator
from statistics import geometric_mean, median

from common import (
    TARGET_RETURNS,
    TIME_LIMIT,
    ZOO_NAMES,
    ResultStore,
    Row,
    format_number,
    format_ratio,
    limit_to_one_thread,
    print_table,
)

# sb3_pg's algorithm for each task, selected before the benchmark ran.
SPEED_ALGORITHMS = {
    "CartPole-v1": "reinforce",
    "Acrobot-v1": "ac",
    "MountainCar-v0": "ac",
    "MountainCarContinuous-v0": "ac",
    "Pendulum-v1": "dpg",
    "LunarLander-v3": "npg",
    "LunarLanderContinuous-v3": "dpg",
    "Swimmer-v4": "npg",
    "Hopper-v4": "npg",
}
SPEED_ALGORITHMS_WITHOUT_NPG = {
    env_id: "reinforce" if algo == "npg" else algo for env_id, algo in SPEED_ALGORITHMS.items()
}
# PPO runs on every task. These are the other baselines that were found to be faster on a task.
EXTRA_BASELINES = {
    "CartPole-v1": ["ars"],
    "Acrobot-v1": ["a2c"],
    "LunarLanderContinuous-v3": ["trpo"],
    "Swimmer-v4": ["ars"],
    "Hopper-v4": ["trpo"],
}
CLASSIC_TASKS = list(SPEED_ALGORITHMS)[:5]
ALL_SEEDS = list(range(200, 210))
SEEDS = ALL_SEEDS[:5]
REDUCED_SEEDS = SEEDS[:3]

RUNS = ResultStore("time_to_target", ["algo", "env", "seed"])
TIMINGS = ResultStore("time_to_target_timings", ["algo", "env", "seed", "steps"])


def list_baselines(env_id: str) -> list[str]:
    return ["ppo", *EXTRA_BASELINES.get(env_id, [])]


def list_sb3_pg_algorithms(env_id: str) -> list[str]:
    return list(dict.fromkeys([SPEED_ALGORITHMS[env_id], SPEED_ALGORITHMS_WITHOUT_NPG[env_id]]))


def select_seeds(algo: str, env_id: str) -> list[int]:
    """
    Return the seeds to run. sb3_pg uses ten on a classic control task and five otherwise.

    A baseline uses five; three if their median CPU time exceeds 60 s; or two if both reach ``TIME_LIMIT``, which
    determines the median of three.
    """
    if algo in ZOO_NAMES:
        return ALL_SEEDS if env_id in CLASSIC_TASKS else SEEDS
    runs = RUNS.select_rows(algo=algo, env=env_id)
    if sum(run["seconds"] >= TIME_LIMIT for run in runs if run["seed"] in SEEDS[:2]) == 2:
        return SEEDS[:2]
    cpu_seconds = [run["cpu_seconds"] for run in runs if run["seed"] in REDUCED_SEEDS]
    return REDUCED_SEEDS if len(cpu_seconds) == len(REDUCED_SEEDS) and median(cpu_seconds) > 60 else SEEDS


def select_cases(args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    for env_id in args.env or SPEED_ALGORITHMS:
        for algo in args.algo or list_sb3_pg_algorithms(env_id) + ([] if args.no_baselines else list_baselines(env_id)):
            yield algo, env_id


def train_cases(args: argparse.Namespace) -> None:
    from training_runs import train_to_target, warm_up_algorithm

    for algo, env_id in select_cases(args):
        if args.redo:
            for results in (RUNS, TIMINGS):
                results.delete_rows(algo=algo, env=env_id)
        for seed in ALL_SEEDS:
            if seed in select_seeds(algo, env_id) and not RUNS.select_rows(algo=algo, env=env_id, seed=seed):
                warm_up_algorithm(algo, env_id)
                RUNS.add_row(train_to_target(algo, env_id, seed))


def time_median_runs(args: argparse.Namespace) -> None:
    from training_runs import repeat_run, warm_up_algorithm

    for algo, env_id in select_cases(args):
        if args.redo:
            TIMINGS.delete_rows(algo=algo, env=env_id)
        run = find_median_run(algo, env_id)
        if run and get_scored_seconds(run) < TIME_LIMIT and not load_timings(run):
            warm_up_algorithm(algo, env_id)
            timings = [repeat_run(run) for _ in range(3 if run["cpu_seconds"] < 4 else 1)]
            TIMINGS.add_row(timings[0] | {"seconds": median(timing["seconds"] for timing in timings)})


def get_scored_seconds(run: Row) -> float:
    """Return the run's time. An unsolved run counts as ``TIME_LIMIT`` for sb3_pg, and as its duration otherwise."""
    return min(run["seconds"], TIME_LIMIT) if run["solved"] or run["algo"] not in ZOO_NAMES else TIME_LIMIT


def load_sorted_runs(algo: str, env_id: str) -> list[Row]:
    """Return the algorithm's runs sorted by timesteps to the target, or an empty list if a seed is missing."""
    seeds = select_seeds(algo, env_id)
    rows = [row for row in RUNS.select_rows(algo=algo, env=env_id) if row["seed"] in seeds]
    return (
        sorted(rows, key=lambda run: (get_scored_seconds(run) == TIME_LIMIT, run["steps"]))
        if len(rows) == len(seeds)
        else []
    )


def find_median_run(algo: str, env_id: str) -> Row | None:
    """Return the median run, which is the slower of the middle two for an even count, or None if a seed is missing."""
    runs = load_sorted_runs(algo, env_id)
    return runs[len(runs) // 2] if runs else None


def load_timings(run: Row) -> list[Row]:
    return TIMINGS.select_rows(**{key: run[key] for key in ("algo", "env", "seed", "steps")})


def summarize_runs(algo: str, env_id: str) -> Row | None:
    """Return the algorithm's median ``seconds`` and its table ``cell``, or None if a seed is missing."""
    run, runs = find_median_run(algo, env_id), load_sorted_runs(algo, env_id)
    if run is None:
        return None
    seconds = load_timings(run)[0]["seconds"] if load_timings(run) else get_scored_seconds(run)
    suffix = "" if load_timings(run) or seconds == TIME_LIMIT else "*"
    solved_count = sum(row["solved"] for row in runs)
    return {"seconds": seconds, "cell": f"{algo} {format_number(seconds)}{suffix} ({solved_count}/{len(runs)})"}


def print_results() -> None:
    table_rows = []
    speedups: list[list[float]] = [[], [], []]
    for env_id, target in TARGET_RETURNS.items():
        selected, without_npg, ppo = (
            summarize_runs(algo, env_id)
            for algo in (SPEED_ALGORITHMS[env_id], SPEED_ALGORITHMS_WITHOUT_NPG[env_id], "ppo")
        )
        baselines = [summarize_runs(algo, env_id) for algo in list_baselines(env_id)]
        fastest = min(baselines, key=lambda baseline: baseline["seconds"]) if all(baselines) else None
        cells = [
            env_id,
            target,
            *(result["cell"] if result else "-" for result in (selected, without_npg, fastest, ppo)),
        ]
        for ratios, (candidate, baseline) in zip(
            speedups, [(selected, fastest), (selected, ppo), (without_npg, ppo)], strict=True
        ):
            if candidate and baseline:
                ratios.append(baseline["seconds"] / candidate["seconds"])
            cells.append(format_ratio(baseline["seconds"], candidate["seconds"]) if candidate and baseline else "-")
        table_rows.append(cells)
    header = ["Task", "Target", "sb3_pg", "Without NPG", "Fastest baseline", "PPO"]
    print_table([*header, "Speedup over the fastest", "Over PPO", "Over PPO, without NPG"], table_rows)
    print("\nMedian training seconds (seeds solved/seeds run). * marks a run that was not timed on an idle machine.")

    summary = [
        [f"Geometric mean of the speedup over {name}", f"{format_number(geometric_mean(ratios))}×", len(ratios)]
        for name, ratios in zip(("the fastest baseline", "PPO", "PPO, without NPG"), speedups, strict=True)
        if ratios
    ]
    summary.append(["Tasks on which sb3_pg is fastest", sum(ratio > 1 for ratio in speedups[0]), len(speedups[0])])
    print_table(["", "Measured", "Tasks run"], summary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["run", "time", "table"])
    parser.add_argument("--algo", nargs="+", help="Zoo names (default: sb3_pg's selected algorithms and the baselines)")
    parser.add_argument("--env", nargs="+", help="environment ids (default: all nine)")
    parser.add_argument("--no-baselines", action="store_true", help="run only sb3_pg's algorithms")
    parser.add_argument("--redo", action="store_true", help="replace the saved results of the selected cases")
    args = parser.parse_args()
    if args.mode == "run" and args.redo and not (args.algo or args.no_baselines):
        parser.error("--redo requires --algo or --no-baselines, to protect the baselines' saved results")
    if args.mode != "table":
        limit_to_one_thread()
        {"run": train_cases, "time": time_median_runs}[args.mode](args)
    print_results()


if __name__ == "__main__":
    main()
