"""Small environments, factories for every algorithm variant, and assertions that compare two training runs."""

import io
import warnings
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

from sb3_pg import DPG, NPG, REINFORCE, ActorCritic
from sb3_pg.settings.policy_arguments import parse_net_arch

ALGORITHMS = [REINFORCE, ActorCritic, DPG, NPG]
parametrize_algorithms = pytest.mark.parametrize("algorithm", ALGORITHMS)
parametrize_stochastic_algorithms = pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic, NPG])


def make_box(*shape, low=-1, high=1, dtype=np.float32):
    return spaces.Box(low, high, shape, dtype)


def make_image_space(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def is_valid_action(action, space):
    return np.shape(action) == space.shape and action.dtype == space.dtype and space.contains(np.asarray(action))


class RandomObservationEnv(gym.Env):
    """Emits random observations of any space, validates and records each action, and rewards large actions.

    An episode terminates at random or is truncated at ``max_episode_steps``. If that is None, it never ends.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, observation_space=None, action_space=None, max_episode_steps=7):
        self.observation_space = make_box(3) if observation_space is None else deepcopy(observation_space)
        self.action_space = make_box(2, low=-2, high=3) if action_space is None else deepcopy(action_space)
        self.max_episode_steps, self.action_history = max_episode_steps, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert is_valid_action(action, self.action_space), f"{action!r} is not of {self.action_space}"
        self.action_history.append(np.array(action))
        self.time += 1
        reward = float(np.tanh(np.mean(action, dtype=np.float64)) + self.np_random.normal(0, 0.1))
        terminated = self.max_episode_steps is not None and bool(self.np_random.random() < 0.1)
        return self.observation_space.sample(), reward, terminated, self.time == self.max_episode_steps, {}

    def render(self):
        return np.full((16, 16, 3), 30 * self.time, np.uint8)


class BinaryCueEnv(gym.Env):
    """A contextual bandit. The observation indicates one of two sides. The reward is 1 for that side, else 0."""

    def __init__(self, observation_space, cues, continuous):
        self.observation_space, self.cues = observation_space, cues
        self.action_space = make_box(1) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target_side = int(self.np_random.integers(2))
        return self.cues[self.target_side], {}

    def compute_reward(self, target_side, action):
        position = (np.ravel(action)[0] + 1) / 2 if isinstance(self.action_space, spaces.Box) else action
        return 1 - abs(target_side - float(position))

    def step(self, action):
        return self.cues[self.target_side], self.compute_reward(self.target_side, action), True, False, {}

    def compute_mean_reward(self, model):
        """Return the mean reward of ``model.predict``. It is 0.5 for a policy that ignores the observation."""
        return np.mean(
            [
                self.compute_reward(target_side, model.predict(self.cues[target_side])[0])
                for target_side in (0, 1)
                for _ in range(25)
            ]
        )


class SmallExtractor(BaseFeaturesExtractor):
    """Extracts features from any space. Its dropout and batch norm reveal any use of training mode."""

    def __init__(self, observation_space, features_dim=4):
        super().__init__(observation_space, features_dim)
        is_linear = nn.Linear(spaces.flatdim(observation_space), features_dim)
        self.layers = nn.Sequential(is_linear, nn.BatchNorm1d(features_dim), nn.Dropout(0.5), nn.Tanh())

    def forward(self, observations):
        components = observations.values() if isinstance(observations, dict) else [observations]
        return self.layers(th.cat([component.flatten(1) for component in components], dim=1))


class CallAtTimestep(BaseCallback):
    """Calls ``function(model)`` when ``num_timesteps`` equals ``timestep``. A result of False stops training."""

    def __init__(self, timestep, function):
        super().__init__()
        self.timestep, self.function = timestep, function

    def _on_step(self):
        return self.num_timesteps != self.timestep or self.function(self.model) is not False


def make_dummy_vec_env(n_envs=1, make_env=RandomObservationEnv, **kwargs):
    return DummyVecEnv([lambda: Monitor(make_env(**kwargs))] * n_envs)


def uses_default_replay(policy, policy_kwargs, kwargs):
    """Return whether a DPG with these arguments would use replay, with its large default ``learning_starts``."""
    is_linear = policy == "LinearPolicy" or [] in parse_net_arch(policy_kwargs.get("net_arch"))
    explicit_names = {"preset", "natural", "buffer_size", "auxiliary_learning_rate"} & set(kwargs)
    return kwargs.get("critic", "q") == "q" and not (is_linear or explicit_names)


def build_model(algorithm, env=None, policy="MlpPolicy", policy_kwargs=None, **kwargs):
    """Build a small seeded model that updates within a few steps."""
    small_architecture = {"net_arch": [5]} if policy != "LinearPolicy" else {}
    if issubclass(algorithm, NPG) or kwargs.get("critic") == "lstsq":
        kwargs = {"n_steps": 11, **kwargs}
    if algorithm is REINFORCE:
        kwargs = {"n_episodes": 2, **kwargs}
    if issubclass(algorithm, DPG) and uses_default_replay(policy, policy_kwargs or {}, kwargs):
        kwargs = {**REPLAY_KWARGS, "train_freq": 1, **kwargs}
    kwargs = {"seed": 0, "device": "cpu", **deepcopy(kwargs)}
    return algorithm(
        policy,
        RandomObservationEnv() if env is None else env,
        policy_kwargs={**small_architecture, **(policy_kwargs or {})},
        **kwargs,
    )


REPLAY_KWARGS = dict(buffer_size=60, learning_starts=10, batch_size=4, train_freq=3)
TILES_KWARGS = dict(policy="LinearPolicy", policy_kwargs=dict(features=dict(kind="tiles", n_tilings=2, n_tiles=2)))
RANDOM_FEATURES_KWARGS = dict(policy="LinearPolicy", policy_kwargs=dict(features=dict(kind="rff", n_features=6)))
LOW_LEARNING_RATES = dict(learning_rate=1e-3, critic_learning_rate=1e-3)
ADAM_KWARGS = dict(policy_kwargs=dict(optimizer_class=th.optim.Adam))
EXTRACTOR_KWARGS = dict(policy_kwargs=dict(features_extractor_class=SmallExtractor))
BEHAVIOR_KWARGS = dict(behavior_policy=dict(mean=0.5, std=3.0))
#: Maps a name to an algorithm and its arguments. Together they cover every rule and every kind of learning state.
VARIANTS = {
    "reinforce": (REINFORCE, {}),
    "reinforce-textbook": (REINFORCE, dict(policy="LinearPolicy", preset="textbook", learning_rate=1e-3)),
    "reinforce-mean": (REINFORCE, dict(baseline="mean", n_episodes=3, **TILES_KWARGS)),
    "reinforce-leave-one-out": (REINFORCE, dict(baseline="leave_one_out", n_episodes=4, reward_to_go=False)),
    "reinforce-off-policy": (REINFORCE, BEHAVIOR_KWARGS),
    "reinforce-optimizer": (REINFORCE, ADAM_KWARGS),
    "ac": (ActorCritic, dict(trace_lambda=0.8, ent_coef=0.01)),  # The default step_rule is "intentional".
    "ac-bounded": (ActorCritic, dict(step_rule="bounded", trace_lambda=0.8, ent_coef=0.01)),
    "ac-textbook": (
        ActorCritic,
        dict(policy="LinearPolicy", preset="textbook", trace_lambda=0.5, **LOW_LEARNING_RATES),
    ),
    "ac-tiles": (ActorCritic, dict(trace_lambda=0.8, step_rule="adam", **TILES_KWARGS)),
    "ac-compatible": (ActorCritic, dict(critic="compatible", **RANDOM_FEATURES_KWARGS)),
    "ac-natural": (ActorCritic, dict(natural=True, **TILES_KWARGS)),
    "ac-average-reward": (ActorCritic, dict(average_reward=True)),
    "ac-off-policy": (ActorCritic, {**BEHAVIOR_KWARGS, **TILES_KWARGS}),
    "ac-n-step": (ActorCritic, dict(n_steps=4, gae_lambda=0.9, ent_coef=0.01)),
    "ac-n-step-rmsprop": (ActorCritic, dict(n_steps=3, use_rms_prop=True, normalize_advantage=True, **TILES_KWARGS)),
    "ac-optimizer": (ActorCritic, ADAM_KWARGS),
    "ac-extractor": (ActorCritic, dict(trace_lambda=0.8, **EXTRACTOR_KWARGS)),
    "dpg-gradient": (DPG, dict(critic="gradient")),
    "dpg-textbook": (DPG, dict(policy="LinearPolicy", preset="textbook", **LOW_LEARNING_RATES)),
    "dpg-compatible": (DPG, dict(action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2)), **TILES_KWARGS)),
    "dpg-gq-natural": (DPG, dict(critic="gq", natural=True, **RANDOM_FEATURES_KWARGS)),
    "dpg-lstsq": (DPG, dict(critic="lstsq", **TILES_KWARGS)),
    "dpg-q": (DPG, dict(critic="q", buffer_size=0, action_noise=NormalActionNoise(np.zeros(2), np.full(2, 0.3)))),
    "dpg-replay": (DPG, dict(**REPLAY_KWARGS, learning_rate=1e-3, n_steps=3, policy_kwargs=dict(n_critics=2))),
    "dpg-replay-one-critic": (DPG, dict(**REPLAY_KWARGS, n_steps=1, policy_delay=2, policy_kwargs=dict(n_critics=1))),
    "dpg-replay-optimizer": (DPG, {**REPLAY_KWARGS, **ADAM_KWARGS}),
    "npg-network": (NPG, dict(critic="network", batch_size=4)),
    "npg-lstsq": (NPG, dict(critic="lstsq", **RANDOM_FEATURES_KWARGS)),
    "npg-textbook": (NPG, dict(policy="LinearPolicy", preset="textbook", discount_updates=True)),
    "npg-extractor": (NPG, dict(cg_max_steps=2, n_critic_updates=1, **EXTRACTOR_KWARGS)),
}
parametrize_variants = pytest.mark.parametrize("variant", VARIANTS)


def build_variant(variant, env=None, **kwargs):
    algorithm, variant_kwargs = VARIANTS[variant]
    return build_model(algorithm, env, **{**variant_kwargs, **kwargs})


def learn_and_check_warning(model, total_timesteps, callback=None, **kwargs):
    """Call ``learn``. Assert that it warns if the model has never updated, and not if this call updates it."""
    initial_updates = model._n_updates
    with warnings.catch_warnings(record=True) as no_update_warnings:
        warnings.filterwarnings("always", ".* has made no update")
        model.learn(total_timesteps, callback, **kwargs)
    if model._n_updates == 0:
        assert no_update_warnings
    elif model._n_updates > initial_updates:
        assert not no_update_warnings
    return model


def get_weights(module):
    """Return a copy of the module's parameters, of shape (n_parameters,)."""
    return th.nn.utils.parameters_to_vector(module.parameters()).detach().cpu().numpy().copy()


def assert_same_policy(actual, expected):
    """Assert that the two policies have bitwise equal state dicts."""
    th.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0, check_device=False)


def assert_same_run(actual, expected):
    assert_same_policy(actual.policy, expected.policy)
    for name in ("num_timesteps", "_n_updates", "_episode_num"):
        assert getattr(actual, name) == getattr(expected, name)
    np.testing.assert_array_equal(actual.env.get_attr("action_history"), expected.env.get_attr("action_history"))


def save_to_buffer(model):
    file = io.BytesIO()
    model.save(file)
    return file


def save_and_load(model, env=None, **kwargs):
    return type(model).load(save_to_buffer(model), env, **kwargs)
