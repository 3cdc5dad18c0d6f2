"""Tests of the metrics of ``gradient_report`` for every algorithm, and of its lack of side effects."""

import math
import random
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_pg import DPG, NPG, REINFORCE, ActorCritic
from sb3_pg.analysis import gradient_report, solve_mdp
from sb3_pg.envs import FiniteMDPEnv, RandomMDPEnv

#: For models that take fewer steps than their first update requires.
IGNORE_NO_UPDATE = pytest.mark.filterwarnings("ignore:.*has made no update")


def make_two_armed_bandit():
    """Return a bandit with rewards 30 and 10.

    Under the uniform policy, ĝ is 15 (1, -1) or -5 (1, -1). With a baseline of 20, it is always 5 (1, -1).
    """
    return FiniteMDPEnv([[[1], [1]]], [[30, 10]], termination=1)


def make_chain_mdp(termination=0.3):
    """Return a two-state MDP in which action 0 leads to the state with the higher rewards."""
    return FiniteMDPEnv([np.eye(2)] * 2, [[30, 10], [0, -20]], termination=termination)


def assert_close(estimate, expected, standard_error_count=4):
    assert abs(estimate.value - expected) <= standard_error_count * estimate.error + 1e-4 * abs(expected)


def test_variance_and_snr_match_closed_form():
    model = REINFORCE("LinearPolicy", make_two_armed_bandit(), preset="textbook")
    variants = [{}, {"baseline": "value", "critic_learning_rate": 0.05}]
    reference, with_baseline = gradient_report(model, variants, n_samples=1000, warmup=300)
    np.testing.assert_allclose(reference.exact, [5, -5])
    np.testing.assert_allclose(reference.mean_error, 10 / math.sqrt(1000), rtol=0.4)
    assert reference.steps == 1
    assert reference.variance.value == pytest.approx(200, rel=0.02)
    assert_close(reference.snr, 50 / 200)
    assert_close(reference.bias, 0)
    assert reference.cosine.value == pytest.approx(1)
    assert with_baseline.variance.value < 20  # It is (b - 20)² / 2, for the b that the warm-up learned.


@IGNORE_NO_UPDATE
@pytest.mark.parametrize(
    "algorithm, n_envs, n_samples, kwargs",
    [
        (REINFORCE, 3, 300, {"n_episodes": 3}),
        (ActorCritic, 1, 1000, {"trace_lambda": 1.0}),
        (ActorCritic, 4, 300, {"trace_lambda": 1.0}),
        (NPG, 2, 20, {"n_steps": 200}),
    ],
)
def test_mean_estimate_has_units_of_exact_gradient(algorithm, n_envs, n_samples, kwargs):
    """Check the units under the default preset, which rescales rewards and advantages."""
    env = make_vec_env(make_chain_mdp, n_envs)
    model = algorithm("LinearPolicy", env, gamma=0.8, discount_updates=True, seed=0, **kwargs).learn(12)
    (row,) = gradient_report(model, n_samples=n_samples, warmup=500)
    np.testing.assert_allclose(row.exact, solve_mdp(model.policy, make_chain_mdp(), 0.8).gradient)
    assert_close(row.bias, 0)
    assert row.bias.error < 0.12


def test_missing_discount_factor_is_reported_as_bias():
    model = NPG("LinearPolicy", make_chain_mdp(0.2), gamma=0.5, n_steps=400, seed=0)
    (row,) = gradient_report(model, n_samples=20)
    # The advantages are the same in both states, so the mean grows by the ratio of the occupancies, 5 / (1 / 0.6).
    assert_close(row.bias, 2)
    assert row.bias.error < 0.2
    assert_close(row.cosine, 1)


def test_average_reward_is_reported_per_step():
    model = ActorCritic(
        "LinearPolicy", make_vec_env(lambda: make_chain_mdp(0), 4), average_reward=True, preset="textbook"
    )
    (row,) = gradient_report(model, [{"critic_learning_rate": 0.02}], n_samples=20, warmup=4000)
    assert "average reward" in row.note
    assert row.steps == 400
    assert np.linalg.norm(row.mean - row.exact) < 0.15 * np.linalg.norm(row.exact)


