"""Resets selected sub-environments of a Gymnasium vector environment, while the others continue.

``reset(options={"reset_mask": ...})`` is not sufficient. The vectorised CartPole ignores the mask,
``NormalizeObservation`` raises an error, and ``NormalizeReward`` and ``RecordEpisodeStatistics`` clear the state of all
environments. This module therefore resets the base environment, and then updates each wrapper.
"""

import time
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorObservationWrapper, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList, NormalizeObservation, NormalizeReward, RecordEpisodeStatistics

from sb3_pg.loop.vector_envs.attributes import is_from_package, list_vector_wrappers
from sb3_pg.loop.vector_envs.batches import Info, select_rows, split_infos

#: The modules of Gymnasium's wrappers that apply a function and keep no state.
_STATELESS_WRAPPER_MODULES = {
    f"gymnasium.wrappers.vector.vectorize_{suffix}" for suffix in ("action", "observation", "reward")
}
_OTHER_KNOWN_WRAPPERS = {DictInfoToList, NormalizeObservation, NormalizeReward, RecordEpisodeStatistics}


def has_known_wrappers(env: VectorEnv) -> bool:
    """Return whether this module can update the episode state of every wrapper. Subclasses are not supported."""
    wrapper_classes = {type(wrapper) for wrapper in list_vector_wrappers(env)}
    return all(
        wrapper_class.__module__ in _STATELESS_WRAPPER_MODULES
        for wrapper_class in wrapper_classes - _OTHER_KNOWN_WRAPPERS
    )


def keeps_pending_autoreset(base_env: VectorEnv) -> bool:
    """Return whether a done sub-environment autoresets at its next step, even after an explicit reset."""
    return isinstance(base_env, AsyncVectorEnv) and not base_env.shared_memory


def can_reset_selected(env: VectorEnv) -> bool:
    """Return whether ``reset_selected_envs`` can replace the next-step autoreset of ``env``."""
    base_env = env.unwrapped
    supports_mask = isinstance(base_env, (SyncVectorEnv, AsyncVectorEnv)) and not keeps_pending_autoreset(base_env)
    is_supported = supports_mask or is_from_package(base_env, "envpool") or type(base_env) is CartPoleVectorEnv
    return is_supported and has_known_wrappers(env)


def reset_selected_envs(
    wrappers: list[VectorWrapper], base_env: VectorEnv, reset_mask: np.ndarray
) -> tuple[Any, list[Info]]:
    """Reset the environments where ``reset_mask`` is True. Only their rows of the observations and infos are valid."""
    observations, infos = _reset_base_env(base_env, reset_mask)
    for wrapper in reversed(wrappers):
        observations = _apply_wrapper_reset(wrapper, observations, reset_mask)
    return observations, infos


def _reset_base_env(base_env: VectorEnv, reset_mask: np.ndarray) -> tuple[Any, list[Info]]:
    if type(base_env) is CartPoleVectorEnv:
        return _reset_cart_poles(base_env, reset_mask), [{} for _ in reset_mask]
    observations, infos = base_env.reset(options={"reset_mask": reset_mask.copy()})
    if not is_from_package(base_env, "envpool"):
        return observations, split_infos(infos, len(reset_mask))
    # EnvPool returns rows only for the reset environments. Fill the other rows with duplicates.
    rows = np.maximum(np.cumsum(reset_mask) - 1, 0)
    reset_infos = split_infos(infos, int(reset_mask.sum()))
    return select_rows(observations, rows), [reset_infos[row] for row in rows.tolist()]


def _reset_cart_poles(env: Any, reset_mask: np.ndarray) -> np.ndarray:
    """Reset the masked environments as an autoreset would, with the same random numbers. Return all observations."""
    env.state[:, reset_mask] = env.np_random.uniform(env.low, env.high, (len(env.state), reset_mask.sum()))
    env.steps[reset_mask] = 0
    env.prev_done[reset_mask] = False
    return env.state.T.astype(np.float32)


def _apply_wrapper_reset(wrapper: VectorWrapper, observations: Any, reset_mask: np.ndarray) -> Any:
    """Update ``wrapper`` as an autoreset step would, and return ``observations`` after its transformation."""
    if isinstance(wrapper, NormalizeObservation):
        return _normalize_reset_observations(wrapper, observations, reset_mask)
    if isinstance(wrapper, VectorObservationWrapper):
        return wrapper.observations(observations)
    if isinstance(wrapper, RecordEpisodeStatistics):
        wrapper.prev_dones = np.zeros_like(reset_mask)
        wrapper.episode_returns[reset_mask] = 0
        wrapper.episode_lengths[reset_mask] = 0
        wrapper.episode_start_times[reset_mask] = time.perf_counter()
    if isinstance(wrapper, NormalizeReward):
        wrapper._prev_dones = np.zeros(len(reset_mask), np.float32)
    return observations


def _normalize_reset_observations(
    wrapper: NormalizeObservation, observations: np.ndarray, reset_mask: np.ndarray
) -> np.ndarray:
    """Normalise ``observations``. Only the masked rows update the statistics, which already include the others."""
    updates_statistics = wrapper.update_running_mean
    if updates_statistics:
        wrapper.obs_rms.update(observations[reset_mask])
    wrapper.update_running_mean = False
    normalized = wrapper.observations(observations)
    wrapper.update_running_mean = updates_statistics
    return normalized
