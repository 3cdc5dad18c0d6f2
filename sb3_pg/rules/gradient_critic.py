"""The deterministic policy gradient with a network g for ∇ₐQ itself: Q(S, A) = (A − μ(S))·g(S) + v(S).

This is COPDAC-Q's critic with g in place of Jᵀw, which becomes inaccurate as the θ of a network changes.
"""

from sb3_pg.estimators.deterministic import DeterministicActor
from sb3_pg.rules import Gradient, Learner, Rule, Transition, learner
from sb3_pg.rules.fields import declare_acting_actor, declare_noise_direction_gradient
from sb3_pg.settings import DPGSettings


class GradientCritic(Rule):
    settings_class = DPGSettings
    implied_options = dict(critic="gradient")
    required_algorithm = "DPG"

    critic: Learner = learner("critic")
    g: Learner = learner("slope")
    advantage: Gradient = declare_noise_direction_gradient("slope")
    mu: DeterministicActor = declare_acting_actor()

    def learn(self, config: DPGSettings, transition: Transition) -> None:
        q = self.advantage.at(transition.x) + transition.value
        delta = transition.reward + config.gamma * transition.next_value - q  # δ = R + γ Q(S', μ(S')) − Q(S, A)
        dq_da = self.advantage.tape.outputs  # ∇ₐQ = g(S)
        self.actor.ascend(config.learning_rate, self.mu.compute_policy_gradient(dq_da))  # θ += α J g(S)
        self.g.ascend(config.auxiliary_learning_rate, self.advantage, delta)  # g += α_w δ ∇[(A − μ(S))·g(S)]
        self.critic.ascend(config.critic_learning_rate, transition.value_gradient, delta)  # v += α_v δ ∇v(S)
        transition.log_error(delta, q)
