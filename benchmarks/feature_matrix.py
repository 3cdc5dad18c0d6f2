"""
Measure each feature and interface against the bare environment and the most similar SB3 algorithm.

The base case has one environment, 4 observations, one continuous action, 200-step episodes, a 64x64 network and one
thread. Each other case changes one parameter. The environment's cost is negligible, so the learner dominates the time.

Run it with ``OMP_NUM_THREADS`` unset and all cores available. Otherwise the "default threads" case uses one thread.

- ``learn``: steps per second.
- ``call``: ``predict``, ``save``, ``load`` and the start of the ``train`` command, in calls per second.
- ``scale``: the growth of time and memory with ten times the steps, episode length or environments. Memory is the
  peak of ``tracemalloc``, which includes NumPy's and Numba's allocations but not torch's copy of the weights.
"""

import io
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from common import (
    ResultStore,
    Row,
    Workload,
    create_argument_parser,
    create_call_workload,
    create_env_workload,
    create_learning_workload,
    format_number,
    format_ratio,
    limit_to_one_thread,
    measure_rates,
    measure_seconds,
    print_rate_ratios,
    print_table,
)
from sb3_contrib import TRPO
from stable_baselines3 import A2C, DDPG
from stable_baselines3.common.env_util import make_vec_env
from threadpoolctl import threadpool_limits

import sb3_pg

DEFAULT_THREADS = torch.get_num_threads()
BASELINES = {"REINFORCE": "A2C, n_steps=500", "ActorCritic": "A2C, n_steps=1", "DPG": "DDPG", "NPG": "TRPO"}