def test_dpg_on_bandit_is_compared_with_deterministic_gradient():
    env = gym.make("sb3_pg/QuadraticBandit-v0", dim=3)
    (row,) = gradient_report(DPG("LinearPolicy", env, critic="lstsq", n_steps=50, preset="textbook"), n_samples=40)
    np.testing.assert_allclose(row.exact, 2 * env.unwrapped.C @ np.full(3, 4.0), rtol=1e-6)
    assert_close(row.bias, 0)
    assert row.bias.error < 0.05


@pytest.mark.parametrize(
    "algorithm, kwargs",
    [
        (REINFORCE, {}),
        (ActorCritic, {}),
        (ActorCritic, {"natural": True}),
        (NPG, {"n_steps": 16}),
        pytest.param(DPG, {}, marks=IGNORE_NO_UPDATE),
        (DPG, {"buffer_size": 200, "learning_starts": 10, "batch_size": 8}),
    ],
)
def test_report_does_not_affect_subsequent_training(algorithm, kwargs, tmp_path):
    def run_training(monitor_directory, with_report):
        env = make_vec_env("Pendulum-v1", 2, monitor_dir=str(monitor_directory), env_kwargs={"max_episode_steps": 7})
        env = VecNormalize(VecFrameStack(env, 2))
        model = algorithm("MlpPolicy", env, policy_kwargs={"net_arch": [8]}, seed=0, **kwargs).learn(50)
        if with_report:
            (row,) = gradient_report(model, n_samples=10, warmup=20)
            assert row.variance.value > 0
            assert row.bias is None
        random_values = random.random(), np.random.rand(), th.rand(1).item()
        model.learn(50, reset_num_timesteps=False)
        env.close()
        return (
            model.policy.state_dict(),
            random_values,
            len((monitor_directory / "0.monitor.csv").read_text().splitlines()),
        )

    reference, after_report = run_training(tmp_path / "plain", False), run_training(tmp_path / "reported", True)
    th.testing.assert_close(reference[0], after_report[0], rtol=0, atol=0)
    assert reference[1:] == after_report[1:]


def test_table_and_plot_contain_metrics(tmp_path):
    model = REINFORCE("LinearPolicy", make_two_armed_bandit(), n_episodes=2)
    variants = [{"baseline": "none"}, {"baseline": "leave_one_out"}]
    report = gradient_report(model, variants, n_samples=20, warmup=0)
    assert str(report) == str(gradient_report(model, variants, n_samples=20, warmup=0))
    assert str(report) != str(gradient_report(model, variants, n_samples=20, warmup=0, seed=1))
    assert str(report[1].variance) in str(report).splitlines()[2]
    assert report.table().loc["baseline=none", "snr_error"] == report[0].snr.error
    figure = report.plot(tmp_path / "report.png")
    assert list(figure.axes[0].lines[0].get_xdata()) == [row.variance.value for row in report]
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def test_all_zero_samples_report_no_bias():
    (row,) = gradient_report(REINFORCE("LinearPolicy", "FrozenLake8x8-v1"), n_samples=10)
    assert (row.variance.value, row.bias) == (0, None)
    assert "Every sample" in row.note
    assert math.isnan(row.snr.value)


def test_uncopyable_env_requires_env_argument():
    env = make_two_armed_bandit()
    env.lock = threading.Lock()
    model = REINFORCE("LinearPolicy", env)
    with pytest.raises(ValueError, match="Pass env="):
        gradient_report(model)
    assert gradient_report(model, env=make_two_armed_bandit(), n_samples=10)[0].variance.value > 0


def test_heterogeneous_envs_have_no_exact_gradient():
    seeds = iter([0, 1])
    model = REINFORCE("LinearPolicy", make_vec_env(lambda: RandomMDPEnv(seed=next(seeds)), 2))
    assert "differ" in gradient_report(model, n_samples=10)[0].note


@pytest.mark.parametrize(
    "kwargs, message",
    [
        ({"variants": [{"basline": "none"}]}, "baseline"),
        ({"variants": {"baseline": "none"}}, "list of dicts"),
        ({"n_samples": 1}, "n_samples"),
        ({"env": "CartPole-v1"}, "spaces do not match"),
    ],
)
def test_invalid_argument_error_names_parameter(kwargs, message):
    with pytest.raises(ValueError, match=message):
        gradient_report(REINFORCE("LinearPolicy", make_two_armed_bandit()), **kwargs)
