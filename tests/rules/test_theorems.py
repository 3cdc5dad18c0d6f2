"""The policy gradient theorems, checked on the public algorithm classes under the textbook preset.

Each test calls ``learn`` with a negligible learning rate, and divides the change of θ by that rate.
The exact gradients are derivatives of the exact return, so they assume none of the theorems.
Each test samples until a bias of 3% of the gradient would fail it.
"""

import itertools
import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from scipy import stats
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv
from torch.nn.utils import parameters_to_vector

from sb3_pg import DPG, NPG, REINFORCE, ActorCritic
from sb3_pg.analysis import exact_solution, fisher_matrix, solve_lqr, solve_mdp
from sb3_pg.distributions.gaussian import Gaussian
from sb3_pg.distributions.softmax import Softmax
from sb3_pg.envs import FiniteMDPEnv, LQREnv, RandomMDPEnv
from sb3_pg.features.encoding import FeatureKernel
from sb3_pg.jit import Table, copy, kernel
from sb3_pg.policies import encoders, runtime
from sb3_pg.policies.features import FeatureMap

LEARNING_RATE, GAMMA, GROUP_COUNT = 1e-10, 0.5, 40
#: In standard errors. One coordinate of a correct estimator exceeds it with probability 1/50,000.
TOLERANCE = stats.t.isf(1e-5, GROUP_COUNT - 1)
#: A test must detect a bias of this fraction of the gradient, at TOLERANCE + POWER_MARGIN standard errors.
DETECTABLE_BIAS, POWER_MARGIN = 0.03, 2
BASELINES = ["none", "mean", "leave_one_out", "value"]
#: Two features for five states, and a policy that is not uniform.
FEATURES = np.array([[1.0, -1.0], [1.0, -0.4], [1.0, 0.1], [0.5, 1.0], [-0.5, 1.0]])
PREFERENCES = np.array([[0.4, -0.3], [-0.2, 0.4]])
GAIN = np.array([[0.2, 0.1]])


class LookupFeatureMap(FeatureMap):
    """Maps state i to ``FEATURES[i]``. An equivalent Python function is ten times slower."""

    reads_raw = True

    class kernel_class(FeatureKernel):
        table: Table

        @kernel
        def apply(self, x, features):
            copy(self.table[int(x[0])], features)

    def __init__(self, low, high):
        super().__init__()
        self.size = FEATURES.shape[1]
        self.register_buffer("table", th.tensor(FEATURES))

    def forward(self, x):
        return self.table[x[:, 0].long()]


@pytest.fixture(autouse=True)
def lookup_features(monkeypatch):
    monkeypatch.setitem(encoders._FEATURE_MAP_CLASSES, "lookup", LookupFeatureMap)


def create_model(algorithm, make_env, n_envs=1, learning_rate=LEARNING_RATE, gamma=GAMMA, policy_kwargs=None, **kwargs):
    if algorithm is not NPG:  # Its step size is set by target_kl.
        kwargs["learning_rate"] = learning_rate
    model = algorithm(
        "LinearPolicy",
        DummyVecEnv([make_env] * n_envs),
        gamma=gamma,
        preset="textbook",
        policy_kwargs={"dtype": "float64", **policy_kwargs},
        seed=0,
        **kwargs,
    )
    model.set_logger(Logger(None, []))
    return model


def get_actor_weights(model):
    return parameters_to_vector(model.policy.actor.parameters()).detach().numpy()


def get_compatible_weights(model):
    return model.rule.w.weights if isinstance(model, DPG) else model.rule.u.weights


def set_critic_weights(model, weights):
    (parameter,) = model.policy.critic.parameters()
    parameter.data.copy_(th.tensor(np.reshape(weights, parameter.shape)))


def get_update_count(model):
    return model._n_updates


def get_episodes_per_env(model):
    """Return the episode count divided by ``n_envs``, because updates are averaged over the environments."""
    return model._episode_num / model.n_envs


def compute_detectable_bias(standard_error, expected):
    """Return the smallest bias, as a fraction of ``expected``, that some coordinate would reliably detect."""
    return ((TOLERANCE + POWER_MARGIN) * standard_error / np.abs(expected).clip(1e-300)).min()


