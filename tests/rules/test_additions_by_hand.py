"""Compares the default extensions of the published updates with autograd or with a closed-form derivation."""

from copy import deepcopy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers.models import CallAtTimestep, get_weights, save_and_load
from helpers.scripted_env import ScriptedEnv, get_weight_matrix
from stable_baselines3.common.vec_env import DummyVecEnv

from rules.test_updates_by_hand import (
    ALPHA,
    GAMMA,
    LAMBDA,
    compute_observation,
    compute_returns,
    compute_score,
    create_textbook_model,
    create_three_step_env,
    iterate_transitions,
)
from sb3_pg import DPG, NPG, REINFORCE, ActorCritic
from sb3_pg.distributions.gaussian import Gaussian
from sb3_pg.distributions.softmax import MASKED_LOGIT, Softmax

ACTION_SPACE = spaces.Box(-1, 1, (1,), np.float64)
TRUNCATION = {"terminates": False, "truncates": True}


def compute_gradient(value, module):
    """Return the gradient of the scalar ``value`` with respect to the parameters of ``module``, as a flat array."""
    return th.cat([tensor.ravel() for tensor in th.autograd.grad(value, list(module.parameters()))]).numpy()


def add_to_parameters(module, step):
    th.nn.utils.vector_to_parameters(th.tensor(get_weights(module) + step), module.parameters())


def create_mlp_model(algorithm, env, policy_kwargs=None, **kwargs):
    policy_kwargs = {"dtype": "float64", "net_arch": [4], "bias": True, **(policy_kwargs or {})}
    return algorithm("MlpPolicy", env, preset="textbook", gamma=GAMMA, seed=1, policy_kwargs=policy_kwargs, **kwargs)


class ReferenceIntentionalStep:
    """A NumPy implementation of ``step_rule="intentional"`` for one network."""

    def __init__(self):
        self.step_count = self.exp_avg_sq = self.mean_squared_norm = self.z = 0

    def compute_direction(self, g, decay, is_episode_start):
        """Update the statistics and the trace z with the gradient ``g``, and return the direction α ρ z."""
        self.step_count += 1
        self.exp_avg_sq = self.exp_avg_sq + (g**2 - self.exp_avg_sq) / self.step_count
        rho = 1 / (np.sqrt(self.exp_avg_sq) + 1e-8)
        self.z = g + (0 if is_episode_start else decay * self.z)
        self.mean_squared_norm += max(1 / self.step_count, 1 - decay) * (rho @ g**2 - self.mean_squared_norm)
        return rho * self.z / np.sqrt(self.mean_squared_norm * (rho @ self.z**2))


def test_intentional_steps_match_reference_implementation():
    env = create_three_step_env()
    rate_kwargs = dict(learning_rate=2e-4, critic_learning_rate=3e-4, discount_updates=False)
    model = create_mlp_model(ActorCritic, env, step_rule="intentional", trace_lambda=LAMBDA, **rate_kwargs)
    actor, critic = deepcopy(model.policy.actor_network), deepcopy(model.policy.critic)
    model.learn(8)
    actor_step, critic_step = ReferenceIntentionalStep(), ReferenceIntentionalStep()
    squared_td_errors, squared_score_norms = [], []
    for t, x, action, reward, next_x in iterate_transitions(env):
        value, preferences = critic(th.tensor(x[None])).sum(), actor(th.tensor(x[None]))[0]
        delta = reward + GAMMA * (t < 2) * critic(th.tensor(next_x[None])).item() - value.item()
        squared_td_errors.append(delta**2)
        squared_score_norms.append(((np.eye(2)[action] - preferences.softmax(0).detach().numpy()) ** 2).sum())
        gain = min(1, np.mean(squared_score_norms)) / (np.sqrt(np.mean(squared_td_errors)) + 1e-3)
        score = compute_gradient(preferences.log_softmax(0)[int(action)], actor)
        critic_direction = critic_step.compute_direction(compute_gradient(value, critic), GAMMA * LAMBDA, t == 0)
        add_to_parameters(critic, 0.3 * delta * critic_direction)
        add_to_parameters(actor, 0.02 * gain * delta * actor_step.compute_direction(score, GAMMA * LAMBDA, t == 0))
    np.testing.assert_allclose(get_weights(model.policy.actor_network), get_weights(actor), atol=1e-7)
    np.testing.assert_allclose(get_weights(model.policy.critic), get_weights(critic), atol=1e-7)


