"""The uses of A2C in SB3's documentation, with ActorCritic in its place, and SB3's conventions for callbacks."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from helpers.models import (
    CallAtTimestep,
    RandomObservationEnv,
    assert_same_policy,
    build_model,
    get_weights,
    make_image_space,
    parametrize_algorithms,
    save_and_load,
    save_to_buffer,
)
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_pg import ActorCritic as A2C


def test_quickstart_trains_saves_and_plays(tmp_path):
    A2C("MlpPolicy", make_vec_env("CartPole-v1", n_envs=4)).learn(total_timesteps=200).save(tmp_path / "model")
    model = A2C.load(tmp_path / "model", env=gym.make("CartPole-v1"))
    env = model.get_env()
    observation = env.reset()
    for _ in range(30):
        observation, reward, _, _ = env.step(model.predict(observation, deterministic=True)[0])
        assert reward == 1


def test_atari_recipe_uses_tensorflow_like_rmsprop():
    env = VecFrameStack(make_vec_env(lambda: RandomObservationEnv(make_image_space(36, 36, 1)), n_envs=2), n_stack=4)
    policy_kwargs = dict(optimizer_class=RMSpropTFLike, optimizer_kwargs=dict(eps=1e-5))
    model = A2C("CnnPolicy", env, vf_coef=0.25, ent_coef=0.01, policy_kwargs=policy_kwargs).learn(20)
    assert isinstance(model.policy.optimizer, RMSpropTFLike) and model._n_updates == 2


def test_every_argument_of_a2c_is_accepted():
    arguments = dict(learning_rate=7e-4, n_steps=8, gamma=0.9, gae_lambda=0.9, ent_coef=0.0, vf_coef=0.4)
    arguments |= dict(max_grad_norm=0.5, rms_prop_eps=1e-5, use_rms_prop=True, use_sde=False, sde_sample_freq=-1)
    arguments |= dict(rollout_buffer_class=RolloutBuffer, rollout_buffer_kwargs={}, normalize_advantage=False)
    env = VecNormalize(make_vec_env("Pendulum-v1", n_envs=2))
    model = A2C("MlpPolicy", env, policy_kwargs=dict(log_std_init=-2, ortho_init=False), **arguments).learn(64)
    assert (model.step_rule, model._n_updates) == ("rmsprop", 4)


@pytest.mark.parametrize("ortho_init", [True, False])
def test_ortho_init_selects_the_initialization(ortho_init):
    weight = A2C("MlpPolicy", "CartPole-v1", policy_kwargs=dict(ortho_init=ortho_init)).policy.actor[0].weight.detach()
    assert np.allclose(weight.T @ weight, np.eye(4), atol=1e-5) == ortho_init


def test_evolution_strategy_can_perturb_the_parameters():
    model = A2C("MlpPolicy", "CartPole-v1", ent_coef=0.1, policy_kwargs={"net_arch": [32]}, learning_rate=0.05, seed=0)
    initial_weights = get_weights(model.learn(50).policy.actor)
    # The example selects A2C's actor by the names "policy" and "action". Here its keys start with "actor".
    parameters = {name: value + 1 for name, value in model.policy.state_dict().items() if name.startswith("actor")}
    model.policy.load_state_dict(parameters, strict=False)
    np.testing.assert_allclose(get_weights(model.policy.actor), initial_weights + 1)
    assert evaluate_policy(model, model.get_env(), n_eval_episodes=1)[0] >= 8


@parametrize_algorithms
def test_callback_sees_the_observation_that_the_action_was_chosen_for(algorithm):
    records = []

    class RecordingCallback(BaseCallback):
        def _on_step(self):
            assert self.locals["callback"] is self
            step_locals = self.locals
            records.append((self.model._last_obs, self.model._last_episode_starts, step_locals["new_obs"].copy()))
            self.dones = [*getattr(self, "dones", [True]), bool(step_locals["dones"][0])]
            return True

    model = build_model(algorithm).learn(40, callback := RecordingCallback())
    last_observations, episode_starts, new_observations = map(np.array, zip(*records, strict=True))
    np.testing.assert_array_equal(last_observations[1:], new_observations[:-1])
    assert episode_starts.ravel().tolist() == callback.dones[:-1] and any(callback.dones[1:])
    np.testing.assert_array_equal(model._last_obs, new_observations[-1])


def test_model_copied_in_a_callback_resumes_at_the_next_step():
    copies = []
    model = build_model(A2C, n_steps=4).learn(30, CallAtTimestep(13, lambda model: copies.append(copy.deepcopy(model))))
    assert_same_policy(copies[0].learn(17, reset_num_timesteps=False).policy, model.policy)


def sample_actions(model):
    return tuple(model.predict(np.zeros(3, np.float32))[0])


@parametrize_algorithms
def test_loads_of_an_unseeded_model_sample_independently(algorithm):
    file = save_to_buffer(build_model(algorithm, seed=None))

    def load_and_sample(global_seed=None):
        if global_seed is not None:
            set_random_seed(global_seed)
        model = algorithm.load(file, RandomObservationEnv())
        return model.policy.rng.random(), model.rng.random()

    assert len({value for _ in range(4) for value in load_and_sample()}) == 8
    assert load_and_sample(1) == load_and_sample(1) != load_and_sample(2)


@pytest.mark.parametrize("seed, distinct_count", [(None, 4), (0, 1)])
def test_loads_predict_the_same_samples_only_with_a_seed(seed, distinct_count):
    model = build_model(A2C, seed=seed)
    assert len({sample_actions(save_and_load(model)) for _ in range(4)}) == distinct_count


def test_unseeded_model_resumes_exactly():
    model = build_model(A2C, seed=None).learn(13)
    resumed = save_and_load(model, copy.deepcopy(model.env), force_reset=False)
    assert_same_policy(*(each.learn(9, reset_num_timesteps=False).policy for each in (model, resumed)))
