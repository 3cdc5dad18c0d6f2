"""Tests that ``warm_start`` with ``controller=`` reproduces the controller's actions."""

import gymnasium as gym
import numpy as np
import pytest
from helpers.compiled_envs import Corridor
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_pg import DPG, NPG, REINFORCE, ActorCritic
from sb3_pg.analysis import linear_gains, mean_return, warm_start
from sb3_pg.envs import History

RNG = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("error:The policy reproduces", "ignore:.*has made no update")


def predict_actions(model, observations, deterministic=True):
    return model.predict(observations, deterministic=deterministic)[0]


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic, DPG, NPG])
def test_saturating_linear_controller_is_recovered_exactly(algorithm):
    def controller(observation):
        cos, sin, speed = observation
        return np.clip(0.3 + cos - 6 * sin - 0.5 * speed, -2, 2)

    model = warm_start(algorithm("LinearPolicy", "Pendulum-v1", seed=0), controller=controller, n_steps=400)
    table = linear_gains(model)
    np.testing.assert_allclose([*table.gains[0], *table.offsets], [1, -6, -0.5, 0.3], atol=1e-3)
    assert model.num_timesteps == 0


def test_mlp_fits_nonlinear_controller():
    def controller(observation):
        return np.sin(observation[0] / 100) - abs(observation[1])

    model, observations = DPG("MlpPolicy", "sb3_pg/LQR-v0", seed=0), RNG.uniform(-1, 1, (2000, 2)) * [300, 1]
    warm_start(model, controller=controller, observations=observations[:1500], n_steps=0)
    errors = predict_actions(model, observations[1500:])[:, 0] - list(map(controller, observations[1500:]))
    assert np.abs(errors).mean() < 0.05


@pytest.mark.parametrize("policy", ["LinearPolicy", "MlpPolicy"])
def test_discrete_clone_preserves_return_and_stays_stochastic(policy):
    def controller(observation):
        return int(observation @ [0.1, 0.5, 5, 1] > 0)

    env = gym.make("CartPole-v1", max_episode_steps=200)
    model = warm_start(ActorCritic(policy, env, seed=0), controller=controller, n_steps=1000)
    assert mean_return(model, env, 3) == mean_return(controller, env, 3) == 200
    observations = RNG.normal(size=(1000, 4)) * model.policy.normalizer.compute_gain().numpy() ** -1
    assert 0.8 < (predict_actions(model, observations, False) == list(map(controller, observations))).mean() < 0.99


def test_tabular_clone_supports_masks_and_nonzero_space_start():
    def make_model():
        return NPG("LinearPolicy", gym.wrappers.TimeLimit(Corridor(), 10), seed=0)

    model = warm_start(make_model(), controller=lambda state: 0 if state == 1 else 1, n_steps=300)
    assert predict_actions(model, np.arange(-3, 2)).tolist() == [1, 1, 1, 1, 0]
    with pytest.raises(ValueError, match="mask forbids"):
        warm_start(make_model(), controller=lambda state: -1)


class SinglePixelEnv(gym.Env):
    """Returns a channels-last image that is zero except for one random element."""

    observation_space = gym.spaces.Box(0, 255, (5, 4, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        image = np.zeros((5, 4, 3), np.uint8)
        image[4, 1, 2] = 255 * self.np_random.integers(2)
        return image, 0.0, False, False, {}


def test_controller_receives_channels_last_images():
    model = warm_start(
        NPG("LinearPolicy", SinglePixelEnv(), seed=0), controller=lambda image: image[4, 1, 2] > 0, n_steps=50
    )
    images = np.zeros((2, 5, 4, 3), np.uint8)
    images[1, 4, 1, 2] = 255
    assert predict_actions(model, images).tolist() == [0, 1]


class PdController:
    """A PD controller. It is stateful, so it needs a reset per episode and a copy per environment."""

    def reset(self):
        self.previous_x = None

    def act(self, observation):
        x, _ = observation
        change, self.previous_x = 0 if self.previous_x is None else x - self.previous_x, x
        return -0.5 * x - 2 * change


def test_stateful_controller_is_cloned_with_history():
    env = make_vec_env(lambda: History(gym.make("sb3_pg/LQR-v0"), frames=2), 3)
    model = warm_start(NPG("LinearPolicy", env, seed=0), controller=PdController(), n_steps=600)
    np.testing.assert_allclose(linear_gains(model).gains, [[-2.5, 0, 2, 0]], atol=1e-3)


def test_raw_observation_gains_apply_to_latest_frame():
    stacked_model = NPG("LinearPolicy", VecFrameStack(make_vec_env("sb3_pg/LQR-v0"), 2))
    history_model = NPG("LinearPolicy", History(gym.make("sb3_pg/LQR-v0"), frames=2, actions=True))
    for model, expected in [(stacked_model, [0, 0, -0.2, -0.4]), (history_model, [-0.2, -0.4, 0, 0, 0])]:
        np.testing.assert_allclose(linear_gains(warm_start(model, [-0.2, -0.4], n_steps=100)).gains[0], expected, 1e-5)


def test_underfit_clone_warns():
    with pytest.warns(UserWarning, match="MlpPolicy"):
        model, observations = NPG("LinearPolicy", "sb3_pg/LQR-v0"), RNG.normal(size=(200, 2))
        warm_start(model, controller=lambda x: x[0] ** 2, observations=observations, n_steps=0)


def test_invalid_argument_leaves_model_unmodified():
    model = NPG("LinearPolicy", "Pendulum-v1", seed=0)
    invalid_arguments = {
        "either gains": {},
        "controller=, which": {"gains": abs},
        "function of one observation": {"controller": "pid"},
        "not an action": {"controller": lambda observation: observation},
        "not finite": {"controller": lambda observation: np.nan},
    }
    for message, arguments in invalid_arguments.items():
        with pytest.raises(ValueError, match=message):
            warm_start(model, **arguments)
    warm_start(model, controller=lambda observation: 1.5, n_steps=50)
    np.testing.assert_allclose(predict_actions(model, np.float32([1, 0, 0])), 1.5, atol=1e-4)
