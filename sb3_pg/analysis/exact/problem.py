"""Shared code of the exact solvers: the objective, environment unwrapping, and policy derivatives."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan, VecEnv, VecMonitor

from sb3_pg import checks
from sb3_pg.limits import MAX_EPISODE_STEPS

EnvLike = gym.Env | VecEnv | str

#: Wrappers that change no observation, action or reward.
_PASS_THROUGH_WRAPPERS = (
    Monitor,
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.RecordEpisodeStatistics,
)
#: Every environment attribute that a solver reads.
_DYNAMICS_ATTRIBUTES = (
    *("transitions", "rewards", "start_distribution", "termination", "observations", "P", "initial_state_distrib"),
    *("A", "B", "Q", "R", "noise_cov", "initial_mean", "initial_cov", "C", "best_action"),
)


class NoExactSolution(ValueError):
    """Raised when a combination of policy, environment and objective has no closed-form solution."""


@dataclass(frozen=True)
class Solution:
    """
    The exact objective of a policy and its gradient.

    :param expected_return: J, the objective.
    :param gradient: ∇J, flat, in the order of the trainable ``policy.actor.parameters()``.
    """

    expected_return: float
    gradient: np.ndarray


@dataclass(frozen=True)
class ExactProblem:
    """An unwrapped environment and its objective: Σ γᵗ r over ``horizon`` steps, or the average reward."""

    env: Any
    gamma: float
    horizon: float
    average_reward: bool


def _is_time_limit(env: gym.Env) -> bool:
    # By name, because the RL Zoo rebinds gymnasium.wrappers.TimeLimit to a subclass when it is imported.
    return type(env).__name__ in ("TimeLimit", "PatchedTimeLimit")


def _has_same_dynamics(env: Any, other_env: Any) -> bool:
    attribute_pairs: Any = ((getattr(env, name, None), getattr(other_env, name, None)) for name in _DYNAMICS_ATTRIBUTES)
    return type(env) is type(other_env) and all(np.array_equal(*pair) for pair in attribute_pairs)


def unwrap_env(env: EnvLike) -> tuple[gym.Env, float]:
    """Return the unwrapped environment and its time limit. Raise ``NoExactSolution`` for an unsupported wrapper."""
    if isinstance(env, str):
        env = gym.make(env)
    while isinstance(env, VecMonitor | VecCheckNan):
        env = env.venv
    if isinstance(env, DummyVecEnv):
        (first_env, first_limit), *others = map(unwrap_env, env.envs)
        if not all(time_limit == first_limit and _has_same_dynamics(first_env, other) for other, time_limit in others):
            raise NoExactSolution("The environments in the DummyVecEnv differ: pass one of them")
        return first_env, first_limit
    if not isinstance(env, gym.Env):
        raise NoExactSolution(f"The exact solvers do not support {type(env).__name__}: pass the underlying environment")
    time_limit = math.inf
    while isinstance(env, gym.Wrapper):
        if _is_time_limit(env):
            time_limit = min(time_limit, env.get_wrapper_attr("_max_episode_steps"))
        elif not isinstance(env, _PASS_THROUGH_WRAPPERS):
            raise NoExactSolution(
                f"The wrapper {type(env).__name__} may change the problem, so it has no exact solution"
            )
        env = env.env
    return env, time_limit


def make_problem(env: EnvLike, gamma: float, horizon: float | None, average_reward: bool) -> ExactProblem:
    """Validate a solver's arguments. A ``horizon`` of None selects the environment's time limit."""
    base_env, time_limit = unwrap_env(env)
    gamma = checks.fraction("gamma", gamma)
    if horizon is not None and horizon != math.inf:
        horizon = checks.whole(1)("horizon", horizon)
    if average_reward and (gamma != 1 or horizon not in (None, math.inf)):
        raise ValueError(f"average_reward=True requires gamma=1 and no finite horizon, got {gamma=} and {horizon=}")
    horizon = math.inf if average_reward else time_limit if horizon is None else horizon
    if MAX_EPISODE_STEPS < horizon < math.inf:
        raise NoExactSolution(f"horizon must be at most {MAX_EPISODE_STEPS:,} or math.inf, got {horizon:,}")
    return ExactProblem(base_env, gamma, horizon, average_reward)


@contextmanager
def enable_policy_gradients(policy: BasePolicy, env: gym.Env) -> Iterator[list[th.Tensor]]:
    """Set ``policy`` to evaluation mode, enable autograd, and yield θ, the actor's trainable parameters."""
    actor = getattr(policy, "actor", None)
    if not isinstance(actor, th.nn.Module):
        raise TypeError(f"policy must be an sb3_pg policy, such as model.policy, got {type(policy).__name__}")
    for name in ("observation_space", "action_space"):
        if getattr(policy, name) != getattr(env, name):
            raise ValueError(f"env must have the policy's {name} {getattr(policy, name)}, got {getattr(env, name)}")
    was_training = policy.training
    policy.set_training_mode(False)
    try:
        with th.enable_grad():
            yield [parameter for parameter in actor.parameters() if parameter.requires_grad]
    finally:
        policy.set_training_mode(was_training)


def compute_flat_gradient(value: th.Tensor, parameters: Sequence[th.Tensor]) -> np.ndarray:
    """Return ∂value/∂parameters as one float64 vector, without writing to ``.grad``."""
    if not value.requires_grad:
        return np.zeros(sum(parameter.numel() for parameter in parameters))
    gradients = th.autograd.grad(value, parameters, retain_graph=True, materialize_grads=True)
    return th.cat([gradient.reshape(-1) for gradient in gradients]).double().cpu().numpy()


def compute_action_moments(policy: Any, observations: np.ndarray, deterministic: bool) -> tuple[th.Tensor, th.Tensor]:
    """Return the mean and the standard deviation of a continuous action, each of shape (observations, action size)."""
    inputs, _ = policy.obs_to_tensor(observations)
    if deterministic or policy.deterministic:
        mean = policy._predict(inputs, deterministic=True).double().cpu()
        if policy.squash_output:
            low, high = (mean.new_tensor(bound) for bound in (policy.action_space.low, policy.action_space.high))
            mean = (high + low) / 2 + mean * (high - low) / 2
        return mean, th.zeros_like(mean)
    normal = policy.get_distribution(inputs).distribution
    return normal.mean.double().cpu(), normal.stddev.double().cpu()
