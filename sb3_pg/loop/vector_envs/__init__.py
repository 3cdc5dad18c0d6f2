"""Adapts Gymnasium, EnvPool and SuperSuit vector environments to SB3's ``VecEnv``."""

from typing import Any

from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper

from sb3_pg.loop.vector_envs.attributes import is_from_package
from sb3_pg.loop.vector_envs.autoreset import NextStepAdapter, ResettingAdapter, SameStepAdapter, SuperSuitAdapter
from sb3_pg.loop.vector_envs.description import describe_sub_env
from sb3_pg.loop.vector_envs.partial_resets import can_reset_selected
from sb3_pg.loop.vector_envs.workers import protect_final_observations


def as_vec_env(env: Any) -> Any:
    """Wrap a Gymnasium vector environment, an EnvPool pool or a SuperSuit vector environment in a ``VecEnv``.

    Any other object is returned unchanged.
    """
    if isinstance(env, (VecEnv, VectorEnv)):
        _prepare_sub_envs(env)
    if isinstance(env, VecEnvWrapper):
        return _replace_supersuit_wrapper(env)
    if isinstance(env, VectorEnv):
        return _create_adapter(env)
    if is_from_package(env, "envpool"):
        raise ValueError(
            f"Expected an EnvPool pool with Gymnasium's vector interface, got {type(env).__name__}. Create it "
            "with envpool.make_gymnasium."
        )
    return env


def _prepare_sub_envs(env: Any) -> None:
    """Protect the final observations, and cache the description of the wrappers while the workers are running."""
    while isinstance(env, VecEnvWrapper):
        env = env.venv
    base_env = env.unwrapped if isinstance(env, VectorEnv) else env
    protect_final_observations(base_env)
    if isinstance(base_env, (SubprocVecEnv, AsyncVectorEnv)):
        describe_sub_env(base_env)


def _replace_supersuit_wrapper(env: VecEnv) -> VecEnv:
    """Replace SuperSuit's SB3 wrapper, which cannot be seeded and does not report truncation, with an adapter."""
    if not isinstance(env, VecEnvWrapper):
        return env
    if type(env).__module__.startswith("supersuit."):
        return SuperSuitAdapter(env.venv)
    env.venv = _replace_supersuit_wrapper(env.venv)
    return env


def _create_adapter(env: VectorEnv) -> VecEnv:
    if is_from_package(env.unwrapped, "supersuit"):
        return SuperSuitAdapter(env)
    if is_from_package(env.unwrapped, "envpool"):
        _check_pool(env.unwrapped)
    mode = _get_autoreset_mode(env)
    if mode is AutoresetMode.SAME_STEP:
        return SameStepAdapter(env)
    if mode is AutoresetMode.DISABLED or can_reset_selected(env):
        return ResettingAdapter(env)
    return NextStepAdapter(env)


def _get_autoreset_mode(env: VectorEnv) -> AutoresetMode:
    base_env = env.unwrapped
    if isinstance(base_env, (SyncVectorEnv, AsyncVectorEnv)) and env.metadata is base_env.metadata:
        return base_env.autoreset_mode  # Some versions share one metadata dict among all the instances of a task.
    return AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def _check_pool(pool: Any) -> None:
    if pool.is_async:
        raise ValueError(
            f"Expected a synchronous EnvPool pool with batch_size equal to num_envs={pool.num_envs}, got "
            f"batch_size={pool.config['batch_size']}. Omit batch_size."
        )
    if pool.config["max_num_players"] > 1:
        raise ValueError(
            f"Expected an EnvPool pool with max_num_players=1, got max_num_players={pool.config['max_num_players']}"
        )
