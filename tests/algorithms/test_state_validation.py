"""A saved state key that is missing, unknown or of another shape raises an error that names it."""

import io
import re

import numpy as np
import pytest
from helpers.models import (
    RandomObservationEnv,
    build_variant,
    get_weights,
    parametrize_variants,
    save_and_load,
    save_to_buffer,
)

from sb3_pg.algorithms.serialization import archive
from sb3_pg.collection.collector import Collector


def save_with_state(model, state, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Collector, "state_dict", lambda self: state)
        return io.BytesIO(save_to_buffer(model).getvalue())


@parametrize_variants
def test_missing_or_reshaped_key_raises(variant, monkeypatch):
    model = build_variant(variant).learn(30)
    state = archive.read_archive(save_to_buffer(model))[2]["state"]
    keys = sorted(key for key in state if not key.endswith((".live", "batch.rewards")))
    for key in map(str, np.random.default_rng(0).choice(keys, 4, replace=False)):
        without_key = {name: value for name, value in state.items() if name != key}
        for corrupt_state in (without_key, {**state, key: np.zeros((*state[key].shape, 7))}):
            with pytest.raises(ValueError, match=re.escape(repr(key))):
                type(model).load(save_with_state(model, corrupt_state, monkeypatch))


def test_unknown_key_raises(monkeypatch):
    model = build_variant("ac").learn(30)
    file = save_with_state(model, {**model.collector.state_dict(), "rule.momentum": np.ones(3)}, monkeypatch)
    with pytest.raises(ValueError, match=r"'rule\.momentum', for which this model has no field"):
        type(model).load(file)


def test_missing_key_raises_when_load_overrides_option(monkeypatch):
    model = build_variant("ac").learn(30)
    state = {key: value for key, value in model.collector.state_dict().items() if key != "rule.z.data"}
    with pytest.raises(ValueError, match=r"no key 'rule\.z\.data'"):
        type(model).load(save_with_state(model, state, monkeypatch), gamma=0.9)


@pytest.mark.parametrize(
    ("variant", "arguments"), [("dpg-gq-natural", dict(critic="lstsq")), ("dpg-q", dict(buffer_size=5000))]
)
def test_load_as_another_variant_keeps_weights(variant, arguments):
    model = build_variant(variant).learn(30)
    np.testing.assert_array_equal(
        get_weights(save_and_load(model, RandomObservationEnv(), **arguments).policy), get_weights(model.policy)
    )
