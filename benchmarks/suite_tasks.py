"""The tasks of the suite, and the returns that map to normalized scores of 0 and 1."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import gymnasium as gym
import held_out_tasks
import numpy as np
import tasks
from common import Evaluator, FunctionModel
from gymnasium.spaces import Box
from gymnasium.wrappers import TimeLimit

#: The returns that map to normalized scores of 0 and 1.
GYMNASIUM_SCORE_RANGES = {
    "LunarLander-v3": (-200, 200),
    "LunarLanderContinuous-v3": (-200, 200),
    "InvertedDoublePendulum-v5": (0, 9000),
    "Hopper-v5": (0, 2500),
    "Walker2d-v5": (0, 2500),
    "HalfCheetah-v5": (0, 4500),
    "BipedalWalker-v3": (-100, 250),
}
HELD_OUT_TASKS = {env_class.__name__: env_class for env_class in held_out_tasks.TASKS}
COMPILED_TASKS = {env_class.__name__: env_class for env_class in tasks.TASKS} | HELD_OUT_TASKS
CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
TARGET_RETURNS = {CARTPOLE: 475, PENDULUM: -250}
#: Tuples of algorithm, policy, task and timesteps.
CLASSIC_CASES = [
    *((algo, policy, CARTPOLE, 200_000) for algo in ("REINFORCE", "ActorCritic") for policy in ("linear", "mlp")),
    *((algo, policy, PENDULUM, 200_000) for algo in ("ActorCritic", "DPG") for policy in ("mlp", "tiles")),
    *(("NPG", policy, CARTPOLE, 100_000) for policy in ("mlp", "linear")),
    *(("NPG", policy, PENDULUM, 100_000) for policy in ("mlp", "rff")),
]
BREAKOUT = "MinAtar/Breakout-v1"
#: The timesteps of each held-out Gymnasium task.
UNTUNED_TIMESTEPS = dict.fromkeys(
    ["Ant-v5", "Reacher-v5", "Swimmer-v5", "MountainCarContinuous-v0", "Taxi-v4", BREAKOUT], 200_000
)


def make_env(task: str) -> gym.Env:
    if task in COMPILED_TASKS:
        return TimeLimit(COMPILED_TASKS[task](), COMPILED_TASKS[task].episode_length)
    if task == BREAKOUT:
        from minatar.gym import BaseEnv

        return TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 2000)
    return gym.make(task)


@cache
def has_box_actions(task: str) -> bool:
    return isinstance(make_env(task).action_space, Box)


def create_controller(compute_action: Callable[[np.ndarray], Any], space: gym.Space) -> FunctionModel:
    """Wrap a function of one observation as a model, and clip its actions to ``space`` if that is a ``Box``."""

    def compute_actions(observations: np.ndarray) -> np.ndarray:
        actions = np.array([compute_action(observation) for observation in observations])
        return np.clip(actions, space.low, space.high) if isinstance(space, Box) else actions

    return FunctionModel(compute_actions)


def list_constant_actions(task: str, space: Any) -> list[Any]:
    """Return all discrete actions, a 9×9 grid for two components, or else 61 points on the diagonal of ``space``."""
    if not isinstance(space, Box):
        return list(range(space.n))
    if task == "Aim":
        return [(space.low + space.high) / 2]
    if space.shape == (2,):
        return [space.low + (space.high - space.low) * np.array(cell) / 8 for cell in np.ndindex(9, 9)]
    return list(np.linspace(space.low, space.high, 61))


@cache
def get_score_range(task: str) -> tuple[float, float]:
    """Return the returns that map to 0 and 1. A compiled task uses its best constant action and its controller."""
    if task in GYMNASIUM_SCORE_RANGES:
        return GYMNASIUM_SCORE_RANGES[task]
    task_env, evaluator = COMPILED_TASKS[task](), Evaluator(partial(make_env, task))
    space = task_env.action_space
    best_constant_return = max(
        evaluator(create_controller(lambda _, action=action: action, space))
        for action in list_constant_actions(task, space)
    )
    return best_constant_return, evaluator(create_controller(task_env.compute_reference_action, space))


def normalize_score(task: str, score: float) -> float:
    low, high = get_score_range(task)
    return min(max((score - low) / (high - low), 0.0), 1.0)