@pytest.mark.parametrize("scale", [0.01, 1, 5])
def test_intentional_step_reduces_error_by_fixed_fraction_at_any_input_scale(scale):
    env = ScriptedEnv(1, lambda t, a: 0.05, lambda t: [scale, -scale])
    model = create_mlp_model(ActorCritic, env, step_rule="intentional", critic_learning_rate=2e-4)
    x = th.tensor([[scale, -scale]], dtype=th.float64)
    value_before = model.policy.critic(x).item()
    value_after = model.learn(1).policy.critic(x).item()
    assert (value_after - value_before) / (0.05 - value_before) == pytest.approx(0.2, rel=0.05)


def test_gaussian_restraint_is_gradient_of_squared_bound_violation():
    rng, low, high = np.random.default_rng(0), np.array([-1.0, 0.0]), np.array([1.0, 10.0])
    y = th.tensor(rng.normal(0, 2, (9, 4)), requires_grad=True)
    noise, delta = rng.normal(size=(9, 2)), rng.normal(size=9)
    actions = y[:, :2] + y[:, 2:].exp() * th.tensor(noise)
    excess = (actions - actions.clamp(th.tensor(low), th.tensor(high)).detach()) / th.tensor((high - low) / 2)
    (-0.5 * excess**2).sum().backward()
    actual = np.zeros((9, 4))
    Gaussian(low, high, np.float64).add_restraint_gradient(
        y.detach().numpy(), actions.detach().numpy(), 0.3, delta, actual
    )
    assert actual.any(axis=0).all()
    np.testing.assert_allclose(actual, 0.3 * np.sign(delta)[:, None] * y.grad.numpy())


def test_softmax_restraint_is_gradient_of_mean_log_prob_of_unmasked_actions():
    y = th.tensor([[0.5, MASKED_LOGIT, -9.0, 1.0, 3.0]], dtype=th.float64, requires_grad=True)
    (y[0, [0, 2]].log_softmax(0).mean() + y[0, 3:].log_softmax(0).mean()).backward()
    actual = np.zeros((1, 5))
    Softmax(np.array([3, 2]), np.float64).add_restraint_gradient(
        y.detach().numpy(), np.zeros((1, 2)), 0.3, np.array([-2.0]), actual
    )
    np.testing.assert_allclose(actual, -0.3 * y.grad.numpy(), atol=1e-12)


def test_learning_rate_decay_spans_learn_calls_and_applies_only_to_actor():
    env = create_three_step_env()
    model = create_textbook_model(ActorCritic, env, settling_steps=2).learn(3).learn(3)
    theta, w = np.zeros((2, 2)), np.zeros(2)
    for step_count, (t, x, action, reward, next_x) in enumerate(iterate_transitions(env)):
        delta = reward + GAMMA * w @ next_x - w @ x
        theta = theta + ALPHA / np.sqrt(1 + step_count / 2) * delta * GAMMA**t * compute_score(theta, x, action)
        w = w + model.critic_learning_rate * delta * x
    np.testing.assert_allclose(get_weight_matrix(model.policy.actor), theta)
    np.testing.assert_allclose(get_weight_matrix(model.policy.critic)[0], w)


