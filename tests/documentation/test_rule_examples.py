"""The episodic and replay examples of docs/extending.md run as printed, and match the stock algorithms."""

import re
from pathlib import Path

import numpy as np
import pytest

from sb3_pg import DPG, REINFORCE
from sb3_pg.rules import BatchPolicy, BatchValue, EpisodeRule, Learner, batch_policy, batch_value, learner

PAGE = Path(__file__).parents[2] / "docs" / "extending.md"


def run_example(heading):
    """Execute the first Python block after ``heading``, and return the model that it trains."""
    section = PAGE.read_text(encoding="utf-8").partition(f"## {heading}")[2]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], namespace := {"__name__": "example"})
    return namespace["model"]


def assert_weights_match(model, reference):
    assert model._n_updates == reference._n_updates > 0
    np.testing.assert_allclose(model.policy.parameters_to_vector(), reference.policy.parameters_to_vector(), atol=1e-5)


def test_episodic_example_matches_textbook_reinforce():
    model = run_example("A rule that learns from episodes")
    reference = REINFORCE("LinearPolicy", "CartPole-v1", preset="textbook", learning_rate=1e-3, seed=0)
    assert_weights_match(model, reference.learn(model.num_timesteps))


def test_replay_example_matches_dpg_with_one_critic():
    model = run_example("A rule that learns from replay")
    options = dict(target_policy_noise=0, restraint=0, policy_kwargs=dict(n_critics=1))
    # Rounding differences grow over many updates, so this compares the first few.
    model = type(model)("MlpPolicy", "Pendulum-v1", seed=0).learn(2040)
    assert_weights_match(model, DPG("MlpPolicy", "Pendulum-v1", seed=0, **options).learn(2040))


class BookBaselineRule(EpisodeRule):
    """REINFORCE with a baseline, from section 13.4 of Sutton & Barto."""

    critic: Learner = learner("critic")
    pi: BatchPolicy = batch_policy()
    v: BatchValue = batch_value()

    def learn(self, config, batch):
        returns, discounts = batch.compute_returns(config.gamma), batch.compute_discounts(config.gamma)
        for t in range(batch.count):
            delta = returns[t : t + 1] - self.v.compute_values(t, t + 1)
            self.critic.ascend(config.critic_learning_rate, self.v.select_gradients(t, t + 1), delta)
            self.actor.ascend(config.learning_rate, self.pi.select_scores(t, t + 1), discounts[t] * delta)


@pytest.mark.parametrize("policy", ["LinearPolicy", "MlpPolicy"])
def test_custom_baseline_rule_matches_textbook_reinforce(policy):
    class BookBaselineReinforce(REINFORCE):
        rule_class = BookBaselineRule

    options = dict(preset="textbook", learning_rate=1e-3, critic_learning_rate=1e-3, seed=0)
    model = BookBaselineReinforce(policy, "CartPole-v1", **options).learn(500)
    assert_weights_match(model, REINFORCE(policy, "CartPole-v1", baseline="value", **options).learn(500))


def test_batch_value_without_critic_raises():
    class MissingCriticRule(EpisodeRule):
        v: BatchValue = batch_value()

    class MissingCriticReinforce(REINFORCE):
        rule_class = MissingCriticRule

    with pytest.raises(TypeError, match="needs the field critic"):
        MissingCriticReinforce("LinearPolicy", "CartPole-v1").learn(1)
