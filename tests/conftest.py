"""Environment variables for all tests and their subprocesses, and fixtures that run ``sb3-pg`` commands."""

import gc
import json
import os
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

# Use one thread, and disable windows, audio and downloads.
for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ[variable] = "1"
os.environ.update(MPLBACKEND="Agg", SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy", HF_HUB_OFFLINE="1")

# This server imports torch once and forks for each command, which saves several seconds per command.
# The test process does not import the Zoo, which would replace Gymnasium's TimeLimit for all other tests.
FORK_SERVER_SOURCE = """
import gc, json, os, sys
sys.path.pop(0)  # Like the sb3-pg script, start without the working directory.
import numpy, rl_zoo3.enjoy, rl_zoo3.plots, rl_zoo3.train, sb3_pg.algorithms
from sb3_pg.cli import main
gc.freeze()

def serve_requests():
    for line in sys.stdin:
        children = []
        for directory, output, argv in json.loads(line):
            if (pid := os.fork()) == 0:
                return directory, output, argv
            children.append(pid)
        print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children]), flush=True)
    os._exit(0)

directory, output, argv = serve_requests()
numpy.random.seed()  # Otherwise all child processes would draw the same default --seed.
os.chdir(directory)
file = os.open(output, os.O_WRONLY | os.O_CREAT)
os.dup2(file, 1), os.dup2(file, 2)
main(argv)
"""

# The source of a user module that registers environments, for --gym-packages.
USER_ENVS_SOURCE = """
import signal
import gymnasium as gym
import numpy as np

class Constant(gym.Env):
    # Returns a constant reward, except for NaN at step nan_step. Steps are counted over all instances in the process.
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}
    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))
    step_count = 0

    def __init__(self, reward=1.0, nan_step=None, render_mode=None):
        self.reward, self.nan_step, self.render_mode = reward, nan_step, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        Constant.step_count += 1
        return self.reset()[0], np.nan if Constant.step_count == self.nan_step else self.reward, False, False, {}

    def render(self):
        return np.full((16, 16, 3), 20 * self.reward, np.uint8)

class Masked(Constant):
    action_space = gym.spaces.Discrete(3)

    def reset(self, **kwargs):
        self.mask = np.array([False, False, True])  # The mask does not exist before the first reset.
        return super().reset(**kwargs)

    def action_masks(self):
        return self.mask

    def step(self, action):
        if action != 2:
            raise RuntimeError(f"Expected the only valid action 2, got {action}")
        return super().step(action)

class MaskedMixed(Masked):
    action_space = gym.spaces.Dict(amount=Constant.action_space, choice=Masked.action_space)

    def step(self, action):
        assert self.action_space.contains(action)
        return super().step(action["choice"])

class ActionReward(Constant):
    action_space = gym.spaces.Discrete(2)

    def step(self, action):
        return self.reset()[0], float(action), False, False, {}

class StepError(Constant):
    def step(self, action):
        raise ValueError("Simulated error in user code")

class MaskedBox(Constant):
    def action_masks(self):
        return np.array([True])

class RandomObservation(Constant):
    # Returns random observations from the given space.
    def __init__(self, space, **kwargs):
        super().__init__(**kwargs)
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        return self.observation_space.sample(), {}

class Sigterm(Constant):
    # Raises SIGTERM twice during step sigterm_step, as the `timeout` command does.
    def __init__(self, sigterm_step=None, **kwargs):
        super().__init__(**kwargs)
        self.sigterm_step = sigterm_step

    def step(self, action):
        result = super().step(action)
        if Constant.step_count == self.sigterm_step:
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
        return result

dict_space = gym.spaces.Dict(level=Constant.observation_space, mode=gym.spaces.Discrete(3))
text_space = gym.spaces.Dict(order=gym.spaces.Text(4))
for name, space in dict(Dict=dict_space, NestedDict=gym.spaces.Dict(inner=dict_space), Text=text_space).items():
    gym.register(f"{name}-v0", RandomObservation, max_episode_steps=5, kwargs=dict(space=space))
for env_class in (Constant, Masked, MaskedBox, MaskedMixed, ActionReward, StepError, Sigterm):
    gym.register(f"{env_class.__name__}-v0", env_class, max_episode_steps=5)
gym.register("my/NoTimeLimit-v0", Constant)
"""


#: The prefixes of the test files that train for long, compile user code or start processes.
SLOW_PATH_PREFIXES = (
    *("cli", "compare", "compatibility", "convergence", "export", "policies", "precompile", "warm_start", "zoo"),
    *(f"algorithms/test_{name}" for name in ("ddpg", "mixed", "option", "random", "saving", "sb3", "threads")),
    *(f"loop/test_{name}" for name in ("compiled_loop", "diagnostics", "learn", "vector_envs")),
    *(f"jit/test_{name}" for name in ("memory_safety", "semantics", "user_cache")),
    *("analysis/test_explain", "analysis/test_gradient", "documentation/test_guides", "documentation/test_published"),
    *("envs/test_compiled_env", "estimators/test_observation", "estimators/test_outliers", "inference/test_episode"),
    *("rules/test_extending", "rules/test_theorems"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.relative_to(Path(__file__).parent).as_posix().startswith(SLOW_PATH_PREFIXES):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full garbage collection scans the objects of torch and of every test module.


@pytest.fixture(autouse=True)
def hide_other_test_modules(request, monkeypatch):
    """Keep ``compare`` from digesting the values of all test modules as user code, which takes a second per call."""
    if (dependencies := sys.modules.get("sb3_pg.compare.storage.dependencies")) is not None:
        capture_module = dependencies.DependencyTracker._capture_module

        def capture_unless_hidden(tracker, module):
            if module is request.module or not module.__name__.rpartition(".")[2].startswith("test_"):
                capture_module(tracker, module)

        monkeypatch.setattr(dependencies.DependencyTracker, "_capture_module", capture_unless_hidden)


@pytest.fixture(scope="session")
def command_launcher():
    """A function that runs (directory, output_path, argv) jobs concurrently, and returns their exit codes."""

    def spawn_jobs(jobs):
        with ExitStack() as stack:
            children = [
                subprocess.Popen(
                    [sys.executable, "-m", "sb3_pg", *argv],
                    cwd=directory,
                    stdout=stack.enter_context(open(output, "w")),
                    stderr=subprocess.STDOUT,
                )
                for directory, output, argv in jobs
            ]
            return [child.wait() for child in children]

    def fork_jobs(jobs):
        print(json.dumps(jobs), file=server.stdin, flush=True)
        return json.loads(server.stdout.readline())

    if sys.platform != "linux":  # forking after torch's import is safe only on Linux
        yield spawn_jobs
        return
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, "-c", FORK_SERVER_SOURCE], **pipes) as server:
        yield fork_jobs


@pytest.fixture
def sb3_pg_command(command_launcher, tmp_path, tmp_path_factory):
    """
    A function that runs ``sb3-pg`` command lines concurrently in subprocesses, and returns their combined output.

    The working directory is ``tmp_path``, which initially contains only ``my_envs.py``. With ``fails=True``, every
    command must exit with a nonzero code.
    """

    (tmp_path / "my_envs.py").write_text(USER_ENVS_SOURCE)

    def run_commands(*lines, fails=False):
        outputs = [tmp_path_factory.mktemp("command") / "output.txt" for _ in lines]
        jobs = [(str(tmp_path), str(output), shlex.split(line)) for output, line in zip(outputs, lines, strict=True)]
        exit_codes = command_launcher(jobs)
        text = "".join(output.read_text(errors="replace") for output in outputs)
        assert all((code != 0) == fails for code in exit_codes), f"exit codes {exit_codes}:\n{text}"
        return text

    return run_commands
