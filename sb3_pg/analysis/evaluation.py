"""Evaluation of any controller on a fixed sequence of episode seeds."""

import warnings
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_pg import checks
from sb3_pg.inference.controllers import Controller, PolicyController, make_controller
from sb3_pg.inference.envs import make_raw_env
from sb3_pg.inference.episode import record_controller_episode

#: The maximum number of sampled episodes that ``mean_return`` compares with the deterministic ones.
_CHECK_EPISODE_COUNT = 10


def mean_return(
    controller: Any, env: gym.Env | str, n_episodes: int = 100, seed: int = 0, *, deterministic: bool = True
) -> float:
    """Compute the mean undiscounted return of a controller. Equal seeds give all controllers the same initial states.

    :param controller: A model, the path of a saved or an exported one, a function of one observation, or a class or
        an object with ``act``.
    :param env: An environment or its id. The controller receives its observations without any ``History`` columns.
    :param seed: The seed of the first episode. It increases by 1 for each later episode.
    :param deterministic: If False, a model samples its actions. If True, a stochastic policy also runs up to 10
        sampled episodes, and a ``UserWarning`` is issued if their return is much higher.
    """
    if not isinstance(deterministic, (bool, np.bool_)):
        raise ValueError(f"deterministic must be True or False, got {deterministic!r}")
    n_episodes, seed = checks.whole(1)("n_episodes", n_episodes), checks.whole(0)("seed", seed)
    env = make_raw_env(env)
    adapter = make_controller(controller, env, None if deterministic else seed)
    returns = _compute_returns(adapter, env, seed, n_episodes)
    if deterministic and isinstance(adapter, PolicyController) and not adapter.trained_policy.policy.deterministic:
        _warn_if_sampling_is_better(PolicyController(adapter.trained_policy, env, seed), env, seed, returns)
    return float(returns.mean())


def _compute_returns(controller: Controller, env: gym.Env, seed: int, n_episodes: int) -> np.ndarray:
    episodes = (record_controller_episode(controller, env, seed + index) for index in range(n_episodes))
    return np.array([episode.rewards.sum() for episode in episodes])


def _warn_if_sampling_is_better(
    sampling_controller: Controller, env: gym.Env, seed: int, deterministic_returns: np.ndarray
) -> None:
    """Warn if sampling raises the mean return by over half of the larger absolute mean, and over 3 standard errors."""
    greedy_returns = deterministic_returns[:_CHECK_EPISODE_COUNT]
    sampled_returns = _compute_returns(sampling_controller, env, seed, len(greedy_returns))
    differences = sampled_returns - greedy_returns
    greedy_mean, sampled_mean = greedy_returns.mean(), sampled_returns.mean()
    standard_error = differences.std(ddof=1) / np.sqrt(len(differences)) if len(differences) > 1 else 0.0
    if differences.mean() > max(3 * standard_error, 0.5 * max(abs(greedy_mean), abs(sampled_mean))):
        warnings.warn(
            f"Over {len(differences)} episodes, the mean return is {greedy_mean:.4g} with deterministic actions and "
            f"{sampled_mean:.4g} with sampled actions. Pass deterministic=False to evaluate the stochastic policy.",
            stacklevel=3,
        )
