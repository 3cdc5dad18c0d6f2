"""Parsing and validation of hyperparameter files and of ``--hyperparams``."""

import pytest
import torch as th

from sb3_pg import ActorCritic

CANONICAL_CONFIG = """\
CartPole-v1:
  policy: LinearPolicy
  n_timesteps: 100
  learning_rate: 0.001
  critic_learning_rate: lin_0.002
  policy_kwargs: {features: {kind: rff, n_features: 8}}
"""
DEFAULT_ENTRY = "default: {policy: LinearPolicy, n_timesteps: 10, gamma: 1.000}\n"
ALTERNATIVE_CONFIG = """\
# Réglages du modèle
pas: &rate 1e-3
CartPole-v1:
  policy: "LinearPolicy"
  n_timesteps: 1e2  # très court
  learning_rate: *rate
  critic_learning_rate: lin_2e-3
  policy_kwargs: "dict(features=dict(kind='rff', n_features=8))"
"""


def test_encoding_and_number_format_do_not_change_trained_weights(sb3_pg_command, tmp_path):
    files = {
        "clean.yml": CANONICAL_CONFIG.encode(),
        "notepad.YML": ALTERNATIVE_CONFIG.replace("\n", "\r\n").encode("utf-8-sig"),
        "quoted.yaml": ALTERNATIVE_CONFIG.replace("1e-3", "'1e-3'").replace("1e2", "'1e2'").encode("utf-16"),
    }
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    sb3_pg_command(*(f"train --algo ac -conf {name} -f logs-{name} --seed 1" for name in files))
    expected_model, *other_models = (
        ActorCritic.load(tmp_path / f"logs-{name}/ac/CartPole-v1_1/CartPole-v1.zip") for name in files
    )
    assert expected_model.policy.actor[0].weight.any()
    for model in other_models:
        assert (model.num_timesteps, model.learning_rate) == (100, 0.001)
        assert [model.critic_learning_rate(progress_remaining) for progress_remaining in (1, 0.5)] == pytest.approx(
            [0.002, 0.001]
        )
        th.testing.assert_close(model.policy.state_dict(), expected_model.policy.state_dict(), rtol=0, atol=0)


def test_entries_load_from_python_file_or_module(sb3_pg_command, tmp_path):
    (tmp_path / "custom.py").write_text(
        "from torch import nn\n"
        "entry = dict(policy='MlpPolicy', n_timesteps=10, policy_kwargs=dict(activation_fn=nn.ELU))\n"
        "hyperparams = dict(default=entry)\n"
    )
    sb3_pg_command("train --algo ac -conf custom.py -f file", "train --algo ac -conf custom -f module")
    for log_directory in ("file", "module"):
        model = ActorCritic.load(tmp_path / log_directory / "ac/CartPole-v1_1/CartPole-v1.zip")
        assert any(isinstance(layer, th.nn.ELU) for layer in model.policy.modules())
    assert "must define 'hyperparams'" in sb3_pg_command("train --algo ac -conf my_envs.py", fails=True)
    assert "cutsom is not a file" in sb3_pg_command("train --algo ac -conf cutsom", fails=True)


def test_command_line_hyperparams_accept_unquoted_strings(sb3_pg_command, tmp_path):
    (tmp_path / "custom.yml").write_text(CANONICAL_CONFIG)
    pairs = "learning_rate:lin_1e-3 critic_learning_rate:1e-2 preset:textbook -params 'policy_kwargs:{features: raw}'"
    sb3_pg_command(f"train --algo ac -conf custom.yml -params {pairs} n_timesteps:2e1")
    model = ActorCritic.load(tmp_path / "logs/ac/CartPole-v1_1/CartPole-v1.zip")
    assert (model.learning_rate(0.5), model.critic_learning_rate) == pytest.approx((0.0005, 0.01))
    assert (model.step_rule, model.policy_kwargs, model.num_timesteps) == ("sgd", {"features": "raw"}, 20)