def test_batch_below_full_rate_steps_scales_down_update():
    unscaled_model, scaled_model = (
        create_textbook_model(
            REINFORCE, create_three_step_env(), baseline="value", batch_size=None, full_rate_steps=full_rate_steps
        ).learn(3)
        for full_rate_steps in (None, 12)
    )
    assert get_weight_matrix(unscaled_model.policy.actor).any()
    np.testing.assert_allclose(
        get_weight_matrix(scaled_model.policy.actor), np.sqrt(3 / 12) * get_weight_matrix(unscaled_model.policy.actor)
    )


def test_advantages_are_normalized_by_running_mean_magnitude():
    env = create_three_step_env()
    model = create_textbook_model(REINFORCE, env, batch_size=None, normalize_advantage=True).learn(3)
    direction = sum(
        GAMMA**t * compute_returns(env)[t] * compute_score(np.zeros((2, 2)), x, a)
        for t, x, a, _, _ in iterate_transitions(env)
    )
    np.testing.assert_allclose(
        get_weight_matrix(model.policy.actor), ALPHA * direction / np.abs(compute_returns(env)).mean()
    )


def test_horizon_baseline_accounts_for_unobserved_time_limit():
    def compute_advantages(horizon_baseline):
        env = ScriptedEnv(20, lambda t, a: 1.0, **TRUNCATION)
        model = create_textbook_model(
            REINFORCE, env, baseline="value", critic_batch_size=20, horizon_baseline=horizon_baseline
        )
        return model.learn(20 * 200).rollout_buffer.advantages, compute_returns(env)

    assert np.abs(compute_advantages(True)[0]).max() < 1e-3
    state_baseline_advantages, returns_to_go = compute_advantages(False)
    np.testing.assert_allclose(state_baseline_advantages, returns_to_go - np.mean(returns_to_go), atol=1e-3)


def test_critic_anchor_clips_bootstrap_value_to_return_bounds():
    """x grows by more than 1/γ per step, so the TD fixed point has v < 0 although every reward is positive."""

    def compute_values(anchor):
        env = ScriptedEnv(4, lambda t, a: 1.0, lambda t: [2.0**t], **TRUNCATION)
        options = dict(gamma=GAMMA, n_steps=4, gae_lambda=0, critic_anchor=anchor, policy_kwargs={"dtype": "float64"})
        model = NPG("LinearPolicy", env, preset="textbook", seed=0, **options)
        return model.learn(200).rollout_buffer.values

    assert (compute_values(False) < 0).all()
    x = 2.0 ** np.arange(4)  # The bootstrap value is clipped to 1 / (1 − γ), and Σ x δ = 0 gives the weight.
    w = (x.sum() + x[3] * GAMMA / (1 - GAMMA)) / (x @ x - GAMMA * x[:3] @ x[1:])
    np.testing.assert_allclose(compute_values(True), w * x)


@pytest.mark.parametrize("std_weight", [1, 0.25])
def test_npg_scales_log_std_gradient_by_std_weight(std_weight):
    env = ScriptedEnv(1, lambda t, a: -((a[0] - 1) ** 2), lambda t: [1.0], spaces.Box(-99, 99, (1,), np.float64))
    options = dict(n_steps=50, target_kl=1e-4, critic_ridge=0, cg_damping=0, std_weight=std_weight)
    policy_kwargs = dict(std="learned", dtype="float64")
    model = NPG("LinearPolicy", env, preset="textbook", seed=0, policy_kwargs=policy_kwargs, **options).learn(50)
    actions, advantages = np.ravel(env.action_history), np.array(env.reward_history) - np.mean(env.reward_history)
    gradient = np.array([actions @ advantages, std_weight * (actions**2 - 1) @ advantages])  # At μ = 0 and σ = 1.
    direction = gradient / [1, 2]  # F is diagonal.
    step = np.sqrt(2e-4 / (gradient @ direction)) * direction
    np.testing.assert_allclose(model.policy.actor_output(th.ones(1, 1)).detach()[0], step)


