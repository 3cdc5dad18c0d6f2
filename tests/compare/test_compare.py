"""End-to-end comparisons: outputs, resumption, worker failures and invalid input."""

import csv
import io
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import redirect_stdout, suppress
from html.parser import HTMLParser

import gymnasium as gym
import pytest

from sb3_pg import cli
from sb3_pg.cli.compare import main
from sb3_pg.compare import Variant, compare
from sb3_pg.compare.execution import runner
from sb3_pg.compare.storage import store

SMALL_OPTIONS = {
    "n_timesteps": 60,
    "seeds": 2,
    "evaluations": 2,
    "eval_episodes": 2,
    "eval_max_steps": 30,
    "workers": 1,
}
MARKUP_NAME = '=<script>"x" [b]$\\y$'


def read_run_records(out):
    """Read each ``run.json``, keyed by directory. A repeated run differs in its worker and its seconds."""
    return {str(path.parent.relative_to(out)): json.loads(path.read_text()) for path in out.glob("*/*/run.json")}


def make_cartpole_factory(on_second_seed):
    """Return a factory whose environment calls ``on_second_seed`` at step 50 of the second run."""

    class CallbackWrapper(gym.Wrapper):
        steps = 0

        def reset(self, *, seed=None, options=None):
            self.first_seed = self.first_seed if seed is None else seed
            return super().reset(seed=seed)

        def step(self, action):
            self.steps += 1
            if self.first_seed == 1000 and self.steps == 50:
                on_second_seed()
            return super().step(action)

    return lambda: CallbackWrapper(gym.make("CartPole-v1"))


def build_kill_callback(token_path):
    """Return a function that kills the first process that calls it. The token is a directory, so it is not an input."""
    token_path.mkdir()

    def kill_once():
        with suppress(FileNotFoundError):
            os.rmdir(token_path)
            os.kill(os.getpid(), signal.SIGKILL)

    return kill_once


class ReportParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def example_comparison(tmp_path_factory):
    def raise_overflow():
        raise FloatingPointError("<u>overflow</u>")

    out = tmp_path_factory.mktemp("example")
    algos = {"ars": "ars", MARKUP_NAME: Variant("ars", {"n_delta": 3}, zoo_settings=False), "ddpg": "ddpg"}
    with redirect_stdout(io.StringIO()) as terminal_output:
        result = compare(
            algos,
            {"CartPole-v1": "CartPole-v1", "@<i>/../cart": make_cartpole_factory(raise_overflow)},
            out=out,
            **SMALL_OPTIONS,
        )
    return result, out, terminal_output.getvalue()


def test_report_is_self_contained_and_lists_failures_and_skips(example_comparison):
    result, out, terminal_output = example_comparison
    page = ReportParser(result.report)
    assert len(page.links) == len(list(out.glob("*.png"))) == len(list(out.glob("*.pdf"))) == 4
    assert all(link.startswith("data:image/png") for link in page.links)
    for expected_text in (
        "Too few seeds",
        "2 of 8 runs failed",
        "<u>overflow</u>",
        "only supports Box as action spaces",
    ):
        assert expected_text in page.text and expected_text in terminal_output
    assert "n_delta: 3" in page.text and gym.__version__ in page.text
    assert list(result.summary.settings) == [
        "tuned",
        "defaults, scaled, changed",
        "defaults",
        "defaults, scaled",
        "defaults, scaled, changed",
        "defaults",
    ]
    assert all("the observations and rewards were scaled for ars and" in text for text in (page.text, terminal_output))
    assert list(result.runs.status[-5:]) == ["finished", "failed", "finished", "failed", "skipped"]
    assert "raise_overflow" in (out / result.runs["folder"].iloc[-2] / "error.txt").read_text()


