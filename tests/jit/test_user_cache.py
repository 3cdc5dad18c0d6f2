"""The disk cache of user code: a second process compiles nothing, and no edit can load a stale entry."""

import importlib
import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from numba.core.typing import templates

from sb3_pg.jit.caching import fingerprint, storage
from sb3_pg.jit.errors import CompilationError
from sb3_pg.optimizers.learner import CoefficientLearner, Learner
from sb3_pg.optimizers.step_rules import StepRule
from sb3_pg.rules.actor_critic import EpisodicActorCritic

CONFIG_SOURCE = "BONUS = 1.0\n"
ENV_SOURCE = """
import enum
from collections import namedtuple
import numpy as np
from gymnasium.spaces import Box
from sb3_pg.envs import CompiledEnv
import cached_config

GAIN = 2.0
TABLE = np.array([1.0, 3.0])
LIMITS = namedtuple("Limits", "low high")(0.5, 4.0)
reduce = np.sum

class Mode(enum.IntEnum):
    FAST = 6

def compute_inner(x):
    return x + 7.0

def compute_outer(x, scale=8.0):
    return scale * compute_inner(x)

def create_closure(offset):
    return lambda x: x + offset

shift = create_closure(9.0)

class Motor:
    def compute_torque(self):
        return 11.0

class Base(CompiledEnv):
    def compute_drag(self):
        return 12.0

class Env(Base):
    observation_space = action_space = Box(-1, 1, (1,))
    motor = Motor()

    def start(self, rng):
        return 0.0

    def transition(self, state, action, rng):
        reward = GAIN + reduce(TABLE) + LIMITS.high + cached_config.BONUS + Mode.FAST.value
        reward += compute_outer(shift(state))
        return state, reward + self.motor.compute_torque() + self.compute_drag() + 13.0, False
"""
#: Maps a kind of edit to the text that it replaces, and the replacement.
EDITS = {
    "literal": ("13.0", "14.0"),
    "operator": ("GAIN + reduce", "GAIN - reduce"),
    "constant": ("GAIN = 2.0", "GAIN = 2.5"),
    "array": ("3.0]", "3.5]"),
    "named tuple": ('"low high"', '"high low"'),
    "library function": ("np.sum", "np.prod"),
    "enum": ("FAST = 6", "FAST = 5"),
    "helper of a helper": ("7.0", "7.5"),
    "default argument": ("8.0", "8.5"),
    "closure": ("9.0", "9.5"),
    "method of a parameter": ("11.0", "11.5"),
    "inherited method": ("12.0", "12.5"),
    "attribute of a module": ("BONUS = 1.0", "BONUS = 1.5"),
}
RULE_SOURCE = """
from sb3_pg.algorithms import PolicyGradient
from sb3_pg.rules import Rule

INCREMENT = 2.0

def compute_increment():
    return 3.0 * INCREMENT

class CountingRule(Rule):
    total: float = 0.0

    def scale(self, x):
        return 5.0 * x

    def learn(self, config, transition):
        self.total += self.scale(compute_increment())

class Counting(PolicyGradient):
    rule_class = CountingRule
"""
SECOND_PROCESS_SCRIPT = """
from numba.core.event import install_recorder
import cached_env, cached_rule
with install_recorder("numba:compile") as events:
    env = cached_env.Env()
    env.reset()
    total = cached_rule.Counting("LinearPolicy", "CartPole-v1").learn(2).rule.total
    print(env.step([0.0])[1], total, [event.data["dispatcher"].py_func.__qualname__ for _, event in events.buffer])
"""


@pytest.fixture(scope="module")
def module_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("user_code")


@pytest.fixture
def import_source(module_directory, monkeypatch):
    """Return a function that writes a module to a fixed path and imports it again. All tests share one cache."""
    directories = [module_directory / "sb3_pg", *storage.list_directories()]
    monkeypatch.setattr(storage, "list_directories", lambda: directories)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(module_directory)

    def write_and_import(name, source):
        (module_directory / f"{name}.py").write_text(source)
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    return write_and_import


def compute_reward(env_class, compiles=True):
    env = env_class()
    env.compiles = compiles
    env.reset()
    return env.step([0.0])[1]


def import_env(import_source, old="", new=""):
    import_source("cached_config", CONFIG_SOURCE.replace(old, new))
    return import_source("cached_env", ENV_SOURCE.replace(old, new)).Env


def list_user_entries(directory):
    return set(directory.glob("sb3_pg/user/*.kernel"))


@pytest.mark.parametrize("edit", EDITS)
def test_edited_env_never_loads_the_previous_code(edit, import_source, module_directory):
    original_reward = compute_reward(import_env(import_source))
    entries = list_user_entries(module_directory)
    edited_class = import_env(import_source, *EDITS[edit])
    assert compute_reward(edited_class) == compute_reward(edited_class, compiles=False) != original_reward
    assert entries and entries < list_user_entries(module_directory)


