"""Selection of the exact solver that fits an environment."""

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_pg.analysis.exact.lqr import solve_lqr
from sb3_pg.analysis.exact.mdp import solve_mdp
from sb3_pg.analysis.exact.problem import (
    EnvLike,
    NoExactSolution,
    Solution,
    compute_action_moments,
    compute_flat_gradient,
    enable_policy_gradients,
    make_problem,
)
from sb3_pg.envs import LQREnv, QuadraticBanditEnv


def _solve_bandit(policy: BasePolicy, env: QuadraticBanditEnv) -> Solution:
    """Return J and ∇J, where J = -(μ - a*)ᵀC(μ - a*) - Σᵢ Cᵢᵢσᵢ²."""
    with enable_policy_gradients(policy, env) as theta:
        (mean,), (std,) = compute_action_moments(policy, np.array([0]), deterministic=False)
        error, cost_matrix = mean - th.tensor(env.best_action), th.tensor(env.C)
        expected_return = -error @ cost_matrix @ error - cost_matrix.diag() @ std**2
        return Solution(expected_return.item(), compute_flat_gradient(expected_return, theta))


def exact_solution(
    policy: BasePolicy, env: EnvLike, gamma: float = 1.0, horizon: float | None = None, average_reward: bool = False
) -> Solution:
    """
    Compute J and ∇J on a finite MDP, LQR or the quadratic bandit. Other environments raise ``NoExactSolution``.

    :param policy: ``model.policy``.
    :param env: The environment, or its id.
    :param gamma: The discount factor.
    :param horizon: The number of steps in the return, or ``math.inf``. By default the environment's time limit.
    :param average_reward: Make J the long-run reward per step, on a continuing finite MDP.
    """
    problem = make_problem(env, gamma, horizon, average_reward)
    base_env = problem.env
    if isinstance(base_env.action_space, spaces.Discrete):
        return solve_mdp(policy, base_env, gamma, problem.horizon, average_reward)
    if average_reward:
        raise NoExactSolution(f"average_reward=True requires a finite MDP, got {type(base_env).__name__}")
    if isinstance(base_env, LQREnv):
        return solve_lqr(policy, base_env, gamma, problem.horizon)
    if isinstance(base_env, QuadraticBanditEnv):
        return _solve_bandit(policy, base_env)
    raise NoExactSolution(f"{type(base_env).__name__} is not a finite MDP, LQR or the quadratic bandit")
