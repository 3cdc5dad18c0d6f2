"""Exports of policies with Tuple and Dict action spaces match ``predict``."""

import runpy

import numpy as np
import pytest
from gymnasium import spaces
from helpers.mixed_actions import (
    DICT_SPACE,
    MIXED_SPACES,
    OBSERVATIONS,
    TUPLE_SPACE,
    MixedActionEnv,
    assert_valid_action,
    compute_mask,
    flatten_action,
    flatten_actions,
    list_keys,
    randomize_actor,
)
from helpers.models import build_model

from sb3_pg import NPG
from sb3_pg.analysis import export_policy, record_episode
from sb3_pg.envs import History

SPECIAL_CHARACTER_SPACE = spaces.Dict(
    {'"""\nraise SystemExit #': spaces.Discrete(3), "it's {body} \\ é": spaces.Box(0, 1, (2,)), "x": spaces.Discrete(2)}
)


def export_module(model, directory):
    return runpy.run_path(str(export_policy(model, directory / "policy.py")))


def export_session(model, directory):
    return pytest.importorskip("onnxruntime").InferenceSession(export_policy(model, directory / "policy.onnx"))


@pytest.mark.parametrize("space", [*MIXED_SPACES.values(), SPECIAL_CHARACTER_SPACE], ids=[*MIXED_SPACES, "keys"])
def test_numpy_export_returns_the_actions_of_predict(space, tmp_path):
    model = randomize_actor(build_model(NPG, MixedActionEnv(space), policy_kwargs=dict(std="state")))
    act = export_module(model, tmp_path)["act"]
    assert_valid_action(space, act(OBSERVATIONS[0]))
    expected = flatten_actions(space, model.predict(OBSERVATIONS, deterministic=True)[0])
    np.testing.assert_allclose(flatten_actions(space, act(OBSERVATIONS)), expected, atol=1e-5)


def test_numpy_export_applies_masks(tmp_path):
    model, masks = randomize_actor(build_model(NPG, MixedActionEnv())), list(map(compute_mask, OBSERVATIONS))
    expected = flatten_actions(TUPLE_SPACE, model.predict(OBSERVATIONS, deterministic=True, action_masks=masks)[0])
    act = export_module(model, tmp_path)["act"]
    np.testing.assert_allclose(flatten_actions(TUPLE_SPACE, act(OBSERVATIONS, masks)), expected, atol=1e-5)
    assert not np.allclose(flatten_actions(TUPLE_SPACE, act(OBSERVATIONS)), expected, atol=1e-5)


@pytest.mark.parametrize("space", [DICT_SPACE, SPECIAL_CHARACTER_SPACE], ids=["dict", "keys"])
def test_onnx_export_has_one_output_for_each_part(space, tmp_path):
    model = randomize_actor(build_model(NPG, MixedActionEnv(space)))
    session, expected = export_session(model, tmp_path), model.predict(OBSERVATIONS, deterministic=True)[0]
    assert [output.name for output in session.get_outputs()] == [*(f"action_{key}" for key in space), "preferences"]
    *batches, preferences = session.run(None, {"observation": OBSERVATIONS})
    for key, batch in zip(list_keys(space), batches, strict=True):
        np.testing.assert_allclose(batch, np.array([action[key] for action in expected]), atol=1e-5, strict=True)
    assert preferences.shape == (len(OBSERVATIONS), 7 if space is DICT_SPACE else 5)


def test_exports_maintain_a_history_of_mixed_actions(tmp_path):
    env = History(MixedActionEnv(), frames=2, actions=True)
    model = randomize_actor(build_model(NPG, env))
    episode = record_episode(lambda observation: model.predict(observation, deterministic=True)[0], env)
    controller, session = export_module(model, tmp_path)["Controller"](), export_session(model, tmp_path)
    memory = np.zeros((1, session.get_inputs()[-1].shape[1]))
    for observation, expected in zip(episode.observations[:-1].astype(np.float32), episode.actions, strict=True):
        np.testing.assert_allclose(flatten_action(TUPLE_SPACE, controller.act(observation)), expected, atol=1e-5)
        *parts, _, memory = session.run(None, {"observation": observation[None], "memory": memory})
        np.testing.assert_allclose(flatten_action(TUPLE_SPACE, parts), expected, atol=1e-5)
