"""``model.rollout_buffer`` contains the collected data, and implements the interface of SB3's ``RolloutBuffer``."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers.models import (
    CallAtTimestep,
    assert_same_run,
    build_model,
    get_weights,
    make_box,
    make_dummy_vec_env,
    make_image_space,
)
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_pg import NPG, REINFORCE

parametrize_batch_algorithms = pytest.mark.parametrize("algorithm", [REINFORCE, NPG])
parametrize_action_spaces = pytest.mark.parametrize(
    "action_space", [make_box(2), spaces.Discrete(3), spaces.MultiDiscrete([2, 3])]
)


@parametrize_batch_algorithms
@parametrize_action_spaces
@pytest.mark.parametrize("n_envs", [1, 3])
def test_log_probs_match_acting_policy(algorithm, action_space, n_envs):
    def check_log_probs(callback_locals, _):
        buffer, policy = callback_locals["rollout_buffer"], callback_locals["self"].policy
        if not buffer.full:  # The policy has not been updated since these rows were added.
            expected = policy.evaluate_actions(th.tensor(buffer.observations), th.tensor(buffer.actions))[1]
            np.testing.assert_allclose(buffer.log_probs, expected.detach(), atol=1e-5)
            distinct_log_probs.update(buffer.log_probs.round(3).tolist())
        return True

    distinct_log_probs = set()
    assert (
        build_model(algorithm, make_dummy_vec_env(n_envs, action_space=action_space), ent_coef=0.0)
        .learn(60 * n_envs, check_log_probs)
        ._n_updates
        > 1
    )
    assert len(distinct_log_probs) > 5


def fill_buffers(buffers, env, step_count):
    """Add the same random steps to each buffer, and compute the returns."""
    rng, n_envs = np.random.default_rng(0), env.num_envs
    for _ in range(step_count):
        observations = np.array([env.observation_space.sample() for _ in range(n_envs)])
        actions = np.array([env.action_space.sample() for _ in range(n_envs)])
        values_and_log_probs = th.tensor(rng.normal(size=(n_envs, 1))), th.tensor(rng.normal(size=n_envs))
        step = observations, actions, rng.normal(size=n_envs), rng.random(n_envs) < 0.3, *values_and_log_probs
        for buffer in buffers:
            buffer.add(*step)
    last_values, dones = th.tensor(rng.normal(size=(n_envs, 1))), np.arange(n_envs) == 1
    for buffer in buffers:
        buffer.compute_returns_and_advantage(last_values, dones)


def sample_minibatches(buffer, batch_size):
    np.random.seed(0)
    return list(buffer.get(batch_size))


@parametrize_batch_algorithms
@parametrize_action_spaces
@pytest.mark.parametrize(
    ("n_envs", "observation_space"), [(1, make_box(3)), (3, make_box(3)), (2, make_image_space(1, 2, 2))]
)
def test_minibatches_match_sb3_rollout_buffer(algorithm, action_space, n_envs, observation_space):
    model = build_model(
        algorithm, make_dummy_vec_env(n_envs, action_space=action_space, observation_space=observation_space), gamma=0.9
    ).learn(30 * n_envs)
    batch_buffer, gae_lambda = model.rollout_buffer, getattr(model, "gae_lambda", 1.0)
    sb3_buffer = RolloutBuffer(70, observation_space, action_space, "cpu", gae_lambda, 0.9, n_envs)
    for batch_size in (None, 16):
        batch_buffer.reset()
        sb3_buffer.reset()
        assert (batch_buffer.size(), batch_buffer.pos, batch_buffer.full, list(batch_buffer.get())) == (0, 0, False, [])
        fill_buffers([batch_buffer, sb3_buffer], model.env, 70)
        for actual, expected in zip(
            sample_minibatches(batch_buffer, batch_size), sample_minibatches(sb3_buffer, batch_size), strict=True
        ):
            expected = expected._replace(observations=expected.observations.flatten(1))
            th.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert np.isfinite(get_weights(model.learn(60 * n_envs, reset_num_timesteps=False).policy)).all()


@parametrize_batch_algorithms
def test_reading_unfinished_batch_does_not_affect_training(algorithm):
    def read_buffer(callback_locals, _):
        buffer = callback_locals["rollout_buffer"]
        buffer.compute_returns_and_advantage(th.ones(2), callback_locals["dones"])
        assert sum(len(samples.returns) for samples in buffer.get(4)) == buffer.size()
        return True

    assert_same_run(
        build_model(algorithm, make_dummy_vec_env(2)).learn(80, read_buffer),
        build_model(algorithm, make_dummy_vec_env(2)).learn(80),
    )


@parametrize_batch_algorithms
def test_attribute_assignment_writes_into_batch(algorithm):
    def add_reward_bonus(model):
        model.rollout_buffer.rewards += 10

    model = build_model(algorithm).learn(40, CallAtTimestep(3, add_reward_bonus))
    assert (get_weights(model.policy) != get_weights(build_model(algorithm).learn(40).policy)).any()
    assert len(model.rollout_buffer.rewards) == model.rollout_buffer.size() and model.rollout_buffer.rewards.max() < 5


@parametrize_batch_algorithms
@pytest.mark.parametrize(
    "invalid_arguments",
    [dict(obs=np.zeros((3, 3))), dict(action=np.zeros(3)), dict(action=[0, 3]), dict(action=[-1, 0]), dict(reward=[1])],
)
def test_invalid_add_raises_and_leaves_buffer_empty(algorithm, invalid_arguments):
    buffer = build_model(algorithm, make_dummy_vec_env(2, action_space=spaces.Discrete(3))).rollout_buffer
    step = dict(obs=np.zeros((2, 3)), action=[0, 2], reward=[1, 1], episode_start=[True, True])
    with pytest.raises(ValueError, match=r"Expected (obs, .* of length 2|action indices)"):
        buffer.add(**{**step, **invalid_arguments}, value=th.zeros(2), log_prob=th.zeros(2))
    assert buffer.size() == 0
