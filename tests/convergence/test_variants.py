"""Every valid variant converges on a task that meets its assumptions. An exact solver evaluates the learned policy.

Parallel environments reduce the time per step and the variance of an update. "lin_" rates decay linearly to zero.
"""

import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

from convergence.seeds import assert_majority_passes
from sb3_pg import DPG, NPG, REINFORCE, ActorCritic
from sb3_pg.analysis import optimal_gain, optimal_return, solve_lqr, solve_mdp
from sb3_pg.envs import AccessControlEnv, LQREnv, RandomMDPEnv, ShortCorridorEnv

GAMMA = 0.9
TEXTBOOK = dict(preset="textbook")


def create_case(algorithm, name, total_timesteps, **arguments):
    return pytest.param(algorithm, total_timesteps, arguments, id=f"{algorithm.__name__}-{name}")


def train_model(make_env, algorithm, total_timesteps, arguments, seed, **task_kwargs):
    """Train and return a model. The entries of ``arguments`` override those of ``task_kwargs``."""
    policy_kwargs = {**task_kwargs.get("policy_kwargs", {}), **arguments.get("policy_kwargs", {})}
    arguments = {"policy": "LinearPolicy", **task_kwargs, **arguments, "policy_kwargs": policy_kwargs}
    model = algorithm(env=DummyVecEnv([make_env] * arguments.pop("n_envs", 16)), seed=seed, **arguments)
    model.set_logger(Logger(None, []))
    return model.learn(total_timesteps, log_interval=None)


# The short corridor's state is unobserved, so only the methods that do not bootstrap converge on it.

MONTE_CARLO = dict(learning_rate="lin_0.015", n_episodes=64, batch_size=None, **TEXTBOOK)
#: One weight, shared between the actions, where the tabular policy has two.
SHARED_WEIGHT = dict(action_features=lambda _, action: [2 * action - 1], initial_weights=[math.log(0.05 / 0.95) / 2])

CORRIDOR_CASES = [
    create_case(REINFORCE, "none", 200_000, baseline="none", **MONTE_CARLO),
    create_case(REINFORCE, "mean", 80_000, baseline="mean", **MONTE_CARLO),
    create_case(REINFORCE, "leave_one_out", 80_000, baseline="leave_one_out", **MONTE_CARLO),
    create_case(REINFORCE, "value", 80_000, baseline="value", critic_learning_rate=0.01, **MONTE_CARLO),
    create_case(REINFORCE, "episode-return", 240_000, baseline="leave_one_out", reward_to_go=False, **MONTE_CARLO),
    create_case(
        REINFORCE,
        "action_features",
        60_000,
        **{**MONTE_CARLO, "learning_rate": "lin_0.008"},
        baseline="leave_one_out",
        policy_kwargs=SHARED_WEIGHT,
    ),
    create_case(
        ActorCritic,
        "lambda-1",
        160_000,
        trace_lambda=1,
        learning_rate="lin_0.002",
        critic_learning_rate=0.01,
        **TEXTBOOK,
    ),
    create_case(
        NPG,
        "lambda-1",
        80_000,
        gae_lambda=1,
        n_steps=125,
        target_kl=lambda progress_remaining: 0.2 * progress_remaining**6,
    ),
]


def compute_corridor_error(algorithm, total_timesteps, arguments, seed):
    policy_kwargs = dict(initial_weights=np.log([[0.95], [0.05]]))
    model = train_model(
        ShortCorridorEnv, algorithm, total_timesteps, arguments, seed, gamma=1, policy_kwargs=policy_kwargs
    )
    right_probability = model.policy.get_distribution(model.policy.obs_to_tensor(np.array(0))[0]).distribution.probs[
        0, 1
    ]
    return abs(right_probability.item() - (2 - math.sqrt(2)))


@pytest.mark.parametrize(("algorithm", "total_timesteps", "arguments"), CORRIDOR_CASES)
def test_converges_to_optimal_probability_on_short_corridor(algorithm, total_timesteps, arguments):
    compute_metric = partial(compute_corridor_error, algorithm, total_timesteps, arguments)
    assert_majority_passes(compute_metric, lambda error: error < 0.05)


# LQR: the actor is linear, and a quadratic critic is exact.

EPISODIC_UPDATES = dict(learning_rate="lin_0.1", step_rule="adam", n_episodes=16)
ONLINE_UPDATES = dict(step_rule="bounded", learning_rate="lin_0.05", critic_learning_rate="lin_0.05")
TRACES = dict(trace_lambda=0.5, **ONLINE_UPDATES)
ADVANTAGE_CRITIC = dict(auxiliary_learning_rate=0.03, **ONLINE_UPDATES)
NATURAL = dict(ADVANTAGE_CRITIC, natural=True, learning_rate="lin_0.03")
BATCH_UPDATES = dict(n_steps=20, target_kl=lambda progress_remaining: 0.1 * progress_remaining**3)
NETWORK_CRITIC = dict(policy_kwargs=dict(critic_features="raw", net_arch=dict(vf=[32, 32])))
#: Actions are unbounded, so the actor's learning rate starts at zero: an untrained Q would make the gain unstable.
Q_NETWORK = dict(
    critic="q",
    step_rule="adam",
    learning_rate=lambda progress_remaining: 0.03 * progress_remaining * (1 - progress_remaining),
    critic_learning_rate="lin_0.01",
    policy_kwargs=dict(NETWORK_CRITIC["policy_kwargs"], log_std_init=0),
)

