"""DDPG (Lillicrap et al. 2016): OPDAC on replayed minibatches, with target networks μ⁻ and Q⁻.

With ``n_steps``, R is a discounted sum of that many rewards, and S' the state after them. ``target_policy_noise`` and
``policy_delay`` are two of TD3's three changes. ``td3.py`` has the third.
"""

from typing import Any

from sb3_pg.distributions.random import RandomGenerator
from sb3_pg.estimators.deterministic import ActionValue, DeterministicActor
from sb3_pg.jit import Floats, Table
from sb3_pg.optimizers.target_weights import TargetWeights
from sb3_pg.rules import Learner, Transition, learner
from sb3_pg.rules.base import ReplayRule
from sb3_pg.rules.fields import action_value, declare_random_generator, deterministic_actor, target_weights
from sb3_pg.settings import DPGSettings


class Ddpg(ReplayRule):
    implied_options = dict(critic="q")

    critic: Learner = learner("critic")
    actor_target: TargetWeights = target_weights("actor")
    critic_target: TargetWeights = target_weights("critic")
    target_q: ActionValue = action_value("critic", target="critic_target")
    target_mu: DeterministicActor = deterministic_actor("actor_target")
    q: ActionValue = action_value("critic")
    mu: DeterministicActor = deterministic_actor()
    generator: RandomGenerator = declare_random_generator()
    update_count: int = 0

    def learn(self, config: DPGSettings, transition: Transition) -> None:
        self.update_count += 1
        updates_actor = self.update_count % config.policy_delay == 0
        self.actor_target.refresh_weights()
        next_action = self.target_mu.compute_actions(transition.next_actor_x)  # A' = μ⁻(S')
        if config.target_policy_noise:
            self.target_mu.bounds.add_smoothing_noise(
                next_action, self.generator, config.target_policy_noise, config.target_noise_clip
            )
        self.update_critics(config, transition, next_action, config.tau if updates_actor else 0.0)
        if updates_actor:
            action = self.mu.compute_actions(transition.actor_x)
            dq_da = self.q.compute_action_gradient(transition.x, action)  # ∇ₐQ(S, a) at a = μ(S)
            gradient = self.mu.compute_policy_gradient(dq_da, config.restraint)
            self.actor.ascend(config.learning_rate, gradient)  # θ += α J ∇ₐQ
            self.actor_target.apply_polyak_update(config.tau)  # θ⁻ ← τ θ + (1 − τ) θ⁻

    def update_critics(self, config: Any, transition: Transition, next_action: Table, tau: float) -> None:
        """Update the critic toward its TD target at ``next_action``, and its target network by the fraction ``tau``."""
        self.critic_target.refresh_weights()
        next_q = self.target_q.compute_values(transition.next_x, next_action)
        target = transition.reward + config.gamma * transition.continues * next_q  # R + γ Q⁻(S', A')
        self.fit_critic(config, transition, target)
        self.critic_target.apply_polyak_update(tau)

    def fit_critic(self, config: Any, transition: Transition, target: Floats) -> None:
        """Take one gradient step of Q(S, A) toward ``target``, of shape (batch_size,)."""
        q = self.q.compute_values(transition.x, transition.action)
        delta = target - q
        self.critic.ascend(config.critic_learning_rate, self.q.gradient, delta)  # w += α_w δ ∇Q(S, A)
        transition.log_error(delta, q)
