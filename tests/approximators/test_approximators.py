"""Compare the compiled and sparse backends with autograd, and autograd with finite differences."""

import copy
import pickle

import numpy as np
import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from sb3_pg import ActorCritic
from sb3_pg.policies.approximators import AutogradApproximator, make_approximator
from sb3_pg.policies.approximators.layers import LogStd, SharedLinear, SparseLinear

ACTIVATIONS = [nn.ReLU, nn.Tanh, nn.Sigmoid, nn.SiLU, nn.GELU, nn.Identity, nn.Dropout]
ACTIVATIONS += [lambda: nn.LeakyReLU(0.2), lambda: nn.ELU(0.7)]
deterministic_settings = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def create_random_mlp(rng):
    width = input_size = int(rng.integers(1, 9))
    layers = []
    for _ in range(rng.integers(0, 4)):
        layers.append(nn.Linear(width, width := int(rng.integers(3, 40)), bias=rng.random() < 0.7))
        if rng.random() < 0.5:
            layers.append(nn.LayerNorm(width, 0.01, elementwise_affine=rng.random() < 0.6, bias=rng.random() < 0.6))
        layers.append(ACTIVATIONS[rng.integers(len(ACTIVATIONS))]())
    return input_size, [nn.Sequential(*layers), *create_random_head(rng, lambda outputs: nn.Linear(width, outputs))]


def create_random_head(rng, create_linear):
    size, kind = int(rng.integers(1, 4)), rng.choice(["plain", "fixed", "learned", "state"])
    last = create_linear(2 * size if kind == "state" else size)
    return [last] if kind == "plain" else [last, LogStd(size, -0.3, learned=kind == "learned")]


def create_randomized_module(layers, rng, dtype):
    module = nn.Sequential(*layers).to(dtype)
    for parameter in module.parameters():
        parameter.data = th.as_tensor(rng.normal(0, 0.6, parameter.shape), dtype=dtype)
        parameter.requires_grad_(bool(rng.random() < 0.8))
    return module


def assert_agrees_with_autograd(module, x, name, rng):
    reference, f = AutogradApproximator(copy.deepcopy(module)), make_approximator(module, x.shape[1])
    assert f.name == name
    (y, tape), (expected, expected_tape) = f(x), reference(x)
    c, w = rng.normal(size=y.shape).astype(f.dtype), rng.normal(size=f.size).astype(f.dtype)
    pairs = [
        (y, expected),
        (f.get_weights(), reference.get_weights()),
        (tape.pushforward(w), expected_tape.pushforward(w)),
    ]
    for rows in (1, len(x)):
        actual, target = f.create_gradient_buffer(rows), reference.create_gradient_buffer(rows)
        for _ in range(2):  # A pullback accumulates into the buffer.
            tape.pullback(c, actual)
            expected_tape.pullback(c, target)
        pairs += [(actual.data, target.data), (actual.dot(w), target.data @ w)]
    if name == "compiled":
        pairs.append((tape.compute_input_gradient(c), expected_tape.compute_input_gradient(c)))
    tolerance = 1e-9 if f.dtype == np.float64 else 2e-4
    for actual, target in pairs:
        np.testing.assert_allclose(actual, target, atol=tolerance * (1 + np.abs(target).max(initial=0)))


@deterministic_settings
@given(st.integers(0, 2**31), st.sampled_from([1, 3, 9]), st.sampled_from([th.float32, th.float64]))
def test_compiled_mlp_matches_autograd(seed, n, dtype):
    rng = np.random.default_rng(seed)
    inputs, layers = create_random_mlp(rng)
    x = th.as_tensor(rng.normal(0, 2, (n, inputs)), dtype=dtype).numpy()
    assert_agrees_with_autograd(create_randomized_module(layers, rng, dtype), x, "compiled", rng)


@deterministic_settings
@given(st.integers(0, 2**31), st.sampled_from([1, 5]), st.sampled_from([th.float32, th.float64]))
def test_sparse_maps_agree_with_autograd(seed, n, dtype):
    rng = np.random.default_rng(seed)
    layers = create_random_head(rng, lambda outputs: SparseLinear(11, outputs, bias=rng.random() < 0.5))
    assert_agrees_with_autograd(
        create_randomized_module(layers, rng, dtype), rng.integers(11, size=(n, 4)), "sparse", rng
    )


