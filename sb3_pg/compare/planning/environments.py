"""Build and validate an ``EnvConfig`` from an environment id or a factory."""

import importlib
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from rl_zoo3.exp_manager import EnvironmentName
from stable_baselines3.common.preprocessing import is_image_space

from sb3_pg.compare.names import make_slug
from sb3_pg.compare.records import EnvConfig
from sb3_pg.compare.storage.dependencies import get_tracker, record_inputs
from sb3_pg.compare.storage.fingerprint import compute_fingerprint

#: A factory is registered under a separate id, because it may call ``gym.make`` with its display name.
FACTORY_ID = "sb3_pg_compare/Factory-v0"


def build_env_config(name: str, source: str | Callable[..., gym.Env], kwargs: dict[str, Any]) -> EnvConfig:
    """Create the environment once with ``kwargs``, and record its spec, time limit, threshold and fingerprint."""
    try:
        _import_entry_point(source)
        with record_inputs():
            spec, env = _create_env(name, source, kwargs)
    except (gym.error.Error, ImportError) as error:
        raise ValueError(f"Cannot make the environment {name!r}: {error}") from error
    except TypeError as error:
        if not kwargs:
            raise
        raise ValueError(f"Cannot make the environment {name!r} with the env_kwargs {kwargs}: {error}") from error
    directory_name = str(EnvironmentName(name.rpartition(":")[2])) if name == source else make_slug(name)

    with env:
        layers = [env]
        while isinstance(layers[-1], gym.Wrapper):
            layers.append(layers[-1].env)
        time_limits = [
            vars(layer)["_max_episode_steps"] for layer in layers[:-1] if "_max_episode_steps" in vars(layer)
        ]
        instance_spec = env.unwrapped.spec
        reward_threshold = instance_spec.reward_threshold if instance_spec else None
        implementations = [_load_entry_point(spec), _load_entry_point(instance_spec), *map(type, layers)]
        get_tracker().add_roots([spec, instance_spec, implementations])
        get_tracker().add_library_class(type(env.unwrapped))
        digest = compute_fingerprint(
            [spec, instance_spec, implementations, time_limits, str(env.observation_space), str(env.action_space)]
        )
        if isinstance(env.observation_space, gym.spaces.Dict):
            policy = "MultiInputPolicy"
        else:
            policy = "CnnPolicy" if is_image_space(env.observation_space) else "MlpPolicy"
    return EnvConfig(
        name, directory_name, spec, min(time_limits, default=None), reward_threshold, digest, policy, kwargs
    )


def _import_entry_point(source: Any) -> None:
    """Import the modules of an id, so that their values are captured before an environment can change them."""
    if isinstance(source, str):
        module, _, env_id = source.rpartition(":")
        if module:
            importlib.import_module(module)
        _load_entry_point(gym.spec(env_id))


def _create_env(name: str, source: Any, kwargs: dict[str, Any]) -> tuple[EnvSpec, gym.Env]:
    """Return the spec and an instance of ``source``, which is an environment id or a factory."""
    if isinstance(source, str):
        spec = gym.spec(source.rpartition(":")[2])
        return spec, spec.make(**kwargs)
    if not callable(source):
        raise ValueError(f"{name!r} must be an environment id or a function that makes one, got {source!r}.")

    kwargs = dict(kwargs)
    time_limit = kwargs.pop("max_episode_steps", None)  # An argument of gym.make, not of the factory
    env = source(**kwargs)
    if not isinstance(env, gym.Env):
        raise ValueError(f"The factory of {name!r} must return one gymnasium.Env, got {type(env).__name__}.")
    with source(**kwargs) as second_env:
        if second_env.unwrapped is env.unwrapped:
            raise ValueError(
                f"The factory of {name!r} must make a new environment at each call, got the same instance twice."
            )
    spec = EnvSpec(FACTORY_ID, lambda **kwargs: source(**kwargs), disable_env_checker=True)
    return spec, gym.wrappers.TimeLimit(env, time_limit) if time_limit else env


def _load_entry_point(spec: EnvSpec | None) -> Any:
    """Load the entry point of ``spec`` if it is a string, which may name a notebook's object. Otherwise return None."""
    return load_env_creator(spec.entry_point) if spec and isinstance(spec.entry_point, str) else None


def get_entry_name(env_config: EnvConfig) -> str:
    """Return the key of the environment's entry in a hyperparameter file."""
    return env_config.spec.id if env_config.name.rpartition(":")[2] == env_config.spec.id else env_config.name
