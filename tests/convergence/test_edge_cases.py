"""Edge cases that are known sources of bugs in policy-gradient implementations."""

import itertools
from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers.scripted_env import ScriptedEnv, get_weight_matrix
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_pg import DPG, NPG, REINFORCE, ActorCritic
from sb3_pg.collection import episode_collector

ACTION_SPACE = spaces.Box(-1, 1, (1,))
BOX_VARIANTS = {
    "reinforce": (REINFORCE, {}),
    "ac": (ActorCritic, {}),
    "natural ac": (ActorCritic, {"natural": True}),
    "npg": (NPG, {"n_steps": 20}),
    "npg, network": (NPG, {"n_steps": 20, "critic": "network"}),
    **{f"dpg, {critic}": (DPG, {"critic": critic}) for critic in ("compatible", "gq", "gradient")},
    "dpg, q": (DPG, {"critic": "q", "buffer_size": 0}),
    "dpg, lstsq": (DPG, {"critic": "lstsq", "n_steps": 20}),
    "dpg, replay": (DPG, {"buffer_size": 500, "batch_size": 8, "learning_starts": 10}),
}
parametrize_box_variants = pytest.mark.parametrize(("algorithm", "kwargs"), BOX_VARIANTS.values(), ids=BOX_VARIANTS)


def has_finite_weights(model):
    return all(th.isfinite(tensor).all() for tensor in model.policy.state_dict().values())


class RecordingWriter(KVWriter):
    def __init__(self, model):
        self.rows = []
        model.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        self.rows.append(dict(key_values))


@pytest.mark.parametrize(("algorithm", "kwargs"), [(REINFORCE, {}), (ActorCritic, {}), (NPG, {"n_steps": 40})])
@pytest.mark.parametrize("gamma", [0.99, 0])
def test_action_rewarded_only_on_last_step_is_learned(algorithm, kwargs, gamma):
    env = ScriptedEnv(2, lambda t, a: float(t == 1 and a == 1), lambda t: np.eye(2)[t % 2])
    model = algorithm("LinearPolicy", env, gamma=gamma, seed=0, **kwargs).learn(1000)
    assert np.mean(env.action_history[-99::2]) > 0.85
    assert model.predict(np.eye(2)[1], deterministic=True)[0] == 1


@pytest.mark.parametrize("name", ["ac", "npg", "npg, network", "dpg, compatible", "dpg, gq", "dpg, lstsq", "dpg, q"])
@pytest.mark.parametrize(("terminates", "expected_value"), [(False, 10), (True, 1)], ids=["time limit", "both flags"])
def test_critic_bootstraps_on_truncation_unless_terminated(name, terminates, expected_value):
    algorithm, kwargs = BOX_VARIANTS[name]
    env = ScriptedEnv(
        1 if terminates else 5, lambda t, a: 1.0, action_space=ACTION_SPACE, terminates=terminates, truncates=True
    )
    model = algorithm("LinearPolicy", env, gamma=0.9, seed=0, **kwargs).learn(600 if terminates else 4000)
    assert model.policy.predict_values(th.ones(1, 1)).item() == pytest.approx(expected_value, rel=0.1)


