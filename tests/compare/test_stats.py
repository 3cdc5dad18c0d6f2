"""The statistics and tables of a comparison, tested on scores with known distributions."""

import math
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from sb3_pg.compare.records import EnvConfig, EvaluationConfig, ExperimentConfig, RunResult, TrainingJob
from sb3_pg.compare.reporting import stats
from sb3_pg.compare.reporting.tables import build_tables

SCORE_SAMPLERS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: -rng.lognormal(size=size),
    "one run in five collapses": lambda rng, size: rng.normal(size=size) - 10 * (rng.random(size) < 0.2),
    "capped": lambda rng, size: np.minimum(rng.normal(size=size), 0.2),
}


@pytest.mark.parametrize("kind", SCORE_SAMPLERS)
def test_iqm_interval_has_nominal_coverage_with_ten_seeds(kind):
    rng = np.random.default_rng(1)
    true_value = np.sort(SCORE_SAMPLERS[kind](rng, 400_000))[100_000:300_000].mean()
    low, high = stats.compute_iqm_interval(SCORE_SAMPLERS[kind](rng, (10, 1500)))
    assert 0.93 <= np.mean((low <= true_value) & (true_value <= high)) <= 0.98


@pytest.mark.parametrize("shift", [0.0, 1.0, 2.0])
def test_win_probability_interval_has_nominal_coverage_with_ten_seeds(shift):
    rng = np.random.default_rng(2)
    true_value = scipy.stats.norm.cdf(shift / math.sqrt(2))
    _, low, high = np.transpose(
        [stats.estimate_win_probability(a + shift, b) for a, b in rng.normal(size=(1500, 2, 10))]
    )
    assert 0.93 <= np.mean((low <= true_value) & (true_value <= high)) <= 0.985


def test_iqm_interval_matches_scipy_bootstrap_at_widened_level():
    scores = np.random.default_rng(3).normal(size=12)
    level = 2 * scipy.stats.norm.cdf(scipy.stats.t.ppf(0.975, 11)) - 1
    expected = scipy.stats.bootstrap(
        [scores], stats.compute_iqm, confidence_level=level, method="percentile", random_state=0
    ).confidence_interval
    assert stats.compute_iqm_interval(scores) == pytest.approx(expected, abs=0.05 * (expected.high - expected.low))


def test_win_probability_matches_mann_whitney_and_interval_has_width():
    a, b = np.random.default_rng(4).integers(5, size=(2, 9))
    assert stats.estimate_win_probability(a, b)[0] == pytest.approx(scipy.stats.mannwhitneyu(a, b).statistic / 81)
    estimate, low, high = stats.estimate_win_probability(a + 10, b)
    assert estimate == high == 1 and 0.5 < low < 0.9


def build_test_tables(runs_by_name, targets=None):
    env_config = EnvConfig("env", "env", None, None, None, "")
    evaluation = EvaluationConfig(20, None, 2, 1, None, True)
    experiments = [
        ExperimentConfig(name, name, None, env_config, {}, "tuned", Path(name), evaluation) for name in runs_by_name
    ]
    results = [
        (TrainingJob(experiment, k + 1), run)
        for experiment in experiments
        for k, run in enumerate(runs_by_name[experiment.name])
    ]
    return build_tables(experiments, results, targets or {})


def make_finished_run(*scores):
    return RunResult("finished", steps=[0, 10, 20], seconds=[0, 1, 2], scores=list(scores))


def test_failed_run_gets_minimum_score_and_unfinished_run_is_listed():
    failed = RunResult("failed", "NaN", steps=[0, 10], seconds=[0, 1], scores=[1, 99])
    result = build_test_tables(
        {
            "fragile": [make_finished_run(1, 5, 10), failed, failed, RunResult("unfinished", "Interrupted")],
            "steady": [make_finished_run(-2, 3, 7), make_finished_run(1, 8, 9), make_finished_run(1, 2, 2)],
            "broken": [failed],
        },
        {"env": 7},
    )
    summary = result.summary.set_index("algo")
    assert summary.iqm["fragile"] == pytest.approx((10 - 2 - 2) / 3)
    assert math.isnan(summary.iqm["broken"])
    assert list(summary.loc["fragile", ["finished", "failed", "unfinished"]]) == [1, 2, 1]
    assert list(summary.loc["steady", ["reached", "steps_to_target", "seconds_to_target"]]) == [2, 20, 2]
    assert result.pairwise.set_index(["algo", "other"]).probability["fragile", "steady"] == pytest.approx(1 / 3)
    assert len(result.runs) == 8
    assert "3 of 8 runs failed" in result.notes[1] and "1 of 8 runs are unfinished" in result.notes[2]


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.8])
def test_exceedance_interval_has_nominal_coverage(probability):
    coverage = 0.0
    for wins in range(21):
        estimate, low, high = stats.estimate_exceedance_probability([1] * wins + [-1] * (20 - wins), 0)
        assert estimate == pytest.approx(wins / 20)
        coverage += (
            (low <= probability <= high) * math.comb(20, wins) * probability**wins * (1 - probability) ** (20 - wins)
        )
    assert 0.93 < coverage < 0.98


def test_default_target_is_between_initial_and_best_final_score():
    summary = build_test_tables(
        {"a": [make_finished_run(-100, -5, 0)], "b": [make_finished_run(-100, -60, -50)]}
    ).summary
    assert list(summary.target) == [-10, -10]
    assert list(summary.steps_to_target) == [10, math.inf]
    assert build_test_tables({"a": [make_finished_run(0, 1, -1)]}).summary.target.isna().all()


@pytest.mark.parametrize(
    "seed_count, has_interval, has_note", [(1, False, True), (4, False, True), (9, True, True), (10, True, False)]
)
def test_small_seed_count_is_reported(seed_count, has_interval, has_note):
    result = build_test_tables({"a": [make_finished_run(0, 1, k) for k in range(seed_count)]})
    assert result.summary.iqm_low.notna()[0] == has_interval
    assert any("Too few seeds" in note for note in result.notes) == has_note
