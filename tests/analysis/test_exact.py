"""Tests of the exact solvers against closed forms, enumeration, finite differences and simulation."""

import itertools
import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from sb3_pg import LinearPolicy, MlpPolicy
from sb3_pg.analysis import (
    NoExactSolution,
    exact_solution,
    fisher_matrix,
    optimal_gain,
    optimal_return,
    solve_lqr,
    solve_mdp,
)
from sb3_pg.envs import FiniteMDPEnv, LQREnv, QuadraticBanditEnv, RandomMDPEnv, from_toy_text

OBJECTIVES = [{"gamma": 0.9}, {"gamma": 0.9, "horizon": 4}, {"average_reward": True}]


def make_policy(env, policy_class=LinearPolicy, scale=0.5, **kwargs):
    """Return a policy with random weights."""
    kwargs = {"dtype": "float64", "normalize_observations": False} | kwargs
    policy = policy_class(env.observation_space, env.action_space, **kwargs)
    generator = th.Generator().manual_seed(0)
    for parameter in policy.actor.parameters():
        parameter.data = scale * th.randn(parameter.shape, dtype=parameter.dtype, generator=generator)
    return policy


def compute_finite_differences(function, policy, step=1e-5):
    """Return central differences of ``function()`` with respect to each actor weight, along the last axis."""
    parameters = list(policy.actor.parameters())
    theta = parameters_to_vector(parameters).detach()

    def evaluate_at(weights):
        vector_to_parameters(weights, parameters)
        return function()

    derivatives = [
        (evaluate_at(theta + shift) - evaluate_at(theta - shift)) / (2 * step)
        for shift in step * th.eye(len(theta)).double()
    ]
    vector_to_parameters(theta, parameters)
    return np.stack(derivatives, -1)


def make_general_lqr():
    return LQREnv(
        A=[[0.7, 0.3, 0.0], [-0.2, 0.6, 0.1], [0.0, 0.1, 0.5]],
        B=[[0.5, 0.0], [0.2, 0.4], [0.0, -0.3]],
        Q=[[2, 0.5, 0], [0.5, 1, 0], [0, 0, 0.3]],
        R=[[1, 0.3], [0.3, 0.5]],
        noise_cov=[[0.2, 0.1, 0], [0.1, 0.2, 0], [0, 0, 0]],
        initial_mean=[1, -1, 0.5],
        initial_cov=0.5,
    )


@pytest.mark.parametrize("p", [0.05, 0.5, 2 - math.sqrt(2)])
def test_short_corridor_return_matches_closed_form(p):
    env = gym.make("sb3_pg/ShortCorridor-v0")
    weights = np.log([[1 - p], [p]])
    policy = LinearPolicy(env.observation_space, env.action_space, bias=False, initial_weights=weights, dtype="float64")
    solution = solve_mdp(policy, env, horizon=math.inf)
    assert solution.expected_return == pytest.approx(-2 * (2 - p) / (p * (1 - p)))
    assert solution.occupancy.sum() == pytest.approx(-solution.expected_return)
    # J = -4/p - 2/(1 - p), and dp/dθ = ±p(1 - p).
    derivative = (4 / p**2 - 2 / (1 - p) ** 2) * p * (1 - p)
    np.testing.assert_allclose(solution.gradient, [-derivative, derivative], atol=1e-9)


def test_finite_horizon_matches_path_enumeration():
    env, gamma = RandomMDPEnv(3, 2, termination=0.2), 0.8
    solution = solve_mdp(make_policy(env), gym.wrappers.TimeLimit(env, 3), gamma)

    def compute_q(state, action, step_count):
        successors = itertools.product(range(3), range(2)) if step_count > 1 else []
        return env.rewards[state, action] + gamma * 0.8 * sum(
            env.transitions[state, action, s] * solution.probabilities[s, a] * compute_q(s, a, step_count - 1)
            for s, a in successors
        )

    np.testing.assert_allclose(solution.q_values, [[compute_q(s, a, 3) for a in range(2)] for s in range(3)])
    assert solution.expected_return == pytest.approx(env.start_distribution @ solution.values)
    assert solution.occupancy.sum() == pytest.approx(1 + 0.64 + 0.64**2)


