"""User-defined rules: the first example of docs/extending.md, a rule with matrix fields, and invalid rules."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from gymnasium.wrappers import TimeLimit
from helpers.scripted_env import ScriptedEnv
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg.algorithms import PolicyGradient
from sb3_pg.analysis import gradient_report, linear_gains
from sb3_pg.envs import RandomMDPEnv
from sb3_pg.jit.errors import CompilationError
from sb3_pg.rules import Floats, Learner, Rule, Table, Trace, identity, learner, trace, zeros


@pytest.fixture(scope="module")
def example_namespace():
    """Execute the first Python block of docs/extending.md and return its globals."""
    namespace = {"__name__": "__main__"}
    text = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], namespace)
    return namespace


def test_example_improves_mean_reward_on_access_control(example_namespace):
    model = example_namespace["model"]
    untrained_model = type(model)("LinearPolicy", "sb3_pg/AccessControl-v0", learning_rate=0, seed=0).learn(10_000)
    assert model.rule.mean_reward > untrained_model.rule.mean_reward + 0.3


def test_example_resumes_exactly_after_loading(example_namespace, tmp_path):
    def create_model():
        return example_namespace["OLPOMDP"](
            "MlpPolicy", ScriptedEnv(7, lambda t, a: float(a == t % 2), lambda t: [t]), seed=0
        )

    saved_model = create_model().learn(20)
    saved_model.save(tmp_path / "model")
    loaded_model = example_namespace["OLPOMDP"].load(tmp_path / "model", saved_model.env, force_reset=False)
    loaded_model.learn(20, reset_num_timesteps=False)
    np.testing.assert_array_equal(
        loaded_model.policy.parameters_to_vector(), create_model().learn(40).policy.parameters_to_vector()
    )


def test_example_gradient_is_unbiased_on_bandit(example_namespace):
    """With one step in an episode, the trace is the score, and the mean update is the gradient."""
    env = RandomMDPEnv()
    model = example_namespace["OLPOMDP"]("LinearPolicy", TimeLimit(env, 1), gamma=0, seed=0)
    (row,) = gradient_report(model, n_samples=2000)
    assert row.cosine.value > 0.9
    assert row.bias.value < 3 * row.bias.error


def test_linear_gains_accepts_example_model_path(example_namespace, tmp_path):
    model = example_namespace["OLPOMDP"]("LinearPolicy", "Pendulum-v1", seed=0).learn(50)
    model.save(tmp_path / "model.zip")
    assert linear_gains(model).gains.any()
    np.testing.assert_array_equal(linear_gains(tmp_path / "model.zip").gains, linear_gains(model).gains)


def create_algorithm(rule):
    return type("CustomAlgorithm", (PolicyGradient,), {"rule_class": rule})


FISHER_RATE = 0.01


class InverseFisherRule(Rule):
    """A natural actor-critic that tracks F⁻¹ by the Sherman-Morrison formula, and F itself as a reference."""

    actor: Learner = learner("actor", plain=True)
    critic: Learner = learner("critic")
    psi: Trace = trace("actor")
    inverse_fisher: Table = identity(like="actor")
    fisher: Table = identity(like="actor")
    max_dot_error: Floats = np.zeros(1)

    def learn(self, config, transition):
        delta = transition.reward + config.gamma * transition.next_value - transition.value
        self.psi.update(0.0, transition.score)
        psi = self.psi.dense()
        for i in range(len(psi)):
            preconditioned_score = self.inverse_fisher @ psi[i]
            coefficient = FISHER_RATE / (1 - FISHER_RATE + FISHER_RATE * (psi[i] @ preconditioned_score))
            correction = coefficient * np.outer(preconditioned_score, preconditioned_score)
            self.inverse_fisher[:] = (self.inverse_fisher - correction) / (1 - FISHER_RATE)
            self.fisher[:] = (1 - FISHER_RATE) * self.fisher + FISHER_RATE * np.outer(psi[i], psi[i])
        direction = self.inverse_fisher @ (delta @ psi) / len(psi)
        expected = psi @ direction
        errors = np.abs(transition.score.dot(direction) - expected) + np.abs(self.psi.dot(direction) - expected)
        self.max_dot_error[0] = max(self.max_dot_error[0], errors.max())
        self.actor.ascend_along(config.learning_rate, direction)
        self.critic.ascend(config.critic_learning_rate, transition.value_gradient, delta)


class InterpretedInverseFisherRule(InverseFisherRule):
    compiles = False


@pytest.mark.parametrize(
    "policy_kwargs",
    [
        {"net_arch": []},
        {"net_arch": [4]},
        {"net_arch": [], "features": {"kind": "tiles", "n_tilings": 2, "n_tiles": 2}},
    ],
)
def test_rule_with_matrix_field_compiles_and_is_saved(policy_kwargs, tmp_path):
    def train_model(algorithm):
        env = make_vec_env("Pendulum-v1", 2)
        return algorithm("MlpPolicy", env, 0.01, policy_kwargs=policy_kwargs, seed=0).learn(40)

    algorithm = create_algorithm(InverseFisherRule)
    model, interpreted_model = train_model(algorithm), train_model(create_algorithm(InterpretedInverseFisherRule))
    rule = model.rule
    assert rule.is_native and not interpreted_model.rule.is_native
    assert np.abs(np.triu(rule.fisher, 1)).max() > 1e-3
    np.testing.assert_allclose(rule.inverse_fisher @ rule.fisher, np.eye(len(rule.fisher)), atol=1e-9)
    assert rule.max_dot_error[0] < 1e-3
    assert not np.shares_memory(rule.max_dot_error, interpreted_model.rule.max_dot_error)
    np.testing.assert_allclose(
        model.policy.parameters_to_vector(), interpreted_model.policy.parameters_to_vector(), atol=1e-5
    )
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(algorithm.load(tmp_path / "model").rule.inverse_fisher, rule.inverse_fisher)


def read_unknown_field(self, config, transition):
    self.z.scale(transition.rewards)


def assign_undeclared_field(self, config, transition):
    self.total_reward = 1.0


def pass_scalar_as_weights(self, config, transition):
    self.actor.add(transition.score, 2.0)


def pass_array_as_rate(self, config, transition):
    self.actor.step(transition.reward)


def pass_trace_as_gradient(self, config, transition):
    self.z.update(0.5, self.z)


def omit_required_argument(self, config, transition):
    self.z.update(transition.score)


def rebind_array_field(self, config, transition):
    self.x = transition.reward


def call_scipy_function(self, config, transition):
    self.z.scale(scipy.special.expit(transition.reward))


class TraceAndArrayRule(Rule):
    z: Trace = trace("actor")
    x: Floats = zeros(1)


@pytest.mark.parametrize(
    ("learn", "reason"),
    [
        (read_unknown_field, "Unknown attribute 'rewards' of type Transition"),
        (assign_undeclared_field, "it sets total_reward, which is not a field of InvalidRule"),
        (pass_scalar_as_weights, "a 1-d array of float64 with float64"),
        (pass_array_as_rate, "must be float64, got a 1-d array of float64"),
        (pass_trace_as_gradient, "must be Gradient, got Trace"),
        (omit_required_argument, "missing a required argument: 'gradient'"),
        (rebind_array_field, "as in x[:] = ..."),
        (call_scipy_function, "'expit' of type module scipy.special"),
    ],
)
def test_compilation_error_reports_reason_and_source_line(learn, reason):
    algorithm = create_algorithm(type("InvalidRule", (TraceAndArrayRule,), {"learn": learn}))
    with pytest.raises(CompilationError) as exc_info:
        algorithm("LinearPolicy", "CartPole-v1").learn(1)
    summary, _, source_line, hint = str(exc_info.value).splitlines()
    assert reason in summary
    assert source_line.strip() == inspect.getsourcelines(learn)[0][1].strip()
    assert "compiles = False" in hint


@pytest.mark.parametrize("value", [0.0, 0, np.zeros(3), [], trace("actor")])
def test_unannotated_field_raises_type_error(value):
    with pytest.raises(TypeError, match=r"InvalidRule\.x needs an annotation"):
        type("InvalidRule", (Rule,), {"x": value})


def test_learn_with_four_parameters_raises_type_error():
    with pytest.raises(TypeError, match="three arguments"):
        type("InvalidRule", (Rule,), {"learn": lambda self, config, transition, extra_argument: None})


def test_reading_values_without_critic_raises_type_error():
    class MissingCriticRule(Rule):
        def learn(self, config, transition):
            delta = transition.reward + transition.next_value - transition.value
            self.actor.ascend(config.learning_rate, transition.score, delta)

    with pytest.raises(TypeError, match="needs the field critic"):
        create_algorithm(MissingCriticRule)("LinearPolicy", "CartPole-v1")
