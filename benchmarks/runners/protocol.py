"""
The measurement protocol of time_to_target_compiled.py. Each library runs it in its own process and prints JSON rows.

It imports only NumPy and Gymnasium, so that the other libraries' interpreters can import it.
"""

import json
import math
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from statistics import median
from typing import Protocol

import gymnasium as gym
import numpy as np
from common import EVAL_GROWTH_FACTOR, FIRST_EVAL_TIMESTEP, TARGET_RETURNS, Evaluator, FunctionModel, Row

MAX_REPEAT_COUNT = 3
#: The prefix that distinguishes result rows from the libraries' own output.
RESULT_PREFIX = "result: "


class Runner(Protocol):
    """The interface of a newly initialized, seeded learner."""

    #: The smallest number of timesteps that the learner can train for.
    stride: int
    #: The number of timesteps in a complete run.
    total_timesteps: int

    def train_until_stopped(self, checkpoints: list[int], should_stop: Callable[[int], bool]) -> None:
        """Train, and call ``should_stop`` at each timestep in ``checkpoints`` until it returns True."""

    def compute_actions(self, observations: np.ndarray) -> np.ndarray:
        """Return the deterministic policy's actions, in the units of Gymnasium's environment."""


def generate_eval_timesteps(stride: int, total_timesteps: int) -> Iterator[int]:
    """Yield the evaluation timesteps. They are rounded down to multiples of ``stride``, which favors large strides."""
    stride_count, max_stride_count = max(FIRST_EVAL_TIMESTEP // stride, 1), math.ceil(total_timesteps / stride)
    while stride_count < max_stride_count:
        yield stride_count * stride
        stride_count = max(int(EVAL_GROWTH_FACTOR * stride_count), stride_count + 1)
    yield max_stride_count * stride


def find_steps_to_target(runner: Runner, evaluator: Evaluator, target: float) -> Row:
    """Train until the policy reaches ``target`` or the budget ends, and return ``steps``, ``score`` and ``solved``."""
    outcome: Row = {}

    def evaluate_policy(steps: int) -> bool:
        outcome.update(steps=steps, **evaluator.check_target(FunctionModel(runner.compute_actions), target))
        return outcome["solved"]

    runner.train_until_stopped(list(generate_eval_timesteps(runner.stride, runner.total_timesteps)), evaluate_policy)
    return outcome


def time_training(create_runner: Callable[[], Runner], evaluator: Evaluator, outcome: Row) -> Row:
    """Repeat the run of ``outcome`` without evaluations, and return its median ``seconds`` and ``cpu_seconds``."""
    seconds, cpu_seconds = [], []
    while len(seconds) < MAX_REPEAT_COUNT and sum(seconds) < 1:
        runner = create_runner()
        start_time, cpu_start_time = time.perf_counter(), time.process_time()
        runner.train_until_stopped([outcome["steps"]], lambda steps: True)
        seconds.append(time.perf_counter() - start_time)
        cpu_seconds.append(time.process_time() - cpu_start_time)
    score = evaluator(FunctionModel(runner.compute_actions))
    if not math.isclose(score, outcome["score"], abs_tol=1e-3):
        raise RuntimeError(f"Expected the timed run to reproduce {outcome}, got the score {score}")
    return {"seconds": median(seconds), "cpu_seconds": median(cpu_seconds)}


def run_benchmark(create_runner: Callable[[int], Runner], env_id: str, seeds: list[int], libraries: list[str]) -> None:
    """Print each seed's time to the target return. All libraries are evaluated on Gymnasium's environment."""
    evaluator = Evaluator(lambda: gym.make(env_id, disable_env_checker=True))
    library_versions = ", ".join(f"{name} {version(name)}" for name in libraries)
    for seed in seeds:
        outcome = find_steps_to_target(create_runner(seed), evaluator, TARGET_RETURNS[env_id])
        timing = time_training(lambda seed=seed: create_runner(seed), evaluator, outcome)
        report_row({"seed": seed, **outcome, **timing, "libraries": library_versions})


def report_row(row: Row) -> None:
    print(f"\n{RESULT_PREFIX}{json.dumps(row)}", flush=True)