def create_replay_model(env, policy_kwargs=None, **kwargs):
    kwargs = {"buffer_size": 100, "learning_starts": 10, "batch_size": 64, "replay_share": 1, **kwargs}
    return create_mlp_model(DPG, env, policy_kwargs, critic="q", **kwargs)


@pytest.mark.parametrize("done_flags", [{}, TRUNCATION])
@pytest.mark.parametrize(("n_envs", "buffer_size"), [(1, 100), (1, 7), (2, 14)])
def test_n_step_return_stops_at_episode_end_or_newest_transition(done_flags, n_envs, buffer_size):
    """The reward is 10ᵗ and the observation is t, so each sample identifies its first and last timestep."""

    def make_env():
        return ScriptedEnv(5, lambda t, a: 10.0**t, lambda t: [t], ACTION_SPACE, **done_flags)

    model = create_replay_model(DummyVecEnv([make_env] * n_envs), n_steps=3, buffer_size=buffer_size, batch_size=200)
    batch = model.learn(12 * n_envs).collector.transition  # The newest transition has t = 1.
    sampled_intervals = set()
    for start, end, reward, continues in zip(
        batch.x[:, 0], batch.next_x[:, 0], batch.reward, batch.continues, strict=True
    ):
        start, end = int(start), int(end)
        sampled_intervals.add((start, end))
        assert reward == pytest.approx(sum(GAMMA ** (k - start) * 10.0**k for k in range(start, end)))
        assert continues == pytest.approx(0 if end == 5 and not done_flags else GAMMA ** (end - start - 1))
    assert sampled_intervals == {(0, 3), (1, 4), (2, 5), (3, 5), (4, 5), (0, 2), (1, 2)}


@pytest.mark.parametrize("n_critics", [1, 2])
def test_replay_update_matches_autograd(n_critics):
    env = ScriptedEnv(3, lambda t, a: t - a[0] ** 2, compute_observation, ACTION_SPACE, **TRUNCATION)
    rate_kwargs = dict(learning_rate=ALPHA, critic_learning_rate=0.1, restraint=0.2, tau=0.25)
    model = create_replay_model(env, {"n_critics": n_critics}, **rate_kwargs)
    model.policy.actor_network[-1].bias.data += 1.5  # Moves the action above the upper bound.
    actor, *critics = (deepcopy(network) for network in model.policy.get_networks().values())
    batch = model.learn(11).collector.transition
    x, next_x, action = (th.tensor(array) for array in (batch.x, batch.next_x, batch.action))

    def compute_q_values(critic, states, actions):
        return critic(th.cat([states, actions], 1))[:, 0]

    next_actions = actor(next_x).clamp(-1, 1)
    next_q = th.stack([compute_q_values(critic, next_x, next_actions) for critic in critics]).min(0).values
    target = (th.tensor(batch.reward) + GAMMA * next_q).detach()
    for critic in critics:
        loss = 0.5 * ((target - compute_q_values(critic, x, action)) ** 2).mean()
        add_to_parameters(critic, -0.1 * compute_gradient(loss, critic))
    y = actor(x)
    clipped_actions = y.detach().clamp(-1, 1).requires_grad_()
    action_gradient = th.autograd.grad(compute_q_values(critics[0], x, clipped_actions).sum(), clipped_actions)[0]
    step = ALPHA * compute_gradient((action_gradient.clamp(max=0) * y - 0.2 * 0.5 * (y - 1) ** 2).mean(), actor)
    add_to_parameters(actor, step)
    for actual, expected in zip(model.policy.get_networks().values(), (actor, *critics), strict=True):
        np.testing.assert_allclose(get_weights(actual), get_weights(expected), atol=1e-9)
    np.testing.assert_allclose(model.rule.actor_target.weight_offset, -0.75 * step, atol=1e-9)


def create_timestep_env():
    """Return an environment whose observation is the timestep."""
    return ScriptedEnv(1000, lambda t, a: 0.0, lambda t: [t], ACTION_SPACE)


