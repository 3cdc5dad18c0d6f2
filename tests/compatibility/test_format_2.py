"""Every file that sb3_pg 0.2.0 wrote loads completely. The expected values are those which that release recorded.

A deliberate change to learning may retire ``test_training_continues_as_recorded``, but no other test.
"""

import csv
import io
import shutil
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from helpers.models import VARIANTS, get_weights, save_and_load

import sb3_pg
from sb3_pg.algorithms import load_policy

from .accessors import get_model_state, get_policy_state, load_example_class
from .format_2_envs import ExtendedDeterministicEnv, restore_vec_env
from .support import (
    assert_next_weights_match,
    compute_actor_output,
    compute_predictions,
    learn_next_steps,
    select_section,
)

FIXTURE_DIRECTORY = Path(__file__).parent / "format_2"
MODEL_NAMES = sorted(path.stem for path in FIXTURE_DIRECTORY.glob("models/*.zip"))
POLICY_NAMES = sorted(path.stem for path in FIXTURE_DIRECTORY.glob("policies/*.pth"))
STATE_SECTIONS = "state", "policy", "counters", "options", "runtime", "optimizer", "replay"
IS_WRITER_PYTHON = sys.version_info[:2] == (3, 14)
parametrize_models = pytest.mark.parametrize("name", MODEL_NAMES)
parametrize_resave = pytest.mark.parametrize("resave", [False, True], ids=["original", "resaved"])


@cache
def load_record(name):
    with np.load(FIXTURE_DIRECTORY / "models" / f"{name}.npz") as record:
        return dict(record)


@cache
def get_algorithm(class_name):
    if class_name == "OLPOMDP":
        return load_example_class(FIXTURE_DIRECTORY / "olpomdp.py.txt")
    return getattr(sb3_pg, class_name)


def load_model(name, resave=False):
    """Load the model, its replay buffer and its environments. With ``resave``, save and load them again."""
    record, path = load_record(name), FIXTURE_DIRECTORY / "models" / name
    env = restore_vec_env(str(record["kind"]), select_section(record, "env/"))
    custom_objects = None
    if name == "ac-lambda" and not IS_WRITER_PYTHON:
        custom_objects = {"learning_rate": lambda progress: 0.01 * progress}
    model = get_algorithm(str(record["algorithm"])).load(path, env, "cpu", custom_objects, force_reset=False)
    has_replay_buffer = "replay/pos" in record
    if has_replay_buffer:
        model.load_replay_buffer(f"{path}-buffer")
    if not resave:
        return model
    resaved_model = save_and_load(model, env, device="cpu", force_reset=False)
    if has_replay_buffer:
        model.save_replay_buffer(buffer_file := io.BytesIO())
        resaved_model.load_replay_buffer(io.BytesIO(buffer_file.getvalue()))
    return resaved_model


def get_observations(record):
    return select_section(record, "observations/") or record["observations"]


def get_tolerances(record):
    """Return tolerances that allow for 0.2.0's float32 rounding of observations near 1e5 (1e-4 of a z-score)."""
    return dict(rtol=1e-5, atol=1e-3 if record["kind"] == "offset" else 1e-5)


def assert_arrays_equal(actual, expected):
    """Assert that each expected key is present with the same shape, dtype and values. New keys are allowed."""
    assert not expected.keys() - actual.keys()
    for key, value in expected.items():
        np.testing.assert_array_equal(actual[key], value, err_msg=key, strict=True)


def assert_predictions_match(policy, record):
    for key, actual in compute_predictions(policy, get_observations(record)).items():
        np.testing.assert_allclose(actual, record[key], err_msg=key, **get_tolerances(record))


