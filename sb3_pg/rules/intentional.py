"""Actor-critic with traces, whose steps are intentional (Sharifnassab et al. 2026).

The directions are those of ``actor_critic.py``. The critic's step removes about the fraction η_w of δ at S. The
actor's step changes ln π(A|S) by about η when |δ| equals its root mean square.
"""

from sb3_pg.optimizers.intentional import IntentionalStep, IntentionalStepSize, TdErrorNormalizer
from sb3_pg.rules import Learner, Rule, Trace, Transition, learner, trace
from sb3_pg.rules.fields import declare_intentional_step_size, declare_td_error_normalizer
from sb3_pg.settings import ActorCriticSettings

#: η and η_w per unit of learning rate, so that the learning rates have the same magnitudes as in SB3.
ACTOR_ETA_SCALE, CRITIC_ETA_SCALE = 100, 1000


class IntentionalActorCritic(Rule):
    settings_class = ActorCriticSettings
    implied_options = dict(critic="td", average_reward=False, step_rule="intentional")

    actor: Learner = learner("actor", step_rule=IntentionalStep)
    critic: Learner = learner("critic", step_rule=IntentionalStep)
    z: Trace = trace("actor")
    z_w: Trace = trace("critic")
    actor_step_size: IntentionalStepSize = declare_intentional_step_size("actor")
    critic_step_size: IntentionalStepSize = declare_intentional_step_size("critic")
    error_normalizer: TdErrorNormalizer = declare_td_error_normalizer()

    def learn(self, config: ActorCriticSettings, transition: Transition) -> None:
        delta = transition.reward + config.gamma * transition.next_value - transition.value  # δ = R + γ v(S') − v(S)
        transition.restrain(config.restraint, delta)
        decay, valid_mask = config.gamma * config.trace_lambda, transition.counted
        critic_decay = config.gamma * config.critic_trace_lambda  # z_w ← γλ_w z_w + ∇v(S)
        alpha_w = self.critic_step_size.update(self.z_w, critic_decay, transition.value_gradient, valid_mask)
        # α would cancel a factor γᵗ inside the trace, so z is the trace divided by γᵗ, and the step includes γᵗ.
        actor_decay = config.trace_lambda if config.discount_updates else decay
        alpha = self.actor_step_size.update(self.z, actor_decay, transition.score, valid_mask)  # z ← γλ z + ψ
        eta, eta_w = ACTOR_ETA_SCALE * config.learning_rate, min(1.0, CRITIC_ETA_SCALE * config.critic_learning_rate)
        self.critic.ascend(eta_w, self.z_w, alpha_w * delta)  # w += η_w α_w δ ρ_w z_w
        clipped_delta = self.error_normalizer.clip(delta, transition.score)
        if self.actor.held:  # The gradient report reads the unscaled direction.
            self.actor.ascend(0.0, self.z, transition.discount * delta)
        else:
            gain = self.error_normalizer.compute_gain()  # 1 / rms δ
            self.actor.scale_direction(gain * transition.mean(alpha))  # The direction holds only the entropy bonus.
            weights = gain * alpha * transition.discount * clipped_delta
            self.actor.ascend(eta, self.z, weights)  # θ += η α γᵗ (δ / rms δ) ρ z
        transition.log_error(delta, transition.value)
