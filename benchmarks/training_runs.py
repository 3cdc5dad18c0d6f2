"""Build a model from a Zoo entry and measure its training time, excluding evaluations."""

import argparse
import contextlib
import io
import math
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import gymnasium as gym
import torch
from common import EVAL_GROWTH_FACTOR, FIRST_EVAL_TIMESTEP, ROOT, TARGET_RETURNS, TIME_LIMIT, ZOO_NAMES, Evaluator, Row
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import set_random_seed

#: The maximum number of timesteps between two checks of the deadline.
DEADLINE_CHECK_INTERVAL = 2000

warnings.filterwarnings("ignore", message=".*is out of date")


class StopTraining(Exception):
    """Raised to end a run. ARS ignores a callback's return value of False."""


class TrainingTimer(BaseCallback):
    """
    A callback that times training. It pauses to call ``checkpoint`` whenever the timestep count has grown by 25%.

    :param checkpoint: A function that returns True to end the run
    :param time_limit: The training time after which the run ends, in seconds
    """

    def __init__(self, checkpoint: Callable[[], bool], time_limit: float):
        super().__init__()
        self.checkpoint = checkpoint
        self.time_limit = time_limit
        self.next_eval_timestep = float(FIRST_EVAL_TIMESTEP)
        self.seconds = self.cpu_seconds = 0.0
        self.is_running = False

    def start_timer(self) -> None:
        self.is_running = True
        self.start_time, self.cpu_start_time = time.perf_counter(), time.process_time()
        self.deadline = self.start_time + self.time_limit - self.seconds

    def pause_timer(self) -> None:
        if self.is_running:
            self.seconds += time.perf_counter() - self.start_time
            self.cpu_seconds += time.process_time() - self.cpu_start_time
        self.is_running = False

    def idle_steps(self) -> int:
        """Return the number of steps that sb3_pg's algorithms may take before they call this callback again."""
        remaining_steps = min(self.next_eval_timestep - self.model.num_timesteps, DEADLINE_CHECK_INTERVAL)
        return math.ceil(remaining_steps / self.model.n_envs) - 1

    def _on_step(self) -> bool:
        if time.perf_counter() > self.deadline:
            raise StopTraining
        if self.num_timesteps >= self.next_eval_timestep:
            self.pause_timer()
            if self.checkpoint():
                raise StopTraining
            self.next_eval_timestep = EVAL_GROWTH_FACTOR * self.num_timesteps
            self.start_timer()
        return True


class TrainingRun:
    """
    A model that the Zoo built from a YAML entry, with its evaluator. :func:`open_training_run` creates one.

    :param manager: The Zoo's experiment manager, before ``setup_experiment``
    """

    def __init__(self, manager: ExperimentManager):
        self.manager = manager
        start_time = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            self.model, _ = manager.setup_experiment()
        self.setup_seconds = time.perf_counter() - start_time
        if manager.frame_stack or manager.vec_env_wrapper:
            raise ValueError(
                "Expected an entry without frame_stack and vec_env_wrapper, "
                f"got {manager.frame_stack!r} and {manager.vec_env_wrapper!r}"
            )
        self.evaluator = Evaluator(self._make_env)

    def _make_env(self) -> gym.Env:
        env = gym.make(self.manager.env_name.gym_id, disable_env_checker=True, **self.manager.env_kwargs)
        return self.manager.env_wrapper(env) if self.manager.env_wrapper else env

    def compute_score(self) -> float:
        """Return the deterministic policy's mean return on ``EVAL_SEEDS``."""
        return self.evaluator(self.model)

    def run_training(self, checkpoint: Callable[[], bool] = lambda: False, time_limit: float = math.inf) -> Row:
        """
        Train for the entry's ``n_timesteps``, and return a row with the run's identifiers, times and timestep count.

        :param checkpoint: A function that is called while ``self.timer`` is paused, and returns True to end the run
        :param time_limit: The training time after which the run ends, in seconds
        """
        self.timer = TrainingTimer(checkpoint, time_limit)
        self.timer.start_timer()
        with contextlib.suppress(StopTraining):
            self.model.learn(self.manager.n_timesteps, callback=[*self.manager.callbacks, self.timer])
        self.timer.pause_timer()
        return {
            "algo": self.manager.algo,
            "env": self.manager.env_name.gym_id,
            "seed": self.manager.seed,
            "seconds": round(self.timer.seconds, 4),
            "cpu_seconds": round(self.timer.cpu_seconds, 4),
            "setup_seconds": round(self.setup_seconds, 4),
            "steps": int(self.model.num_timesteps),
        }


