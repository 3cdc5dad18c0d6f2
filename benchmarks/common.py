"""Helpers for the benchmark scripts: result files, tables, evaluation and timing."""

import argparse
import json
import math
import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np

ROOT = Path(__file__).resolve().parent.parent
RESULTS_DIRECTORY = Path(os.environ.get("BENCHMARK_RESULTS", ROOT / "benchmarks" / "results"))
ZOO_NAMES = ("reinforce", "ac", "dpg", "npg")
TARGET_RETURNS = {
    "CartPole-v1": 475,
    "Acrobot-v1": -100,
    "MountainCar-v0": -120,
    "MountainCarContinuous-v0": 90,
    "Pendulum-v1": -200,
    "LunarLander-v3": 200,
    "LunarLanderContinuous-v3": 200,
    "Swimmer-v4": 300,
    "Hopper-v4": 2500,
}
#: The training time after which a run is stopped, in seconds.
TIME_LIMIT = 600.0
#: The reset seeds of the evaluation episodes, and of the episodes that confirm a target return.
EVAL_SEEDS = range(10_000, 10_020)
CONFIRMATION_SEEDS = range(20_000, 20_020)
#: The timestep of the first evaluation, and the factor between the timesteps of consecutive evaluations.
FIRST_EVAL_TIMESTEP = 500
EVAL_GROWTH_FACTOR = 1.25

Row = dict[str, Any]


def create_argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Create a parser with the arguments that all scripts accept."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "filter", nargs="?", default="", type=re.compile, help="run the cases that match this regular expression"
    )
    parser.add_argument("--table", action="store_true", help="print the saved results without running any case")
    return parser


def limit_to_one_thread() -> None:
    """Limit torch and the BLAS libraries to one thread."""
    import torch
    from threadpoolctl import threadpool_limits

    torch.set_num_threads(1)
    threadpool_limits(1)


@cache
def get_library_versions() -> str:
    """Return the versions of Python and of the libraries as one string, to store with a result."""
    packages = ["stable-baselines3", "sb3-contrib", "rl-zoo3", "gymnasium", "torch", "numpy", "numba"]
    return ", ".join([f"python {platform.python_version()}", *(f"{name} {version(name)}" for name in packages)])


class ResultStore:
    """
    A JSON Lines file of results. It is append-only, so several processes can share it, and a row supersedes
    all earlier rows with the same key.

    :param name: The file's name in ``benchmarks/results``, without the suffix
    :param key: The fields that identify a measurement
    """

    def __init__(self, name: str, key: Sequence[str]):
        self.path = RESULTS_DIRECTORY / f"{name}.jsonl"
        self.key = key

    def read_latest_rows(self) -> dict[tuple, Row]:
        """Return the latest row for each key, except for keys that were deleted."""
        rows = map(json.loads, self.path.read_text().splitlines()) if self.path.exists() else []
        latest_rows = {tuple(row[field] for field in self.key): row for row in rows}
        return {key: row for key, row in latest_rows.items() if not row.get("forgotten")}

    def select_rows(self, **fields: Any) -> list[Row]:
        """Return the latest rows whose values equal ``fields``."""
        return filter_rows(self.read_latest_rows().values(), **fields)

    def add_row(self, row: Row, include_versions: bool = True) -> None:
        """Append ``row`` to the file and print it. ``include_versions`` adds this interpreter's library versions."""
        self._append_row(row | {"versions": get_library_versions()} if include_versions else row)
        formatted_row = {
            name: format_number(value) if isinstance(value, float) else value for name, value in row.items()
        }
        print(*(f"{name}={value}" for name, value in formatted_row.items() if name != "curve"), flush=True)

    def delete_rows(self, **fields: Any) -> None:
        """Delete the rows whose values equal ``fields``, by appending a tombstone row for each key."""
        for row in self.select_rows(**fields):
            self._append_row({field: row[field] for field in self.key} | {"forgotten": True})

    def _append_row(self, row: Row) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")


def filter_rows(rows: Iterable[Row], **fields: Any) -> list[Row]:
    """Return the ``rows`` whose values equal ``fields``."""
    return [row for row in rows if all(row[name] == value for name, value in fields.items())]


def format_number(value: float) -> str:
    """Format ``value`` with three significant digits, or as an integer if its magnitude is at least 100."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_ratio(numerator: float, denominator: float) -> str:
    return f"{format_number(numerator / denominator)}×"


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table."""
    print()
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(format_number(cell) if isinstance(cell, float) else str(cell) for cell in row) + " |")


class FunctionModel:
    """An adapter that gives a function from a batch of observations to actions the interface of an SB3 model."""

    def __init__(self, compute_actions: Callable[[np.ndarray], np.ndarray]):
        self.compute_actions = compute_actions

    def get_vec_normalize_env(self) -> None:
        return None

    def predict(self, observations: np.ndarray, deterministic: bool) -> tuple[np.ndarray, None]:
        return self.compute_actions(observations), None


