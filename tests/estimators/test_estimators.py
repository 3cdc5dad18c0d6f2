"""Compare the distributions with torch's, the step rules with their equations, and the solvers with dense algebra."""

import numpy as np
import pytest
import torch as th
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence

from sb3_pg.approximators.gradients import Gradient, Trace
from sb3_pg.distributions.gaussian import Gaussian
from sb3_pg.distributions.random import RandomGenerator
from sb3_pg.distributions.softmax import Softmax
from sb3_pg.estimators import linear_solvers
from sb3_pg.estimators.returns import compute_discounted_sums
from sb3_pg.optimizers.learner import Learner
from sb3_pg.optimizers.step_rules import STEP_RULES
from sb3_pg.policies.approximators import make_approximator
from sb3_pg.policies.approximators.layers import SparseLinear
from sb3_pg.policies.approximators.step_rules import OptimizerStep


def create_gaussian(width):
    return Gaussian(np.full(width, -1.0), np.full(width, 1.0), float)


DISTRIBUTION_CASES = {
    "softmax": (
        Softmax(np.array([3, 2]), float),
        5,
        lambda y: [Categorical(logits=y[:, :3]), Categorical(logits=y[:, 3:])],
    ),
    "gaussian": (create_gaussian(2), 4, lambda y: [Normal(y[:, j], y[:, 2 + j].exp()) for j in range(2)]),
}


def sample_actions(distribution, y, rng):
    actions = np.empty((len(y), distribution.width))
    distribution.sample(y, RandomGenerator(float, rng=rng), actions)
    return actions


def test_random_generator_matches_numpy():
    generator, rng = RandomGenerator(float, rng=np.random.default_rng(0)), np.random.default_rng(0)
    for count in (1, 2, 7, 1000):
        assert [generator.sample_integer(count) for _ in range(5)] == rng.integers(count, size=5).tolist()
        assert generator.permutation(count).tolist() == rng.permutation(count).tolist()
        assert [generator.uniform(), generator.normal()] == pytest.approx([rng.random(), rng.standard_normal()])


@pytest.mark.parametrize("name", DISTRIBUTION_CASES)
def test_distribution_agrees_with_torch(name):
    (distribution, outputs, create_torch_distributions), rng = DISTRIBUTION_CASES[name], np.random.default_rng(0)
    y, other, u = rng.normal(size=(3, 6, outputs))
    actions, weights, tensor = (
        sample_actions(distribution, y, rng),
        rng.normal(size=6),
        th.tensor(y, requires_grad=True),
    )

    def compute_torch_kl(other_y):
        return sum(
            kl_divergence(p, q)
            for p, q in zip(create_torch_distributions(th.tensor(y)), create_torch_distributions(other_y), strict=True)
        )

    def compute_gradient(values):
        return th.autograd.grad(values @ th.tensor(weights), tensor)[0]

    log_prob = sum(p.log_prob(th.tensor(actions[:, j])) for j, p in enumerate(create_torch_distributions(tensor)))
    entropy = sum(p.entropy() for p in create_torch_distributions(tensor))
    curvature = th.autograd.functional.hvp(lambda other_y: compute_torch_kl(other_y).sum(), th.tensor(y), th.tensor(u))[
        1
    ]
    for value, expected in [
        (distribution.compute_score(y, actions)[1], log_prob),
        (weights[:, None] * distribution.compute_score(y, actions)[0], compute_gradient(log_prob)),
        (distribution.entropy(y), entropy),
        (weights[:, None] * distribution.compute_entropy_gradient(y), compute_gradient(entropy)),
        (distribution.compute_kl(y, other), compute_torch_kl(th.tensor(other))),
        (distribution.compute_fisher_product(y, u), curvature),
    ]:
        np.testing.assert_allclose(value, expected.detach(), atol=1e-9)


