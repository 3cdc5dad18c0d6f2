"""Behavior cloning: supervised fitting of a policy's actor to a controller's actions."""

import copy
import warnings
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_pg.policies import Policy
from sb3_pg.policies.actions import ActionCodec, BoxActions

#: The number of Adam steps, the initial learning rate and the minibatch size for fitting a network.
_ADAM_STEP_COUNT, _LEARNING_RATE, _BATCH_SIZE = 800, 0.01, 128
#: The initial learning rate for a network with a features extractor, whose wide layers need smaller steps.
_EXTRACTOR_LEARNING_RATE = 0.001
#: The maximum number of L-BFGS iterations for fitting a linear actor.
_LBFGS_MAX_ITERATIONS = 100
#: A warning is issued if the explained variance, or the accuracy on discrete actions, is below this fraction.
_MIN_FIT_SCORE = 0.8


def _encode_obs(policy: Policy, flat_obs: np.ndarray) -> th.Tensor:
    return policy.actor_encoder(th.tensor(flat_obs, dtype=th.float64), policy.dtype).to(policy.device)


def compute_actor_outputs(policy: Policy, flat_obs: np.ndarray) -> np.ndarray:
    """Return the action means in the policy's units, or the logits, of shape (rows, outputs)."""
    with th.no_grad():
        chunks = [
            policy.actor_network(_encode_obs(policy, flat_obs[start : start + 1024]))
            for start in range(0, len(flat_obs), 1024)
        ]
    return th.cat(chunks)[:, : policy.actions.outputs].cpu().double().numpy()


def compute_action_std(actions: np.ndarray) -> np.ndarray:
    """Return the standard deviation of each action component, or 1 for a constant component."""
    return np.where(actions.std(axis=0) > 1e-6, actions.std(axis=0), 1.0)


def split_logits(codec: ActionCodec, logits: np.ndarray) -> list[np.ndarray]:
    """Split ``logits``, of shape (rows, outputs), into one array per action component."""
    return np.split(logits, np.cumsum(codec.get_head_sizes())[:-1], axis=1)


def select_greedy_actions(codec: ActionCodec, logits: np.ndarray) -> np.ndarray:
    """Return the index of the largest logit of each action component, of shape (rows, components)."""
    return np.column_stack([head.argmax(axis=1) for head in split_logits(codec, logits)])


def _compute_loss(
    policy: Policy, outputs: th.Tensor, actions: th.Tensor, masks: th.Tensor, action_std: th.Tensor
) -> th.Tensor:
    """Return the cross-entropy of discrete actions, or the mean squared error of Box actions in units of their std."""
    codec = policy.actions
    if not isinstance(codec, BoxActions):
        heads = outputs.masked_fill(~masks, -1e8).split(codec.get_head_sizes().tolist(), dim=1)
        return th.stack(
            [nn.functional.cross_entropy(head, actions[:, index].long()) for index, head in enumerate(heads)]
        ).sum()
    error = outputs[:, : codec.width] - actions
    # Where the controller is at a bound, any output beyond that bound gives the same action.
    low, high = (actions.new_tensor(bound) for bound in (codec.low, codec.high))
    is_saturated = ((actions <= low) & (error < 0)) | ((actions >= high) & (error > 0))
    return (error.masked_fill(is_saturated, 0) / action_std).square().mean()


def _fit_least_squares(layer: nn.Linear, x: np.ndarray, actions: np.ndarray, codec: BoxActions) -> None:
    """Fit ``layer`` by least squares on the unsaturated ``actions``, which recovers a linear controller exactly."""
    x = x if layer.bias is None else np.column_stack([x, np.ones(len(x))])
    for index, is_unsaturated in enumerate(((codec.low < actions) & (actions < codec.high)).T):
        rows = is_unsaturated if is_unsaturated.sum() > 2 * x.shape[1] else slice(None)
        weights = th.from_numpy(np.linalg.lstsq(x[rows], actions[rows, index], rcond=1e-5)[0])
        layer.weight.data[index] = weights[: layer.in_features]
        if layer.bias is not None:
            layer.bias.data[index] = weights[-1]


def fit_actor(
    policy: Policy, flat_obs: np.ndarray, actions: np.ndarray, masks: np.ndarray, rng: np.random.Generator
) -> None:
    """Train the actor to output ``actions``, in the policy's units, for the flat observations ``flat_obs``."""
    network: Any = copy.deepcopy(policy.actor_network)  # Leaves the model's .grad attributes unchanged.
    weights = [parameter for parameter in network.parameters() if parameter.requires_grad]
    targets, action_std = (
        th.tensor(array).to(policy.device, policy.dtype) for array in (actions, compute_action_std(actions))
    )
    mask_tensor = th.tensor(masks, device=policy.device)
    optimizer: th.optim.Optimizer
    if policy.linear["pi"]:
        x = _encode_obs(policy, flat_obs)
        if isinstance(policy.actions, BoxActions) and policy.actor_features is None and type(network[0]) is nn.Linear:
            _fit_least_squares(network[0], x.cpu().double().numpy(), actions, policy.actions)
        optimizer = th.optim.LBFGS(
            weights, max_iter=_LBFGS_MAX_ITERATIONS, history_size=20, line_search_fn="strong_wolfe"
        )

        def compute_full_batch_loss() -> th.Tensor:
            optimizer.zero_grad()
            loss = _compute_loss(policy, network(x), targets, mask_tensor, action_std)
            loss.backward()
            return loss.detach()

        optimizer.step(compute_full_batch_loss)
    else:
        optimizer = th.optim.Adam(weights, _EXTRACTOR_LEARNING_RATE if policy.has_extractor else _LEARNING_RATE)
        schedule = th.optim.lr_scheduler.CosineAnnealingLR(optimizer, _ADAM_STEP_COUNT)
        for rows in rng.integers(len(flat_obs), size=(_ADAM_STEP_COUNT, _BATCH_SIZE)):
            optimizer.zero_grad()
            _compute_loss(
                policy, network(_encode_obs(policy, flat_obs[rows])), targets[rows], mask_tensor[rows], action_std
            ).backward()
            optimizer.step()
            schedule.step()
    policy.actor_network.load_state_dict(network.state_dict())


def scale_outputs(policy: Policy, factor: float) -> None:
    """Multiply the parameters of the actor's last layer, and therefore its logits, by ``factor``."""
    layers = [list(module.parameters(recurse=False)) for module in policy.actor_network.modules()]
    for parameter in next(filter(None, reversed(layers))):
        parameter.data *= factor


def warn_if_underfit(policy: Policy, flat_obs: np.ndarray, actions: np.ndarray, masks: np.ndarray) -> None:
    """Warn if the actor's explained variance or accuracy on ``actions`` is below ``_MIN_FIT_SCORE``."""
    outputs, codec = compute_actor_outputs(policy, flat_obs), policy.actions
    if isinstance(codec, BoxActions):
        errors = (np.clip(outputs, codec.low, codec.high) - actions) / compute_action_std(actions)
        fit_score = max(1 - np.square(errors).mean(axis=0).max(), 0)
        quantity = "the variance of the controller's actions"
    else:
        greedy_actions = select_greedy_actions(codec, np.where(masks, outputs, -np.inf))
        fit_score, quantity = (greedy_actions == actions).mean(), "the controller's actions"
    if fit_score < _MIN_FIT_SCORE:
        warnings.warn(
            f"The policy reproduces only {fit_score:.0%} of {quantity}. A nonlinear controller needs MlpPolicy or "
            "features, and a stateful one needs a History around the environment.",
            stacklevel=4,
        )
