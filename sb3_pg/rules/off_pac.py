"""Off-PAC (Degris, White & Sutton 2012): an off-policy actor, and a linear critic learned by GTD(λ).

ρ = π(A|S) / b(A|S). The critic's gradient is its features, x.
"""

from sb3_pg.rules import Learner, Rule, Trace, Transition, coefficients, learner, trace
from sb3_pg.settings import ActorCriticSettings


class OffPAC(Rule):
    settings_class = ActorCriticSettings
    implied_options = dict(critic="gtd", average_reward=False)

    critic: Learner = learner("critic")
    u: Learner = coefficients(like="critic")
    z: Trace = trace("actor", decays_by="trace_lambda")
    e: Trace = trace("critic", decays_by="critic_trace_lambda")

    def learn(self, config: ActorCriticSettings, transition: Transition) -> None:
        x, next_x = transition.value_gradient, transition.next_value_gradient
        delta = transition.reward + config.gamma * transition.next_value - transition.value  # δ = R + γ v(S') − v(S)
        lambda_w = config.critic_trace_lambda
        self.e.update(config.gamma * lambda_w, x)  # e ← ρ (x + γλ_w e)
        self.e.scale(transition.ratio)
        self.z.update(config.gamma * config.trace_lambda, transition.score)  # z ← ρ (ψ + γλ z)
        self.z.scale(transition.ratio)
        self.critic.add(self.e, delta)  # w += α_w (δ e − γ (1 − λ_w) (u·e) x')
        correction = config.gamma * (1 - lambda_w) * transition.continues * self.e.dot(self.u.weights)
        self.critic.add(next_x, -correction)
        self.u.add(self.e, delta)  # u += α_u (δ e − (u·x) x)
        self.u.add(x, -x.dot(self.u.weights))
        self.critic.step(config.critic_learning_rate)
        self.u.step(config.auxiliary_learning_rate)
        self.actor.ascend(config.learning_rate, self.z, delta)  # θ += α δ z
        transition.log_error(delta, transition.value)
