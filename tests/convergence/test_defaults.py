"""Default hyperparameters on tasks with action bounds, delayed rewards, unbounded states or a pretrained actor."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium.wrappers import TimeLimit
from helpers.models import parametrize_algorithms, save_and_load
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from tasks import Aim, Battery, Cart, Tanks

from convergence.seeds import assert_majority_passes
from sb3_pg import DPG, NPG, REINFORCE, ActorCritic
from sb3_pg.analysis import mean_return, warm_start


def make_env(env_class, *args):
    return TimeLimit(env_class(*args), env_class.episode_length)


@parametrize_algorithms
def test_converges_to_optimal_action_inside_bounds(algorithm):
    total_timesteps = {DPG: 5000, NPG: 50_000, REINFORCE: 100_000}.get(algorithm, 30_000)

    def compute_action_errors(seed):
        model = algorithm("MlpPolicy", make_env(Aim), seed=seed).learn(total_timesteps)
        return np.abs(model.predict(np.zeros(1), deterministic=True)[0] - [8, -350])

    assert_majority_passes(compute_action_errors, lambda errors: (errors < [0.5, 30]).all())


@pytest.mark.parametrize("algorithm", [ActorCritic, DPG, NPG])
def test_battery_return_exceeds_myopic_policy(algorithm):
    """The myopic policy, which only sells the initial charge, has return 0.6."""

    def compute_return(seed):
        model = algorithm("MlpPolicy", make_env(Battery), seed=seed).learn(20_000 if algorithm is DPG else 50_000)
        return mean_return(model, make_env(Battery), n_episodes=20)

    assert_majority_passes(compute_return, lambda final_return: final_return > 25)


def test_least_squares_critic_learns_with_unbounded_cart_states():
    """The zero action has a return of about −110."""
    models = [NPG("LinearPolicy", make_env(Cart), seed=seed).learn(100_000) for seed in range(3)]
    mean_returns = [mean_return(model, make_env(Cart), n_episodes=20) for model in models]
    assert np.median(mean_returns) > -20 and min(mean_returns) > -30


def test_linear_reinforce_outperforms_constant_action_on_tanks():
    """The best constant action has a return of about −500."""
    models = [REINFORCE("LinearPolicy", make_env(Tanks), seed=seed).learn(100_000) for seed in range(3)]
    mean_returns = [mean_return(model, make_env(Tanks), n_episodes=20) for model in models]
    assert np.median(mean_returns) > -100 and min(mean_returns) > -150


@pytest.mark.parametrize(
    ("algorithm", "relative_tolerance"), [(REINFORCE, 0.05), (ActorCritic, 0.1), (NPG, 0.05), (DPG, 0.15)]
)
def test_warm_started_policy_keeps_return_under_partial_observability(algorithm, relative_tolerance):
    """DPG has the largest tolerance: its one-step critic is the most biased by the unobserved state."""
    env = make_env(Tanks, 2.0, True)

    def compute_cost_ratio(seed):
        model = algorithm("LinearPolicy", make_env(Tanks, 2.0, True), seed=seed)
        model = warm_start(model, [[0, -1.2, 1.2, 0.002]], 4.4)
        initial_return = mean_return(model, env, n_episodes=40)
        return mean_return(model.learn(150_000), env, n_episodes=40) / initial_return  # Both returns are negative.

    assert_majority_passes(compute_cost_ratio, lambda cost_ratio: cost_ratio < 1 + relative_tolerance)


@pytest.mark.parametrize("policy", ["LinearPolicy", "MlpPolicy"])
@pytest.mark.parametrize("seed", range(3))
def test_cloned_policy_keeps_return_during_critic_warmup(policy, seed):
    model, env = ActorCritic(policy, "sb3_pg/CartPole-v1", seed=seed), gym.make("CartPole-v1")
    states = th.randn(1000, 4) * th.tensor([0.5, 0.5, 0.05, 0.4])
    actions = (states @ th.tensor([0.1, 0.5, 10, 2]) > 0).long()
    optimizer = th.optim.Adam(model.policy.actor.parameters(), 1e-2)
    for _ in range(60):
        optimizer.zero_grad()
        (-model.policy.get_distribution(states).log_prob(actions).mean()).backward()
        optimizer.step()
    for total_timesteps in (0, 1000, 4000):
        assert mean_return(model.learn(total_timesteps, reset_num_timesteps=False), env, n_episodes=3) == 500


def test_replay_keeps_its_return_after_loading_without_its_buffer():
    """The return is about −130, and one failed swing-up in the ten episodes lowers it to about −260.

    That occurs at up to one checkpoint in ten even without loading, so the tight bounds apply to medians.
    """
    returns = np.zeros((3, 3))  # Per seed: before saving, and 2,500 and 5,000 steps after loading.
    for seed in range(3):
        model = DPG("MlpPolicy", "sb3_pg/Pendulum-v1", seed=seed).learn(12_000)
        returns[seed, 0] = mean_return(model, gym.make("sb3_pg/Pendulum-v1"), n_episodes=10)
        loaded_model = save_and_load(model, gym.make("sb3_pg/Pendulum-v1"))
        for checkpoint_index in (1, 2):
            loaded_model.learn(2500, reset_num_timesteps=False)
            returns[seed, checkpoint_index] = mean_return(loaded_model, gym.make("sb3_pg/Pendulum-v1"), n_episodes=10)
    assert np.median(returns[:, 0]) > -250
    assert np.median(returns[:, :1] - returns[:, 1:]) < 50
    assert returns.min() > -450


def test_warning_reports_missing_replay_buffer():
    model = DPG("MlpPolicy", "sb3_pg/Pendulum-v1", seed=0).learn(2400)
    with pytest.warns(UserWarning, match="no update in these 400 steps.*replay buffer.*holds 400.*load_replay_buffer"):
        save_and_load(model, gym.make("sb3_pg/Pendulum-v1")).learn(400, reset_num_timesteps=False)


def test_replay_learns_from_normalized_then_stacked_frames():
    def compute_return(seed):
        normalized_env = VecNormalize(make_vec_env("Pendulum-v1", seed=seed))
        env = VecFrameStack(normalized_env, 2)
        model = DPG("MlpPolicy", env, seed=seed).learn(10_000)
        cosine, sine, _ = model.replay_buffer.next_observations[500:10_000, 0, 3:].T
        np.testing.assert_allclose(cosine**2 + sine**2, 1, atol=1e-3)  # The buffer stores unnormalized frames.
        normalized_env.training = False
        return evaluate_policy(model, env)[0]

    assert_majority_passes(compute_return, lambda final_return: final_return > -400)
