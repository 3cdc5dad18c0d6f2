"""Wrappers and final observations are handled identically in every kind of vector environment."""

import runpy
import threading
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor

from sb3_pg import ActorCritic
from sb3_pg.analysis import export_policy, linear_gains, mean_return
from sb3_pg.analysis.copying import copy_first_env
from sb3_pg.analysis.plotting.visited_states import recreate_env
from sb3_pg.envs import History
from sb3_pg.inference.loading import load_trained_policy
from sb3_pg.loop.vector_envs.description import describe_env

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")

VECTOR_CLASSES = {
    "dummy": DummyVecEnv,
    "subprocess": partial(SubprocVecEnv, start_method="fork"),
    "monitored subprocess": lambda factories: VecMonitor(SubprocVecEnv(factories, "fork")),
    "sync": partial(SyncVectorEnv, autoreset_mode=AutoresetMode.SAME_STEP),
    "async": partial(AsyncVectorEnv, autoreset_mode=AutoresetMode.SAME_STEP, context="fork"),
}


def make_history_env():
    env = History(gym.make("Pendulum-v1"), frames=2)
    env.unwrapped.lock = threading.Lock()  # A worker cannot pickle this environment.
    return env


def make_transformed_env():
    env = make_history_env()
    return gym.wrappers.TransformObservation(env, lambda observation: observation / 2, env.observation_space)


def make_action_wrapped_env():
    env = make_history_env()
    return gym.wrappers.TransformAction(env, lambda action: -action, env.action_space)


@pytest.mark.parametrize("vector_type", VECTOR_CLASSES)
@pytest.mark.parametrize(
    ("make_env", "wrapper_name"),
    [(make_transformed_env, "TransformObservation"), (make_action_wrapped_env, "TransformAction")],
)
def test_wrapper_outside_history_raises_for_model_and_path(vector_type, make_env, wrapper_name, tmp_path):
    with closing(VECTOR_CLASSES[vector_type]([make_env] * 2)) as env:
        model = ActorCritic("LinearPolicy", env)
    model.save(tmp_path / "model.zip")  # The workers have exited, as at the end of a Zoo run.
    for source in (model, tmp_path / "model.zip"):
        with pytest.raises(ValueError, match=wrapper_name):
            export_policy(source, tmp_path / "controller.py")
        with pytest.raises(ValueError, match=wrapper_name):
            linear_gains(source)
        with pytest.raises(ValueError, match=wrapper_name):
            mean_return(source, "Pendulum-v1")


@pytest.mark.parametrize("vector_type", ["subprocess", "sync", "async"])
def test_history_in_vector_env_is_exported(vector_type, tmp_path):
    with closing(VECTOR_CLASSES[vector_type]([make_history_env] * 2)) as env:
        model = ActorCritic("LinearPolicy", env, seed=0).learn(100)
        assert describe_env(model.env) == describe_env(DummyVecEnv([make_history_env]))
    export_policy(model, tmp_path / "controller.py")
    controller = runpy.run_path(str(tmp_path / "controller.py"))["Controller"]()
    observation = make_history_env().reset(seed=0)[0]
    expected = model.predict(observation, deterministic=True)[0]
    np.testing.assert_allclose(controller.act(observation[:3]), expected, atol=1e-5)
    assert recreate_env(load_trained_policy(model)).spec.id == "Pendulum-v1"


def test_vector_wrapper_outside_history_raises():
    env = SyncVectorEnv([make_history_env] * 2)
    linear_gains(
        ActorCritic("LinearPolicy", gym.wrappers.vector.DictInfoToList(gym.wrappers.vector.ClipReward(env, 0)))
    )
    with pytest.raises(ValueError, match="TransformObservation"):
        linear_gains(ActorCritic("LinearPolicy", gym.wrappers.vector.TransformObservation(env, np.negative)))


def test_file_without_worker_layers_warns(tmp_path):
    ActorCritic("LinearPolicy", make_history_env()).save(tmp_path / "model.zip")
    model = ActorCritic.load(tmp_path / "model.zip")
    model._env_layers = [{"name": f"{SubprocVecEnv.__module__}.SubprocVecEnv"}]  # As version 0.2.0 saved it.
    model.save(tmp_path / "model.zip")
    with pytest.warns(UserWarning, match="SubprocVecEnv are unknown"):
        export_policy(tmp_path / "model.zip", tmp_path / "controller.py")


class InPlaceCounter(gym.Env, EzPickle):
    """Returns the same observation array from every call, and truncates after ``episode_length`` steps."""

    observation_space = action_space = gym.spaces.Box(0, 9, (1,))

    def __init__(self):
        EzPickle.__init__(self)
        self.observation, self.episode_length = np.zeros(1, np.float32), 2

    def reset(self, *, seed=None, options=None):
        self.observation[:] = 0
        return self.observation, {}

    def step(self, action):
        self.observation += 1
        return self.observation, 0.0, False, bool(self.observation[0] == self.episode_length), {}


@pytest.mark.parametrize("vector_type", ["subprocess", "monitored subprocess", "sync", "async"])
def test_reset_does_not_overwrite_final_observation(vector_type):
    with closing(VECTOR_CLASSES[vector_type]([InPlaceCounter] * 2)) as vector_env:
        env = ActorCritic("LinearPolicy", vector_env).get_env()
        env.reset()
        for _ in range(2):
            *_, infos = env.step(np.zeros((2, 1), np.float32))
    assert [info["terminal_observation"].item() for info in infos] == [2, 2]


def test_copy_of_ezpickle_env_keeps_modified_attributes():
    env = InPlaceCounter()
    env.episode_length, env.lock = 5, threading.Lock()
    clone = copy_first_env(DummyVecEnv([lambda: gym.wrappers.TimeLimit(env, 9)])).unwrapped
    assert clone.episode_length == 5 and clone.observation is not env.observation
