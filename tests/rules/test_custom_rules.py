"""User-defined algorithms: model files identify their class, and kernels validate vector sizes and types."""

import runpy

import numpy as np
import pytest
from helpers.models import build_model, get_weights, make_dummy_vec_env, save_to_buffer

from sb3_pg import ActorCritic
from sb3_pg.algorithms import PolicyGradient
from sb3_pg.analysis import export_policy, linear_gains
from sb3_pg.rules import Learner, Rule, Trace, learner, trace


class RewardAscentRule(Rule):
    compiles = False

    def learn(self, config, transition):
        self.actor.ascend(config.learning_rate, transition.score, transition.reward)


class RewardDescentRule(RewardAscentRule):
    def learn(self, config, transition):
        self.actor.ascend(config.learning_rate, transition.score, -transition.reward)


class AscentAlgorithm(PolicyGradient):
    rule_class = RewardAscentRule


class DescentAlgorithm(PolicyGradient):
    rule_class = RewardDescentRule


class DerivedDescentAlgorithm(AscentAlgorithm):
    rule_class = RewardDescentRule


DISTINCT_ALGORITHMS = [AscentAlgorithm, DescentAlgorithm, DerivedDescentAlgorithm, ActorCritic]


@pytest.mark.parametrize("saving_algorithm", DISTINCT_ALGORITHMS)
def test_model_file_loads_only_in_algorithm_that_saved_it(saving_algorithm):
    model = build_model(saving_algorithm).learn(10)
    np.testing.assert_array_equal(
        get_weights(saving_algorithm.load(save_to_buffer(model)).policy), get_weights(model.policy)
    )
    for loading_algorithm in set(DISTINCT_ALGORITHMS) - {saving_algorithm}:
        with pytest.raises(ValueError, match=f"was saved by {saving_algorithm.__name__}"):
            loading_algorithm.load(save_to_buffer(model))


@pytest.mark.parametrize("algorithm", [AscentAlgorithm, DescentAlgorithm])
def test_export_policy_and_linear_gains_accept_custom_model_path(algorithm, tmp_path):
    model = build_model(algorithm, policy="LinearPolicy", learning_rate=0.01).learn(30)
    model.save(tmp_path / "model")
    observations = np.random.default_rng(0).uniform(-1, 1, (5, 3)).astype(np.float32)
    actions = model.predict(observations, deterministic=True)[0]
    exported_namespace = runpy.run_path(str(export_policy(tmp_path / "model.zip", tmp_path / "controller.py")))
    np.testing.assert_allclose(exported_namespace["act"](observations), actions, atol=1e-5)
    gain_table = linear_gains(tmp_path / "model.zip")
    np.testing.assert_allclose(observations @ gain_table.gains.T + gain_table.offsets, actions, atol=1e-5)


class CriticTraceRule(Rule):
    critic: Learner = learner("critic")
    z: Trace = trace("actor")


class SizeMismatchRule(CriticTraceRule):
    """``case_index`` selects one of 15 size mismatches, so that all cases share one compilation."""

    case_index: int = 0

    def learn(self, config, transition):
        case_index, short_vector, long_vector = self.case_index, np.ones(1), np.ones(9)
        if case_index == 0:
            self.actor.ascend(1.0, transition.value_gradient, transition.reward)
        elif case_index == 1:
            self.critic.ascend(1.0, self.z, transition.reward)
        elif case_index == 2:
            self.z.update(0.9, transition.value_gradient, transition.reward)
        elif case_index == 3:
            self.actor.ascend_along(1.0, self.critic.weights)
        elif case_index == 4:
            transition.score.dot(self.critic.weights)
        elif case_index == 5:
            self.z.dot(self.actor.weights[:0])
        elif case_index in (6, 7):
            self.actor.ascend(1.0, transition.score, short_vector if case_index == 6 else long_vector)
        elif case_index in (8, 9):
            self.actor.ascend(1.0, self.z, short_vector if case_index == 8 else long_vector)
        elif case_index in (10, 11):
            self.z.scale(short_vector if case_index == 10 else long_vector)
        elif case_index in (12, 13):
            transition.mean(short_vector if case_index == 12 else long_vector)
        else:
            self.actor.weights[len(self.actor.weights)] = 1


class SizeMismatchAlgorithm(PolicyGradient):
    rule_class = SizeMismatchRule


@pytest.mark.parametrize("policy_kwargs", [{}, dict(features="tiles")], ids=["dense", "tiles"])
@pytest.mark.parametrize("case_index", range(15))
def test_vector_size_mismatch_raises_and_leaves_weights_unchanged(case_index, policy_kwargs):
    model = build_model(SizeMismatchAlgorithm, make_dummy_vec_env(2), "LinearPolicy", policy_kwargs)
    initial_weights, model.rule.case_index = get_weights(model.policy), case_index
    with pytest.raises(IndexError if case_index == 14 else ValueError):
        model.learn(10)
    assert model.collector.is_native and (get_weights(model.policy) == initial_weights).all()


class TypeMismatchRule(CriticTraceRule):
    def learn(self, config, transition):
        self.z.update(0.9, self.z, transition.reward)


class TypeMismatchAlgorithm(PolicyGradient):
    rule_class = TypeMismatchRule


def test_trace_passed_as_gradient_raises_type_error():
    with pytest.raises(TypeError, match="must be Gradient, got Trace"):
        build_model(TypeMismatchAlgorithm).learn(5)
