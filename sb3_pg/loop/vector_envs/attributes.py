"""Accesses the wrappers of a Gymnasium vector environment, and the attributes of its sub-environments."""

from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from stable_baselines3.common.env_util import is_wrapped

from sb3_pg.loop.vector_envs.batches import has_rows


def is_from_package(env: object, package: str) -> bool:
    """Return whether the class of ``env`` or one of its bases is defined in ``package``, without importing it."""
    return any(base.__module__.partition(".")[0] == package for base in type(env).__mro__)


def list_vector_wrappers(env: VectorEnv) -> list[VectorWrapper]:
    """List the vector wrappers of ``env``, outermost first."""
    return [env, *list_vector_wrappers(env.env)] if isinstance(env, VectorWrapper) else []


class VectorEnvAttributes:
    """Gets and sets attributes and calls methods by name, with one result per sub-environment."""

    def __init__(self, env: VectorEnv):
        self.wrappers, self.base_env, self.num_envs = list_vector_wrappers(env), env.unwrapped, env.num_envs

    def _find_owner(self, name: str) -> Any:
        """Return the wrapper or base environment that has ``name``, or None if it belongs to each sub-environment."""
        for wrapper in self.wrappers:
            if not hasattr(VectorWrapper, name) and hasattr(wrapper, name):
                return wrapper
        return None if isinstance(self.base_env, (SyncVectorEnv, AsyncVectorEnv)) else self.base_env

    def _call_sub_envs(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return list(self.base_env.call(name, *args, **kwargs))  # type: ignore[attr-defined]

    def _check_attribute(self, name: str) -> None:
        """Raise ``AttributeError`` if ``name`` is missing. Requesting it from a worker would terminate the worker."""
        if not self.has_attribute(name):
            raise AttributeError(f"The environments of {type(self.base_env).__name__} have no attribute {name!r}")

    def _check_all_selected(self, name: str, indices: list[int]) -> None:
        if sorted(indices) != list(range(self.num_envs)):
            raise ValueError(f"Expected indices to select all {self.num_envs} environments for {name!r}, got {indices}")

    def has_attribute(self, name: str) -> bool:
        owner = self._find_owner(name)
        return all(self._call_sub_envs("has_wrapper_attr", name)) if owner is None else hasattr(owner, name)

    def get_attribute(self, name: str, indices: list[int]) -> list[Any]:
        self._check_attribute(name)
        owner = self._find_owner(name)
        values = (
            self._call_sub_envs("get_wrapper_attr", name) if owner is None else [getattr(owner, name)] * self.num_envs
        )
        return [values[env_index] for env_index in indices]

    def set_attribute(self, name: str, value: Any, indices: list[int]) -> None:
        owner = self._find_owner(name)
        if owner is None and isinstance(self.base_env, SyncVectorEnv):
            for env_index in indices:
                self.base_env.envs[env_index].set_wrapper_attr(name, value)
            return
        self._check_all_selected(name, indices)
        if owner is None:
            self._call_sub_envs("set_wrapper_attr", name, value)
        else:
            setattr(owner, name, value)

    def call_method(self, name: str, indices: list[int], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Call a method for ``indices``. A batched method is called once, and a per-environment result is split."""
        owner = self._find_owner(name)
        if owner is None and isinstance(self.base_env, SyncVectorEnv):
            return [self.base_env.envs[env_index].get_wrapper_attr(name)(*args, **kwargs) for env_index in indices]
        self._check_attribute(name)
        self._check_all_selected(name, indices)
        result = self._call_sub_envs(name, *args, **kwargs) if owner is None else getattr(owner, name)(*args, **kwargs)
        return [result[env_index] if has_rows(result, self.num_envs) else result for env_index in indices]

    def is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: list[int]) -> list[bool]:
        """Return whether each sub-environment has the wrapper. The result is False for those in worker processes."""
        if isinstance(self.base_env, SyncVectorEnv):
            return [is_wrapped(self.base_env.envs[env_index], wrapper_class) for env_index in indices]
        return [False] * len(indices)
