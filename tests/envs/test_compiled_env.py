"""Tests of ``CompiledEnv``: the Gymnasium interface, parameter updates, recompilation and error messages."""

import copy
import io
import linecache
import pdb
import pickle
import sys
import textwrap
from collections import namedtuple
from dataclasses import dataclass
from types import ModuleType

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env as gymnasium_check_env
from gymnasium.wrappers import TimeLimit
from helpers.compiled_envs import BitGrid, Corridor, Spring, WaterTank
from numba.core import event
from stable_baselines3 import PPO
from stable_baselines3.common.env_checker import check_env as sb3_check_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_pg.envs import CompiledEnv

parametrize_env_classes = pytest.mark.parametrize("env_class", [Spring, Corridor, BitGrid, WaterTank])
UNIT_ACTION = np.float32([1])


def collect_trajectory(env, step_count=40):
    """Return the observations, rewards, termination flags and states of a seeded run of valid random actions."""
    space = copy.deepcopy(env.action_space)
    space.seed(0)
    trajectory = [env.reset(seed=0)[0]]
    for _ in range(step_count):
        mask = env.action_masks().astype(np.int8) if hasattr(env, "action_masks") else None
        observation, reward, terminated, _, _ = env.step(space.sample(mask))
        trajectory += [observation, reward, terminated, env.state, env.reset()[0] if terminated else None]
    return trajectory


def disable_compilation(env):
    env.compiles = False
    return env


def get_first_reward(env):
    env.reset(seed=0)
    return env.step(UNIT_ACTION)[1]


# The Gymnasium interface


@parametrize_env_classes
@pytest.mark.filterwarnings("ignore::UserWarning")  # The checkers warn about the bounds and shapes of the spaces.
def test_env_passes_gymnasium_and_sb3_checkers(env_class):
    gymnasium_check_env(env_class(), skip_render_check=True)
    sb3_check_env(env_class())


@parametrize_env_classes
def test_compiled_trajectory_matches_interpreter(env_class):
    np.testing.assert_equal(collect_trajectory(env_class()), collect_trajectory(disable_compilation(env_class())))


def test_step_matches_equations_and_observe_does_not_mutate_state():
    env, rng = Spring(), np.random.default_rng(5)
    position = rng.uniform(-2, 2)
    first_observation, _ = env.reset(seed=5)
    assert first_observation.tolist() == np.float32([position + rng.normal(0, 0.01), 0]).tolist()
    velocity = 0.1 * (1 - 4 * position) + rng.normal(0, 0.1)
    first_observation[:] = 9  # Modifying a returned observation must not affect the environment.
    second_observation, reward, *_ = env.step(UNIT_ACTION)
    assert env.state.tolist() == [position + 0.1 * velocity, velocity] and reward == -abs(env.state[0])
    assert first_observation.tolist() == [9, 9] and second_observation[1] == np.float32(velocity)


def test_assigned_state_is_validated_and_used():
    env = Corridor()
    env.reset(seed=0)
    env.state = 2
    assert env.step(1)[::2] == (3, True, {})
    env.state = -3
    assert env.action_masks().tolist() == [False, True, True]
    for state, message in ((0.5, "must be integral"), ([1, 2], "shape")):
        env.state = state
        with pytest.raises(ValueError, match=message):
            env.step(0)
    assert env.reset(seed=0) == Corridor().reset(seed=0)


def test_bool_state_keeps_dtype():
    env = BitGrid()
    before, _ = env.reset(seed=0)
    after, reward, *_ = env.step(np.array([1, 3]))
    assert np.argwhere(after != before).tolist() == [[1, 2]] and reward == after.sum() - 6


@pytest.mark.parametrize(
    "env_class, action",
    [
        (Spring, [1, 2]),
        (Corridor, 2),
        (Corridor, -2),
        (Corridor, 0.5),
        (BitGrid, [0, 0]),
        (BitGrid, [-1, 1]),
        (WaterTank, [0, 2]),
    ],
)
def test_action_outside_space_raises(env_class, action):
    env = env_class()
    with pytest.raises(gym.error.ResetNeeded):
        env.step(action)
    env.reset()
    with pytest.raises(ValueError, match="action must be in"):
        env.step(action)


