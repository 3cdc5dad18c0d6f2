"""
Measure ``ActorCritic(n_steps=5)`` with 64×64 networks: its step rate beside A2C's (``rate``), and its final scores
with otherwise default arguments (``score``).
"""

from functools import partial

import gymnasium as gym
from common import (
    TARGET_RETURNS,
    Evaluator,
    ResultStore,
    create_argument_parser,
    create_env_workload,
    create_learning_workload,
    limit_to_one_thread,
    measure_rates,
    print_table,
)
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import ActorCritic

N_STEPS, TOTAL_TIMESTEPS, SEEDS = 5, 200_000, range(100, 110)
TASKS = ("CartPole-v1", "Acrobot-v1", "Pendulum-v1")


def measure_step_rates(task: str, n_envs: int) -> dict[str, float]:
    models = [
        algorithm("MlpPolicy", make_vec_env(task, n_envs), n_steps=N_STEPS, seed=0, device="cpu")
        for algorithm in (ActorCritic, A2C)
    ]
    workloads = {type(model).__name__: create_learning_workload(model, 10 * N_STEPS * n_envs) for model in models}
    workloads["environment"] = create_env_workload(make_vec_env(task, n_envs))
    return measure_rates(workloads, seconds=0.5, sample_count=5)


def train_and_evaluate(task: str, seed: int) -> float:
    """Train on the compiled port, which takes the same steps, and evaluate on Gymnasium's environment."""
    model = ActorCritic("MlpPolicy", f"sb3_pg/{task}", n_steps=N_STEPS, seed=seed).learn(TOTAL_TIMESTEPS)
    return Evaluator(partial(gym.make, task))(model)


def main() -> None:
    args = create_argument_parser(__doc__).parse_args()
    rates, scores = ResultStore("n_step_rates", ["task", "n_envs"]), ResultStore("n_step_scores", ["task", "seed"])
    limit_to_one_thread()
    for task in [] if args.table else TASKS:
        for n_envs in (1, 16) if args.filter.search("rate") else ():
            rates.add_row({"task": task, "n_envs": n_envs, **measure_step_rates(task, n_envs)})
        for seed in SEEDS if args.filter.search("score") else ():
            scores.add_row({"task": task, "seed": seed, "score": train_and_evaluate(task, seed)})
    header = ["task", "n_envs", "environment", "ActorCritic", "A2C"]
    print_table(
        [*header, "Ratio"], [[*map(row.get, header), row["ActorCritic"] / row["A2C"]] for row in rates.select_rows()]
    )
    table_rows = []
    for task in TASKS:
        if values := [row["score"] for row in scores.select_rows(task=task)]:
            solved_count = sum(value >= TARGET_RETURNS[task] for value in values)
            table_rows.append([task, TARGET_RETURNS[task], f"{solved_count}/{len(values)}", min(values)])
    print_table(["Task", "Target", "Seeds on target", "Worst score"], table_rows)


if __name__ == "__main__":
    main()
