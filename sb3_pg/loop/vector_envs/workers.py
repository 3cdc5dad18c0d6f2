"""Run a function on each sub-environment of a vector environment, including those in worker processes."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from stable_baselines3.common.vec_env import SubprocVecEnv

_CALL_ATTRIBUTE = "_sb3_pg_worker_call"


def map_sub_envs(vector_env: Any, function: Callable[[gym.Env], Any]) -> list[Any]:
    """Return ``function(env)`` for each sub-environment, or an empty list if they are not accessible.

    :param vector_env: An unwrapped ``VecEnv`` or Gymnasium vector environment.
    :param function: A module-level function. It must not raise, because an exception terminates a worker process.
    """
    call_method: Callable[..., Any]
    if isinstance(vector_env, SubprocVecEnv):
        if vector_env.closed or vector_env.waiting:
            return []
        call_method = vector_env.env_method
    elif isinstance(vector_env, AsyncVectorEnv):
        if vector_env.closed:
            return []
        call_method = vector_env.call
    else:
        sub_envs = vars(vector_env).get("envs")  # As in DummyVecEnv and SyncVectorEnv.
        return [function(env) for env in sub_envs] if isinstance(sub_envs, (list, tuple)) else []
    call_method("__setattr__", _CALL_ATTRIBUTE, partial(_call_in_worker, function))
    results = call_method(_CALL_ATTRIBUTE)
    call_method("__delattr__", _CALL_ATTRIBUTE)
    return list(results)


def _call_in_worker(function: Callable[[gym.Env], Any]) -> Any:
    """Call ``function`` with the outermost wrapper, which is a local variable of the worker's command loop.

    Neither worker protocol can pass the environment as an argument, and it may not be picklable.
    """
    frame = inspect.currentframe()
    while frame is not None:
        for value in frame.f_locals.values():
            if isinstance(value, gym.Env) and _CALL_ATTRIBUTE in vars(value):
                return function(value)
        frame = frame.f_back
    return None


def protect_final_observations(vector_env: Any) -> None:
    """Copy each final observation before an autoreset in the same step can overwrite its array.

    :param vector_env: An unwrapped ``VecEnv`` or Gymnasium vector environment.
    """
    if isinstance(vector_env, SubprocVecEnv) or (
        isinstance(vector_env, (SyncVectorEnv, AsyncVectorEnv))
        and vector_env.autoreset_mode is gym.vector.AutoresetMode.SAME_STEP
    ):
        map_sub_envs(vector_env, _patch_step)


def _patch_step(env: gym.Env) -> None:
    if getattr(env.step, "func", None) is not _step_and_copy:
        vars(env)["step"] = partial(_step_and_copy, env.step)


def _step_and_copy(step: Callable[[Any], tuple[Any, ...]], action: Any) -> tuple[Any, ...]:
    observation, reward, terminated, truncated, info = step(action)
    return deepcopy(observation) if terminated or truncated else observation, reward, terminated, truncated, info
