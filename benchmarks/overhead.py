"""
Measure the overhead of learning relative to the environment, with one thread, one environment and default arguments
except for the policy. DPG updates at every step, without replay.

- ``share``: the steps per second of ``learn``, relative to a Python loop over ``Monitor(gym.make(id))`` alone.
- ``command``: the same runs through ``sb3-pg train`` and ``compare``, relative to ``learn``.
- ``compiled``: ``learn`` on a compiled port, relative to stepping ``gym.make("CartPole-v1")`` with no learner.
- ``callbacks``: ``learn`` on a compiled port with a checkpoint and an evaluation callback, relative to no callbacks.

Each rate is the median of short interleaved samples. Evaluation time is excluded, except in the group
"train and evaluation". In a result row, ``ours`` is the measured rate and ``theirs`` is the baseline rate.
"""

import contextlib
import io
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import gymnasium as gym
import yaml
from common import (
    ResultStore,
    Workload,
    create_argument_parser,
    create_learning_workload,
    limit_to_one_thread,
    measure_rates,
    measure_seconds,
    print_table,
)
from stable_baselines3.common import callbacks
from stable_baselines3.common.monitor import Monitor

from sb3_pg import DPG, REINFORCE, ActorCritic, cli
from sb3_pg.compare import Variant, compare

CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
ALGORITHMS = {"reinforce": REINFORCE, "ac": ActorCritic, "dpg": DPG}
#: CartPole's velocities are unbounded, so its tile coding needs explicit bounds.
TILE_FEATURES = {
    CARTPOLE: {"kind": "tiles", "low": [-2.4, -3, -0.21, -3], "high": [2.4, 3, 0.21, 3]},
    PENDULUM: "tiles",
}
#: The textbook preset uses SGD on unscaled rewards, which diverges on Pendulum unless the learning rate is small.
TEXTBOOK_KWARGS = {"preset": "textbook", "learning_rate": 1e-6}
COMMAND_STEPS, CALLBACK_STEPS = 100_000, 1_000_000
EVALUATION_PERIOD, CHECKPOINT_PERIOD = 25_000, 250_000


class OverheadCase(NamedTuple):
    algo: str
    policy: str
    env_id: str

    def get_model_kwargs(self) -> dict[str, Any]:
        linear = {"policy": "LinearPolicy"}
        return {
            "textbook": {
                **linear,
                **TEXTBOOK_KWARGS,
                **({} if self.algo == "reinforce" else {"critic_learning_rate": 1e-4}),
            },
            "linear": linear,
            "tiles": {**linear, "policy_kwargs": {"features": TILE_FEATURES[self.env_id]}},
            "64x64": {"policy": "MlpPolicy", **({"critic": "gradient"} if self.algo == "dpg" else {})},
        }[self.policy]

    def create_model(self, prefix: str = "") -> Any:
        return ALGORITHMS[self.algo](env=gym.make(prefix + self.env_id), seed=0, **self.get_model_kwargs())

    def __str__(self) -> str:
        return ", ".join(self)


def list_cases(*policies: str) -> list[OverheadCase]:
    all_cases = [
        OverheadCase(algo, policy, env_id) for env_id in TILE_FEATURES for policy in policies for algo in ALGORITHMS
    ]
    return [case for case in all_cases if case.algo != "dpg" or case.env_id == PENDULUM]


