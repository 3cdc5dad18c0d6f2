"""REINFORCE with a baseline (Sutton & Barto 2018, 13.4): an average of returns, or a learned value function."""

from typing import Any

import numpy as np

from sb3_pg.estimators.episodes import broadcast_episode_start, compute_explained_variance
from sb3_pg.jit import copy
from sb3_pg.rules import Batch, BatchValue, Floats, Learner, batch_value, learner
from sb3_pg.rules.reinforce import Reinforce
from sb3_pg.settings import ReinforceSettings


class ReinforceWithMean(Reinforce):
    """REINFORCE whose b is a running mean of earlier batches' returns: Williams's reinforcement comparison."""

    implied_options = dict(baseline="mean")

    mean_return: float = 0.0
    batch_count: int = 0

    def baseline(self, config: ReinforceSettings, batch: Batch, returns: Floats) -> Floats:
        values = np.full(batch.count, self.mean_return)
        self.batch_count += 1
        self.mean_return += max(1 / self.batch_count, 0.1) * (returns.mean() - self.mean_return)
        return values


class ReinforceLeavingOneOut(Reinforce):
    """REINFORCE whose b is the mean return of the batch's other episodes, at the same t with ``reward_to_go``."""

    implied_options = dict(baseline="leave_one_out")

    def baseline(self, config: ReinforceSettings, batch: Batch, returns: Floats) -> Floats:
        totals, counts, values = np.zeros(batch.count), np.zeros(batch.count), np.empty(batch.count)
        for row in range(batch.count):
            totals[batch.times[row]] += returns[row]
            counts[batch.times[row]] += 1
        for row in range(batch.count):
            t = batch.times[row] if config.reward_to_go else 0
            values[row] = (totals[t] - returns[row]) / max(counts[t] - 1, 1)
        return values


class ReinforceWithBaseline(Reinforce):
    """REINFORCE whose b is a learned v(S): δ = G − v(S); w += α_w δ ∇v(S)."""

    implied_options = dict(baseline="value")

    critic: Learner = learner("critic")
    v: BatchValue = batch_value()
    #: The fraction of the latest returns' variance that the baseline explained.
    explained_variance: float = np.nan
    #: The time limit at which earlier episodes were truncated, or 0 if none has been.
    horizon: int = 0

    def baseline(self, config: ReinforceSettings, batch: Batch, returns: Floats) -> Floats:
        """Return v(S) for each row, in the reward's units. It is 0 until the return scale has a sample."""
        return_scale, values = self.scaling.return_scale, np.zeros(batch.count)
        if return_scale.has_samples() or not config.normalize_reward:
            values = self.v.compute_values(0, batch.count)
            values *= return_scale.get_unit() * self.compute_horizon_factors(config, batch)
        copy(values, batch.values[: batch.count])
        return values if config.reward_to_go else broadcast_episode_start(values, batch.times[: batch.count])

    def update_baseline(self, config: ReinforceSettings, batch: Batch, start: int, stop: int, delta: Floats) -> None:
        unit = self.scaling.return_scale.get_unit()
        if start == 0:
            self.prepare_regression(config, batch, unit)
        if config.critic_batch_size and stop == batch.count:
            self.v.fit(self.critic, config.critic_learning_rate, config.critic_batch_size)
        elif not config.critic_batch_size:  # The book's form, in which δ comes from the critic's current weights.
            recomputes_delta = bool(config.batch_size) and config.reward_to_go
            errors = delta if recomputes_delta else np.empty(batch.count)
            self.v.add_regression_gradient(self.critic, self.v.empty_row_order, start, stop, 1 / batch.episodes, errors)
            self.critic.step(config.critic_learning_rate)  # w += α_w δ ∇v(S)
            for t in range(start, stop):
                errors[t] *= unit

    def prepare_regression(self, config: Any, batch: Batch, unit: float) -> None:
        """Write the critic's targets and weights to ``batch``, and then update the horizon."""
        count, returns = batch.count, batch.compute_weighted_returns(config.gamma)
        copy(returns / unit, batch.value_targets[:count])
        copy(batch.apply_ratios(self.compute_horizon_factors(config, batch), True), batch.value_weights[:count])
        self.explained_variance = compute_explained_variance(batch.values[:count], returns)
        for row in range(count):
            if batch.ends[row] and not batch.terminated[row]:
                self.horizon = max(self.horizon, batch.times[row] + 1)

    def compute_horizon_factors(self, config: Any, batch: Batch) -> Floats:
        """Return the fraction of the discounted horizon that remains at each row, which multiplies v(S) in b.

        Returns shrink toward a time limit, which a function of the state alone cannot predict.
        """
        factors, gamma, horizon = np.ones(batch.count), config.gamma, self.horizon
        if config.horizon_baseline and horizon:
            for row in range(batch.count):
                remaining = max(horizon - batch.times[row], 1)
                factors[row] = remaining / horizon if gamma == 1 else (1 - gamma**remaining) / (1 - gamma**horizon)
        return factors

    def figures(self) -> dict[str, Any]:
        return {"explained_variance": self.explained_variance}
