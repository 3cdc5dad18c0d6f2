"""A stored run is reused only while the files, variables and module values that it read are unchanged."""

import importlib
import os
import shutil
import sys
import textwrap

import gymnasium as gym
import pytest
from gymnasium.envs.classic_control import AcrobotEnv
from matplotlib import get_data_path

from sb3_pg.compare import compare
from sb3_pg.compare.execution import pool

OPTIONS = {"n_timesteps": 4, "seeds": 1, "evaluations": 1, "eval_episodes": 1, "workers": 1}
ENV_SOURCE = """
import ctypes, functools, glob, os, pathlib, sqlite3, subprocess, sys, tempfile, threading
import gymnasium as gym, numpy as np, pandas as pd
import market_settings

{definitions}

class Market(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    price = 1

    def __init__(self):
        {constructor}

    def reset(self, *, seed=None, options=None):
        return self.observation_space.low, {{}}

    def step(self, action):
        return self.observation_space.low, float({reward}), True, False, {{}}

gym.register("Market-v0", "market_env:Market", disable_env_checker=True)
"""
LRU_CACHE = "@functools.lru_cache({})\ndef load_price(): return np.loadtxt('price.csv')"
DICT_CACHE = """
CACHE = {}
def load_price():
    if not CACHE:
        CACHE["price"] = np.loadtxt("price.csv")
    return CACHE["price"]
"""
GLOBAL_CACHE = """
PRICE = None
def load_price():
    global PRICE
    PRICE = PRICE or np.loadtxt("price.csv")
    return PRICE
"""


def unload_modules():
    """Remove the project's modules, as a restart of Python would."""
    for name in [name for name in sys.modules if name.startswith("market_")]:
        del sys.modules[name]
    gym.registry.pop("Market-v0", None)
    importlib.invalidate_caches()


class UserProject:
    """A user's working directory, with the module ``market_env``."""

    def __init__(self, directory):
        self.directory = directory
        self.write_file("price.csv", "1")
        self.write_file("market_settings.py", "PRICE = 1\nCONFIG = {'price': 1}")

    def write_file(self, name, text):
        (self.directory / name).parent.mkdir(exist_ok=True)
        (self.directory / name).write_text(text)
        importlib.invalidate_caches()

    def write_env(self, reward="self.price", constructor="pass", definitions=""):
        source = ENV_SOURCE.format(reward=reward, constructor=constructor, definitions=textwrap.dedent(definitions))
        self.write_file("market_env.py", source)

    def run_comparison(self, **options):
        """Run a comparison and return its runs table. A repeated run has different ``seconds``."""
        self.result = compare(["ars"], ["market_env:Market-v0"], out="out", **(OPTIONS | options))
        assert set(self.result.runs.status) == {"finished"}, self.result.runs.reason.tolist()
        return self.result.runs

    def assert_score_and_reuse(self, expected_score, **options):
        runs = self.run_comparison(**options)
        assert set(runs.score) == {expected_score}
        assert self.run_comparison(**options).seconds.equals(runs.seconds)


@pytest.fixture
def project(tmp_path, monkeypatch, disable_figures):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield UserProject(tmp_path)
    unload_modules()


@pytest.mark.parametrize(
    "source",
    [
        {"constructor": "self.price = np.loadtxt('price.csv')"},
        {"constructor": "self.price = pd.read_csv('price.csv', header=None).iloc[0, 0]"},
        {"reward": "pathlib.Path(__file__).with_name('price.csv').read_text()"},
        {"reward": "load_price()", "definitions": LRU_CACHE.format(None)},
        {"constructor": "self.price = load_price()", "definitions": LRU_CACHE.format(None)},
        {"constructor": "self.price = load_price()", "definitions": LRU_CACHE.format(8)},
        {"constructor": "self.price = load_price()", "definitions": DICT_CACHE},
        {"constructor": "self.price = load_price()", "definitions": GLOBAL_CACHE},
        {"reward": "__import__('market_late').PRICE"},
    ],
    ids=["numpy", "pandas", "pathlib", "worker cache", "cache", "bounded cache", "dict", "global", "late import"],
)
def test_edited_data_file_repeats_every_run(project, source):
    project.write_env(**source)
    project.write_file("market_late.py", "import numpy\nPRICE = numpy.loadtxt('price.csv')")
    project.assert_score_and_reuse(1, seeds=2)
    project.write_file("price.csv", "2")
    project.assert_score_and_reuse(2, seeds=2)
    runs = project.result.runs
    unload_modules()
    assert project.run_comparison(seeds=2).seconds.equals(runs.seconds)