def test_ppo_learns_on_compiled_env():
    model = PPO("MlpPolicy", TimeLimit(WaterTank(), 20), n_steps=128, learning_rate=1e-2, gamma=0.5, seed=0).learn(1024)
    low, high = (model.predict(np.array([level]), deterministic=True)[0].tolist() for level in (0.2, 1.8))
    assert low == [1, 0] and high == [0, 1]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_copy_continues_identically_and_independently(clone):
    env = Spring()
    env.stiffness = 7.0
    get_first_reward(env)
    cloned_env = clone(env)
    np.testing.assert_equal([cloned_env.step(UNIT_ACTION) for _ in range(3)], [env.step(UNIT_ACTION) for _ in range(3)])


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere each worker takes seconds to import torch")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_subproc_vec_env_matches_dummy_vec_env():
    get_first_reward(Spring())
    runs = []
    for envs in (DummyVecEnv([Spring] * 2), SubprocVecEnv([Spring] * 2, "fork")):
        envs.seed(0)
        envs.env_method("set_wrapper_attr", "stiffness", 9.0)
        runs.append([envs.reset(), *(envs.step(np.ones((2, 1)))[0] for _ in range(5))])
        envs.close()
    np.testing.assert_equal(*runs)


def test_breakpoint_works_with_compilation_disabled(monkeypatch):
    class BreakpointEnv(WaterTank):
        compiles = False

        def transition(self, state, action, rng):
            breakpoint()
            return state, 0.0, False

    output, tracer = io.StringIO(), sys.gettrace()
    debugger = pdb.Pdb(
        stdin=io.StringIO("p 'action', action.tolist()\nc\n"), stdout=output, nosigint=True, readrc=False
    )
    monkeypatch.setattr(sys, "breakpointhook", lambda: debugger.set_trace(sys._getframe(1)))
    env = BreakpointEnv()
    env.reset()
    env.step([0, 1])
    sys.settrace(tracer)
    assert "transition()" in output.getvalue() and "('action', [0, 1])" in output.getvalue()


# Parameters

Limits = namedtuple("Limits", "low high")


@dataclass
class Coil:
    turns: int = 2

    def compute_field(self):
        return 10 * self.turns


@dataclass
class Motor:
    coil: Coil


def double_value(value):
    return 2 * value


class ConstantRewardEnv(CompiledEnv):
    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    class_value = 1.0

    def start(self, rng):
        return self.class_value

    def transition(self, state, action, rng):
        return state, self.compute_reward(), False

    def compute_reward(self):
        return -1.0


class ParameterSumEnv(ConstantRewardEnv):
    """An environment whose reward is the sum of parameters of every supported type."""

    compute_base_reward = ConstantRewardEnv.compute_reward

    def __init__(self):
        self.action_space = spaces.Box(-1, 1, (1,))
        self.float_value, self.int_value, self.flag, self.property_source, self.index = 1.0, 1, True, 1.0, 0
        self.array, self.strided = np.ones(2), np.ones((2, 2)).T
        self.list_value, self.pair, self.rows = [1.0, 1.0], (1.0, 1.0), (np.ones(2), np.ones(2))
        self.motor, self.limits = Motor(Coil()), Limits(0.0, 1.0)
        self.mask = np.ones(1)  # It is not callable, so it does not enable action masking.

    @property
    def derived(self):
        return 3 * self.property_source

    @staticmethod
    def halve_value(value):
        return value / 2

    def dynamics(self):  # This name must not collide with an attribute of CompiledEnv.
        return (
            self.array[self.index]
            + self.strided[0, 1]
            + self.list_value[0]
            + self.pair[1]
            + self.rows[1][0]
            + self.mask[0]
        )

    def compute_reward(self):
        scalar_sum = (
            self.float_value
            + double_value(self.int_value)
            + self.flag
            + self.halve_value(self.class_value)
            + self.derived
        )
        nested_sum = self.motor.coil.compute_field() + self.limits.high + self.action_space.high[0]
        return scalar_sum + nested_sum + self.dynamics() + self.compute_base_reward()


