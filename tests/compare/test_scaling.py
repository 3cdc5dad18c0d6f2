"""Untuned algorithms get the scaling that sb3_pg's algorithms have built in, and the Zoo can replay their runs."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from sb3_pg import cli
from sb3_pg.compare import compare
from sb3_pg.compare.planning.plan import plan_experiments
from sb3_pg.compare.records import EvaluationConfig
from sb3_pg.compare.wrappers import UnitActions

SMALL_OPTIONS = {"n_timesteps": 48, "seeds": 1, "evaluations": 1, "eval_episodes": 1, "workers": 1, "verbose": 0}
PPO_HYPERPARAMS = {"n_steps": 16, "batch_size": 16, "n_epochs": 2, "learning_rate": 0.01}
REPLAY_HYPERPARAMS = {"learning_starts": 40, "batch_size": 4, "buffer_size": 100, "policy_kwargs": {"net_arch": [8]}}
FLATTEN_HYPERPARAMS = {"env_wrapper": gym.wrappers.FlattenObservation, "policy": "MlpPolicy"}
LEVEL_SPACE, PUMP_SPACE, IMAGE_SPACE = Box(0, 100, (2,)), Box(0, 12, (1,)), Box(0, 255, (36, 36, 1), np.uint8)

pytestmark = pytest.mark.usefixtures("disable_figures")


class LevelTrackingEnv(gym.Env):
    """The reward is ``-abs(action - level)``. ``unit`` scales observations, actions and rewards."""

    def __init__(self, unit, dtype=np.float32):
        self.unit = unit
        self.observation_space = Box(0, 9 * unit, (1,), dtype)
        self.action_space = Box(0, 9 * unit, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.unit * self.np_random.integers(10)
        return np.array([self.level], self.observation_space.dtype), {}

    def step(self, action):
        reward = -abs(float(action[0]) - self.level)
        return self.reset()[0], reward, False, False, {}


def make_tracking_factory(*args):
    return lambda: gym.wrappers.TimeLimit(LevelTrackingEnv(*args), 8)


def test_untuned_algorithm_is_invariant_to_units(tmp_path):
    envs = {
        "metres": make_tracking_factory(10),
        "millimetres": make_tracking_factory(10_000),
        "integer": make_tracking_factory(10, np.int64),
    }
    result = compare({"ppo": ("ppo", PPO_HYPERPARAMS)}, envs, out=tmp_path, **{**SMALL_OPTIONS, "eval_episodes": 3})
    metres, millimetres, integer = (curve.iqm.to_numpy() for _, curve in result.curves.groupby("env", sort=False))
    assert abs(metres[1] - metres[0]) > 0.01  # The policy has changed, in either direction.
    assert millimetres / 1000 == pytest.approx(metres, rel=0.01) and integer == pytest.approx(metres, rel=1e-4)
    assert "the observations, rewards and actions were scaled for ppo" in result.report.read_text(encoding="utf-8")


class FixedSequenceEnv(gym.Env):
    """Observations do not depend on the seed, the reward is the action, and an out-of-bounds action raises."""

    def __init__(self, observations=LEVEL_SPACE, actions=PUMP_SPACE, render_mode=None):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return self.observation_space.sample(), float(np.sum(action)), False, False, {}


@pytest.fixture
def register_env():
    yield lambda **spaces: gym.register("FixedSequence-v0", FixedSequenceEnv, max_episode_steps=8, kwargs=spaces)
    del gym.registry["FixedSequence-v0"]


@pytest.mark.parametrize(
    "algo, overrides, spaces",
    [
        ("ppo", PPO_HYPERPARAMS, {}),
        ("ppo", PPO_HYPERPARAMS, {"observations": Discrete(4), "actions": Box(0, 12, (2,), np.int64)}),
        ("ppo", {**PPO_HYPERPARAMS, **FLATTEN_HYPERPARAMS}, {"observations": Dict(a=LEVEL_SPACE)}),
        ("sac", {**REPLAY_HYPERPARAMS, "frame_stack": 2}, {}),
        (
            "td3",
            REPLAY_HYPERPARAMS,
            {"observations": Dict(a=LEVEL_SPACE, b=Discrete(3), c=IMAGE_SPACE, d=Box(0, 50, (1,), np.int64))},
        ),
        ("dqn", REPLAY_HYPERPARAMS, {"observations": IMAGE_SPACE, "actions": Discrete(3)}),
    ],
)
def test_enjoy_reproduces_score_of_scaled_run(tmp_path, capsys, register_env, algo, overrides, spaces):
    register_env(**spaces)
    (run,) = compare({"it": (algo, overrides)}, ["FixedSequence-v0"], out=tmp_path, **SMALL_OPTIONS).runs.itertuples()
    assert (run.status, run.reason, run.settings) == ("finished", "", "defaults, scaled, changed")
    log_directory = str(tmp_path / "variants" / "it")
    cli.main(
        [
            "enjoy",
            "--algo",
            algo,
            "--env",
            "FixedSequence-v0",
            "-f",
            log_directory,
            "-n",
            "8",
            "--no-render",
            "--deterministic",
        ]
    )
    output = capsys.readouterr().out
    assert "Loading running average" in output
    assert float(output.partition("Episode Reward: ")[2].split()[0]) == pytest.approx(run.score, abs=0.01)


@pytest.mark.parametrize(
    "algo, env, settings, scaled",
    [
        ("a2c", FixedSequenceEnv, "defaults, scaled", "observations rewards actions"),
        ("a2c", lambda: FixedSequenceEnv(IMAGE_SPACE, Box(-1, 1, (1,))), "defaults, scaled", "rewards"),
        ("a2c", lambda: FixedSequenceEnv(actions=Box(-1e35, 1e35, (1,))), "defaults, scaled", "observations rewards"),
        (("a2c", {"normalize": False}), FixedSequenceEnv, "defaults, scaled, changed", "actions"),
        (("a2c", {"env_wrapper": None}), FixedSequenceEnv, "defaults, scaled, changed", "observations rewards"),
        (("a2c", {"normalize": False, "env_wrapper": None}), FixedSequenceEnv, "defaults, changed", ""),
        ("a2c", "Pendulum-v1", "tuned", ""),
        ("npg", FixedSequenceEnv, "defaults", ""),
    ],
)
def test_scaling_is_added_only_for_unset_keys(algo, env, settings, scaled):
    (experiment,) = plan_experiments({"it": algo}, {"env": env}, EvaluationConfig(10, None, 1, 1, None, None))
    assert (experiment.settings_label, experiment.scaled_quantities, experiment.skip_reason) == (
        settings,
        scaled.split(),
        "",
    )
    assert all(
        experiment.hyperparams[key] == value for key, value in (algo[1] if isinstance(algo, tuple) else {}).items()
    )


def test_fixed_and_unbounded_actions_are_not_rescaled():
    env = UnitActions(FixedSequenceEnv(actions=Box(np.float32([2, 5, 0, -np.inf]), np.float32([6, 5, np.inf, np.inf]))))
    assert env.action_space == Box(np.float32([-1, 5, 0, -np.inf]), np.float32([1, 5, np.inf, np.inf]))
    assert env.action(np.float32([0.5, 5, 70, -70])).tolist() == [5, 5, 70, -70]
