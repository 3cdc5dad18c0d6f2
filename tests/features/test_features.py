"""Compare the feature maps with their definitions, and a policy's NumPy path with its torch path."""

import itertools

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_pg import LinearPolicy, MlpPolicy
from sb3_pg.policies import features

LOW, HIGH = np.array([-1.0, 0.0]), np.array([1.0, 10.0])
X = np.random.default_rng(0).uniform(LOW, HIGH, (200, 2)).astype(np.float32)
X_UNIT_RANGE = (X - LOW) / (HIGH - LOW)


def wrap_kernel(feature_map):
    """Return a function that applies the compiled map to a batch, and asserts that it matches the torch module."""

    def apply_kernel(x):
        compiled, expected = feature_map.create_kernel(x.dtype), feature_map(th.tensor(x)).numpy()
        result = np.empty(expected.shape, x.dtype)
        for row, features_of_row in zip(np.ascontiguousarray(x), result, strict=True):
            compiled.apply(row, features_of_row)
        np.testing.assert_allclose(result, expected, atol=1e-5)
        return result

    return apply_kernel


def test_fourier_basis_matches_definition():
    expected = [np.cos(np.pi * X_UNIT_RANGE @ c) for c in itertools.product(range(3), repeat=2)]
    np.testing.assert_allclose(wrap_kernel(features.Fourier(LOW, HIGH, order=2))(X).T, expected, atol=1e-5)


def test_radial_basis_matches_definition():
    centers = itertools.product([0, 0.5, 1], repeat=2)
    expected = [np.exp(-((X_UNIT_RANGE - c) ** 2).sum(1) / (2 * 0.25**2)) for c in centers]
    np.testing.assert_allclose(wrap_kernel(features.RadialBasis(LOW, HIGH, 3, width=0.5))(X).T, expected, atol=1e-5)


def test_polynomial_features_are_all_monomials():
    assert wrap_kernel(features.Polynomial(2, degree=2))(np.array([[2.0, 3.0]])).tolist() == [[1, 2, 3, 4, 6, 9]]


def test_random_fourier_features_approximate_the_gaussian_kernel():
    th.manual_seed(0)
    x = wrap_kernel(features.RandomFourier(2, 20_000, bandwidth=2))(X[:6])
    squares = ((X[:6, None] - X[:6]) ** 2).sum(-1)
    np.testing.assert_allclose(2 * x @ x.T / 20_000, np.exp(-squares / (2 * 2**2 * 2)), atol=0.03)


def test_shared_tile_count_decreases_linearly_with_distance():
    tiles = wrap_kernel(features.Tiles(np.zeros(1), np.ones(1), n_tilings=8, n_tiles=4))
    for eighths in range(10):  # In eighths of the tile width, which is 1/4.
        first_tiles, second_tiles = tiles(np.array([[0.301], [0.301 + eighths / 32]], np.float32))
        assert len(set(first_tiles) & set(second_tiles)) == max(8 - eighths, 0)


@pytest.mark.parametrize("dimensions", [2, 30], ids=["table", "hashed"])
def test_tile_indices_are_in_range_and_distinct_for_distant_points(dimensions):
    th.manual_seed(0)
    tiles = features.Tiles(np.zeros(dimensions), np.ones(dimensions))
    active = wrap_kernel(tiles)(np.array([[-5], [0], [0.5], [1], [5]], np.float32).repeat(dimensions, 1))
    assert 0 <= active.min() and active.max() < tiles.size <= 65521
    assert (active[0] == active[1]).all() and (active[3] == active[4]).all()
    assert len(np.unique(active[1:4])) == 3 * tiles.active_count == 3 * 8


def test_one_hot_indices_match_joint_and_separate_encodings():
    rows = np.array(list(itertools.product(range(2), range(3), range(4))), np.float32)
    assert wrap_kernel(features.OneHot([2, 3, 4], joint=True))(rows).ravel().tolist() == list(range(24))
    assert wrap_kernel(features.OneHot([2, 3, 4], joint=False))(rows)[-1].tolist() == [1, 2 + 2, 5 + 3]


