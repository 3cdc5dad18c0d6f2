"""Describes an environment's wrappers as JSON data, which a model file stores for analysis and export."""

import json
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, VectorRewardWrapper
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper, VecFrameStack

from sb3_pg.loop.vector_envs.adapter import VectorAdapter
from sb3_pg.loop.vector_envs.attributes import list_vector_wrappers
from sb3_pg.loop.vector_envs.workers import map_sub_envs

#: ``name`` is the import path of a class. The records of ``VecFrameStack`` and the base environment have more keys.
WrapperRecord = dict[str, Any]
_CACHE_ATTRIBUTE = "_sb3_pg_layers"


def _create_record(instance: Any) -> WrapperRecord:
    return {"name": f"{type(instance).__module__}.{type(instance).__name__}"}


def _describe_frame_stack(wrapper: VecFrameStack) -> WrapperRecord:
    stacked_obs: Any = wrapper.stacked_obs
    space: Any = wrapper.observation_space
    components = (
        [stacked_obs.sub_stacked_observations[key] for key in space]
        if isinstance(space, gym.spaces.Dict)
        else [stacked_obs]
    )
    return {
        "frames": int(stacked_obs.n_stack),
        "channels_first": [bool(component.channels_first) for component in components],
    }


def _describe_make_arguments(env: gym.Env, step_limits: list[int]) -> WrapperRecord:
    """Return ``{"make": arguments}`` if ``gym.make`` created ``env`` from JSON-serialisable arguments, else ``{}``."""
    spec = env.spec
    if not isinstance(spec, gym.envs.registration.EnvSpec):
        return {}
    kwargs = {name: value for name, value in spec.kwargs.items() if name != "render_mode"}
    try:
        return {
            "make": json.loads(json.dumps({**kwargs, "id": spec.id, "max_episode_steps": min(step_limits, default=-1)}))
        }
    except TypeError, ValueError:
        return {}


def _describe_single_env(env: gym.Env) -> list[WrapperRecord]:
    records: list[WrapperRecord] = []
    step_limits: list[int] = []
    while isinstance(env, gym.Wrapper):
        records += [] if isinstance(env, gym.RewardWrapper) else [_create_record(env)]
        step_limits += [int(vars(env)["_max_episode_steps"])] if vars(env).get("_max_episode_steps") else []
        env = env.env
    return [
        *records,
        _create_record(env) | (_describe_make_arguments(env, step_limits) if isinstance(env, gym.Env) else {}),
    ]


def describe_sub_env(vector_env: Any) -> list[WrapperRecord]:
    """Return the records of the first sub-environment, or that of ``vector_env`` if it is not accessible.

    The records from a worker process are cached, because a model may be saved after its workers have exited.

    :param vector_env: An unwrapped ``VecEnv`` or Gymnasium vector environment.
    """
    records = vars(vector_env).get(_CACHE_ATTRIBUTE) or next(iter(map_sub_envs(vector_env, _describe_single_env)), None)
    if isinstance(vector_env, (SubprocVecEnv, AsyncVectorEnv)):
        setattr(vector_env, _CACHE_ATTRIBUTE, records)
    return records or [_create_record(vector_env)]


def describe_env(env: VecEnv) -> list[WrapperRecord]:
    """Return a record for each wrapper, outermost first, followed by that of the base environment."""
    records: list[WrapperRecord] = []
    while isinstance(env, VecEnvWrapper):
        records.append(_create_record(env) | (_describe_frame_stack(env) if type(env) is VecFrameStack else {}))
        env = env.venv
    if not isinstance(env, VectorAdapter):
        return [*records, *describe_sub_env(env)]
    records += [
        _create_record(wrapper)
        for wrapper in list_vector_wrappers(env.vector_env)
        if not isinstance(wrapper, VectorRewardWrapper)
    ]
    return [*records, *describe_sub_env(env.vector_env.unwrapped)]