def test_special_characters_in_names_are_escaped(example_comparison):
    result, out, terminal_output = example_comparison
    page = ReportParser(result.report)
    assert MARKUP_NAME in page.text and MARKUP_NAME in terminal_output and not page.tags & {"script", "u"}
    for table in ("results", "summary", "pairwise", "curves"):
        with open(out / f"{table}.csv", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        assert "'" + MARKUP_NAME in {row["algo"] for row in rows}
        assert {row["env"] for row in rows} == {"CartPole-v1", "'@<i>/../cart"}
    assert all(".." not in directory for directory in result.runs["folder"].dropna())


def test_zoo_commands_read_stored_runs(example_comparison, capsys):
    result, out, _ = example_comparison
    (variant,) = (out / "variants").iterdir()
    for directory in (out, variant):
        cli.main(["enjoy", "--algo", "ars", "--env", "CartPole-v1", "-f", str(directory), "-n", "50", "--no-render"])
        assert str(directory / "ars" / "CartPole-v1_2" / "CartPole-v1.zip") in capsys.readouterr().out
    cli.main(["all-plots", "-a", "ars", "-e", "CartPole-v1", "-f", str(out), "--no-display"])
    assert f"{result.runs.score[:2].mean():.0f} +/-" in capsys.readouterr().out


def test_one_worker_process_executes_all_runs(example_comparison):
    workers = {json.loads(path.read_text())["run"]["worker"] for path in example_comparison[1].rglob("run.json")}
    assert len(workers) == 1


HANGING_ENV_SOURCE = """
import contextlib, os, pathlib, sys, time
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class HangingCartPoleEnv(CartPoleEnv):
    names = {"a", "set", "has", "no", "order"}

    def reset(self, *, seed=None, options=None):
        with contextlib.suppress(FileNotFoundError):
            if seed == 2000:
                os.rmdir("hang_token")  # A directory, and so not an input of the run
                pathlib.Path("hanging").write_text(str(os.getpid()))
                time.sleep(600)
        return super().reset(seed=seed)

gym.register("Cart-v0", HangingCartPoleEnv, max_episode_steps=20)
"""


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_resume_after_kill_executes_only_missing_runs(tmp_path, monkeypatch, capsys, disable_figures):
    psutil = pytest.importorskip("psutil")
    (tmp_path / "my_cart.py").write_text(HANGING_ENV_SOURCE)
    argv = shlex.split("--algos ars --envs Cart-v0 --gym-packages my_cart -n 1e2 --seeds 4 --evaluations 2 --out 'a b'")
    command = [sys.executable, "-m", "sb3_pg", "compare", *argv, "--workers", "1"]
    (tmp_path / "hang_token").mkdir()
    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            pid_path = tmp_path / "hanging"
            wait_until(lambda: process.poll() is not None or (pid_path.exists() and pid_path.read_text()))
            worker = psutil.Process(int(pid_path.read_text()))
            monkeypatch.chdir(tmp_path)
            monkeypatch.syspath_prepend(tmp_path)
            with pytest.raises(ValueError, match="Another comparison is running"):
                main(argv)
        finally:
            process.kill()
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    before = read_run_records(tmp_path / "a b")

    main(argv)
    after = read_run_records(tmp_path / "a b")
    assert len(before) == 2 and len(after) == 4 and all(after[directory] == before[directory] for directory in before)

    (line,) = [
        line for line in ReportParser(tmp_path / "a b" / "report.html").text.splitlines() if "sb3-pg compare" in line
    ]
    main(shlex.split(line)[2:])
    assert "4 already done, 0 to do" in capsys.readouterr().out
    del gym.registry["Cart-v0"]


def test_changed_settings_archive_runs_and_reverting_restores_them(tmp_path, disable_figures):
    def run_and_read_records(limit=20, **overrides):
        envs = {"cart": lambda: gym.make("CartPole-v1", max_episode_steps=limit)}
        compare(["ars"], envs, out=tmp_path, **{**SMALL_OPTIONS, **overrides})
        return read_run_records(tmp_path)

    first = run_and_read_records()
    for overrides in ({"limit": 21}, {"n_timesteps": 61}, {"deterministic": False}):
        (record,) = run_and_read_records(seeds=1, **overrides).values()
        assert record not in first.values()
    assert run_and_read_records(target=5) == first


def test_worker_death_leaves_one_unfinished_run_that_is_retried(tmp_path, disable_figures):
    envs = {"cart": make_cartpole_factory(build_kill_callback(tmp_path / ".token"))}
    options = {**SMALL_OPTIONS, "seeds": 4, "workers": 2, "out": tmp_path}
    runs = compare(["ars"], envs, **options).runs
    assert list(runs.status) == ["finished", "unfinished", "finished", "finished"] and "died" in runs.reason[1]
    resumed_runs = compare(["ars"], envs, **options).runs
    assert set(resumed_runs.status) == {"finished"} and resumed_runs.seconds.drop(1).equals(runs.seconds.drop(1))


def test_keyboard_interrupt_writes_partial_report(tmp_path, monkeypatch, disable_figures):
    monkeypatch.setattr(runner, "_format_run_line", lambda *args: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(SystemExit, match="130"):
        main([*"--algos ars --envs CartPole-v1 -n 20 --evaluations 1 --seeds 3 --out".split(), str(tmp_path)])
    assert (
        "2 of 3 runs are unfinished" in ReportParser(tmp_path / "report.html").text
        and len(read_run_records(tmp_path)) == 1
    )


SHARED_ENV = gym.make("CartPole-v1")


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"algos": ["pop"]}, "Unknown algorithm 'pop'.*ppo"),
        ({"algos": ["ars", "ars"]}, "twice"),
        ({"algos": ["ars", "ARS"]}, "share the directory"),
        ({"algos": [("ars", {})]}, "needs a name"),
        ({"algos": {"x": ("ars", {"n_detla": 3})}}, "'x' on 'CartPole-v1'.*n_detla"),
        ({"algos": {"x": ("ars", {"n_timesteps": 3})}}, "same budget"),
        ({"algos": ["ddpg"]}, "No experiment can run.*Discrete"),
        ({"envs": ["CartPol-v1"]}, "CartPol"),
        ({"envs": {"x": SHARED_ENV}}, "a function that makes one"),
        ({"envs": {"x": lambda: SHARED_ENV}}, "a new environment"),
        ({"envs": {"a\nb": "CartPole-v1"}}, "printable"),
        ({"seconds": 1}, "one budget"),
        ({"n_timesteps": 0}, "n_timesteps"),
        ({"seeds": 10**6}, "seeds.*at most 1000"),
        ({"target": {"Acrobot-v1": 1}}, "not one of the environments"),
    ],
)
def test_invalid_arguments_raise_before_output_is_written(tmp_path, overrides, message):
    with pytest.raises(ValueError, match=message):
        compare(**{"algos": ["ars"], "envs": ["CartPole-v1"], "out": tmp_path / "out", **SMALL_OPTIONS, **overrides})
    assert not (tmp_path / "out").exists()