def compute_total(import_source, old="", new=""):
    module = import_source("cached_rule", RULE_SOURCE.replace(old, new))
    return module.Counting("LinearPolicy", "CartPole-v1").learn(2).rule.total


@pytest.mark.parametrize("old, new, expected", [("2.0", "1.0", 30), ("3.0", "1.0", 20), ("5.0", "1.0", 12)])
def test_edited_rule_never_loads_the_previous_code(old, new, expected, import_source):
    assert compute_total(import_source) == 60
    assert compute_total(import_source, old, new) == expected


def test_second_process_compiles_nothing(import_source, module_directory):
    reward, total = compute_reward(import_env(import_source)), compute_total(import_source)
    variables = {"NUMBA_CACHE_DIR": str(module_directory), "PYTHONDONTWRITEBYTECODE": "1"}
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    process = subprocess.run(
        [sys.executable, "-c", SECOND_PROCESS_SCRIPT], env=os.environ | variables, capture_output=True, text=True
    )
    assert process.stdout.startswith(f"{reward} {total} "), process.stderr
    assert not any(name in process.stdout for name in ("transition", "take_step", "learn", "run_update"))


def test_rejected_env_is_not_cached(import_source, module_directory):
    """The check for truncation reads Numba's types, which a loaded kernel lacks."""
    entries = list_user_entries(module_directory)
    truncating_statement = "counts = np.array([0]); counts[0] = state + 0.5; reward = GAIN"
    with pytest.raises(CompilationError, match="truncates"):
        compute_reward(import_env(import_source, "reward = GAIN", truncating_statement))
    assert list_user_entries(module_directory) == entries


def define_function(body, **constants):
    exec(f"def read_constant(x): return {body}", namespace := {"__name__": "user_module", **constants})
    return namespace["read_constant"]


def test_value_without_description_prevents_caching(import_source):
    config = import_source("cached_config", CONFIG_SOURCE)
    assert fingerprint.compute_fingerprint(define_function("config.BONUS", config=config))
    assert fingerprint.compute_fingerprint(define_function("(alias := config) and alias.BONUS", config=config)) is None
    assert fingerprint.compute_fingerprint(define_function("f(x)", f=numba.njit(lambda x: x))) is None


def test_attribute_that_a_module_computes_prevents_caching(import_source):
    config = import_source("cached_config", "def __getattr__(name): return 1.0")
    assert fingerprint.compute_fingerprint(define_function("config.BONUS", config=config)) is None


def test_patched_stock_method_prevents_caching(monkeypatch):
    """The patch is in a base class of the first class, and in the class of a field of the second."""
    monkeypatch.setattr(fingerprint, "_first_fingerprints", {})
    monkeypatch.setattr(Learner, "ascend", lambda *arguments: None)
    assert [fingerprint.compute_fingerprint(cls) for cls in (CoefficientLearner, EpisodicActorCritic)] == [None, None]
    assert fingerprint.compute_fingerprint(StepRule)


def test_fingerprint_distinguishes_values_that_compare_equal():
    values = [1, 1.0, True, np.float32(1), np.int8(1), (1,), (1.0,), np.ones(1), np.ones((1, 1)), 0.0, -0.0]
    assert len({fingerprint.compute_fingerprint(define_function("C", C=value)) for value in values}) == len(values)


def test_function_has_no_fingerprint_once_a_constant_has_changed():
    function = define_function("TABLE[0]", TABLE=(table := np.zeros(1)))
    assert fingerprint.compute_fingerprint(function)
    for value in (1.0, 0.0):
        table[0] = value
        assert fingerprint.compute_fingerprint(function) is None


def test_foreign_overload_prevents_caching(monkeypatch):
    def register_overload(function):
        template = templates.make_overload_template(function, lambda *arguments: None, {}, True, "never")
        monkeypatch.setattr(templates.builtin_registry, "functions", [template])

    register_overload(helper := define_function("x"))
    assert fingerprint.compute_fingerprint(define_function("helper(x)", helper=helper)) is None
    assert not fingerprint.has_foreign_overloads()
    register_overload(np.polyval)
    assert fingerprint.has_foreign_overloads()


def test_oldest_user_entries_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "list_directories", lambda: [tmp_path])
    monkeypatch.setattr(storage, "MAX_USER_ENTRIES", 3)
    for index in range(4):
        storage.write_entry(f"user/{index}.kernel", b"key", b"payload")
        os.utime(tmp_path / f"user/{index}.kernel", (index, index))
    assert sorted(path.stem for path in tmp_path.glob("user/*")) == ["2", "3"]