class TwoLengthEnv(gym.Env):
    """The first action selects an episode of 2 steps with return 1, or one of 50 steps with return 3."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.remaining_steps = None
        return np.ones(1, np.float32), {}

    def step(self, action):
        is_first_step = self.remaining_steps is None
        self.remaining_steps = (49 if action else 1) if is_first_step else self.remaining_steps - 1
        return np.zeros(1, np.float32), is_first_step * (3.0 if action else 1.0), self.remaining_steps == 0, False, {}


def test_parallel_envs_do_not_bias_gradient_toward_short_episodes():
    kwargs = {"preset": "textbook", "batch_size": None, "n_episodes": 8, "policy_kwargs": {"dtype": "float64"}}
    model = REINFORCE("LinearPolicy", DummyVecEnv([TwoLengthEnv] * 8), 1e-9, seed=0, **kwargs).learn(30_000)
    # J = 1 + 2p, so ∂J/∂θ₁ = 2p(1 − p) = ½. One episode's estimate is −½ or 1½, with standard deviation 1.
    estimate = get_weight_matrix(model.policy.actor)[1, 0] / 1e-9 / model._n_updates
    assert estimate == pytest.approx(0.5, abs=4 / np.sqrt(8 * model._n_updates))


@pytest.mark.parametrize("baseline", ["none", "mean", "value"])
def test_bandit_is_learned_with_one_episode_per_update(baseline):
    env = ScriptedEnv(1, lambda t, a: float(a))
    REINFORCE("LinearPolicy", env, baseline=baseline, n_episodes=1, full_rate_steps=None, seed=0).learn(400)
    assert np.mean(env.action_history[-100:]) > 0.9


def test_leave_one_out_with_one_episode_per_update_raises():
    with pytest.raises(ValueError, match="n_episodes of at least 2"):
        REINFORCE("LinearPolicy", "CartPole-v1", baseline="leave_one_out", n_episodes=1)


@parametrize_box_variants
@pytest.mark.parametrize("policy", ["LinearPolicy", "MlpPolicy"])
@pytest.mark.parametrize("reward", [0.0, 1.0])
def test_degenerate_episodes_leave_the_weights_finite(algorithm, kwargs, policy, reward):
    model = algorithm(policy, ScriptedEnv(1, lambda t, a: reward, action_space=ACTION_SPACE), seed=0, **kwargs)
    is_batched = kwargs.get("n_steps") or kwargs.get("buffer_size")
    with pytest.warns(UserWarning, match="no update") if is_batched else nullcontext():
        assert has_finite_weights(model.learn(1))
    assert has_finite_weights(model.learn(60))


@pytest.mark.parametrize("damping", [0, 0.01])
@pytest.mark.parametrize("initial_logit", [0, 60], ids=["uniform", "nearly deterministic"])
@pytest.mark.parametrize("reward", [0, 1])
def test_singular_natural_step_is_finite_or_skipped_and_logged(damping, initial_logit, reward):
    env = ScriptedEnv(2, lambda t, a: reward * float(a), lambda t: [1, t, t, 0])
    kwargs = {"policy_kwargs": {"initial_weights": [[initial_logit, 0, 0, 0], [0, 0, 0, 0]]}, "preset": "textbook"}
    model = NPG("LinearPolicy", env, n_steps=20, cg_damping=damping, critic_ridge=0, seed=0, **kwargs)
    writer, initial_weights = RecordingWriter(model), get_weight_matrix(model.policy.actor)
    model.learn(40)
    is_updated = not np.array_equal(initial_weights, get_weight_matrix(model.policy.actor))
    assert has_finite_weights(model) and is_updated == (reward and not initial_logit)
    assert writer.rows[-1]["train/skipped_updates"] == (0 if is_updated else 2)


@parametrize_box_variants
@pytest.mark.parametrize("quantity", ["reward", "observation"])
def test_non_finite_input_raises_with_quantity_and_timestep(algorithm, kwargs, quantity):
    step_counter = itertools.count(1)
    env = ScriptedEnv(
        4, lambda t, a: np.nan if next(step_counter) == 30 and quantity == "reward" else 1.0, action_space=ACTION_SPACE
    )
    env.observation_fn = lambda t: [np.inf if len(env.reward_history) == 30 and quantity == "observation" else t]
    model = algorithm("MlpPolicy", env, seed=0, **kwargs)
    with pytest.raises(ValueError, match=f"step 30: .* {quantity} that is not finite"):
        model.learn(100)
    env.reward_history.append(0)
    assert has_finite_weights(model) and has_finite_weights(model.learn(40, reset_num_timesteps=False))


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic, DPG])
def test_divergence_raises_and_leaves_weights_finite(algorithm):
    env = ScriptedEnv(10, lambda t, a: -(float(a[0]) ** 2), lambda t: [1.5**t], spaces.Box(-1e30, 1e30, (1,)))
    critic_kwargs = {} if algorithm is REINFORCE else {"critic_learning_rate": 10}
    model = algorithm("LinearPolicy", env, 10, preset="textbook", seed=0, **critic_kwargs)
    with pytest.raises(ValueError, match=r"stopped at step \d+: .*not finite"):
        model.learn(10_000)
    assert has_finite_weights(model)


def test_reinforce_warns_then_raises_in_non_terminating_env(monkeypatch):
    model = REINFORCE("LinearPolicy", ScriptedEnv(-1, lambda t, a: 1.0))
    with pytest.warns(UserWarning, match="no update.*TimeLimit"):
        assert model.learn(1000).num_timesteps == 1000
    monkeypatch.setattr(episode_collector, "MAX_EPISODE_STEPS", 1500)
    with pytest.raises(ValueError, match="limit of 1,500 steps"):
        model.learn(1000, reset_num_timesteps=False)


def test_actor_critic_learns_and_logs_in_non_terminating_env():
    model = ActorCritic("LinearPolicy", ScriptedEnv(-1, lambda t, a: float(a)), seed=0)
    writer = RecordingWriter(model)
    model.learn(30_000, log_interval=10)
    assert len(writer.rows) == 3 and writer.rows[-1]["rollout/reward_per_step"] > 0.9


@parametrize_box_variants
def test_training_metrics_are_logged_and_finite(algorithm, kwargs):
    model = algorithm("LinearPolicy", "Pendulum-v1", seed=0, **kwargs)
    writer = RecordingWriter(model)
    model.learn(400)
    metric_names = ["explained_variance", "actor_step", "std"]
    metric_names += ["entropy"] * (algorithm is not DPG) + ["td_error"] * (algorithm is not REINFORCE)
    assert all(np.isfinite(writer.rows[-1][f"train/{name}"]) for name in metric_names)


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic])
@pytest.mark.parametrize(
    ("behavior", "message"),
    [([0.5, 0.6], "sum to 1"), ([1.5, -0.5], "sum to 1"), ([np.nan, 1], "sum to 1"), ([1, 0], "does not cover")],
)
def test_invalid_behavior_policy_raises(algorithm, behavior, message):
    with pytest.raises(ValueError, match=message):
        algorithm("LinearPolicy", "CartPole-v1", behavior_policy=behavior)
    with pytest.raises(ValueError, match=message):
        algorithm("LinearPolicy", "CartPole-v1", behavior_policy=lambda observation: behavior).learn(10)


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic])
def test_effective_sample_size_is_logged(algorithm):
    env = ScriptedEnv(1, lambda t, a: 0.0)
    model = algorithm("LinearPolicy", env, behavior_policy=[0.2, 0.8], ent_coef=0, seed=0)
    writer = RecordingWriter(model)
    model.learn(1000)
    # E[ρ] = 1 and E[ρ²] = 0.5²/0.2 + 0.5²/0.8.
    assert writer.rows[-1]["train/effective_sample_size"] == pytest.approx(1 / 1.5625, abs=0.06)


@pytest.mark.parametrize(
    ("algorithm", "kwargs", "message"),
    [
        (ActorCritic, {"critic": "td", "natural": True}, "needs critic='compatible'"),
        (ActorCritic, {"critic": "td", "behavior_policy": (0, 1)}, "needs critic='gtd'"),
        (ActorCritic, {"critic": "gtd", "average_reward": True}, "discounted method"),
        (ActorCritic, {"average_reward": True, "discount_updates": True}, "no γᵗ"),
        (DPG, {"critic": "gradient", "natural": True}, "natural=True needs"),
        (DPG, {"critic": "gq", "policy_kwargs": {"net_arch": {"vf": [8]}}}, "linear in its features"),
        (NPG, {"critic": "td"}, "critic must be one of"),
    ],
)
def test_invalid_option_combination_raises_with_reason(algorithm, kwargs, message):
    with pytest.raises(ValueError, match=message):
        algorithm("LinearPolicy", "Pendulum-v1", **kwargs)


@pytest.mark.parametrize(
    ("algorithm", "kwargs"), [(REINFORCE, {}), (ActorCritic, {}), (DPG, {}), (NPG, {"n_steps": 20})]
)
@pytest.mark.parametrize("policy", ["LinearPolicy", "MlpPolicy"])
def test_defaults_are_invariant_to_units(algorithm, kwargs, policy):
    if algorithm is DPG and policy == "MlpPolicy":  # This variant uses a replay buffer.
        kwargs = {"learning_starts": 60}

    def collect_actions(observation_scale, observation_offset, reward_scale, low, high):
        def compute_reward(t, action):
            return -reward_scale * ((float(action[0]) - low) / (high - low) - 0.2 * t) ** 2

        env = ScriptedEnv(
            4,
            compute_reward,
            lambda t: [observation_scale * (t + observation_offset)],
            spaces.Box(low, high, (1,), np.float64),
        )
        algorithm(policy, env, seed=0, policy_kwargs={"dtype": "float64"}, **kwargs).learn(100)
        return (np.ravel(env.action_history) - low) / (high - low)

    # An MLP collects its first batch from unnormalized observations, because no statistics exist yet.
    is_observation_invariant = policy == "LinearPolicy" or algorithm in (ActorCritic, DPG)
    for observation_scale, observation_offset, reward_scale in [(1024, 50, 1 / 1024), (1 / 1024, 0, 1024)]:
        rescaled_actions = collect_actions(
            *((observation_scale, observation_offset) if is_observation_invariant else (1, 0)), reward_scale, 0, 100
        )
        np.testing.assert_allclose(rescaled_actions, collect_actions(1, 0, 1, -1, 1), atol=1e-3)


@pytest.mark.parametrize(
    ("algorithm", "kwargs"),
    [(ActorCritic, {"learning_rate": 0}), (REINFORCE, {"learning_rate": 0}), (NPG, {"target_kl": 0, "n_steps": 500})],
)
@pytest.mark.parametrize("policy", ["LinearPolicy", "MlpPolicy"])
def test_pretrained_actions_are_unchanged_by_statistics_updates(algorithm, kwargs, policy):
    model = algorithm(policy, "CartPole-v1", seed=0, **kwargs)
    with th.no_grad():
        model.policy.actor[-1].weight.normal_()
    observations = np.random.default_rng(0).normal(size=(50, 4))
    initial_actions = model.predict(observations, deterministic=True)[0]
    np.testing.assert_array_equal(model.learn(1100).predict(observations, deterministic=True)[0], initial_actions)


def test_replaced_lr_schedule_applies_to_critic_with_shared_rate():
    model = NPG("MlpPolicy", "CartPole-v1", n_steps=20, seed=0)
    model.lr_schedule, initial_weights = (lambda progress_remaining: 0.0), get_weight_matrix(model.policy.critic)
    np.testing.assert_array_equal(get_weight_matrix(model.learn(40).policy.critic), initial_weights)


class SingleRewardStateEnv(gym.Env):
    """A contextual bandit with ten equally likely states. Action 1 has reward 1 in state 0 and −1 in the others."""

    observation_space, action_space = spaces.Discrete(10), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(10))
        return self.state, {}

    def step(self, action):
        return self.state, float(action) * (-1 if self.state else 1), True, False, {}


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic, NPG])
def test_default_policy_does_not_generalize_across_discrete_states(algorithm):
    model = algorithm(
        "MlpPolicy", SingleRewardStateEnv(), seed=0, **({"n_steps": 100} if algorithm is NPG else {})
    ).learn(1000)
    assert model.predict(np.arange(10), deterministic=True)[0].tolist() == [1] + 9 * [0]
    assert sum(parameter.numel() for parameter in model.policy.actor.parameters()) == 10 * 2
    assert algorithm("MlpPolicy", SingleRewardStateEnv(), policy_kwargs=dict(net_arch=[4])).policy.net_arch["pi"] == [4]


def test_npg_warns_when_learning_rate_has_no_effect():
    with pytest.warns(UserWarning, match="target_kl"):
        NPG("LinearPolicy", SingleRewardStateEnv(), learning_rate=0.1)
