"""
Measure whether a converged policy stays converged: the worst evaluation of a long run, with and without
``settling_steps``.

Each run is evaluated 100 times. A case is named "algorithm policy task settling". Saved runs are skipped.
"""

import warnings

import gymnasium as gym
import numpy as np
from common import ResultStore, create_argument_parser, limit_to_one_thread, print_table
from gymnasium.spaces import Box
from gymnasium.wrappers import TimeLimit

import sb3_pg
from sb3_pg.analysis import mean_return
from sb3_pg.envs import CompiledEnv

EVALUATION_COUNT = 100
TASKS = ("Tracking", "sb3_pg/LQR-v0", "sb3_pg/CartPole-v1")


class TrackingTask(CompiledEnv):
    """The optimal action is 0.8 x, with return 0. The zero action has return -21."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,), np.float64), Box(-1, 1, (1,))

    def start(self, rng):
        return np.array([rng.uniform(-1, 1)])

    def transition(self, state, action, rng):
        return self.start(rng), -((action[0] - 0.8 * state[0]) ** 2), False


def make_env(task: str) -> gym.Env:
    return TimeLimit(TrackingTask(), 100) if task == "Tracking" else gym.make(task)


def evaluate_run(algorithm: str, policy: str, task: str, settling: str, seed: int, step_count: int) -> list[float]:
    """Train one model, and return its deterministic score after each hundredth of the run."""
    options = {} if settling == "default" else {"settling_steps": None}
    if (algorithm, policy) == ("DPG", "MlpPolicy"):  # With the default layers, a run takes over half an hour.
        options["policy_kwargs"] = {"net_arch": [16, 16]}
    model, scores = getattr(sb3_pg, algorithm)(policy, make_env(task), seed=seed, **options), []
    for _ in range(EVALUATION_COUNT):
        model.learn(step_count // EVALUATION_COUNT, reset_num_timesteps=False)
        scores.append(round(mean_return(model, make_env(task), n_episodes=10), 3))
    return scores


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    results = ResultStore("stability", ["algo", "policy", "task", "settling", "seed"])
    limit_to_one_thread()
    warnings.simplefilter("ignore")
    cases = [
        dict(algo=algorithm, policy=policy, task=task, settling=settling, seed=seed)
        for policy in ("LinearPolicy", "MlpPolicy")
        for task in TASKS
        for algorithm in ("REINFORCE", "ActorCritic", "NPG", "DPG")
        for settling in ("default", "none")
        for seed in range(100, 100 + args.seeds)
        if algorithm != "DPG" or isinstance(make_env(task).action_space, Box)
    ]
    for case in [] if args.table else cases:
        if args.filter.search(" ".join(map(str, case.values()))) and not results.select_rows(**case):
            results.add_row({**case, "steps": args.steps, "scores": evaluate_run(*case.values(), args.steps)})
    rows = []
    for row in results.select_rows():
        scores = row["scores"][EVALUATION_COUNT // 10 :]
        name = " ".join(str(row[key]) for key in ("algo", "policy", "task", "settling", "seed"))
        rows.append([name, f"{row['steps']:,}", max(scores), float(np.median(scores)), min(scores)])
    print_table(["Run, excluding its first 10%", "Steps", "Best", "Median", "Worst"], rows)


if __name__ == "__main__":
    main()
