"""The uses of DDPG and TD3 that SB3's documentation and the Zoo's entries show, with DPG as the class."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
import yaml
from helpers.models import get_weights
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.results_plotter import load_results
from stable_baselines3.her import GoalSelectionStrategy
from torch import nn

from sb3_pg import DPG, MlpPolicy
from sb3_pg.zoo import hyperparams_file

#: Slightly more than the default ``learning_starts``.
STEP_COUNT = 2060


def test_noisy_pendulum_model_is_saved_loaded_and_run(tmp_path, capsys):
    """The example of the DDPG page and of the TD3 page."""
    noise = NormalActionNoise(np.zeros(1), np.full(1, 0.1))
    model = DPG("MlpPolicy", gym.make("Pendulum-v1", render_mode="rgb_array"), action_noise=noise, verbose=1)
    model.learn(total_timesteps=STEP_COUNT, log_interval=10).save(tmp_path / "model")
    loaded, vec_env = DPG.load(tmp_path / "model"), model.get_env()
    obs = vec_env.reset()
    np.testing.assert_array_equal(loaded.predict(obs, deterministic=True)[0], model.predict(obs, deterministic=True)[0])
    assert vec_env.step(loaded.predict(obs)[0])[0].shape == (1, 3) and "n_updates" in capsys.readouterr().out


def test_callback_saves_best_model_from_monitor_file(tmp_path):
    class BestModelSaver(BaseCallback):
        best_return = -np.inf

        def _on_step(self):
            if self.n_calls % 1030 == 0 and (mean_return := load_results(tmp_path).r.mean()) > self.best_return:
                self.best_return, self.best_timestep = mean_return, self.num_timesteps
                self.model.save(tmp_path / "best")
            return True

    with Monitor(gym.make("Pendulum-v1"), str(tmp_path)) as env:
        model = DPG("MlpPolicy", env, action_noise=NormalActionNoise(np.zeros(1), np.full(1, 0.1)), verbose=0)
        model.learn(total_timesteps=STEP_COUNT, callback=(saver := BestModelSaver()))
    assert DPG.load(tmp_path / "best").num_timesteps == saver.best_timestep and len(load_results(tmp_path)) == 10


def test_bit_flipping_model_with_her_is_saved_and_loaded_with_env(tmp_path):
    """The example stops before the default ``learning_starts``, so it warns."""
    env = BitFlippingEnv(n_bits=15, continuous=True, max_steps=15)
    her_kwargs = dict(n_sampled_goal=4, goal_selection_strategy=GoalSelectionStrategy.FUTURE)
    model = DPG("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs=her_kwargs)
    with pytest.warns(UserWarning, match="no update.*learning_starts=2,000"):
        model.learn(1000).save(tmp_path / "model")
    loaded = DPG.load(tmp_path / "model", env=env, buffer_size=100)
    assert env.action_space.contains(loaded.predict(env.reset()[0], deterministic=True)[0])
    assert loaded.replay_buffer.goal_selection_strategy is GoalSelectionStrategy.FUTURE


def test_her_accepts_hyperparameters_of_parking_example():
    kwargs = dict(learning_rate=1e-3, gamma=0.95, batch_size=256, policy_kwargs=dict(net_arch=[256, 256, 256]))
    model = DPG("MultiInputPolicy", "sb3_pg/Reach-v0", replay_buffer_class=HerReplayBuffer, buffer_size=3000, **kwargs)
    assert model.learn(STEP_COUNT)._n_updates == 32


@pytest.mark.parametrize(("gradient_steps", "updates_per_step"), [(2, 2), (-1, 4)])
def test_gradient_steps_apply_to_each_vector_step(gradient_steps, updates_per_step):
    model = DPG("MlpPolicy", make_vec_env("Pendulum-v1", n_envs=4), train_freq=1, gradient_steps=gradient_steps)
    assert model.learn(STEP_COUNT)._n_updates == updates_per_step * (STEP_COUNT - 2000) // 4


def test_actor_and_critic_have_separate_architectures():
    policy = DPG("MlpPolicy", "Pendulum-v1", policy_kwargs=dict(net_arch=dict(pi=[64, 64], qf=[400, 300]))).policy
    for network, widths in ((policy.actor_network, [64, 64, 1]), (policy.critic, [400, 300, 1])):
        assert [layer.out_features for layer in network.modules() if isinstance(layer, nn.Linear)] == widths


def test_buffer_and_policy_are_saved_separately(tmp_path):
    model = DPG("MlpPolicy", "Pendulum-v1", learning_rate=1e-3).learn(STEP_COUNT)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model.policy.save(tmp_path / "policy")
    loaded = DPG.load(tmp_path / "model")
    assert loaded.replay_buffer.size() == 0
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert loaded.replay_buffer.size() == STEP_COUNT
    policy = MlpPolicy.load(tmp_path / "policy")
    np.testing.assert_array_equal(get_weights(policy), get_weights(model.policy))
    assert evaluate_policy(policy, model.get_env(), n_eval_episodes=1, deterministic=True)[0] < 0


def test_policy_call_returns_only_scaled_actions():
    model, obs = DPG("MlpPolicy", "Pendulum-v1"), np.float32([[1, 0, 0.5]])
    actions = model.policy.unscale_action(model.policy(th.as_tensor(obs), deterministic=True).detach().numpy())
    np.testing.assert_allclose(actions, model.predict(obs, deterministic=True)[0], atol=1e-6)


@pytest.mark.parametrize("algo", ["ddpg", "td3"])
def test_every_zoo_entry_constructs_model(algo):
    zoo_keys = {"n_timesteps", "noise_type", "noise_std", "env_wrapper", "normalize", "n_envs"}
    entries = yaml.safe_load(hyperparams_file(algo).read_bytes()).values()
    for entry in {str(entry): entry for entry in entries}.values():
        kwargs = {key: value for key, value in entry.items() if key not in zoo_keys}
        model = DPG(env="Pendulum-v1", **kwargs | {"policy_kwargs": eval(kwargs.get("policy_kwargs", "{}"))})
        assert model.replay_buffer.buffer_size == entry.get("buffer_size", 1_000_000)
