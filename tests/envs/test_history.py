"""Compares ``History`` with a list of past observations, and its compiled loop with its Python loop."""

import pickle
import sys
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import TimeLimit
from helpers.compiled_envs import Corridor, Spring
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_pg import REINFORCE, ActorCritic
from sb3_pg.envs import History
from sb3_pg.loop.evaluation import run_compiled_evaluation


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "CartPole-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_observation_concatenates_frames_traces_and_action(env_id):
    env, raw_env = History(gym.make(env_id), frames=3, traces=[0.5, 0.9], actions=True), gym.make(env_id)
    raw_env.action_space.seed(0)
    for seed in range(3):  # Several episodes check that reset clears the history.
        observation, raw_observations = (
            env.reset(seed=seed)[0],
            [spaces.flatten(raw_env.observation_space, raw_env.reset(seed=seed)[0])],
        )
        last_action, terminated = np.zeros(spaces.flatdim(raw_env.action_space)), False
        while True:
            frames = [raw_observations[max(len(raw_observations) - 1 - lag, 0)] for lag in range(3)]
            lags = np.arange(len(raw_observations))[::-1]
            traces = [(d**lags * np.where(lags == lags[0], 1, 1 - d)) @ np.array(raw_observations) for d in (0.5, 0.9)]
            np.testing.assert_allclose(observation, np.concatenate([*frames, *traces, last_action]), atol=1e-6)
            assert observation in env.observation_space
            if terminated or len(raw_observations) > 8:
                break
            action = raw_env.action_space.sample()
            observation, _, terminated, _, _ = env.step(action)
            raw_observations.append(spaces.flatten(raw_env.observation_space, raw_env.step(action)[0]))
            last_action = spaces.flatten(raw_env.action_space, action)


def test_stored_action_is_clipped_to_bounds():
    env = History(gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(10), np.float32(50)), actions=True)
    assert env.reset()[0][-1] == 10 and env.step(np.float32([70]))[0][-1] == 50


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_history_passes_env_checker_and_trains_with_ppo():
    env = History(gym.make("Pendulum-v1"), frames=2, traces=0.9, actions=True)
    check_env(env, skip_render_check=True)
    assert gym.make(env.spec).observation_space == pickle.loads(pickle.dumps(env.observation_space))
    model = PPO("MlpPolicy", env, n_steps=32, batch_size=32, n_epochs=1, device="cpu").learn(32)
    assert model.rollout_buffer.observations.shape[-1] == 10
    with pytest.raises(ValueError, match=r"traces=\[0.9\].*traces=\[0.5\]"):
        model.set_env(History(gym.make("Pendulum-v1"), frames=2, traces=0.5, actions=True))


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("frames", {"frames": 0}),
        ("limit", {"frames": 10**9}),
        ("traces", {"traces": [1]}),
        ("traces", {"traces": [0.9, 0.9]}),
        ("traces", {"traces": ["slow"]}),
        ("actions", {"actions": 2}),
    ],
)
def test_invalid_arguments_raise(message, arguments):
    with pytest.raises(ValueError, match=message):
        History(gym.make("Pendulum-v1"), **arguments)


class PerStepCallback(BaseCallback):
    """A callback that forces ``learn`` to step the environment in Python."""

    def _on_step(self):
        return True


def create_vec_env(env_class, n_envs=2):
    return DummyVecEnv([lambda: Monitor(History(TimeLimit(env_class(), 9), 3, [0.7, 0.95], True))] * n_envs)


@pytest.fixture
def python_steps():
    """Yield a list with one entry for each call of ``History.step``. A profiler records them without patching."""
    calls, code = [], History.step.__code__
    sys.setprofile(lambda frame, event, _: calls.append(1) if event == "call" and frame.f_code is code else None)
    yield calls
    sys.setprofile(None)


def assert_same_run(first_model, second_model):
    np.testing.assert_equal(first_model.policy.parameters_to_vector(), second_model.policy.parameters_to_vector())
    np.testing.assert_equal(first_model._last_obs, second_model._last_obs)
    np.testing.assert_equal(first_model.env.get_attr("memory_state"), second_model.env.get_attr("memory_state"))
    assert first_model._n_updates > 0


@pytest.mark.parametrize(
    ("algorithm", "env_class"), [(ActorCritic, Spring), (REINFORCE, Spring), (ActorCritic, Corridor)]
)
def test_compiled_loop_matches_python_loop_exactly(algorithm, env_class):
    compiled_model, python_model, mixed_model = (
        algorithm("LinearPolicy", create_vec_env(env_class), seed=0) for _ in range(3)
    )
    compiled_model.learn(600)
    python_model.learn(600, PerStepCallback())
    for segment_index in range(3):
        mixed_model.learn(200, PerStepCallback() if segment_index == 1 else None, reset_num_timesteps=False)
    assert_same_run(compiled_model, python_model)
    assert_same_run(compiled_model, mixed_model)


def test_learning_and_evaluation_stay_compiled(request):
    model = ActorCritic("LinearPolicy", create_vec_env(Spring), seed=0).learn(100)
    env = create_vec_env(Spring)
    env.seed(1)
    expected = evaluate_policy(model, deepcopy(env), 6, return_episode_rewards=True)
    run_compiled_evaluation(model, create_vec_env(Spring), 1, True)  # Compiling is slow under a profiler.
    calls = request.getfixturevalue("python_steps")
    returns, lengths = run_compiled_evaluation(model, env, 6, True)
    model.learn(100)
    assert not calls and lengths == expected[1]
    np.testing.assert_allclose(returns, expected[0], atol=2e-6)
