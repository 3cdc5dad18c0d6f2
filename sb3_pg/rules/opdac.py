"""OPDAC (Silver et al. 2014): the deterministic policy gradient with any differentiable Q, learned by Q-learning."""

from sb3_pg.estimators.deterministic import ActionValue, DeterministicActor
from sb3_pg.rules import Learner, Rule, Transition, learner
from sb3_pg.rules.fields import action_value, declare_acting_actor, deterministic_actor
from sb3_pg.settings import DPGSettings


class Opdac(Rule):
    settings_class = DPGSettings
    implied_options = dict(critic="q")
    required_algorithm = "DPG"

    critic: Learner = learner("critic")
    q: ActionValue = action_value()
    next_mu: DeterministicActor = deterministic_actor()
    mu: DeterministicActor = declare_acting_actor()

    def learn(self, config: DPGSettings, transition: Transition) -> None:
        next_action = self.next_mu.compute_actions(transition.next_actor_x)
        next_q = transition.continues * self.q.compute_values(transition.next_x, next_action)
        dq_da = self.q.compute_action_gradient(transition.x, self.mu.get_actions())  # ∇ₐQ(S, a) at a = μ(S)
        q = self.q.compute_values(transition.x, transition.action)
        delta = transition.reward + config.gamma * next_q - q  # δ = R + γ Q(S', μ(S')) − Q(S, A)
        self.critic.ascend(config.critic_learning_rate, self.q.gradient, delta)  # w += α_w δ ∇Q(S, A)
        self.actor.ascend(config.learning_rate, self.mu.compute_policy_gradient(dq_da))  # θ += α J ∇ₐQ
        transition.log_error(delta, q)
