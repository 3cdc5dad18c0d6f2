"""NPG's advantages, by GAE (Schulman et al. 2016): Aₜ = Σₖ (γλ)ᵏ δₜ₊ₖ."""

import math

import numpy as np

from sb3_pg.checks import DivergenceError
from sb3_pg.estimators.batch import Batch
from sb3_pg.estimators.batch_functions import BatchValue
from sb3_pg.estimators.episodes import compute_explained_variance
from sb3_pg.estimators.linear_solvers import solve_lstd
from sb3_pg.estimators.returns import ReturnScale, compute_discounted_sums
from sb3_pg.estimators.td_errors import TDErrors, check_lstsq_size
from sb3_pg.jit import Table
from sb3_pg.rules import Learner, learner
from sb3_pg.rules.fields import FieldSpec, RuleBuildContext, batch_value, declare_return_scale
from sb3_pg.rules.npg import NaturalGradient
from sb3_pg.settings import NPGSettings


class _NaturalGradientWithGae(NaturalGradient):
    return_scale: ReturnScale = declare_return_scale()

    def compute_gae(self, config: NPGSettings, batch: Batch, values: np.ndarray, delta: np.ndarray) -> np.ndarray:
        """Compute the advantages from the TD errors ``delta``, store them in ``batch``, and record the metrics."""
        advantages = compute_discounted_sums(delta, batch.get_column("ends"), config.gamma * config.gae_lambda)
        count = batch.count
        batch.values[:count], batch.advantages[:count], batch.returns[:count] = values, advantages, values + advantages
        self.metrics["td_error"] = math.sqrt(delta @ delta / len(delta))
        self.metrics["explained_variance"] = compute_explained_variance(values, values + advantages)
        return advantages


def _create_lstd_matrix(context: RuleBuildContext, name: str) -> np.ndarray:
    weight_count, row_count = context.runtime.critic.size, context.settings.n_steps * context.n_envs
    check_lstsq_size(weight_count, row_count, "Use fewer critic_features, or critic='network'.")
    return np.zeros((weight_count, weight_count) if context.settings.critic_memory else (0, 0))


class NaturalGradientWithLstd(_NaturalGradientWithGae):
    """NPG with a linear critic, which LSTD(λ) fits to the batch before the advantages are computed."""

    implied_options = dict(critic="lstsq")
    required_algorithm = "NPG"

    #: LSTD's matrix, accumulated over the earlier batches with the decay ``critic_memory``.
    lstd_matrix: Table = FieldSpec(_create_lstd_matrix)  # type: ignore[assignment]
    lowest_reward: float = 0.0
    highest_reward: float = 0.0

    def update_value_bounds(self, config: NPGSettings, batch: Batch) -> tuple[float, float]:
        """Update the range of observed rewards, and return the bounds on the value that it implies."""
        self.lowest_reward = min(self.lowest_reward, batch.get_column("rewards").min())
        self.highest_reward = max(self.highest_reward, batch.get_column("rewards").max())
        if config.gamma == 1:
            return -math.inf, math.inf
        return self.lowest_reward / (1 - config.gamma), self.highest_reward / (1 - config.gamma)

    def compute_advantages(self, config: NPGSettings, batch: Batch) -> np.ndarray:
        value_bounds = self.update_value_bounds(config, batch) if config.critic_anchor else None
        td_errors = TDErrors(self.runtime, batch, config.gamma, value_bounds)
        critic, unit = self.runtime.critic, self.return_scale.get_unit()
        self.lstd_matrix *= config.critic_memory
        delta, lstd_matrix = (
            td_errors.compute_errors(unit)[1] / unit,
            self.lstd_matrix if config.critic_memory else None,
        )
        weight_update = solve_lstd(
            *td_errors.compute_features(),
            delta,
            batch.get_column("ends"),
            config.gamma * config.gae_lambda,
            config.critic_ridge,
            lstd_matrix,
        )
        if not (np.abs(critic.get_weights() + weight_update) < np.finfo(self.dtype).max).all():
            raise DivergenceError("the critic's least-squares fit is not finite")
        critic.assign_weights(critic.get_weights() + weight_update)
        return self.compute_gae(config, batch, *td_errors.compute_errors(unit))


class NaturalGradientWithSgdCritic(_NaturalGradientWithGae):
    """NPG with any critic, trained on minibatches after the advantages are computed.

    A network that was trained first could overfit a few long episodes, which would bias their advantages toward zero.
    """

    implied_options = dict(critic="network")

    critic: Learner = learner("critic")
    v: BatchValue = batch_value()

    def compute_advantages(self, config: NPGSettings, batch: Batch) -> np.ndarray:
        td_errors, ends = TDErrors(self.runtime, batch, config.gamma), batch.get_column("ends")
        has_unit = self.return_scale.has_samples() or not config.normalize_reward
        values, delta = td_errors.compute_errors(self.return_scale.get_unit() if has_unit else 0.0)
        advantages = self.compute_gae(config, batch, values, delta)
        if config.normalize_reward:
            self.return_scale.add_returns(compute_discounted_sums(batch.get_column("rewards"), ends, config.gamma))
        for _ in range(config.n_critic_updates):  # Each epoch recomputes the λ-returns, toward the TD fixed point.
            values, delta = td_errors.compute_errors(self.return_scale.get_unit())
            lambda_returns = values + compute_discounted_sums(delta, ends, config.gamma * config.gae_lambda)
            batch.value_targets[: batch.count] = lambda_returns / self.return_scale.get_unit()
            self.v.fit(self.critic, config.critic_learning_rate, config.batch_size)
        return advantages