LQR_CASES = [
    create_case(REINFORCE, "leave_one_out", 40_000, baseline="leave_one_out", **EPISODIC_UPDATES),
    create_case(REINFORCE, "value", 50_000, baseline="value", critic_learning_rate=0.03, **EPISODIC_UPDATES),
    create_case(ActorCritic, "td", 16_000, **TRACES),
    create_case(ActorCritic, "td-learned-std", 16_000, policy_kwargs=dict(std="learned"), **TRACES),
    create_case(ActorCritic, "td-state-std", 16_000, policy_kwargs=dict(std="state"), **TRACES),
    create_case(ActorCritic, "compatible", 16_000, critic="compatible", trace_lambda=0.5, **ADVANTAGE_CRITIC),
    create_case(ActorCritic, "natural", 16_000, critic="compatible", trace_lambda=0.5, **NATURAL),
    create_case(
        ActorCritic,
        "off-policy",
        128_000,
        behavior_policy=dict(mean=0, std=1.5),
        trace_lambda=0,
        auxiliary_learning_rate=0.003,
        **ONLINE_UPDATES,
    ),
    create_case(DPG, "compatible", 16_000, critic="compatible", **ADVANTAGE_CRITIC),
    create_case(DPG, "compatible-natural", 64_000, critic="compatible", **NATURAL),
    create_case(DPG, "textbook", 160_000, learning_rate="lin_0.01", critic_learning_rate="lin_0.02", **TEXTBOOK),
    create_case(DPG, "gq", 16_000, critic="gq", correction_learning_rate=0.003, **ADVANTAGE_CRITIC),
    create_case(DPG, "gq-natural", 64_000, critic="gq", correction_learning_rate=0.003, **NATURAL),
    create_case(DPG, "lstsq", 30_000, critic="lstsq", n_steps=10, step_rule="adam", learning_rate="lin_0.05"),
    create_case(DPG, "lstsq-natural", 10_000, critic="lstsq", n_steps=10, natural=True, learning_rate="lin_0.3"),
    create_case(DPG, "gradient", 16_000, critic="gradient", **ADVANTAGE_CRITIC),
    create_case(DPG, "q", 128_000, n_envs=64, **Q_NETWORK),
    create_case(
        DPG,
        "q-replay",
        6_000,
        n_envs=4,
        buffer_size=6_000,
        batch_size=64,
        tau=0.2,
        learning_starts=100,
        train_freq=1,
        n_steps=1,
        target_policy_noise=0,
        **Q_NETWORK,
    ),
    create_case(NPG, "lstsq", 24_000, critic="lstsq", **BATCH_UPDATES),
    create_case(NPG, "network", 24_000, critic="network", learning_rate=0.01, **BATCH_UPDATES, **NETWORK_CRITIC),
]


def compute_lqr_excess_cost(algorithm, total_timesteps, arguments, seed):
    """Return the deterministic policy's cost divided by the optimal cost, minus 1. The zero action gives 0.8."""

    def make_env():
        return gym.wrappers.TimeLimit(LQREnv(), 20)

    policy_kwargs = dict(critic_features="polynomial", std="fixed", log_std_init=-0.5)
    model = train_model(make_env, algorithm, total_timesteps, arguments, seed, gamma=GAMMA, policy_kwargs=policy_kwargs)
    learned_return, best_return = (
        solve_lqr(policy, LQREnv(), GAMMA, deterministic=True).expected_return
        for policy in (model.policy, optimal_gain(LQREnv(), GAMMA))
    )
    return learned_return / best_return - 1


@pytest.mark.parametrize(("algorithm", "total_timesteps", "arguments"), LQR_CASES)
def test_lqr_cost_is_within_two_percent_of_optimum(algorithm, total_timesteps, arguments):
    compute_metric = partial(compute_lqr_excess_cost, algorithm, total_timesteps, arguments)
    assert_majority_passes(compute_metric, lambda error: error < 0.02)


# A random MDP, with softmax policies.

TABULAR = dict(learning_rate=1.0, critic_learning_rate=0.3, **TEXTBOOK)
COMPATIBLE = dict(TABULAR, critic="compatible", auxiliary_learning_rate=0.3)
OFF_POLICY = dict(behavior_policy="uniform", learning_rate=0.2, step_rule="adam", n_episodes=256)
MLP = dict(policy="MlpPolicy", policy_kwargs=dict(net_arch=[16]))
ORTHOGONAL_FEATURES = np.linalg.qr(np.random.default_rng(0).standard_normal((15, 15)))[0].reshape(5, 3, 15)
#: Dense features, so that every weight is shared by all states and actions.
DENSE_FEATURES = dict(policy_kwargs=dict(action_features=lambda state, action: ORTHOGONAL_FEATURES[state, action]))

