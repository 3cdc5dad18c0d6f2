"""Compares each published update with a NumPy reference implementation on the transitions of the same run."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers.scripted_env import ScriptedEnv, get_weight_matrix
from scipy.special import softmax
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_pg import DPG, NPG, REINFORCE, ActorCritic

GAMMA, ALPHA, BETA, LAMBDA = 0.9, 0.05, 0.1, 0.6


def create_textbook_model(algorithm, env, policy_kwargs=None, **kwargs):
    """Return a float64 linear model with the textbook preset, and ALPHA and BETA as the rates that its variant uses."""
    defaults = {"gamma": GAMMA, "preset": "textbook", "seed": 1}
    if algorithm is not NPG:
        defaults["learning_rate"] = ALPHA
    if algorithm in (ActorCritic, DPG) or kwargs.get("baseline") == "value":
        defaults["critic_learning_rate"] = BETA
    policy_kwargs = {"dtype": "float64", **(policy_kwargs or {})}
    return algorithm("LinearPolicy", env, policy_kwargs=policy_kwargs, **{**defaults, **kwargs})


def compute_observation(t):
    return [1.0, 0.5 * t - 0.25]


def create_three_step_env(**kwargs):
    return ScriptedEnv(3, lambda t, a: [1.0, -2.0, 4.0][t] + float(np.sum(a)), compute_observation, **kwargs)


def compute_score(theta, x, action):
    """Return ∇ ln π(action | x) of a linear softmax policy, with the shape of ``theta``."""
    return np.outer(np.eye(2)[action] - softmax(theta @ x), x)


def iterate_transitions(env):
    """Yield (t, x, action, reward, next_x) for each recorded step. ``next_x`` is zero after termination."""
    for i, (x, action, reward) in enumerate(
        zip(env.observation_history, env.action_history, env.reward_history, strict=True)
    ):
        t = i % env.episode_length
        yield (
            t,
            x,
            action,
            reward,
            np.array(env.observation_fn(t + 1)) * (t + 1 < env.episode_length or not env.terminates),
        )


def compute_returns(env):
    """Return the discounted return from each timestep of the first episode."""
    return [
        sum(GAMMA ** (k - t) * env.reward_history[k] for k in range(t, env.episode_length))
        for t in range(env.episode_length)
    ]


@pytest.mark.parametrize("baseline", ["none", "value"])
def test_reinforce_update_matches_textbook_at_each_timestep(baseline):
    env = create_three_step_env()
    model = create_textbook_model(REINFORCE, env, baseline=baseline).learn(3)
    theta, w = np.zeros((2, 2)), np.zeros(2)
    for t, x, action, _, _ in iterate_transitions(env):
        delta = compute_returns(env)[t] - w @ x
        w += BETA * delta * x * (baseline == "value")
        theta += ALPHA * GAMMA**t * delta * compute_score(theta, x, action)
    np.testing.assert_allclose(get_weight_matrix(model.policy.actor), theta)
    np.testing.assert_allclose(get_weight_matrix(model.policy.critic)[0], w)


@pytest.mark.parametrize("action_dim", [1, 3])
@pytest.mark.parametrize("reward_to_go", [True, False])
def test_gaussian_reinforce_update_when_batch_size_equals_action_dim(action_dim, reward_to_go):
    env = create_three_step_env(action_space=spaces.Box(-99, 99, (action_dim,), np.float64))
    model = create_textbook_model(
        REINFORCE, env, {"log_std_init": np.log(2)}, batch_size=None, reward_to_go=reward_to_go
    ).learn(3)
    score_weights = [GAMMA**t * compute_returns(env)[t] if reward_to_go else compute_returns(env)[0] for t in range(3)]
    gradient = sum(score_weights[t] * np.outer(action / 2**2, x) for t, x, action, _, _ in iterate_transitions(env))
    np.testing.assert_allclose(get_weight_matrix(model.policy.actor), ALPHA * gradient, rtol=1e-6)


@pytest.mark.parametrize("trace_lambda, critic_lambda", [(0, "auto"), (LAMBDA, "auto"), (0, 0.3), (LAMBDA, 0)])
@pytest.mark.parametrize("done_flags", [{}, {"terminates": False, "truncates": True}, {"truncates": True}])
def test_actor_critic_update_matches_equations(trace_lambda, critic_lambda, done_flags):
    env = create_three_step_env(**done_flags)
    model = create_textbook_model(ActorCritic, env, trace_lambda=trace_lambda, critic_trace_lambda=critic_lambda)
    model.learn(8)
    critic_lambda = trace_lambda if critic_lambda == "auto" else critic_lambda
    theta, w, z_theta, z_w = np.zeros((2, 2)), np.zeros(2), 0, 0
    for t, x, action, reward, next_x in iterate_transitions(env):
        delta, discount = reward + GAMMA * w @ next_x - w @ x, GAMMA * (t > 0)
        z_w = discount * critic_lambda * z_w + x
        z_theta = discount * trace_lambda * z_theta + GAMMA**t * compute_score(theta, x, action)
        w, theta = w + BETA * delta * z_w, theta + ALPHA * delta * z_theta
    np.testing.assert_allclose(get_weight_matrix(model.policy.actor), theta)
    np.testing.assert_allclose(get_weight_matrix(model.policy.critic)[0], w)


def test_average_reward_update_matches_equations():
    env = ScriptedEnv(99, lambda t, a: t % 3 + float(a), compute_observation)
    model = create_textbook_model(
        ActorCritic, env, trace_lambda=LAMBDA, average_reward=True, reward_learning_rate=0.2
    ).learn(6)
    theta, w, z_theta, z_w, average_reward = np.zeros((2, 2)), np.zeros(2), 0, 0, 0
    for _, x, action, reward, next_x in iterate_transitions(env):
        delta = reward - average_reward + w @ next_x - w @ x
        z_w, z_theta = LAMBDA * z_w + x, LAMBDA * z_theta + compute_score(theta, x, action)
        w, theta, average_reward = w + BETA * delta * z_w, theta + ALPHA * delta * z_theta, average_reward + 0.2 * delta
    np.testing.assert_allclose(get_weight_matrix(model.policy.actor), theta)


@pytest.mark.parametrize("natural", [False, True])
def test_compatible_actor_critic_update_matches_equations(natural):
    env = create_three_step_env()
    model = create_textbook_model(ActorCritic, env, critic="compatible", natural=natural).learn(8)
    theta, w, v = np.zeros((2, 2)), np.zeros((2, 2)), np.zeros(2)
    for t, x, action, reward, next_x in iterate_transitions(env):
        delta, score = reward + GAMMA * v @ next_x - v @ x, compute_score(theta, x, action)
        advantage = (w * score).sum()
        theta = theta + ALPHA * (w if natural else GAMMA**t * advantage * score)
        w, v = w + BETA * GAMMA**t * (delta - advantage) * score, v + BETA * delta * x
    np.testing.assert_allclose(get_weight_matrix(model.policy.actor), theta)


def test_off_pac_update_matches_equations():
    env, b = create_three_step_env(), [0.3, 0.7]
    model = create_textbook_model(
        ActorCritic, env, behavior_policy=b, trace_lambda=LAMBDA, auxiliary_learning_rate=0.2
    ).learn(8)
    theta, w, u, e, z = np.zeros((2, 2)), np.zeros(2), np.zeros(2), 0, 0
    for t, x, action, reward, next_x in iterate_transitions(env):
        rho, decay = softmax(theta @ x)[action] / b[action], GAMMA * LAMBDA * (t > 0)
        delta = reward + GAMMA * w @ next_x - w @ x
        e, z = rho * (x + decay * e), rho * (compute_score(theta, x, action) + decay * z)
        w = w + BETA * (delta * e - GAMMA * (1 - LAMBDA) * (u @ e) * next_x)
        u, theta = u + 0.2 * (delta * e - (u @ x) * x), theta + ALPHA * delta * z
    np.testing.assert_allclose(get_weight_matrix(model.policy.actor), theta)
    np.testing.assert_allclose(get_weight_matrix(model.policy.critic)[0], w)


@pytest.mark.parametrize("critic", ["compatible", "gq"])
@pytest.mark.parametrize("natural", [False, True])
def test_copdac_update_matches_equations(critic, natural):
    env = create_three_step_env(action_space=spaces.Box(-99, 99, (2,), np.float64))
    model = create_textbook_model(DPG, env, critic=critic, natural=natural).learn(8)
    (theta, w, u_phi), (v, u_x) = np.zeros((3, 2, 2)), np.zeros((2, 2))
    for _, x, action, reward, next_x in iterate_transitions(env):
        phi = np.outer(action - theta @ x, x)
        delta = reward + GAMMA * v @ next_x - (w * phi).sum() - v @ x
        c = ((u_phi * phi).sum() + u_x @ x) * (critic == "gq")
        theta = theta + ALPHA * (w if natural else np.outer(w @ x, x))
        w, v = w + BETA * delta * phi, v + BETA * (delta * x - GAMMA * c * next_x)
        u_phi, u_x = u_phi + BETA * (delta - c) * phi, u_x + BETA * (delta - c) * x
    np.testing.assert_allclose(get_weight_matrix(model.policy.actor), theta)
    np.testing.assert_allclose(get_weight_matrix(model.policy.critic)[0], v)


def test_npg_step_is_natural_gradient_scaled_to_target_kl():
    env = create_three_step_env(action_space=spaces.Box(-99, 99, (1,), np.float64))
    model = create_textbook_model(
        NPG, env, n_steps=30, target_kl=0.001, gae_lambda=1, critic_ridge=0, cg_damping=0
    ).learn(30)
    x, actions = np.array(env.observation_history), np.ravel(env.action_history)
    returns_to_go = np.array(
        [sum(GAMMA ** (k - i) * env.reward_history[k] for k in range(i, i + 3 - i % 3)) for i in range(30)]
    )
    advantages = returns_to_go - x @ np.linalg.lstsq(x, returns_to_go)[0]  # LSTD(1) is regression on the returns.
    gradient, fisher = x.T @ (actions * advantages) / 30, x.T @ x / 30
    direction = np.linalg.solve(fisher, gradient)
    np.testing.assert_allclose(
        get_weight_matrix(model.policy.actor)[0], np.sqrt(0.002 / (gradient @ direction)) * direction
    )


def test_score_uses_unclipped_action_and_env_receives_clipped_action():
    narrow_env, wide_env = (
        ScriptedEnv(20, lambda t, a: 1.0, action_space=spaces.Box(-bound, bound, (1,))) for bound in (0.1, 99)
    )
    weights = [
        get_weight_matrix(create_textbook_model(REINFORCE, env, batch_size=None).learn(20).policy.actor)
        for env in (narrow_env, wide_env)
    ]
    np.testing.assert_allclose(narrow_env.action_history, np.clip(wide_env.action_history, -0.1, 0.1))
    assert np.abs(wide_env.action_history).max() > 1
    np.testing.assert_array_equal(*weights)


def test_returns_are_computed_per_episode_within_batch():
    rewards = iter([0, 0, 0, 100])
    model = create_textbook_model(REINFORCE, ScriptedEnv(2, lambda t, a: next(rewards)), n_episodes=2).learn(4)
    assert model.rollout_buffer.returns.tolist() == [0, 0, 90, 100]


def test_traces_cover_visited_states_and_reset_only_for_done_envs():
    def create_chain_factory(episode_length):
        return lambda: ScriptedEnv(episode_length, lambda t, a: float(t == episode_length - 1), lambda t: np.eye(8)[t])

    model = create_textbook_model(
        ActorCritic, DummyVecEnv([create_chain_factory(5), create_chain_factory(7)]), trace_lambda=1
    ).learn(10)
    np.testing.assert_allclose(
        get_weight_matrix(model.policy.critic)[0], [*(BETA / 2 * GAMMA ** np.arange(4, -1, -1)), 0, 0, 0]
    )
    assert (get_weight_matrix(model.policy.actor)[:, :5] != 0).all()
    for traces in (model.rule.z_w.buffer.dense(), model.rule.z.buffer.dense()):
        assert not traces[0].any() and traces[1].any()
