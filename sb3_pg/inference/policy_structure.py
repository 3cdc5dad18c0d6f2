"""Queries about the inputs and layers of a policy's actor."""

import numpy as np
from torch import nn

from sb3_pg.policies import Policy
from sb3_pg.policies.approximators.layers import LogStd, SparseLinear
from sb3_pg.policies.features import OneHot


def get_input_columns(policy: Policy) -> np.ndarray:
    """Return the flat observation column of each network input, after one-hot encoding of discrete columns."""
    input_counts = [part.input_counts for part in policy.observations.components]
    return np.repeat(np.arange(policy.observations.width), np.concatenate(input_counts))


def find_nonlinearity(policy: Policy) -> str | None:
    """Return the reason why the actor is not linear in the raw or one-hot observation, or None if it is linear."""
    layer_types = [type(layer) for layer in policy.actor if type(layer) is not LogStd]
    if policy.actor_features is not None and type(policy.actor_features) is not OneHot:
        return f"the actor uses {type(policy.actor_features).__name__} features"
    if not policy.linear["pi"] or layer_types not in ([nn.Linear], [SparseLinear]):
        return "the actor is a neural network"
    return None
