"""The ``warm_start`` function, which copies a controller's gains or clones its behavior."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import softmax

from sb3_pg import checks
from sb3_pg.algorithms import PolicyGradient
from sb3_pg.collection.replay_collector import ReplayCollector
from sb3_pg.estimators.observation_statistics import OBSERVATION_MARGIN
from sb3_pg.estimators.outliers import clip_outliers
from sb3_pg.inference.controllers import Controller, wrap_user_controller
from sb3_pg.inference.history import HistoryTransform, find_history_transform
from sb3_pg.inference.loading import get_env_layers
from sb3_pg.inference.policy_structure import find_nonlinearity
from sb3_pg.loop.action_masks import has_masks, read_masks
from sb3_pg.policies import Policy
from sb3_pg.policies.actions import ActionCodec, BoxActions, DiscreteActions
from sb3_pg.policies.mixed_actions import MixedActions
from sb3_pg.warm_start import cloning
from sb3_pg.warm_start.demonstrations import (
    collect_demonstrations,
    concatenate_demonstrations,
    has_diverged,
    label_observations,
)
from sb3_pg.warm_start.hyperparameters import configure_fine_tuning

#: The mean probability with which the softmax policy samples the controller's action.
GREEDY_PROBABILITY = 0.9


def warm_start[ModelT: PolicyGradient](
    model: ModelT,
    gains: ArrayLike | None = None,
    offsets: ArrayLike = 0.0,
    *,
    controller: Any = None,
    observations: Any = None,
    n_steps: int = 5000,
) -> ModelT:
    """Initialize a new model to act like an existing controller, and configure it for fine-tuning.

    The policy's normalization statistics are computed from the controller's observations and frozen. The default
    exploration noise and learning rates are scaled to the standard deviation of its actions. Then the critic is
    pretrained.

    :param gains: For a ``LinearPolicy``, the controller ``gains @ observation + offsets``, which is copied exactly.
        Of shape (actions, observations), in the environment's units. For discrete actions, a row gives the preference
        for one action, and the action with the largest preference is selected.
    :param offsets: One number, or one for each row.
    :param controller: Instead of ``gains``, for any policy: a function from one observation to an action, or a class
        or an object with ``act(observation)``. It receives the observation without history. The actor is fitted
        to its actions.
    :param observations: A batch of typical observations, in the policy's format. By default the controller is run.
    :param n_steps: The number of environment steps in each run of the controller, and in the critic's pretraining.
    :return: The model.
    """
    _check_model(model)
    policy, n_steps = model.policy, checks.whole(0)("n_steps", n_steps)
    if (gains is None) == (controller is None) or callable(gains) or (gains is None and np.any(offsets)):
        raise ValueError(
            "Pass either gains and offsets, which are numbers, or controller=, which is a function; "
            f"got {gains=}, {offsets=} and {controller=}"
        )
    if n_steps and model.env is None:
        raise ValueError(f"{n_steps=} requires an environment: call set_env, or pass observations and n_steps=0")
    if observations is None and not n_steps:
        raise ValueError("observations is required with n_steps=0, because the controller is not run")
    flat_obs = (
        None if observations is None else policy.observations.parse_observation(observations, np.dtype(np.float64))[0]
    )
    if (obs_count := n_steps if flat_obs is None else len(flat_obs)) < 2:
        raise ValueError(f"observations or n_steps must provide at least 2 observations, got {obs_count}")
    history = find_history_transform(policy, get_env_layers(model))
    if gains is None:
        _clone_controller(model, history, wrap_user_controller(controller), flat_obs, n_steps)
    else:
        _copy_gains(model, *_validate_gains(policy, history, gains, offsets), flat_obs, n_steps)
    if isinstance(model.collector, ReplayCollector):
        model.collector.has_trained_actor = (
            True  # Fills the replay buffer with the policy's actions instead of random ones.
        )
    if n_steps:
        model.pretrain_critic(n_steps)  # The actor's first updates then use a trained critic.
    return model


def _check_model(model: Any) -> None:
    if not isinstance(model, PolicyGradient):
        raise ValueError(f"model must be an sb3_pg model, got {type(model).__name__}")
    if isinstance(model.policy.actions, MixedActions):
        raise ValueError(f"warm_start does not support a Tuple or Dict action space, got {model.action_space}")
    vec_normalize = model.get_vec_normalize_env()
    if vec_normalize is not None and vec_normalize.norm_obs:
        raise ValueError(
            "warm_start does not support VecNormalize with norm_obs=True. The policy normalizes by itself."
        )
    if model.num_timesteps or model.policy.normalizer.frozen.item():
        raise ValueError("warm_start requires a new model, but this one is already trained or warm-started")


def _clone_controller(
    model: PolicyGradient,
    history: HistoryTransform | None,
    controller: Controller,
    flat_obs: np.ndarray | None,
    n_steps: int,
) -> None:
    """Fit the actor to ``controller``. Without ``flat_obs``, collect demonstrations and add one DAgger iteration."""
    policy, codec = model.policy, model.policy.actions

    def fit_demonstrations() -> None:
        cloning.fit_actor(policy, demonstrations.flat_obs, demonstrations.actions, demonstrations.masks, model.rng)
        if isinstance(codec, DiscreteActions):
            logits = np.where(
                demonstrations.masks, cloning.compute_actor_outputs(policy, demonstrations.flat_obs), -np.inf
            )
            cloning.scale_outputs(policy, _compute_inverse_temperature(codec, logits))

    if flat_obs is None:
        demonstrations = collect_demonstrations(model, history, controller, n_steps, use_policy_actions=False)
    else:
        demonstrations = label_observations(model, history, controller, flat_obs)
    _freeze_statistics(policy, demonstrations.flat_obs)
    if isinstance(codec, BoxActions):
        configure_fine_tuning(model, demonstrations.actions)
    fit_demonstrations()
    if flat_obs is None:
        # Fitting errors and exploration noise lead the policy to states that the controller did not visit.
        on_policy_data = collect_demonstrations(model, history, controller, n_steps, use_policy_actions=True)
        demonstrations = concatenate_demonstrations([demonstrations, on_policy_data])
        fit_demonstrations()
    cloning.warn_if_underfit(policy, *demonstrations)


def _copy_gains(
    model: PolicyGradient, gains: np.ndarray, offsets: np.ndarray, flat_obs: np.ndarray | None, n_steps: int
) -> None:
    """Convert ``gains`` and ``offsets`` from the environment's units to the policy's, and write them to the actor."""
    policy, codec = model.policy, model.policy.actions
    flat_obs = _run_linear_controller(model, gains, offsets, n_steps) if flat_obs is None else flat_obs
    outputs = flat_obs @ gains.T + offsets
    if isinstance(codec, BoxActions):
        gains, offsets = gains / codec.half_range[:, None], (offsets - codec.center) / codec.half_range
        configure_fine_tuning(model, np.clip((outputs - codec.center) / codec.half_range, codec.low, codec.high))
    else:
        inverse_temperature = _compute_inverse_temperature(codec, outputs)
        gains, offsets = gains * inverse_temperature, offsets * inverse_temperature
    _freeze_statistics(policy, flat_obs)
    normalizer, layer_parameters = policy.normalizer, policy.actor[0].state_dict()
    if normalizer.enabled:
        gains, offsets = gains / normalizer.compute_gain().numpy(), offsets + gains @ normalizer.mean.numpy()
    layer_parameters["weight"][: len(gains)] = th.from_numpy(gains)
    if policy.bias:
        layer_parameters["bias"][: len(gains)] = th.from_numpy(offsets)


def _validate_gains(
    policy: Policy, history: HistoryTransform | None, gains: ArrayLike, offsets: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """Validate ``gains`` and ``offsets``, and return them with shapes (outputs, observation size) and (outputs,)."""
    if (
        not all(isinstance(part.space, spaces.Box) for part in policy.observations.components)
        or policy.observations.is_image
    ):
        raise ValueError(f"gains requires continuous observations, got {policy.observation_space}; pass controller=")
    if reason := find_nonlinearity(policy):
        raise ValueError(f"gains requires a LinearPolicy on raw observations, but {reason}; pass controller=")
    shape = policy.actions.outputs, policy.observations.width
    try:
        gain_matrix, offset_vector = np.array(gains, np.float64), np.array(offsets, np.float64).ravel()
    except (TypeError, ValueError) as error:
        raise ValueError(f"gains and offsets must be arrays of numbers: {error}") from None
    latest_columns = {} if history is None else history.get_latest_columns()
    if (
        history
        and len(latest_columns) == history.raw_layout.width
        and np.atleast_2d(gain_matrix).shape == (shape[0], len(latest_columns))
    ):
        # The columns of earlier steps get a gain of 0.
        raw_gains, gain_matrix = np.atleast_2d(gain_matrix), np.zeros(shape)
        gain_matrix[:, list(latest_columns.values())] = raw_gains[:, list(latest_columns)]
    if gain_matrix.shape != shape and not (gain_matrix.ndim < 2 and 1 in shape and gain_matrix.size == max(shape)):
        raise ValueError(f"gains must have shape (actions, observations) = {shape}, got {gain_matrix.shape}")
    if len(offset_vector) not in (1, shape[0]):
        raise ValueError(f"offsets must have 1 entry, or {shape[0]} (one per row of gains), got {len(offset_vector)}")
    if not (np.isfinite(gain_matrix).all() and np.isfinite(offset_vector).all()):
        raise ValueError(f"gains and offsets must be finite, got {gains=} and {offsets=}")
    if not policy.bias and (offset_vector != getattr(policy.actions, "center", 0)).any():
        raise ValueError(f"{offsets=} requires a bias term: pass policy_kwargs=dict(bias=True)")
    return gain_matrix.reshape(shape), np.broadcast_to(offset_vector, shape[0])


def _run_linear_controller(model: PolicyGradient, gains: np.ndarray, offsets: np.ndarray, n_steps: int) -> np.ndarray:
    """Run the linear controller for ``n_steps`` steps, and return its flat observations."""
    env, policy, codec = model.env, model.policy, model.policy.actions
    assert env is not None
    is_masked = has_masks(env)
    observation, obs_batches = env.reset(), []
    for step in range(0, n_steps, env.num_envs):
        obs_batches.append(policy.observations.flatten(observation, np.dtype(np.float64)))
        if has_diverged(obs_batches[-1]):
            raise ValueError(f"Under this controller the observation diverges at step {step}. Check the gains' signs.")
        outputs = obs_batches[-1] @ gains.T + offsets
        if isinstance(codec, BoxActions):
            actions = (outputs - codec.center) / codec.half_range
        else:
            outputs = np.where(read_masks(env, codec.outputs), outputs, -np.inf) if is_masked else outputs
            actions = cloning.select_greedy_actions(codec, outputs)
        observation = env.step(codec.convert_to_env(actions))[0]
    return np.concatenate(obs_batches)


def _freeze_statistics(policy: Policy, flat_obs: np.ndarray) -> None:
    """Set the policy's normalization statistics from ``flat_obs``, and freeze them."""
    normalizer, columns = policy.normalizer, policy.normalizer.columns
    if normalizer.enabled:
        source_columns, resolution = policy.observations.find_continuous_columns()
        x, is_constant = clip_outliers(flat_obs[:, source_columns], resolution, OBSERVATION_MARGIN)
        mean = x.mean(axis=0) if policy.bias else np.zeros(len(columns))
        std = np.sqrt(np.square(x - mean).mean(axis=0))
        # A constant column would be normalized to 0 and lose its gain, so its magnitude replaces its std.
        magnitude = np.abs(x).max(axis=0)
        std = np.where(is_constant, np.where(magnitude > 0, magnitude, 1.0), std)
        normalizer.set_moments(mean, std, len(flat_obs))
    normalizer.frozen.fill_(True)


def _compute_inverse_temperature(codec: ActionCodec, logits: np.ndarray) -> float:
    """Return the factor on ``logits`` at which the greedy action has a mean probability of ``GREEDY_PROBABILITY``."""
    heads = cloning.split_logits(codec, logits)

    def compute_excess_probability(log_factor: float) -> float:
        return np.mean([softmax(np.exp(log_factor) * head, axis=1).max(axis=1) for head in heads]) - GREEDY_PROBABILITY

    if compute_excess_probability(-40) < 0 < compute_excess_probability(40):
        return float(np.exp(brentq(compute_excess_probability, -40, 40)))
    return 1.0
