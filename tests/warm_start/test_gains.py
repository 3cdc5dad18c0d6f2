"""Tests of ``warm_start`` with ``gains``, against ``predict`` and the exact return of LQR."""

import itertools
from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pg import DPG, NPG, REINFORCE, ActorCritic
from sb3_pg.analysis import linear_gains, optimal_gain, warm_start

RNG = np.random.default_rng(0)
OBS_SCALE, OBS_OFFSET = np.array([1e3, 1e-3]), np.array([5e3, 0.0])


def make_scaled_lqr(obs_scale=OBS_SCALE, obs_offset=OBS_OFFSET):
    """Return an LQR environment whose observations are ``state * obs_scale + obs_offset``."""
    env = gym.make("sb3_pg/LQR-v0")
    return gym.wrappers.TransformObservation(env, lambda x: x * obs_scale + obs_offset, env.observation_space)


def compute_lqr_return(gain, offset):
    """Compute the return of a = gain x + offset on the default LQR, from the second moments of [x; 1]."""
    env = gym.make("sb3_pg/LQR-v0").unwrapped
    affine_gain = np.append(gain, offset)[None]
    step = np.vstack([np.hstack([env.A, np.zeros((2, 1))]) + env.B @ affine_gain, [0, 0, 1]])
    moments, total_return = np.eye(3), 0.0
    for _ in range(50):
        total_return -= np.trace(moments[:2, :2]) + (affine_gain @ moments @ affine_gain.T).item()
        moments = step @ moments @ step.T + np.diag([0.01, 0.01, 0])
    return total_return


def compute_model_return(model):
    table = linear_gains(model)
    return compute_lqr_return(table.gains * OBS_SCALE, table.gains @ OBS_OFFSET + table.offsets)


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic, DPG, NPG])
def test_warm_start_matches_controller_and_training_improves_return(algorithm, tmp_path):
    gain, offset = np.array([[-0.3, -0.5]]), 0.3
    gains, offsets = gain / OBS_SCALE, offset - (gain / OBS_SCALE) @ OBS_OFFSET
    warm_start(algorithm("LinearPolicy", make_scaled_lqr(), seed=0), gains, offsets, n_steps=2048).save(
        tmp_path / "model"
    )
    model, states = algorithm.load(tmp_path / "model", make_scaled_lqr(), seed=0), RNG.normal(size=(1000, 2)) * 5
    actions = model.predict(states * OBS_SCALE + OBS_OFFSET, deterministic=True)[0]
    np.testing.assert_allclose(actions, states @ gain.T + offset, atol=1e-5)
    initial_return, mean = compute_lqr_return(gain, offset), model.policy.normalizer.mean.clone()
    with pytest.warns(UserWarning, match="no update") if algorithm is NPG else nullcontext():
        model.learn(1100)
    assert compute_model_return(model) > 1.1 * initial_return  # The returns are costs.
    steps = 10_000 if algorithm is NPG else 20_000
    max_cost_ratio = 0.97 if algorithm is DPG else 0.9  # DPG's rate decays early, so it improves by only 5% to 13%.
    assert compute_model_return(model.learn(steps, reset_num_timesteps=False)) > max_cost_ratio * initial_return
    assert th.equal(model.policy.normalizer.mean, mean)


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic, DPG, NPG])
def test_first_updates_keep_optimal_controller_within_10_percent(algorithm):
    gain = -np.abs(optimal_gain("sb3_pg/LQR-v0"))
    model = warm_start(
        algorithm("LinearPolicy", make_scaled_lqr(), seed=0),
        gain / OBS_SCALE,
        -(gain / OBS_SCALE) @ OBS_OFFSET,
        n_steps=2048,
    )
    assert compute_model_return(model.learn(2100)) > 1.1 * compute_lqr_return(gain, 0)


