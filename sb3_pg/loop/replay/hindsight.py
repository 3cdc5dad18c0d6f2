"""Validates the arguments and the goal environment of SB3's ``HerReplayBuffer``."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.her.goal_selection_strategy import KEY_TO_GOAL_STRATEGY

from sb3_pg import checks

_GOAL_KEYS = ("achieved_goal", "desired_goal")


def check_arguments(kwargs: dict[str, Any], space: spaces.Space) -> dict[str, Any]:
    """Return the validated ``replay_buffer_kwargs``. Raise ``ValueError`` if ``space`` is not a goal environment's."""
    if not (isinstance(space, spaces.Dict) and set(_GOAL_KEYS) <= set(space.spaces)):
        raise ValueError(f"HerReplayBuffer needs a Dict observation space with the keys {_GOAL_KEYS}, got {space}")
    achieved_shape, desired_shape = (space[key].shape for key in _GOAL_KEYS)
    if achieved_shape != desired_shape:
        raise ValueError(
            f"HerReplayBuffer needs achieved_goal and desired_goal of one shape, got {achieved_shape} and "
            f"{desired_shape}"
        )
    if isinstance(strategy := kwargs.get("goal_selection_strategy"), str):
        checks.choice(*KEY_TO_GOAL_STRATEGY)("goal_selection_strategy", strategy.lower())
    if "n_sampled_goal" in kwargs:
        checks.positive("n_sampled_goal", kwargs["n_sampled_goal"])
    return kwargs


def set_goal_env(buffer: Any, env: VecEnv | None) -> None:
    """If ``buffer`` is a ``HerReplayBuffer``, make it compute rewards with ``env``, after validating that."""
    if not isinstance(buffer, HerReplayBuffer) or env is None:
        return
    if not env.has_attr("compute_reward"):
        raise ValueError(
            "HerReplayBuffer needs an environment with a method compute_reward(achieved_goal, desired_goal, info), "
            "but this one has no attribute compute_reward"
        )
    # An exception would end a worker process, and the infos that the method reads are not known before a step.
    if isinstance(env.unwrapped, DummyVecEnv) and not buffer.copy_info_dict:
        _check_vectorized_reward(env, buffer)
    buffer.env = env


def _check_vectorized_reward(env: VecEnv, buffer: HerReplayBuffer) -> None:
    """Raise ``ValueError`` if ``compute_reward`` handles one pair of goals but not a batch."""
    goal_shape = buffer.obs_shape["desired_goal"]
    goals = np.zeros((max(goal_shape) + 1, *goal_shape), buffer.observation_space["desired_goal"].dtype)

    def compute_rewards(goal: np.ndarray, info: Any) -> Any:
        try:
            with np.errstate(all="ignore"):
                return env.env_method("compute_reward", goal.copy(), goal.copy(), info, indices=[0])[0]
        except Exception as error:  # The user's method may raise any exception.
            return error

    rewards = compute_rewards(goals, [{} for _ in goals])
    if isinstance(rewards, np.ndarray) and rewards.size == len(goals):
        return
    # If both calls raise, the method may only need a reset, or other goals.
    if not (isinstance(rewards, Exception) and isinstance(compute_rewards(goals[0], {}), Exception)):
        raise ValueError(
            f"HerReplayBuffer needs a vectorized compute_reward: for goals of shape {goals.shape}, expected an array "
            f"of shape ({len(goals)},), got {rewards!r}"
        )
