"""Sweeps and tuning: candidate generation, selection of the best candidate, and its final evaluation."""

import math
import signal

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from helpers.synthetic_algorithm import (
    UNSCALED,
    ActionRewardEnv,
    SyntheticAlgorithm,
    make_synthetic_variant,
    sample_seed_noise,
)
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import A2C
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_pg.compare import Variant
from sb3_pg.compare.execution import runner
from sb3_pg.compare.planning.plan import plan_experiments
from sb3_pg.compare.records import EvaluationConfig
from sb3_pg.compare.search.sweep import GridSweep
from sb3_pg.compare.search.tuning import OptunaTuner

EVALUATION_CONFIG = EvaluationConfig(10, None, 1, 1, None, None)


def test_sweep_selects_best_candidate_and_wider_grid_reuses_runs(run_small_comparison, tmp_path, capsys):
    algos, out = {"dial": make_synthetic_variant(), "a2c": "a2c"}, tmp_path / "out"
    result = run_small_comparison(
        algos, sweep={"peak": [3, -1, 2], "learning_rate": np.array([1e-4, 1e-5])}, seeds=1, draw_figures=True
    )
    candidates = result.sweep[result.sweep.algo == "dial"].set_index(["peak", "learning_rate"])
    assert candidates.iqm.tolist() == pytest.approx([math.nan, math.nan, -2, -1, -3, -2], nan_ok=True)
    assert candidates.index[candidates.best].tolist() == [(2, 1e-4)]
    assert result.sweep[result.sweep.algo == "a2c"].peak.isna().tolist() == [True, True]
    assert result.summary.loc[0, ["algo", "peak", "learning_rate", "iqm"]].tolist() == [
        "dial",
        2,
        1e-4,
        pytest.approx(-1),
    ]
    for table in ("results", "summary", "pairwise", "curves", "sweep"):
        assert {"peak", "learning_rate"} <= set(pd.read_csv(out / f"{table}.csv"))
    assert result.runs.stage.value_counts().to_dict() == {"sweep": 8, "final": 2}
    assert (out / "pay_sweep_peak.pdf").read_bytes().startswith(b"%PDF")
    assert {path.name for path in (out / "sweep").rglob("*") if path.is_file()} == {"run.json", "error.txt"}
    page = result.report.read_text(encoding="utf-8")
    assert "dial on pay lies on the edge of the grid: learning_rate=0.0001 is the highest value tried." in page

    stored = {path.read_bytes() for path in out.rglob("run.json")}
    wider_result = run_small_comparison(
        algos, sweep={"learning_rate": [1e-5, 1e-4, 1e-3, 1e-2], "peak": [-1, 2, 3]}, seeds=1
    )
    assert "Sweep: 8 already done, 8 to do" in capsys.readouterr().out
    assert "dial on pay lies on the edge" not in wider_result.report.read_text(encoding="utf-8")
    assert stored < {path.read_bytes() for path in out.rglob("run.json")}


def test_best_candidate_is_rescored_on_new_seeds(run_small_comparison):
    result = run_small_comparison({"dial": make_synthetic_variant(noise=20.0)}, sweep={"peak": [1, 2, 3]})
    sweep_runs, final = (result.runs[result.runs.stage == stage] for stage in ("sweep", "final"))
    peak = result.summary.peak.item()
    assert peak == sweep_runs.groupby("peak").score.mean().idxmax() and not set(final.seed) & set(sweep_runs.seed)
    expected = np.mean([20 * sample_seed_noise([seed, peak]) for seed in (0, 1000)]) - (peak - 2) ** 2
    assert result.summary.iqm.item() == pytest.approx(expected) != result.sweep.iqm.max()


def test_search_uses_separate_evaluation_start_states(run_small_comparison):
    class StartStateRewardEnv(ActionRewardEnv):
        def step(self, action):
            return self.state, float(self.state[0]), True, False, {}

    runs = run_small_comparison(
        {"dial": make_synthetic_variant()}, {"start": StartStateRewardEnv}, sweep={"peak": [1]}
    ).runs
    assert runs.groupby("stage").score.nunique().tolist() == [1, 1] and runs.score.nunique() == 2


def test_swept_key_is_omitted_where_it_has_no_effect():
    algos = {"npg": Variant("npg", {"critic": "lstsq"}, zoo_settings=False), "ac": "ac", "ars": "ars"}
    grid = {"critic": ["lstsq", "network"], "batch_size": [8, 16]}
    experiments = plan_experiments(algos, ["Pendulum-v1"], EVALUATION_CONFIG)
    candidates = GridSweep(experiments[::2], grid, 1, {}).candidates
    assert [list(candidate.sweep_values.values()) for candidate in candidates] == [
        ["lstsq"],
        ["network", 8],
        ["network", 16],
    ]
    (candidate,) = GridSweep(experiments[1:], {"policy_kwargs.log_std_init": [-1]}, 1, {}).candidates
    assert candidate.hyperparams["policy_kwargs"] == {
        **experiments[1].hyperparams.get("policy_kwargs", {}),
        "log_std_init": -1,
    }
    with pytest.raises(ValueError, match="no effect in npg, where it needs critic='network'"):
        GridSweep(experiments[:1], {"batch_size": [8, 16]}, 1, {})


