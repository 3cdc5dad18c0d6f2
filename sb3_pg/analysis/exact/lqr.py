"""The exact return, gradient and optimal gain of the linear-quadratic regulator."""

import math
from dataclasses import dataclass

import numpy as np
import torch as th
from numpy.typing import ArrayLike
from scipy.linalg import solve_discrete_are
from stable_baselines3.common.policies import BasePolicy

from sb3_pg.analysis.exact.problem import (
    EnvLike,
    ExactProblem,
    NoExactSolution,
    Solution,
    compute_action_moments,
    compute_flat_gradient,
    enable_policy_gradients,
    make_problem,
)
from sb3_pg.envs import LQREnv
from sb3_pg.envs.base import to_finite_array


@dataclass(frozen=True)
class LQRSolution(Solution):
    """
    The exact quantities of a policy a = Kx + b + σε, in addition to ``expected_return`` and ``gradient``.
    Below, z = [x; 1].

    :param gain: K, of shape (m, n).
    :param offset: b, of shape (m,).
    :param value_matrix: V, such that v(x) = zᵀVz. With a horizon, v is the value at the first step.
    :param state_moment: Σₜ γᵗ E[zzᵀ], the second moment of the discounted state distribution.
    """

    gain: np.ndarray
    offset: np.ndarray
    value_matrix: np.ndarray
    state_moment: np.ndarray


def _make_lqr_problem(env: EnvLike, gamma: float, horizon: float | None) -> ExactProblem:
    problem = make_problem(env, gamma, horizon, average_reward=False)
    if not isinstance(problem.env, LQREnv):
        raise NoExactSolution(f"env must be an LQREnv, got {type(problem.env).__name__}")
    return problem


def _extract_affine_policy(
    policy: BasePolicy, theta: list[th.Tensor], n: int, deterministic: bool
) -> tuple[th.Tensor, th.Tensor]:
    """Return [K b], of shape (m, n + 1), and σ as functions of θ, from the actions at 0 and at the unit vectors."""
    rng = np.random.default_rng(0)
    test_states = rng.standard_normal((8, n))
    mean, std = compute_action_moments(policy, np.vstack([np.zeros(n), np.eye(n), test_states]), deterministic)
    gain = (mean[1 : n + 1] - mean[0]).T

    # A network whose last layer is zero is affine in x, but its derivative is not: test both.
    actual = th.cat([mean[n + 1 :], std[n + 1 :]])
    error = actual - th.cat([th.tensor(test_states) @ gain.T + mean[0], std[0].expand(len(test_states), -1)])
    projection = th.tensor(rng.standard_normal(tuple(actual.shape)))
    gradient_norm, error_gradient_norm = (
        np.linalg.norm(compute_flat_gradient((projection * output).sum(), theta)) for output in (actual, error)
    )
    if error.norm() > 1e-4 * actual.norm() or error_gradient_norm > 1e-4 * gradient_norm:
        raise NoExactSolution(
            "LQR has an exact solution only for a mean that is linear in the state, with a constant σ"
        )
    return th.cat([gain, mean[:1].T], dim=1), std[0]


def _solve_lyapunov(matrix: th.Tensor, term: th.Tensor, gamma: float) -> th.Tensor:
    """Return Σₜ γᵗ Mᵗ X Mᵗᵀ for M = ``matrix`` and X = ``term``, by up to 64 differentiable doubling steps."""
    matrix_power = math.sqrt(gamma) * matrix
    for _ in range(64):
        term, matrix_power = term + matrix_power @ term @ matrix_power.T, matrix_power @ matrix_power
        if matrix_power.abs().max() < 1e-20:
            return term
    raise NoExactSolution("The discounted cost of this gain is infinite: pass a finite horizon or a smaller gamma")