def get_sampled_timesteps(model):
    return np.unique(model.collector.replay.sampled_obs).tolist()


@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize(("buffer_rows", "oldest_timestep"), [(100, 10), (33, 10), (25, 15)])
def test_replay_samples_only_most_recent_transitions(n_envs, buffer_rows, oldest_timestep):
    model = create_replay_model(
        DummyVecEnv([create_timestep_env] * n_envs),
        replay_share=0.75,
        buffer_size=buffer_rows * n_envs,
        batch_size=1000,
    )
    assert get_sampled_timesteps(model.learn(40 * n_envs)) == list(range(oldest_timestep, 40))


@pytest.mark.parametrize(("done_flags", "oldest_timestep"), [({}, 0), (TRUNCATION, 10)])
def test_replay_samples_all_transitions_after_first_termination(done_flags, oldest_timestep):
    model = create_replay_model(
        ScriptedEnv(40, lambda t, a: 0.0, lambda t: [t], ACTION_SPACE, **done_flags), replay_share=0.75, batch_size=1000
    )
    assert get_sampled_timesteps(model.learn(40)) == list(range(oldest_timestep, 40))


def test_new_model_samples_from_loaded_replay_buffer(tmp_path):
    create_replay_model(create_timestep_env()).learn(60).save_replay_buffer(tmp_path / "buffer")
    later_env = ScriptedEnv(1000, lambda t, a: 0.0, lambda t: [60 + t], ACTION_SPACE)
    model = create_replay_model(later_env, replay_share=0.75, batch_size=3000)
    model.load_replay_buffer(tmp_path / "buffer")
    assert get_sampled_timesteps(model.learn(30)) == list(range(90))


def test_actor_updates_once_per_policy_delay():
    model, weight_history = create_replay_model(create_three_step_env(action_space=ACTION_SPACE), policy_delay=3), []

    def record_weights(model):
        weight_history.append(get_weights(model.policy.actor_network))

    model.learn(16, [CallAtTimestep(timestep, record_weights) for timestep in range(10, 17)])
    assert np.diff(weight_history, axis=0).any(axis=1).tolist() == [False, False, True, False, False, True]


def test_target_noise_is_clipped_and_actions_stay_within_bounds():
    collector = create_replay_model(create_three_step_env(action_space=ACTION_SPACE)).collector
    actions = np.repeat([[0.0], [0.9]], 2000, axis=0)
    collector.sampler.distribution.add_smoothing_noise(actions, collector.sampler.generator, 0.2, 0.5)
    assert (actions[:2000].min(), actions[:2000].max(), actions[2000:].max()) == (-0.5, 0.5, 1)
    assert actions[:2000].std() == pytest.approx(0.2, rel=0.05)


def test_random_action_repeats_for_warm_up_hold_steps_on_average():
    env = create_three_step_env(action_space=ACTION_SPACE)
    with pytest.warns(UserWarning, match="no update"):
        create_replay_model(env, learning_starts=5000, buffer_size=6000, warm_up_hold=10).learn(4000)
    # The count is binomial with standard deviation 19, so the tolerance is over three standard deviations.
    assert np.count_nonzero(np.diff(np.ravel(env.action_history))) == pytest.approx(400, rel=0.15)


def test_model_loaded_without_buffer_refills_it_with_policy_actions_before_updating():
    model = create_replay_model(create_three_step_env(action_space=ACTION_SPACE), {"log_std_init": -20}).learn(20)
    loaded_model = save_and_load(model, env := create_three_step_env(action_space=ACTION_SPACE))
    with pytest.warns(UserWarning, match="no update"):
        loaded_model.learn(10)
    np.testing.assert_allclose(env.action_history, model.predict(np.array(env.observation_history))[0], atol=1e-6)
    assert (get_weights(loaded_model.learn(1, reset_num_timesteps=False).policy) != get_weights(model.policy)).any()