@pytest.mark.parametrize("n", [1, 2, 7])
def test_shared_weights_agree_with_autograd(n):
    rng = np.random.default_rng(n)
    module = create_randomized_module([SharedLinear(3, 5)], rng, th.float64).requires_grad_()
    assert_agrees_with_autograd(module, rng.normal(size=(n, 15)), "compiled", rng)


def test_autograd_agrees_with_finite_differences():
    rng = np.random.default_rng(0)
    module = create_randomized_module(
        [nn.Linear(3, 6), nn.Softplus(), nn.Linear(6, 2)], rng, th.float64
    ).requires_grad_()
    f, x, c = make_approximator(module, 3), rng.normal(size=(4, 3)), rng.normal(size=(4, 2))
    theta, tape = f.get_weights().copy(), f(x)[1]
    jacobian = np.stack(
        [
            (f.evaluate_with_weights(theta + e, x) - f.evaluate_with_weights(theta - e, x)) / 2e-6
            for e in 1e-6 * np.eye(f.size)
        ],
        axis=-1,
    )
    assert f.name == "autograd"
    np.testing.assert_allclose(f.compute_jacobian(tape, c), np.einsum("no,nop->np", c, jacobian), atol=1e-7)
    np.testing.assert_allclose(tape.pushforward(theta), jacobian @ theta, atol=1e-7)


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def create_hooked_layers():
    layer = nn.Linear(2, 2)
    layer.register_forward_hook(lambda module, inputs, output: output + 1)
    return [layer]


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [DoubledLinear(2, 2)],
        create_hooked_layers,
        lambda: [nn.Linear(2, 2)] * 2,
        lambda: [nn.Linear(2, 2), nn.GELU("tanh")],
    ],
    ids=["subclass", "hook", "tied", "unknown"],
)
def test_unsupported_module_falls_back_to_autograd(layers):
    module, x = nn.Sequential(*layers()), th.randn(3, 2)
    f = make_approximator(module, 2)
    assert f.name == "autograd"
    np.testing.assert_allclose(f(x.numpy())[0], module(x).detach(), atol=1e-6)


def copy_by_state_dict(model, source_model):
    model.policy.load_state_dict(source_model.policy.state_dict())


def copy_by_assignment(model, source_model):
    model.policy.load_state_dict(copy.deepcopy(source_model.policy.state_dict()), assign=True)


def copy_by_vector(model, source_model):
    model.policy.load_from_vector(source_model.policy.parameters_to_vector())


def copy_with_dtype_round_trip(model, source_model):
    copy_by_state_dict(model, source_model)
    model.policy.to(th.float64).to(th.float32)


def copy_by_deepcopy(model, source_model):
    model.policy = copy.deepcopy(source_model.policy)


def copy_by_pickle(model, source_model):
    model.policy = pickle.loads(pickle.dumps(source_model.policy))


@pytest.mark.parametrize(
    "copy_weights",
    [
        copy_by_state_dict,
        copy_by_assignment,
        copy_by_vector,
        copy_with_dtype_round_trip,
        copy_by_deepcopy,
        copy_by_pickle,
    ],
)
@pytest.mark.parametrize(("policy", "features"), [("MlpPolicy", "raw"), ("LinearPolicy", "tiles")])
def test_externally_assigned_weights_are_used_by_predict_and_learn(copy_weights, policy, features):
    def create_model():
        kwargs = {"features": features}
        return ActorCritic(policy, "Pendulum-v1", 1e-4, preset="textbook", seed=0, policy_kwargs=kwargs)

    model, source_model, observation = create_model(), create_model(), np.array([1, 0, 0.5], np.float32)
    model.predict(observation)  # Builds the runtime that the change invalidates.
    with th.no_grad():
        for parameter in source_model.policy.parameters():
            parameter += 0.05 * th.randn_like(parameter)
    initial_weights = source_model.policy.parameters_to_vector()
    copy_weights(model, source_model)
    expected = source_model.policy.get_distribution(th.tensor(observation[None])).mode().detach().clamp(-2, 2)
    np.testing.assert_allclose(model.predict(observation, deterministic=True)[0], expected[0], atol=1e-5)
    trained_weights = [candidate.learn(5).policy.parameters_to_vector() for candidate in (model, source_model)]
    assert not np.array_equal(trained_weights[0], initial_weights)
    np.testing.assert_array_equal(*trained_weights)
