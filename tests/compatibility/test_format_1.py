"""Every file that sb3_pg 0.1.0 wrote loads completely. The expected values are those which that release recorded."""

import re
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers.models import VARIANTS, get_weights, save_and_load

import sb3_pg
from sb3_pg.algorithms import load_policy

from .accessors import get_learning_state, get_policy_state
from .deterministic_env import make_mid_episode_vec_env, make_recorded_observations
from .support import (
    assert_next_weights_match,
    compute_actor_output,
    compute_predictions,
    flatten_optimizer_state,
    select_section,
)

FIXTURE_DIRECTORY = Path(__file__).parent / "format_1"
MODEL_NAMES = sorted(path.stem for path in FIXTURE_DIRECTORY.glob("models/*.zip"))
parametrize_models = pytest.mark.parametrize("name", MODEL_NAMES)


def load_model(name):
    record = dict(np.load(FIXTURE_DIRECTORY / "models" / f"{name}.npz"))
    env = make_mid_episode_vec_env(str(record["kind"]), record["env"])
    model = getattr(sb3_pg, str(record["algorithm"])).load(
        FIXTURE_DIRECTORY / "models" / name, env, "cpu", force_reset=False
    )
    if "replayed_rewards" in record:
        model.load_replay_buffer(FIXTURE_DIRECTORY / "models" / f"{name}-buffer")
    return model, record


def is_trace_index_key(key):
    """Return whether ``key`` names the indices of a trace's nonzero entries, which are derived from the trace."""
    return key.startswith("episode/") and key.endswith("/1")


def get_migrated_value(key, state, model):
    """Return the current value that corresponds to the format 1 array ``key``, or None if there is none."""
    components, rule = key.split("/"), model.rule
    auxiliary_name = next((name for name in ("u", "w", "g") if hasattr(rule, name)), "")
    if components[0] in ("sgd", "bounded", "adam"):
        name = {"auxiliary": auxiliary_name, "correction_phi": "u_phi", "correction_x": "u_x"}.get(
            components[1], components[1]
        )
        step_rule = getattr(rule, name).step_rule
        return step_rule.count if components[2] == "1" else step_rule.state_vectors
    if len(components) == 5 and not is_trace_index_key(key):  # Format 1 decayed a trace one step earlier.
        trace = rule.z if components[3] == "actor" else rule.e if model.critic == "gtd" else rule.z_w
        return trace.buffer.dense() * model.trace_lambda * (1 if model.average_reward else model.gamma)
    if key == "ratio_sums":  # Format 1 decayed these one batch earlier.
        return 0.99 * state[key]
    state_keys = {
        "episode/return": ["running_return"],
        "episode/discount": ["discount"],
        "average_reward": ["rule.average_reward"],
        "mean_return": ["rule.batches", "rule.mean_return"],
        "advantage_spread": ["rule.batches", "rule.mean_advantage_std"],
        "skipped_updates": ["rule.skipped_updates"],
        "lstd_matrix": ["rule.earlier"],
        "compatible/0": [f"rule.{auxiliary_name}.weights"],
        "gtd/0": ["rule.u.weights"],
        "correction/phi/0": ["rule.u_phi.weights"],
        "correction/x/0": ["rule.u_x.weights"],
        "target/0": ["rule.actor_target.lag"],
        "target/1": ["rule.critic_target.lag"],
    }.get(key, [key])
    return [state[name] for name in state_keys] if all(name in state for name in state_keys) else None


def assert_predictions_match(policy, record):
    for key, actual in compute_predictions(policy, make_recorded_observations(str(record["kind"]))).items():
        np.testing.assert_allclose(actual, record[key], atol=1e-5, err_msg=key)


def test_every_released_variant_has_fixture():
    assert len(MODEL_NAMES) == 33 and len(set(MODEL_NAMES) & set(VARIANTS)) == 27


@parametrize_models
def test_model_has_recorded_weights_statistics_and_actions(name):
    model, record = load_model(name)
    np.testing.assert_array_equal(get_weights(model.policy), record["weights"])
    assert [model.num_timesteps, model._n_updates, model._episode_num] == record["counters"].tolist()
    for key, value in select_section(record, "statistics/").items():
        np.testing.assert_array_equal(get_policy_state(model.policy)[f"normalizer.{key}"], value)
    assert_predictions_match(model.policy, record)
    np.testing.assert_allclose(
        model.predict(make_recorded_observations(str(record["kind"])))[0], record["sampled"], atol=1e-5
    )


@parametrize_models
def test_model_has_recorded_traces_step_rule_state_and_batch(name):
    model, record = load_model(name)
    state = get_learning_state(model)
    for key, value in select_section(record, "memory/").items():
        actual = get_migrated_value(key, state, model)
        if actual is None:  # Format 1 stored some arrays that the variant never used.
            assert not value.any() or (key == "episode/discount" and (value == 1).all()) or is_trace_index_key(key), key
        else:
            np.testing.assert_allclose(np.reshape(actual, value.shape), value, rtol=1e-6, err_msg=key)
    for key, value in select_section(record, "batch/").items():
        np.testing.assert_array_equal(state[f"batch.{key}"], value)
    if "optimizer" in record:
        np.testing.assert_array_equal(flatten_optimizer_state(model.policy), record["optimizer"])
    if "replayed_rewards" in record:
        np.testing.assert_array_equal(model.replay_buffer.rewards, record["replayed_rewards"])