@pytest.mark.parametrize(
    ("contents", "expected_message"),
    [
        (CANONICAL_CONFIG.replace("  learning_rate", "  lerning_rate"), "'lerning_rate'"),
        (CANONICAL_CONFIG.replace("n_timesteps", "n_timestep"), "'n_timestep'"),
        (CANONICAL_CONFIG.replace("100", "100,000"), "'100,000'"),
        (CANONICAL_CONFIG.replace("0.001", "0,001"), "'0,001'"),
        (CANONICAL_CONFIG + "  learning_rate: 0.5\n", "'learning_rate' is given twice"),
        (CANONICAL_CONFIG + "  normalize: 'false'\n", "normalize must be"),
        (CANONICAL_CONFIG.replace("  policy:", "\tpolicy:"), "tabs"),
        (CANONICAL_CONFIG + "gamma: 0.5\n", "'gamma' is not an entry"),
        (CANONICAL_CONFIG + "\xa0\xa0gamma: 0.5\n", "no-break spaces"),
        (ALTERNATIVE_CONFIG.replace("'rff'", "rff"), "'rff' is not defined"),
        (ALTERNATIVE_CONFIG.encode("cp1252"), "UTF-8"),
        (CANONICAL_CONFIG.replace("CartPole", "Acrobot"), "no entry for CartPole-v1"),
        ("", "no entries"),
        (CANONICAL_CONFIG.replace("100", "20.000"), "20.000 is ambiguous"),
        (CANONICAL_CONFIG.replace("100", "'20.000'"), "20.000 is ambiguous"),
        (CANONICAL_CONFIG.replace("n_features: 8", "n_features: 1.000"), "1.000 is ambiguous"),
        (CANONICAL_CONFIG.replace("n_features: 8", "n_features: 1,500"), "500 has no value"),
        (CANONICAL_CONFIG.replace("100", "0100"), "0100 is ambiguous"),
        (CANONICAL_CONFIG.replace("100", "1:30"), "1:30 is ambiguous"),
        (CANONICAL_CONFIG.replace("100", "yes"), "got True"),
        (CANONICAL_CONFIG + CANONICAL_CONFIG, "'CartPole-v1' is given twice"),
        (CANONICAL_CONFIG.replace("CartPole", "cartpole") + DEFAULT_ENTRY, "'cartpole-v1'"),
        (CANONICAL_CONFIG.replace("-v1", "\N{EN DASH}v1") + DEFAULT_ENTRY, "does not match 'CartPole-v1'"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_invalid_file_reports_error_and_creates_no_run_directory(contents, expected_message, sb3_pg_command, tmp_path):
    (tmp_path / "custom.yml").write_bytes(contents.encode() if isinstance(contents, str) else contents)
    output = sb3_pg_command("train --algo ac -conf custom.yml", fails=True)
    assert expected_message in output.partition("sb3-pg train: error:")[2]
    assert not list(tmp_path.glob("logs/ac/*"))


@pytest.mark.parametrize("key", ["CartPole", "CartPol-v1", "CartPole-v7"])
def test_similar_unregistered_id_warns(key, sb3_pg_command, tmp_path):
    (tmp_path / "custom.yml").write_text(CANONICAL_CONFIG.replace("CartPole-v1", key) + DEFAULT_ENTRY)
    assert f"{key!r} in custom.yml is not a registered" in sb3_pg_command("train --algo ac -conf custom.yml")


def test_entry_of_another_registered_version_does_not_warn(sb3_pg_command, tmp_path):
    (tmp_path / "custom.yml").write_text(CANONICAL_CONFIG.replace("-v1", "-v0") + DEFAULT_ENTRY)
    assert "not a registered" not in sb3_pg_command("train --algo ac -conf custom.yml")


def test_compare_and_command_line_apply_the_same_validation(sb3_pg_command, tmp_path):
    command = "compare --algos ac --envs CartPole-v1 -n 10 --conf-file custom.yml --out results"
    (tmp_path / "custom.yml").write_text(CANONICAL_CONFIG.replace("CartPole", "cartpole") + DEFAULT_ENTRY)
    assert "'cartpole-v1' in custom.yml does not match" in sb3_pg_command(command, fails=True)
    (tmp_path / "custom.yml").write_text(CANONICAL_CONFIG + "  settling_steps: 20.000\n")
    assert "20.000 is ambiguous" in sb3_pg_command(command, fails=True)
    assert "20.000 is ambiguous" in sb3_pg_command("train --algo ac -params n_timesteps:20.000", fails=True)
