"""COPDAC-Q (Silver et al. 2014): the deterministic policy gradient with a compatible critic, learned by Q-learning.

With J = ∇θ μ(S) and φ = J (A − μ(S)), the critic is Q(S, A) = w·φ + v(S). So ∇ₐQ = Jᵀw, and Q(S', μ(S')) = v(S').
"""

from sb3_pg.estimators.deterministic import DeterministicActor
from sb3_pg.rules import Learner, Rule, Transition, coefficients, learner
from sb3_pg.rules.fields import declare_acting_actor
from sb3_pg.settings import DPGSettings


class CopdacQ(Rule):
    settings_class = DPGSettings
    implied_options = dict(critic="compatible")
    required_algorithm = "DPG"

    critic: Learner = learner("critic")
    w: Learner = coefficients(like="actor")
    mu: DeterministicActor = declare_acting_actor()

    def learn(self, config: DPGSettings, transition: Transition) -> None:
        phi = transition.score
        q = phi.dot(self.w.weights) + transition.value
        delta = transition.reward + config.gamma * transition.next_value - q  # δ = R + γ Q(S', μ(S')) − Q(S, A)
        self.w.add(phi, delta)  # w += α_w δ φ
        self.update_actor(config)
        self.w.step(config.auxiliary_learning_rate)
        self.critic.ascend(config.critic_learning_rate, transition.value_gradient, delta)  # v += α_v δ ∇v(S)
        transition.log_error(delta, q)

    def update_actor(self, config: DPGSettings) -> None:
        if config.natural:
            self.actor.ascend_along(config.learning_rate, self.w.weights)  # θ += α w
        else:
            dq_da = self.mu.apply_jacobian_transpose(self.w.weights)  # ∇ₐQ = Jᵀw
            self.actor.ascend(config.learning_rate, self.mu.compute_policy_gradient(dq_da))  # θ += α J Jᵀw


class CopdacGQ(CopdacQ):
    """COPDAC-GQ (Silver et al. 2014): COPDAC-Q with the gradient-TD correction, for a linear v with features x.

    In the paper, the correction's weights u span only φ, so its mean is zero and v can still diverge. Here they span
    f = [φ; x]. w needs no correction, since φ is 0 at A' = μ(S').
    """

    implied_options = dict(critic="gq")

    u_phi: Learner = coefficients(like="actor")
    u_x: Learner = coefficients(like="critic")

    def learn(self, config: DPGSettings, transition: Transition) -> None:
        phi, x, next_x = transition.score, transition.value_gradient, transition.next_value_gradient
        q = phi.dot(self.w.weights) + transition.value
        delta = transition.reward + config.gamma * transition.next_value - q  # δ = R + γ Q(S', μ(S')) − Q(S, A)
        c = phi.dot(self.u_phi.weights) + x.dot(self.u_x.weights)  # c = u·f
        self.u_phi.ascend(config.correction_learning_rate, phi, delta - c)  # u += α_u (δ − c) f
        self.u_x.ascend(config.correction_learning_rate, x, delta - c)
        self.critic.add(x, delta)  # v += α_v (δ x − γ c x')
        self.critic.ascend(config.critic_learning_rate, next_x, -config.gamma * transition.continues * c)
        self.w.add(phi, delta)  # w += α_w δ φ
        self.update_actor(config)
        self.w.step(config.auxiliary_learning_rate)
        transition.log_error(delta, q)
