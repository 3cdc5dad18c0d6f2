"""Train and evaluate one method with given learning rates on one task of Silver et al.'s figure 2."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from published.behavior import center_behavior_on_actor
from published.runner import continue_training
from sb3_pg import DPG, ActorCritic
from sb3_pg.checks import DivergenceError
from sb3_pg.envs import PuddleWorldEnv
from sb3_pg.envs.base import clip_scalar
from sb3_pg.envs.classic_control.mountain_car import MountainCarContinuousEnv
from sb3_pg.envs.classic_control.pendulum import PendulumEnv
from sb3_pg.loop.evaluation import run_compiled_evaluation

TILING_COUNT = 8


class TimedMountainCar(MountainCarContinuousEnv):
    """Continuous mountain car with the classic reward of −1 per step, instead of Gymnasium's goal and fuel rewards."""

    def transition(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, float, bool]:
        acceleration = self.power * clip_scalar(action[0], -1.0, 1.0) - self.gravity * math.cos(3 * state[0])
        position, speed, terminated = self._move_car(state[0], state[1] + acceleration)
        return (position, speed), -1.0, terminated


ENVIRONMENTS = {"mountain_car": TimedMountainCar, "pendulum": PendulumEnv, "puddle_world": PuddleWorldEnv}


class ControlTask(NamedTuple):
    env: str
    gamma: float
    total_timesteps: int
    time_limit: int
    eval_time_limit: int
    eval_episode_count: int


def make_environment(task: ControlTask, time_limit: int) -> Monitor:
    return Monitor(TimeLimit(ENVIRONMENTS[task.env](), time_limit))


def make_model(method: str, task: ControlTask, rates: Sequence[float], seed: int) -> DPG | ActorCritic:
    """
    Create the model for ``method`` on ``task``.

    :param rates: The learning rates of the actor, the value function and COPDAC-Q's w, multiplied by ``TILING_COUNT``
    """
    env: Any = make_environment(task, task.time_limit)
    std = math.sqrt(env.action_space.high[0])  # The variance is half the action range.
    policy_kwargs = {
        "features": {"kind": "tiles", "n_tilings": TILING_COUNT, "n_tiles": 6},
        "log_std_init": math.log(std),
    }
    common_kwargs: dict[str, Any] = {
        "preset": "textbook",
        "gamma": task.gamma,
        "learning_rate": rates[0] / TILING_COUNT,
        "critic_learning_rate": rates[1] / TILING_COUNT,
        "policy_kwargs": {**policy_kwargs, "std": "state" if method in ("sac", "offpac") else "fixed"},
        "seed": seed,
    }
    if method == "copdac":
        return DPG(
            "LinearPolicy", env, critic="compatible", auxiliary_learning_rate=rates[2] / TILING_COUNT, **common_kwargs
        )
    if method != "offpac":
        return ActorCritic("LinearPolicy", env, discount_updates=False, **common_kwargs)
    model = ActorCritic("LinearPolicy", env, behavior_policy=(0, std), auxiliary_learning_rate=0, **common_kwargs)
    center_behavior_on_actor(model)
    return model


def run_control(
    method: str, task: ControlTask, rates: Sequence[float], checkpoints: list[int], seed: int
) -> list[float]:
    """Train one model, and return the deterministic policy's return at each checkpoint, or NaN after divergence."""
    model = make_model(method, task, rates, seed)
    eval_env = DummyVecEnv([lambda: make_environment(task, task.eval_time_limit)])
    returns = [math.nan] * len(checkpoints)
    with suppress(DivergenceError), np.errstate(over="ignore", invalid="ignore"):
        for i, timestep in enumerate(checkpoints):
            continue_training(model, timestep - model.num_timesteps)
            eval_env.seed(1000 * (seed + 1))  # All methods and all checkpoints of a seed share their initial states.
            episodes = run_compiled_evaluation(model, eval_env, task.eval_episode_count, deterministic=True)
            assert episodes is not None
            returns[i] = float(np.mean(episodes[0]))
    return returns
