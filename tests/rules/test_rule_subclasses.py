"""A subclass of a built-in rule selects that rule's variant."""

import numpy as np
import pytest
from helpers.models import (
    REPLAY_KWARGS,
    VARIANTS,
    RandomObservationEnv,
    assert_same_run,
    build_model,
    build_variant,
    parametrize_variants,
    save_and_load,
)

from sb3_pg import DPG, NPG, REINFORCE, ActorCritic
from sb3_pg.algorithms import PolicyGradient
from sb3_pg.rules.actor_critic import EpisodicActorCritic
from sb3_pg.rules.copdac_q import CopdacQ
from sb3_pg.rules.ddpg import Ddpg
from sb3_pg.rules.reinforce import Reinforce
from sb3_pg.rules.td3 import Td3


def create_algorithm(base_algorithm, base_rule, **members):
    """Return a subclass of ``base_algorithm`` whose rule is an interpreted subclass of ``base_rule``."""
    rule = type("CustomRule", (base_rule,), {"compiles": False, "__module__": __name__, **members})
    return type("CustomAlgorithm", (base_algorithm,), {"rule_class": rule, "__module__": __name__})


def get_scalar_options(model):
    return {name: value for name, value in vars(model.settings).items() if name != "action_noise"}


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic, DPG, NPG])
@pytest.mark.parametrize("policy", ["LinearPolicy", "MlpPolicy"])
def test_subclass_of_default_rule_has_builtin_defaults(algorithm, policy):
    builtin_model = algorithm(policy, RandomObservationEnv(), seed=0)
    model = create_algorithm(algorithm, type(builtin_model.rule))(policy, RandomObservationEnv(), seed=0)
    assert get_scalar_options(model) == get_scalar_options(builtin_model)
    assert model.policy.arguments == builtin_model.policy.arguments


@parametrize_variants
def test_unchanged_subclass_trains_identically(variant, monkeypatch):
    algorithm, arguments = VARIANTS[variant]
    builtin_rule = type(build_variant(variant).rule)
    monkeypatch.setattr(builtin_rule, "compiles", False)
    builtin_model = build_variant(variant).learn(40)
    options = {name: getattr(builtin_model, name) for name in ("n_episodes",) if name in builtin_model.get_options()}
    model = build_model(create_algorithm(algorithm, builtin_rule), **{**options, **arguments}).learn(40)
    assert_same_run(model, builtin_model)


@pytest.mark.parametrize(("rule", "critic_count"), [(Ddpg, 1), (Td3, 2)])
@pytest.mark.parametrize("preset", [None, "textbook"])
def test_replay_rule_gets_a_buffer_and_its_critics(rule, critic_count, preset):
    model = create_algorithm(DPG, rule)(
        "MlpPolicy", RandomObservationEnv(), preset=preset, learning_starts=10, batch_size=4
    ).learn(20)
    assert model._n_updates > 0 and model.policy.n_critics == critic_count == save_and_load(model).policy.n_critics


@pytest.mark.parametrize(
    ("algorithm", "rule", "arguments", "message"),
    [
        (REINFORCE, Reinforce, dict(baseline="value"), "Expected baseline='none'"),
        (ActorCritic, EpisodicActorCritic, dict(average_reward=True), "Expected average_reward=False"),
        (ActorCritic, EpisodicActorCritic, dict(critic="compatible"), "Expected critic='td'"),
        (ActorCritic, EpisodicActorCritic, dict(step_rule="intentional"), "step_rule"),
        (DPG, CopdacQ, dict(critic="q", **REPLAY_KWARGS), "Expected critic='compatible'"),
        (DPG, Ddpg, dict(buffer_size=0), "a buffer_size above 0"),
        (DPG, Ddpg, dict(policy_kwargs=dict(n_critics=2)), "Expected n_critics=1"),
        (DPG, Td3, dict(policy_kwargs=dict(n_critics=1)), "Expected n_critics=2"),
    ],
)
def test_option_that_the_rule_does_not_implement_raises(algorithm, rule, arguments, message):
    with pytest.raises(ValueError, match=message):
        create_algorithm(algorithm, rule)("MlpPolicy", RandomObservationEnv(), **arguments)


def test_rule_that_needs_another_base_class_raises():
    with pytest.raises(TypeError, match="Expected a subclass of DPG"):
        create_algorithm(PolicyGradient, Td3)("MlpPolicy", RandomObservationEnv())


def test_option_that_a_subclass_reads_keeps_its_value():
    learning_rates = []

    def learn(self, config, batch):
        learning_rates.append(config.critic_learning_rate)

    create_algorithm(REINFORCE, Reinforce, learn=learn)(
        "MlpPolicy", RandomObservationEnv(), critic_learning_rate=0.25
    ).learn(20)
    assert set(learning_rates) == {0.25}


def test_subclass_that_extends_learn_keeps_the_variant():
    def learn(self, config, transition):
        assert self.critic.weights.size
        EpisodicActorCritic.learn(self, config, transition)

    with pytest.raises(ValueError, match="Expected critic='td'"):
        create_algorithm(ActorCritic, EpisodicActorCritic, learn=learn)(
            "MlpPolicy", RandomObservationEnv(), critic="gtd"
        )


def test_subclass_that_replaces_learn_can_use_a_behavior_policy():
    ratios = []

    def learn(self, config, transition):
        ratios.append(transition.ratio[0])

    algorithm = create_algorithm(ActorCritic, EpisodicActorCritic, learn=learn)
    algorithm("LinearPolicy", "CartPole-v1", behavior_policy=[0.2, 0.8], seed=0).learn(50)
    assert set(np.round(ratios, 5)) == {0.5 / 0.2, 0.5 / 0.8}
