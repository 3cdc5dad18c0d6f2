"""Actor-critic with a compatible critic (Sutton et al. 2000), which fits the advantage as u·ψ.

At its least-squares fit, u is the natural gradient (Kakade 2001). The natural variant steps along u as it is being
learned, by TD(λ). Peters & Schaal (2008) fit it by LSTD-Q(λ) instead, and step only after it has converged.
"""

from sb3_pg.rules import Floats, Learner, Transition, coefficients
from sb3_pg.rules.actor_critic import ContinuingActorCritic, EpisodicActorCritic
from sb3_pg.settings import ActorCriticSettings


class CompatibleActorCritic(EpisodicActorCritic):
    """The actor-critic with a compatible critic for episodic tasks."""

    implied_options = dict(critic="compatible", average_reward=False)

    u: Learner = coefficients(like="actor")

    def learn(self, config: ActorCriticSettings, transition: Transition) -> None:
        delta = transition.reward + config.gamma * transition.next_value - transition.value  # δ = R + γ v(S') − v(S)
        self.update_from_td_error(config, transition, delta, config.gamma)

    def update_from_td_error(
        self, config: ActorCriticSettings, transition: Transition, delta: Floats, gamma: float
    ) -> None:
        """Update the traces, u, the actor and the critic from the TD errors ``delta``, of shape (n_envs,)."""
        advantage = transition.discount * transition.score.dot(self.u.weights)  # γᵗ u·ψ
        self.z_w.update(gamma * config.critic_trace_lambda, transition.value_gradient)  # z_w ← γλ_w z_w + ∇v(S)
        self.z.update(gamma * config.trace_lambda, transition.score, transition.discount)  # z ← γλ z + γᵗ ψ
        self.u.add(self.z, delta)  # u += α_u (δ z − γᵗ (u·ψ) ψ)
        self.u.add(transition.score, -advantage)
        if config.natural:
            self.actor.ascend_along(config.learning_rate, self.u.weights)  # θ += α u
        else:
            self.actor.ascend(config.learning_rate, transition.score, advantage)  # θ += α γᵗ (u·ψ) ψ
        self.u.step(config.auxiliary_learning_rate)
        self.critic.ascend(config.critic_learning_rate, self.z_w, delta)  # w += α_w δ z_w
        transition.log_error(delta, transition.value)


class ContinuingCompatibleActorCritic(ContinuingActorCritic):
    """The actor-critic with a compatible critic for continuing tasks. It maximises the reward per step."""

    implied_options = dict(critic="compatible", average_reward=True)

    u: Learner = coefficients(like="actor")
    update_from_td_error = CompatibleActorCritic.update_from_td_error

    def learn(self, config: ActorCriticSettings, transition: Transition) -> None:
        reward = transition.reward - self.average_reward / transition.unit
        delta = reward + transition.next_value - transition.value  # δ = R − R̄ + v(S') − v(S)
        self.average_reward += config.reward_learning_rate * transition.unit * transition.mean(delta)  # R̄ += α_R δ
        self.update_from_td_error(config, transition, delta, 1.0)  # type: ignore[misc]