FINITE_MDP_CASES = [
    create_case(REINFORCE, "off-policy-none", 80_000, baseline="none", **OFF_POLICY),
    create_case(REINFORCE, "off-policy-value", 80_000, baseline="value", critic_learning_rate=0.03, **OFF_POLICY),
    create_case(REINFORCE, "per-timestep", 5_000, n_envs=1, learning_rate=0.05, **TEXTBOOK),
    create_case(REINFORCE, "network", 10_000, n_episodes=32, learning_rate=0.03, critic_learning_rate=0.01, **MLP),
    create_case(ActorCritic, "one-step", 10_000, **TABULAR),
    create_case(ActorCritic, "traces", 10_000, trace_lambda=0.7, **TABULAR),
    create_case(ActorCritic, "compatible", 10_000, **COMPATIBLE),
    create_case(ActorCritic, "natural", 10_000, **dict(COMPATIBLE, natural=True, learning_rate=0.02)),
    create_case(ActorCritic, "gtd", 10_000, critic="gtd", auxiliary_learning_rate=0.03, **TABULAR),
    create_case(
        ActorCritic,
        "off-policy",
        10_000,
        behavior_policy="uniform",
        auxiliary_learning_rate=0.03,
        trace_lambda=0.5,
        **TABULAR,
    ),
    create_case(ActorCritic, "action_features", 10_000, **TABULAR, **DENSE_FEATURES),
    create_case(
        ActorCritic,
        "network",
        10_000,
        learning_rate=0.02,
        critic_learning_rate=0.02,
        trace_lambda=0.5,
        step_rule="bounded",
        restraint=0,
        **MLP,
    ),
    create_case(NPG, "lstsq", 8_000, critic="lstsq", n_steps=25, target_kl=0.05),
    create_case(NPG, "action_features", 16_000, critic="lstsq", n_steps=25, target_kl=0.05, **DENSE_FEATURES),
    create_case(
        NPG,
        "network",
        16_000,
        critic="network",
        n_steps=25,
        target_kl=0.05,
        learning_rate=0.01,
        gae_lambda=0.9,
        n_critic_updates=10,
        **MLP,
    ),
]


def compute_mdp_optimality_gap(algorithm, total_timesteps, arguments, seed):
    """Return the optimality gap of the learned policy, as a fraction of that of the uniform policy."""

    def make_env():
        return RandomMDPEnv(termination=0.3)

    env = make_env()
    model = train_model(make_env, algorithm, total_timesteps, arguments, seed, gamma=GAMMA)
    uniform_return = solve_mdp(ActorCritic("LinearPolicy", env).policy, env, GAMMA).expected_return
    best_return = optimal_return(env, GAMMA)
    return (best_return - solve_mdp(model.policy, env, GAMMA).expected_return) / (best_return - uniform_return)


@pytest.mark.parametrize(("algorithm", "total_timesteps", "arguments"), FINITE_MDP_CASES)
def test_finite_mdp_optimality_gap_is_below_five_percent(algorithm, total_timesteps, arguments):
    compute_metric = partial(compute_mdp_optimality_gap, algorithm, total_timesteps, arguments)
    assert_majority_passes(compute_metric, lambda error: error < 0.05)


# Access control is a continuing task. The myopic policy, which accepts all, has 79% of the optimal average reward.

AVERAGE_REWARD = dict(average_reward=True, n_envs=32, critic_learning_rate=1.0, reward_learning_rate=0.02, **TEXTBOOK)

AVERAGE_REWARD_CASES = [
    create_case(ActorCritic, "td", 100_000, learning_rate=1.0, **AVERAGE_REWARD),
    create_case(ActorCritic, "traces", 100_000, learning_rate=0.5, trace_lambda=0.5, **AVERAGE_REWARD),
    create_case(ActorCritic, "compatible", 100_000, learning_rate=1.0, critic="compatible", **AVERAGE_REWARD),
    create_case(ActorCritic, "natural", 100_000, learning_rate=0.003, natural=True, **AVERAGE_REWARD),
]


def compute_average_reward_gap(algorithm, total_timesteps, arguments, seed):
    model, env = train_model(AccessControlEnv, algorithm, total_timesteps, arguments, seed), AccessControlEnv()
    learned_return = solve_mdp(model.policy, env, average_reward=True).expected_return
    return 1 - learned_return / optimal_return(env, average_reward=True)


@pytest.mark.parametrize(("algorithm", "total_timesteps", "arguments"), AVERAGE_REWARD_CASES)
def test_average_reward_is_within_five_percent_of_optimum(algorithm, total_timesteps, arguments):
    compute_metric = partial(compute_average_reward_gap, algorithm, total_timesteps, arguments)
    assert_majority_passes(compute_metric, lambda error: error < 0.05)