@pytest.mark.parametrize("definitions", ["PRICE = np.loadtxt('price.csv')", LRU_CACHE.format(8) + "\nload_price()"])
def test_file_read_before_comparison_is_tracked_by_value(project, definitions):
    project.write_env("load_price()" if "cache" in definitions else "PRICE", definitions=definitions)
    for price in (1, 2):
        project.write_file("price.csv", str(price))
        importlib.import_module("market_env")
        project.assert_score_and_reuse(price)
        unload_modules()


@pytest.mark.parametrize(
    "reward",
    [
        "1 + os.path.exists('data/bonus.csv')",
        "1 + pathlib.Path('data', 'bonus.csv').is_file()",
        "1 + len(glob.glob('data/b*.csv'))",
        "len(list(pathlib.Path('data').iterdir()))",
        "read_bonus()",
    ],
)
def test_new_file_repeats_the_run(project, reward):
    definitions = """
    def read_bonus():
        try:
            with open("data/bonus.csv"):
                return 2
        except FileNotFoundError:
            return 1
    """
    project.write_env(reward, definitions=definitions)
    project.write_file("data/other.csv", "")
    project.assert_score_and_reuse(1)
    project.write_file("data/bonus.csv", "")
    project.assert_score_and_reuse(2)


def test_environment_variable_is_tracked_only_if_read(project, monkeypatch):
    project.write_env("os.getenv('MARKET_PRICE', 1)")
    runs = project.run_comparison()
    monkeypatch.setenv("MARKET_UNUSED", "1")
    assert project.run_comparison().seconds.equals(runs.seconds)
    monkeypatch.setenv("MARKET_PRICE", "-123456.5")
    project.assert_score_and_reuse(-123456.5)
    assert not any("123456.5" in path.read_text() for path in project.directory.glob("out/code_versions/*"))


@pytest.mark.parametrize(
    "reward, statement",
    [
        ("market_settings.PRICE", "settings.PRICE = -5"),
        ("vars(market_settings)['PRI' + 'CE'.strip()]", "settings.PRICE = -5"),
        ("market_settings.CONFIG['price']", "settings.CONFIG['price'] = -5"),
        ("getattr(market_settings, 'DISCOUNT', 1)", "settings.DISCOUNT = -5"),
        ("self.price", "env.Market.price = -5"),
    ],
)
def test_value_set_by_the_script_repeats_the_run(project, reward, statement):
    project.write_env(reward)
    project.assert_score_and_reuse(1)
    exec(statement, {"settings": sys.modules["market_settings"], "env": sys.modules["market_env"]})
    project.assert_score_and_reuse(-5)


def test_value_read_by_compiled_code_repeats_the_run(project):
    source = """
    import market_settings as settings
    from gymnasium import spaces
    from sb3_pg.envs import CompiledEnv

    class Market(CompiledEnv):
        observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

        def start(self, rng):
            return 0.5

        def transition(self, state, action, rng):
            return state, settings.PRICE, True
    """
    notebook = {"__name__": "__main__"}
    exec(textwrap.dedent(source), notebook)
    seconds = []
    for price in (1.0, -5.0, -5.0):
        notebook["settings"].PRICE = price
        runs = compare(["ac"], [notebook["Market"]], out="out", **OPTIONS).runs
        assert runs.score.item() == price
        seconds.append(runs.seconds.item())
    assert seconds[1] == seconds[2]


