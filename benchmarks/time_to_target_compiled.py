"""
Time to target on compiled environments: sb3_pg's compiled ports, rejax on gymnax, and RLtools' C++ pendulum.

Each library needs its own virtual environment. RLtools also needs a C++ compiler, and conflicts with torch.

    python -m venv build/rejax && build/rejax/bin/pip install rejax gymnax==0.0.9
    python -m venv build/rltools && build/rltools/bin/pip install rltools mkl mkl-include gymnasium

Then, on an idle Linux machine:

    pythons="--rejax build/rejax/bin/python --rltools build/rltools/bin/python"
    python benchmarks/time_to_target_compiled.py $pythons              run all cases, or those that match a pattern
    python benchmarks/time_to_target_compiled.py $pythons --compile    time compilation with empty caches
    python benchmarks/time_to_target_compiled.py --table               print the saved results

The targets and seeds are those of time_to_target.py. Each seed is trained once with evaluations, to find the number of
timesteps that it needs, and then timed over those timesteps without evaluations. Each case runs in its own process on
one core. benchmarks/runners contains the protocol and one script for each library.
"""

import json
import os
import subprocess
import sys
import tempfile
from statistics import median
from typing import Any

from common import (
    ROOT,
    TARGET_RETURNS,
    TIME_LIMIT,
    ResultStore,
    Row,
    create_argument_parser,
    format_number,
    print_table,
)
from runners.protocol import RESULT_PREFIX
from time_to_target import SEEDS, SPEED_ALGORITHMS

# environment -> library -> algorithms. The ratios are relative to sb3_pg's algorithm in SPEED_ALGORITHMS.
ALGORITHMS = {
    "CartPole-v1": {"sb3_pg": ["reinforce", "ac", "npg"], "rejax": ["ppo", "ppo_tuned"]},
    "Pendulum-v1": {
        "sb3_pg": ["dpg", "reinforce", "ac", "npg"],
        "rejax": ["ppo", "ppo_tuned"],
        "rltools": ["ppo", "sac", "td3", "sac_tuned", "td3_tuned"],
    },
}
CASES = [
    (env_id, library, algo)
    for env_id, libraries in ALGORITHMS.items()
    for library, algos in libraries.items()
    for algo in algos
]


#: A row is one seed's run, or has ``"seed": null`` and gives the compile time with an empty or a full cache.
RESULTS = ResultStore("time_to_target_compiled", ["env", "library", "algo", "seed", "cached"])


def run_script(python: str, script: str, arguments: list[Any], **environment_variables: str) -> list[Row]:
    """Run ``script`` from benchmarks/runners in a single-threaded process, and return the rows that it reports."""
    benchmark_directory = ROOT / "benchmarks"
    environment_variables |= {
        "PYTHONPATH": f"{ROOT}:{benchmark_directory}",
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
    }
    command = [python, str(benchmark_directory / "runners" / script), *map(str, arguments)]
    process = subprocess.run(command, env=os.environ | environment_variables, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{process.stdout}\n{process.stderr}")
    return [
        json.loads(line.removeprefix(RESULT_PREFIX))
        for line in process.stdout.splitlines()
        if line.startswith(RESULT_PREFIX)
    ]


def run_case(
    python: str, env_id: str, library: str, algo: str, seeds: list[int], **environment_variables: str
) -> list[Row]:
    """Run one case, and return a row with the compile time followed by one row for each of ``seeds``."""
    return run_script(python, f"{library}_runner.py", [algo, env_id, *seeds], **environment_variables)


def time_training(python: str, env_id: str, library: str, algo: str) -> None:
    for row in run_case(python, env_id, library, algo, SEEDS)[1:]:
        RESULTS.add_row(
            {"env": env_id, "library": library, "algo": algo, **row, "cached": True}, include_versions=False
        )


def time_compilation(python: str, env_id: str, library: str, algo: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        # RLtools caches its builds in TMPDIR.
        caches = {"NUMBA_CACHE_DIR": directory, "JAX_COMPILATION_CACHE_DIR": directory, "TMPDIR": directory}
        for cached in (False, True):
            (row,) = run_case(python, env_id, library, algo, [], **caches)
            row = {"env": env_id, "library": library, "algo": algo, "seed": None, **row, "cached": cached}
            RESULTS.add_row(row, include_versions=False)


def get_scored_seconds(run: Row) -> float:
    """Return the run's time. An unsolved run counts as ``TIME_LIMIT`` for sb3_pg, and as its duration otherwise."""
    return run["seconds"] if run["solved"] or run["library"] != "sb3_pg" else TIME_LIMIT


def print_training_times() -> None:
    def select_runs(env_id: str, library: str, algo: str) -> list[Row]:
        return [row for row in RESULTS.select_rows(env=env_id, library=library, algo=algo) if row["seed"] in SEEDS]

    table_rows = []
    for env_id, library, algo in CASES:
        runs, reference_runs = (
            select_runs(env_id, library, algo),
            select_runs(env_id, "sb3_pg", SPEED_ALGORITHMS[env_id]),
        )
        if not runs:
            continue
        seconds = [get_scored_seconds(run) for run in runs]
        ratio = (
            f"{format_number(median(seconds) / median(map(get_scored_seconds, reference_runs)))}×"
            if reference_runs and library != "sb3_pg"
            else "-"
        )
        name = f"{library} {algo}" + (
            " (reference)" if library == "sb3_pg" and algo == SPEED_ALGORITHMS[env_id] else ""
        )
        solved_cell = f"{sum(run['solved'] for run in runs)}/{len(runs)}"
        steps_cell = f"{median(run['steps'] for run in runs):,.0f}"
        table_rows.append(
            [env_id, TARGET_RETURNS[env_id], name, median(seconds), max(seconds), solved_cell, steps_cell, ratio]
        )
    header = ["Task", "Target", "Algorithm", "Median, s", "Worst seed, s", "Solved", "Median steps"]
    print_table([*header, "Ratio to the reference"], table_rows)


def print_compile_times() -> None:
    table_rows = []
    for env_id, library, algo in CASES:
        if rows := RESULTS.select_rows(env=env_id, library=library, algo=algo, seed=None):
            seconds = {row["cached"]: row["compile_seconds"] for row in rows}
            table_rows.append([env_id, f"{library} {algo}", seconds.get(False, "-"), seconds.get(True, "-")])
    print_table(["Task", "Algorithm", "Compilation, first process, s", "Later processes, s"], table_rows)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--rejax", metavar="PYTHON", help="the interpreter that has rejax")
    parser.add_argument("--rltools", metavar="PYTHON", help="the interpreter that has RLtools")
    parser.add_argument("--compile", action="store_true", help="time compilation instead of training")
    args = parser.parse_args()
    pythons = {"sb3_pg": sys.executable, "rejax": args.rejax, "rltools": args.rltools}
    selected_cases = [] if args.table else [case for case in CASES if args.filter.search(" ".join(case))]
    for _, library, _ in selected_cases:
        if not pythons[library]:
            parser.error(f"--{library} PYTHON is required, unless the filter excludes {library}")
    for env_id, library, algo in selected_cases:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # The subprocess inherits the affinity.
        if not args.compile:
            time_training(pythons[library], env_id, library, algo)
        elif library != "sb3_pg":  # startup.py measures sb3_pg.
            time_compilation(pythons[library], env_id, library, algo)
    print_training_times()
    print_compile_times()


if __name__ == "__main__":
    main()