class TableTrackingEnv(gym.Env):
    """An environment whose observations come from a fixed random table. The optimal action equals the first one."""

    def __init__(self, n_observations: int, episode_length: int, actions: str):
        self.episode_length, self.discrete_actions = episode_length, actions == "discrete"
        self.action_space = gym.spaces.Discrete(2) if self.discrete_actions else gym.spaces.Box(-1, 1, (1,))
        table = np.random.default_rng(0).uniform(-1, 1, (997, max(n_observations, 1))).astype(np.float32)
        self.targets = table[:, 0].tolist()
        if n_observations:
            self.observation_space, self.table = gym.spaces.Box(-1, 1, (n_observations,)), table
        else:
            self.observation_space, self.table = gym.spaces.Discrete(100), (50 * (table[:, 0] + 1)).astype(np.int64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row_index, self.remaining_steps = int(self.np_random.integers(len(self.targets))), self.episode_length
        return self.table[self.row_index], {}

    def step(self, action):
        reward = -abs(self.targets[self.row_index] - (int(action) - 0.5 if self.discrete_actions else float(action[0])))
        self.row_index, self.remaining_steps = (self.row_index + 1) % len(self.targets), self.remaining_steps - 1
        return self.table[self.row_index], reward, False, self.remaining_steps == 0, {}


@dataclass(frozen=True)
class CaseConfig:
    """The parameters that a case shares with its baseline. ``n_observations=0`` selects ``Discrete(100)``."""

    n_envs: int = 1
    n_observations: int = 4
    episode_length: int = 200
    actions: str = "continuous"
    hidden_sizes: tuple[int, ...] = (64, 64)
    threads: int = 1

    def create_env(self) -> Any:
        return make_vec_env(
            partial(TableTrackingEnv, self.n_observations, self.episode_length, self.actions), self.n_envs, seed=0
        )


@dataclass
class FeatureCase:
    """An sb3_pg algorithm with its configuration and its sb3_pg-specific arguments."""

    name: str
    config: CaseConfig
    kwargs: Row = field(default_factory=dict)
    features: Any = "raw"

    def create_model(self) -> Any:
        hidden_sizes = list(self.config.hidden_sizes)
        policy, policy_kwargs = ("MlpPolicy", {"net_arch": hidden_sizes}) if hidden_sizes else ("LinearPolicy", {})
        policy_kwargs["features"] = self.features
        if self.name == "NPG" and self.features == "tiles":  # There are too many tiles for a least-squares critic.
            policy_kwargs["critic_features"] = "rff"
        kwargs = self.kwargs
        if self.name == "DPG" and hidden_sizes and "buffer_size" not in kwargs:  # Only the explicit case uses replay.
            kwargs = {"buffer_size": 0, **kwargs}
        return getattr(sb3_pg, self.name)(
            policy, self.config.create_env(), policy_kwargs=policy_kwargs, seed=0, **kwargs
        )

    def create_workload(self) -> Workload:
        model, n_envs = self.create_model(), self.config.n_envs
        if self.name == "REINFORCE":
            return create_learning_workload(model, self.config.episode_length * max(n_envs, model.n_episodes))
        n_steps = getattr(model, "n_steps", None)
        if isinstance(n_steps, int):
            return create_learning_workload(model, n_steps * n_envs)
        return create_learning_workload(model, 200 if n_envs == 1 else 10 * n_envs)


def create_baseline(name: str, config: CaseConfig) -> tuple[Any, int]:
    """Create the SB3 baseline of the algorithm ``name``, and return it with the batch size of its workload."""
    algorithm, kwargs, step_count = {
        "REINFORCE": (A2C, {"n_steps": 500}, 500),
        "ActorCritic": (A2C, {"n_steps": 1}, 5),
        "DPG": (DDPG, {"batch_size": 64, "learning_starts": 0, "buffer_size": 10_000}, 5),
        "NPG": (TRPO, {"n_steps": 1024 // config.n_envs}, 1024 // config.n_envs),
    }[name]
    policy_kwargs = {"net_arch": list(config.hidden_sizes)}
    model = algorithm("MlpPolicy", config.create_env(), policy_kwargs=policy_kwargs, seed=0, device="cpu", **kwargs)
    return model, step_count * config.n_envs


def append_squares(observation: np.ndarray) -> np.ndarray:
    return np.concatenate([observation, observation**2])


BASE_CONFIG, LINEAR_CONFIG = CaseConfig(), CaseConfig(hidden_sizes=())
CONFIGS = {
    "base": BASE_CONFIG,
    "8 environments": CaseConfig(n_envs=8),
    "64 environments": CaseConfig(n_envs=64),
    "400 observations": CaseConfig(n_observations=400),
    "256x256": CaseConfig(hidden_sizes=(256, 256)),
    "episodes of 10": CaseConfig(episode_length=10),
    "episodes of 10,000": CaseConfig(episode_length=10_000),
    "discrete actions": CaseConfig(actions="discrete"),
    "default threads": CaseConfig(threads=DEFAULT_THREADS),
    "linear": LINEAR_CONFIG,
}
FEATURES = {kind: kind for kind in ("tiles", "fourier", "rbf", "rff", "polynomial")} | {"own function": append_squares}
VARIANTS = {
    "REINFORCE": [{"baseline": baseline} for baseline in ("none", "mean", "leave_one_out")],
    "ActorCritic": [{"critic": "compatible"}, {"natural": True}, {"critic": "gtd"}, {"average_reward": True}],
    "DPG": [{"critic": critic} for critic in ("compatible", "gq", "lstsq", "q")]
    + [{"buffer_size": 10_000, "batch_size": 64, "learning_starts": 0}],
    "NPG": [{"critic": "lstsq"}],
}


def list_learn_cases() -> dict[str, FeatureCase]:
    all_cases = {}
    for name in BASELINES:
        cases = {label: FeatureCase(name, config) for label, config in CONFIGS.items()}
        if name == "DPG":
            del cases["discrete actions"]
        cases |= {
            f"linear, {label}": FeatureCase(name, LINEAR_CONFIG, features=features)
            for label, features in FEATURES.items()
        }
        cases["linear, onehot"] = FeatureCase(name, replace(LINEAR_CONFIG, n_observations=0), features="onehot")
        for kwargs in VARIANTS[name]:
            cases["{}={}".format(*next(iter(kwargs.items())))] = FeatureCase(name, BASE_CONFIG, kwargs)
        all_cases |= {f"learn: {name}, {label}": case for label, case in cases.items()}
    return all_cases


@cache
def measure_env_rate(config: CaseConfig) -> float:
    return measure_rates({"env_rate": create_env_workload(config.create_env())}, seconds=0.05)["env_rate"]


def time_learning(cases: dict[str, FeatureCase], results: ResultStore) -> None:
    """Time ``cases`` in groups that have the same algorithm and configuration, and therefore the same baseline."""
    for name, config in dict.fromkeys((case.name, case.config) for case in cases.values()):
        workloads = {
            label: case.create_workload() for label, case in cases.items() if (case.name, case.config) == (name, config)
        }
        torch.set_num_threads(config.threads)
        with threadpool_limits(config.threads):
            measured_rates = measure_rates(
                {**workloads, "baseline": create_learning_workload(*create_baseline(name, config))}, seconds=0.08
            )
        torch.set_num_threads(1)
        for label in workloads:
            rate_fields = {
                "rate": measured_rates[label],
                "baseline": BASELINES[name],
                "baseline_rate": measured_rates["baseline"],
            }
            results.add_row(
                {"case": label, **rate_fields, "env_rate": measure_env_rate(config), "threads": config.threads}
            )


def print_learn_results(results: ResultStore, cases: list[str]) -> None:
    table_rows = []
    for row in (row for case in cases for row in results.select_rows(case=case)):
        baseline_cells = [row["baseline"], row["baseline_rate"], format_ratio(row["rate"], row["baseline_rate"])]
        env_cells = [row["env_rate"], f"{row['rate'] / row['env_rate']:.0%}"]
        table_rows.append([row["case"], row["threads"], row["rate"], *baseline_cells, *env_cells])
    baseline_header = ["Baseline", "Baseline rate", "Ratio"]
    print_table(
        ["FeatureCase", "Threads", "Steps per second", *baseline_header, "Environment rate", "Fraction"], table_rows
    )


def create_call(model: Any, action: str) -> Callable[[], Any]:
    if action.startswith("predict"):
        observation = model.env.reset()[0]
        batch = observation if action == "predict 1" else np.array([observation] * 64)
        return partial(model.predict, batch, deterministic=True)
    if action == "save":
        return lambda: model.save(io.BytesIO())
    buffer = io.BytesIO()
    model.save(buffer)
    return lambda: type(model).load(io.BytesIO(buffer.getvalue()), device="cpu")


def time_calls(case: FeatureCase, action: str) -> Row:
    model, (baseline_model, step_count) = case.create_model().learn(1024), create_baseline(case.name, case.config)
    if action in ("save", "load"):  # An update creates the optimizer's state, which is part of the file.
        baseline_model.learn(step_count)
    measured_rates = measure_rates(
        {
            "rate": create_call_workload(create_call(model, action)),
            "baseline_rate": create_call_workload(create_call(baseline_model, action)),
        },
        0.03,
    )
    return {"baseline": type(baseline_model).__name__, **measured_rates}


def time_command() -> Row:
    def run_train_command(*command: str) -> None:
        with tempfile.TemporaryDirectory() as directory:
            flags = ["--env", "CartPole-v1", "-n", "10", "--eval-freq", "-1", "-f", directory]
            subprocess.run([sys.executable, "-m", *command, *flags], check=True, capture_output=True)

    commands = {"rate": ("sb3_pg", "train", "--algo", "ac"), "baseline_rate": ("rl_zoo3.train", "--algo", "a2c")}
    measured_rates = measure_rates(
        {
            field_name: create_call_workload(partial(run_train_command, *command))
            for field_name, command in commands.items()
        },
        sample_count=1,
    )
    return {"baseline": "the Zoo's train, A2C", **measured_rates}


def list_call_cases() -> dict[str, Callable[[], Row]]:
    cases = {name: FeatureCase(name, BASE_CONFIG) for name in BASELINES}
    cases["ActorCritic, 256x256"] = FeatureCase("ActorCritic", CONFIGS["256x256"])
    cases["ActorCritic, tiles"] = FeatureCase("ActorCritic", LINEAR_CONFIG, features="tiles")
    all_cases: dict[str, Callable[[], Row]] = {
        f"call: {action}, {label}": partial(time_calls, case, action)
        for action in ("predict 1", "predict 64", "save", "load")
        for label, case in cases.items()
    }
    return all_cases | {"call: the train command, 10 steps": time_command}


# name -> (configuration, timesteps). The last two keep the episodes per environment of SCALING_BASE.
SCALING_BASE = CaseConfig(n_envs=2, episode_length=100), 1_000
SCALED_CASES = {
    "steps": (SCALING_BASE[0], 10_000),
    "episode length": (replace(SCALING_BASE[0], episode_length=1_000), 10_000),
    "environments": (replace(SCALING_BASE[0], n_envs=20), 10_000),
}


@cache
def measure_time_and_memory(name: str, config: CaseConfig, step_count: int) -> tuple[float, float]:
    """Return the seconds that a new model trains for ``step_count`` timesteps, and its peak memory in megabytes."""
    case = FeatureCase(name, config, {"n_steps": 250} if name == "NPG" else {})
    run_warm_up, batch = case.create_workload()
    run_warm_up(batch)
    seconds = median(
        measure_seconds(case.create_model().learn, step_count) for _ in range(5 if step_count == SCALING_BASE[1] else 1)
    )
    tracemalloc.start()
    case.create_model().learn(step_count)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6


def measure_scaling(name: str, factor: str) -> Row:
    (seconds, megabytes), (scaled_seconds, scaled_megabytes) = (
        measure_time_and_memory(name, *SCALING_BASE),
        measure_time_and_memory(name, *SCALED_CASES[factor]),
    )
    return {"time": scaled_seconds / seconds, "memory": scaled_megabytes / megabytes, "megabytes": scaled_megabytes}


def main() -> None:
    args = create_argument_parser(__doc__).parse_args()
    scale_cases = {
        f"scale: {n}, 10x {factor}": partial(measure_scaling, n, factor) for n in BASELINES for factor in SCALED_CASES
    }
    learn_cases, call_cases, selected_scale_cases = (
        {label: case for label, case in cases.items() if args.filter.search(label)}
        for cases in (list_learn_cases(), list_call_cases(), scale_cases)
    )
    results = ResultStore("feature_matrix", ["case"])
    if not args.table:
        limit_to_one_thread()
        time_learning(learn_cases, results)
        for label, measure in call_cases.items():
            results.add_row({"case": label, **measure()})
        for label, measure in selected_scale_cases.items():
            results.add_row({"case": label, **measure()})

    print_learn_results(results, list(learn_cases))
    print_rate_ratios(results, call_cases)
    table_rows = []
    for row in (row for label in selected_scale_cases for row in results.select_rows(case=label)):
        ratios = row["time"], row["memory"]
        table_rows.append([row["case"], *(f"{format_number(r)}×" for r in ratios), row["megabytes"]])
    print_table(["FeatureCase", "Time", "Memory", "Peak, MB"], table_rows)


if __name__ == "__main__":
    main()
