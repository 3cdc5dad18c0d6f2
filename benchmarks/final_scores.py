"""
Train sb3_pg's Zoo entries for their full ``n_timesteps``, and compare the final scores with the Zoo's published PPO.

A score is the deterministic policy's mean return over 20 evaluation seeds. Saved runs are skipped.
"""

import argparse
from statistics import median

from common import ZOO_NAMES, ResultStore, format_number, limit_to_one_thread, print_table
from time_to_target import REDUCED_SEEDS, SPEED_ALGORITHMS

# sb3_pg's algorithm for each task, selected before the benchmark ran.
SCORE_ALGORITHMS = SPEED_ALGORITHMS | {"Acrobot-v1": "npg", "MountainCar-v0": "npg", "HalfCheetah-v4": "dpg"}
# From benchmark.md in the RL Zoo's repository: one run each, on older versions of the last five tasks.
PUBLISHED_PPO_SCORES = {
    "CartPole-v1": 500,
    "Acrobot-v1": -74,
    "MountainCar-v0": -110,
    "MountainCarContinuous-v0": 88,
    "Pendulum-v1": -172,
    "LunarLander-v3": 242,
    "LunarLanderContinuous-v3": 271,
    "Swimmer-v4": 282,
    "Hopper-v4": 2410,
    "HalfCheetah-v4": 5819,
}
SCORES = ResultStore("final_scores", ["algo", "env", "seed"])


def train_cases(args: argparse.Namespace) -> None:
    from training_runs import train_to_completion, warm_up_algorithm

    for env_id in args.env or SCORE_ALGORITHMS:
        for algo in args.algo or [SCORE_ALGORITHMS[env_id]]:
            if args.redo:
                SCORES.delete_rows(algo=algo, env=env_id)
            for seed in args.seeds:
                if not SCORES.select_rows(algo=algo, env=env_id, seed=seed):
                    warm_up_algorithm(algo, env_id)
                    SCORES.add_row(train_to_completion(algo, env_id, seed))


def format_median_score(algo: str, env_id: str) -> str:
    scores = [row["score"] for row in SCORES.select_rows(algo=algo, env=env_id)]
    return f"{format_number(median(scores))} ({len(scores)})" if scores else "-"


def print_scores() -> None:
    table_rows = []
    for env_id, algo in SCORE_ALGORITHMS.items():
        if rows := SCORES.select_rows(algo=algo, env=env_id):
            scores, ppo_score = [row["score"] for row in rows], PUBLISHED_PPO_SCORES[env_id]
            cost_cells = [f"{rows[0]['steps'] / 1000:,.0f}k", max(row["cpu_seconds"] for row in rows)]
            ppo_cells = [f"{ppo_score:,}", "yes" if median(scores) >= ppo_score else "**no**"]
            table_rows.append([env_id, algo, len(rows), median(scores), min(scores), *cost_cells, *ppo_cells])
    header = ["Task", "Algorithm", "Seeds", "Median", "Worst seed", "Steps", "Longest run, CPU s"]
    print_table([*header, "The Zoo's PPO", "At least PPO's"], table_rows)

    env_ids = dict.fromkeys([*SCORE_ALGORITHMS, *(row["env"] for row in SCORES.select_rows())])
    table_rows = [[env_id, *(format_median_score(algo, env_id) for algo in ZOO_NAMES)] for env_id in env_ids]
    print_table(["Task", *ZOO_NAMES], table_rows)
    print("\nThe median final score (the number of seeds).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--algo", nargs="+", help="Zoo names (default: the selected algorithm of each task)")
    parser.add_argument("--env", nargs="+", help="environment ids (default: all ten)")
    parser.add_argument("--seeds", nargs="+", type=int, default=REDUCED_SEEDS, help="training seeds")
    parser.add_argument("--redo", action="store_true", help="replace the saved results of the selected cases")
    parser.add_argument("--table", action="store_true", help="print the saved results without running any case")
    args = parser.parse_args()
    if not args.table:
        limit_to_one_thread()
        train_cases(args)
    print_scores()


if __name__ == "__main__":
    main()
