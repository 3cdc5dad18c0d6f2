"""
Measure the CPU time in which DPG, SAC and TD3 reach a success rate of 90% with ``HerReplayBuffer``.

Every other argument has its default. The time includes the model's construction, and excludes the evaluations and
the loading of compiled kernels. A case is named "task algorithm seed". Saved runs are skipped.
"""

import time
import warnings
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np
from common import ResultStore, Row, create_argument_parser, format_number, limit_to_one_thread, print_table
from stable_baselines3 import SAC, TD3, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import Logger

from sb3_pg import DPG

TASKS = {"Reach": lambda: gym.make("sb3_pg/Reach-v0"), "BitFlipping": lambda: BitFlippingEnv(10, continuous=True)}
ALGORITHMS = {"DPG": DPG, "SAC": SAC, "TD3": TD3}
TARGET_RATE = 0.9
EVAL_INTERVAL = 500
#: The reset seeds of the evaluation episodes, and of the episodes that confirm the target.
EVAL_SEEDS, CONFIRMATION_SEEDS = range(10_000, 10_050), range(20_000, 20_100)
#: The CPU seconds after which a run of DPG is stopped.
TIME_LIMIT = 60.0


def compute_success_rate(model: Any, task: str, seeds: range) -> float:
    """Return the fraction of deterministic episodes whose last step has ``is_success``."""
    envs = [TASKS[task]() for _ in seeds]
    observations, success_count = {env: env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)}, 0
    while observations:
        batch = {key: np.array([obs[key] for obs in observations.values()]) for key in model.observation_space}
        for env, action in zip(list(observations), model.predict(batch, deterministic=True)[0], strict=True):
            observations[env], _, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                success_count += bool(info["is_success"])
                del observations[env]
    return success_count / len(seeds)


def measure_run(task: str, algorithm: str, seed: int, time_limit: float, **kwargs: Any) -> Row:
    """Train until the target is reached on both sets of seeds, or for ``time_limit`` CPU seconds."""
    start_time = time.process_time()
    model = ALGORITHMS[algorithm](
        "MultiInputPolicy", TASKS[task](), replay_buffer_class=HerReplayBuffer, seed=seed, device="cpu", **kwargs
    )
    model.set_logger(Logger(None, []))
    seconds, is_solved, curve = time.process_time() - start_time, False, []
    while not curve or (seconds < time_limit and not is_solved):
        start_time = time.process_time()
        model.learn(EVAL_INTERVAL, log_interval=None, reset_num_timesteps=False)
        seconds += time.process_time() - start_time
        curve.append(rate := compute_success_rate(model, task, EVAL_SEEDS))
        is_solved = rate >= TARGET_RATE and compute_success_rate(model, task, CONFIRMATION_SEEDS) >= TARGET_RATE
    return {"solved": is_solved, "seconds": seconds, "steps": model.num_timesteps, "rate": rate, "curve": curve}


def get_median_seconds(results: ResultStore, task: str) -> float:
    """Return the median time of DPG's saved runs of ``task``."""
    return median(row["seconds"] for row in results.select_rows(task=task, algo="DPG"))


def print_results(results: ResultStore) -> None:
    """Print the times. ">" marks a run that was stopped before the target, and a ratio that depends on one."""
    table_rows = []
    for task in TASKS:
        for algorithm in ALGORITHMS:
            if rows := results.select_rows(task=task, algo=algorithm):
                times = ", ".join(("" if row["solved"] else ">") + format_number(row["seconds"]) for row in rows)
                seconds = median(row["seconds"] for row in rows)
                is_bound = seconds != median(row["seconds"] if row["solved"] else np.inf for row in rows)
                ratio = f"{'>' * is_bound}{format_number(seconds / get_median_seconds(results, task))}×"
                solved_text = f"{sum(row['solved'] for row in rows)} of {len(rows)}"
                table_rows.append([task, algorithm, solved_text, times, median(row["steps"] for row in rows), ratio])
    print_table(["Task", "Algorithm", "Solved", "CPU seconds", "Median steps", "Median time over DPG's"], table_rows)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peer-factor", type=float, default=8, help="stop SAC and TD3 at this multiple of DPG's time")
    args = parser.parse_args()
    results = ResultStore("hindsight", ["task", "algo", "seed"])
    limit_to_one_thread()
    warnings.filterwarnings("ignore", ".* has made no update")
    cases = [
        dict(task=task, algo=algorithm, seed=seed)
        for algorithm in ALGORITHMS
        for seed in range(100, 100 + args.seeds)
        for task in TASKS
    ]
    for case in [] if args.table else cases:
        if args.filter.search(" ".join(map(str, case.values()))) and not results.select_rows(**case):
            task, algorithm, seed = case.values()
            measure_run(task, algorithm, 0, 0.0, buffer_size=1000, learning_starts=400)  # Loads the kernels.
            time_limit = TIME_LIMIT if algorithm == "DPG" else args.peer_factor * get_median_seconds(results, task)
            results.add_row({**case, **measure_run(task, algorithm, seed, time_limit)})
    print_results(results)


if __name__ == "__main__":
    main()
