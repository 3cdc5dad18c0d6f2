"""Hyperparameter files, per-environment overrides, ``env_kwargs``, and their command-line forms."""

import shlex
import warnings

import pytest
from helpers.synthetic_algorithm import UNSCALED, ActionRewardEnv, SyntheticAlgorithm, make_synthetic_variant

from sb3_pg import LearningWarning
from sb3_pg.cli.compare import main
from sb3_pg.compare import Variant
from sb3_pg.compare.reporting import command_line

CONF_FILE_TEXT = """
first: {policy: MlpPolicy, n_timesteps: 1e9, learning_rate: 1e-3, peak: 5}
default: {policy: MlpPolicy, learning_rate: 1e-3, peak: 3}
"""


def test_conf_file_entries_apply_per_environment_and_are_reported(run_small_comparison, tmp_path):
    (tmp_path / "mine.yml").write_text(CONF_FILE_TEXT)
    algos = {"file": SyntheticAlgorithm, "both": Variant(SyntheticAlgorithm, UNSCALED, per_env={"second": {"peak": 4}})}
    envs = {"first": ActionRewardEnv, "second": ActionRewardEnv}
    result = run_small_comparison(
        algos, envs, conf_file={"syntheticalgorithm": tmp_path / "mine.yml"}, env_kwargs={"gain": 2}, seeds=1
    )
    summary = result.summary.set_index(["env", "algo"])
    assert summary.iqm.drop(("second", "file")).tolist() == pytest.approx([-18, -18, -8])
    assert summary.settings["second"].tolist() == ["mine.yml, scaled", "mine.yml, changed"]
    page = result.report.read_text(encoding="utf-8")
    assert f"the entry “first” of {tmp_path / 'mine.yml'}." in page and "env_wrapper and peak set from Python" in page


def test_differing_env_kwargs_are_reported(run_small_comparison):
    result = run_small_comparison(
        {"easy": make_synthetic_variant(peak=3, env_kwargs={"gain": 0.5}), "hard": make_synthetic_variant(peak=3)},
        seeds=1,
    )
    assert result.summary.iqm.tolist() == pytest.approx([-0.5, -1])
    assert "did not have the same env_kwargs" in result.report.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "text, options, message",
    [
        ("pay: {policy: MlpPolicy, gama: 0.9}", {}, "'a2c' on 'pay' from the entry “pay” of mine.yml.*gama"),
        ("pay: {policy: MlpPolcy}", {}, "mine.yml.*MlpPolcy"),
        ("other: {policy: MlpPolicy}", {}, "mine.yml has no entry for pay"),
        ("pay: [", {}, "mine.yml cannot be read"),
        ("", {"conf_file": {"ppo": "mine.yml"}}, "conf_file has the key 'ppo', but the algorithms are a2c"),
        ("", {"conf_file": "missing.yml"}, "missing.yml"),
        ("pay: {policy: MlpPolicy}", {"env_kwargs": {"gian": 2}}, "'pay' with the env_kwargs.*gian"),
        ("", {"algos": {"x": Variant("a2c", per_env={"pya": {}})}}, "'pya', which is not one of the environments"),
    ],
)
def test_invalid_conf_file_or_argument_raises_before_any_run(
    run_small_comparison, tmp_path, monkeypatch, text, options, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yml").write_text(text)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        run_small_comparison(**{"algos": ["a2c"], "conf_file": "mine.yml", **options})
    assert not (tmp_path / "out").exists()


def test_reported_command_line_round_trips(monkeypatch):
    def raise_options(**options):
        raise LookupError(options)

    monkeypatch.setattr("sb3_pg.cli.compare.compare", raise_options)
    options = {
        "conf_file": {"ac": "my files/a:c.yml"},
        "env_kwargs": {"map": "it's 8x8", "size": (2, 3)},
        "sweep": {"learning_rate": [1e-5, 0.1, "lin_0.1"], "policy_kwargs.net_arch": [[8], [4, 4]], "x": [None, True]},
        "controllers": ["mine:pid", "logs/best model.zip"],
        "seconds": "1",
        "out": "results",
    }
    with pytest.raises(LookupError) as caught:
        main(shlex.split(command_line.format_command(["ac"], ["Env-v0"], options))[2:])
    assert caught.value.args[0] == {"algos": ["ac"], "envs": ["Env-v0"], **options}
    for python_only in ({"sweep": {"policy": ["a,b"]}}, {"controllers": [print]}, {"env_kwargs": {"f": print}}):
        assert command_line.format_command(["ac"], ["Env-v0"], python_only).startswith("compare(")


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--sweep gamma=0.9", "KEY:VALUE"),
        ("--sweep gamma:0.9 gamma:0.5", "'gamma' twice"),
        ("--sweep gamma:0.9,,0.5", "--sweep expects values.*got '0.9,,0.5'"),
        ("--conf-file a.yml b.yml", "ALGO:FILE"),
        ("--env-kwargs map:8x8", "Python expression for map, got '8x8'"),
    ],
)
def test_malformed_key_value_argument_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        main(f"--algos ac --envs CartPole-v1 -n 1 --out results {arguments}".split())


@pytest.mark.filterwarnings("default:<b>Too hot")  # The workers inherit the filter, and record the warning.
def test_run_warnings_are_aggregated_in_report(run_small_comparison, capfd):
    class WarningEnv(ActionRewardEnv):
        def step(self, action):
            warnings.warn(f"<b>Too hot</b> at {self.np_random.random():.5f}", LearningWarning, stacklevel=1)
            return super().step(action)

    for _ in range(2):  # The second time, the runs are the stored ones.
        page = run_small_comparison({"dial": make_synthetic_variant()}, {"pay": WarningEnv}, seeds=3).report.read_text(
            "utf-8"
        )
        assert page.count("Too hot") == 1 and "3 of the 3 runs of dial on pay warned: &lt;b&gt;Too hot" in page
        assert "".join(capfd.readouterr()).count("Too hot") == 1
