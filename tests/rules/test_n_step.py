"""The n-step actor-critic, against a hand derivation and against SB3's A2C. test_theorems.py checks its mean update."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers.models import RandomObservationEnv, build_model, get_weights, make_box, make_dummy_vec_env, save_and_load
from helpers.scripted_env import get_weight_matrix
from stable_baselines3 import A2C
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from rules.test_updates_by_hand import (
    ALPHA,
    BETA,
    GAMMA,
    compute_score,
    create_textbook_model,
    create_three_step_env,
    iterate_transitions,
)
from sb3_pg import ActorCritic
from sb3_pg.estimators import batch_functions
from sb3_pg.rules import RolloutRule
from sb3_pg.rules.actor_critic import EpisodicActorCritic
from sb3_pg.rules.n_step import NStepActorCritic


@pytest.mark.parametrize("n_steps", [1, 2, 4])
@pytest.mark.parametrize("done_flags", [{}, {"terminates": False, "truncates": True}])
@pytest.mark.parametrize("chunk_rows", [1, 1024])
def test_update_uses_n_step_returns(n_steps, done_flags, chunk_rows, monkeypatch):
    monkeypatch.setattr(batch_functions, "_CHUNK_ROWS", chunk_rows)
    env = create_three_step_env(**done_flags)
    model = create_textbook_model(ActorCritic, env, n_steps=n_steps).learn(12)
    theta, w, transitions = np.zeros((2, 2)), np.zeros(2), list(iterate_transitions(env))
    for start in range(0, 12, n_steps):
        rollout, theta_step, w_step = transitions[start : start + n_steps], 0, 0
        for index, (t, x, action, _, _) in enumerate(rollout):
            remainder = rollout[index : index + 3 - t]  # The steps until the end of the episode or of the rollout.
            n_step_return = sum(GAMMA**k * step[3] for k, step in enumerate(remainder))
            advantage = n_step_return + GAMMA ** len(remainder) * w @ remainder[-1][4] - w @ x
            theta_step = theta_step + GAMMA**t * advantage * compute_score(theta, x, action)
            w_step = w_step + advantage * x
        theta, w = theta + ALPHA * theta_step / n_steps, w + BETA * w_step / n_steps
    np.testing.assert_allclose(get_weight_matrix(model.policy.actor), theta)
    np.testing.assert_allclose(get_weight_matrix(model.policy.critic)[0], w)
    assert model._n_updates == 12 // n_steps


def list_a2c_parameters(policy):
    """Return the parameters of A2C's actor and those of its critic, in sb3_pg's order."""
    log_std = [policy.log_std] if hasattr(policy, "log_std") else []
    actor = [*policy.mlp_extractor.policy_net.parameters(), *policy.action_net.parameters(), *log_std]
    return actor, [*policy.mlp_extractor.value_net.parameters(), *policy.value_net.parameters()]


def train_a2c_on_rollout(a2c, buffer):
    """Fill A2C's buffer with the transitions of ``buffer``, let A2C compute the advantages, and update it."""
    observations, next_observations, actions, rewards, starts, terminated = (
        np.swapaxes(column.reshape(a2c.n_envs, a2c.n_steps, *column.shape[1:]), 0, 1)
        for column in (
            *(buffer.observations, buffer.next_observations, buffer.actions),
            *(buffer.rewards, buffer.episode_starts, buffer.terminated),
        )
    )
    a2c.rollout_buffer.reset()
    with th.no_grad():
        for t in range(a2c.n_steps):
            values = a2c.policy.predict_values(th.tensor(observations[t]))
            a2c.rollout_buffer.add(observations[t], actions[t], rewards[t], starts[t], values, th.zeros(a2c.n_envs))
        last_values = a2c.policy.predict_values(th.tensor(next_observations[-1]))
    a2c.rollout_buffer.compute_returns_and_advantage(last_values, terminated[-1])
    a2c.train()


