"""Fixtures that keep comparisons in tests fast."""

import pytest
from helpers.synthetic_algorithm import ActionRewardEnv

from sb3_pg.compare import compare
from sb3_pg.compare.reporting import figures, search_figures


@pytest.fixture
def disable_figures(monkeypatch):
    """Skip the learning curve, score and episode figures."""
    monkeypatch.setattr(figures, "draw_figures", lambda *arguments: {})


@pytest.fixture
def run_small_comparison(tmp_path, monkeypatch):
    """Return ``compare`` with two-step runs on ``ActionRewardEnv`` and no figures as its defaults."""

    def run_comparison(algos, envs=None, draw_figures=False, **options):
        defaults = dict(n_timesteps=2, seeds=2, evaluations=1, eval_episodes=2, workers=1, out=tmp_path / "out")
        with monkeypatch.context() as patch:
            for module in () if draw_figures else (figures, search_figures):
                patch.setattr(module, "draw_figures", lambda *arguments: {})
            return compare(algos, envs or {"pay": ActionRewardEnv}, **(defaults | options))

    return run_comparison
