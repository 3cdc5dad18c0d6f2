"""Copying of a model and its environment, so that an analysis leaves the originals unchanged."""

import io
from contextlib import suppress
from copy import deepcopy
from typing import Any

import gymnasium as gym
from gymnasium.utils import EzPickle
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecMonitor,
    VecNormalize,
    VecVideoRecorder,
    unwrap_vec_normalize,
)

from sb3_pg.algorithms import PolicyGradient
from sb3_pg.analysis.exact.problem import EnvLike

_PASS_ENV_HINT = "Pass env= with a second instance."


class EnvCopyError(ValueError):
    """Raised when an environment cannot be copied."""


def _copy_ezpickle_env(env: Any, memo: dict[int, Any]) -> None:
    """Add a copy of ``env`` with its current attributes to the ``deepcopy`` memo.

    ``EzPickle`` restores only the constructor's arguments. An uncopyable attribute keeps the constructor's value.
    """
    clone = deepcopy(env, memo)
    for name, value in vars(env).items():
        attempt_memo = dict(memo)  # A failed copy leaves incomplete objects in its memo.
        with suppress(Exception):
            vars(clone)[name] = deepcopy(value, attempt_memo)
            memo.update(attempt_memo)


def _copy_dummy_vec_env(env: VecEnv, only_first: bool = False) -> Any:
    """Deep-copy a ``DummyVecEnv``, or only its first environment, without the file writers of its ``Monitor``s."""
    if not isinstance(env, DummyVecEnv):
        raise EnvCopyError(
            f"The model's environment is a {type(env).__name__}, which cannot be copied. {_PASS_ENV_HINT}"
        )
    memo: dict[int, Any] = {}
    for layer in env.envs:
        while isinstance(layer, gym.Wrapper):
            if isinstance(layer, Monitor):
                memo[id(layer.results_writer)] = None
            layer = layer.env
    try:
        for sub_env in env.envs[: 1 if only_first else None]:
            if isinstance(sub_env.unwrapped, EzPickle):
                _copy_ezpickle_env(sub_env.unwrapped, memo)
        return deepcopy(env.envs[0] if only_first else env, memo)
    except Exception as error:  # deepcopy of a window, a socket or a simulator handle can raise any exception type.
        raise EnvCopyError(f"The model's environment cannot be copied ({error}). {_PASS_ENV_HINT}") from error


def copy_first_env(env: VecEnv) -> gym.Env:
    """Return a copy of the first environment in ``env``. Its ``Monitor`` writes no file."""
    return _copy_dummy_vec_env(env.unwrapped, only_first=True)


def _isolate_env(env: Any, model_env: VecEnv | None) -> Any:
    """Return ``env`` with copies of its vector wrappers, which write no files and update no statistics.

    The wrapped environments are copied too if ``model_env`` shares any of them.
    """
    if isinstance(env, VecMonitor | VecVideoRecorder):
        return _isolate_env(env.venv, model_env)
    if isinstance(env, VecEnvWrapper):
        # deepcopy of the wrapper would recurse, because its __getattr__ reads venv before that attribute is set.
        wrapper = object.__new__(type(env))
        state = deepcopy({**vars(env), "venv": None, "class_attributes": None})
        vars(wrapper).update(state, venv=_isolate_env(env.venv, model_env), class_attributes=env.class_attributes)
        if isinstance(wrapper, VecNormalize):
            wrapper.training = False
        return wrapper
    if isinstance(env, gym.Env):
        env = DummyVecEnv([lambda sub_env=env: sub_env])  # type: ignore[misc]
    is_shared = model_env is not None and _get_base_env_ids(env) & _get_base_env_ids(model_env)
    return _copy_dummy_vec_env(env) if is_shared else env


def _get_base_env_ids(env: VecEnv) -> set[int]:
    """Return the ``id`` of each unwrapped environment that ``env.step`` modifies."""
    base_vec_env = env.unwrapped
    if isinstance(base_vec_env, DummyVecEnv):
        return {id(sub_env.unwrapped) for sub_env in base_vec_env.envs}
    return {id(base_vec_env)}


def copy_model(model: PolicyGradient, env: EnvLike | None, seed: int, overrides: dict[str, Any]) -> PolicyGradient:
    """Return a copy of ``model`` with ``overrides`` applied and logging off, on ``env`` or a copy of ``model.env``."""
    if not isinstance(model, PolicyGradient):
        raise TypeError(f"model must be an sb3_pg model, got {type(model).__name__}")
    source_env: Any = gym.make(env) if isinstance(env, str) else model.env if env is None else env
    if source_env is None:
        raise ValueError("model.env is None, so env= is required")
    isolated_env = _isolate_env(source_env, model.env)
    if model.get_vec_normalize_env() is not None and unwrap_vec_normalize(isolated_env) is None:
        raise ValueError("The model uses VecNormalize, so env must have one with the same statistics, but it has none")
    archive = io.BytesIO()
    model.save(archive)
    model_copy = type(model).load(
        archive, isolated_env, model.device, **{"seed": seed, "verbose": 0, "tensorboard_log": None, **overrides}
    )
    model_copy.set_logger(Logger(None, []))
    replay_buffer = getattr(model, "replay_buffer", None)
    if (
        replay_buffer is not None
        and replay_buffer.n_envs == model_copy.n_envs
        and getattr(model_copy, "buffer_size", 0)
    ):
        model_copy.replay_buffer = deepcopy(replay_buffer)  # type: ignore[attr-defined]
    return model_copy