def test_unrelated_files_in_output_directory_are_not_overwritten(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(ValueError, match="not from a comparison"):
        compare(["ars"], ["CartPole-v1"], out=tmp_path, **SMALL_OPTIONS)
    (tmp_path / store.METADATA_DIRECTORY).mkdir()
    (tmp_path / "ars" / "CartPole-v1_2").mkdir(parents=True)
    with pytest.raises(ValueError, match="CartPole-v1_2 is not a run of a comparison"):
        compare(["ars"], ["CartPole-v1"], out=tmp_path, **SMALL_OPTIONS)
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_cluster_tolerates_killed_worker_without_shared_disk(tmp_path, monkeypatch, disable_figures):
    distributed = pytest.importorskip("distributed")
    loopback_flags = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    processes = []

    def start_dask_process(name, *arguments):
        (tmp_path / name).mkdir()
        environment = {**os.environ, "TMPDIR": str(tmp_path / name)}
        command = [sys.executable, "-m", "dask", *arguments, *loopback_flags]
        processes.append(subprocess.Popen(command, cwd=tmp_path / name, env=environment))

    (tmp_path / "client").mkdir()
    monkeypatch.chdir(tmp_path / "client")
    envs, options = (
        {"cart": make_cartpole_factory(build_kill_callback(tmp_path / "token"))},
        {**SMALL_OPTIONS, "seeds": 4, "workers": None},
    )
    try:
        start_dask_process("scheduler", "scheduler", "--port", "0", "--scheduler-file", "address.json")
        with distributed.Client(scheduler_file=str(tmp_path / "scheduler" / "address.json"), timeout=120) as client:
            address = client.scheduler.address
            for name in ("first", "second"):
                start_dask_process(name, "worker", address, "--nthreads", "1", "--no-nanny")
            client.wait_for_workers(2, timeout=120)
        remote = compare(["ars"], envs, out="remote", scheduler=address, **options)
        assert {process.poll() for process in processes[1:]} == {None, -signal.SIGKILL}
        tuning = {**options, "seeds": 1, "tune": 11}  # Two rounds of trials
        tuned = compare(["ars"], envs, out="tuned remotely", scheduler=address, **tuning)
    finally:
        for process in processes:
            process.kill()
            process.wait()

    assert set(remote.runs.status) == {"finished"}
    assert remote.runs.seconds.equals(compare(["ars"], envs, out="remote", **options).runs.seconds)  # All are reused.
    assert remote.runs.score.equals(compare(["ars"], envs, out="local", **options).runs.score)
    assert len(list(tmp_path.rglob("cart.zip"))) == len(list((tmp_path / "client").rglob("cart.zip"))) == 9
    assert tuned.trials.equals(compare(["ars"], envs, out="tuned locally", **tuning).trials)