def create_gym_env_workload(env: gym.Env) -> Workload:
    """Create a workload that steps ``env`` with pre-sampled random actions and no learner."""
    env.action_space.seed(0)
    actions = [env.action_space.sample() for _ in range(1000)]
    env.reset(seed=0)

    def run_steps(step_count: int) -> None:
        for _ in range(step_count // len(actions)):
            for action in actions:
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()

    return run_steps, len(actions)


def measure_against_env(case: OverheadCase, prefix: str, env: gym.Env) -> tuple[float, float]:
    """Return the steps per second of ``learn`` on ``prefix + case.env_id``, and those of ``env`` with no learner."""
    measured_rates = measure_rates(
        {"learn": create_learning_workload(case.create_model(prefix), 1000), "env": create_gym_env_workload(env)},
        0.15,
        sample_count=5,
    )
    return measured_rates["learn"], measured_rates["env"]


@contextlib.contextmanager
def record_call_durations(owner: Any, name: str) -> Iterator[list[float]]:
    """Patch the function ``name`` of ``owner``, and yield a list that receives the seconds of each call."""
    method, seconds = getattr(owner, name), []

    def call_with_timer(*args: Any, **kwargs: Any) -> Any:
        start_time = time.perf_counter()
        try:
            return method(*args, **kwargs)
        finally:
            seconds.append(time.perf_counter() - start_time)

    with patch.object(owner, name, call_with_timer):
        yield seconds


def measure_commands(case: OverheadCase) -> dict[str, tuple[float, float]]:
    """Return, for each command, its steps per second and those of a direct call of ``learn``."""
    from sb3_pg.zoo import patches  # Imported late, because the Zoo replaces Gymnasium's TimeLimit.

    seconds: dict[str, list[float]] = {"learn": [], "train": [], "train and evaluation": [], "compare": []}
    case.create_model().learn(1000)
    for _ in range(3):
        seconds["learn"].append(measure_seconds(case.create_model().learn, COMMAND_STEPS))
        with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
            config_path = Path(directory, "entry.yml")
            config_path.write_text(
                yaml.safe_dump({"default": {**case.get_model_kwargs(), "n_timesteps": COMMAND_STEPS}})
            )
            command = f"train --algo {case.algo} --env {case.env_id} --seed 0 -conf {config_path} -f {directory}"
            with (
                record_call_durations(ALGORITHMS[case.algo], "learn") as learn_seconds,
                record_call_durations(patches, "run_compiled_evaluation") as evaluation_seconds,
            ):
                cli.main(command.split())
            seconds["train and evaluation"].append(sum(learn_seconds))
            seconds["train"].append(sum(learn_seconds) - sum(evaluation_seconds))
            algos = {"sb3_pg": Variant(case.algo, case.get_model_kwargs(), zoo_settings=False)}
            budget_kwargs = {"n_timesteps": COMMAND_STEPS, "seeds": 1, "eval_episodes": 1, "workers": 1}
            runs = compare(algos, [case.env_id], out=Path(directory, "out"), verbose=0, **budget_kwargs).runs
            seconds["compare"].append(runs["seconds"].item())
    learn_rate = COMMAND_STEPS / median(seconds.pop("learn"))
    return {name: (COMMAND_STEPS / median(durations), learn_rate) for name, durations in seconds.items()}


def measure_callbacks(case: OverheadCase) -> tuple[float, float]:
    """Return the steps per second on the compiled port with and without callbacks, excluding evaluation time."""
    callback_seconds, baseline_seconds = [], []
    for _ in range(4):  # The first iteration includes compilation and is discarded.
        baseline_seconds.append(measure_seconds(case.create_model("sb3_pg/").learn, CALLBACK_STEPS))
        with (
            tempfile.TemporaryDirectory() as directory,
            record_call_durations(callbacks, "evaluate_policy") as evaluation_seconds,
        ):
            eval_env = Monitor(gym.make(f"sb3_pg/{case.env_id}"))
            eval_callback = callbacks.EvalCallback(eval_env, n_eval_episodes=1, eval_freq=EVALUATION_PERIOD, verbose=0)
            callback_list, model = (
                [eval_callback, callbacks.CheckpointCallback(CHECKPOINT_PERIOD, directory)],
                case.create_model("sb3_pg/"),
            )
            start_time = time.perf_counter()
            model.learn(CALLBACK_STEPS, callback_list)
            callback_seconds.append(time.perf_counter() - start_time - sum(evaluation_seconds))
    return CALLBACK_STEPS / median(callback_seconds[1:]), CALLBACK_STEPS / median(baseline_seconds[1:])


def main() -> None:
    args = create_argument_parser(__doc__).parse_args()
    results = ResultStore("overhead", ["group", "case"])

    def select_cases(group: str, *policies: str) -> list[OverheadCase]:
        return [case for case in list_cases(*policies) if not args.table and args.filter.search(f"{group}: {case}")]

    def save_rates(group: str, case: OverheadCase, rate_pair: tuple[float, float]) -> None:
        results.add_row({"group": group, "case": str(case), "ours": rate_pair[0], "theirs": rate_pair[1]})

    limit_to_one_thread()
    for case in select_cases("share", "linear", "tiles", "64x64"):
        save_rates("share", case, measure_against_env(case, "", Monitor(gym.make(case.env_id))))
    for case in select_cases("compiled", "textbook", "linear", "tiles", "64x64"):
        save_rates("compiled", case, measure_against_env(case, "sb3_pg/", gym.make(CARTPOLE)))
    for case in select_cases("callbacks", "textbook", "linear"):
        save_rates("callbacks", case, measure_callbacks(case))
    for case in select_cases("command", "linear", "tiles", "64x64"):
        for group, rate_pair in measure_commands(case).items():
            save_rates(group, case, rate_pair)
    rows = [
        [row["group"], row["case"], row["ours"], row["theirs"], row["ours"] / row["theirs"]]
        for row in results.select_rows()
    ]
    print_table(
        ["Group", "OverheadCase", "Steps per second", "Baseline", "Ratio"], sorted(rows, key=lambda row: row[0])
    )


if __name__ == "__main__":
    main()