@pytest.mark.parametrize("spec", ["raw", "tiles", "fourier", "rbf", "rff", "polynomial", lambda s: [1, s[0] * s[1]]])
@pytest.mark.parametrize("std", ["fixed", "learned", "state"])
def test_predict_agrees_with_the_torch_modules(spec, std):
    th.manual_seed(0)
    policy = LinearPolicy(spaces.Box(LOW, HIGH, dtype=float), spaces.Box(0, 100, (2,)), features=spec, std=std)
    policy.load_from_vector(0.1 * th.randn(len(policy.parameters_to_vector())))
    runtime = policy.runtime()
    runtime.update_statistics(X)
    expected = policy.get_distribution(th.tensor(X)).mode().detach().clamp(0, 100)
    np.testing.assert_allclose(policy.predict(X, deterministic=True)[0], expected, atol=1e-3)
    values = runtime.critic(runtime.encode_critic(X))[0]
    np.testing.assert_allclose(values, policy.predict_values(th.tensor(X)).detach(), atol=1e-5)


def test_running_statistics_match_sample_statistics_at_any_scale():
    policy = MlpPolicy(spaces.Box(-np.inf, np.inf, (3,)), spaces.Discrete(2))
    x = np.column_stack([1e-9 * X[:, 0], 1e6 * X[:, 1] + 1e7, np.full(200, 7)]).astype(np.float32)
    for chunk in np.array_split(x, 7):
        policy.runtime().update_statistics(chunk)
    z = policy.runtime().encode_actor(x)
    np.testing.assert_allclose([z.mean(0), z.std(0)], [[0, 0, 0], [1, 1, 0]], atol=1e-5)


@pytest.mark.parametrize("kind", ["tiles", "rff"])
def test_state_dict_restores_random_features_and_statistics(kind):
    def create_policy(seed):
        th.manual_seed(seed)
        options = {"max_size": 50} if kind == "tiles" else {}
        return LinearPolicy(spaces.Box(LOW, HIGH, dtype=float), spaces.Discrete(2), features={"kind": kind, **options})

    source, target = create_policy(0), create_policy(1)
    source.runtime().update_statistics(X)
    source.normalizer.frozen[0] = True
    encode = target.runtime().encode_actor  # It shares the buffers, so it must reflect the load.
    assert not np.array_equal(encode(X), source.runtime().encode_actor(X))
    target.load_state_dict(source.state_dict())
    np.testing.assert_array_equal(encode(X), source.runtime().encode_actor(X))
    th.testing.assert_close(dict(target.named_buffers()), dict(source.named_buffers()), rtol=0, atol=0)


def test_state_dict_with_mismatched_features_or_statistics_raises():
    def create_policy(**kwargs):
        return LinearPolicy(spaces.Box(LOW, HIGH, dtype=float), spaces.Discrete(2), **kwargs)

    raw, linear = (
        create_policy(critic_features="raw"),
        create_policy(critic_features={"kind": "polynomial", "degree": 1}),
    )
    with pytest.raises(RuntimeError, match=r"size mismatch for normalizer\.values"):
        raw.load_state_dict(create_policy(critic_features="raw", normalize_observations=False).state_dict())
    with pytest.raises(RuntimeError, match=r"Missing key.*critic_features\.values"):
        linear.load_state_dict(raw.state_dict())
    with pytest.raises(RuntimeError, match=r"Unexpected key.*critic_features\.values"):
        raw.load_state_dict(linear.state_dict())


def test_averaging_state_dict_with_itself_preserves_tile_indices():
    policy = LinearPolicy(spaces.Box(LOW, HIGH, dtype=float), spaces.Discrete(2), features="tiles")
    active = policy.runtime().encode_actor(X).copy()
    for tau in np.linspace(0.01, 0.2, 20):
        policy.load_state_dict({name: (1 - tau) * value + tau * value for name, value in policy.state_dict().items()})
        np.testing.assert_array_equal(policy.runtime().encode_actor(X), active)
