"""Observation statistics are independent of units and offsets, change smoothly, and ignore an outlier."""

import runpy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers.contextual_tasks import SIGNAL_GRID, ObservedParameter, SignOfSignal
from helpers.models import parametrize_algorithms, parametrize_stochastic_algorithms, save_and_load
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_pg import DPG, NPG, ActorCritic, LinearPolicy
from sb3_pg.analysis import export_policy, mean_return

parametrize_seeds = pytest.mark.parametrize("seed", range(40))


def compute_encodings(values, probes):
    """Add ``values`` to new statistics one at a time, and return the encoded ``probes`` and value after each."""
    runtime = LinearPolicy(spaces.Box(-np.inf, np.inf, (1,), np.float64), spaces.Discrete(2)).runtime()
    encodings = []
    for value in values:
        runtime.update_statistics([[value]])
        encodings.append(runtime.encode_actor(np.append(probes, value)[:, None])[:, 0])
    return np.array(encodings)[:, :-1], np.array(encodings)[:, -1]


def generate_signal(rng, length=2000):
    """Return unit noise with an optional idle prefix and an optional step change, and the index of that change."""
    values = rng.uniform(-1, 1, length)
    values[: rng.choice([0, 1, 3, 100, 1000])] = 0
    step_index = rng.integers(1200, 1800)
    values[step_index:] += rng.choice([0, 3, -1000])
    return values, step_index


@parametrize_seeds
def test_encoding_is_independent_of_scale_and_offset(seed):
    rng = np.random.default_rng(seed)
    values, probes = generate_signal(rng)[0], np.array([-1, 0, 0.5])
    values[rng.choice([0, 1, 2, 50, 1500])] = rng.choice([0.5, 1e9])
    scale = 10 ** rng.uniform(-9, 9)
    offset = scale * rng.choice([0, 1e3, -1e8])
    transformed = compute_encodings(offset + scale * values, offset + scale * probes)
    for actual, expected in zip(transformed, compute_encodings(values, probes), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


@parametrize_seeds
def test_one_outlier_has_no_lasting_effect(seed):
    rng = np.random.default_rng(seed)
    values, probes = generate_signal(rng, 4000)[0], np.array([-1, 0, 1])
    expected = compute_encodings(values, probes)[0][-1]
    values[rng.choice([0, 1, 2, 3, 4, 50, 99, 100, 101, 1100])] = rng.choice([1e9, -1e30])
    probe_encodings, value_encodings = compute_encodings(values, probes)
    np.testing.assert_allclose(probe_encodings[-1], expected, rtol=0.05, atol=0.01)
    assert np.abs(value_encodings).max() < 50


@parametrize_seeds
def test_encoding_of_previously_seen_observation_changes_smoothly(seed):
    rng = np.random.default_rng(seed)
    values = generate_signal(rng, 2000)[0]
    values = np.concatenate([np.resize(values[:1000], 9000), values])
    changes = np.abs(np.diff(compute_encodings(values, rng.choice(values[:1000], 3))[0][9000:], axis=0))
    assert changes.max() < 0.1


@pytest.mark.parametrize("idle_step_count", [100, 5000])
def test_gain_rises_gradually_when_constant_column_starts_to_vary(idle_step_count):
    values = np.concatenate([np.zeros(idle_step_count), np.resize([1.0, -1.0], 4 * idle_step_count)])
    encodings = np.abs(compute_encodings(values, [])[1][idle_step_count:])
    assert np.abs(np.diff(encodings)).max() < 3 / np.sqrt(idle_step_count) and encodings.max() < 2
    assert encodings[-1] == pytest.approx(1 / values.std(), rel=0.01)


@pytest.mark.parametrize(
    ("algorithm", "env_id", "step_count", "tolerance"),
    [(DPG, "sb3_pg/Pendulum-v1", 8000, 60), (ActorCritic, "sb3_pg/CartPole-v1", 30_000, 100)],
)
def test_return_is_preserved_when_constant_column_changes(algorithm, env_id, step_count, tolerance):
    losses = []
    for seed in range(3):
        env = ObservedParameter(gym.make(env_id))
        model = algorithm("MlpPolicy", env, seed=seed).learn(step_count)
        before = mean_return(model, ObservedParameter(gym.make(env_id)), n_episodes=10)
        env.parameter = 10.1
        model.learn(200, reset_num_timesteps=False)
        losses.append(before - mean_return(model, ObservedParameter(gym.make(env_id), 10.1), n_episodes=10))
    assert np.median(losses) < tolerance


@parametrize_stochastic_algorithms
@pytest.mark.parametrize(
    "arguments",
    [
        dict(offset=101325, amplitude=0.3),
        dict(offset=101325, amplitude=0.3, dtype=np.float32),
        dict(offset=1e9, amplitude=1e-3),
        dict(idle_step_count=10_000),
        dict(idle_step_count=100, observation_outlier_step=50),
        dict(observation_outlier_step=0),
        dict(observation_outlier_step=3000),
        dict(idle_step_count=100, reward_outlier_step=50),
        dict(reward_outlier_step=0),
        dict(reward_outlier_step=3000),
    ],
    ids=str,
)
def test_signal_is_learned_despite_offset_idle_period_or_outlier(algorithm, arguments):
    env = SignOfSignal(**arguments)
    options = dict(n_steps=512) if algorithm is NPG else {}
    assert env.compute_accuracy(algorithm("LinearPolicy", env, gamma=0.5, seed=0, **options).learn(30_000)) >= 0.95


@pytest.mark.parametrize(
    "outlier_arguments",
    [
        [dict(), dict(observation_outlier_step=0)],
        2 * [dict(idle_step_count=100, observation_outlier_step=50)],
        4 * [dict(observation_outlier_step=50)],
        4 * [dict(reward_outlier_step=0)],
    ],
    ids=["first observation", "idle", "active", "reward"],
)
def test_signal_is_learned_despite_simultaneous_outliers_in_several_environments(outlier_arguments):
    env = DummyVecEnv([partial(SignOfSignal, **arguments) for arguments in outlier_arguments])
    model = ActorCritic("LinearPolicy", env, gamma=0.5, seed=0).learn(30_000)
    assert env.envs[0].compute_accuracy(model) >= 0.95


@parametrize_algorithms
def test_float64_observation_is_centred_before_the_cast_everywhere(algorithm, tmp_path):
    env = SignOfSignal(offset=1e9, amplitude=1e-3)
    env.action_space = spaces.Box(-1, 1, (1,))
    model = algorithm("MlpPolicy", env, seed=0).learn(2100)
    with th.no_grad():
        model.policy.actor_network[-1 if algorithm is DPG else -2].weight.normal_(0, 0.05)
    observations = 1e9 + 1e-3 * SIGNAL_GRID
    actions = model.predict(observations, deterministic=True)[0]
    assert len(np.unique(actions)) > 20
    exported = runpy.run_path(str(export_policy(model, tmp_path / "policy.py")))
    np.testing.assert_allclose(exported["act"](observations), actions, atol=1e-5)
    np.testing.assert_allclose(model.actor(th.tensor(observations), True).detach(), actions, atol=1e-5)
    np.testing.assert_array_equal(save_and_load(model).predict(observations, deterministic=True)[0], actions)
    buffer = model.replay_buffer if algorithm is DPG else model.rollout_buffer
    assert buffer is None or buffer.observations.dtype == np.float64