def test_samples_follow_the_distribution_and_the_mask():
    rng, n, softmax = np.random.default_rng(0), 40_000, Softmax(np.array([4]), float)
    y = np.tile(np.log([1.0, 5.0, 2.0, 1.0]), (n, 1))
    softmax.apply_mask(y, np.tile([True, False, True, True], (n, 1)))
    counts = np.bincount(sample_actions(softmax, y, rng)[:, 0].astype(int))
    assert counts[1] == 0
    np.testing.assert_allclose(counts / n, [0.25, 0, 0.5, 0.25], atol=4 * 0.5 / n**0.5)
    actions = sample_actions(create_gaussian(1), np.tile([3.0, np.log(2)], (n, 1)), rng)
    np.testing.assert_allclose([actions.mean(), actions.std()], [3, 2], atol=4 * 2 / n**0.5)


def test_discounted_sums_match_manual_calculation():
    sums = compute_discounted_sums(np.array([1.0, 2, 4, 8, 16]), np.array([False, False, True, False, True]), 0.5)
    assert sums.tolist() == [1 + 1 + 1, 2 + 2, 4, 8 + 8, 16]


def create_linear_approximator(size=5):
    module = nn.Linear(size, 1, bias=False).double()
    nn.init.zeros_(module.weight)
    return make_approximator(module, size)


def create_learner(f, rule, max_norm=None):
    return Learner("actor", f.get_weights(), STEP_RULES[rule](f.get_weights(), max_norm), f.sparse)


def apply_directions(learner, directions, rate):
    for direction in directions:
        learner.ascend_along(rate, np.array(direction, float))
    return learner.weights


DIRECTIONS = np.random.default_rng(0).normal(size=(30, 5))


@pytest.mark.parametrize(("rule", "optimizer"), [("sgd", th.optim.SGD), ("adam", th.optim.Adam)])
@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_step_rule_agrees_with_torch(rule, optimizer, max_norm):
    module = create_linear_approximator().module
    reference = optimizer(module.parameters(), lr=0.1, maximize=True)
    for direction in DIRECTIONS:
        module.weight.grad = th.tensor(direction[None])
        nn.utils.clip_grad_norm_(module.parameters(), max_norm or np.inf)
        reference.step()
    f = create_linear_approximator()
    torch_learner = Learner("f", f.get_weights(), OptimizerStep("f", f, optimizer(f.parameters, lr=1), max_norm), False)
    for learner in (create_learner(create_linear_approximator(), rule, max_norm), torch_learner):
        np.testing.assert_allclose(apply_directions(learner, DIRECTIONS, 0.1), module.weight.detach()[0], atol=1e-5)


def test_bounded_rule_follows_its_equation():
    max_abs_gradient, theta = np.zeros((2, 5))
    for direction in DIRECTIONS:
        max_abs_gradient = np.maximum(0.99995 * max_abs_gradient, np.abs(direction))
        theta += 0.1 * direction / max_abs_gradient
    np.testing.assert_allclose(
        apply_directions(create_learner(create_linear_approximator(), "bounded"), DIRECTIONS, 0.1), theta, atol=1e-6
    )


@pytest.mark.parametrize("rule", ["sgd", "bounded", "adam"])
def test_halving_the_rate_halves_the_step(rule):
    full_step, half_step = (
        apply_directions(create_learner(create_linear_approximator(), rule), DIRECTIONS, rate) for rate in (0.2, 0.1)
    )
    np.testing.assert_allclose(full_step, 2 * half_step)


@pytest.mark.parametrize("rule", ["sgd", "bounded", "adam"])
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, 1e300])
def test_non_finite_step_raises_and_leaves_weights_unchanged(rule, invalid_value):
    learner = create_learner(create_linear_approximator(), rule)
    with pytest.raises(ValueError, match="actor's step is not finite"):
        apply_directions(learner, [[1, 1, 1, 1, invalid_value]], 0.1)
    assert not learner.weights.any()
    assert np.isfinite(apply_directions(learner, DIRECTIONS, 0.1)).all()