def test_infinite_horizon_and_average_reward_match_their_limits():
    env = RandomMDPEnv(termination=0)
    policy = make_policy(env)
    discounted, long_horizon = solve_mdp(policy, env, 0.8), solve_mdp(policy, env, 0.8, horizon=120)
    for name in ("expected_return", "gradient", "occupancy", "values", "q_values"):
        np.testing.assert_allclose(getattr(discounted, name), getattr(long_horizon, name), atol=1e-9)
    average, nearly_undiscounted = solve_mdp(policy, env, average_reward=True), solve_mdp(policy, env, 1 - 1e-7)
    assert average.expected_return == pytest.approx(1e-7 * nearly_undiscounted.expected_return, abs=1e-6)
    np.testing.assert_allclose(average.occupancy, nearly_undiscounted.state_distribution, atol=1e-6)
    np.testing.assert_allclose(
        average.q_values, nearly_undiscounted.q_values - average.occupancy @ nearly_undiscounted.values, atol=1e-5
    )


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("policy_class, kwargs", [(LinearPolicy, {}), (MlpPolicy, {"net_arch": [2]})])
def test_mdp_gradient_and_fisher_match_finite_differences(objective, policy_class, kwargs):
    env = RandomMDPEnv(n_features=2, termination=0)
    policy = make_policy(env, policy_class, **kwargs)
    solution = solve_mdp(policy, env, **objective)
    derivative = compute_finite_differences(lambda: solve_mdp(policy, env, **objective).expected_return, policy)
    np.testing.assert_allclose(solution.gradient, derivative, atol=1e-8)
    scores = compute_finite_differences(lambda: np.log(solve_mdp(policy, env, **objective).probabilities), policy)
    weights = solution.occupancy[:, None] * solution.probabilities
    expected = np.einsum("sa,sai,saj->ij", weights, scores, scores)
    np.testing.assert_allclose(fisher_matrix(policy, env, **objective), expected, atol=1e-7)
    if "horizon" not in objective:  # the policy gradient theorem
        np.testing.assert_allclose(np.einsum("sa,sai->i", weights * solution.q_values, scores), derivative, atol=1e-7)
    assert all(parameter.grad is None for parameter in policy.parameters())


def test_frozen_lake_matches_simulation_with_time_limit():
    env = gym.make("FrozenLake-v1", desc=["SFF", "FHF", "FFG"], max_episode_steps=8)
    solution = solve_mdp(make_policy(env, dtype="float32"), env, 0.9)
    cumulative_probabilities, rng, returns = solution.probabilities.cumsum(1), np.random.default_rng(0), np.zeros(2000)
    env.reset(seed=0)
    for episode in range(len(returns)):
        state, _ = env.reset()
        for t in range(8):
            state, reward, terminated, _, _ = env.step(cumulative_probabilities[state].searchsorted(rng.random()))
            returns[episode] += 0.9**t * reward
            if terminated:
                break
    assert abs(returns.mean() - solution.expected_return) < 4 * returns.std() / math.sqrt(len(returns))


def test_from_toy_text_preserves_exact_solution():
    original = gym.make("FrozenLake-v1", max_episode_steps=20)
    compiled_env, policy = from_toy_text(original), make_policy(original)
    np.testing.assert_array_equal(
        exact_solution(policy, compiled_env).gradient, exact_solution(policy, original).gradient
    )
    assert optimal_return(compiled_env) == optimal_return(original) > 0


@pytest.mark.parametrize("objective", [{"gamma": 0.9}, {"average_reward": True}])
def test_optimal_return_matches_best_deterministic_policy(objective):
    env = RandomMDPEnv(3, 2, termination=0, seed=3)
    spaces = env.observation_space, env.action_space
    greedy = [LinearPolicy(*spaces, initial_weights=40 * np.eye(2)[:, a]) for a in itertools.product([0, 1], repeat=3)]
    best = max(solve_mdp(policy, env, **objective).expected_return for policy in greedy)
    assert optimal_return(env, **objective) == pytest.approx(best)


def test_cliff_walking_optimal_path_has_13_steps():
    assert optimal_return("CliffWalking-v1") == pytest.approx(-13)
    assert optimal_return("CliffWalking-v1", horizon=20) == -13
    assert optimal_return("CliffWalking-v1", horizon=5) == -5


def test_scalar_lqr_matches_closed_form():
    a, b, q, r, k, gamma, noise = 1.1, 0.5, 2.0, 3.0, -0.8, 0.9, 0.3
    env = LQREnv(a, b, q, r, noise_cov=noise, initial_cov=1)
    cost = (q + r * k**2) / (1 - gamma * (a + b * k) ** 2)
    assert solve_lqr([[k]], env, gamma).expected_return == pytest.approx(-cost * (1 + noise * gamma / (1 - gamma)))
    # With a = b = q = r = 1 the Riccati equation is P² = P + 1.
    assert optimal_gain(LQREnv(1, 1)).item() == pytest.approx(-2 / (1 + math.sqrt(5)))


def test_gaussian_lqr_matches_simulation():
    env, rng, gamma = make_general_lqr(), np.random.default_rng(0), 0.8
    policy = make_policy(env, scale=0.3)
    solution = solve_lqr(policy, env, gamma, horizon=3)
    weight, bias, log_std = (parameter.detach().numpy() for parameter in policy.actor.parameters())
    returns, moments = np.zeros(4000), np.zeros((4000, 4, 4))
    env.reset(seed=0)
    for episode in range(len(returns)):
        state, _ = env.reset()
        for t in range(3):
            moments[episode] += gamma**t * np.outer([*state, 1], [*state, 1])
            state, reward, *_ = env.step(weight @ state + bias + np.exp(log_std) * rng.standard_normal(2))
            returns[episode] += gamma**t * reward
    for samples, exact in [(returns, solution.expected_return), (moments, solution.state_moment)]:
        assert (np.abs(samples.mean(0) - exact) <= 4 * samples.std(0) / math.sqrt(len(samples)) + 1e-9).all()


