"""
Compare sb3_pg's times from time_to_target.py with RLtools' SAC, TD3 and PPO on the same Gymnasium environments.

RLtools needs a C++ compiler and its own virtual environment, without torch.

    python -m venv build/rltools && build/rltools/bin/pip install rltools mkl mkl-include "gymnasium[box2d,mujoco]"
    python benchmarks/time_to_target_rltools.py --rltools build/rltools/bin/python    run all cases
    python benchmarks/time_to_target_rltools.py --table                               print the saved results

The targets, seeds and evaluations are those of time_to_target.py. RLtools uses its default hyperparameters. Its time is
CPU time and excludes compilation. A run that reaches its task's time limit gives a lower bound.
"""

from common import TARGET_RETURNS, ResultStore, Row, create_argument_parser, format_number, format_ratio, print_table
from time_to_target import REDUCED_SEEDS, SPEED_ALGORITHMS, summarize_runs
from time_to_target_compiled import run_script

#: The training time after which a run ends, in seconds.
TIME_LIMITS = {"Pendulum-v1": 5, "LunarLanderContinuous-v3": 15, "Hopper-v4": 40}
ALGORITHMS = ("sac", "td3", "ppo")
RESULTS = ResultStore("time_to_target_rltools", ["env", "algo", "seed"])


def time_training(python: str, env_id: str, algo: str) -> None:
    """Run three seeds, or two if both reach the time limit, which determines the median."""
    RESULTS.delete_rows(env=env_id, algo=algo)
    for seed in REDUCED_SEEDS:
        if sum(not run["solved"] for run in RESULTS.select_rows(env=env_id, algo=algo)) < 2:
            (row,) = run_script(python, "rltools_gymnasium_runner.py", [algo, env_id, TIME_LIMITS[env_id], seed])
            RESULTS.add_row({"env": env_id, "algo": algo, **row}, include_versions=False)


def find_median_run(runs: list[Row]) -> Row:
    """Return the median of ``runs``. Of two runs that reached the time limit, return the shorter."""
    return sorted(runs, key=lambda run: (not run["solved"], run["cpu_seconds"]))[(len(runs) - 1) // 2]


def get_bound_prefix(run: Row) -> str:
    return "" if run["solved"] else "over "


def format_cell(runs: list[Row]) -> str:
    run = find_median_run(runs)
    solved_count = sum(row["solved"] for row in runs)
    return f"{get_bound_prefix(run)}{format_number(run['cpu_seconds'])} ({solved_count}/{len(runs)})"


def print_results() -> None:
    table_rows = []
    for env_id in TIME_LIMITS:
        sb3_pg_result, rltools_runs = (
            summarize_runs(SPEED_ALGORITHMS[env_id], env_id),
            [RESULTS.select_rows(env=env_id, algo=algo) for algo in ALGORITHMS],
        )
        if sb3_pg_result and all(rltools_runs):
            fastest_run = min(map(find_median_run, rltools_runs), key=lambda run: run["cpu_seconds"])
            ratio = get_bound_prefix(fastest_run) + format_ratio(fastest_run["cpu_seconds"], sb3_pg_result["seconds"])
            table_rows.append(
                [env_id, TARGET_RETURNS[env_id], sb3_pg_result["cell"], *map(format_cell, rltools_runs), ratio]
            )
    print_table(["Task", "Target", "sb3_pg", *map(str.upper, ALGORITHMS), "Speedup over the fastest"], table_rows)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--rltools", metavar="PYTHON", help="the interpreter that has RLtools")
    args = parser.parse_args()
    if not (args.table or args.rltools):
        parser.error("either --rltools PYTHON or --table is required")
    for env_id in [] if args.table else TIME_LIMITS:
        for algo in ALGORITHMS:
            if args.filter.search(f"{env_id} {algo}"):
                time_training(args.rltools, env_id, algo)
    print_results()


if __name__ == "__main__":
    main()
