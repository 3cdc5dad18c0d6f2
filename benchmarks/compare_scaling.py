"""
Measure how the time of ``sb3-pg compare`` scales. Requires Linux and two idle cores.

    python benchmarks/compare_scaling.py cores    # twenty short runs on one core and on two; about 85 s
    python benchmarks/compare_scaling.py sweep    # 100 seeds of 6 rates, against one run of PPO; about 2 minutes

Each time covers the entire process, including the imports and the report. An untimed comparison runs first to fill
Numba's cache. ``sweep --seeds 1000`` times ten times as many runs.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import time
from math import ceil
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

RUN_SECONDS = 2.0
CALIBRATION_STEPS = 6000
SWEEP_ENV, SWEEP_STEPS, LEARNING_RATES = "sb3_pg/CartPole-v1", 50_000, "3e-4,1e-3,3e-3,1e-2,3e-2,1e-1"
PPO_SCRIPT = f"""
import sb3_pg.envs, stable_baselines3
stable_baselines3.PPO("MlpPolicy", "{SWEEP_ENV}", seed=0, device="cpu").learn({SWEEP_STEPS})
"""


def time_python_process(cores: list[int], *arguments: object) -> float:
    """Run Python with ``arguments`` on the CPU cores ``cores``, and return the wall-clock seconds."""
    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, *map(str, arguments)],
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return time.perf_counter() - start_time


def time_comparison(output_directory: Path, cores: list[int], seed_count: int, step_count: int) -> float:
    """Return the seconds of a comparison of two algorithms. The command detects the number of cores itself."""
    options = f"--algos reinforce ac --envs CartPole-v1 --seeds {seed_count} -n {step_count}"
    options += " --evaluations 2 --eval-episodes 2"
    return time_python_process(cores, "-m", "sb3_pg", "compare", *options.split(), "--out", output_directory)


def time_sweep(output_directory: Path, cores: list[int], seed_count: int) -> float:
    """Return the seconds of a learning rate sweep of linear ActorCritic with otherwise default arguments."""
    config_path = output_directory.with_name("linear.yml")
    config_path.write_text("default: {policy: LinearPolicy}", encoding="utf-8")
    options = (
        f"--algos ac --envs {SWEEP_ENV} --sweep learning_rate:{LEARNING_RATES} --seeds {seed_count} -n {SWEEP_STEPS}"
    )
    return time_python_process(
        cores, "-m", "sb3_pg", "compare", *options.split(), "--conf-file", config_path, "--out", output_directory
    )


def read_result_column(output_directory: Path, name: str) -> list[float]:
    with open(output_directory / "results.csv", encoding="utf-8") as file:
        return [float(row[name]) for row in csv.DictReader(file)]


def benchmark_core_scaling(cores: list[int]) -> None:
    with TemporaryDirectory() as directory:
        calibration_directory, one_core_directory, two_core_directory = (
            Path(directory, name) for name in ("calibration", "one_core", "two_cores")
        )
        time_comparison(calibration_directory, cores, 1, CALIBRATION_STEPS)
        step_count = 100 * ceil(
            CALIBRATION_STEPS * RUN_SECONDS / mean(read_result_column(calibration_directory, "seconds")) / 100
        )
        print(f"20 runs of {step_count:,} steps")
        seconds = []
        for count, output_directory in enumerate((one_core_directory, two_core_directory), start=1):
            seconds.append(time_comparison(output_directory, cores[:count], 10, step_count))
            workers = {json.loads(path.read_bytes())["run"]["worker"] for path in output_directory.rglob("run.json")}
            training_seconds = sum(read_result_column(output_directory, "seconds"))
            print(
                f"{count} core(s): {seconds[-1]:.1f} s; "
                f"{training_seconds:.1f} s of training in {len(workers)} process(es)"
            )
        assert read_result_column(one_core_directory, "score") == read_result_column(two_core_directory, "score"), (
            "Expected equal scores with 1 and 2 workers."
        )
    speedup = seconds[0] / seconds[1]
    print(f"Speed-up: {speedup:.2f}")


def benchmark_sweep(cores: list[int], seed_count: int) -> None:
    seconds = {}
    with TemporaryDirectory() as directory:
        time_sweep(Path(directory, "calibration"), cores, 1)
        for count in (max(1, seed_count // 10), seed_count):
            output_directory = Path(directory, f"{count} seeds")
            seconds[count] = time_sweep(output_directory, cores, count)
            byte_count = sum(path.stat().st_size for path in output_directory.rglob("*") if path.is_file())
            training_seconds = read_result_column(output_directory, "seconds")
            print(
                f"{count} seeds: {seconds[count]:.1f} s for {len(training_seconds):,} runs, "
                f"with {sum(training_seconds):.1f} s of training; the directory contains {byte_count / 1e6:.1f} MB"
            )
    ppo_seconds = time_python_process(cores[:1], "-c", PPO_SCRIPT)
    print(f"Ten times the runs took {seconds[seed_count] / seconds[max(1, seed_count // 10)]:.1f} times as long.")
    print(f"One run of PPO: {ppo_seconds:.1f} s. Sweep time / PPO time: {seconds[seed_count] / ppo_seconds:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", nargs="?", choices=["cores", "sweep"], default="cores")
    parser.add_argument("--seeds", type=int, default=100, help="seeds of the sweep; a tenth of them is timed too")
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        sys.exit(f"Expected at least 2 available cores, got {len(cores)}.")
    if args.mode == "cores":
        benchmark_core_scaling(cores)
    else:
        benchmark_sweep(cores, args.seeds)


if __name__ == "__main__":
    main()
