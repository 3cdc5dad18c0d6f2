"""Environments that reuse arrays, return rewards of other shapes, have long episodes, or forbid early resets."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers.models import (
    RandomObservationEnv,
    assert_same_run,
    build_model,
    build_variant,
    get_weights,
    make_box,
    make_dummy_vec_env,
    parametrize_algorithms,
)
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize

from sb3_pg import DPG, NPG, REINFORCE


class ArrayReusingWrapper(gym.ObservationWrapper):
    """Writes every observation into the arrays of the first."""

    shared_observation = None

    def observation(self, observation):
        self.shared_observation = observation if self.shared_observation is None else self.shared_observation
        for key in observation if isinstance(observation, dict) else [...]:
            self.shared_observation[key][...] = observation[key]
        return self.shared_observation


@pytest.mark.parametrize("variant", ["reinforce", "ac", "dpg-gradient", "dpg-replay", "npg-network"])
@pytest.mark.parametrize("space", [make_box(3), spaces.Dict(near=make_box(1), far=make_box(2))], ids=["box", "dict"])
@pytest.mark.parametrize(
    "wrap",
    [lambda env: env, VecMonitor, VecNormalize, lambda env: VecFrameStack(env, 2)],
    ids=["bare", "monitor", "normalize", "stack"],
)
def test_reused_observation_array_does_not_affect_training(variant, space, wrap):
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    reference_model, reusing_model = (
        build_variant(variant, wrap(DummyVecEnv([make_env] * 2)), policy=policy).learn(60)
        for make_env in (lambda: RandomObservationEnv(space), lambda: ArrayReusingWrapper(RandomObservationEnv(space)))
    )
    assert_same_run(reference_model, reusing_model)


class RewardTransformWrapper(VecEnvWrapper):
    def __init__(self, env, transform):
        super().__init__(env)
        self.transform = transform

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, self.transform(rewards), dones, infos


@parametrize_algorithms
@pytest.mark.parametrize("shape", [(), (1,), (0,), (100_000,), (4, 2), (1, 4)])
def test_rewards_of_wrong_shape_raise(algorithm, shape):
    model = build_model(algorithm, RewardTransformWrapper(make_dummy_vec_env(4), lambda rewards: np.ones(shape)))
    initial_weights = get_weights(model.policy)
    with pytest.raises(ValueError, match=r"Expected rewards of shape \(4,\)") as error:
        model.learn(100)
    assert str(shape) in str(error.value) and (get_weights(model.policy) == initial_weights).all()


@parametrize_algorithms
@pytest.mark.parametrize("transform", [lambda rewards: rewards[:, None], np.ndarray.tolist], ids=["column", "list"])
def test_rewards_as_column_or_list_are_accepted(algorithm, transform):
    expected = build_model(algorithm, RewardTransformWrapper(make_dummy_vec_env(4), np.copy)).learn(100)
    assert_same_run(
        build_model(algorithm, RewardTransformWrapper(make_dummy_vec_env(4), transform)).learn(100), expected
    )


@pytest.mark.parametrize(
    ("algorithm", "algorithm_kwargs", "reason"),
    [
        (REINFORCE, {}, "whole episodes"),
        (NPG, dict(n_steps=700), "a batch of 700 steps"),
        (DPG, dict(critic="lstsq", n_steps=700), "a batch of 700 steps"),
    ],
)
def test_learn_without_update_warns_with_reason(algorithm, algorithm_kwargs, reason):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = build_model(algorithm, "Pendulum-v1", **algorithm_kwargs).learn(800)
    initial_weights = get_weights(model.policy)
    for _ in range(3):
        with pytest.warns(UserWarning, match=f"no update in these 150 steps: it waits for .*{reason}"):
            model.learn(150)
    assert (get_weights(model.policy) == initial_weights).all()


@pytest.mark.parametrize("buffer_size", [60, 1000])
def test_replay_warns_before_learning_starts_and_then_updates(buffer_size):
    model = build_model(DPG, "Pendulum-v1", learning_starts=200, buffer_size=buffer_size, batch_size=4)
    initial_weights = get_weights(model.policy)
    with pytest.warns(UserWarning, match="no update in these 150 steps: it waits for .*learning_starts"):
        model.learn(150)
    assert (get_weights(model.policy) == initial_weights).all()
    update_count = model.learn(100, reset_num_timesteps=False)._n_updates
    assert 0 < update_count < model.learn(20)._n_updates


def make_strict_monitor(env):
    return Monitor(env, allow_early_resets=False)


@parametrize_algorithms
@pytest.mark.parametrize(
    "wrap", [make_strict_monitor, lambda env: Monitor(make_strict_monitor(env))], ids=["outermost", "under-another"]
)
def test_training_works_when_monitor_forbids_early_resets(algorithm, wrap):
    model = build_model(algorithm, DummyVecEnv([lambda: wrap(RandomObservationEnv())] * 2))
    initial_weights = get_weights(model.policy)
    assert model.learn(200)._n_updates > 3 and (get_weights(model.policy) != initial_weights).any()


class EpisodeLengthChoiceEnv(gym.Env):
    """The first action selects the episode: 0 gives reward 1 immediately, and 1 gives reward 2 after ten steps."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        reward = 1.0 if self.time == 1 and action == 0 else 2.0 if self.time == 10 else 0.0
        return 1, reward, reward > 0, False, {}


@pytest.mark.parametrize("n_episodes", [4, 8])
def test_reinforce_is_unbiased_without_early_resets(n_episodes):
    """J = 2 − π(0), so its gradient in action 1's preference is π(0) π(1) = 1/4. Favouring short episodes lowers it."""
    env, learning_rate = DummyVecEnv([lambda: make_strict_monitor(EpisodeLengthChoiceEnv())] * 4), 1e-7
    model = build_model(
        REINFORCE, env, "LinearPolicy", preset="textbook", gamma=1.0, learning_rate=learning_rate, batch_size=None
    )
    model.n_episodes = n_episodes
    model.learn(100_000, log_interval=None)
    assert model._episode_num > 1.2 * n_episodes * model._n_updates  # Many surplus episodes ran to completion.
    gradient = model.policy.actor[0].weight[0, 1].item() / learning_rate / model._n_updates
    standard_error = 0.75 / np.sqrt(n_episodes * model._n_updates)  # An episode gives −1/2 or 1.
    assert abs(gradient - 0.25) < 4 * standard_error < 0.04
