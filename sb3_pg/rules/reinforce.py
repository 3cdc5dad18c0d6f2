"""REINFORCE (Williams 1992; Sutton & Barto 2018, 13.3): θ += α γᵗ (G − b) ∇ln π(A|S), averaged over episodes."""

import numpy as np

from sb3_pg.estimators.update_scaling import UpdateScaling
from sb3_pg.rules import Batch, BatchPolicy, EpisodeRule, Floats, batch_policy
from sb3_pg.rules.fields import declare_update_scaling
from sb3_pg.settings import ReinforceSettings


class Reinforce(EpisodeRule):
    """REINFORCE with b = 0. ``baselines.py`` has the subclasses with a baseline."""

    implied_options = dict(baseline="none")

    pi: BatchPolicy = batch_policy()
    scaling: UpdateScaling = declare_update_scaling()

    def learn(self, config: ReinforceSettings, batch: Batch) -> None:
        returns = batch.compute_weighted_returns(config.gamma, config.reward_to_go)  # G
        delta = returns - batch.apply_ratios(self.baseline(config, batch, returns), config.reward_to_go)  # δ = G − b
        batch.store_estimates(returns, delta)
        alpha = self.scaling.update_learning_rate(config, batch)  # α, in the textbook preset
        gain = self.scaling.update_advantage_gain(config, batch, delta, self.actor.held)  # 1, in that preset
        discounts_steps = config.discount_updates and config.reward_to_go  # The full-episode G includes γᵗ.
        weights = gain * batch.compute_discounts(config.gamma if discounts_steps else 1.0)  # γᵗ
        entropy_weights = self.scaling.compute_entropy_weights(config, batch, gain)

        minibatch_size = config.batch_size if config.batch_size else batch.count  # The book takes one step for each t.
        for start in range(0, batch.count, minibatch_size):
            stop = min(start + minibatch_size, batch.count)
            self.update_baseline(config, batch, start, stop, delta)
            if config.ent_coef:
                self.actor.add(self.pi.select_entropy_gradients(start, stop), entropy_weights[start:stop])
            for t in range(start, stop):
                weights[t] *= delta[t]
            score = self.pi.select_scores(start, stop, config.restraint)  # ∇ln π(A|S)
            self.actor.ascend(alpha, score, weights[start:stop])  # θ += α γᵗ δ ∇ln π(A|S)

    def baseline(self, config: ReinforceSettings, batch: Batch, returns: Floats) -> Floats:
        """Return b for each row. It must not depend on that row's action or on later steps."""
        return np.zeros(batch.count)

    def update_baseline(self, config: ReinforceSettings, batch: Batch, start: int, stop: int, delta: Floats) -> None:
        """Update the baseline on rows ``start`` to ``stop``, before the actor's step. It may overwrite their δ."""