@pytest.mark.parametrize("action_space", [spaces.Discrete(3), make_box(2)])
@pytest.mark.parametrize(
    "arguments",
    [{}, dict(gae_lambda=0.8, vf_coef=0.3, ent_coef=0.05, normalize_advantage=True, rms_prop_eps=1e-2, gamma=0.9)],
)
def test_updates_equal_those_of_a2c(action_space, arguments):
    arguments = dict(n_steps=5, learning_rate=7e-3, use_rms_prop=True, max_grad_norm=1e9, **arguments)
    env = make_dummy_vec_env(3, action_space=action_space, max_episode_steps=999)
    policy_kwargs = dict(net_arch=[6], activation_fn=th.nn.Tanh)
    a2c = A2C("MlpPolicy", env, policy_kwargs=policy_kwargs, seed=0, device="cpu", **arguments)
    a2c.set_logger(Logger(None, []))
    policy_kwargs |= dict(bias=True, std="learned") if isinstance(action_space, spaces.Box) else dict(bias=True)
    textbook_arguments = dict(preset="textbook", discount_updates=False, critic_learning_rate=7e-3)
    model = build_model(ActorCritic, env, policy_kwargs=policy_kwargs, **textbook_arguments, **arguments)
    pairs = list(zip((model.policy.actor, model.policy.critic), list_a2c_parameters(a2c.policy), strict=True))
    for network, parameters in pairs:
        vector_to_parameters(th.tensor(get_weights(network)), parameters)
    for _ in range(3):
        initial_weights = [get_weights(network) for network, _ in pairs]
        model.learn(15, reset_num_timesteps=False)
        assert isinstance(model.rollout_buffer, RolloutBuffer)
        train_a2c_on_rollout(a2c, model.rollout_buffer)
        for (network, parameters), initial in zip(pairs, initial_weights, strict=True):
            expected = parameters_to_vector(parameters).detach().numpy()
            assert np.abs(expected - initial).max() > 1e-3
            np.testing.assert_allclose(get_weights(network), expected, atol=2e-5)


def test_rollout_buffer_holds_estimates_in_reward_units():
    model = build_model(ActorCritic, RandomObservationEnv(max_episode_steps=None), n_steps=4).learn(400)
    model.critic_learning_rate = 0.0
    model.policy.normalizer.frozen.fill_(1)
    buffer = model.learn(4, reset_num_timesteps=False).rollout_buffer
    values = model.policy.predict_values(th.tensor(np.vstack([buffer.observations, buffer.next_observations[-1:]])))
    values = values.detach().numpy().ravel()
    np.testing.assert_allclose(buffer.values, values[:4], rtol=1e-4)
    expected_return = buffer.rewards @ 0.99 ** np.arange(4) + 0.99**4 * values[4]
    assert buffer.returns[0] == pytest.approx(expected_return, rel=1e-4)


@pytest.mark.parametrize("arguments", [dict(gae_lambda=1.0), dict(vf_coef=0.25), dict(normalize_advantage=True)])
def test_argument_of_rollouts_selects_default_n_steps(arguments):
    model = build_model(ActorCritic, **arguments).learn(20)
    assert (model.n_steps, model._n_updates) == (5, 4)


def test_default_updates_at_every_step_also_after_loading():
    model = save_and_load(build_model(ActorCritic), RandomObservationEnv()).learn(20)
    assert (model.n_steps, model._n_updates, model.rollout_buffer) == (None, 20, None)


def test_load_can_select_n_steps():
    model = save_and_load(build_model(ActorCritic).learn(10), RandomObservationEnv(), n_steps=5).learn(20)
    assert isinstance(model.rule, NStepActorCritic) and model._n_updates == 10 + 4


@pytest.mark.parametrize(
    "arguments, message",
    [
        (dict(n_steps=0), "n_steps"),
        (dict(n_steps=5, average_reward=True), "n_steps=5 needs critic='td' and average_reward=False"),
        (dict(n_steps=5, natural=True), "got critic='compatible'"),
        (dict(n_steps=5, step_rule="intentional"), "n_steps=None"),
        (dict(use_rms_prop=True, step_rule="adam"), "use_rms_prop=True contradicts step_rule='adam'"),
        (dict(use_rms_prop=True, policy_kwargs=dict(optimizer_kwargs=dict(eps=1e-5))), "optimizer_class='RMSprop'"),
        (dict(rollout_buffer_class=type("CustomBuffer", (RolloutBuffer,), {})), "rollout_buffer_class"),
    ],
)
def test_incompatible_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        build_model(ActorCritic, **arguments)


def test_custom_rule_determines_whether_n_steps_applies():
    class CountingRule(RolloutRule):
        row_count: int = 0

        def learn(self, config, batch):
            self.row_count += batch.count

    model = build_model(type("Counting", (ActorCritic,), {"rule_class": CountingRule})).learn(12)
    assert model.rule.row_count == 10
    with pytest.raises(ValueError, match="Expected n_steps of rule_class EpisodicActorCritic to be None"):
        build_model(type("PerStep", (ActorCritic,), {"rule_class": EpisodicActorCritic}), n_steps=5)