def read_sweep_rows(output_directory):
    with (output_directory / "sweep.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_no_fixture_is_missing():
    assert len(MODEL_NAMES) == 56 and len(set(MODEL_NAMES) & set(VARIANTS)) == 29 and len(POLICY_NAMES) == 8


@parametrize_models
@parametrize_resave
def test_model_has_recorded_state(name, resave):
    model, record = load_model(name, resave), load_record(name)
    expected_state = {key: value for key, value in record.items() if key.partition("/")[0] in STATE_SECTIONS}
    assert_arrays_equal(get_model_state(model), expected_state)
    np.testing.assert_array_equal(get_weights(model.policy), record["weights"], strict=True)


@parametrize_models
@parametrize_resave
def test_model_predicts_as_recorded_and_can_train(name, resave):
    model, record = load_model(name, resave), load_record(name)
    assert_predictions_match(model.policy, record)
    sampled_actions = model.predict(get_observations(record))[0]
    np.testing.assert_allclose(sampled_actions, record["sampled"], **get_tolerances(record))
    next_weights = learn_next_steps(model)
    assert np.isfinite(next_weights).all() and (next_weights != record["weights"]).any()


# Release 0.2.0 treated the float64 signal of "ac-offset" as rounding error. It is now learned.
@pytest.mark.parametrize("name", [name for name in MODEL_NAMES if name != "ac-offset"])
@parametrize_resave
def test_training_continues_as_recorded(name, resave):
    assert_next_weights_match(load_model(name, resave), load_record(name))


@parametrize_models
def test_load_policy_reads_model_file(name):
    assert_predictions_match(load_policy(FIXTURE_DIRECTORY / "models" / f"{name}.zip"), load_record(name))


@pytest.mark.parametrize("name", POLICY_NAMES)
@parametrize_resave
def test_policy_file_has_recorded_state_and_predictions(name, resave, tmp_path):
    record = load_record(name)
    policy_class = getattr(sb3_pg, str(record["policy_class"]))
    policy = policy_class.load(FIXTURE_DIRECTORY / "policies" / f"{name}.pth", "cpu")
    if resave:
        policy.save(tmp_path / "policy.pth")
        policy = policy_class.load(tmp_path / "policy.pth", "cpu")
    assert_arrays_equal(get_policy_state(policy), select_section(record, "policy/"))
    assert_predictions_match(policy, record)


def test_float32_replay_buffer_loads_into_model_with_float64_observations():
    """The buffer has the layout that 0.2.0 used for any Box of three columns, whatever its dtype."""
    model = sb3_pg.DPG("MlpPolicy", ExtendedDeterministicEnv("offset"), buffer_size=60)
    model.load_replay_buffer(FIXTURE_DIRECTORY / "models" / "dpg-replay-buffer")
    for name in ("observations", "next_observations"):
        expected = load_record("dpg-replay")[f"replay/{name}"].astype(np.float64)
        np.testing.assert_array_equal(getattr(model.replay_buffer, name), expected, strict=True)


def test_custom_rule_has_its_fields_and_needs_its_class():
    model, record = load_model("olpomdp"), load_record("olpomdp")
    assert model.reward_rate == 0.05 and model.rule.mean_reward == record["state/rule.mean_reward"] != 0
    assert model.rule.z.dense().any()
    with pytest.raises(ValueError, match="OLPOMDP"):
        sb3_pg.ActorCritic.load(FIXTURE_DIRECTORY / "models" / "olpomdp")


def test_lambda_loads_only_in_saving_python_version():
    path = FIXTURE_DIRECTORY / "models" / "ac-lambda"
    if IS_WRITER_PYTHON:
        assert sb3_pg.ActorCritic.load(path).lr_schedule(0.5) == 0.005
    else:
        with pytest.raises(ValueError, match=r"Python 3\.14.*'learning_rate': "):
            sb3_pg.ActorCritic.load(path)


def test_zoo_and_comparison_models_have_recorded_outputs():
    with np.load(FIXTURE_DIRECTORY / "runs.npz") as file:
        record = dict(file)
    observations = record.pop("observations")
    assert len(record) == 6
    for path, expected_output in record.items():
        algorithm = sb3_pg.REINFORCE if "reinforce" in path else sb3_pg.ActorCritic
        policy = algorithm.load(FIXTURE_DIRECTORY / path, device="cpu").policy
        np.testing.assert_allclose(compute_actor_output(policy, observations), expected_output, atol=1e-5)


def test_zoo_run_plays_and_resumes_training(sb3_pg_command, tmp_path):
    shutil.copytree(FIXTURE_DIRECTORY / "zoo", tmp_path / "logs")
    output = sb3_pg_command("enjoy --algo ac --env Pendulum-v1 --no-render -n 200")
    assert "Loading running average" in output and "Episode Length 200" in output
    sb3_pg_command("train --algo ac --env Pendulum-v1 -n 50 -i logs/ac/Pendulum-v1_1/Pendulum-v1.zip -params n_envs:1")
    assert sb3_pg.ActorCritic.load(tmp_path / "logs/ac/Pendulum-v1_2/Pendulum-v1.zip")._n_updates == 650


def test_comparison_with_sweep_plays_and_keeps_its_runs_when_repeated(sb3_pg_command, tmp_path):
    output_directory = shutil.copytree(FIXTURE_DIRECTORY / "comparison", tmp_path / "results")
    run_directories = [path.parent for path in output_directory.rglob("run.json")]
    assert len(run_directories) == 8
    run_files = {path.read_bytes() for run in run_directories for path in run.rglob("*") if path.is_file()}
    sweep_columns = read_sweep_rows(output_directory)[0].keys()
    assert "Episode Reward" in sb3_pg_command("enjoy --algo ac --env CartPole-v1 -f results --no-render -n 600")
    sb3_pg_command(
        "compare --algos reinforce ac --envs CartPole-v1 --seeds 2 -n 400 --evaluations 2 --eval-episodes 2 "
        "--workers 1 --sweep trace_lambda:0,0.9 --out results"
    )
    assert run_files <= {path.read_bytes() for path in output_directory.rglob("*") if path.is_file()}
    sweep_rows = read_sweep_rows(output_directory)
    assert len(sweep_rows) == 2 and sweep_columns <= sweep_rows[0].keys()