def estimate_mean_update(
    model,
    expected,
    get_count,
    get_weights=get_actor_weights,
    rate=LEARNING_RATE,
    step_count=40_000,
    stop_on_mismatch=False,
):
    """Return the mean weight change per unit of count, and its standard error over consecutive groups of steps.

    :param expected: The exact mean. It determines only the sample size.
    :param get_count: Maps the model to the cumulative count that the weight change is divided by.
    :param get_weights: Maps the model to the weight vector to measure.
    :param rate: The learning rate that both results are divided by.
    :param step_count: The length of the pilot run, from which the required sample size is estimated.
    :param stop_on_mismatch: Whether to return as soon as the mean is 2 × TOLERANCE standard errors from ``expected``.
    """
    while True:
        snapshots = []
        for _ in range(GROUP_COUNT + 1):
            model.learn(step_count // GROUP_COUNT, reset_num_timesteps=False, log_interval=None)
            snapshots.append([get_count(model), *get_weights(model)])
        counts, changes = np.hsplit(np.diff(snapshots, axis=0), [1])
        mean = changes.sum(0) / counts.sum()
        standard_error = (changes - counts * mean).std(0, ddof=1) * math.sqrt(GROUP_COUNT) / counts.sum()
        mean, standard_error = mean / rate, standard_error / rate
        bias_ratio = compute_detectable_bias(standard_error, expected) / DETECTABLE_BIAS
        if bias_ratio <= 1 or (stop_on_mismatch and (np.abs(mean - expected) > 2 * TOLERANCE * standard_error).any()):
            return mean, standard_error
        step_count = int(1.5 * step_count * bias_ratio**2)
        assert step_count < 50_000_000, f"Expected a required sample size below 50,000,000 steps, got {step_count:,}"


def is_within_tolerance(estimate, expected, scale=None):
    """Return whether ``estimate``, a (mean, standard error) pair, is within TOLERANCE errors of ``expected``."""
    (mean, standard_error), scale = estimate, expected if scale is None else scale
    if (np.abs(mean - expected) > TOLERANCE * standard_error).any():
        return False
    assert (
        np.linalg.norm(standard_error) < 0.1 * np.linalg.norm(scale)
        and compute_detectable_bias(standard_error, scale) <= DETECTABLE_BIAS
    ), f"Standard error {standard_error} is too large to detect a bias of {DETECTABLE_BIAS:.0%} of {scale}"
    return True


def is_mean_update_equal(model, expected, get_count, **kwargs):
    estimate = estimate_mean_update(model, expected, get_count, stop_on_mismatch=True, **kwargs)
    return is_within_tolerance(estimate, expected)


def create_mdp(seed=0, termination=0.15, observations=None):
    """Return a random MDP in which action 0 has the higher reward and value, for a high signal-to-noise ratio."""
    random_mdp = RandomMDPEnv(5, 2, seed=seed)
    transitions = (random_mdp.transitions + np.eye(5)[[0, 2]]) / 2
    rewards = 0.3 * random_mdp.rewards + np.array([[2], [0], [-1], [1], [0]]) + [0.7, -0.7]
    return FiniteMDPEnv(transitions, rewards, random_mdp.start_distribution, termination, observations)


def create_lqr(noise_cov=0.02, initial_cov=0.05, persistence=0.7):
    A, B = [[persistence, 0.3], [-0.2, 0.6]], [[0.6], [0.4]]
    return LQREnv(A, B, R=0.1, noise_cov=noise_cov, initial_mean=[1.5, 1.0], initial_cov=initial_cov)


# Fault injection


class UncentredSoftmax(Softmax):
    """Turns the score x(s, a) − Σ π(b|s) x(s, b) into x(s, a)."""

    @kernel
    def write_score(self, y, actions, score, log_prob):
        for s in range(len(y)):
            score[s, 0], score[s, 1], log_prob[s] = 1 - actions[s, 0], actions[s, 0], 0


class SoftmaxWithoutRatios(Softmax):
    @kernel
    def write_score(self, y, actions, score, log_prob):
        for s in range(len(y)):
            self.write_probabilities(y, s, 0)
            log_prob[s] = 0
            score[s, 0], score[s, 1] = 1 - actions[s, 0] - self.p[0], actions[s, 0] - self.p[1]


class GaussianWithoutRatios(Gaussian):
    @kernel
    def write_score(self, y, actions, score, log_prob):
        for s in range(len(y)):
            score[s, 0], score[s, 1], log_prob[s] = (actions[s, 0] - y[s, 0]) / math.exp(2 * y[s, 1]), 0, 0


def inject_distribution(monkeypatch, faulty_class):
    monkeypatch.setattr(runtime, faulty_class.__base__.__name__, faulty_class)


@pytest.fixture
def uncentred_features(monkeypatch):
    inject_distribution(monkeypatch, UncentredSoftmax)


# REINFORCE


def is_reinforce_unbiased(problem, n_envs=1, off_policy=False, seed=0, **kwargs):
    if problem == "mdp":
        policy_kwargs, behavior = {"initial_weights": PREFERENCES}, [0.45, 0.55]
        make_env = partial(create_mdp, seed, observations=FEATURES)
    else:
        policy_kwargs, behavior = {"initial_weights": GAIN}, {"mean": 0.2, "std": 1.15}
        make_env = partial(create_lqr, persistence=1.0)
    model = create_model(
        REINFORCE,
        lambda: gym.wrappers.TimeLimit(make_env(), 3),
        n_envs,
        policy_kwargs=policy_kwargs,
        n_episodes=max(4, n_envs),
        batch_size=None,
        behavior_policy=behavior if off_policy else None,
        **kwargs,
    )
    expected = exact_solution(model.policy, model.env, GAMMA).gradient
    return is_mean_update_equal(model, expected, get_update_count)


@pytest.mark.parametrize(
    "seed, problem, baseline, n_envs, off_policy",
    [(i, *case) for i, case in enumerate(itertools.product(["mdp", "lqr"], BASELINES, [1, 8], [False, True]))],
)
def test_reinforce_follows_the_exact_gradient(seed, problem, baseline, n_envs, off_policy):
    assert is_reinforce_unbiased(problem, n_envs, off_policy, seed, baseline=baseline)


@pytest.mark.parametrize("baseline, off_policy", [("leave_one_out", False), ("value", True)])
def test_reinforce_on_episode_returns_follows_the_exact_gradient(baseline, off_policy):
    assert is_reinforce_unbiased("mdp", 8, off_policy, baseline=baseline, reward_to_go=False)


@pytest.mark.parametrize("problem", ["mdp", "lqr"])
def test_reinforce_is_biased_without_discount_factor(problem):
    assert not is_reinforce_unbiased(problem, 8, baseline="value", discount_updates=False)


@pytest.mark.parametrize("problem, distribution", [("mdp", SoftmaxWithoutRatios), ("lqr", GaussianWithoutRatios)])
def test_reinforce_is_biased_without_importance_ratios(problem, distribution, monkeypatch):
    inject_distribution(monkeypatch, distribution)
    assert not is_reinforce_unbiased(problem, 8, off_policy=True)


def test_reinforce_is_biased_without_centred_features(uncentred_features):
    assert not is_reinforce_unbiased("mdp", 8)


# Actor-critic


def create_actor_critic(n_envs=1, seed=0, algorithm=ActorCritic, critic_features="raw", **kwargs):
    """Return a model with a two-feature actor and a tabular critic of exact values, and its exact solution."""
    is_continuing = kwargs.get("average_reward", False)
    if algorithm is not NPG:  # Its least-squares critic has no learning rate.
        kwargs["critic_learning_rate"] = 0
    model = create_model(
        algorithm,
        partial(create_mdp, seed, 0.0 if is_continuing else 0.15),
        n_envs,
        policy_kwargs={
            "features": "lookup",
            "critic_features": critic_features,
            "initial_weights": PREFERENCES,
        },
        **kwargs,
    )
    solution = solve_mdp(model.policy, model.env, 1 if is_continuing else GAMMA, average_reward=is_continuing)
    if critic_features == "raw":
        set_critic_weights(model, solution.values)
    return model, solution


def compute_state_action_features(solution, centred):
    """Return x(s, a), one block per action, or if ``centred`` ψ(s, a) = x(s, a) − E_π x(s, ·). Shape (S, A, θ)."""
    x = np.einsum("ab,sf->sabf", np.eye(2), FEATURES).reshape(5, 2, -1)
    return x - centred * np.einsum("sa,sai->si", solution.probabilities, x)[:, None]


def solve_least_squares(features, targets, weights):
    """Return the minimum-norm w that minimises Σ weights (w·features − targets)²."""
    sqrt_weights = np.sqrt(weights).ravel()
    return np.linalg.lstsq(
        sqrt_weights[:, None] * features.reshape(sqrt_weights.size, -1), sqrt_weights * targets.ravel(), rcond=1e-10
    )[0]


def fit_q_values(solution, centred=True):
    weights = solution.occupancy[:, None] * solution.probabilities
    return solve_least_squares(compute_state_action_features(solution, centred), solution.q_values, weights)


@pytest.mark.parametrize("seed, n_envs, trace_lambda", [(0, 1, 0), (1, 8, 0), (2, 1, 0.8), (3, 8, 0.8)])
def test_actor_critic_with_an_exact_critic_follows_the_exact_gradient(seed, n_envs, trace_lambda):
    model, solution = create_actor_critic(n_envs, seed, trace_lambda=trace_lambda)
    assert is_mean_update_equal(model, solution.gradient, get_episodes_per_env)


@pytest.mark.parametrize("seed, n_envs, trace_lambda", [(0, 1, 0), (1, 8, 0), (2, 8, 0.6)])
def test_average_reward_actor_critic_follows_the_exact_gradient(seed, n_envs, trace_lambda):
    model, solution = create_actor_critic(
        n_envs, seed, trace_lambda=trace_lambda, average_reward=True, reward_learning_rate=0.002
    )
    assert is_mean_update_equal(model, solution.gradient, get_update_count)


@pytest.mark.parametrize("seed, n_envs, n_steps, gae_lambda", [(0, 1, 5, 1.0), (1, 8, 3, 0.7)])
def test_n_step_actor_critic_with_an_exact_critic_follows_the_exact_gradient(seed, n_envs, n_steps, gae_lambda):
    model, solution = create_actor_critic(n_envs, seed, n_steps=n_steps, gae_lambda=gae_lambda)
    assert is_mean_update_equal(model, solution.gradient, lambda model: get_episodes_per_env(model) / n_steps)


def test_actor_critic_is_biased_without_discount_factor():
    model, solution = create_actor_critic(8, discount_updates=False)
    assert not is_mean_update_equal(model, solution.gradient, get_episodes_per_env)


def is_off_pac_unbiased():
    """Off-PAC estimates Σ_s d_b(s) Σ_a ∇π(a|s) Q(s, a), over the behaviour policy's undiscounted states."""
    behavior, env = np.array([0.3, 0.7]), create_mdp()
    model, solution = create_actor_critic(8, behavior_policy=behavior, auxiliary_learning_rate=0, trace_lambda=0.5)
    transition_matrix = np.einsum("a,sat->st", behavior, env.transitions) * (1 - env.termination)
    visit_counts = np.linalg.solve(np.eye(5) - transition_matrix.T, env.start_distribution)
    weights = visit_counts[:, None] * solution.probabilities * solution.q_values
    objective = np.einsum("sa,sai->i", weights, compute_state_action_features(solution, centred=True))
    estimate = estimate_mean_update(model, objective, get_episodes_per_env)
    assert not is_within_tolerance(estimate, solution.gradient)
    return is_within_tolerance(estimate, objective)


def test_off_pac_follows_off_policy_objective_instead_of_return_gradient():
    assert is_off_pac_unbiased()


def test_off_pac_is_biased_without_importance_ratios(monkeypatch):
    inject_distribution(monkeypatch, SoftmaxWithoutRatios)
    assert not is_off_pac_unbiased()


# Compatible critics


def test_compatible_critic_at_its_least_squares_solution_gives_the_exact_gradient():
    model, solution = create_actor_critic(8, critic="compatible", auxiliary_learning_rate=0)
    w, fisher = fit_q_values(solution), fisher_matrix(model.policy, model.env, GAMMA)
    np.testing.assert_allclose(w, np.linalg.pinv(fisher, 1e-10) @ solution.gradient)
    advantages = solution.q_values - solution.values[:, None]
    residuals = compute_state_action_features(solution, centred=True) @ w - advantages
    assert np.abs(residuals).max() > 0.1  # The fit is not exact.
    get_compatible_weights(model)[:] = w
    assert is_mean_update_equal(model, solution.gradient, get_episodes_per_env)


def is_natural_gradient_fixed_point():
    model, solution = create_actor_critic(
        8, critic="compatible", learning_rate=0, auxiliary_learning_rate=LEARNING_RATE
    )
    get_compatible_weights(model)[:] = fit_q_values(solution)
    estimate = estimate_mean_update(model, solution.gradient, get_episodes_per_env, get_compatible_weights)
    return is_within_tolerance(estimate, 0, scale=solution.gradient)


def test_natural_gradient_is_fixed_point_of_compatible_critic():
    assert is_natural_gradient_fixed_point()


def test_compatible_critic_is_biased_without_centred_features(uncentred_features):
    assert not is_natural_gradient_fixed_point()


def test_natural_actor_critic_learns_the_natural_gradient_and_steps_along_it():
    model, solution = create_actor_critic(8, natural=True, auxiliary_learning_rate=0.3)
    model.learn(4000, log_interval=None)
    natural_gradient = np.linalg.pinv(fisher_matrix(model.policy, model.env, GAMMA), 1e-10) @ solution.gradient
    assert is_mean_update_equal(model, natural_gradient, get_update_count)


def test_npg_steps_along_the_natural_gradient():
    rate = 1e-5  # The step's length in the Fisher metric. A much smaller KL would be lost in rounding.
    model, solution = create_actor_critic(8, algorithm=NPG, n_steps=100, target_kl=rate**2 / 2, discount_updates=True)
    fisher = fisher_matrix(model.policy, model.env, GAMMA)
    natural_gradient = np.linalg.pinv(fisher, 1e-10) @ solution.gradient
    fisher_norm = math.sqrt(natural_gradient @ fisher @ natural_gradient / solution.occupancy.sum())
    assert is_mean_update_equal(model, natural_gradient / fisher_norm, get_update_count, rate=rate)


def test_critic_on_uncentred_features_is_not_compatible():
    """Σ ∇π (w·x) = Σ π (w·ψ) ψ, so the compatible actor with this w follows the gradient that the critic w·x gives."""
    model, solution = create_actor_critic(8, critic="compatible", auxiliary_learning_rate=0)
    get_compatible_weights(model)[:] = fit_q_values(solution, centred=False)
    assert not is_mean_update_equal(model, solution.gradient, get_episodes_per_env)


def test_state_value_critic_with_too_few_features_is_not_compatible():
    model, solution = create_actor_critic(8, critic_features="same")
    set_critic_weights(model, solve_least_squares(FEATURES, solution.values, solution.occupancy))
    assert not is_mean_update_equal(model, solution.gradient, get_episodes_per_env)


# The deterministic gradient


class ExactQNetwork(th.nn.Module):
    """Q(x, a) = r(x, a) + γ v(Ax + Ba) on an LQR with no noise, as a critic's network."""

    def __init__(self, env, solution):
        super().__init__()
        self.scale = th.nn.Parameter(th.ones(1, dtype=th.float64))
        dynamics = np.hstack([env.A, env.B])
        cost = th.block_diag(th.tensor(env.Q), th.tensor(env.R))
        self.quadratic_form = GAMMA * th.tensor(dynamics.T @ solution.value_matrix[:2, :2] @ dynamics) - cost

    def forward(self, inputs):
        return self.scale * ((inputs @ self.quadratic_form) * inputs).sum(1, keepdim=True)


def create_partially_observing_dpg(make_env, n_envs=1, std=1e-12, critic_features="raw", **kwargs):
    """Return a DPG model whose actor observes only the first of the two state coordinates."""
    policy_kwargs = {"features": lambda x: x[:1], "initial_weights": [0.2], "log_std_init": math.log(std)}
    return create_model(
        DPG, make_env, n_envs, policy_kwargs={**policy_kwargs, "critic_features": critic_features}, **kwargs
    )


def compute_discounted_dpg_update(critic, project=True, discount=GAMMA):
    """Return the summed update on a deterministic LQR, and the exact gradient. The learning rate includes γᵗ."""
    env, step_count = create_lqr(0, 0), 40
    model = create_partially_observing_dpg(
        lambda: env,
        critic=critic,
        critic_learning_rate=0,
        learning_rate=lambda progress_remaining: 1e-8 * discount ** round((1 - progress_remaining) * step_count),
    )
    solution = solve_lqr(model.policy, env, GAMMA)
    q = ExactQNetwork(env, solution)
    # ∇ₐQ(x, μ(x)) = action_gradient·x
    action_gradient = 2 * q.quadratic_form[2].numpy() @ np.vstack([np.eye(2), solution.gain])
    if critic == "q":
        model.policy.critic = th.nn.Sequential(q)
    elif critic == "gradient":
        model.policy.slope[0].weight.data[:] = th.tensor(action_gradient)
    else:  # The least-squares fit of w x₁ to ∇ₐQ.
        moment = solution.state_moment
        get_compatible_weights(model)[:] = (
            action_gradient @ moment[:2, 0] / moment[0, 0] if project else action_gradient[0]
        )
    initial_weights = get_actor_weights(model)
    model.learn(step_count, log_interval=None)
    return (get_actor_weights(model) - initial_weights) / 1e-8, solution.gradient


@pytest.mark.parametrize("critic", ["q", "gradient", "compatible", "gq"])
def test_deterministic_gradient_is_the_derivative_of_the_return(critic):
    np.testing.assert_allclose(*compute_discounted_dpg_update(critic), rtol=1e-5)


@pytest.mark.parametrize("fault_kwargs", [{"project": False}, {"discount": 1.0}])
def test_deterministic_gradient_is_biased_without_projection_or_discounting(fault_kwargs):
    assert not np.allclose(*compute_discounted_dpg_update("compatible", **fault_kwargs), rtol=0.1)


class GeometricTruncation(gym.Wrapper):
    """Truncates the episode with probability 1 − γ at each step, so that visits follow the discounted distribution."""

    def step(self, action):
        return *self.env.step(action)[:3], self.np_random.random() > GAMMA, {}


def compute_quadratic_features(x):
    return [x[0] * x[0], 2 * x[0] * x[1], x[1] * x[1], 1]


@pytest.mark.parametrize("critic", ["lstsq", "compatible", "gq"])
def test_learned_compatible_critic_gives_the_deterministic_gradient(critic):
    """The critic starts at zero, and learns both v and w from the exploration noise."""
    rates = {"critic_learning_rate": 0.02, "auxiliary_learning_rate": 5.0}
    critic_kwargs = {"n_steps": 25} if critic == "lstsq" else rates
    model = create_partially_observing_dpg(
        lambda: GeometricTruncation(create_lqr(0, 0.3)),
        8,
        0.1,
        compute_quadratic_features,
        critic=critic,
        **critic_kwargs,
    )
    model.learn(0 if critic == "lstsq" else 8000, log_interval=None)
    expected = solve_lqr(model.policy, create_lqr(0, 0.3), GAMMA).gradient
    # An update is a mean over steps, and an episode has 1 / (1 − γ) of them.
    assert is_mean_update_equal(model, (1 - GAMMA) * expected, get_update_count)


def test_gaussian_gradient_converges_to_deterministic_gradient():
    env, scaled_differences = create_lqr(0), []
    deterministic_gradient = solve_lqr(GAIN, env, GAMMA).gradient
    for std in (2.0, 0.1, 0.005):
        policy_kwargs = {"initial_weights": GAIN, "log_std_init": math.log(std), "critic_features": "polynomial"}
        # Ten steps cover 99.9% of the discounted state distribution.
        model = create_model(
            ActorCritic,
            lambda: gym.wrappers.TimeLimit(create_lqr(0), 10),
            8,
            policy_kwargs=policy_kwargs,
            critic_learning_rate=0,
        )
        solution = solve_lqr(model.policy, env, GAMMA)
        v = solution.value_matrix  # A quadratic form in (x₁, x₂, 1). The features are 1, x₁, x₂, x₁², x₁x₂ and x₂².
        set_critic_weights(model, [v[2, 2], 2 * v[0, 2], 2 * v[1, 2], v[0, 0], 2 * v[0, 1], v[1, 1]])
        estimate = estimate_mean_update(model, solution.gradient, get_episodes_per_env)
        assert is_within_tolerance(estimate, solution.gradient)
        assert is_within_tolerance(estimate, deterministic_gradient, scale=solution.gradient) == (std < 1)
        scaled_differences.append((solution.gradient - deterministic_gradient) / std**2)
    # The difference is proportional to σ².
    np.testing.assert_allclose(scaled_differences, [scaled_differences[0]] * 3, rtol=1e-5)
