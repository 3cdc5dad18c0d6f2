"""Copies, indexes and splits the batched observations and infos of a vector environment."""

from typing import Any

import numpy as np
from gymnasium import spaces

Info = dict[str, Any]


def copy_observations(observations: Any, space: spaces.Space) -> Any:
    """Copy ``observations`` in the dtypes of ``space``. A vector environment may reuse its arrays at the next step."""
    if isinstance(space, spaces.Dict):
        return {key: copy_observations(observations[key], subspace) for key, subspace in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(
            copy_observations(values, subspace) for values, subspace in zip(observations, space.spaces, strict=True)
        )
    return np.array(observations, space.dtype)


def select_rows(observations: Any, rows: Any) -> Any:
    """Return a copy of the observations at ``rows``, which is an index or an array of indices."""
    if isinstance(observations, dict):
        return {key: select_rows(component, rows) for key, component in observations.items()}
    if isinstance(observations, tuple):
        return tuple(select_rows(component, rows) for component in observations)
    return observations[rows].copy()


def assign_rows(target: Any, source: Any, rows: np.ndarray) -> None:
    """Copy the observations at ``rows`` from the batch ``source`` to the batch ``target``."""
    if isinstance(target, dict):
        for key, component in target.items():
            assign_rows(component, source[key], rows)
    elif isinstance(target, tuple):
        for component, values in zip(target, source, strict=True):
            assign_rows(component, values, rows)
    else:
        target[rows] = np.asarray(source)[rows]


def has_rows(value: Any, n_envs: int) -> bool:
    """Return whether ``value`` is an array, list or tuple of length ``n_envs``."""
    if isinstance(value, np.ndarray):
        return value.shape[:1] == (n_envs,)
    return isinstance(value, (list, tuple)) and len(value) == n_envs


def split_infos(infos: Info | list[Info], n_envs: int) -> list[Info]:
    """Split batched infos into a new dict per environment. Gymnasium's ``"_key"`` is the mask for ``"key"``."""
    if not isinstance(infos, dict):
        return [dict(info) for info in infos]
    env_infos: list[Info] = [{} for _ in range(n_envs)]
    for key, value in infos.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in infos:
            continue
        values, presence_mask = _split_value(value, n_envs), infos.get(f"_{key}")
        for env_index in range(n_envs) if presence_mask is None else np.nonzero(presence_mask)[0].tolist():
            env_infos[env_index][key] = values[env_index]
    return env_infos


def _split_value(value: Any, n_envs: int) -> Any:
    if isinstance(value, dict):
        return split_infos(value, n_envs)
    if not has_rows(value, n_envs):
        return [value] * n_envs
    if isinstance(value, np.ndarray):
        return value.tolist() if value.ndim == 1 else value.copy()
    return value
