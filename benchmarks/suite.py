"""
Score the default hyperparameters on every task: the deterministic policy's final mean return over 20 seeds.

- ``seven``: MlpPolicy on seven Gymnasium tasks, and PPO with and without ``VecNormalize``.
- ``compiled``: both policies on the eight compiled tasks that the defaults were tuned on.
- ``aside``: both policies on four held-out compiled tasks.
- ``long``: all twelve compiled tasks, with ten times the timesteps.
- ``classic``: CartPole and Pendulum.
- ``untuned``: six held-out Gymnasium tasks, with the untrained policy and PPO as baselines.

A case is named "part algorithm policy task". Saved runs are skipped, and several processes can divide the runs with
``--shard 1/2`` and ``--shard 2/2``. ``--times`` times each algorithm and PPO, and needs an idle machine.
"""

import time
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import suite_tables
from common import (
    Evaluator,
    ResultStore,
    Row,
    create_argument_parser,
    create_learning_workload,
    limit_to_one_thread,
    measure_rates,
)
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from suite_tables import ALGORITHM_NAMES
from suite_tasks import (
    CLASSIC_CASES,
    COMPILED_TASKS,
    GYMNASIUM_SCORE_RANGES,
    HELD_OUT_TASKS,
    UNTUNED_TIMESTEPS,
    has_box_actions,
    make_env,
)

import sb3_pg

POLICIES = {
    "mlp": ("MlpPolicy", {}),
    "linear": ("LinearPolicy", {}),
    "tiles": ("LinearPolicy", {"features": "tiles"}),
    "rff": ("LinearPolicy", {"features": "rff"}),
}
SEEDS = range(100, 110)


@dataclass(frozen=True)
class BenchmarkCase:
    part: str
    algo: str
    policy: str
    task: str
    steps: int
    seeds: range

    @property
    def name(self) -> str:
        return f"{self.part} {self.algo} {self.policy} {self.task}"


def list_cases() -> list[BenchmarkCase]:
    cases = []
    for task in GYMNASIUM_SCORE_RANGES:
        cases += [
            BenchmarkCase("seven", algo, "mlp", task, 300_000, SEEDS[:3]) for algo in ALGORITHM_NAMES if algo != "DPG"
        ]
        # DPG's default replay_share was selected on the first three seeds.
        cases += [BenchmarkCase("seven", "DPG", "mlp", task, 150_000, SEEDS[3:6])]
        cases += [BenchmarkCase("seven", algo, "mlp", task, 300_000, SEEDS[:1]) for algo in ("PPO", "PPO+VecNormalize")]
    for task, env_class in COMPILED_TASKS.items():
        for policy in ("mlp", "linear") if env_class.is_linear_solvable else ("mlp",):
            part = "aside" if task in HELD_OUT_TASKS else "compiled"
            cases += [BenchmarkCase(part, algo, policy, task, 100_000, SEEDS) for algo in ALGORITHM_NAMES]
            cases += [BenchmarkCase("long", algo, policy, task, 1_000_000, SEEDS[:1]) for algo in ALGORITHM_NAMES]
    cases += [BenchmarkCase("classic", algo, policy, task, steps, SEEDS) for algo, policy, task, steps in CLASSIC_CASES]
    for task, steps in UNTUNED_TIMESTEPS.items():
        cases += [BenchmarkCase("untuned", algo, "mlp", task, steps, SEEDS[:1]) for algo in (*ALGORITHM_NAMES, "PPO")]
    return [case for case in cases if case.algo != "DPG" or has_box_actions(case.task)]


def create_model(algo: str, policy: str, task: str, seed: int) -> Any:
    name, policy_kwargs = POLICIES[policy]
    if algo == "PPO+VecNormalize":
        return PPO(name, VecNormalize(make_vec_env(partial(make_env, task))), seed=seed, device="cpu")
    algo_class = PPO if algo == "PPO" else getattr(sb3_pg, algo)
    return algo_class(name, make_env(task), policy_kwargs=dict(policy_kwargs), seed=seed, device="cpu")


def train_and_evaluate(case: BenchmarkCase, seed: int) -> Row:
    """Train one model, and return its result row with the final score and any ``LearningWarning`` messages."""
    model, evaluator = create_model(case.algo, case.policy, case.task, seed), Evaluator(partial(make_env, case.task))
    initial_score = {"untrained": evaluator(model)} if case.part == "untuned" else {}
    start_time = time.process_time()
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", sb3_pg.LearningWarning)
        model.learn(case.steps)
    seconds = time.process_time() - start_time
    warning_messages = [
        str(warning.message) for warning in caught_warnings if warning.category is sb3_pg.LearningWarning
    ]
    row = {"part": case.part, "algo": case.algo, "policy": case.policy, "task": case.task, "seed": seed}
    return {
        **row,
        "steps": case.steps,
        "cpu_seconds": seconds,
        **initial_score,
        "score": evaluator(model),
        "warned": warning_messages,
    }


def measure_step_rates(results: ResultStore) -> None:
    """Save the steps per second of each algorithm and PPO, from interleaved samples after 10,000 timesteps."""
    for task in GYMNASIUM_SCORE_RANGES:
        algos = [algo for algo in (*ALGORITHM_NAMES, "PPO") if algo != "DPG" or has_box_actions(task)]
        models = {
            algo: create_model(algo, "mlp", task, SEEDS[0]).learn(0 if algo == "PPO" else 10_000) for algo in algos
        }
        workloads = {algo: create_learning_workload(model, 2048) for algo, model in models.items()}
        for algo, rate in measure_rates(workloads, seconds=0.6).items():
            results.add_row({"algo": algo, "task": task, "rate": rate})


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--shard", default="1/1", help="K/N: execute the K-th of every N runs")
    parser.add_argument("--redo", action="store_true", help="replace the saved results of the selected cases")
    parser.add_argument("--times", action="store_true", help="time the algorithms on the seven Gymnasium tasks")
    args = parser.parse_args()
    shard, n_shards = map(int, args.shard.split("/"))
    if not 1 <= shard <= n_shards:
        parser.error(f"--shard K/N requires 1 <= K <= N, got {args.shard}")
    results, times = (
        ResultStore("suite", ["part", "algo", "policy", "task", "seed"]),
        ResultStore("suite_times", ["algo", "task"]),
    )
    gym.logger.min_level = gym.logger.ERROR
    limit_to_one_thread()
    if args.times:
        measure_step_rates(times)
    elif not args.table:
        runs = [(case, seed) for case in list_cases() if args.filter.search(case.name) for seed in case.seeds]
        for case, seed in runs[shard - 1 :: n_shards]:
            key = {"part": case.part, "algo": case.algo, "policy": case.policy, "task": case.task, "seed": seed}
            if args.redo or not results.select_rows(**key):
                results.add_row(train_and_evaluate(case, seed))
    suite_tables.print_all_tables(results, times)


if __name__ == "__main__":
    main()