@pytest.mark.parametrize("horizon", [5, math.inf])
@pytest.mark.parametrize("role", [{}, {"deterministic": True}])
def test_lqr_gradient_matches_finite_differences(horizon, role):
    env = make_general_lqr()
    policy = make_policy(env, scale=0.2, role=role)
    derivative = compute_finite_differences(lambda: solve_lqr(policy, env, 0.8, horizon).expected_return, policy)
    np.testing.assert_allclose(solve_lqr(policy, env, 0.8, horizon).gradient, derivative, rtol=1e-6)


def test_infinite_horizon_lqr_matches_long_horizon():
    env = make_general_lqr()
    policy = make_policy(env, scale=0.2)
    infinite, long_horizon = solve_lqr(policy, env, 0.7), solve_lqr(policy, env, 0.7, horizon=100)
    for name in ("expected_return", "gradient", "value_matrix", "state_moment"):
        np.testing.assert_allclose(getattr(infinite, name), getattr(long_horizon, name), atol=1e-9)


def test_gradient_is_zero_at_optimal_gain():
    env = make_general_lqr()
    gain = optimal_gain(env, 0.9)
    best = solve_lqr(gain, env, 0.9)
    np.testing.assert_allclose(best.gradient, 0, atol=1e-9)
    assert solve_lqr(gain + 0.01, env, 0.9).expected_return < best.expected_return


def test_bandit_gradient_matches_closed_form():
    env = QuadraticBanditEnv(3)
    policy = make_policy(env, bias=False)
    mean, log_std = (parameter.detach().numpy().ravel() for parameter in policy.actor.parameters())
    noise_cost = env.C.diagonal() * np.exp(2 * log_std)
    solution = exact_solution(policy, env)
    assert solution.expected_return == pytest.approx(-env.cost(mean) - noise_cost.sum())
    np.testing.assert_allclose(solution.gradient, [*(-2 * env.C @ (mean - 4)), *(-2 * noise_cost)])


def test_sb3_pass_through_wrappers_are_unwrapped():
    env = make_vec_env("sb3_pg/LQR-v0", 2)
    policy = make_policy(env, scale=0.1)
    assert exact_solution(policy, env).expected_return == solve_lqr(policy, LQREnv(), horizon=50).expected_return


@pytest.mark.parametrize(
    "make_env, policy_kwargs, objective, message",
    [
        (lambda: gym.make("CartPole-v1"), {}, {}, "toy-text"),
        (lambda: gym.make("Pendulum-v1"), {}, {}, "not a finite MDP"),
        (lambda: gym.wrappers.TransformReward(RandomMDPEnv(), abs), {}, {}, "TransformReward"),
        (lambda: VecNormalize(make_vec_env(LQREnv)), {}, {}, "VecNormalize"),
        (lambda: RandomMDPEnv(termination=0), {}, {}, "never terminates"),
        (RandomMDPEnv, {}, {"average_reward": True}, "can terminate"),
        (lambda: FiniteMDPEnv(np.eye(2)[:, None], 1), {}, {"average_reward": True}, "closed classes"),
        (LQREnv, {}, {}, "never terminates"),
        (lambda: LQREnv(3, 0), {}, {"gamma": 0.9}, "infinite"),
        (LQREnv, {"policy_class": MlpPolicy, "net_arch": [4]}, {"horizon": 3}, "linear in the state"),
        (LQREnv, {"std": "state"}, {"horizon": 3}, "linear in the state"),
        (LQREnv, {"features": "rff", "scale": 0}, {"horizon": 3}, "linear in the state"),
    ],
)
def test_unsupported_problem_raises_no_exact_solution(make_env, policy_kwargs, objective, message):
    env = make_env()
    with pytest.raises(NoExactSolution, match=message):
        exact_solution(make_policy(env, **policy_kwargs), env, **objective)


def test_invalid_argument_error_names_parameter():
    env = RandomMDPEnv()
    with pytest.raises(ValueError, match="observation_space"):
        solve_mdp(make_policy(RandomMDPEnv(7)), env)
    with pytest.raises(ValueError, match="gamma"):
        solve_mdp(make_policy(env), env, gamma=1.5)
    with pytest.raises(ValueError, match="horizon"):
        solve_mdp(make_policy(env), env, horizon=0)
    with pytest.raises(ValueError, match=r"gain must have shape \(1, 2\)"):
        solve_lqr([[1], [2]], "sb3_pg/LQR-v0")
