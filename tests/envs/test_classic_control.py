"""Each compiled port matches the transitions and rendered frames of Gymnasium's environment."""

import copy
import pickle
import subprocess
import sys
from contextlib import nullcontext

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env as gymnasium_check_env
from stable_baselines3.common.env_checker import check_env as sb3_check_env

from sb3_pg.envs import CompiledEnv

ENV_IDS = ["Acrobot-v1", "CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"]
MOUNTAIN_CAR_IDS = ["MountainCar-v0", "MountainCarContinuous-v0"]


def create_env_pair(name, **kwargs):
    return gym.make(f"sb3_pg/{name}", **kwargs), gym.make(name, **kwargs)


def select_action(env, observation, rng, follow_velocity):
    """Return a random action, or with ``follow_velocity`` one with the sign of the last observation element.

    The second policy swings up the pendulums and the car, and balances the pole.
    """
    is_positive = observation[-1] > 0 if follow_velocity else rng.random() < 0.5
    if isinstance(env.action_space, gym.spaces.Box):  # Half of these are out of range.
        return np.float32(rng.uniform(0, 2) * (env.action_space.high if is_positive else env.action_space.low))
    return (env.action_space.n - 1) * is_positive if follow_velocity else rng.integers(env.action_space.n)


def assert_episodes_match(port, original, seed, options=None, episodes=4):
    """Assert that complete episodes match. Return the set of their end reasons, and the visited states."""
    rng, end_reasons, states = np.random.default_rng(0), set(), []
    for episode in range(episodes):
        arguments = dict(seed=None if episode else seed, options=options if episode != 1 else None)
        (actual, info), (expected, expected_info) = port.reset(**arguments), original.reset(**arguments)
        np.testing.assert_array_equal(port.unwrapped.state, original.unwrapped.state)
        assert np.abs(actual - expected).max() < 1e-6 and info == expected_info
        done = False
        while not done:
            action = select_action(original, expected, rng, follow_velocity=episode % 2 == 0)
            (actual, reward, *flags_and_info), (expected, expected_reward, *expected_flags_and_info) = (
                port.step(action),
                original.step(action),
            )
            assert actual.dtype == expected.dtype and np.abs(actual - expected).max() < 1e-5
            assert abs(reward - expected_reward) < 1e-5 and flags_and_info == expected_flags_and_info
            states.append(original.unwrapped.state)
            done = flags_and_info[0] or flags_and_info[1]
        end_reasons.add("terminated" if flags_and_info[0] else "truncated")
    assert port.np_random.random() == original.np_random.random()
    return end_reasons, np.array(states, float)


@pytest.mark.parametrize("name", ENV_IDS)
def test_spaces_metadata_and_spec_match_gymnasium(name):
    port, original = create_env_pair(name)
    assert isinstance(port.unwrapped, CompiledEnv) and type(original.unwrapped).__module__.startswith("gymnasium.")
    for field in ("observation_space", "action_space", "metadata"):
        assert getattr(port, field) == getattr(original, field)
    for field in ("max_episode_steps", "reward_threshold"):
        assert getattr(port.spec, field) == getattr(original.spec, field)


@pytest.mark.parametrize("name", ENV_IDS)
def test_complete_episodes_match_gymnasium(name):
    time_limit_kwargs = {"max_episode_steps": 40} if name == "CartPole-v1" else {}
    end_reasons, states = assert_episodes_match(*create_env_pair(name, **time_limit_kwargs), seed=1)
    assert end_reasons == ({"truncated"} if name == "Pendulum-v1" else {"terminated", "truncated"})
    if name == "Pendulum-v1":
        assert np.abs(states[:, 1]).max() == 8


@pytest.mark.parametrize(
    "name, kwargs, options",
    [
        ("CartPole-v1", {"sutton_barto_reward": True}, {"low": -0.2, "high": 0.0}),
        ("Pendulum-v1", {"g": 3}, {"x_init": 0.1, "y_init": 7.0}),
        ("Pendulum-v1", {}, {"y_init": 0.0, "unknown": 1}),
        ("Acrobot-v1", {"max_episode_steps": 50}, {"low": -3.0, "high": 3.0}),
        *(
            (env_id, {"goal_velocity": 0.06, "max_episode_steps": 200}, {"low": 0.3, "high": 0.4})
            for env_id in MOUNTAIN_CAR_IDS
        ),
    ],
)
def test_arguments_and_reset_options_match_gymnasium(name, kwargs, options):
    with pytest.warns(UserWarning, match="no parameter 'unknown'") if "unknown" in options else nullcontext():
        assert_episodes_match(*create_env_pair(name, **kwargs), seed=2, options=options)


@pytest.mark.parametrize(
    "name, state",
    [
        ("CartPole-v1", [2.39, 1, 0, 0]),
        ("CartPole-v1", [-2.39, -1, 0, 0]),
        ("Acrobot-v1", [3, 3, 12, 28]),
        ("Acrobot-v1", [-1, 2, -12, -28]),
        ("Pendulum-v1", [-40, -8]),
        *(
            (env_id, state)
            for env_id in MOUNTAIN_CAR_IDS
            for state in ([-1.19, -0.05], [0.59, 0.07], [-0.5, 0.07], [-0.5, -0.07])
        ),
    ],
)
def test_step_matches_gymnasium_at_position_and_velocity_limits(name, state):
    port, original = create_env_pair(name)
    for velocity in (-1, 1):
        action = select_action(original, [velocity], np.random.default_rng(0), follow_velocity=True)
        for env in (port, original):
            env.reset(seed=0)
            env.unwrapped.state = np.array(state, float)
        actual, expected = port.step(action), original.step(action)
        np.testing.assert_allclose(np.hstack(actual[:4]), np.hstack(expected[:4]), atol=1e-6)