def _evaluate_affine_policy(
    problem: ExactProblem, affine_gain: th.Tensor, std: th.Tensor, theta: list[th.Tensor]
) -> LQRSolution:
    """Evaluate the policy a = ``affine_gain`` z + ``std`` ε, and differentiate its return with respect to ``theta``."""
    env, gamma = problem.env, problem.gamma
    A, B, Q, R = (th.tensor(matrix) for matrix in (env.A, env.B, env.Q, env.R))
    zero, one = th.zeros(1, 1, dtype=th.float64), th.ones(1, 1, dtype=th.float64)
    constant_form = th.block_diag(th.zeros_like(A), one)  # zᵀ constant_form z = 1
    initial_mean = th.tensor(np.append(env.initial_mean, 1.0))

    # z' = closed_loop z + a disturbance with covariance noise_cov. The expected reward is zᵀ reward_matrix z.
    closed_loop = th.block_diag(A, one) + th.cat([B @ affine_gain, th.zeros_like(affine_gain[:1])])
    noise_cov = th.block_diag(th.tensor(env.noise_cov) + (B * std**2) @ B.T, zero)
    reward_matrix = -th.block_diag(Q, zero) - affine_gain.T @ R @ affine_gain - (R.diag() @ std**2) * constant_form
    initial_moment = th.block_diag(th.tensor(env.initial_cov), zero) + th.outer(initial_mean, initial_mean)

    if problem.horizon == math.inf:
        if gamma == 1:
            raise NoExactSolution("LQR never terminates, so it requires gamma < 1 or a finite horizon, got gamma=1")
        value_matrix = _solve_lyapunov(closed_loop.T, reward_matrix, gamma)
        value_matrix = value_matrix + gamma / (1 - gamma) * (value_matrix * noise_cov).sum() * constant_form
        state_moment = _solve_lyapunov(closed_loop, initial_moment + gamma / (1 - gamma) * noise_cov, gamma)
    else:
        value_matrix, state_moment, discount_sum = reward_matrix, initial_moment, 1.0
        for _ in range(int(problem.horizon) - 1):
            value_matrix = reward_matrix + gamma * (
                closed_loop.T @ value_matrix @ closed_loop + (value_matrix * noise_cov).sum() * constant_form
            )
            state_moment = (
                initial_moment + gamma * (closed_loop @ state_moment @ closed_loop.T + discount_sum * noise_cov)
            ).detach()
            discount_sum = 1 + gamma * discount_sum
    expected_return = (value_matrix * initial_moment).sum()
    arrays = (array.detach().numpy() for array in (affine_gain[:, :-1], affine_gain[:, -1], value_matrix, state_moment))
    return LQRSolution(expected_return.item(), compute_flat_gradient(expected_return, theta), *arrays)


def solve_lqr(
    policy: BasePolicy | ArrayLike,
    env: EnvLike,
    gamma: float = 1.0,
    horizon: float | None = None,
    deterministic: bool = False,
) -> LQRSolution:
    """
    Evaluate a linear policy exactly, Gaussian or deterministic. The gradient is the derivative of J by autograd.

    :param policy: ``model.policy``; or a gain K of shape (m, n) for a = Kx. The gradient is then with respect to K.
    :param env: An ``LQREnv``, or its id.
    :param gamma: The discount factor.
    :param horizon: The number of steps in the return, or ``math.inf``. By default the environment's time limit.
    :param deterministic: Use the mean of a Gaussian policy. DPG's policy is always evaluated without its noise.
    """
    problem = _make_lqr_problem(env, gamma, horizon)
    n, m = problem.env.B.shape
    if hasattr(policy, "predict"):
        with enable_policy_gradients(policy, problem.env) as theta:  # type: ignore[arg-type]
            return _evaluate_affine_policy(problem, *_extract_affine_policy(policy, theta, n, deterministic), theta)  # type: ignore[arg-type]
    with th.enable_grad():
        gain = th.tensor(to_finite_array("The gain", policy, (m, n)), requires_grad=True)
        return _evaluate_affine_policy(
            problem, th.nn.functional.pad(gain, (0, 1)), th.zeros(m, dtype=th.float64), [gain]
        )


def optimal_gain(env: EnvLike, gamma: float = 1.0) -> np.ndarray:
    """
    Solve the Riccati equation for the K such that a = Kx minimizes the infinite-horizon discounted cost.

    :param env: An ``LQREnv``, or its id.
    :param gamma: The discount factor.
    """
    lqr = _make_lqr_problem(env, gamma, None).env
    A, B = math.sqrt(gamma) * lqr.A, math.sqrt(gamma) * lqr.B
    try:
        cost_matrix = solve_discrete_are(A, B, lqr.Q, lqr.R)
        return -np.linalg.solve(lqr.R + B.T @ cost_matrix @ B, B.T @ cost_matrix @ A)
    except np.linalg.LinAlgError as error:
        raise NoExactSolution(f"The Riccati equation has no stabilising solution: {error}") from error
