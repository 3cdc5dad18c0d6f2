"""Collection of a user controller's actions on the observations of a model's environments."""

from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecTransposeImage, is_vecenv_wrapped

from sb3_pg.algorithms import PolicyGradient
from sb3_pg.inference.controllers import Controller, FunctionController
from sb3_pg.inference.episode import convert_action
from sb3_pg.inference.history import HistoryTransform
from sb3_pg.limits import check_bytes
from sb3_pg.loop.action_masks import has_masks, read_masks
from sb3_pg.policies import Policy
from sb3_pg.policies.actions import BoxActions


class Demonstrations(NamedTuple):
    """Flat observations, the controller's actions in the policy's units, and the discrete action masks."""

    flat_obs: np.ndarray
    actions: np.ndarray
    masks: np.ndarray


def concatenate_demonstrations(batches: list[Demonstrations]) -> Demonstrations:
    """Concatenate each field of ``batches`` along its first axis."""
    return Demonstrations(*map(np.concatenate, zip(*batches, strict=True)))


def has_diverged(flat_obs: np.ndarray) -> bool:
    """Return whether ``flat_obs`` contains NaN or a magnitude of at least 1e15."""
    return not (np.abs(flat_obs) < 1e15).all()


def _move_channels_last(observation: Any, space: spaces.Space) -> Any:
    """Undo ``VecTransposeImage``."""
    if isinstance(space, spaces.Dict):
        return {key: _move_channels_last(observation[key], subspace) for key, subspace in space.items()}
    return observation.transpose(1, 2, 0) if is_image_space(space) else observation


def _query_controllers(
    model: PolicyGradient, history: HistoryTransform | None, controllers: list[Controller], flat_obs: np.ndarray
) -> np.ndarray:
    """Return the action of ``controllers[i]`` for row i of ``flat_obs``, converted to a raw observation."""
    raw_layout, rows = (
        (model.policy.observations, flat_obs)
        if history is None
        else (history.raw_layout, history.extract_raw_obs(flat_obs))
    )
    observations, space = [raw_layout.unflatten(row) for row in rows], model.action_space
    if model.env is not None and is_vecenv_wrapped(model.env, VecTransposeImage):
        observations = [_move_channels_last(observation, raw_layout.space) for observation in observations]
    raw_actions = [
        controller.act(observation) for controller, observation in zip(controllers, observations, strict=True)
    ]
    return np.array([convert_action(space, action) for action in raw_actions], space.dtype)


def _convert_to_policy_units(policy: Policy, actions: np.ndarray) -> np.ndarray:
    codec, rows = policy.actions, actions.reshape(len(actions), -1).astype(np.float64)
    offset, gain = codec.constants[:2]
    return (rows - offset) / gain


def label_observations(
    model: PolicyGradient, history: HistoryTransform | None, controller: Controller, flat_obs: np.ndarray
) -> Demonstrations:
    """Query ``controller`` on the rows of ``flat_obs``, treating them as one episode."""
    policy = model.policy
    controller.reset()
    actions = _convert_to_policy_units(
        policy, _query_controllers(model, history, [controller] * len(flat_obs), flat_obs)
    )
    return Demonstrations(flat_obs, actions, np.ones((len(flat_obs), policy.actions.outputs), bool))


def collect_demonstrations(
    model: PolicyGradient,
    history: HistoryTransform | None,
    controller: Controller,
    n_steps: int,
    use_policy_actions: bool,
) -> Demonstrations:
    """Run the model's environments for ``n_steps`` steps, and record the controller's action at each step.

    :param use_policy_actions: Step with the policy's sampled actions, so that the controller only supplies labels.
    """
    env, policy = model.env, model.policy
    assert env is not None
    # Each environment needs a separate copy of a stateful controller.
    controllers = [
        controller,
        *(
            controller if isinstance(controller, FunctionController) else deepcopy(controller)
            for _ in range(env.num_envs - 1)
        ),
    ]
    is_masked, codec = has_masks(env), policy.actions
    observation: Any = env.reset()
    byte_count = 2 * n_steps * policy.observations.width * (1 if policy.observations.is_image else 8)
    check_bytes(byte_count, "The controller's observations", "Pass a smaller n_steps to warm_start.")
    dones = np.ones(env.num_envs, bool)
    step_records: list[Demonstrations] = []
    for step in range(0, n_steps, env.num_envs):
        flat_obs = policy.observations.flatten(observation, np.dtype(np.float64))
        if has_diverged(flat_obs):
            if use_policy_actions and step_records:
                break  # The cloned policy is unstable. The steps collected so far are still valid training data.
            raise ValueError(
                f"Under this controller the observation diverges at step {step}. Check the signs of its actions."
            )
        for env_index in np.flatnonzero(dones):
            controllers[env_index].reset()
        masks = read_masks(env, codec.outputs) if is_masked else np.ones((env.num_envs, codec.outputs), bool)
        actions = _query_controllers(model, history, controllers, flat_obs)
        step_records.append(Demonstrations(flat_obs, _convert_to_policy_units(policy, actions), masks))
        if is_masked and not isinstance(codec, BoxActions):
            sizes = codec.get_head_sizes()
            mask_indices = step_records[-1].actions.astype(int) + np.cumsum(sizes) - sizes
            if not np.take_along_axis(masks, mask_indices, axis=1).all():
                raise ValueError(f"The controller chose an action that the environment's mask forbids, at step {step}")
        if use_policy_actions:
            actions = policy.predict(observation, action_masks=masks if is_masked else None)[0]
        observation, _, dones, _ = env.step(actions)
    return concatenate_demonstrations(step_records)
