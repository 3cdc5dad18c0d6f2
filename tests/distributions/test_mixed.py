"""The joint distribution of a softmax and a Gaussian, against ``torch.distributions`` and autograd."""

import numpy as np
import pytest
import torch as th
from torch.distributions import Categorical, Normal, kl_divergence

from sb3_pg.distributions.gaussian import Gaussian
from sb3_pg.distributions.mixed import Mixed
from sb3_pg.distributions.random import RandomGenerator
from sb3_pg.distributions.softmax import Softmax


def create_distribution(sizes, box_width):
    bound = np.ones(box_width)
    return Mixed(Softmax(np.array(sizes), np.float32), Gaussian(-bound, bound, np.float32))


def create_torch_factors(y, sizes, box_width):
    """Return one torch distribution for each column of an action."""
    *logits, mean, log_std = y.split([*sizes, box_width, box_width], dim=1)
    normals = [Normal(mean[:, j], log_std[:, j].exp()) for j in range(box_width)]
    return [Categorical(logits=head) for head in logits] + normals


def compute_torch_kl(factors, other_factors):
    return sum(map(kl_divergence, factors, other_factors, strict=True))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected.detach().numpy(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_score_entropy_kl_and_fisher_product_match_autograd(seed):
    rng = np.random.default_rng(seed)
    layout = rng.integers(1, 5, rng.integers(1, 4)).tolist(), int(rng.integers(1, 4))
    pi, row_count = create_distribution(*layout), rng.integers(1, 6)
    y, other, u = rng.normal(0, 0.7, (3, row_count, pi.outputs)).astype(np.float32)
    actions = np.empty((row_count, pi.width))
    pi.sample(y, RandomGenerator(np.float32, rng=rng), actions)
    y_tensor = th.tensor(y, dtype=th.float64, requires_grad=True)
    factors = create_torch_factors(y_tensor, *layout)

    score, log_prob = pi.compute_score(y, actions)
    expected_log_prob = sum(factor.log_prob(th.tensor(actions[:, j])) for j, factor in enumerate(factors))
    assert_close(log_prob, expected_log_prob)
    assert_close(score, th.autograd.grad(expected_log_prob.sum(), y_tensor, retain_graph=True)[0])

    entropy = sum(factor.entropy() for factor in factors)
    assert_close(pi.entropy(y), entropy)
    assert_close(pi.compute_entropy_gradient(y), th.autograd.grad(entropy.sum(), y_tensor, retain_graph=True)[0])

    other_factors = create_torch_factors(th.tensor(other).double(), *layout)
    assert_close(pi.compute_kl(y, other), compute_torch_kl(factors, other_factors))

    # The Fisher matrix is the Hessian of KL(π(y) ‖ π(z)) at z = y.
    kl = compute_torch_kl(create_torch_factors(y_tensor.detach(), *layout), factors).sum()
    (kl_gradient,) = th.autograd.grad(kl, y_tensor, create_graph=True)
    assert_close(pi.compute_fisher_product(y, u), th.autograd.grad((kl_gradient * th.tensor(u)).sum(), y_tensor)[0])


def test_masked_samples_have_the_expected_moments_and_mode():
    pi, row_count = create_distribution([3], 1), 20_000
    y = np.tile(np.float32([np.log(1), np.log(9), np.log(3), 0.5, np.log(0.2)]), (row_count, 1))
    pi.apply_mask(y, np.tile([True, False, True], (row_count, 1)))
    actions = np.empty((row_count, 2))
    pi.sample(y, RandomGenerator(np.float32, rng=np.random.default_rng(0)), actions)
    assert np.bincount(actions[:, 0].astype(int)) / row_count == pytest.approx([0.25, 0, 0.75], abs=0.015)
    assert [actions[:, 1].mean(), actions[:, 1].std()] == pytest.approx([0.5, 0.2], abs=0.01)
    assert abs(np.corrcoef(actions.T)[0, 1]) < 0.03
    pi.mode(y, actions)
    assert (actions == [2, 0.5]).all()


def test_restraint_and_rate_factor_match_a_hand_derivation():
    pi = create_distribution([2], 1)
    y = np.float32([[np.log(3), 0, 0.5, 0], [0, 0, 0, -2.5]])
    score = np.zeros_like(y)
    pi.add_restraint_gradient(y, np.array([[0, 1.5], [1, -2.0]]), 2.0, np.array([4.0, -4.0]), score)
    # Logits: sign(δ) × 0.2 × (1/2 − π). μ: −sign(δ) × 2 × excess. log σ: that times (a − μ).
    np.testing.assert_allclose(score, [[-0.05, 0.05, -1, -1], [0, 0, -2, 4]], atol=1e-6)
    assert pi.compute_rate_factor(y) == pytest.approx(np.exp(-2.5 + 1.5))
