"""Invalid inputs cannot make a kernel access memory out of bounds."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import invalid_inputs
from helpers.models import (
    RandomObservationEnv,
    assert_same_run,
    build_model,
    build_variant,
    parametrize_algorithms,
    parametrize_variants,
    save_to_buffer,
)

from sb3_pg import ActorCritic
from sb3_pg.approximators import GradientBuffer

SEED_COUNT = 30


@pytest.fixture(scope="module")
def bounds_checked_outcomes():
    command = [sys.executable, "-m", invalid_inputs.__name__, str(SEED_COUNT)]
    env = {**os.environ, "NUMBA_BOUNDSCHECK": "1"}
    result = subprocess.run(command, env=env, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trial", invalid_inputs.TRIALS)
def test_invalid_input_raises_or_keeps_weights_finite(trial, bounds_checked_outcomes):
    """An ``IndexError`` under ``NUMBA_BOUNDSCHECK=1`` must also occur without it, or it reveals a silent overrun."""
    outcomes = bounds_checked_outcomes[trial.__name__]
    assert len(outcomes) == SEED_COUNT and any(status != "learned" for status, _ in outcomes)
    for seed, (status, detail) in enumerate(outcomes):
        if status == "learned":
            assert detail or trial is invalid_inputs.replace_tensor, f"seed {seed} left weights that are not finite"
        elif trial not in (
            invalid_inputs.replace_tensor,
            invalid_inputs.corrupt_state_dict,
            invalid_inputs.corrupt_saved_state,
        ):
            assert status in ("ValueError", "DivergenceError"), (seed, detail)
        elif status == "IndexError":
            assert invalid_inputs.run_trial(trial, seed)[0] == "IndexError", f"seed {seed} overran an array"


@parametrize_algorithms
@pytest.mark.parametrize("output_size", [1, 7])
def test_output_layer_with_wrong_shape_raises(algorithm, output_size):
    model = build_model(algorithm).learn(30)
    output_layer = [layer for layer in model.policy.actor if isinstance(layer, th.nn.Linear)][-1]
    output_layer.weight, output_layer.bias = (
        th.nn.Parameter(th.ones(output_size, 5)),
        th.nn.Parameter(th.ones(output_size)),
    )
    for call in (lambda: model.predict(np.zeros(3)), lambda: model.learn(30)):
        with pytest.raises(ValueError, match="The actor gives shape"):
            call()


def test_tabular_policy_rejects_log_std_with_wrong_shape():
    model = build_model(ActorCritic, RandomObservationEnv(spaces.Discrete(4)), "LinearPolicy")
    model.policy.actor[-1].log_std = th.nn.Parameter(th.zeros(2, 0))
    with pytest.raises(ValueError, match="log_std has shape"):
        model.learn(5)


@pytest.mark.parametrize("index", [-1, 8])
def test_restoring_sparse_trace_rejects_out_of_range_index(index):
    trace = GradientBuffer(2, 4, np.float32, sparse=True)
    with pytest.raises(ValueError, match=r"indices in \[0, 8\)"):
        trace.load_state_dict({**trace.state_dict(), "live": np.array([index])})


@parametrize_variants
def test_zero_timesteps_and_empty_prediction_batch_are_accepted(variant):
    model = build_variant(variant).learn(0)
    assert model.num_timesteps == 0 and model.predict(np.zeros((0, 3)))[0].shape == (0, 2)


def test_replacing_replay_buffer_array_requires_matching_shape():
    replaced_model, edited_model = (build_variant("dpg-replay").learn(30) for _ in range(2))
    valid_rewards = replaced_model.replay_buffer.rewards
    replaced_model.replay_buffer.rewards = valid_rewards[:5]
    for _ in range(2):
        with pytest.raises(ValueError, match="rewards must be"):
            save_to_buffer(replaced_model)
    replaced_model.replay_buffer.rewards = valid_rewards + 1
    edited_model.replay_buffer.rewards[:] += 1
    assert_same_run(*(model.learn(30, reset_num_timesteps=False) for model in (replaced_model, edited_model)))