@pytest.mark.parametrize(
    "change",
    [
        "env.float_value = 2.5",
        "env.float_value = 3",
        "env.int_value = 4",
        "env.flag = False",
        "env.property_source = 2.0",
        "env.class_value = 5.0",
        "patch(type(env), 'class_value', 5.0)",
        "env.array[0] = 7",
        "env.array = np.full(5, 7.0)",
        "env.strided[0, 1] = 7",
        "env.list_value[0] = 7.0",
        "env.pair = (1.0, 7.0, 2.0)",
        "env.rows[1][0] = 7",
        "env.motor.coil.turns = 5",
        "env.motor = Motor(Coil(5))",
        "env.limits = Limits(0.0, 7.0)",
        "env.action_space.high[0] = 7",
        "env.action_space = spaces.Box(-7, 7, (1,))",
    ],
)
def test_parameter_change_applies_at_next_step_without_recompilation(change, monkeypatch):
    env = ParameterSumEnv()
    original_reward = get_first_reward(env)
    assert original_reward == env.compute_reward() and not hasattr(env, "action_masks")
    with event.install_recorder("numba:compile") as compile_events:
        exec(change, {**globals(), "env": env, "patch": monkeypatch.setattr})
        assert env.step(UNIT_ACTION)[1] == env.compute_reward() != original_reward
    assert not compile_events.buffer


def test_changing_int_parameter_to_float_preserves_state():
    env = ParameterSumEnv()
    get_first_reward(env)
    env.state, env.int_value = 8.0, 0.25
    observation, reward, *_ = env.step(UNIT_ACTION)
    assert observation == 8 and reward == env.compute_reward()


def test_reset_options_apply_to_one_reset(monkeypatch):
    env = ParameterSumEnv()
    assert env.reset(options={"class_value": 4.0})[0] == 4 and env.reset()[0] == 1
    monkeypatch.setattr(ParameterSumEnv, "class_value", 6.0)
    assert env.reset()[0] == 6
    for name in ("misspelled_name", "derived"):
        with pytest.warns(UserWarning, match=name):
            assert env.reset(options={name: 4.0})[0] == 6


def test_out_of_bounds_index_raises():
    env = ParameterSumEnv()
    env.index = 2
    with pytest.raises(IndexError, match="set compiles = False on ParameterSumEnv"):
        get_first_reward(env)


# Notebooks


def run_cell(source, namespace):
    """Execute ``source`` in ``namespace`` as IPython does, under a file name that exists only in ``linecache``."""
    source, file = textwrap.dedent(source), f"<cell {len(linecache.cache)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), namespace)
    return namespace


def create_notebook_namespace():
    cell = """
        import random
        import numpy as np
        import scipy.special
        from gymnasium.spaces import Box, Discrete
        from numpy.random import normal
        from scipy.integrate import solve_ivp
        from sb3_pg.envs import CompiledEnv

        class NotebookEnv(CompiledEnv):
            observation_space = action_space = Box(-9, 9, (1,))
            gain, table, label, weights = 1.0, {"a": 1.0}, "steel", np.ones(2)

            def start(self, rng):
                return np.zeros(1)

            def transition(self, state, action, rng):
                return state, 0.0, False
    """
    return run_cell(cell, {"__name__": "__main__"})


def test_redefined_notebook_code_and_constants_trigger_recompilation():
    cell = """
        class CustomEnv(NotebookEnv):
            def transition(self, state, action, rng):
                return state, {} * self.gain * get_bonus(), False
    """
    namespace, config = create_notebook_namespace(), ModuleType("config")
    config.UNIT = 1.0
    namespace.update(config=config, TABLE=np.ones(1), gain=0.0)
    run_cell("def get_bonus(): return TABLE[0] * config.UNIT", namespace)
    env = run_cell(cell.format(1), namespace)["CustomEnv"]()
    assert get_first_reward(env) == 1
    with event.install_recorder("numba:compile") as compile_events:
        namespace["gain"] = 5.0  # A global with the same name as a parameter.
        assert get_first_reward(env) == 1
    assert not compile_events.buffer
    changes = {"TABLE[0] = 3": 3, "config.UNIT = 5.0": 15, "def get_bonus(): return 7.0": 7}
    for change, reward in changes.items():
        run_cell(change, namespace)
        assert env.step(UNIT_ACTION)[1] == reward
    redefined = run_cell(cell.format(2), namespace)["CustomEnv"]()
    assert (get_first_reward(redefined), get_first_reward(env)) == (14, 7)
    assert get_first_reward(cloudpickle.loads(cloudpickle.dumps(redefined))) == 14


def test_changed_closure_variable_triggers_recompilation():
    class CustomEnv(ConstantRewardEnv):
        action_space = Spring.action_space

        def compute_reward(self):
            return closure_reward

    env, closure_reward = CustomEnv(), 1.0
    assert get_first_reward(env) == 1
    closure_reward = 2.0
    assert env.step(UNIT_ACTION)[1] == 2


# Error messages


