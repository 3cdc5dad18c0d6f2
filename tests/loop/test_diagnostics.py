"""Each training failure emits one ``LearningWarning``, and successful training emits none."""

import warnings

import numpy as np
import pytest
from gymnasium import spaces
from helpers.models import parametrize_algorithms, parametrize_stochastic_algorithms
from helpers.scripted_env import ScriptedEnv

from sb3_pg import DPG, NPG, REINFORCE, ActorCritic, LearningWarning


def collect_learning_warnings(model, *timesteps_per_call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for total_timesteps in timesteps_per_call:
            model.learn(total_timesteps)
    return [str(warning.message) for warning in caught if warning.category is LearningWarning]


def make_alternating_env(reward_function, action_space=None):
    return ScriptedEnv(10, reward_function, lambda t: [t % 2], action_space)


@parametrize_algorithms
def test_saturated_action_warns_once(algorithm):
    env = make_alternating_env(
        lambda t, a: -a[1] - (a[0] - t % 2) ** 2, spaces.Box(np.float32([-2, 3]), np.float32([2, 7]))
    )
    policy_kwargs = {"initial_weights": [[0.0], [0.0]]}
    restraint_kwargs = {"restraint": 0} if algorithm in (REINFORCE, ActorCritic) else {}
    model = algorithm("LinearPolicy", env, seed=0, policy_kwargs=policy_kwargs, **restraint_kwargs)
    model.policy.actor[0].bias.data[1] = -30
    messages = [message for message in collect_learning_warnings(model, 70_000) if "saturated" in message]
    assert len(messages) == 1 and "action 1 is saturated at its lower bound, 3," in messages[0]


@pytest.mark.parametrize("timesteps_per_call", [[33_000], [1000] * 33])
def test_collapsed_softmax_warns_once(timesteps_per_call):
    model = ActorCritic("LinearPolicy", make_alternating_env(lambda t, a: float(a == t % 2)), 0.0, seed=0)
    model.policy.actor[0].bias.data[0] = 20
    (message,) = [
        message for message in collect_learning_warnings(model, *timesteps_per_call) if "collapsed" in message
    ]
    assert "collapsed to one action" in message


def test_collapsed_gaussian_without_improvement_warns():
    env = make_alternating_env(lambda t, a: -abs(a[0] - 0.5), spaces.Box(-1, 1, (1,)))
    model = REINFORCE("LinearPolicy", env, 0.0, seed=0, policy_kwargs={"log_std_init": -9})
    assert any("no longer explores" in message for message in collect_learning_warnings(model, 33_000))


@parametrize_stochastic_algorithms
def test_underfitted_critic_warns_once(algorithm):
    rng = np.random.default_rng(0)
    model = algorithm("LinearPolicy", ScriptedEnv(4, lambda t, a: rng.normal()), seed=0, gamma=0)
    assert (
        sum(
            "the critic's explained variance is below" in message
            for message in collect_learning_warnings(model, 70_000)
        )
        == 1
    )


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic, NPG, DPG])
def test_successful_training_does_not_warn(algorithm):
    env = "sb3_pg/Pendulum-v1" if algorithm is DPG else "sb3_pg/CartPole-v1"
    features = {"features": "tiles"} if algorithm is DPG else {}
    assert collect_learning_warnings(algorithm("LinearPolicy", env, seed=0, policy_kwargs=features), 140_000) == []
