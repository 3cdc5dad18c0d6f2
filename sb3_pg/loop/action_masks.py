"""Reads action masks through sb3-contrib's ``action_masks`` protocol."""

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.envs.spaces import has_discrete_part


def has_masks(env: VecEnv) -> bool:
    """Return whether the environments provide masks for discrete actions.

    Return False if ``has_attr`` or ``env_method`` is missing or a stub, as in some adapters of batched simulators.
    """
    if not has_discrete_part(env.action_space):
        return False
    try:
        has_method = env.has_attr("action_masks")
    except Exception:
        return False
    if not has_method:
        return False
    try:
        masks = env.env_method("action_masks")
    except NotImplementedError:
        return False
    except AttributeError as error:
        if error.name in ("action_masks", "env_method") or "'action_masks'" in str(error):
            return False
        raise  # An error inside an existing ``action_masks`` method must not disable masking.
    return masks is not None and any(mask is not None for mask in masks)


def read_masks(env: VecEnv, mask_size: int) -> np.ndarray:
    """Return the boolean masks of all environments, of shape (n_envs, mask_size)."""
    masks = [np.asarray(mask, dtype=bool).ravel() for mask in env.env_method("action_masks")]
    sizes = [len(mask) for mask in masks]
    if sizes != [mask_size] * env.num_envs:
        raise ValueError(
            f"Expected action_masks() to return {mask_size} entries for each of {env.num_envs} environments, "
            f"got sizes {sizes}"
        )
    return np.stack(masks)