@pytest.mark.parametrize(
    "line, reason",
    [
        ("return solve_ivp(abs, (0, 1), state).y[:, -1], 0.0, False", "SciPy"),
        ("return state, scipy.special.erf(1.0), False", "scipy.special"),
        ("return state, rng.choice(3), False", "rng has no choice"),
        ("return state, rng.integers(3), False", "both low and high"),
        ("return state, self.table['a'], False", "self.table is a dict"),
        ("return state, 0.0, self.label == 'wood'", "self.label is a str"),
        ("self.gain = 2.0", "sets self.gain"),
        ("self.clock = 2.0", "sets self.clock"),
        ("self.weights[0] = 2.0", "read-only"),
        ("return self.state, 0.0, False", "argument state"),
        ("return super().transition(state, action, rng)", "base class method"),
        ("return state, 0.0", "tuple of 3 values"),
        ("return state, 0.0, False, False, {}", "tuple of 3 values"),
        ("if state[0] > 0: return 0.0, 0.0, True", "return type"),
        ("return state, self.cost(), False", "self.cost does not exist"),
        ("return state, cost, False", "'cost' is not defined"),
        ("return state, sum(x for x in state), False", "write a list"),
        ("breakpoint()", "debugger"),
        ("return state, self.np_random.normal(), False", "argument rng"),
        ("return self.action_space.sample(), 0.0, False", "argument rng"),
        # Numba would compile these without an error.
        ("return state, np.random.normal(), False", "np.random.normal. Sample from the argument rng"),
        ("return state, normal(), False", "argument rng"),
        ("return state, random.random(), False", "argument rng"),
        ("counts = np.array([0, 0]); counts[0] += 0.1 * action[0]", "truncates the value"),
    ],
)
def test_unsupported_code_raises_with_reason_and_source_line(line, reason):
    cell = f"""
        class CustomEnv(NotebookEnv):
            def transition(self, state, action, rng):
                {line}
                return state, 0.0, False
    """
    env = run_cell(cell, create_notebook_namespace())["CustomEnv"]()
    with pytest.raises(TypeError, match="CustomEnv cannot be compiled") as caught:
        env.reset()
    message = str(caught.value)
    assert reason in message and len(message) < 600 and "compiles = False" in message
    assert line in message or (reason == "return type" and "return state, 0.0, False" in message)


@pytest.mark.parametrize(
    "members, message",
    [
        ("start = CompiledEnv.start", "must implement the method start"),
        ("transition = CompiledEnv.transition", "must implement the method transition"),
        ("start = (0, 0)", "start must be a method"),
        (
            "def transition(self, state, action): return state, 0.0, False",
            "positional argument.*\n.*\n.*def transition",
        ),
        ("def transition(self, state, action, rng): pass", "tuple of 3 values.*\n.*\n.*def transition"),
        ("def start(self, rng): return {'x': 0.0}", "start must return a number or an array"),
        ("def observe(self, state, rng): return None", "observe must return only numbers"),
        ("observation_space = None", "observation_space must be"),
        ("speed = property(lambda self: self.state[0]); start = lambda self, rng: rng and self.speed", "self.state"),
    ],
)
def test_invalid_class_member_raises_with_member_name(members, message):
    env = run_cell(f"class CustomEnv(NotebookEnv):\n    {members}", create_notebook_namespace())["CustomEnv"]()
    env.state = np.zeros(1)
    with pytest.raises(TypeError, match=message):
        env.compiled_dynamics()


class InvalidOutputEnv(CompiledEnv):
    """An environment in which each action causes a different invalid return value."""

    observation_space = spaces.Box(0, 255, (2,), np.uint8)
    action_space = spaces.Discrete(6)

    def start(self, rng):
        return np.array([0, 0])

    def transition(self, state, action, rng):
        return np.full(3 if action == 0 else 2, 0.5 if action == 1 else action), np.zeros(1 + (action == 2)), False

    def observe(self, state, rng):
        return state[:1] if state[0] == 3 else state + 300 * (state[0] == 4)

    def mask(self, state):
        return np.ones(5)


@pytest.mark.parametrize("compiles", [True, False])
@pytest.mark.parametrize(
    "action, message",
    list(
        enumerate(
            ["same size as the first state", "write 0.0", "scalar reward", "as observation_space", "dtype", "mask must"]
        )
    ),
)
def test_output_with_invalid_size_or_dtype_raises(action, message, compiles):
    env = InvalidOutputEnv()
    env.compiles = compiles
    env.reset()
    with pytest.raises(ValueError, match=message):
        env.step(action)
        env.action_masks()