def test_training_after_warm_start_is_invariant_to_observation_units():
    gain, learned_gains = np.array([[-0.1, -0.3]]), []
    for obs_scale, obs_offset in [(np.ones(2), np.zeros(2)), (OBS_SCALE, OBS_OFFSET)]:
        model = REINFORCE("LinearPolicy", make_scaled_lqr(obs_scale, obs_offset), seed=0)
        warm_start(model, gain / obs_scale, -(gain / obs_scale) @ obs_offset, n_steps=500).learn(1000)
        learned_gains.append(linear_gains(model).gains * obs_scale)
    assert np.abs(learned_gains[0] - gain).max() > 0.002
    np.testing.assert_allclose(*learned_gains, atol=2e-4)


@pytest.mark.parametrize("options", [{}, {"preset": "textbook"}, {"policy_kwargs": {"bias": False}}])
def test_warm_start_preserves_gain_of_constant_observation(options):
    gains, model = np.array([[0.3, -0.2, 0.1]]), ActorCritic("LinearPolicy", "Pendulum-v1", 0.123, **options)
    warm_start(model, gains, observations=RNG.normal(size=(20, 3)) * [1, 0, 0] + [0, 0.1, 0], n_steps=0)
    observations = RNG.normal(size=(100, 3))
    np.testing.assert_allclose(model.predict(observations, deterministic=True)[0], observations @ gains.T, atol=1e-5)
    assert model.learning_rate == 0.123


def test_discrete_warm_start_samples_controller_action_with_90_percent_probability():
    gains, observations = np.array([[0, 0, 0, 0], [0, 0, 1e-3, 5e-4]]), RNG.normal(size=(1000, 4))
    model = warm_start(NPG("LinearPolicy", "CartPole-v1", seed=0), gains, observations=observations, n_steps=0)
    greedy_actions = (observations @ gains.T).argmax(1)
    np.testing.assert_array_equal(model.predict(observations, deterministic=True)[0], greedy_actions)
    assert 0.85 < (model.predict(observations)[0] == greedy_actions).mean() < 0.95


def test_unsupported_model_or_invalid_gains_raise():
    def make_linear_model(env="sb3_pg/LQR-v0", **options):
        return NPG("LinearPolicy", env, **options)

    with pytest.warns(UserWarning, match="no update"):
        trained_model = make_linear_model().learn(1)
    fourier = make_linear_model("Pendulum-v1", policy_kwargs={"features": "fourier"})
    invalid_calls = {
        "network": (NPG("MlpPolicy", "sb3_pg/LQR-v0"), [0, 0]),
        "Fourier": (fourier, [0, 0, 0]),
        "continuous observations": (make_linear_model("sb3_pg/RandomMDP-v0"), [0, 0, 0]),
        r"\(1, 2\), got \(2, 1\)": (make_linear_model(), [[0], [0]]),
        "finite": (make_linear_model(), [0, np.nan]),
        "bias=True": (make_linear_model(preset="textbook"), [0, 0], 1),
        "diverges": (make_linear_model(), [10, 10]),
        "new model": (trained_model, [0, 0]),
        "VecNormalize": (make_linear_model(VecNormalize(make_vec_env("sb3_pg/LQR-v0"))), [0, 0]),
    }
    for message, arguments in invalid_calls.items():
        with pytest.raises(ValueError, match=message):
            warm_start(*arguments)


@pytest.mark.parametrize(("obs_offset", "outlier"), [(1e9, 0.0), (0.0, 1e6)])
def test_frozen_scale_is_independent_of_offset_and_outlier(obs_offset, outlier):
    """The observations are uniform with a width of 1, so their standard deviation is 1 / √12."""
    rng, step_counter = np.random.default_rng(0), itertools.count()

    def sample_observation(_):
        return obs_offset + rng.random(2) + outlier * (next(step_counter) == 20)

    space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    env = gym.wrappers.TransformObservation(gym.make("sb3_pg/LQR-v0"), sample_observation, space)
    model = ActorCritic("LinearPolicy", env, seed=0)
    warm_start(model, gains=[[0.0, 0.0]])
    np.testing.assert_allclose(model.policy.normalizer.var.sqrt(), 12**-0.5, rtol=0.15)
