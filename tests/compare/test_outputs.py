"""The outputs of a comparison under special characters in names, failed figures, a full disk and threads."""

import errno
import html
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import matplotlib
import pandas as pd
import pytest
from helpers.synthetic_algorithm import UNSCALED, ActionRewardEnv, SyntheticAlgorithm, make_synthetic_variant
from matplotlib.backends.backend_agg import RendererAgg

from sb3_pg import ActorCritic, cli
from sb3_pg.analysis import plot_policy
from sb3_pg.compare import compare
from sb3_pg.compare.reporting import figures, report, style

DOLLAR_NAME = "fee $1, 10% cap $5"


@pytest.fixture
def drawn_texts(monkeypatch):
    """Each string that Matplotlib draws as plain text."""
    texts, draw_text = [], RendererAgg.draw_text

    def record_text(renderer, context, x, y, text, font, angle, ismath=False, mtext=None):
        assert not ismath
        texts.append(text)
        draw_text(renderer, context, x, y, text, font, angle, ismath, mtext)

    monkeypatch.setattr(RendererAgg, "draw_text", record_text)
    return texts


class LabelledAlgorithm(SyntheticAlgorithm):
    def __init__(self, policy, env, label="", **kwargs):
        super().__init__(policy, env, **kwargs)


def test_names_are_literal_text_in_every_output(run_small_comparison, tmp_path, drawn_texts, capsys):
    algo, controller, value = "_a $x^$", r"c \$ $_$", "$%$"
    result = run_small_comparison(
        {algo: (LabelledAlgorithm, UNSCALED)},
        {DOLLAR_NAME: ActionRewardEnv},
        controllers={controller: lambda observation: 0},
        sweep={"label": [value, "plain"]},
        seeds=1,
        draw_figures=True,
    )
    assert len(list((tmp_path / "out").glob("*.pdf"))) == 4
    page, terminal = html.unescape(result.report.read_text(encoding="utf-8")), capsys.readouterr().out
    for name in (DOLLAR_NAME, algo, controller, value):
        assert any(name in text for text in drawn_texts) and name in page
    assert DOLLAR_NAME in terminal and set(pd.read_csv(tmp_path / "out" / "summary.csv").env) == {DOLLAR_NAME}
    assert not [path for path in (tmp_path / "out").rglob("*") if {"$", "%"} & set(path.name)]


def test_signal_names_are_literal_text_in_policy_plot(tmp_path, drawn_texts):
    model = ActorCritic("LinearPolicy", "Pendulum-v1", seed=0)
    plot_policy(model, tmp_path / "policy.png", dims=(0, 1), observation_names=["$a^$", "b", DOLLAR_NAME])
    assert "$a^$" in drawn_texts and any(DOLLAR_NAME in text for text in drawn_texts)


def raise_error(*arguments):
    raise RuntimeError("no renderer")


@pytest.mark.parametrize("module, name", [(figures, "draw_figures"), (style, "render_figure")])
def test_failed_figure_keeps_the_tables_and_the_report(run_small_comparison, tmp_path, monkeypatch, module, name):
    monkeypatch.setattr(module, name, raise_error)
    result = run_small_comparison({"dial": make_synthetic_variant()}, draw_figures=True)
    assert "of pay: RuntimeError: no renderer" in result.report.read_text(encoding="utf-8")
    assert len(pd.read_csv(tmp_path / "out" / "results.csv")) == 2


def test_failed_report_keeps_the_tables(run_small_comparison, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "render_report", raise_error)
    with pytest.raises(RuntimeError, match="no renderer"):
        run_small_comparison({"dial": make_synthetic_variant()})
    assert len(pd.read_csv(tmp_path / "out" / "results.csv")) == 2


@pytest.mark.parametrize("file_name", ["run.json", "file"])
def test_full_disk_gives_one_line_and_keeps_stored_files(tmp_path, monkeypatch, capsys, file_name, disable_figures):
    argv = [*"compare --algos ars --envs CartPole-v1 -n 20 --evaluations 1 --workers 1 --out".split(), str(tmp_path)]
    cli.main([*argv, "--seeds", "1"])
    stored = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and path.name != "lock"}
    write_bytes = Path.write_bytes

    def write_to_full_disk(path, content):
        if path.name != file_name:
            return write_bytes(path, content)
        write_bytes(path, content[:3])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as raised:
        patch.setattr(Path, "write_bytes", write_to_full_disk)
        cli.main([*argv, "--seeds", "2"])
    assert f"{tmp_path}: No space left on device" in raised.value.code and "\n" not in raised.value.code
    assert all(path.read_bytes() == content for path, content in stored.items())
    cli.main([*argv, "--seeds", "2"])
    assert len(pd.read_csv(tmp_path / "results.csv").score.dropna()) == 2


def test_concurrent_comparisons_use_separate_environments(tmp_path, disable_figures):
    def compute_score(reward):
        envs = {"pay": lambda: gym.wrappers.TransformReward(ActionRewardEnv(), lambda _: reward)}
        options = {"n_timesteps": 2, "seeds": 1, "evaluations": 1, "workers": 1, "verbose": 0}
        return compare(
            {"dial": make_synthetic_variant()}, envs, out=tmp_path / str(reward), **options
        ).runs.score.item()

    stat, registry, font_size = os.stat, dict(gym.registry), matplotlib.rcParams["font.size"]
    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(compute_score, [1, 2, 3])) == [3, 6, 9]
    assert os.stat is stat and gym.registry == registry and matplotlib.rcParams["font.size"] == font_size


def test_resumed_tuning_adds_only_new_trials(run_small_comparison, capsys):
    first, second = (run_small_comparison({"dial": SyntheticAlgorithm}, tune=count, seeds=1).trials for count in (3, 6))
    assert "Trials 0 to 5: 3 already done, 3 to do" in capsys.readouterr().out
    assert second.score[:3].equals(first.score) and second.learning_rate.nunique(dropna=False) == 6