class Evaluator:
    """
    An evaluator of deterministic policies on fixed seeds. The episodes run in parallel, with batched ``predict`` calls.

    :param make_env: A function that creates one environment
    """

    def __init__(self, make_env: Callable[[], gym.Env]):
        self.envs = [make_env() for _ in EVAL_SEEDS]

    def __call__(self, model: Any, seeds: Sequence[int] = EVAL_SEEDS) -> float:
        """
        Return the mean undiscounted return. ``VecNormalize`` statistics are applied but not updated.

        :param model: An SB3 model
        :param seeds: The reset seed of each episode, at most 20
        """
        normalizer = model.get_vec_normalize_env()
        active = [(self.envs[i], self.envs[i].reset(seed=seed)[0]) for i, seed in enumerate(seeds)]
        total_reward = 0.0
        while active:
            batch = np.array([observation for _, observation in active])
            actions, _ = model.predict(normalizer.normalize_obs(batch) if normalizer else batch, deterministic=True)
            previously_active, active = active, []
            for (env, _), action in zip(previously_active, actions, strict=True):
                observation, reward, terminated, truncated, _ = env.step(action)
                total_reward += float(reward)
                if not (terminated or truncated):
                    active.append((env, observation))
        return total_reward / len(seeds)

    def check_target(self, model: Any, target: float) -> Row:
        """Return the ``score`` of ``model``, and ``solved``: whether it reaches ``target`` on both sets of seeds."""
        score = self(model)
        return {"score": score, "solved": score >= target and self(model, CONFIRMATION_SEEDS) >= target}


#: A function that performs the given number of operations.
Operation = Callable[[int], Any]
#: An operation and its batch size. Counts are multiples of the batch size, so that each sample includes its updates.
Workload = tuple[Operation, int]


def measure_seconds(operation: Operation, count: int) -> float:
    """Return the wall-clock seconds that ``operation(count)`` takes."""
    start_time = time.perf_counter()
    operation(count)
    return time.perf_counter() - start_time


def measure_rates(workloads: dict[Any, Workload], seconds: float = 0.2, sample_count: int = 3) -> dict[Any, float]:
    """
    Measure the rates of several workloads in interleaved samples, after an untimed warm-up.

    :param workloads: The workloads, by name
    :param seconds: The approximate duration of one sample, unless one batch takes longer
    :param sample_count: The number of samples of which the median is taken
    :return: The operations per second, by name
    """
    counts = {}
    for name, (operation, batch_size) in workloads.items():
        operation(batch_size)
        counts[name] = batch_size
    # A sample that is too short is discarded, and is used to calibrate the count of the next one.
    samples: dict[Any, list[float]] = {name: [] for name in workloads}
    while unfinished := [name for name in workloads if len(samples[name]) < sample_count]:
        for name in unfinished:
            operation, batch_size = workloads[name]
            duration = measure_seconds(operation, counts[name])
            if duration >= seconds / 2:
                samples[name].append(counts[name] / duration)
            else:
                counts[name] = batch_size * math.ceil(counts[name] / batch_size * seconds / duration)
    return {name: median(values) for name, values in samples.items()}


def create_learning_workload(model: Any, batch_size: int) -> Workload:
    """Create a workload that continues to train ``model`` in multiples of ``batch_size`` timesteps."""
    from stable_baselines3.common.logger import Logger

    model.set_logger(Logger(None, []))  # Otherwise SB3 creates a temporary directory at each call of learn.
    return lambda step_count: model.learn(step_count, reset_num_timesteps=False), batch_size


def create_env_workload(env: Any) -> Workload:
    """Create a workload that steps the ``VecEnv`` ``env`` with pre-sampled random actions and no learner."""
    env.action_space.seed(0)
    actions = [np.array([env.action_space.sample() for _ in range(env.num_envs)]) for _ in range(200)]
    env.reset()

    def run_operations(step_count: int) -> None:
        for _ in range(step_count // (len(actions) * env.num_envs)):
            for action in actions:
                env.step(action)

    return run_operations, len(actions) * env.num_envs


def create_call_workload(function: Callable[[], Any]) -> Workload:
    """Create a workload that calls ``function``."""

    def run_operations(call_count: int) -> None:
        for _ in range(call_count):
            function()

    return run_operations, 1


def print_rate_ratios(results: ResultStore, cases: Iterable[str]) -> None:
    """Print the saved rate of each of ``cases``, the rate of its baseline, and their ratio."""
    table_rows = [
        [
            row["case"],
            row["rate"],
            row["baseline"],
            row["baseline_rate"],
            format_ratio(row["rate"], row["baseline_rate"]),
        ]
        for case in cases
        for row in results.select_rows(case=case)
    ]
    print_table(["Case", "sb3_pg, per second", "Baseline", "Baseline, per second", "Ratio"], table_rows)
