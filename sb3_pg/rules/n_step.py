"""The n-step actor-critic (Sutton & Barto 2018, 7.1 and 13.5), as in A2C (Mnih et al. 2016), with GAE."""

import math
from typing import Any

import numpy as np

from sb3_pg.estimators.episodes import compute_explained_variance
from sb3_pg.estimators.returns import ReturnScale, compute_discounted_sums
from sb3_pg.rules import (
    Batch,
    BatchPolicy,
    BatchValue,
    Floats,
    Learner,
    RolloutRule,
    batch_policy,
    batch_value,
    learner,
)
from sb3_pg.rules.fields import declare_return_scale
from sb3_pg.settings import ActorCriticSettings


class NStepActorCritic(RolloutRule):
    implied_options = dict(critic="td", average_reward=False)

    critic: Learner = learner("critic")
    pi: BatchPolicy = batch_policy()
    v: BatchValue = batch_value()
    return_scale: ReturnScale = declare_return_scale()
    #: The fraction of the variance of the latest rollout's returns that the critic explained.
    explained_variance: float = np.nan

    def learn(self, config: ActorCriticSettings, batch: Batch) -> None:
        n, unit = batch.count, self.return_scale.get_unit()  # The unit of v is 1 in the textbook preset.
        values = np.empty(n)
        delta = self.v.compute_td_errors(config.gamma, unit, values)  # δ = R + γ v(S') − v(S)
        advantages = compute_discounted_sums(delta, batch.ends[:n], config.gamma * config.gae_lambda)  # A = Σ (γλ)ᵏ δ
        self.store_estimates(batch, values, advantages, unit)

        self.v.add_evaluated_gradients(self.critic, advantages, 2 * config.vf_coef / n)
        self.critic.step(config.critic_learning_rate)  # w += α_w mean(A ∇v(S)), if vf_coef is ½

        discounts = batch.compute_discounts(config.gamma if config.discount_updates else 1.0)  # γᵗ
        if config.ent_coef:
            self.actor.add_sum(self.pi.select_entropy_gradients(0, n), discounts, config.ent_coef / n)
        if config.normalize_advantage and n > 1 and not self.actor.held:
            self.standardize_advantages(advantages)
        self.actor.add_sum(self.pi.select_scores(0, n, config.restraint), discounts * advantages, 1 / n)
        self.actor.step(config.learning_rate)  # θ += α mean(γᵗ A ψ)

    def store_estimates(self, batch: Batch, values: Floats, advantages: Floats, unit: float) -> None:
        """Write the values, returns and advantages to ``batch``, in the reward's units."""
        for row in range(batch.count):
            batch.values[row], batch.advantages[row] = unit * values[row], unit * advantages[row]
            batch.returns[row] = batch.values[row] + batch.advantages[row]
        self.explained_variance = compute_explained_variance(batch.values[: batch.count], batch.returns[: batch.count])

    def standardize_advantages(self, values: Floats) -> None:
        """Subtract the mean from ``values`` in place, and divide by the unbiased standard deviation, as SB3 does."""
        mean, squared_error = values.sum() / len(values), 0.0
        for value in values:
            squared_error += (value - mean) * (value - mean)
        for row in range(len(values)):
            values[row] = (values[row] - mean) / (math.sqrt(squared_error / (len(values) - 1)) + 1e-8)

    def figures(self) -> dict[str, Any]:
        return {"explained_variance": self.explained_variance}
