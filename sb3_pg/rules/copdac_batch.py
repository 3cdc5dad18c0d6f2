"""The deterministic policy gradient with COPDAC's critic solved on each batch, as in Silver et al.'s bandit.

w and v's weights solve Σ δ [φ; x(S)] = 0, where δ = R + γ v(S') − w·φ − v(S).
"""

import numpy as np

from sb3_pg.checks import DivergenceError
from sb3_pg.estimators.batch import Batch
from sb3_pg.estimators.deterministic import DeterministicActor
from sb3_pg.estimators.episodes import compute_explained_variance
from sb3_pg.estimators.linear_solvers import solve_lstd
from sb3_pg.estimators.td_errors import TDErrors, check_lstsq_size
from sb3_pg.rules import Gradient, Learner, coefficients
from sb3_pg.rules.base import BatchRule
from sb3_pg.rules.fields import RuleBuildContext
from sb3_pg.settings import DPGSettings

#: The ridge penalty on the change of the critic's weights. The textbook preset uses 0.
_RIDGE = 1e-4


class BatchCopdac(BatchRule):
    settings_class = DPGSettings
    implied_options = dict(critic="lstsq")
    required_algorithm = "DPG"

    w: Learner = coefficients(like="actor")

    def __init__(self, context: RuleBuildContext):
        weight_count = context.runtime.actor.size + context.runtime.critic.size
        row_count = context.settings.n_steps * context.n_envs
        check_lstsq_size(weight_count, row_count, "Use fewer features, or critic='compatible' or 'gradient'.")
        super().__init__(context)

    def learn(self, config: DPGSettings, batch: Batch) -> None:
        actor, critic, bounds = self.runtime.actor, self.runtime.critic, self.runtime.distribution
        y, tape = actor(self.runtime.encode_actor(batch.get_column("observations")))
        phi = actor.compute_jacobian(tape, bounds.compute_score(y, batch.get_column("actions"))[0])  # φ = J (A − μ(S))
        td_errors = TDErrors(self.runtime, batch, config.gamma)
        values, delta = td_errors.compute_errors()  # With w = 0, since the previous w is valid only for the previous θ.
        x, next_x = td_errors.compute_features()
        features, next_features = np.hstack([phi, x]), np.hstack([np.zeros_like(phi), next_x])
        ridge = 0 if self.settings.preset else _RIDGE
        weight_update = solve_lstd(features, next_features, delta, batch.get_column("ends"), 0, ridge)
        if not (np.abs(weight_update) < 1e30).all():
            raise DivergenceError("the critic's least-squares fit is not finite")
        critic.assign_weights(critic.get_weights() + weight_update[actor.size :])
        reward_std = (batch.get_column("rewards").std() or 1) if config.normalize_reward else 1
        self.w.weights[:] = weight_update[: actor.size] / reward_std

        if config.natural:
            self.actor.ascend_along(config.learning_rate, self.w.weights)  # θ += α w
        else:
            mu = DeterministicActor(self.dtype, gradient=Gradient(tape, np.empty_like(y)), bounds=bounds)
            dq_da = mu.apply_jacobian_transpose(self.w.weights)  # ∇ₐQ = Jᵀw
            self.actor.ascend(config.learning_rate, mu.compute_policy_gradient(dq_da))  # θ += α J Jᵀw

        q = values + features @ weight_update
        residuals = delta - (features - next_features) @ weight_update
        self.metrics["td_error"] = np.sqrt(np.mean(residuals**2))
        self.metrics["explained_variance"] = compute_explained_variance(q, q + residuals)