@pytest.mark.parametrize("rule", ["sgd", "bounded", "adam"])
@pytest.mark.parametrize("n_envs", [1, 2])
def test_sparse_trace_matches_dense_trace_and_stays_sparse(rule, n_envs):
    rng, rows = np.random.default_rng(0), 2000
    sparse, dense = make_approximator(SparseLinear(rows, 1, bias=False).double(), 3), create_linear_approximator(rows)
    gradients = [Gradient(f.create_tape(n_envs), np.ones((n_envs, 1))) for f in (sparse, dense)]
    traces = [Trace(f, np.zeros(n_envs), g, stored=True) for f, g in zip((sparse, dense), gradients, strict=True)]
    learners, z = [create_learner(f, rule) for f in (sparse, dense)], np.zeros((n_envs, rows))
    for t in range(200):
        active, delta = rng.integers(rows, size=(n_envs, 3)), rng.normal(size=n_envs)
        # An episode of 10 steps ends long before a trace becomes negligible.
        ends, features = t % 10 == np.array([4, 9])[:n_envs], (active[..., None] == np.arange(rows)).sum(1, dtype=float)
        z = 0.8 * z + features
        for x, gradient, trace, learner in zip([1.0 * active, features], gradients, traces, learners, strict=True):
            gradient.at(x)
            trace.update(0.8, gradient)
            np.testing.assert_allclose(trace.buffer.dense(), z)
            learner.ascend(0.1, trace, delta)
            trace.scale(1.0 * ~ends)
        z[ends] = 0
        assert traces[0].buffer.active_counts.max() <= 30
    np.testing.assert_allclose(sparse.get_weights(), dense.get_weights(), atol=1e-12)


@pytest.mark.parametrize("decay", [0, 1e-9, 0.3, 1, 3])
def test_long_trace_equals_decayed_sum_of_gradients(decay):
    rng, f = np.random.default_rng(0), create_linear_approximator()
    gradient, z = Gradient(f.create_tape(1), np.ones((1, 1))), 0
    trace = Trace(f, np.zeros(1), gradient, stored=True)
    for x in rng.normal(size=(100, 1, 5)):
        gradient.at(x)
        trace.update(decay, gradient)
        z = decay * z + x
        np.testing.assert_allclose(trace.buffer.dense(), z)


@pytest.mark.parametrize("size", [5, 40])
def test_lstd_solves_the_ridge_system_with_fewer_or_more_weights_than_steps(size):
    rng = np.random.default_rng(0)
    (x, next_x), errors = rng.normal(size=(2, 12, size)), rng.normal(size=12)
    change = linear_solvers.solve_lstd(x, next_x, errors, np.arange(12) == 11, 0, 0.1)
    matrix = x.T @ (x - next_x)
    np.testing.assert_allclose(matrix @ change + 0.1 * np.abs(np.diag(matrix)).mean() * change, x.T @ errors)


def test_lstd_zeroes_the_traced_td_errors():
    rng, decay = np.random.default_rng(0), 0.7
    x, next_x, errors = rng.normal(size=(40, 4)), 0.5 * rng.normal(size=(40, 4)), rng.normal(size=40)
    ends = (rng.random(40) < 0.2) | (np.arange(40) == 39)
    change = linear_solvers.solve_lstd(x, next_x, errors, ends, decay, 0)
    trace, total = np.zeros((2, 4))
    for t in range(40):
        trace = trace + x[t]
        total += trace * (errors[t] + (next_x[t] - x[t]) @ change)
        trace = trace * decay * ~ends[t]
    np.testing.assert_allclose(total, 0, atol=1e-9)


@pytest.mark.parametrize("max_direct_size", [0, 10**6], ids=["conjugate gradients", "direct"])
def test_natural_direction_inverts_the_fisher_matrix(max_direct_size, monkeypatch):
    monkeypatch.setattr(linear_solvers, "MAX_DIRECT_SOLVE_SIZE", max_direct_size)
    th.manual_seed(0)
    rng, softmax = np.random.default_rng(0), Softmax(np.array([3]), float)
    f = make_approximator(nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 3)).double(), 2)
    weights, gradient = rng.dirichlet(np.ones(20)), rng.normal(size=f.size)
    y, tape = f(rng.normal(size=(20, 2)))
    fisher = 0.1 * np.eye(f.size)
    for action in range(3):
        score, log_prob = softmax.compute_score(y, np.full((20, 1), action, float))
        psi = f.compute_jacobian(tape, score)
        fisher += psi.T @ (psi * (weights * np.exp(log_prob))[:, None])
    direction = linear_solvers.compute_natural_direction(f, tape, y, softmax, weights, gradient, 0.1, 100)
    np.testing.assert_allclose(fisher @ direction, gradient, atol=1e-3)