@contextlib.contextmanager
def open_training_run(
    algo: str, env_id: str, seed: int, overrides: Row | None = None, config: Any = None
) -> Iterator[TrainingRun]:
    """
    Create a :class:`TrainingRun` with the Zoo's ``ExperimentManager``, and close its environment on exit.

    :param algo: The Zoo name of the algorithm
    :param env_id: The environment id
    :param seed: The seed of the run
    :param overrides: Values that replace those of the YAML entry, like the Zoo's ``--hyperparams``
    :param config: The path of a YAML file to use instead of the default one
    """
    if algo in ZOO_NAMES:
        from sb3_pg.zoo import register

        register()
        config = config or ROOT / "hyperparams" / f"{algo}.yml"
    set_random_seed(seed)
    with tempfile.TemporaryDirectory() as directory:
        manager = ExperimentManager(
            argparse.Namespace(),
            algo,
            env_id,
            directory,
            eval_freq=0,
            hyperparams=dict(overrides) if overrides else None,
            seed=seed,
            verbose=0,
            device="cpu",
            config=config and str(config),
        )
        run = TrainingRun(manager)
        try:
            yield run
        finally:
            run.model.env.close()


@cache
def warm_up_algorithm(algo: str, env_id: str) -> None:
    """Train a temporary model until its first update, once per process, so that timed runs load no code."""
    overrides = {"n_steps": 64} if algo in ("ppo", "trpo") else None
    with open_training_run(algo, env_id, 0, overrides) as run:
        weights: list[torch.Tensor] = []

        def has_updated_weights() -> bool:
            weights.append(torch.cat([p.detach().flatten() for p in run.model.policy.parameters()]))
            return not torch.equal(weights[0], weights[-1])

        run.run_training(has_updated_weights, time_limit=60)


def train_to_target(algo: str, env_id: str, seed: int) -> Row:
    """
    Train until the policy reaches the target return, or until the entry's ``n_timesteps`` or ``TIME_LIMIT``.

    :return: The row of :meth:`TrainingRun.run_training`, with ``solved``, the last ``score``, and ``curve``: the
        timestep, seconds and score of each evaluation
    """
    target = TARGET_RETURNS[env_id]
    outcome: Row = {"solved": False, "score": None, "curve": []}
    with open_training_run(algo, env_id, seed) as run:

        def evaluate_policy() -> bool:
            outcome.update(run.evaluator.check_target(run.model, target))
            point = [int(run.model.num_timesteps), round(run.timer.seconds, 3), round(outcome["score"], 1)]
            outcome["curve"].append(point)
            return outcome["solved"]

        timing = run.run_training(evaluate_policy, TIME_LIMIT)
        if not outcome["solved"] and timing["seconds"] < TIME_LIMIT:
            evaluate_policy()
    return outcome | timing


def repeat_run(saved_run: Row) -> Row:
    """Repeat ``saved_run`` for the same number of timesteps without evaluations, and return its timing row."""
    with open_training_run(saved_run["algo"], saved_run["env"], saved_run["seed"]) as run:
        timing = run.run_training(lambda: run.model.num_timesteps >= saved_run["steps"])
        actual, expected = (timing["steps"], run.compute_score()), (saved_run["steps"], saved_run["score"])
        if actual[0] != expected[0] or not math.isclose(actual[1], expected[1], abs_tol=1e-3):
            raise RuntimeError(f"Expected (steps, score) = {expected}, got {actual} for {timing}. Use `run --redo`.")
    return timing


def train_to_completion(algo: str, env_id: str, seed: int) -> Row:
    """Train for the entry's ``n_timesteps``, and return the timing row with the final ``score``."""
    with open_training_run(algo, env_id, seed) as run:
        return run.run_training() | {"score": run.compute_score()}
