"""The environments follow Gymnasium's interface, and their steps follow the stated dynamics."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env as gymnasium_check_env
from scipy import stats
from stable_baselines3.common.env_checker import check_env as sb3_check_env
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg.envs import (
    AccessControlEnv,
    FiniteMDPEnv,
    LQREnv,
    PuddleWorldEnv,
    QuadraticBanditEnv,
    RandomMDPEnv,
    ShortCorridorEnv,
    from_toy_text,
)

ENV_NAMES = ["AccessControl", "LQR", "PuddleWorld", "QuadraticBandit", "RandomMDP", "ShortCorridor"]


# The checkers advise against unbounded actions, and overflow float32 by sampling them.
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("name, kwargs", [*((name, {}) for name in ENV_NAMES), ("RandomMDP", {"n_features": 2})])
def test_env_passes_gymnasium_and_sb3_checkers(name, kwargs):
    gymnasium_check_env(gym.make(f"sb3_pg/{name}-v0", **kwargs).unwrapped)
    sb3_check_env(gym.make(f"sb3_pg/{name}-v0", **kwargs))


@pytest.mark.parametrize("name", ENV_NAMES)
def test_make_vec_env_steps_without_warning(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        env = make_vec_env(f"sb3_pg/{name}-v0", 2)
        env.reset()
        observations, *_ = env.step(np.zeros((2, *env.action_space.shape), env.action_space.dtype))
    assert observations[0] in env.observation_space


def test_finite_mdp_frequencies_match_tables():
    tables = RandomMDPEnv(3, 2, seed=1)
    termination = np.array([0.0, 0.3, 1.0])
    env = FiniteMDPEnv(tables.transitions, tables.rewards, tables.start_distribution, termination)
    starts, counts = np.zeros(3), np.zeros((3, 2, 3, 2))
    state, _ = env.reset(seed=0)
    for action in np.random.default_rng(0).integers(2, size=20_000):
        successor, reward, terminated, _, _ = env.step(action)
        assert reward == tables.rewards[state, action]
        counts[state, action, successor, int(terminated)] += 1
        state = env.reset()[0] if terminated else successor
        starts[state] += terminated
    expected = tables.transitions[..., None] * np.stack([1 - termination, termination], -1)
    for observed, total, p in [
        (counts, counts.sum((2, 3), keepdims=True), expected),
        (starts, starts.sum(), tables.start_distribution),
    ]:
        low, high = stats.binom.interval(1 - 1e-6, total, p)
        assert ((low <= observed) & (observed <= high)).all()


def test_mutating_observation_does_not_change_mdp():
    env = RandomMDPEnv(n_states=1, n_features=2)
    first_observation = env.reset(seed=0)[0]
    original_observation = first_observation.copy()
    first_observation += 1
    np.testing.assert_array_equal(env.step(0)[0], original_observation)


def test_short_corridor_swaps_actions_in_second_state():
    env = ShortCorridorEnv()
    env.reset(seed=0)
    trajectory = [(env.step(action), env.state) for action in (0, 1, 1, 1, 0, 0, 0, 1)]
    assert [state for _, state in trajectory] == [0, 1, 0, 1, 2, 1, 2, 3]
    assert [step[:3] for step, _ in trajectory] == [(0, -1.0, False)] * 7 + [(0, -1.0, True)]


def test_access_control_reward_requires_free_server():
    env = AccessControlEnv()
    for free_count, priority, action in np.ndindex(11, 4, 2):
        is_served = action == 1 and free_count > 0
        assert env.rewards[4 * free_count + priority, action] == is_served * 2**priority
        remaining_count = free_count - is_served
        expected = np.outer(
            stats.binom.pmf(np.arange(11) - remaining_count, 10 - remaining_count, 0.06), np.full(4, 0.25)
        )
        np.testing.assert_allclose(env.transitions[4 * free_count + priority, action], expected.ravel(), atol=1e-12)
    assert env.reset(seed=0)[0] // 4 == 10
    assert not env.termination.any()


def get_latest_env_id(name):
    """Return the id of the latest version of ``name``, which depends on the Gymnasium release."""
    return max(env_id for env_id in gym.registry if env_id.startswith(f"{name}-v"))


@pytest.mark.parametrize(
    "name, kwargs",
    [
        ("FrozenLake", {}),
        ("FrozenLake", {"desc": ["SFF", "FHS", "FFG"], "max_episode_steps": 6}),
        ("Taxi", {}),
        ("CliffWalking", {"is_slippery": True}),
    ],
)
def test_toy_text_port_matches_original_episodes(name, kwargs):
    original = gym.make(get_latest_env_id(name), **kwargs)
    ports = from_toy_text(get_latest_env_id(name), **kwargs), from_toy_text(original)
    actions = np.random.default_rng(0).integers(original.action_space.n, size=1000)

    def collect_trajectory(env):
        observed = [env.reset(seed=3)[0]]
        for action in actions:
            observed.append(step := env.step(action)[:4])
            if step[2] or step[3]:
                observed.append(env.reset()[0])
        return observed

    assert collect_trajectory(ports[0]) == collect_trajectory(ports[1]) == collect_trajectory(original)


def test_toy_text_port_passes_gymnasium_and_sb3_checkers():
    gymnasium_check_env(from_toy_text("FrozenLake-v1").unwrapped, skip_render_check=True)
    sb3_check_env(from_toy_text("FrozenLake-v1"))


def create_lake_with_outcomes(outcomes):
    env = gym.make("FrozenLake-v1")
    env.unwrapped.P[2][1] = outcomes
    return env


@pytest.mark.parametrize("dim", [1, 10, 25])
def test_bandit_has_the_published_cost(dim):
    env = QuadraticBanditEnv(dim)
    env.reset()
    assert env.step(np.full(dim, 4.0))[:3] == (0, 0.0, True)
    for value, vector in zip(*(part.T for part in np.linalg.eigh(env.C)), strict=True):
        assert round(value, 9) in (0.1, 1.0)
        assert env.step(4 + 3 * vector)[1] == pytest.approx(-9 * value)


def test_lqr_step_matches_closed_form():
    env = LQREnv(
        [[1, 2], [0, 1]], [[0], [3]], Q=[[2, 1], [1, 2]], R=5, noise_cov=0, initial_mean=[1, -2], initial_cov=0
    )
    first_observation, _ = env.reset()
    second_observation, reward, *_ = env.step([2.0])
    assert (first_observation.tolist(), second_observation.tolist(), reward) == ([1, -2], [-3, 4], -(2 - 4 + 8) - 20)


def test_lqr_noise_has_the_given_covariances():
    noise, initial, n = np.array([[1.0, 2.0], [2.0, 4.0]]), np.array([[2.0, -1.0], [-1.0, 1.0]]), 4000
    env = LQREnv(np.zeros((2, 2)), [[0], [0]], noise_cov=noise, initial_cov=initial)
    env.reset(seed=0)
    for samples, cov in [([env.reset()[0] for _ in range(n)], initial), ([env.step([0])[0] for _ in range(n)], noise)]:
        standard_error = np.sqrt((cov**2 + np.outer(cov.diagonal(), cov.diagonal())) / n)
        assert (np.abs(np.cov(samples, rowvar=False) - cov) < 4 * standard_error).all()


def test_puddle_world_transitions_rewards_and_termination_match_specification():
    env = PuddleWorldEnv()
    position, _ = env.reset(seed=0)
    np.testing.assert_allclose(position, [0.2, 0.4])
    centers, stds = [[0.3, 0.6], [0.4, 0.5], [0.8, 0.9]], [[0.1, 0.03], [0.03, 0.1], [0.03, 0.1]]
    rewards, terminated = [], False
    while not terminated:
        next_position, reward, terminated, _, _ = env.step(np.array([7.0, 0.7]))
        assert np.abs(next_position - np.clip(position + np.array([0.05, 0.035]), 0, 1)).max() <= 0.025 + 1e-6
        assert reward == pytest.approx(-1 - 2 * stats.norm.pdf(next_position, centers, stds).prod(1).sum(), rel=1e-4)
        assert terminated == (2 - next_position.sum() < 0.1)
        position = next_position
        rewards.append(reward)
    assert min(rewards) < -20


@pytest.mark.parametrize(
    "create_env, message",
    [
        (lambda: FiniteMDPEnv([[1.0]], 0), "shape .states, actions, states."),
        (lambda: FiniteMDPEnv([[[1, 0]], [[0.5, 0.4]]], 0), r"transitions\[1, 0\] must sum to 1, got 0.9"),
        (lambda: FiniteMDPEnv([[[2, -1]], [[0, 1]]], 0), "negative"),
        (lambda: FiniteMDPEnv([[[1, 0]], [[1]]], 0), "transitions must be a rectangular"),
        (lambda: FiniteMDPEnv([[[1]]], [[1, 2]]), "rewards must have shape"),
        (lambda: FiniteMDPEnv([[[1]]], np.nan), "rewards must be finite"),
        (lambda: FiniteMDPEnv([[[1]]], 0, start=[2]), "start must sum to 1"),
        (lambda: FiniteMDPEnv([[[1]]], 0, observations=[0.5]), "observations"),
        (lambda: RandomMDPEnv(termination=2), "termination"),
        (lambda: RandomMDPEnv(n_states=0), "n_states"),
        (lambda: RandomMDPEnv().step(-1), "action must be in Discrete"),
        (lambda: from_toy_text("CartPole-v1"), "no toy-text tables"),
        (lambda: from_toy_text(gym.wrappers.ClipReward(gym.make("FrozenLake-v1"), 0, 0.5)), "wrapper ClipReward"),
        (lambda: from_toy_text(create_lake_with_outcomes([(0.5, 0, 0, False)])), r"P\[2, 1\] must sum to 1"),
        (lambda: from_toy_text(create_lake_with_outcomes([(1.0, 16, 0, False)])), "next state"),
        (lambda: from_toy_text(create_lake_with_outcomes([(1.0, 0, np.nan, False)])), "P must be finite"),
        (lambda: QuadraticBanditEnv(2.5), "dim"),
        (lambda: LQREnv(A=[[1]]), "both A and B"),
        (lambda: LQREnv(np.eye(2), [0, 1]), "shapes"),
        (lambda: LQREnv(Q=[[1, 2], [2, 1]]), "Q must be symmetric and positive"),
        (lambda: LQREnv(R=np.eye(2)), "R must have shape"),
    ],
)
def test_invalid_arguments_raise_with_parameter_name(create_env, message):
    with pytest.raises(ValueError, match=message):
        create_env()


@pytest.mark.parametrize(
    "env_id, name",
    [("LQR", "noise_cov"), ("LQR", "initial_cov")]
    + [("RandomMDP", name) for name in ("transitions", "start_distribution", "termination")],
)
def test_assigning_a_constructor_only_attribute_raises(env_id, name):
    env = gym.make(f"sb3_pg/{env_id}-v0").unwrapped
    with pytest.raises(AttributeError, match=f"{name} is read-only"):
        setattr(env, name, getattr(env, name))