class AlgorithmWithoutSearchSpace(OnPolicyAlgorithm):
    policy_aliases = A2C.policy_aliases

    def __init__(self, policy, env, **kwargs):
        super().__init__(policy, env, 1e-3, 5, 0.9, 1.0, 0.0, 0.5, 0.5, False, -1, **kwargs)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"sweep": {"gama": [0.9]}}, "Cannot sweep 'gama'.*Did you mean 'gamma'"),
        ({"sweep": {"seed": [1, 2]}}, "Cannot sweep 'seed'"),
        ({"sweep": {"policy": ["MlpPolicy", "Nope"]}}, "'a2c' on 'pay' with policy=Nope"),
        ({"sweep": {"gamma": [0.9, 0.9]}}, "0.9 twice"),
        ({"sweep": {"gamma": 0.9}}, "must be a non-empty list"),
        ({"sweep": {"n_steps": range(10**12)}}, "the limit is 1,000"),
        ({"sweep": {"n_steps": range(1, 200)}, "seeds": 1000}, "199,000 runs.*the limit is 100,000"),
        ({"sweep": {"gamma": [0.9]}, "tune": 3}, "either sweep or tune"),
        ({"tune": 0}, "tune"),
        ({"tune": 2, "algos": [AlgorithmWithoutSearchSpace]}, "Cannot tune 'AlgorithmWithoutSearchSpace'"),
    ],
)
def test_invalid_search_raises_before_any_run(run_small_comparison, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        run_small_comparison(**{"algos": ["a2c"], **options})
    assert not (tmp_path / "out").exists()


def test_resumed_tuning_repeats_trials_and_best_config_reproduces_runs(
    run_small_comparison, tmp_path, monkeypatch, capsys
):
    algos = {"dial": (SyntheticAlgorithm, {**UNSCALED, "noise": 0.01, "n_steps": 7})}
    uninterrupted = run_small_comparison(algos, tune=13, out=tmp_path / "uninterrupted", workers=2, draw_figures=True)
    trials = uninterrupted.trials
    rates = trials.learning_rate.fillna(7e-4)  # A2C's own
    assert trials.score.tolist() == pytest.approx((-abs(np.log10(rates) + 3)).tolist(), abs=0.05)
    assert trials.trial.tolist() == list(range(13)) and "n_steps" not in trials
    assert trials.score[trials.best].item() == trials.score.max() and not set(trials.seed) & set(
        uninterrupted.runs.seed
    )
    expected = [
        0.01 * sample_seed_noise([seed, 2]) - abs(np.log10(rates[trials.best].item()) + 3) for seed in (0, 1000)
    ]
    assert uninterrupted.runs.score.tolist() == pytest.approx(expected, abs=1e-5)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "_format_run_line", lambda *args: signal.default_int_handler(signal.SIGINT, None))
        run_small_comparison(algos, tune=13)
    assert "12 of the 13 trials are unfinished" in capsys.readouterr().out
    assert run_small_comparison(algos, tune=13).trials.equals(trials)
    assert "Trials 0 to 9: 1 already done, 9 to do" in capsys.readouterr().out

    reproduced = run_small_comparison(
        {"dial": SyntheticAlgorithm}, conf_file=tmp_path / "out" / "best_dial.yml", out=tmp_path / "from the file"
    )
    assert reproduced.runs.score.equals(uninterrupted.runs.score)


@pytest.mark.parametrize("algo", ["ppo", "ddpg", "sb3_contrib.MaskablePPO", "npg"])
@pytest.mark.filterwarnings("default:.*has made no update")
def test_tuning_trials_finish_for_each_algorithm_family(run_small_comparison, algo):
    env = (
        (lambda: ActionMasker(gym.make("CartPole-v1"), lambda env: [True, True]))
        if "Maskable" in algo
        else ActionRewardEnv
    )
    result = run_small_comparison([algo], {"task": env}, tune=2, seeds=1)
    assert result.trials.status.tolist() == ["finished"] * 2 and result.trials.gamma.nunique(dropna=False) == 2
    assert result.summary.settings.item().startswith("best of 2")


def test_tuning_preserves_variant_overrides():
    overrides = {"trace_lambda": 0.0, "policy_kwargs": {"log_std_init": -2.0}}
    (optuna_study,) = OptunaTuner(
        plan_experiments({"one step": ("ac", overrides)}, ["Pendulum-v1"], EVALUATION_CONFIG), 3
    ).studies.values()
    entries = [optuna_study.create_trial(trial_number)[1].hyperparams for trial_number in range(3)]
    assert all(entry[key] == value for entry in entries for key, value in overrides.items())
    assert len({entry.get("learning_rate") for entry in entries}) == 3