@pytest.mark.parametrize(
    "name, parameters",
    [
        ("CartPole-v1", dict(gravity=5.0, force_mag=3.0, tau=0.03, x_threshold=0.1)),
        ("Pendulum-v1", dict(m=2.0, l=0.7, dt=0.02, max_speed=3.0, max_torque=1.0)),
        ("MountainCar-v0", dict(force=0.002, gravity=0.002, goal_position=0.2)),
        ("MountainCarContinuous-v0", dict(power=0.003, max_speed=0.05)),
        ("Acrobot-v1", dict(LINK_LENGTH_1=1.3, LINK_MASS_1=0.6, LINK_MASS_2=2.0, LINK_COM_POS_2=0.8, LINK_MOI=0.7)),
        ("Acrobot-v1", dict(torque_noise_max=0.5, dt=0.1, LINK_COM_POS_1=0.3)),
    ],
)
def test_physical_parameters_match_gymnasium(name, parameters):
    port, original = create_env_pair(name, max_episode_steps=100)
    for env in (port, original):
        for key, value in parameters.items():
            assert hasattr(env.unwrapped, key)
            setattr(env.unwrapped, key, value)
    assert_episodes_match(port, original, seed=3, episodes=2)


@pytest.mark.parametrize("name", ["Acrobot-v1", "CartPole-v1", "MountainCar-v0"])
def test_invalid_action_and_inverted_reset_bounds_raise(name):
    env = gym.make(f"sb3_pg/{name}").unwrapped
    with pytest.raises(ValueError, match="lower bound"):
        env.reset(options={"low": 0.1, "high": 0.0})
    env.reset()
    for action in (-1, env.action_space.n):
        with pytest.raises(ValueError, match="action must be in Discrete"):
            env.step(action)


# The checkers advise against CartPole's infinite bounds and Pendulum's torques beyond 1.
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ENV_IDS)
def test_env_passes_gymnasium_and_sb3_checkers(name):
    gymnasium_check_env(gym.make(f"sb3_pg/{name}").unwrapped)
    sb3_check_env(gym.make(f"sb3_pg/{name}"))


@pytest.mark.parametrize("name", ENV_IDS)
def test_rendered_frames_match_gymnasium(name):
    port, original = create_env_pair(name, render_mode="rgb_array")
    rng, distinct_frames = np.random.default_rng(0), set()
    for seed in (0, 1):  # The second reset must clear the torque arrow of the first episode.
        port.reset(seed=seed)
        actual, _ = original.reset(seed=seed)
        for _ in range(3):
            frame = port.render()
            assert np.array_equal(frame, original.render())
            distinct_frames.add(frame.tobytes())
            action = select_action(original, actual, rng, follow_velocity=True)
            port.step(action)
            original.step(action)
    assert len(distinct_frames) > 2
    port.reset(seed=5)
    assert np.array_equal(copy.deepcopy(port).render(), port.render())
    port.close()


def test_numba_is_imported_lazily_and_kernels_load_from_cache():
    script = """
import sys, gymnasium as gym, sb3_pg
envs = [gym.make(name) for name in gym.registry if name.startswith("sb3_pg/")]
envs.append(sb3_pg.envs.from_toy_text("FrozenLake-v1"))
assert not {"numba", "torch"} & set(sys.modules)
from numba.core import event
with event.install_recorder("numba:compile") as compiled:
    for env in envs:
        env.reset()
print(len(compiled.buffer))
"""
    outputs = (subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2))
    assert "0\n" in outputs  # The first process may have had to fill the cache.


def test_zoo_commands_use_gymnasium_hyperparameters_for_port(sb3_pg_command, tmp_path):
    common_arguments = "--algo ac --env sb3_pg/CartPole-v1"
    output = sb3_pg_command(f"train {common_arguments} -n 200 --eval-freq 100")
    assert "Using 'CartPole-v1' hyperparameters" in output and "in the compiled loop" in output
    output = sb3_pg_command(
        f"enjoy {common_arguments} -n 500 --no-render", f"record-video {common_arguments} -n 3 -o videos"
    )
    assert "Episode Reward" in output
    (video,) = (tmp_path / "videos").glob("*.mp4")
    with imageio.get_reader(video) as reader:  # imageio leaks its pipes if it reads to the end of the video.
        assert reader.get_data(0).shape == (400, 600, 3)

    output = sb3_pg_command("train --algo ac --env CartPole-v1 -n 200 --eval-freq 100")
    assert "CartPoleEnv is not a CompiledEnv" in output
    sb3_pg_command("all-plots -a ac -e CartPole-v1 sb3_pg/CartPole-v1 -o both --save both.png")
    with open(tmp_path / "both.pkl", "rb") as file:
        results = pickle.load(file)
    for name in ("CartPole-v1", "sb3_pg-CartPole-v1"):
        (curves,) = results[name].values()
        with np.load(tmp_path / "logs" / "ac" / f"{name}_1" / "evaluations.npz") as log:
            assert curves["last_evals"] == pytest.approx(log["results"][-1].mean())