def test_spawned_worker_gets_the_scripts_values(project, monkeypatch):
    monkeypatch.setattr(pool, "_get_start_method", lambda: "spawn")
    project.write_file("market_late.py", "PRICE = 1")
    reward = "market_settings.PRICE * CONFIG['price'] * self.price * __import__('market_late').PRICE"
    project.write_env(reward, definitions="from market_settings import CONFIG")
    env, settings, late = map(importlib.import_module, ("market_env", "market_settings", "market_late"))
    settings.PRICE, settings.CONFIG["price"], env.Market.price, late.PRICE = -5, 2, 3, 7
    project.assert_score_and_reuse(-210)


def test_value_of_a_module_that_a_controller_imported_first_reaches_the_worker(project):
    project.write_file("market_late.py", "PRICE = 1\ndef act(observation): return [0]")
    project.write_env("__import__('market_late').PRICE")
    project.assert_score_and_reuse(1, controllers=["market_late:act"])
    sys.modules["market_late"].PRICE = -5
    project.assert_score_and_reuse(-5, controllers=["market_late:act"])


def test_constant_of_a_library_environment_repeats_the_run(project, monkeypatch):
    def run_acrobot():
        return compare(["ars"], ["Acrobot-v1"], out="out", eval_max_steps=5, **OPTIONS).runs.seconds.item()

    seconds = run_acrobot()
    assert run_acrobot() == seconds
    monkeypatch.setattr(AcrobotEnv, "LINK_MASS_1", 2.0)
    assert run_acrobot() != seconds


def test_module_edited_after_its_import_is_not_reused_without_bytecode_files(project):
    project.write_env("market_settings.PRICE")
    importlib.import_module("market_env")
    project.write_file("market_settings.py", "PRICE = 3\nCONFIG = {'price': 1}")
    assert project.run_comparison().score.item() == 1
    unload_modules()
    project.assert_score_and_reuse(3)


@pytest.mark.parametrize("argument", ["'font.ttf'", "'{}.ttf'.format('font')", "font=self.font_path"])
def test_file_opened_by_native_code_repeats_the_run(project, argument):
    fonts = os.path.join(get_data_path(), "fonts", "ttf")
    # FreeType opens the file in C.
    reward = f"len(ImageFont.truetype({argument}).getname()[0])"
    project.write_env(reward, "type(self).font_path = 'font.{}'.format('ttf')", "from PIL import ImageFont")
    for file_name, family in (("DejaVuSans.ttf", "DejaVu Sans"), ("DejaVuSerif.ttf", "DejaVu Serif")):
        shutil.copy(os.path.join(fonts, file_name), "font.ttf")
        project.assert_score_and_reuse(len(family))


@pytest.mark.parametrize(
    "source, cause",
    [
        ({"constructor": "subprocess.run([sys.executable, '-Sc', ''], check=True)"}, "subprocess"),
        ({"definitions": "PRICES = (price for price in [1])"}, "values of market_env"),
    ],
)
def test_unverifiable_input_is_reported_and_never_reused(project, source, cause):
    project.write_env(**source)
    runs = project.run_comparison()
    assert f"were read: {cause}." in project.result.report.read_text(encoding="utf-8")
    assert not project.run_comparison().seconds.equals(runs.seconds)


def test_outputs_counters_and_unrelated_modules_do_not_prevent_reuse(project):
    definitions = """
    LOCK, COUNTS = threading.Lock(), {"instances": 0}
    def write_outputs():
        COUNTS["instances"] += 1
        with LOCK, open("log.txt", "a") as log, tempfile.TemporaryDirectory() as directory:
            log.write("created")
            shutil.copy2("price.csv", directory)
            return np.loadtxt(os.path.join(directory, "price.csv"))
    import shutil
    """
    project.write_env(constructor="self.price = write_outputs()", definitions=definitions)
    project.write_file("market_plots.py", "import time\nSTART = time.time()\nROWS = (row for row in [])")
    importlib.import_module("market_plots")
    runs = project.run_comparison()
    unload_modules()
    importlib.import_module("market_plots")
    assert project.run_comparison().seconds.equals(runs.seconds)
