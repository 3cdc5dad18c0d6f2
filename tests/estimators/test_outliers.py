"""A single outlier does not degrade a trained policy, and a persistent shift enters the statistics."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from helpers.models import get_weights, parametrize_algorithms, parametrize_stochastic_algorithms
from helpers.scripted_env import ScriptedEnv

from sb3_pg import ActorCritic
from sb3_pg.analysis import mean_return


class OutlierCartPole(gym.Wrapper):
    """CartPole with the reward or the pole's angular velocity replaced at the 1-based step ``outlier_step``."""

    def __init__(self, outlier_step, reward=None, angular_velocity=None):
        super().__init__(gym.make("CartPole-v1"))
        self.steps_until_outlier, self.reward, self.angular_velocity = outlier_step, reward, angular_velocity

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.steps_until_outlier -= 1
        if self.steps_until_outlier == 0:
            observation[3], reward = self.angular_velocity or observation[3], self.reward or reward
        return observation, reward, *rest


def evaluate_return(model, env=None):
    return mean_return(model, env or gym.make("CartPole-v1"), n_episodes=4)


@parametrize_stochastic_algorithms
@pytest.mark.parametrize("seed", [0, 1])
def test_observation_outlier_does_not_degrade_trained_policy(algorithm, seed):
    model = algorithm("LinearPolicy", OutlierCartPole(50_010, angular_velocity=9999), seed=seed).learn(50_000)
    assert evaluate_return(model) > 475
    assert evaluate_return(model.learn(5000, reset_num_timesteps=False)) > 475


def test_outlier_at_last_step_of_learn_is_clipped():
    single_call_model, split_call_model = (
        ActorCritic("LinearPolicy", OutlierCartPole(2000, angular_velocity=9999), seed=0) for _ in range(2)
    )
    single_call_model.learn(2100)
    split_call_model.learn(2000).learn(100, reset_num_timesteps=False)
    np.testing.assert_array_equal(get_weights(split_call_model.policy), get_weights(single_call_model.policy))


@parametrize_stochastic_algorithms
@pytest.mark.parametrize("policy", ["LinearPolicy", "MlpPolicy"])
def test_reward_outlier_does_not_prevent_learning(algorithm, policy):
    model = algorithm(policy, OutlierCartPole(500, reward=-1e6), seed=0)
    model.learn(50_000)
    assert evaluate_return(model) > 475


@parametrize_stochastic_algorithms
def test_rounding_noise_in_constant_column_is_not_amplified(algorithm):
    def create_env_with_column(sample_column):
        space = spaces.Box(-np.inf, np.inf, (5,))
        return TransformObservation(gym.make("CartPole-v1"), lambda x: np.append(x, sample_column()).astype("f"), space)

    rng = np.random.default_rng(0)
    model = algorithm("LinearPolicy", create_env_with_column(lambda: 1 + 1e-7 * rng.normal()), seed=0).learn(50_000)
    assert evaluate_return(model, create_env_with_column(lambda: 1.01)) > 475


def create_scripted_env(get_observation, get_reward=lambda t, a: -abs(a[0])):
    return ScriptedEnv(5000, get_reward, get_observation, spaces.Box(-1, 1, (1,)))


@pytest.mark.parametrize(("amplitude", "offset"), [(1e-9, 0), (1e-3, 1), (1e6, -1e9)])
def test_gain_is_inverse_amplitude_at_any_scale_and_offset(amplitude, offset):
    model = ActorCritic("LinearPolicy", create_scripted_env(lambda t: [offset + amplitude * (-1) ** t])).learn(500)
    assert model.policy.normalizer.compute_gain().item() == pytest.approx(1 / amplitude, rel=0.01)


def test_persistent_shift_enters_statistics_within_few_steps():
    observations = np.sin(np.arange(3001)) + 1000 * (np.arange(3001) > 1500)
    normalizer = (
        ActorCritic("LinearPolicy", create_scripted_env(lambda t: [observations[t]])).learn(3000).policy.normalizer
    )
    # Until step 1,600, each value widens the range by at least 200 / 1,600. The shift is 500 initial widths.
    max_delay = np.log(500) / np.log1p(200 / 1600)
    assert observations.mean() - 1000 * max_delay / 3001 < normalizer.mean.item() <= observations.mean()
    assert normalizer.sample_var.item() == pytest.approx(observations.var(), rel=0.01)


@parametrize_algorithms
def test_weights_are_independent_of_outlier_magnitude(algorithm):
    def train_weights(outlier):
        env = ScriptedEnv(50, None, action_space=spaces.Box(-1, 1, (1,)))
        env.reward_fn = lambda t, action: -outlier if len(env.reward_history) == 1020 else -abs(action[0])
        env.observation_fn = lambda t: [outlier if len(env.reward_history) == 1500 else np.sin(t)]
        return get_weights(algorithm("MlpPolicy", env, seed=0).learn(2500).policy)

    np.testing.assert_array_equal(train_weights(1e4), train_weights(1e30))


def test_logs_and_textbook_preset_use_unclipped_rewards():
    model = ActorCritic("LinearPolicy", OutlierCartPole(5, reward=-1e6), seed=0).learn(300)
    assert model.ep_info_buffer[0]["r"] < -0.99e6
    textbook_model = ActorCritic("LinearPolicy", OutlierCartPole(5, reward=-1e6), preset="textbook", seed=0).learn(5)
    assert np.abs(get_weights(textbook_model.policy.critic)).max() > 100