@parametrize_models
@pytest.mark.parametrize("resave", [False, True])
def test_training_continues_as_recorded(name, resave):
    model, record = load_model(name)
    if resave:
        buffer, model = getattr(model, "replay_buffer", None), save_and_load(model, model.env, force_reset=False)
        model.replay_buffer = buffer
    assert_next_weights_match(model, record)


@pytest.mark.parametrize("name", ["ac", "dpg-compatible"])
def test_policy_file_has_recorded_predictions(name):
    policy = sb3_pg.MlpPolicy.load(FIXTURE_DIRECTORY / "policies" / f"{name}.pth")
    assert_predictions_match(policy, np.load(FIXTURE_DIRECTORY / "models" / f"{name}.npz"))


def test_custom_algorithm_file_loads_into_documented_example():
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)\nmodel = ", page, re.DOTALL)[1], namespace := {"__name__": "olpomdp"})
    path, record = FIXTURE_DIRECTORY / "own" / "olpomdp", np.load(FIXTURE_DIRECTORY / "own" / "olpomdp.npz")
    model = namespace["OLPOMDP"].load(path, make_mid_episode_vec_env("masked", record["env"]), force_reset=False)
    np.testing.assert_array_equal(get_weights(model.policy), record["weights"])
    assert_predictions_match(model.policy, record)
    assert model.rule.mean_reward == record["mean_reward"].item() != 0 and record["trace"].any()
    decayed = model.gamma * model.rule.z.buffer.dense()  # Format 1 decayed a trace one step earlier.
    np.testing.assert_allclose(decayed, record["trace"], rtol=1e-6)
    assert (get_weights(model.learn(4, reset_num_timesteps=False).policy) != record["weights"]).any()
    with pytest.raises(ValueError, match="was saved by"):
        sb3_pg.ActorCritic.load(path)


def test_foreign_bytecode_raises_unless_replaced_by_custom_objects():
    path = FIXTURE_DIRECTORY / "own" / "lambdas.zip"
    with pytest.raises(ValueError, match=r"Python 3\.11 compiled.*'learning_rate': "):
        sb3_pg.ActorCritic.load(path)
    with pytest.raises(ValueError, match=r"custom_objects=\{'policy_kwargs': \.\.\.\}"):
        load_policy(path)
    custom_objects = {
        "learning_rate": lambda progress: 0.01 * progress,
        "policy_kwargs": dict(features=lambda observations: np.tanh(observations)),
    }
    model = sb3_pg.ActorCritic.load(path, gym.make("CartPole-v1"), custom_objects=custom_objects)
    expected_weights = np.load(FIXTURE_DIRECTORY / "own" / "lambdas.npy")
    np.testing.assert_array_equal(get_weights(model.policy), expected_weights)
    assert model.lr_schedule(0.5) == 0.005
    assert (get_weights(model.learn(50).policy) != expected_weights).any()


def test_zoo_and_comparison_models_have_recorded_outputs():
    record = dict(np.load(FIXTURE_DIRECTORY / "runs.npz"))
    observations = record.pop("observations")
    assert len(record) == 6
    for path, output in record.items():
        policy = (sb3_pg.REINFORCE if "reinforce" in path else sb3_pg.ActorCritic).load(FIXTURE_DIRECTORY / path).policy
        np.testing.assert_allclose(compute_actor_output(policy, observations), output, atol=1e-5)


def test_zoo_run_plays_and_resumes_training(sb3_pg_command, tmp_path):
    shutil.copytree(FIXTURE_DIRECTORY / "zoo", tmp_path / "logs")
    output = sb3_pg_command("enjoy --algo ac --env Pendulum-v1 --no-render -n 200")
    assert "Loading running average" in output and "Episode Length 200" in output
    sb3_pg_command("train --algo ac --env Pendulum-v1 -n 50 -i logs/ac/Pendulum-v1_1/Pendulum-v1.zip -params n_envs:1")
    assert sb3_pg.ActorCritic.load(tmp_path / "logs/ac/Pendulum-v1_2/Pendulum-v1.zip")._n_updates == 650


def test_comparison_plays_and_keeps_its_runs_when_repeated(sb3_pg_command, tmp_path):
    output_directory = shutil.copytree(FIXTURE_DIRECTORY / "comparison", tmp_path / "results")
    run_files = {path.read_bytes() for path in output_directory.glob("*/*/**/*") if path.is_file()}
    assert "Episode Reward" in sb3_pg_command("enjoy --algo ac --env CartPole-v1 -f results --no-render -n 600")
    size_arguments = "--seeds 2 -n 400 --evaluations 2 --eval-episodes 2 --workers 1"
    sb3_pg_command(f"compare --algos reinforce ac --envs CartPole-v1 {size_arguments} --out results")
    assert len(run_files) > 20 and run_files <= {
        path.read_bytes() for path in output_directory.rglob("*") if path.is_file()
    }
