"""The published update rules, and the interface for custom rules that docs/extending.md describes."""

from sb3_pg.approximators.gradients import Gradient, Trace
from sb3_pg.estimators.batch import Batch
from sb3_pg.estimators.batch_functions import BatchPolicy, BatchValue
from sb3_pg.estimators.deterministic import ActionValue, DeterministicActor
from sb3_pg.estimators.transition import Transition
from sb3_pg.jit import Floats, Table
from sb3_pg.optimizers.learner import Learner
from sb3_pg.optimizers.target_weights import TargetWeights
from sb3_pg.rules.base import BatchRule, EpisodeRule, ReplayRule, RolloutRule, Rule
from sb3_pg.rules.fields import (
    action_value,
    batch_policy,
    batch_value,
    coefficients,
    deterministic_actor,
    each_episode,
    identity,
    learner,
    target_weights,
    trace,
    zeros,
)

__all__ = [
    "ActionValue",
    "Batch",
    "BatchPolicy",
    "BatchRule",
    "BatchValue",
    "DeterministicActor",
    "EpisodeRule",
    "Floats",
    "Gradient",
    "Learner",
    "ReplayRule",
    "RolloutRule",
    "Rule",
    "Table",
    "TargetWeights",
    "Trace",
    "Transition",
    "action_value",
    "batch_policy",
    "batch_value",
    "coefficients",
    "deterministic_actor",
    "each_episode",
    "identity",
    "learner",
    "target_weights",
    "trace",
    "zeros",
]
