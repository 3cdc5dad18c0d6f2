"""A rule gives the same result on the compiled and the autograd back end. A forward hook selects autograd."""

import numpy as np
import pytest
from helpers.models import (
    VARIANTS,
    CallAtTimestep,
    build_variant,
    get_weights,
    make_dummy_vec_env,
    parametrize_variants,
)

#: These variants use a torch optimizer or extractor, so their rules always run as Python.
UNCOMPILED_VARIANTS = [name for name in VARIANTS if name.endswith(("optimizer", "extractor"))]


def register_noop_hooks(*networks):
    return [network.register_forward_hook(lambda *_: None) for network in networks if network is not None]


def get_back_end_names(model):
    return {approximator.name for approximator in model.policy.runtime().approximators}


def assert_same_weight_change(reference, model, initial_weights):
    expected_change = get_weights(reference.policy) - initial_weights
    assert np.abs(expected_change).max() > 0 and reference._n_updates == model._n_updates
    np.testing.assert_allclose(
        get_weights(model.policy) - initial_weights, expected_change, atol=2e-3 * np.abs(expected_change).max()
    )


@parametrize_variants
@pytest.mark.parametrize("n_envs", [1, 3])
def test_compiled_run_matches_autograd_run(variant, n_envs):
    compiled, hooked = (build_variant(variant, make_dummy_vec_env(n_envs)) for _ in range(2))
    initial_weights = get_weights(compiled.policy)
    register_noop_hooks(hooked.policy.actor, hooked.policy.critic, hooked.policy.twin, hooked.policy.slope)
    assert_same_weight_change(compiled.learn(30 * n_envs), hooked.learn(30 * n_envs), initial_weights)
    assert compiled.collector.is_native == (variant not in UNCOMPILED_VARIANTS)
    assert ("autograd" in get_back_end_names(compiled)) == variant.endswith("extractor")
    assert not hooked.collector.is_native and get_back_end_names(hooked) == {"autograd"}


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name not in UNCOMPILED_VARIANTS])
def test_adding_and_removing_hooks_mid_episode_preserves_training(variant):
    """Traces, step-rule state, target weights and unfinished batches transfer between the back ends."""
    reference_model, model, hooks = build_variant(variant), build_variant(variant), []
    initial_weights = get_weights(reference_model.policy)

    def add_hooks(model):
        assert model.collector.is_native and not model._last_episode_starts.any()
        hooks.extend(register_noop_hooks(model.policy.actor, model.policy.critic))

    def remove_hooks(model):
        assert not model.collector.is_native and not model._last_episode_starts.any()
        for hook in hooks:
            hook.remove()

    assert_same_weight_change(
        reference_model.learn(40),
        model.learn(40, [CallAtTimestep(17, add_hooks), CallAtTimestep(26, remove_hooks)]),
        initial_weights,
    )
    assert hooks and model.collector.is_native
