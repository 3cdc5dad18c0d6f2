"""
Add the scaling that sb3_pg's algorithms have built in to the Zoo entry of another algorithm.

Without it, scores on an environment in physical units would depend more on scaling than on the algorithm. The keys are
saved with the run, so the Zoo's commands build the same environment.
"""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecTransposeImage, is_vecenv_wrapped

from sb3_pg.compare.wrappers import is_integer_space, is_numeric_space, make_unit_box
from sb3_pg.policies import Policy

_WRAPPERS_PREFIX = "sb3_pg.compare.wrappers."
_VEC_ENV_PREFIX = "stable_baselines3.common.vec_env."


def add_scaling(entry: dict[str, Any], model: BaseAlgorithm) -> tuple[dict[str, Any], list[str]]:
    """
    Add normalisation and action scaling to a copy of ``entry``.

    An existing ``normalize`` key is preserved, and an empty ``env_wrapper`` disables action scaling.

    :param entry: The hyperparameters of an algorithm that is not tuned for the environment
    :param model: A model built from ``entry``, whose spaces reflect the entry's wrappers
    :return: The new entry, and which of "observations", "rewards" and "actions" were scaled
    """
    if isinstance(model.policy, Policy):
        return entry, []
    scale_actions = "env_wrapper" not in entry or bool(entry["env_wrapper"])
    entry, scaled_quantities = dict(entry), []
    if "normalize" not in entry and model.get_vec_normalize_env() is None:
        _add_normalization(entry, model)
        scaled_quantities += ["observations", "rewards"] if entry["normalize"]["norm_obs"] else ["rewards"]
    action_space = model.action_space
    if scale_actions and isinstance(action_space, spaces.Box) and make_unit_box(action_space) != action_space:
        _append_wrapper(entry, "env_wrapper", _WRAPPERS_PREFIX + "UnitActions")
        scaled_quantities.append("actions")
    return entry, scaled_quantities


def _add_normalization(entry: dict[str, Any], model: BaseAlgorithm) -> None:
    """Set ``entry["normalize"]``, and add the wrappers that must precede ``VecNormalize``."""
    space = model.observation_space
    subspaces: dict[Any, spaces.Space] = dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}
    numeric_keys = [key for key, subspace in subspaces.items() if is_numeric_space(subspace)]
    entry["normalize"] = {"norm_obs": bool(numeric_keys), "norm_reward": True}
    if numeric_keys and isinstance(space, spaces.Dict):
        entry["normalize"]["norm_obs_keys"] = numeric_keys
    if any(is_integer_space(subspace) for subspace in subspaces.values()):
        _append_wrapper(entry, "env_wrapper", _WRAPPERS_PREFIX + "FloatObservations")

    # The Zoo stacks frames and transposes images after normalising. A replay buffer stores unnormalised observations,
    # which would then have the wrong shape.
    assert model.env is not None
    has_transpose_wrapper = "VecTransposeImage" in str(entry.get("vec_env_wrapper"))
    if "frame_stack" in entry:
        _append_wrapper(
            entry, "vec_env_wrapper", {_VEC_ENV_PREFIX + "VecFrameStack": {"n_stack": entry.pop("frame_stack")}}
        )
    if is_vecenv_wrapped(model.env, VecTransposeImage) and not has_transpose_wrapper:
        _append_wrapper(entry, "vec_env_wrapper", _VEC_ENV_PREFIX + "VecTransposeImage")


def _append_wrapper(entry: dict[str, Any], key: str, wrapper: Any) -> None:
    """Append ``wrapper`` to ``entry[key]``, which may be missing, a single wrapper or a list."""
    wrappers = entry.get(key) or []
    entry[key] = [*(wrappers if isinstance(wrappers, list) else [wrappers]), wrapper]
